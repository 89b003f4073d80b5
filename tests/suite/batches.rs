//! `pinfold batch`.

use serde_json::{Value, json};

use crate::lab::{Lab, Ran, as_each_user, eventually, signal};
use crate::tasks::{UNIT, project};

const BATCH: [&str; 3] = ["batch", "--json", "../tasks.toml"];

pub fn write(lab: &Lab, text: &str) {
    lab.write("../tasks.toml", &format!("[defaults]\ndir = 'source'\n{text}"));
}

fn batch(lab: &Lab, options: &[&str]) -> Value {
    let ran = lab.pinfold(&[&BATCH, options].concat());
    assert_eq!(ran.code == 0, ran.json()["passed"] == true, "{ran:?}");
    println!("{}", ran.out);
    ran.json()
}

pub fn column(report: &Value, key: &str) -> Value {
    report["tasks"].as_array().unwrap().iter().map(|task| task[key].clone()).collect()
}

#[test]
fn failures_are_handed_back_and_retries_are_bounded() {
    as_each_user(|lab| {
        project(lab);
        lab.policy("notify.command = 'echo $PINFOLD_EVENT $PINFOLD_SESSION >>~/heard'\nbudget.calls = 20");
        let tasks = r#"attempts = 4
            policy = 'policy.toml'
            [[task]]
            id = 'learns'
            run = 'case "$PINFOLD_FAILURES" in *"wrong answer"*) echo 42 >src/answer; esac'
            [[task]]
            id = 'repeats'
            run = 'true'
            [[task]]
            id = 'flails'
            run = 'mktemp src/XXXXXXXX; ls src >>tests/run.sh; sed -i "1i ls src" tests/run.sh'
            [[task]]
            id = 'runs-away'
            run = 'while :; do sh -c true; done'
            [[task]]
            id = 'stuck'
            run = 'pinfold block "no test account"; echo 42 >src/answer'
            [[task]]
            id = 'later'
            needs = ['stuck']
            [[task]]
            id = 'unchecked'
            check = []"#;
        write(lab, &format!("{UNIT}{tasks}"));
        let report = batch(lab, &["--junit", "../junit.xml"]);
        assert_eq!(
            column(&report, "result"),
            json!(["passed", "failed", "failed", "failed", "blocked", "blocked", "unverified"])
        );
        assert_eq!(column(&report, "attempts"), json!([2, 2, 4, 1, 0, 0, 1]));
        eventually("the hook", || lab.host("cat ~/heard").contains("blocked stuck"));
        assert_eq!(lab.host("python3 -c 'import xml.etree.ElementTree as x; print(*(len(x.parse(\"../junit.xml\").findall(\"*/\" + tag)) for tag in (\"failure\", \"error\", \"skipped\")))'"), "3 2 1");
    });
}

#[test]
fn a_task_runs_once_however_often_the_file_is_run_and_again_when_it_changes() {
    as_each_user(|lab| {
        project(lab);
        let tasks = |last: &str| {
            format!("{UNIT}run = 'echo 42 >src/answer'\n[[task]]\nid = 'quick'\n[[task]]\nid = 'slow'\nrun = '{last}'")
        };
        write(lab, &tasks("test -e ~/began || { touch ~/began; sleep 99; }; echo 42 >src/answer"));
        let first = lab.pinfold_command(&BATCH).args(["-j", "1"]).spawn().unwrap();
        lab.session("slow").wait_for_process("sleep");
        signal(first.id(), rustix::process::Signal::KILL);
        Ran::of(first);
        let reports = std::thread::scope(|scope| {
            [(); 3].map(|()| scope.spawn(|| batch(lab, &[]))).map(|run| run.join().unwrap())
        });
        assert!(reports.iter().all(|report| report["passed"] == true));
        let runs = |name: &str| lab.session(name).log().iter().filter(|step| step["tool"] == "agent").count();
        assert_eq!((runs("quick"), runs("slow")), (1, 2));

        write(lab, &tasks("echo 41 >src/answer"));
        let report = batch(lab, &[]);
        assert_eq!(
            (column(&report, "earlier"), column(&report, "result")),
            (json!([true, false]), json!(["passed", "failed"]))
        );
        assert_eq!(lab.session("slow").changed(), "M src/answer");
    });
}

