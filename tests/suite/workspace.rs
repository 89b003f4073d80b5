//! The base, checkpoints and `diff`.

use crate::lab::{CONTENT, EVERYTHING, as_each_user, changes, eventually, in_each_view};

#[test]
fn every_kind_of_change_is_seen() {
    in_each_view(|lab| {
        lab.host(
            "mkdir -p d/e x y; echo one >f; echo two >g; echo deep >d/e/f; echo x >x/f; echo y >y/f; touch -r x/f y/f",
        );
        let session = lab.start("");
        for (script, expected) in [
            ("cat f; touch g", ""),
            ("sed -i s/one/1/ f", "M f"),
            ("cp -p g /tmp/g; echo TWO >g; touch -r /tmp/g g", "M g"),
            ("chmod 000 f", "M f"),
            ("ln -s g link; mkdir empty", "A empty, A link"),
            ("rm -r d; mkdir d; touch d/new", "D d/e/f, A d/new"),
            ("mkdir -p n/e/w; echo a >n/e/w/f", "A n/e/w/f"),
            ("echo b >n/e/w/f", "M n/e/w/f"),
            ("mv x t; mv y x; mv t y", "M x/f, M y/f"),
            ("echo z >x/f", "M x/f"),
            ("rm g; mkdir g; touch g/in; chmod 000 g", "D g, A g/in"),
            ("mkfifo pipe", ""),
        ] {
            assert_eq!(changes(&session.call(script)), expected, "{script}");
        }
    });
}

#[test]
fn a_write_through_another_name_or_a_mapping_is_seen() {
    in_each_view(|lab| {
        lab.host("mkdir d; echo a >a; echo b >b; echo mapped >m");
        let session = lab.start("");
        assert_eq!(changes(&session.call("ln a d/a")), "A d/a");
        assert_eq!(changes(&session.call("echo more >>d/a")), "M a, M d/a");
        assert_eq!(changes(&session.call("ln b d/b; echo more >>d/b; rm d/b")), "M b");

        let mapper = "import ctypes, os\nlibc = ctypes.CDLL(None); libc.mmap.restype = ctypes.c_void_p\nfd = os.open('m', os.O_RDWR)\n\
                      at = libc.mmap(None, 4, 3, 1, fd, 0); os.close(fd)\n\
                      for turn in b'XY':\n  open('/tmp/go').read(); ctypes.memset(at, turn, 1); open('/tmp/done', 'w').close()";
        session.sh("mkfifo /tmp/go /tmp/done").ok();
        session.ask("exec", &["--background", "--", "python3", "-c", mapper]).ok();
        for expected in ["Xapped", "Yapped"] {
            assert_eq!(changes(&session.call("echo >/tmp/go; cat /tmp/done")), "M m");
            assert!(session.ask("diff", &[]).ok().contains(expected));
        }
    });
}

#[test]
fn changes_are_seen_when_there_are_too_many_to_be_notified_of() {
    in_each_view(|lab| {
        lab.host("mkdir many other; echo x >other/f");
        let session = lab.start("");
        // With the supervisor paused, nothing empties the kernel's queue.
        let flood = "import os\nopen('/tmp/go').read()\nfor n in range(12000): open(f'many/{n}', 'w').close()\nopen('other/f', 'w').write('y\\n')";
        session.sh("mkfifo /tmp/go").ok();
        session
            .ask(
                "exec",
                &[
                    "--background",
                    "--",
                    "sh",
                    "-c",
                    "python3 -c \"$0\" & sleep 1; echo >/tmp/go; wait; echo >~/finished",
                    flood,
                ],
            )
            .ok();
        let pid = session.status()["pid"].as_u64().unwrap() as u32;
        session.wait_for_process("sleep");
        crate::lab::signal(pid, rustix::process::Signal::STOP);
        eventually("the flood", || lab.path(&format!("state/sessions/{}/home/finished", session.name)).exists());
        crate::lab::signal(pid, rustix::process::Signal::CONT);
        let changed = session.changed();
        assert!(changed.ends_with("M other/f") && changed.matches("A many/").count() == 12_000);
    });
}

#[test]
fn what_a_job_changes_between_calls_is_a_step_of_its_own() {
    in_each_view(|lab| {
        let session = lab.start("");
        session.sh("(while test ! -e ~/go; do sleep .02; done; touch by-job; : >~/finished) &").ok();
        let home = lab.path(&format!("state/sessions/{}/home", session.name));
        std::fs::write(home.join("go"), "").unwrap();
        eventually("the job", || home.join("finished").exists());
        let answer = session.call("touch by-call");
        assert_eq!((changes(&answer), &answer["budget_left"]["calls"]), ("A by-call".into(), &9998.into()));
        let between = &session.log()[1];
        assert_eq!((&between["tool"], changes(between)), (&"background".into(), "A by-job".into()));
        assert!(between["processes"].to_string().contains("by-job"));
    });
}

#[test]
fn a_session_keeps_the_source_as_it_was_and_a_later_one_sees_it_as_it_is() {
    in_each_view(|lab| {
        lab.host("mkdir -p d/e; echo 0 >count; echo x >d/e/f; head -c 3000000 /dev/urandom >big");
        let first = lab.start("");
        let at_first = lab.host(EVERYTHING);
        let edits = [
            "rm -r d",
            "echo f >d",
            "rm d; mkdir d; echo g >d/g",
            "chmod 700 d",
            "ln -s d l",
            "mv d e",
            "rm l; mkdir l",
        ];
        for (round, edit) in edits.iter().cycle().take(7).chain([&":"; 12]).enumerate() {
            lab.host(&format!("{edit}; echo {round} >count"));
            assert_eq!(lab.pinfold(&["run", "--", "sh", "-c", EVERYTHING]).ok(), lab.host(EVERYTHING), "{edit}");
        }
        assert_eq!(first.sh(EVERYTHING).ok(), at_first);
        assert!(lab.store_bytes() < 5_500_000, "the large file was stored twice");
    });
}

