//! Many calls to one session at once.

use std::fs::File;
use std::process::{Command, Stdio};

use crate::lab::{Ran, as_each_user, eventually, in_each_view};

/// Starts them all before it waits for any.
pub fn at_once(commands: impl IntoIterator<Item = Command>) -> Vec<Ran> {
    let started: Vec<_> = commands.into_iter().map(|mut command| command.spawn().unwrap()).collect();
    started.into_iter().map(Ran::of).collect()
}

#[test]
fn edits_of_one_file_at_once_are_all_kept_by_whatever_name() {
    in_each_view(|lab| {
        // The filler keeps each edit at work long enough for the others to come between.
        let filler = "x".repeat(1 << 20);
        let content = |round: usize| (0..4).map(|line| format!("<{line}:{round}>\n")).collect::<String>() + &filler;
        lab.write("d/f", &content(0));
        let session = lab.start("");
        session.sh("ln d/f hard && ln -s d/f soft").ok();
        for round in 1..=12 {
            let edit = |(line, name)| {
                let [old, new] = [round - 1, round].map(|round| format!("<{line}:{round}>"));
                session.command("edit", &[name, "--old", &old, "--new", &new])
            };
            for ran in at_once(["d/f", "./d/../d/f", "hard", "soft"].into_iter().enumerate().map(edit)) {
                ran.ok();
            }
            assert!(session.ask("read", &["d/f"]).out == content(round), "round {round}");
        }
    });
}

#[test]
fn a_read_beside_writes_gets_all_of_one_of_them() {
    in_each_view(|lab| {
        lab.host(
            "head -c 4M /dev/zero | tr '\\0' a >../a; echo b | tee f >../b; head -c 3M /dev/zero | tr '\\0' c >../c",
        );
        let versions = ["a", "b", "c"].map(|name| std::fs::read(lab.path(name)).unwrap());
        let session = lab.start("");
        for _ in 0..10 {
            let write = |name| {
                let mut command = session.command("write", &["f"]);
                command.stdin(File::open(lab.path(name)).unwrap());
                command
            };
            let read = || session.command("read", &["f"]);
            let ran = at_once([write("a"), write("c"), read(), write("a"), write("b"), read(), read()]);
            assert!(ran.iter().all(|ran| ran.code == 0));
            for seen in [&ran[2], &ran[5], &ran[6], &session.ask("read", &["f"])] {
                assert!(versions.contains(&seen.bytes), "{} bytes", seen.bytes.len());
            }
        }
    });
}

#[test]
fn a_file_call_waits_neither_for_a_slow_reader_nor_for_a_programs_lock() {
    in_each_view(|lab| {
        lab.host("seq 500000 >f");
        let session = lab.start("");
        session.ask("exec", &["--background", "--", "flock", "f", "sleep", "999"]).ok();
        session.wait_for_process("sleep");
        let script = format!(
            "$PINFOLD read {0} f | {{ read first; $PINFOLD edit {0} f --old 500000 --new last; tail -1; }}",
            session.name
        );
        assert_eq!(lab.host(&script), "500000");
        assert_eq!(session.sh("tail -1 f").ok(), "last");
    });
}

#[test]
fn calls_wait_their_turn_when_the_session_is_short_of_descriptors() {
    as_each_user(|lab| {
        let session = lab.session(lab.host("ulimit -n 256; $PINFOLD start"));
        let script = "until test -e /tmp/go; do sleep .1; done; echo $0 | tee f$0";
        let release =
            session.command("exec", &["--", "sh", "-c", "read _; touch /tmp/go"]).stdin(Stdio::piped()).spawn();
        let mut release = release.unwrap();
        session.wait_for_process("sh");
        let start =
            |number: usize| session.command("exec", &["--", "sh", "-c", script, &number.to_string()]).spawn().unwrap();
        let calls: Vec<_> = (0..100).map(start).collect();
        let sockets = format!("ls -l /proc/{}/fd | grep -c socket:", session.status()["pid"]);
        eventually("all the calls", || lab.host(&sockets).parse::<usize>().unwrap() > 100);
        drop(release.stdin.take());
        Ran::of(release).ok();
        for (number, call) in calls.into_iter().enumerate() {
            assert_eq!(Ran::of(call).ok(), number.to_string());
        }
        assert_eq!(session.sh("ls | wc -l").ok(), "100");

        // Jobs don't end by themselves, so a call that could only wait for them is refused.
        let refused =
            (0..100).map(|_| session.ask("exec", &["--background", "--", "sleep", "999"])).find(|ran| ran.code != 0);
        refused.unwrap().fails(125, "ulimit -Hn");
        session.ask("stop", &[]).ok();
    });
}