#[test]
fn apply_leaves_out_work_that_passes_only_alone() {
    as_each_user(|lab| {
        project(lab);
        let task = |id: &str, run: &str, check: &str| {
            format!("[[task]]\nid = '{id}'\nrun = '{run}'\ncheck = [{{ name = 'c', run = '{check}' }}]\n")
        };
        write(
            lab,
            &[
                task("a", "touch a", "test ! -e b"),
                task("b", "touch b", "true"),
                task("c", "echo c >a", "true"),
                task("d", "cp a d", "test -e d") + "needs = ['a']",
            ]
            .concat(),
        );
        for _ in 0..2 {
            let report = batch(lab, &["--apply"]);
            assert_eq!(
                (&report["passed"], column(&report, "applied")),
                (&json!(false), json!([true, false, false, true]))
            );
            assert_eq!(lab.host("git status --short"), "?? a\n?? d");
        }
    });
}

#[test]
fn a_bad_file_starts_nothing() {
    as_each_user(|lab| {
        for (second, message) in [
            ("id = 'a'", "tasks.toml:5: the id `a` is used twice"),
            ("id = 'b'\nneeds = ['aa']", "the nearest is `a`"),
            ("id = 'b'\nneeds = ['b']", "cycle"),
            ("id = 'b'\nleases = ['phones']", "no [pools.phones]"),
            ("id = 'b'\nscop = []", "tasks.toml:7: unknown key `scop`"),
            ("id = '../b'", "../b"),
        ] {
            write(lab, &format!("[[task]]\nid = 'a'\n[[task]]\n{second}"));
            lab.pinfold(&BATCH).fails(125, message);
        }
        assert_eq!(lab.host("ls \"$PINFOLD_HOME/sessions\""), "");
    });
}

#[test]
fn the_example_passes() {
    as_each_user(|lab| {
        for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/batch")).unwrap().flatten() {
            lab.write(file.file_name().to_str().unwrap(), &std::fs::read_to_string(file.path()).unwrap());
        }
        assert!(
            lab.pinfold(&["batch", "tasks.toml", "--apply"]).ok().contains("example-perimeter, 2 attempts, applied")
        );
        lab.host("python3 -B -m unittest");
    });
}

#[test]
#[ignore = "needs PostgreSQL"]
fn sixteen_tasks_with_a_database_and_a_server_each_share_three_accounts() {
    as_each_user(|lab| {
        let bin = lab.host("ls -d /usr/lib/postgresql/*/bin | tail -1");
        lab.write("done", &(1..=16).map(|n| format!("task {n}: open\n\n")).collect::<String>());
        lab.commit_all();
        lab.policy("pools.accounts.items = [{ ACCOUNT = 'u1' }, { ACCOUNT = 'u2' }, { ACCOUNT = 'u3' }]");
        let defaults = format!(
            r#"policy = 'policy.toml'
            leases = ['accounts']
            run = '''set -e; psql -h localhost postgres -c 'create table mine (x int)'; curl -fs localhost:3000; sed -i "s/^task $PINFOLD_TASK: open/task $PINFOLD_TASK: $ACCOUNT/" done'''
            check = [{{ name = 'fresh', run = '''psql -h localhost postgres -c 'create table mine (x int)' && grep "^task $PINFOLD_TASK: u" done''' }}]
            service = [
                {{ name = 'db', init = '{bin}/initdb -N ~/db', run = '{bin}/postgres -F -D ~/db -k /tmp', ready = 'pg_isready -h localhost' }},
                {{ name = 'web', run = 'python3 -m http.server -b 127.0.0.1 3000', ready = 'curl -fs localhost:3000' }}]
            "#
        );
        write(lab, &(defaults + &(1..=16).map(|n| format!("[[task]]\nid = '{n}'\n")).collect::<String>()));
        assert_eq!(batch(lab, &["-j", "16", "--apply"])["passed"], true);
        assert_eq!(lab.host("grep -c ': u[123]$' done"), "16");
        let mut loans: Vec<_> = (1..=16)
            .map(|n| {
                let [start, stop] = ["start", "stop"]
                    .map(|kind| lab.trace(&n.to_string()).into_iter().find(|record| record["type"] == kind).unwrap());
                [&start["leases"][0]["item"], &start["time"], &stop["time"]].map(Value::to_string)
            })
            .collect();
        loans.sort();
        assert!(loans.windows(2).all(|pair| pair[0][0] != pair[1][0] || pair[0][2] < pair[1][1]), "{loans:?}");
        assert_eq!((&*loans[0][0], &*loans[15][0]), ("0", "2"));
    });
}

