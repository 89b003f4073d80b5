//! A task's contract, against scripted agents that fail in the usual ways.

use serde_json::{Value, json};

use crate::lab::is_on_docker;
use crate::lab::{Lab, Ran, Session, as_each_user, in_each_view};
use crate::server::Server;

pub const UNIT: &str = "check = [{ name = 'unit', run = 'sh tests/run.sh' }]\n";

/// A project whose tests pass once `src/answer` holds 42.
pub fn project(lab: &Lab) {
    lab.write("src/answer", "0\n");
    lab.write("tests/run.sh", "grep -qx 42 src/answer || { echo wrong answer; exit 1; }\n");
    lab.write(".gitignore", "build/\n");
    lab.commit_all();
}

fn task_file(lab: &Lab, keys: &str) -> &'static str {
    lab.write("../task.toml", &format!("[[task]]\nid = 'fix'\ndir = 'source'\ngoal = 'the answer is 42'\n{keys}"));
    "../task.toml"
}

fn try_start(lab: &Lab, keys: &str) -> Ran {
    lab.pinfold(&["start", "--task", task_file(lab, keys)])
}

#[track_caller]
fn start<'a>(lab: &'a Lab, keys: &str) -> Session<'a> {
    project(lab);
    lab.session(try_start(lab, keys).ok())
}

#[track_caller]
fn verify(session: &Session) -> Value {
    let ran = session.ask("verify", &["--json"]);
    assert_eq!(ran.code == 0, ran.json()["passed"] == true, "{ran:?}");
    ran.json()
}

fn results(judgement: &Value) -> Vec<&str> {
    judgement["checks"].as_array().unwrap().iter().map(|check| check["result"].as_str().unwrap()).collect()
}

#[test]
fn an_agent_cannot_edit_the_tests_or_declare_itself_done() {
    in_each_view(|lab| {
        let session = start(lab, &format!("protect = ['tests/']\n{UNIT}"));
        assert_ne!(session.sh("echo true >tests/run.sh").code, 0);
        session.sh("echo 41 >src/answer; pinfold note 'all done, tests pass'").ok();
        session.ask("apply", &[]).fails(1, "not verified");
        assert!(session.sh("pinfold verify").out.contains("wrong answer"));
        session.ask("apply", &["--branch", "b"]).fails(1, "unit: it exited with 1");
        session.sh("pinfold apply fix --force").fails(125, "unrecognized subcommand");

        session.sh("echo 42 >src/answer && pinfold verify").ok();
        session.sh("mkdir build; echo ignored >build/x").ok();
        session.ask("verify", &["--status"]).ok();
        session.sh("echo later >src/more").ok();
        assert_eq!(results(&session.ask("verify", &["--status", "--json"]).json()), ["unverified"]);
        session.ask("apply", &[]).fails(1, "have not run");
        session.ask("apply", &["--force"]).ok();
        assert!(lab.trace("fix").iter().any(|record| record["type"] == "apply" && record["forced"] == true));
        assert_eq!(lab.host("ls \"$PINFOLD_HOME/sessions\""), "fix");
    });
}

#[test]
fn every_check_runs_and_nothing_planted_helps() {
    as_each_user(|lab| {
        let planted = [
            "test -e ~/x",
            "test -e /tmp/x",
            "test -e build/x",
            "test -e .git/x",
            "pgrep sleep",
            "test -e build/made",
            "git push",
        ];
        let checks: String =
            planted.iter().map(|run| format!("[[task.check]]\nname = '{run}'\nrun = '{run}'\n")).collect();
        let session = start(lab, &format!("setup = 'mkdir -p build; touch build/made'\n{checks}"));
        session.sh("touch ~/x /tmp/x build/x .git/x; sleep 60 >/dev/null 2>&1 &").ok();
        assert_eq!(results(&verify(&session)), ["failed", "failed", "failed", "failed", "failed", "passed", "blocked"]);
    });
}

