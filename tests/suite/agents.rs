//! `--agent`, and interactive shells.

use serde_json::Value;

use crate::lab::{Ran, as_each_user, changes, eventually, in_each_view};
use crate::terminal::Screen;

const FIVE_COMMANDS: &str = "import subprocess\nfor n in range(5):\n  open(f'own{n}', 'w').close()\n  \
                             print(subprocess.run(f'touch made{n}; exit {n}', shell=True).returncode, flush=True)\n  subprocess.run(['true'])";

fn steps_of<'a>(log: &'a [Value], tool: &str) -> Vec<&'a Value> {
    log.iter().filter(|step| step["tool"] == tool).collect()
}

#[test]
fn each_shell_command_of_an_agent_is_a_call() {
    in_each_view(|lab| {
        assert_eq!(lab.pinfold(&["run", "--agent", "--", "python3", "-c", FIVE_COMMANDS]).ok(), "0\n1\n2\n3\n4");
        let session = lab.session("last");
        let log = session.log();
        for (n, (own, call)) in steps_of(&log, "background").into_iter().zip(steps_of(&log, "exec")).enumerate() {
            assert_eq!(
                (changes(own), changes(call), &call["exit_code"]),
                (format!("A own{n}"), format!("A made{n}"), &n.into())
            );
            assert_eq!(call["processes"][1]["argv"][0], "touch");
        }
        assert_eq!((log.len(), &session.status()["budget_left"]["calls"]), (11, &9995.into()));
        assert_eq!(steps_of(&log, "agent")[0]["processes"].as_array().unwrap().len(), 6);
        session.ask("rollback", &["2"]).ok();
        assert_eq!(session.changed(), "A made0, A own0");
    });
}

#[test]
fn an_agent_is_ended_when_its_budget_is_spent() {
    as_each_user(|lab| {
        let ran = lab.pinfold(&[
            "run",
            "--agent",
            "--policy",
            &lab.policy("budget.calls = 3"),
            "--",
            "python3",
            "-c",
            FIVE_COMMANDS,
        ]);
        assert_eq!(ran.fails(126, "the budget for calls (3) is spent").out, "0\n1\n2\n");
        let session = lab.session("last");
        assert_eq!(session.changed(), "A made0, A made1, A made2, A own0, A own1, A own2, A own3");
        assert_eq!(steps_of(&session.log(), "exec")[3]["outcome"], "over_budget");

        let session = lab.start("budget.counters = { tokens = 10 }");
        let agent = session.command("exec", &["--agent", "--", "sleep", "99"]).spawn().unwrap();
        session.wait_for_process("sleep");
        session.ask("charge", &["tokens=10"]).ok();
        Ran::of(agent).fails(126, "tokens");
    });
}

#[test]
fn the_timeout_binds_an_agents_commands_and_the_wall_binds_the_agent() {
    as_each_user(|lab| {
        let session = lab.start("limits.timeout = '300ms'\nbudget.wall = '4s'");
        let agent = "import os, time\nprint(os.system('setsid sleep 99 & sleep 99'), flush=True)\ntime.sleep(0.5)\nos.system('pgrep sleep; echo alive')\ntime.sleep(99)";
        assert_eq!(
            session.ask("exec", &["--agent", "--", "python3", "-c", agent]).fails(126, "wall").out,
            "15\nalive\n"
        );
        assert_eq!(session.log()[0]["outcome"], "timed_out");
    });
}

#[test]
fn the_policy_says_which_execs_are_calls_and_gates_the_rest() {
    as_each_user(|lab| {
        let session = lab.start("agent.calls = ['git']");
        let script = "touch helper; git --version; git push; sh -c 'sh -c true; git --version'; bash -lc true; :";
        session.ask("exec", &["--agent", "--", "sh", "-c", script]).ok();
        let log = session.log();
        let calls: Vec<_> = steps_of(&log, "exec")
            .iter()
            .map(|step| format!("{} {}", step["argv"][0].as_str().unwrap(), step["outcome"].as_str().unwrap()))
            .collect();
        assert_eq!(calls, ["git exited", "git denied", "sh exited", "bash exited"]);
    });
}

