//! `replay`: what counts as divergence, and what does not.

use serde_json::Value;

use crate::lab::{Ran, as_each_user, feed, in_each_view};
use crate::server::Server;

fn results(replay: &Ran) -> String {
    let result = |step: &Value| step["result"].as_str().unwrap().replace("noise", "same");
    replay.json()["steps"].as_array().unwrap().iter().map(result).collect::<Vec<_>>().join(" ")
}

#[test]
fn real_work_replays_from_its_bundle_without_divergence() {
    in_each_view(|lab| {
        lab.write("add.c", "#include <stdio.h>\nint main(void) { printf(\"%d\\n\", 2 - 2); }\n");
        lab.write("Makefile", "add: add.c\n\tcc -o add add.c\n");
        lab.write(".gitignore", "/add\n");
        lab.commit_all();
        let session = lab.start("");
        session.ask("edit", &["add.c", "--old", "2 - 2", "--new", "2 + 2"]).ok();
        let test = "import subprocess, unittest\nclass Add(unittest.TestCase):\n    def test(self): assert subprocess.check_output('./add') == b'4\\n'\n";
        feed(&mut session.command("write", &["test_add.py"]), test.as_bytes()).ok();
        session.exec(&["make"]).ok();
        session.exec(&["make"]).ok();
        session.exec(&["python3", "-m", "unittest"]).ok();
        session
            .ask(
                "exec",
                &[
                    "--env",
                    "WHAT=add",
                    "--",
                    "sh",
                    "-c",
                    "git add -A && git commit -m \"Mend $WHAT\" && git log && date",
                ],
            )
            .ok();
        session.exec(&["git", "push"]);
        session.ask("rollback", &["2"]).ok();
        session.exec(&["git", "status", "--short"]).ok();
        let bundle = session.export();
        // Or the commit could get the same name again.
        std::thread::sleep(std::time::Duration::from_secs(1));
        let replay = lab.elsewhere(&["replay", "--json", &bundle]);
        assert_eq!((replay.code, results(&replay)), (0, ["same"; 9].join(" ")), "{}", replay.out);
        assert_eq!(replay.json()["steps"][5]["noise"].as_array().unwrap().len(), 2, "{}", replay.out);
        assert_eq!(lab.elsewhere(&["ls", "--json"]).ok(), "[]");
    });
}

#[test]
fn a_step_that_differs_is_shown_as_a_diff_and_the_next_goes_on_from_the_record() {
    as_each_user(|lab| {
        lab.write(".gitignore", "ignored\n");
        let session = lab.start("");
        session.sh("echo steady >first").ok();
        session.sh("od -An -N16 -tu1 /dev/urandom >random").ok();
        session.sh("cksum random").ok();
        session.sh("head -c 16 /dev/urandom | od -An -tu1").ok();
        session.sh(&format!("test $PINFOLD_SESSION = {} && sleep 0", session.name)).ok();
        session.sh("head -c 16 /dev/urandom >ignored").ok();
        let replay = session.ask("replay", &["--json"]);
        assert_eq!((replay.code, results(&replay).as_str()), (1, "same diverged same diverged diverged same"));
        let what = |step: usize, nth: usize| replay.json()["steps"][step - 1]["differences"][nth]["what"].clone();
        assert_eq!([what(2, 0), what(4, 0), what(5, 0), what(5, 1)], ["files", "stdout", "exit", "programs"]);
        let recorded = session.exec(&["cat", "random"]).ok();
        assert!(session.ask("replay", &[]).out.contains(&format!("-{recorded}\n")));
        assert_eq!(session.ask("replay", &["--json", "--strict"]).json()["steps"][5]["result"], "diverged");

        assert_eq!(session.ask("replay", &["--until", "2", "--name", "there"]).code, 1);
        assert_eq!(lab.session("there").sh("cat random; ls").ok(), format!("{recorded}\nfirst\nrandom"));
    });
}

#[test]
fn the_network_jobs_agents_and_approvals_replay_as_far_as_they_can() {
    as_each_user(|lab| {
        let server = Server::plain(lab);
        let session = lab.start(&format!("commands.ask = ['sort']\n{}", server.allowed()));
        session.sh(&format!("curl -sf {}/hello >fetched", server.url)).ok();
        session.sh("mkfifo /tmp/pipe; (exec cat fetched >/tmp/pipe) >/dev/null 2>&1 &").ok();
        let asking = session.command("exec", &["--", "sort", "/tmp/pipe"]).spawn().unwrap();
        crate::lab::eventually("the request", || lab.pinfold(&["approve", &format!("{}:1", session.name)]).code == 0);
        assert_eq!(Ran::of(asking).ok(), "hello");
        let agent = "import os; open('own', 'w').write('x'); os.system('cp own copied')";
        session.ask("exec", &["--agent", "--", "/usr/bin/python3", "-c", agent]).ok();
        let (asked, replay) = (lab.requests(), lab.elsewhere(&["replay", "--json", &session.export()]));
        assert_eq!((replay.code, lab.requests()), (0, asked), "{}", replay.out);
        let steps = replay.json()["steps"].as_array().unwrap().clone();
        let result = |words: &str| {
            steps.iter().find(|step| step["call"].as_str().unwrap().starts_with(words)).unwrap()["result"].clone()
        };
        assert_eq!(steps[0]["reason"], "it needed the network");
        assert_eq!([result("sort"), result("sh -c 'cp own"), result("agent")], ["same", "same", "skipped"]);
    });
}

#[test]
fn decisions_lists_what_another_policy_would_change_and_runs_nothing() {
    as_each_user(|lab| {
        let server = Server::plain(lab);
        lab.write("run.sh", "#!/usr/bin/env bash\ngit -C . status; touch made\n");
        lab.host("chmod +x run.sh");
        lab.commit_all();
        let session = lab.start(&server.allowed());
        session.exec(&["./run.sh"]).ok();
        session.exec(&["curl", "-s", &format!("{}/hello", server.url)]).ok();
        session.sh("git push");
        let bundle = session.export();
        let under = |policy: &str| {
            let ran = lab.elsewhere(&["replay", &bundle, "--policy", &lab.policy(policy), "--decisions", "--json"]);
            let line = |found: &Value| format!("{} {} {}", found["step"], found["kind"], found["now"]).replace('"', "");
            let lines: Vec<_> = ran.json()["differences"].as_array().unwrap().iter().map(line).collect();
            assert_eq!(ran.code, i32::from(!lines.is_empty()));
            lines.join(", ")
        };
        let with = |rules: &str| under(&format!("{rules}\n{}", server.allowed()));
        assert_eq!(with(""), "");
        assert_eq!(under(""), "2 network deny");
        assert_eq!(
            with("commands = { deny = ['git status'], allow = ['git push'], ask = ['curl'] }"),
            "1 command deny, 2 command ask, 3 command allow"
        );
        assert_eq!(with("commands.workspace = false"), "1 command deny");
        assert_eq!(with("workspace.protect = ['made']\nbudget.calls = 2"), "1 path deny, 3 budget deny");
        assert_eq!(lab.host("ls ../other/state/sessions ../other/state/store/layers | grep -vc '^$'"), "2");
    });
}
