//! Ceilings, as `$PINFOLD_CEILING` names them. The machine's own is read by the same code.

use crate::lab::{Lab, Ran, Session, as_each_user, eventually};
use crate::server::Server;

fn set_ceiling(lab: &Lab, text: &str) {
    lab.write("../ceiling.toml", text);
}

fn under_ceiling(lab: &Lab, args: &[&str]) -> Ran {
    Ran::of(lab.pinfold_command(args).env("PINFOLD_CEILING", lab.path("ceiling.toml")).spawn().unwrap())
}

fn start<'a>(lab: &'a Lab, ceiling: &str, policy: &str) -> Session<'a> {
    set_ceiling(lab, ceiling);
    lab.session(under_ceiling(lab, &["start", "--policy", &lab.policy(policy)]).ok())
}

#[test]
fn no_flag_policy_fork_or_later_session_gets_past_a_ceiling() {
    as_each_user(|lab| {
        let server = Server::plain(lab);
        let ceiling = "commands.deny = ['touch']\nnetwork = { allow = [], publish = false }\nlimits.memory = '256MiB'\nbudget.calls = 9\nenv.set.MODE = 'safe'";
        let session =
            start(lab, ceiling, &format!("commands.allow = ['touch']\nlimits.memory = '2GiB'\n{}", server.allowed()));
        // Neither of these names the ceiling.
        let fork = lab.session(session.ask("fork", &[]).ok());
        let later = lab.session(
            lab.pinfold(&["start", "--from", &session.name, "--allow", "touch", "--allow-host", "127.0.0.1:*"]).ok(),
        );
        for session in [&session, &fork, &later] {
            session.exec(&["touch", "x"]).fails(126, "ceiling.toml");
            session.sh(&format!("curl -fsS 127.0.0.1:{}/hello", server.port)).fails(22, "ceiling.toml");
            assert_eq!(session.ask("exec", &["--env", "MODE=wild", "--", "printenv", "MODE"]).ok(), "safe");
            session.ask("extend", &["calls=1"]).fails(1, "allows 9");
            let status = session.status();
            assert_eq!(
                (status["limits"]["memory"].as_u64(), status["budget"]["calls"].as_u64()),
                (Some(256 << 20), Some(9))
            );
        }
        assert_eq!(lab.requests(), "");
        under_ceiling(lab, &["start", "--publish", "8000"]).fails(125, "publish = false");
    });
}

#[test]
fn a_tightened_ceiling_reaches_a_running_and_a_resumed_session() {
    as_each_user(|lab| {
        lab.write("tests/a", "a");
        let (running, stopped) = (start(lab, "", ""), start(lab, "", ""));
        running.sh("touch x").ok();
        stopped.ask("stop", &[]).ok();
        set_ceiling(
            lab,
            "commands.deny = ['touch']\nbudget.calls = 4\nlimits.memory = '64MiB'\nworkspace.protect = ['tests']",
        );
        stopped.ask("resume", &[]).ok();
        for session in [&running, &stopped] {
            session.exec(&["touch", "y"]).fails(126, "ceiling.toml");
            assert_eq!(
                session
                    .ask(
                        "exec",
                        &["--json", "--", "python3", "-c", "import time; a = b'x' * (200 << 20); time.sleep(5)"]
                    )
                    .json()["outcome"],
                "over_limit"
            );
            session.sh("echo b >tests/a");
            assert!(!session.changed().contains("tests"));
        }
        running.sh("true").fails(126, "a ceiling sets this budget");

        set_ceiling(lab, "budget.calls = 'many'");
        stopped.sh("true").fails(125, "ceiling.toml:1");
        lab.host("rm ../ceiling.toml");
        stopped.sh("true").fails(125, "cannot read the ceiling");
    });
}