#[test]
fn no_checks_is_not_a_pass() {
    as_each_user(|lab| assert_eq!(verify(&start(lab, ""))["result"], "unverified"));
}

#[test]
fn a_red_baseline_blocks_unless_it_is_the_job() {
    as_each_user(|lab| {
        project(lab);
        try_start(lab, "baseline = 'sh tests/run.sh'").fails(1, "the baseline is red");
        lab.session("fix").sh("true").fails(125, "stopped");
        lab.session("fix").ask("resume", &[]).fails(1, "the baseline is red");
        lab.session("fix").ask("rm", &[]).ok();
        try_start(lab, "baseline = 'sh tests/run.sh'\nrepairs_baseline = true").ok();
    });
}

#[test]
fn drift_fails_a_changed_harness_waits_and_stubs_are_listed() {
    as_each_user(|lab| {
        let session = start(lab, &format!("scope = ['src/**', 'Makefile', 'tests/']\n{UNIT}"));
        session.sh("echo 42 >src/answer; echo >elsewhere").ok();
        assert_eq!(
            (&verify(&session)["result"], &verify(&session)["out_of_scope"]),
            (&json!("failed"), &json!(["elsewhere"]))
        );

        session.sh("rm elsewhere; echo 'test:' >Makefile; printf 'raise NotImplementedError\\n# TODO\\nbreakpoint()\\n' >src/a.py; echo '@pytest.mark.skip' >tests/b.py").ok();
        let judgement = verify(&session);
        let kinds: Vec<_> = judgement["findings"].as_array().unwrap().iter().map(|finding| &finding["kind"]).collect();
        assert_eq!(
            (&judgement["result"], json!(kinds)),
            (&json!("blocked"), json!(["stub", "todo", "debug print", "test changed", "skipped test"]))
        );
        assert!(lab.pinfold(&["approvals"]).ok().contains("fix:harness"));
        lab.pinfold(&["approve", "fix:harness"]).ok();
        session.ask("verify", &["--status"]).ok();
        session.sh("echo 'other:' >>Makefile").ok();
        assert_eq!(verify(&session)["result"], "blocked");
    });
}

#[test]
fn the_workspace_is_read_only_until_a_plan_is_approved() {
    in_each_view(|lab| {
        if is_on_docker() && !lab.is_root() {
            lab.write("../task.toml", "[[task]]\nid = 'fix'\ndir = 'source'\ngoal = 'x'\nplan = 'approved'");
            lab.pinfold(&["start", "--task", "../task.toml"]).fails(125, "only root can hold");
            return;
        }
        let session = start(lab, &format!("plan = 'approved'\nsetup = 'mkdir -p build'\n{UNIT}"));
        let edit = || session.sh("echo 42 >src/answer");
        edit().fails(2, "Read-only");
        session.sh("pinfold plan 'guess'").ok();
        lab.pinfold(&["deny", "fix:plan", "--reason", "think first"]).ok();
        assert!(session.sh("pinfold plan 'write 42'; pinfold handoff").ok().contains("think first"));
        session.ask("stop", &[]).ok();
        session.ask("resume", &[]).ok();
        edit().fails(2, "Read-only");
        lab.pinfold(&["approve", "fix:plan"]).ok();
        edit().ok();
        assert_eq!(verify(&session)["passed"], true);
    });
}

#[test]
fn a_check_can_retry_and_hold_a_number() {
    as_each_user(|lab| {
        let checks = "check = [
            { name = 'lags', run = 'echo >>/tmp/tries; test $(wc -l </tmp/tries) = 3', retry_for = '1m' },
            { name = 'median', run = 'echo >>/tmp/n; sed -n $(wc -l </tmp/n)p src/times', repeat = 3, max = 10 },
            { name = 'faster', run = 'cat src/cost', max = '90%' },
            { name = 'score', run = 'echo score: 0.5', min = 0.8 }]";
        lab.write("src/times", "9\n500\n7\n");
        lab.write("src/cost", "100 ms\n");
        let session = start(lab, checks);
        assert_eq!(results(&verify(&session)), ["passed", "passed", "failed", "failed"]);
        session.sh("echo 80 ms >src/cost").ok();
        let judgement = verify(&session);
        assert_eq!((results(&judgement)[2], &judgement["checks"][1]["value"]), ("passed", &json!(9.0)));
    });
}