#[test]
fn an_untouched_large_file_is_stored_once() {
    in_each_view(|lab| {
        lab.host("truncate -s 1G huge");
        let session = lab.start("");
        let before = lab.store_bytes();
        for round in 0..20 {
            session.sh(&format!("echo {round} >small")).ok();
        }
        assert!(lab.store_bytes() - before < 1 << 20);
    });
}

#[test]
fn untracked_credentials_are_hidden_and_the_start_says_so() {
    in_each_view(|lab| {
        lab.host("echo fixture >test.key");
        lab.commit_all();
        lab.host(
            "mkdir -p deploy .venv/site-packages/certifi; echo top-secret | tee .env deploy/id_rsa; echo x | tee .env.example .env.test .venv/site-packages/certifi/roots.pem
             git remote add origin https://ci:top-secret@example.com/r.git",
        );
        let started = lab
            .pinfold(&["start", "--policy", &lab.policy("workspace.show = ['.env.test']")])
            .fails(0, "named like credentials: .env, deploy/id_rsa\n");
        let session = lab.session(started.ok());
        let seen =
            session.sh("find . -name .git -prune -o -type f -print | sort | xargs; git remote get-url origin").ok();
        assert_eq!(
            seen,
            "./.env.example ./.env.test ./.venv/site-packages/certifi/roots.pem ./test.key\nhttps://example.com/r.git"
        );
        assert!(!lab.state_contains("top-secret"));
        // It would replace a file that the session never saw.
        session.sh("echo own >.env").ok();
        assert_eq!(session.ask("diff", &[]).fails(0, "hidden, excluded or protected files: .env").out, "");
    });
}

#[test]
fn hidden_and_excluded_paths_are_neither_seen_nor_stored() {
    in_each_view(|lab| {
        lab.host("mkdir secrets data src; echo top-secret | tee secrets/a data/b src/c.vault; echo x | tee secrets/README src/main");
        let session =
            lab.start("[workspace]\nhide = ['secrets/', '*.vault']\nshow = ['secrets/README']\nexclude = ['./data']");
        assert_eq!(session.sh("find . -type f | sort | xargs").ok(), "./secrets/README ./src/main");
        assert!(!lab.state_contains("top-secret"));
    });
}

#[test]
fn git_apply_of_the_patch_gives_the_same_tree_as_apply() {
    in_each_view(|lab| {
        lab.host("seq 100 >long; printf 'no end' >open; printf 'a\\r\\nb\\rc\\n' >crlf; head -c 3000 /dev/urandom | tee old.bin >gone.bin; echo x | tee tool swap; ln -s long link; mkdir d; touch d/f empty");
        lab.commit_all();
        let session = lab.start("");
        let work = "sed -i -e 1d -e 's/^5.$/x/' -e '$a end' long; printf ' yet' >>open; printf 'd\\r\\n' >>crlf; printf '\\0' | cat - long >old.bin
                    rm gone.bin empty swap link; chmod +x tool; ln -s tool swap; echo file >link; rm -r d; echo file >d; touch new-empty
                    for name in ' lead' '日本語' 'new\nline' 'q\"uote' \"$(printf 'bad\\377')\"; do echo x >\"$name\"; done";
        session.sh(work).ok();
        lab.host(&format!(
            "cp -a . ../patched; $PINFOLD diff {0} | git -C ../patched apply; $PINFOLD apply {0}",
            session.name
        ));
        assert_eq!(lab.host(&format!("cd ../patched; {CONTENT}")), lab.host(CONTENT));
        let tree = "git add -A && git write-tree";
        assert_eq!(lab.host(tree), session.sh(tree).ok());
    });
}

#[test]
fn the_delivery_leaves_out_git_and_ignored_files_and_says_so() {
    as_each_user(|lab| {
        lab.host("printf '*.log\\nbuild/\\n' >.gitignore; echo x >tracked.log; git init -q; git add -f .; git update-index --index-version 4; git commit -qm base");
        let session = lab.start("");
        session.sh("mkdir build; touch build/out a.log a.tmp src; echo y >tracked.log").ok();
        session.sh("echo '*.tmp' >.gitignore; git commit -qam change").ok();
        assert_eq!(session.changed(), "M .gitignore, A src, M tracked.log");
        session.ask("diff", &[]).fails(0, "left out 3 changes to ignored files");
        assert_eq!(session.ask("diff", &["--name-status", "--ignored"]).ok().lines().count(), 6);
        assert_eq!(session.ask("diff", &["--name-status", "--step", "2"]).ok(), "M\t.gitignore");
        assert!(session.ask("diff", &["--stat"]).ok().ends_with("3 files changed, 2 insertions(+), 3 deletions(-)"));
    });
}

#[test]
fn a_link_to_the_outside_is_recorded_and_never_followed() {
    in_each_view(|lab| {
        lab.host("mkdir d ../outside; echo x >d/f; echo top-secret >../outside/f");
        let session = lab.start("");
        assert_eq!(
            changes(&session.call(&format!("rm -r d; ln -s {} d", lab.path("outside").display()))),
            "D d/f, A d"
        );
        assert!(!session.ask("diff", &[]).ok().contains("top-secret") && !lab.state_contains("top-secret"));
    });
}

#[test]
fn folders_nested_past_the_limit_are_refused_and_the_session_goes_on() {
    in_each_view(|lab| {
        let session = lab.start("");
        session.python("import os\nfor _ in range(300): os.mkdir('d'); os.chdir('d')").fails(137, "nested too deeply");
        session.sh("rm -r d").ok();
    });
}