#[test]
fn commands_that_an_agent_runs_at_once_are_counted_exactly() {
    as_each_user(|lab| {
        let agent = "import concurrent.futures as c, subprocess\n\
                     print(sum(c.ThreadPoolExecutor(8).map(lambda n: len(subprocess.check_output(f'echo x | tee {n}', shell=True)), range(40))))";
        assert_eq!(lab.pinfold(&["run", "--agent", "--", "python3", "-c", agent]).ok(), "80");
        assert_eq!(steps_of(&lab.session("last").log(), "exec").len(), 40);
    });
}

#[test]
fn a_running_agent_can_be_rolled_back_and_stopped() {
    as_each_user(|lab| {
        let session = lab.start("");
        let agent = session
            .command("exec", &["--agent", "--", "python3", "-c", "import os\nwhile True: os.system('echo x >>f')"])
            .spawn()
            .unwrap();
        for _ in 0..5 {
            eventually("a call", || session.changed() == "A f");
            assert_eq!(session.ask("rollback", &["0", "--json"]).json()["paused"], serde_json::json!([1]));
        }
        session.ask("stop", &[]).ok();
        assert_eq!(Ran::of(agent).code, 137);
    });
}

#[test]
fn an_interactive_shell_gets_a_step_for_each_command() {
    as_each_user(|lab| {
        let mut screen = Screen::open(lab, &["run", "--name", "s", "--env", "PS1=ready> ", "--", "bash", "--norc"]);
        let session = lab.session("s");
        for line in ["touch a\r", "seq 3 | sort -r | tee b\r", "git push\r", "sleep 99\r"] {
            screen.expect("ready> ");
            screen.press(line);
        }
        session.wait_for_process("sleep");
        // The shell keeps its foreground job through a rollback, and job control works.
        session.ask("rollback", &["1"]).ok();
        screen.press("\x1a");
        screen.expect("Stopped");
        screen.expect("ready> ");
        screen.press("fg\r");
        eventually("the job to go on", || session.sh("ps -C sleep -o stat=").out.starts_with("S+"));
        screen.press("\x03");
        screen.expect("ready> ");
        screen.press("exit 4\r");
        assert_eq!(screen.close().0, 4);
        let log = session.log();
        let typed: Vec<_> = log
            .iter()
            .filter(|step| step["caller"]["via"] == "agent")
            .map(|step| format!("{}: {}", step["outcome"].as_str().unwrap(), changes(step)))
            .collect();
        assert_eq!(typed, ["exited: A a", "exited: A b", "denied: ", "signaled: "]);
    });
}

#[test]
fn a_pipeline_is_one_call_however_slowly_the_shell_starts_it() {
    as_each_user(|lab| {
        let mut screen = Screen::open(lab, &["run", "--name", "s", "--env", "PS1=ready> ", "--", "bash", "--norc"]);
        screen.expect("ready> ");
        // The first commands are running long before the shell has forked the last.
        screen.press(&format!("seq 3 {}| tee b\r", "| cat ".repeat(60)));
        screen.expect("2\r\n3\r\n");
        screen.expect("ready> ");
        screen.press("exit\r");
        assert_eq!(screen.close().0, 0);
        let log = lab.session("s").log();
        let typed: Vec<_> = log.iter().filter(|step| step["caller"]["via"] == "agent").map(changes).collect();
        assert_eq!(typed, ["A b"]);
    });
}

#[test]
fn an_agents_command_can_tidy_up_at_its_timeout_and_hears_why_it_is_refused() {
    as_each_user(|lab| {
        let session = lab.start("limits.timeout = '2s'");
        let agent =
            "import os; os.system('trap \"echo >tidied\" TERM; while :; do sleep 9; done'); os.system('git push')";
        let ran = session.ask("exec", &["--agent", "--json", "--", "python3", "-c", agent]).json();
        assert!(ran["stderr"].as_str().unwrap().contains(&format!("pinfold apply {} --branch", session.name)), "{ran}");
        assert_eq!(session.log()[0]["outcome"], "timed_out");
        assert_eq!(session.changed(), "A tidied");
    });
}