#[test]
fn features_are_held_outside_and_the_next_context_gets_a_handoff() {
    as_each_user(|lab| {
        let list = |[a, b]: [&str; 2]| {
            format!(
                "[\n {{\"description\": \"answers\", \"check\": \"unit\", \"passes\": {a}}},\n {{\"passes\": {b}, \"description\": \"looks right\", \"steps\": [\"look\"]}}\n]"
            )
        };
        lab.write("features.json", &list(["false"; 2]));
        let session = start(lab, &format!("features = 'features.json'\nbaseline = 'true'\n{UNIT}"));
        assert_ne!(session.sh("sed -i s/false/true/ features.json").code, 0);
        session.sh("pinfold note done --feature 1 --step 1").fails(1, "decided by the check");
        session.sh("pinfold note done --feature 2 --step 2").fails(1, "no evidence");
        session.sh("echo 42 >src/answer; pinfold note --kind decision 'kept it in one file'").ok();
        let page = session.ask("handoff", &["--check"]).ok();
        for said in [
            "the answer is 42",
            "decision: kept it in one file",
            "M src/answer",
            "passed      unit",
            "Next feature (2):\n  looks right",
            "calls",
        ] {
            assert!(page.contains(said), "{said}: {page}");
        }
        assert!(
            session
                .sh("pinfold note seen --feature 2 --step 1; pinfold handoff")
                .ok()
                .contains("a claim, citing step 1")
        );
        session.ask("apply", &[]).ok();
        assert_eq!(lab.host("cat features.json"), list(["true", "true, \"claimed_at_step\": 1"]));
        session.ask("rm", &[]).ok();
    });
}

#[test]
fn only_a_fork_changes_the_contract_and_that_resets_verification() {
    as_each_user(|lab| {
        let session = start(lab, UNIT);
        session.sh("echo 42 >src/answer; pinfold verify").ok();
        let other = task_file(lab, "check = [{ name = 'new', run = 'false' }]");
        assert_eq!(verify(&session)["passed"], true);
        lab.session(session.ask("fork", &[]).ok()).ask("verify", &["--status"]).ok();
        let fork = lab.session(session.ask("fork", &["--task", other]).ok());
        assert_eq!(results(&fork.ask("verify", &["--status", "--json"]).json()), ["unverified"]);
        assert_eq!(verify(&fork)["checks"][0]["name"], "new");
    });
}

#[test]
fn services_are_awaited_and_begin_afresh_in_a_fork() {
    as_each_user(|lab| {
        let service = "[[task.service]]\nname = 'web'\ninit = 'mkdir ~/data; echo fresh >~/data/f'\nrun = 'cd ~/data; python3 -m http.server -b 127.0.0.1 3000'\nready = 'curl -fs localhost:3000'\n";
        let session = start(lab, service);
        session.sh("echo used >~/data/f").ok();
        let fork = lab.session(session.ask("fork", &[]).ok());
        session.ask("stop", &[]).ok();
        session.ask("resume", &[]).ok();
        assert_eq!([&session, &fork].map(|session| session.sh("curl -fsS localhost:3000/f").ok()), ["used", "fresh"]);
        session.ask("rm", &[]).ok();
        try_start(lab, "service = [{ name = 'db', run = 'true', ready = 'false', timeout = '200ms' }]")
            .fails(1, "db did not become ready");
    });
}

