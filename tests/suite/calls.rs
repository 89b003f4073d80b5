//! Streams, signals, exit statuses, jobs and file calls.

use std::process::Stdio;

use rustix::process::Signal;

use crate::lab::{Ran, as_each_user, changes, eventually, feed, in_each_view, signal};

#[test]
fn exit_statuses_tell_the_outcomes_apart() {
    as_each_user(|lab| {
        let session = lab.start("");
        for (args, code, outcome) in [
            (&["--", "sh", "-c", "exit 3"][..], 3, "exited"),
            (&["--", "sh", "-c", "kill -TERM $$"], 143, "signaled"),
            (&["--timeout", "50ms", "--", "sleep", "99"], 124, "timed_out"),
            (&["--", "git", "push"], 126, "denied"),
            (&["--", "no-such-program"], 127, "exited"),
        ] {
            let ran = session.ask("exec", &[&["--json"], args].concat());
            assert_eq!((ran.code, &ran.json()["outcome"]), (code, &outcome.into()), "{args:?}");
            assert_eq!(session.ask("exec", args).code, code);
        }
        session.ask("exec", &["--no-such-flag", "--", "true"]).fails(125, "--no-such-flag");
    });
}

#[test]
fn run_keeps_standard_output_for_the_command_and_names_the_next_step() {
    as_each_user(|lab| {
        let ran = lab
            .pinfold(&["run", "--name", "s", "--", "sh", "-c", "echo out; echo err >&2; touch f; exit 2"])
            .fails(2, "Next: pinfold diff s");
        assert!(ran.out == "out\n" && ran.err.starts_with("err\n"));
        assert_eq!(lab.session("last").status()["state"], "stopped");

        let answer =
            lab.pinfold(&["run", "--json", "--name", "t", "--", "sh", "-c", "echo out; echo err >&2; touch f"]).json();
        let expected = serde_json::json!({"session": "t", "step": 1, "outcome": "exited", "exit_code": 0, "stdout": "out\n", "stderr": "err\n",
            "truncated": false, "changes": [{"path": "f", "kind": "added"}], "denials": [], "budget_left": {"calls": 9999}});
        expected.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(&answer[key], value, "{key}"));
    });
}

