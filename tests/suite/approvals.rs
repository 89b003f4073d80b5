//! `ask` rules, and the hook that tells a person.

use std::process::Child;

use crate::lab::{Lab, Ran, Session, as_each_user, eventually};
use crate::terminal::Screen;

const ASKS: &str = "commands.ask = ['touch']\n";

/// Starts a script, and waits until it asks. Returns the request's id too.
fn until_asking(lab: &Lab, session: &Session, options: &[&str], script: &str) -> (Child, String) {
    let call = session.command("exec", &[options, &["--", "sh", "-c", script]].concat()).spawn().unwrap();
    let waiting = || lab.pinfold(&["approvals", "--json"]).json()[0]["id"].as_str().map(str::to_owned);
    eventually("a request", || waiting().is_some());
    (call, waiting().unwrap())
}

#[test]
fn one_process_waits_at_any_depth_and_the_timeout_waits_with_it() {
    as_each_user(|lab| {
        let session = lab.start(ASKS);
        let (call, id) = until_asking(
            lab,
            &session,
            &["--timeout", "3s"],
            "env sh -c 'touch asked; :' & sleep 3.5; echo >beside; wait",
        );
        eventually("the rest of the call", || session.sh("test -e beside").code == 0);
        assert_eq!(session.sh("ls").ok(), "beside");
        lab.pinfold(&["approve", &id]).ok();
        Ran::of(call).ok();
        assert_eq!(session.sh("ls").ok(), "asked\nbeside");
        let answer = lab.trace(&session.name).into_iter().find(|record| record["type"] == "answer").unwrap();
        assert_eq!(answer["caller"]["uid"].to_string(), lab.host("id -u"));
        lab.pinfold(&["approve", &id]).fails(1, "not waiting");

        // Once is once.
        let (call, id) = until_asking(lab, &session, &[], "touch again");
        lab.pinfold(&["deny", &id, "--reason", "not today"]).ok();
        Ran::of(call).fails(126, "said no: not today");
    });
}

#[test]
fn an_answer_for_the_session_outlasts_a_resume_but_not_a_fork() {
    as_each_user(|lab| {
        let session = lab.start(ASKS);
        let (call, id) = until_asking(lab, &session, &[], "touch a; touch b");
        lab.pinfold(&["approve", &id, "--session"]).ok();
        Ran::of(call).ok();
        session.ask("stop", &[]).ok();
        session.ask("resume", &[]).ok();
        session.exec(&["touch", "c"]).ok();
        let fork = lab.session(session.ask("fork", &[]).ok());
        let (call, id) = until_asking(lab, &fork, &[], "touch d; touch e");
        lab.pinfold(&["deny", &id, "--session"]).ok();
        Ran::of(call).fails(126, "said no for the session");
        assert_eq!(fork.changed(), "A a, A b, A c");
    });
}

#[test]
fn a_person_answers_at_the_terminal() {
    as_each_user(|lab| {
        let session = lab.start(ASKS);
        for (keys, file, code) in [("y\r", "yes", 0), ("n\r", "no", 126)] {
            let mut screen = Screen::open(lab, &["exec", &session.name, "--", "touch", file]);
            screen.expect(&format!("asks to run: touch {file}"));
            screen.expect("then Enter");
            screen.press(keys);
            assert_eq!(screen.close().0, code);
        }
        assert_eq!(session.changed(), "A yes");
    });
}

#[test]
fn nothing_inside_can_approve() {
    as_each_user(|lab| {
        lab.host("cp \"$PINFOLD\" inner");
        let session = lab.start(ASKS);
        let (call, id) = until_asking(lab, &session, &[], "touch x");
        let state = lab.path("state");
        session.sh(&format!("PINFOLD_HOME={} ./inner approve {id}", state.display())).fails(125, "session");
        assert_eq!(lab.pinfold(&["approvals", "--json"]).json()[0]["id"], id);
        session.ask("stop", &[]).ok();
        assert_ne!(Ran::of(call).code, 0);
        assert_eq!(session.changed(), "");
    });
}

#[test]
fn the_hook_hears_of_a_request_and_of_a_budget_at_four_fifths() {
    as_each_user(|lab| {
        let hook = r#"echo "$PINFOLD_EVENT $(cat)" >>"$HOME/heard"; test -z "$PINFOLD_APPROVAL" || "$PINFOLD" approve "$PINFOLD_APPROVAL""#;
        let session = lab.start(&format!("{ASKS}budget.calls = 5\nnotify.command = '''{hook}'''"));
        session.exec(&["touch", "$(exit); x"]).ok();
        (0..2).for_each(|_| drop(session.sh("true").ok()));
        let heard = || lab.host("cut -d' ' -f1 ../home/heard");
        assert_eq!(heard(), "approval");
        (0..2).for_each(|_| drop(session.sh("true").ok()));
        eventually("the budget's event", || heard() == "approval\nbudget");
        assert!(lab.host("cat ../home/heard").contains(r#""spent":4"#));
    });
}
