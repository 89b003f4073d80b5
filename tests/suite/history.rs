//! `rollback`, `undo`, `fork` and `--from`.

use crate::lab::{EVERYTHING, as_each_user, changes, eventually, in_each_view};

#[test]
fn a_rollback_is_exact_and_can_be_taken_back() {
    in_each_view(|lab| {
        lab.host("mkdir d; echo one | tee a b c d/e dev.db ' lead' 日本語 'new\nline'; echo dev.db >.gitignore");
        lab.commit_all();
        for is_stopped in [false, true] {
            let session = lab.start("budget.calls = 10");
            let before = session.sh(EVERYTHING).ok();
            session.sh("sed -i s/one/two/ a ' lead' 日本語 new*; rm -r b d; chmod 700 c; ln -s a link; mkdir empty; echo row >>dev.db; git add -A; git commit -qm work").ok();
            let after = session.sh(EVERYTHING).ok();
            for (target, expected) in [("1", &before), ("3", &after)] {
                is_stopped.then(|| session.ask("stop", &[]).ok());
                session.ask("rollback", &[target]).ok();
                session.ask("resume", &[]).ok();
                assert_eq!(&session.sh(EVERYTHING).ok(), expected);
            }
            let log = session.log();
            assert_eq!(
                log.iter().map(|step| step["tool"].as_str().unwrap()).collect::<Vec<_>>(),
                ["exec", "exec", "exec", "rollback", "exec", "rollback", "exec"]
            );
            assert_eq!((&log[3]["tree"], &session.status()["budget_left"]["calls"]), (&log[0]["tree"], &5.into()));
            assert_eq!(session.ask("diff", &["--from", "2", "--to", "6"]).ok(), "");
            session.ask("rollback", &["99"]).fails(125, "no step 99");
        }
    });
}

#[test]
fn a_build_after_a_rollback_or_an_undo_does_not_trust_stale_outputs() {
    in_each_view(|lab| {
        lab.write("Makefile", "out: in\n\tcp in out\n");
        lab.host("echo out >.gitignore; echo 1 >in");
        let session = lab.start("");
        let build = || session.sh("sleep .02; make -s; cat out").ok();
        assert_eq!(build(), "1");
        session.sh("sleep .02; echo 2 >in").ok();
        assert_eq!(build(), "2");
        session.ask("rollback", &["2"]).ok();
        assert_eq!((session.sh("cat out").ok(), build()), ("1".into(), "2".into()));
        // The build, and then the edit.
        session.ask("undo", &["6"]).ok();
        assert_eq!((session.sh("cat out").ok(), build()), ("1".into(), "2".into()));
        session.ask("undo", &["2"]).ok();
        assert_eq!(build(), "1");
    });
}

#[test]
fn a_rollback_is_exact_while_a_job_writes_and_the_job_lives_on() {
    in_each_view(|lab| {
        lab.host("mkdir d; echo x >d/f");
        let session = lab.start("");
        let start = lab.trace(&session.name)[0]["tree"].clone();
        let writer = "import itertools, subprocess, threading\n\
                      def write():\n  for n in itertools.count(): open(f'd/{n % 50}', 'w').write(str(n))\n\
                      threading.Thread(target=write).start()\nwhile True: subprocess.run(['touch', 'd/f'], check=True)";
        session.ask("exec", &["--background", "--", "python3", "-c", writer]).ok();
        for _ in 0..10 {
            eventually("more writes", || session.changed().contains("d/4"));
            let rewound = session.ask("rollback", &["0", "--json"]).json();
            assert_eq!(rewound["paused"], serde_json::json!([1]));
            assert_eq!(session.log()[rewound["step"].as_u64().unwrap() as usize - 1]["tree"], start);
        }
        eventually("more writes", || session.changed().contains("d/4"));
        session.ask("rollback", &["0"]).fails(0, "paused job 1 (python3");
        assert_eq!(session.ask("jobs", &["--output", "1"]).err, "");
    });
}

#[test]
fn a_job_that_cannot_be_paused_is_ended_and_the_rollback_says_so() {
    as_each_user(|lab| {
        let session = lab.start("commands.debug = true");
        let traced = "import ctypes, os, time\nif os.fork() == 0:\n  ctypes.CDLL(None).ptrace(0, 0, 0, 0)\n  while True: open('f', 'w').close()\ntime.sleep(99)";
        session.ask("exec", &["--background", "--", "python3", "-c", traced]).ok();
        eventually("the write", || session.changed() == "A f");
        session.ask("rollback", &["0"]).fails(0, "ended job 1");
        assert_eq!(session.sh("ls; pgrep python3 || :").ok(), "");
    });
}

#[test]
fn a_rollback_does_not_follow_a_link_that_took_a_folders_place() {
    in_each_view(|lab| {
        lab.host("mkdir d ../outside; echo inside >d/f; echo outside >../outside/f");
        let session = lab.start("");
        session.sh(&format!("rm -r d; ln -s {} d", lab.path("outside").display())).ok();
        session.ask("rollback", &["0"]).ok();
        assert_eq!((session.sh("cat d/f").ok(), lab.host("cat ../outside/f")), ("inside".into(), "outside".into()));
    });
}