#[test]
#[ignore = "needs Chromium"]
fn a_check_drives_a_browser_and_keeps_its_screenshot() {
    as_each_user(|lab| {
        lab.write("index.html", "<h1>hello</h1>");
        lab.policy("commands.allow = ['chromium', '/usr/lib/chromium/*']");
        let task = "[[task]]\nid = 'page'\npolicy = 'policy.toml'\nrun = 'echo planted >planted.png'
            service = [{ name = 'web', run = 'python3 -m http.server -b 127.0.0.1 3000', ready = 'curl -fs localhost:3000' }]
            check = [{ name = 'shot', run = 'chromium --headless --no-sandbox --screenshot=shot.png http://localhost:3000', artifacts = ['*.png'], timeout = '2m' }]";
        write(lab, task);
        batch(lab, &[]);
        let judgement = lab.session("page").ask("verify", &["--status", "--json"]).json();
        let [artifact] = &judgement["checks"][0]["artifacts"].as_array().unwrap()[..] else { panic!("{judgement}") };
        assert!(
            judgement["passed"] == true
                && std::fs::read(artifact["path"].as_str().unwrap()).unwrap().starts_with(b"\x89PNG")
        );
    });
}

#[test]
fn a_number_that_improves_is_no_repeat_and_a_rerun_checks_a_persons_fix() {
    as_each_user(|lab| {
        project(lab);
        let improves = "[[task]]\nid = 'improves'\nrun = 'echo $((4-PINFOLD_ATTEMPT)) >n'\ncheck = [{ name = 'n', run = 'cat n', max = 1 }]";
        write(lab, &format!("{UNIT}attempts = 3\n{improves}\n[[task]]\nid = 'typo'\nrun = 'my-agnet'"));
        let report = batch(lab, &[]);
        assert_eq!(column(&report, "result"), json!(["passed", "failed"]));
        assert!(report["tasks"][1]["reasons"].to_string().contains("my-agnet"));
        let session = lab.session("typo");
        session.ask("resume", &[]).ok();
        session.sh("echo 42 >src/answer").ok();
        assert_eq!(batch(lab, &[])["passed"], true);
    });
}