#[test]
fn a_ceiling_that_comes_to_hide_a_file_stops_the_session_that_has_it() {
    as_each_user(|lab| {
        lab.write("plans.txt", "plans");
        let session = start(lab, "", "workspace.show = ['plans.txt']");
        session.sh("echo work >work").ok();
        set_ceiling(lab, "workspace.hide = ['plans.txt']");
        // This call finds the change, unless the watchdog has just done so.
        assert_eq!(session.sh("cat plans.txt").fails(125, "stopped").out, "");
        eventually("the stop", || session.status()["state"] == "stopped");
        session.sh("cat plans.txt").fails(125, "tightened [workspace]");
        for verb in ["resume", "fork"] {
            session.ask(verb, &[]).fails(125, "plans.txt");
        }
        session.ask("apply", &[]).ok();
        assert_eq!(
            under_ceiling(lab, &["run", "--policy", &lab.policy("workspace.show = ['plans.txt']"), "--", "ls"]).ok(),
            "work"
        );
    });
}

#[test]
fn a_ceiling_caps_how_many_sessions_run_even_when_they_start_together() {
    as_each_user(|lab| {
        set_ceiling(lab, "limits.sessions = 3");
        let starts = std::thread::scope(|scope| {
            [(); 8].map(|()| scope.spawn(|| under_ceiling(lab, &["start"]))).map(|start| start.join().unwrap())
        });
        let (started, refused): (Vec<_>, Vec<_>) = starts.into_iter().partition(|ran| ran.code == 0);
        assert_eq!(started.len(), 3);
        refused.into_iter().for_each(|ran| drop(ran.fails(125, "lets 3 sessions run at once")));
        let (first, second) = (lab.session(started[0].out.trim()), lab.session(started[1].out.trim()));
        first.ask("stop", &[]).ok();
        under_ceiling(lab, &["start"]).ok();
        first.ask("resume", &[]).fails(125, "lets 3 sessions");
        second.crash();
        eventually("a free slot", || first.ask("resume", &[]).code == 0);
    });
}

#[test]
fn show_gives_each_value_with_its_origin() {
    as_each_user(|lab| {
        set_ceiling(lab, "[limits]\nmemory = '1GiB'\ndisk = '9GiB'");
        let shown =
            under_ceiling(lab, &["policy", "show", "--json", &lab.policy("[limits]\nmemory = '2GiB'\ndisk = '3GiB'")])
                .json();
        for (key, value, origin) in
            [("memory", "1GiB", "ceiling.toml:2"), ("disk", "3GiB", "policy.toml:3"), ("timeout", "30m", "minimal:12")]
        {
            let entry = shown["values"]
                .as_array()
                .unwrap()
                .iter()
                .find(|entry| entry["key"] == format!("limits.{key}"))
                .unwrap();
            assert!(
                entry["value"].as_str().unwrap().replace(' ', "") == value
                    && entry["origin"].as_str().unwrap().ends_with(origin),
                "{entry}"
            );
        }
    });
}

#[test]
fn a_secret_that_a_ceiling_takes_away_stays_unreadable() {
    as_each_user(|lab| {
        ["token", "../home/.api/key"].iter().for_each(|path| lab.write(path, "real-value"));
        let secret = |name, source| format!("[secrets.{name}]\n{source}\nhosts = ['localhost:1']\n");
        let policy = [
            "env.pass = ['*']\nfilesystem.home = ['.api']\n".into(),
            secret("A", "env = 'PINFOLD_VIEW'"),
            secret("B", "file = 'source/token'"),
            secret("C", "file = '~/.api/key'"),
        ];
        for ceiling in ["", "[secrets]"] {
            assert_eq!(start(lab, ceiling, &policy.concat()).sh("printenv PINFOLD_VIEW; cat token ~/.api/key").out, "");
        }
    });
}

#[test]
fn a_tightened_ceiling_reaches_a_job_without_a_call() {
    as_each_user(|lab| {
        let session = start(lab, "", "");
        session.ask("exec", &["--background", "--", "sh", "-c", "while uname; do sleep .05; done"]).ok();
        set_ceiling(lab, "commands.deny = ['uname']");
        eventually("the job's end", || session.status()["jobs"] == 0);
    });
}

#[test]
fn a_branch_is_refused_whole_if_a_ceiling_stops_its_making() {
    as_each_user(|lab| {
        lab.write("a", "old");
        lab.commit_all();
        let session = start(lab, "commands.deny = ['sort']", "");
        session.sh("echo new >a").ok();
        session.ask("apply", &["--branch", "work"]).fails(125, "sort");
        assert_eq!(lab.host("git branch --list work"), "");
    });
}
