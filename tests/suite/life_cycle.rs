//! Starting, stopping, resuming, crashing and removing.

use crate::lab::is_on_docker;
use crate::lab::{Ran, as_each_user, changes, eventually, in_each_view, is_alive};

const LISTING: &str = "find . -printf '%p %y %m %T@ %l\\n' | sort; cat kept new ~/note /tmp/note";

#[test]
fn a_resumed_session_is_exactly_as_it_was() {
    in_each_view(|lab| {
        lab.host("mkdir -p d/e; echo old | tee kept gone d/e/f");
        let session = lab.start("");
        session.sh("rm gone; mv d moved; mkdir -m 500 empty; ln -s kept link; echo new | tee new ~/note /tmp/note locked; chmod 0 locked; touch -d 2001-02-03 kept").ok();
        let before = session.sh(LISTING).ok();
        session.ask("stop", &[]).ok();
        assert_eq!(session.status()["state"], "stopped");
        session.sh("true").fails(125, "pinfold resume");
        lab.host("echo later >kept");
        session.ask("resume", &[]).ok();
        let after = session.call(LISTING);
        assert_eq!(
            (after["stdout"].as_str().unwrap().trim_end(), &after["step"], changes(&after)),
            (before.as_str(), &3.into(), String::new())
        );
        assert_eq!(changes(&session.call("echo more >>moved/e/f")), "M moved/e/f");
    });
}

#[test]
fn a_killed_supervisor_leaves_nothing_behind_and_loses_nothing() {
    in_each_view(|lab| {
        let session = lab.start("");
        session.sh("echo acknowledged >first").ok();
        let call =
            session.command("exec", &["--", "sh", "-c", "echo unfinished >second; setsid sleep 99"]).spawn().unwrap();
        session.wait_for_process("sleep");
        let guest = session.guest();
        let processes = lab.host(&format!("pgrep -P {guest}; echo {guest}"));
        let processes: Vec<_> = processes.lines().collect();
        let marker = std::fs::read_to_string(lab.path(&format!("state/running/{}", session.name))).unwrap();
        // An engine's cgroups are its own, and go with its container.
        let cgroups: Vec<String> =
            if is_on_docker() { Vec::new() } else { serde_json::from_str(marker.lines().nth(1).unwrap()).unwrap() };
        assert!(cgroups.iter().all(|path| std::path::Path::new(path).exists()));

        session.crash();
        Ran::of(call).fails(125, "stopped before it answered");
        assert_eq!(lab.pinfold(&["ls", "--json"]).json()[0]["state"], "stopped");
        assert!(!cgroups.iter().any(|path| std::path::Path::new(path).exists()));
        eventually("the processes' end", || !processes.iter().any(|pid| is_alive(pid.parse().unwrap())));
        assert!(!std::fs::read_to_string("/proc/self/mountinfo").unwrap().contains(lab.path("").to_str().unwrap()));
        assert_eq!(session.log()[1]["outcome"], "interrupted");
        session.ask("resume", &[]).ok();
        assert_eq!(session.sh("cat first second").ok(), "acknowledged\nunfinished");
        assert_eq!(session.changed(), "A first, A second");
    });
}

#[test]
fn a_killed_run_stops_its_session() {
    as_each_user(|lab| {
        let mut run =
            lab.pinfold_command(&["run", "--name", "s", "--", "sh", "-c", "touch f; sleep 99"]).spawn().unwrap();
        let session = lab.session("s");
        session.wait_for_process("sleep");
        run.kill().unwrap();
        run.wait().unwrap();
        eventually("the stop", || session.status()["state"] == "stopped");
        assert_eq!(session.changed(), "A f");
    });
}

#[test]
fn rm_protects_changes_that_were_not_applied() {
    as_each_user(|lab| {
        let (clean, changed) = (lab.start(""), lab.start(""));
        changed.sh("touch f; mkdir -p ~/a/b; chmod 0 ~/a/b ~/a").ok();
        clean.ask("rm", &[]).ok();
        changed.ask("rm", &[]).fails(1, "1 unapplied change");
        assert_eq!(changed.status()["state"], "running");
        changed.ask("rm", &["--force"]).ok();
        assert_eq!(
            lab.host("ls -A \"$PINFOLD_HOME/sessions\" \"$PINFOLD_HOME/running\" | grep -c '^source' || :"),
            "0"
        );
    });
}

#[test]
fn sessions_started_together_share_one_base_and_nothing_else() {
    as_each_user(|lab| {
        lab.host("head -c 3000000 /dev/urandom >big; sleep .05");
        let starts: Vec<_> = (0..8).map(|_| lab.pinfold_command(&["start"]).spawn().unwrap()).collect();
        let sessions: Vec<_> = starts.into_iter().map(|start| lab.session(Ran::of(start).ok())).collect();
        assert!(lab.store_bytes() < 4_000_000);
        for session in &sessions {
            session.sh(&format!("touch {}", session.name)).ok();
        }
        lab.pinfold(&["stop", "--all"]).ok();
        for session in &sessions {
            assert_eq!(
                (session.changed(), &session.status()["state"]),
                (format!("A {}", session.name), &"stopped".into())
            );
        }
    });
}

#[test]
fn of_several_resumes_at_once_one_starts_the_session() {
    as_each_user(|lab| {
        lab.pinfold(&["run", "--name", "s", "--", "true"]).ok();
        let resumes: Vec<_> = (0..8).map(|_| lab.pinfold_command(&["resume", "s"]).spawn().unwrap()).collect();
        resumes.into_iter().for_each(|resume| drop(Ran::of(resume).ok()));
        assert_eq!(lab.trace("s").iter().filter(|record| record["type"] == "start").count(), 2);
    });
}

#[test]
fn last_is_the_session_started_most_recently() {
    as_each_user(|lab| {
        let (first, second) = (lab.start(""), lab.start(""));
        assert_eq!(lab.session("last").status()["session"], second.name);
        second.ask("rm", &[]).ok();
        assert_eq!(lab.session("last").status()["session"], first.name);
        assert_eq!(lab.host("stat -c %a \"$PINFOLD_HOME\""), "700");
    });
}

#[test]
fn odd_places_work() {
    in_each_view(|lab| {
        let long = "x".repeat(150);
        let script = format!(
            "mkdir 'a b,c:d\\e'; cd 'a b,c:d\\e'; echo hi >f; export PINFOLD_HOME=\"$PWD/{long}/state, too\"
             $PINFOLD run -- sh -c 'cat f; ls {long}'; $PINFOLD rm last"
        );
        assert_eq!(lab.host(&script), "hi");
    });
}
