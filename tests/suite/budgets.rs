//! `[budget]`, `charge` and `extend`.

use crate::lab::{Ran, as_each_user};

#[test]
fn fifty_callers_at_once_get_exactly_the_budget() {
    as_each_user(|lab| {
        for (budget, script) in [("calls = 20", "echo x >>ran"), ("commands = { seq = 20 }", "seq 1 >>ran")] {
            let session = lab.start(&format!("budget.{budget}"));
            let callers: Vec<_> = (0..50)
                .map(|_| session.command("exec", &["--json", "--", "sh", "-c", script]).spawn().unwrap())
                .collect();
            let answers: Vec<_> = callers.into_iter().map(|caller| Ran::of(caller).json()).collect();
            assert_eq!(answers.iter().filter(|answer| answer["exit_code"] == 0).count(), 20);
            assert_eq!(answers.iter().filter(|answer| answer["exit_code"] == 126).count(), 30);
            let mut steps: Vec<_> = answers.iter().map(|answer| answer["step"].as_u64().unwrap()).collect();
            steps.sort();
            steps.dedup();
            assert_eq!(steps.len(), 50);
            assert_eq!(session.ask("diff", &["--json"]).json()["changes"][0]["added"], 20);
        }
    });
}

#[test]
fn what_is_spent_stays_spent_across_a_stop_and_a_crash() {
    as_each_user(|lab| {
        let session = lab.start("[budget]\ncalls = 4\ncommands = { sleep = 5 }\ncounters = { tokens = 100 }");
        assert_eq!(session.call("true")["budget_left"]["calls"], 3);
        session.ask("stop", &[]).ok();
        session.ask("charge", &["tokens=30"]).ok();
        session.ask("resume", &[]).ok();
        let cut_off = session.command("exec", &["--", "sleep", "99"]).spawn().unwrap();
        session.wait_for_process("sleep");
        session.crash();
        Ran::of(cut_off).fails(125, "pinfold resume");
        session.ask("resume", &[]).ok();
        let left = session.call("true")["budget_left"].clone();
        assert_eq!(left, serde_json::json!({"calls": 1, "commands": {"sleep": 4}, "counters": {"tokens": 70}}));
        session.sh("true").ok();
        session.sh("true").fails(126, "pinfold extend");
        session.ask("extend", &["calls=1"]).ok();
        session.sh("true").ok();
    });
}

#[test]
fn each_tool_has_its_own_budget() {
    as_each_user(|lab| {
        let session = lab.start("budget.tools = { write = 1 }");
        session.ask("write", &["a"]).ok();
        session.ask("write", &["b"]).fails(126, "tools.write");
        assert_eq!(session.sh("ls").ok(), "a");
    });
}

#[test]
fn a_spent_counter_stops_further_calls() {
    as_each_user(|lab| {
        let session = lab.start("budget.counters = { tokens = 1_000 }");
        assert_eq!(session.ask("charge", &["tokens=999", "--json"]).json()["budget_left"]["counters"]["tokens"], 1);
        session.sh("true").ok();
        session.ask("charge", &["tokens=500"]).ok();
        assert_eq!(session.call("true")["outcome"], "over_budget");
        session.ask("extend", &["tokens=500"]).ok();
        session.sh("true").ok();
        session.ask("charge", &["tokns=1"]).fails(125, "the nearest is `tokens`");
        session.ask("charge", &["tokens=-1"]).fails(125, "whole number");
    });
}

#[test]
fn failures_in_a_row_stop_the_session_until_it_is_extended() {
    as_each_user(|lab| {
        let session = lab.start("budget.failures = 2");
        let codes = ["exit 1", "true", "exit 1", "exit 2", "true", "true"].map(|script| session.sh(script).code);
        assert_eq!(codes, [1, 0, 1, 2, 126, 126]);
        session.ask("extend", &["failures=1"]).ok();
        session.sh("true").ok();
    });
}

#[test]
fn the_same_failing_call_is_refused_until_the_workspace_changes() {
    as_each_user(|lab| {
        lab.write("f", "x");
        let session = lab.start("budget.repeats = 2");
        let codes = ["exit 1", "touch f", "exit 1", "exit 1", "exit 2", "echo y >f", "exit 1"]
            .map(|script| session.sh(script).code);
        assert_eq!(codes, [1, 0, 1, 126, 2, 0, 1]);
    });
}

#[test]
fn the_clocks_end_a_call_and_its_jobs_when_they_run_out() {
    as_each_user(|lab| {
        for (clock, script) in [("wall", "sleep 99"), ("cpu", "(setsid sh -c 'while :; do :; done' &); sleep 99")] {
            let session = lab.start(&format!("budget.{clock} = '1s'"));
            let answer = session.call(script);
            assert_eq!(
                (&answer["outcome"], &answer["denials"][0]["rule"]),
                (&"over_budget".into(), &format!("budget.{clock}").into())
            );
            session.ask("stop", &[]).ok();
            session.ask("resume", &[]).ok();
            session.sh("true").fails(126, clock);
            session.ask("extend", &[&format!("{clock}=1h")]).ok();
            session.sh("true").ok();
        }
    });
}