#[test]
fn a_task_is_applied_after_its_needs_and_claims_on_one_line_merge() {
    as_each_user(|lab| {
        lab.write("f.json", r#"[{"description":"a","passes":false},{"description":"b","passes":false}]"#);
        lab.commit_all();
        let defaults = r#"features = 'f.json'
            run = 'sh -c "touch $PINFOLD_TASK"; pinfold note done --feature $PINFOLD_TASK --step 1'
            check = [{ name = 'c', run = 'test -e 1' }]"#;
        write(lab, &format!("{defaults}\n[[task]]\nid = '1'\n[[task]]\nid = '2'\nneeds = ['1']"));
        batch(lab, &[]);
        lab.session("2").ask("apply", &[]).fails(1, "applied first");
        assert_eq!(batch(lab, &["--apply"])["passed"], true);
        assert_eq!(lab.host("ls; grep -o true f.json"), "1\n2\nf.json\ntrue\ntrue");
    });
}

#[test]
fn a_task_and_its_policy_mean_the_same_with_windows_line_ends() {
    as_each_user(|lab| {
        project(lab);
        let policy = "env.set.TWO = '''\na\nb'''\n";
        let task = "[[task]]\nid = 'todo'\ndir = 'source'\npolicy = 'policy.toml'\n\
                    run = '''\necho \"TODO $TWO\" >src/new\n'''\n\
                    [[task.check]]\nname = 'clean'\nrun = \"\"\"\n! grep -r TODO src\n\"\"\"\n";
        lab.policy(&policy.replace('\n', "\r\n"));
        lab.write("../tasks.toml", &task.replace('\n', "\r\n"));
        assert_eq!(column(&batch(lab, &["--apply"]), "result"), json!(["failed"]));
        assert_eq!(lab.host("git status --short"), "");
        assert_eq!(lab.session("todo").changed(), "A src/new");

        lab.policy(policy);
        lab.write("../tasks.toml", task);
        assert_eq!(column(&batch(lab, &[]), "earlier"), json!([true]));
    });
}

#[test]
fn a_task_passes_only_if_its_agent_succeeded_and_changed_something() {
    as_each_user(|lab| {
        project(lab);
        let tasks = r#"attempts = 2
            check = [{ name = 'green', run = 'true' }]
            [[task]]
            id = 'missing'
            run = 'my-agnet'
            allow_empty = true
            [[task]]
            id = 'idle'
            setup = 'echo locked >lock'
            run = 'mkdir -p build; touch build/x; echo please log in; echo goodbye'
            [[task]]
            id = 'dies'
            run = 'echo $PINFOLD_ATTEMPT >half; echo out of credit >&2; exit 3'
            [[task]]
            id = 'recovers'
            run = 'case "$PINFOLD_FAILURES" in *"changed nothing"*) touch work; pinfold verify; esac'
            [[task]]
            id = 'audits'
            run = 'true'
            allow_empty = true"#;
        write(lab, tasks);
        let report = batch(lab, &["--apply"]);
        assert_eq!(column(&report, "result"), json!(["failed", "failed", "failed", "passed", "passed"]));
        assert_eq!(column(&report, "attempts"), json!([2, 2, 2, 2, 1]));
        assert_eq!(report["tasks"][1]["agent_output"], "please log in\ngoodbye\n");
        assert_eq!(lab.host("git status --short"), "?? work");
        let again = lab.pinfold(&["batch", "../tasks.toml"]).out;
        for said in ["exited with 127", "my-agnet: not found", "changed nothing", "| please log in", "out of credit"] {
            assert!(again.contains(said), "{said}: {again}");
        }
        assert_eq!(lab.session("dies").ask("verify", &["--json"]).json()["result"], "failed");
        lab.session("dies").ask("apply", &[]).fails(1, "exited with 3");
    });
}

#[test]
fn progress_in_the_numbers_goes_on_and_a_stop_for_repeating_says_so() {
    as_each_user(|lab| {
        project(lab);
        let tasks = r#"attempts = 3
            run = 'echo $PINFOLD_ATTEMPT >n'
            [[task]]
            id = 'counts'
            check = [{ name = 'c', run = 'echo $(cat n) of 3 ok; test $(cat n) = 3' }]
            [[task]]
            id = 'counts-first'
            check = [{ name = 'c', run = 'echo $(cat n) of 3 ok; seq 2000; test $(cat n) = 3' }]
            [[task]]
            id = 'same-work'
            run = 'echo 1 >n'
            check = [{ name = 'c', run = 'mktemp; false' }]
            [[task]]
            id = 'same-output'
            check = [{ name = 'c', run = 'echo wrong; false' }]"#;
        write(lab, tasks);
        let report = batch(lab, &[]);
        assert_eq!(column(&report, "result"), json!(["passed", "passed", "failed", "failed"]));
        assert_eq!(column(&report, "attempts"), json!([3, 3, 2, 2]));
        assert!(report["tasks"][2]["reasons"].to_string().contains("2 of 3: it is a repeat, with the same delivery"));
        assert!(lab.pinfold(&["batch", "../tasks.toml"]).out.contains("a repeat, with the same output"));
    });
}

#[test]
fn a_shared_check_that_names_its_task_is_run_for_each_on_the_merged_work() {
    as_each_user(|lab| {
        project(lab);
        let check = "check = [{ name = 'c', run = 'test ! -e breaks-$PINFOLD_TASK' }]";
        write(
            lab,
            &format!("{check}\n[[task]]\nid = 'a'\nrun = 'touch a'\n[[task]]\nid = 'b'\nrun = 'touch breaks-a'"),
        );
        assert_eq!(column(&batch(lab, &["--apply"]), "applied"), json!([true, false]));
    });
}

#[test]
fn a_tasks_id_means_the_session_that_the_batch_last_gave_it() {
    as_each_user(|lab| {
        project(lab);
        let run = |answer: u32| {
            write(lab, &format!("{UNIT}[[task]]\nid = 'fix'\nrun = 'echo {answer} >src/answer'"));
            batch(lab, &[]);
        };
        let answer = |name: &str| lab.session(name).ask("diff", &[]).ok().lines().last().unwrap().to_owned();
        run(41);
        run(42);
        assert_eq!(answer("fix"), "+42");
        let listed = lab.pinfold(&["ls", "--json"]).json();
        let [old, new] = [0, 1].map(|at| listed[at]["session"].as_str().unwrap());
        assert_eq!([old, new].map(answer), ["+41", "+42"]);
        run(41);
        assert_eq!(answer("fix"), "+41");
        run(42);
        lab.session("fix").ask("apply", &[]).ok();
        assert_eq!(lab.host("cat src/answer"), "42");
        lab.session(old).ask("rm", &[]).fails(1, &format!("pinfold rm --force {old}"));
        lab.session(old).ask("rm", &["--force"]).ok();
        assert_eq!(answer("fix"), "+42");
    });
}

#[test]
fn a_retry_that_is_interrupted_does_not_clear_a_failed_agent() {
    as_each_user(|lab| {
        project(lab);
        let run = "test $PINFOLD_ATTEMPT = 2 && exec sleep 999; echo half >work; exit 1";
        write(
            lab,
            &format!("[[task]]\nid = 't'\nattempts = 2\nrun = '{run}'\ncheck = [{{ name = 'green', run = 'true' }}]"),
        );
        let mut running = lab.pinfold_command(&BATCH).spawn().unwrap();
        let session = lab.session("t");
        session.wait_for_process("sleep");
        session.ask("apply", &[]).fails(1, "its agent");
        running.kill().unwrap();
        running.wait().unwrap();
        eventually("the stop", || session.status()["state"] == "stopped");
        session.ask("apply", &[]).fails(1, "its agent");
        session.ask("apply", &["--dry-run"]).fails(0, "only --force applies it: its agent");
    });
}

#[test]
fn what_a_service_goes_on_writing_is_no_work_and_spoils_no_verdict() {
    as_each_user(|lab| {
        project(lab);
        // Each agent and check waits until the log has grown.
        let grown = "n=$(wc -l <log); until test $(wc -l <log) -gt $n; do sleep .01; done";
        let tasks = format!(
            r#"attempts = 2
            service = [{{ name = 's', run = 'while :; do echo line >>log; sleep .02; done', ready = 'test -s log' }}]
            check = [{{ name = 'green', run = '{grown}' }}]
            [[task]]
            id = 'idle'
            run = '{grown}; mkdir -p .agent/cache'
            [[task]]
            id = 'dies'
            run = 'echo half >half; exit 3'
            [[task]]
            id = 'retries'
            run = '{grown}; test $PINFOLD_ATTEMPT = 1 || echo good >work'"#
        );
        write(lab, &tasks);
        for options in [&[][..], &["--apply"]] {
            assert_eq!(column(&batch(lab, options), "result"), json!(["failed", "failed", "passed"]));
        }
        assert_eq!(lab.host("cat work; test ! -e half"), "good");
    });
}

#[test]
fn an_agent_that_is_missing_from_a_script_of_several_lines_fails_its_task() {
    as_each_user(|lab| {
        project(lab);
        let run = "echo prompt >prompt\nmy-agnet <prompt\necho done";
        write(lab, &format!("[[task]]\nid = 't'\nrun = '''\n{run}\n'''\ncheck = [{{ name = 'green', run = 'true' }}]"));
        let reasons = batch(lab, &[])["tasks"][0]["reasons"].to_string();
        assert!(reasons.contains("my-agnet: not found"), "{reasons}");
    });
}