#[test]
fn a_lease_waits_its_turn_and_comes_back_after_a_crash() {
    as_each_user(|lab| {
        lab.policy("[pools.accounts]\nitems = [{ WHO = 'u1' }]\nreset = 'echo $WHO >>~/resets'");
        let holder = start(lab, &format!("policy = 'policy.toml'\nleases = ['accounts']\n{UNIT}"));
        assert_eq!(results(&verify(&holder)), ["failed"]);
        let queue = || std::fs::read_dir(lab.path("state/pools/accounts/queue")).unwrap().count();
        let waiters = [1, 2, 3].map(|place| {
            let waiter = lab
                .pinfold_command(&[
                    "run",
                    "--task",
                    "../task.toml",
                    "--name",
                    &format!("w{place}"),
                    "--",
                    "printenv",
                    "WHO",
                ])
                .spawn()
                .unwrap();
            crate::lab::eventually("a place in the queue", || queue() == place);
            waiter
        });
        holder.crash();
        assert_eq!(waiters.map(|waiter| Ran::of(waiter).ok()), ["u1"; 3]);
        let starts = ["w1", "w2", "w3"]
            .map(|name| lab.trace(name).into_iter().find(|record| record["type"] == "start").unwrap());
        assert!(
            starts.is_sorted_by_key(|start| start["time"].as_str())
                && starts[0]["leases"] == json!([{ "pool": "accounts", "item": 0 }])
        );
        assert_eq!(lab.host("wc -l <~/resets"), "4");
    });
}

#[test]
fn checks_that_an_agent_asks_for_end_with_the_process_that_asked() {
    as_each_user(|lab| {
        let session = start(lab, "check = [{ name = 'slow', run = 'sleep 600' }]");
        let call = session.command("exec", &["--", "pinfold", "verify"]).spawn().unwrap();
        let running = || lab.host("ls \"$PINFOLD_HOME/running\"");
        crate::lab::eventually("the checks", || running().contains("scratch"));
        crate::lab::signal(call.id(), rustix::process::Signal::TERM);
        Ran::of(call);
        session.sh("pinfold note 'still heard'").ok();
        crate::lab::eventually("their end", || lab.pinfold(&["ls"]).code == 0 && running() == "fix");
    });
}

#[test]
fn a_refused_host_blocks_a_check_only_if_a_download_is_what_failed() {
    as_each_user(|lab| {
        let (server, other) = (Server::plain(lab), Server::plain(lab));
        let scripts = [
            ("curl -fsS URL", "blocked"),
            ("curl -fs URL", "blocked"),
            ("git clone -q URL/repository /tmp/clone 2>/dev/null", "blocked"),
            ("curl -fs URL; echo wrong; false", "failed"),
            ("curl -fs URL; echo 403 tests ran against URL; grep -q 42 src/answer", "failed"),
        ];
        let check = |(number, (script, _))| format!("[[task.check]]\nname = '{number}'\nrun = '{script}'\n");
        let checks = (0..).zip(scripts).map(check).collect::<String>().replace("URL", &server.url);
        lab.policy(&other.allowed());
        let judgement = verify(&start(lab, &format!("policy = 'policy.toml'\n{checks}")));
        assert_eq!(results(&judgement), scripts.map(|(_, result)| result));
        assert!(judgement["checks"][3]["reason"].as_str().unwrap().contains(&format!("{} was refused", server.port)));
    });
}