#[test]
fn large_input_and_output_pass_through_whole() {
    as_each_user(|lab| {
        let bytes: Vec<u8> = (0..20_000_000u32).map(|n| (n.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
        let session = lab.start("");
        assert!(feed(&mut session.command("exec", &["--", "cat"]), &bytes).bytes == bytes);
        assert_eq!(feed(&mut session.command("exec", &["--", "head", "-c", "1"]), &bytes).bytes, bytes[..1]);
        assert_eq!(lab.host(&format!("$PINFOLD exec {} -- yes | head -1", session.name)), "y");
    });
}

#[test]
fn a_gigabyte_of_output_keeps_its_head_its_tail_and_the_count() {
    as_each_user(|lab| {
        let session = lab.start("limits.output = '64KiB'");
        let answer = session.call("echo first; head -c 1000000000 /dev/zero | tr '\\0' x; echo; echo error: last");
        let kept = answer["stdout"].as_str().unwrap();
        assert!(kept.starts_with("first\nxxx") && kept.ends_with("x\nerror: last\n") && kept.len() < 66_000);
        assert_eq!(
            (&answer["truncated"], &answer["dropped"]["stdout"]),
            (&true.into(), &(1_000_000_019 - 65_536).into())
        );
        assert_eq!(session.ask("show", &["1", "--json"]).json()["stdout"], kept);
        assert!(lab.store_bytes() < 1 << 20);
        let peak = std::fs::read_to_string(format!("/proc/{}/status", session.status()["pid"])).unwrap();
        let peak = peak.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        assert!(peak.trim().trim_end_matches(" kB").parse::<u64>().unwrap() < 50_000, "{peak}");
    });
}

#[test]
fn signals_reach_the_command() {
    as_each_user(|lab| {
        let session = lab.start("");
        let client =
            session.command("exec", &["--", "sh", "-c", "trap 'echo caught; exit 7' INT; sleep 99"]).spawn().unwrap();
        session.wait_for_process("sleep");
        signal(client.id(), Signal::INT);
        let ran = Ran::of(client);
        assert_eq!((ran.code, ran.out.as_str()), (7, "caught\n"));
    });
}

#[test]
fn a_killed_client_takes_its_call_with_it() {
    as_each_user(|lab| {
        let session = lab.start("");
        let mut client = session.command("exec", &["--", "sh", "-c", "touch begun; sleep 99"]).spawn().unwrap();
        session.wait_for_process("sleep");
        client.kill().unwrap();
        client.wait().unwrap();
        eventually("the step", || !session.log().is_empty());
        assert_eq!(
            (&session.log()[0]["outcome"], changes(&session.log()[0])),
            (&"interrupted".into(), "A begun".into())
        );
        assert_ne!(session.sh("pgrep sleep").code, 0);
    });
}

#[test]
fn a_call_returns_while_what_it_started_keeps_writing() {
    as_each_user(|lab| {
        let session = lab.start("");
        assert!(session.sh("(while :; do echo x; sleep .1; done) & echo ok").ok().contains("ok"));
        eventually("the job's output", || session.ask("jobs", &["--output", "1"]).out.contains("x\n"));
        session.ask("jobs", &["--kill", "1"]).ok();
        assert_eq!(session.ask("jobs", &["--json"]).ok(), "[]");
        assert!(session.ask("jobs", &["--output", "1"]).ok().contains('x'));
    });
}

#[test]
fn a_timeout_ends_all_of_one_call_and_spares_earlier_servers() {
    as_each_user(|lab| {
        lab.write("page", "served");
        let session = lab.start("");
        let server = session
            .ask("exec", &["--background", "--json", "--", "python3", "-m", "http.server", "-b", "127.0.0.1", "8000"])
            .json();
        assert_eq!((&server["outcome"], &server["job"]), (&"running".into(), &1.into()));
        let fetch = || session.exec(&["curl", "-s", "http://localhost:8000/page"]).out;
        eventually("the server", || fetch() == "served");

        let stubborn = "trap '' TERM; (setsid sleep 999 &); python3 -c 'import os, resource; resource.setrlimit(10, (0, 0)); os.execvp(\"sleep\", [\"sleep\", \"999\"])' & sleep 999";
        session.ask("exec", &["--timeout", "1s", "--", "sh", "-c", stubborn]).fails(124, "timeout");
        assert_ne!(session.exec(&["pgrep", "sleep"]).code, 0);
        assert_eq!(fetch(), "served");
    });
}

#[test]
fn a_background_call_is_refused_like_any_other_and_can_time_out() {
    as_each_user(|lab| {
        let session = lab.start("");
        session.ask("exec", &["--background", "--", "git", "push"]).fails(126, "git push");
        session.ask("exec", &["--background", "--", "missing"]).fails(127, "not found");
        session.ask("exec", &["--background", "--timeout", "100ms", "--", "sleep", "99"]).ok();
        eventually("the timeout", || session.ask("jobs", &["--all", "--json"]).json()[0]["outcome"] == "timed_out");
    });
}

#[test]
fn calls_overlap_and_list_each_other() {
    as_each_user(|lab| {
        let session = lab.start("");
        let mut first = session.command("exec", &["--json", "--", "cat"]).stdin(Stdio::piped()).spawn().unwrap();
        session.wait_for_process("cat");
        let second = session.call("true");
        drop(first.stdin.take());
        let first = Ran::of(first).json();
        assert_eq!([&second["step"], &second["call"], &second["overlaps"][0]], [1, 2, 1]);
        assert_eq!([&first["step"], &first["call"], &first["overlaps"][0]], [2, 1, 2]);
    });
}

#[test]
fn files_are_read_written_and_edited() {
    in_each_view(|lab| {
        lab.host("printf 'a b a' >tool; chmod 755 tool");
        let session = lab.start("extends = 'minimal'");
        feed(&mut session.command("write", &["new/dir/f"]), b"\0\xff").ok();
        assert_eq!(session.ask("read", &["new/dir/f"]).bytes, b"\0\xff");
        session.ask("edit", &["tool", "--old", "a", "--new", "c"]).fails(1, "2 times");
        session.ask("edit", &["tool", "--old", "z", "--new", "c"]).fails(1, "not in the file");
        assert_eq!(changes(&session.ask("edit", &["tool", "--old", "a b", "--new", "-", "--json"]).json()), "M tool");
        assert_eq!(session.ask("read", &["tool", "--json"]).json()["stdout"], "- a");
        assert!(!session.ask("diff", &[]).ok().contains("old mode"));
        session.ask("read", &["missing"]).fails(1, "No such file");
        assert_eq!(
            session.log().iter().map(|step| step["tool"].as_str().unwrap()).collect::<Vec<_>>()[..3],
            ["write", "read", "edit"]
        );
    });
}

#[test]
fn file_calls_have_only_the_rights_of_a_command() {
    as_each_user(|lab| {
        lab.host("echo secret >../outside; ln -s \"$PWD/../outside\" link; mkfifo ../fifo");
        let session = lab.start("");
        session.ask("read", &["../outside"]).fails(126, "leads out of the workspace");
        session.ask("write", &["a/../../outside"]).fails(126, "leads out of the workspace");
        session.ask("exec", &["--cwd", "..", "--", "true"]).fails(126, "leads out of the workspace");
        for path in ["link", lab.path("outside").to_str().unwrap(), "/etc/shadow", "/proc/1/environ", "/dev/zero"] {
            assert_eq!(session.ask("read", &[path]).fails(1, "cannot read").out, "");
        }
        session.ask("write", &["/usr/x"]).fails(1, "Read-only");
        feed(&mut session.command("write", &["link"]), b"changed").ok();
        assert_eq!(lab.host("cat ../outside"), "secret");
    });
}

#[test]
fn a_write_that_is_cut_off_leaves_the_file_as_it_was() {
    as_each_user(|lab| {
        lab.write("f", "whole");
        let session = lab.start("");
        let mut client = session.command("write", &["f"]).stdin(Stdio::piped()).spawn().unwrap();
        std::io::Write::write_all(client.stdin.as_mut().unwrap(), &[b'x'; 500_000]).unwrap();
        client.kill().unwrap();
        client.wait().unwrap();
        eventually("the step", || !session.log().is_empty());
        assert_eq!(session.ask("read", &["f"]).ok(), "whole");
    });
}

#[test]
fn a_tilde_in_a_file_call_is_the_sessions_home_and_a_diff_takes_paths() {
    as_each_user(|lab| {
        let session = lab.start("");
        session.sh("mkdir a; echo home | tee ~/note a/one >two").ok();
        assert_eq!(session.ask("read", &["~/note"]).ok(), "home");
        assert_eq!(session.ask("diff", &["--name-status", "--", "./a/"]).ok(), "A\ta/one");
    });
}

#[test]
fn a_call_that_is_larger_than_the_kernel_takes_is_refused_and_not_recorded() {
    use pinfold::session::{Action, CallRequest, Home};
    let lab = &crate::lab::own_lab();
    let session = lab.start("");
    let mut client = Home::open(&lab.path("state")).unwrap().session(&session.name).unwrap().connect().unwrap();
    let (huge, longest) = ("x".repeat(40 << 20), "x".repeat((128 << 10) - 1));
    let text = || huge.as_str().into();
    for request in [
        CallRequest::exec(["echo", &huge]),
        CallRequest::exec(std::iter::repeat_n(longest.as_str(), 50)),
        CallRequest { env: vec![format!("A={huge}").as_str().into()], ..CallRequest::exec(["true"]) },
        CallRequest { cwd: Some(text()), ..CallRequest::exec(["true"]) },
        CallRequest::new(Action::Read(text())),
        CallRequest::new(Action::Edit { path: "f".into(), old: "a".into(), new: text(), all: false }),
    ] {
        let refusal = client.call(request, &[]).map(drop).unwrap_err().message;
        assert!(refusal.contains("the limit is") && refusal.len() < 200);
    }
    assert!(std::fs::metadata(session.trace_path()).unwrap().len() < 1 << 20);
    let (_, [out, _]) = client.call(CallRequest::exec(["printf", &longest]), &[]).unwrap();
    assert!(out == longest.as_bytes());
}