#[test]
fn an_undo_keeps_later_steps_or_names_the_conflict() {
    in_each_view(|lab| {
        lab.host("seq 9 >f");
        lab.commit_all();
        for is_stopped in [false, true] {
            let session = lab.start("");
            for script in [
                "sed -i s/1/one/ f; mkdir d; touch d/a; git status",
                "sed -i s/9/nine/ f; touch d/b; git status",
                "sed -i s/nine/IX/ f",
            ] {
                session.sh(script).ok();
            }
            is_stopped.then(|| session.ask("stop", &[]).ok());
            assert_eq!(changes(&session.ask("undo", &["1", "--json"]).json()), "D d/a, M f");
            let refused = session.ask("undo", &["2", "--json"]).fails(1, "conflict: f: the same lines");
            assert_eq!((&refused.json()["error"]["conflicts"][0], &session.status()["step"]), (&"f".into(), &4.into()));
            session.ask("resume", &[]).ok();
            assert_eq!(session.sh("xargs <f; ls d").ok(), "1 2 3 4 5 6 7 8 IX\nb");
        }
    });
}

#[test]
fn a_fork_carries_history_policy_and_spending_and_goes_its_own_way() {
    in_each_view(|lab| {
        let parent = lab.start("commands.deny = ['date']\nbudget.calls = 7");
        parent.sh("echo 1 >f; touch ~/private").ok();
        let at_two = parent.sh(EVERYTHING).ok();
        parent.sh("echo 2 >f").ok();
        let fork = lab.session(parent.ask("fork", &["--at", "2", "--name", "child"]).ok());
        parent.sh("touch only-parent").ok();
        parent.ask("rm", &["--force"]).ok();
        lab.pinfold(&["gc"]).ok();

        let first = fork.call(&format!("{EVERYTHING}; test ! -e ~/private"));
        assert_eq!((first["stdout"].as_str().unwrap().trim_end(), &first["exit_code"]), (at_two.as_str(), &0.into()));
        assert_eq!((&first["step"], &first["budget_left"]["calls"]), (&3.into(), &3.into()));
        assert_eq!(fork.log()[0]["processes"][1]["argv"][0], "touch");
        fork.exec(&["date"]).fails(126, "refused");
        fork.ask("apply", &[]).ok();
        assert_eq!(lab.host("cat f; ls"), "1\nf");
        fork.ask("rollback", &["0"]).ok();
        assert_eq!(fork.sh("ls").ok(), "");
    });
}

#[test]
fn a_session_can_begin_with_anothers_workspace() {
    in_each_view(|lab| {
        lab.host("echo node_modules >.gitignore; mkdir secrets; echo x >secrets/a");
        lab.pinfold(&[
            "run",
            "--name",
            "install",
            "--",
            "sh",
            "-c",
            "mkdir node_modules; echo dep >node_modules/dep; echo lock >lock",
        ])
        .ok();
        assert_eq!(
            lab.pinfold(&[
                "run",
                "--name",
                "test",
                "--from",
                "last",
                "--",
                "sh",
                "-c",
                "cat node_modules/dep lock | tee result"
            ])
            .ok(),
            "dep\nlock"
        );
        let session = lab.session("test");
        assert_eq!((session.changed(), &session.status()["budget_left"]["calls"]), ("A result".into(), &9999.into()));
        session.ask("apply", &[]).fails(0, "`pinfold apply install` brings that");
        lab.pinfold(&["start", "--from", "install", "--policy", &lab.policy("workspace.hide = ['secrets/']")])
            .fails(125, "has secrets/a, which");
    });
}

#[test]
fn a_small_change_to_a_large_file_stores_little_and_every_form_of_it_comes_back() {
    in_each_view(|lab| {
        lab.host("head -c 20000001 /dev/urandom >data");
        let session = lab.start("");
        let change = |script: &str| session.sh(&format!("{script}; cksum data")).ok();
        let mut sums = vec![change("echo first | dd of=data bs=1M seek=3 conv=notrunc")];
        let before = lab.store_bytes();
        for script in
            ["echo second | dd of=data bs=1M seek=17 conv=notrunc", "echo more >>data", "truncate -s 17M data"]
        {
            sums.push(change(script));
        }
        assert!(lab.store_bytes() - before < 3 << 20);
        let other = lab.start("");
        other.sh("head -c 20M /dev/urandom >other; echo >>data").ok();
        other.ask("rm", &["--force"]).ok();
        lab.pinfold(&["gc"]).ok();
        assert!(lab.store_bytes() - before < 3 << 20);
        for (step, sum) in (1..).zip(&sums) {
            session.ask("rollback", &[&format!("{step}")]).ok();
            assert_eq!(&session.sh("cksum data").ok(), sum);
        }
        // A bundle has each form whole, under its plain hash.
        let bundle = session.export();
        lab.elsewhere(&["audit", &bundle]).ok();
        lab.pinfold(&["replay", &bundle, "--until", "2"]).ok();
        lab.pinfold(&["rm", "--force", "last"]).ok();
        assert_eq!(lab.host("find ../state/store/objects -size +1M"), "");
        session.ask("apply", &[]).ok();
        assert_eq!(lab.host("cksum data"), sums[3]);
        lab.host("for piece in ../state/store/pieces/objects/*/*; do printf damage | dd of=$piece conv=notrunc; done");
        assert_eq!(session.ask("audit", &[]).code, 1);
    });
}