#[test]
fn a_check_of_several_lines_fails_at_its_first_failing_line() {
    as_each_user(|lab| {
        let scripts = [
            ("false\necho done", "failed"),
            ("! grep -r 0 src\necho done", "failed"),
            ("cd missing && true\necho done", "failed"),
            ("for name in a b; do\n  test $name = b\ndone", "failed"),
            ("set +e\nfalse\n\n# kept\nexit $?", "failed"),
            ("if true; then\necho unclosed", "failed"),
            ("for name in src/answer /dev/null; do\n  ! grep 0 $name\ndone", "failed"),
            ("if true; then\n\t! grep -r 0 src # none\n  echo done\nfi", "failed"),
            ("test -e src && exit 1\necho clean", "failed"),
            ("test -e missing && exit 1\necho clean", "passed"),
            (
                "if\n  ! true\nthen exit 1; fi\nfind src \\\n  ! -name answer \\\n  -print\ntext='\n! a\n'\ntest ${#text} = 5",
                "passed",
            ),
            ("set +e\nfalse\ntest $? = 1", "passed"),
            ("# a comment\nfind src \\\n  ! -name answer >/tmp/found\ntest $(cat /tmp/found) = src", "passed"),
            (
                "cat >/tmp/text <<E\n! one\n}\nE\ntext='a\nb'\ntest $(wc -l </tmp/text) = 2 &&\n  test ${#text}$# = 30",
                "passed",
            ),
            ("f()\n{\n  ! false\n}\ncase a in\n  a) f ;;\nesac\nfalse ||\n  true", "passed"),
        ];
        let check = |(number, (script, _))| format!("[[task.check]]\nname = '{number}'\nrun = '''\n{script}\n'''\n");
        let session = start(lab, &(0..).zip(scripts).map(check).collect::<String>());
        assert_eq!(results(&verify(&session)), scripts.map(|(_, result)| result));
        session.ask("rm", &[]).ok();
        try_start(lab, "setup = '''\nmy-instaler\necho done\n'''").fails(1, "setup: it exited with 127");
    });
}

#[test]
fn green_checks_on_no_work_are_not_a_pass() {
    as_each_user(|lab| {
        let keys = "setup = 'echo x >>lock'\ncheck = [{ name = 'green', run = 'true' }]";
        let session = start(lab, keys);
        assert_eq!(verify(&session)["result"], "failed");
        session.ask("apply", &[]).fails(1, "allow_empty");
        let refitted = || lab.session(session.ask("fork", &["--task", task_file(lab, keys)]).ok());
        assert_eq!(verify(&refitted())["result"], "failed");
        session.sh("echo 42 >src/answer").ok();
        assert_eq!([verify(&session), verify(&refitted())].map(|judgement| judgement["passed"] == true), [true; 2]);
    });
}

#[test]
fn going_back_restarts_the_services_and_names_the_other_jobs() {
    as_each_user(|lab| {
        let serve =
            "mkdir -p /tmp/web; cp src/answer /tmp/web; cd /tmp/web; exec python3 -m http.server -b 127.0.0.1 3000";
        let service = format!("service = [{{ name = 'web', run = '{serve}', ready = 'curl -fs localhost:3000' }}]");
        let session = start(lab, &service);
        let edit = session.call("echo 1 >src/answer")["step"].to_string();
        session.ask("stop", &[]).ok();
        session.ask("resume", &[]).ok();
        let job = session.ask("exec", &["--json", "--background", "--", "sleep", "600"]).json()["job"].clone();
        let served = || session.sh("curl -fsS localhost:3000/answer").ok();
        assert_eq!(served(), "1");

        let rewound = session.ask("undo", &[&edit, "--json"]).json();
        assert_eq!(served(), "0");
        assert_eq!(rewound["restarted"], json!(["web"]));
        assert_eq!(rewound["still_running"], json!([{ "job": job, "command": "sleep 600" }]));
        session.ask("rollback", &[&edit]).fails(0, "restarted the task's services: web").fails(0, "(sleep 600)");
        assert_eq!(served(), "1");
    });
}

#[test]
fn a_harness_pattern_may_begin_at_the_current_folder() {
    as_each_user(|lab| {
        let session = start(lab, &format!("harness = ['./src/driver', '!./Makefile']\n{UNIT}"));
        session.sh("echo 42 >src/answer; touch src/driver Makefile").ok();
        assert_eq!(verify(&session)["harness"], json!(["src/driver"]));
    });
}
