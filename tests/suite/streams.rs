//! A command's standard streams behave as they would outside.

use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use crate::lab::{Lab, Ran, Session, as_each_user, feed};

/// Runs a script with `$RUN` standing for nothing, and then for a call. Both must print the same.
#[track_caller]
fn as_outside(lab: &Lab, session: &Session, script: &str) -> String {
    let outside = lab.host(&format!("RUN=; {script}"));
    let inside = lab.host(&format!("RUN=\"$PINFOLD exec {} --\"; {script}", session.name));
    assert!(inside == outside, "{script}\ninside:\n{inside:.500}\noutside:\n{outside:.500}");
    inside
}

#[test]
fn a_call_takes_only_the_input_that_its_command_reads() {
    as_each_user(|lab| {
        lab.host("seq 6 >../lines; seq 100000 >../many");
        let session = lab.start("");
        assert_eq!(as_outside(lab, &session, "seq 3 | while read x; do $RUN echo $x; done"), "1\n2\n3");
        for script in [
            "while read x; do $RUN sh -c 'sleep 0.01; echo $0' $x; done <../lines",
            "seq 6 | while read x; do $RUN sh -c 'read y; echo $0 $y' $x; done",
            "while read x; do $RUN sh -c 'read y; echo $0 $y' $x; done <../lines",
            "seq 3 | { $RUN sh -c 'exec <&-; sleep 0.05'; cat; }",
            "seq 3 | { $RUN cat; echo then; cat; }",
            "cat ../many | { $RUN dd bs=1 count=70001 status=none | cksum; cksum; }",
            "{ $RUN dd bs=530001 count=1 iflag=fullblock status=none | cksum; cksum; } <../many",
        ] {
            as_outside(lab, &session, script);
        }
        assert_eq!(lab.host("seq 2 | while read x; do $PINFOLD run -- echo $x; done"), "1\n2");

        // Node gives its children sockets.
        let (mut near, mut far) = UnixStream::pair().unwrap();
        near.write_all(b"one\ntwo\n").unwrap();
        drop(near);
        let mut call = session.command("exec", &["--", "sh", "-c", "read x; echo $x"]);
        assert_eq!(Ran::of(call.stdin(OwnedFd::from(far.try_clone().unwrap())).spawn().unwrap()).ok(), "one");
        let mut rest = String::new();
        far.read_to_string(&mut rest).unwrap();
        assert_eq!(rest, "two\n");
    });
}

#[test]
fn the_trace_has_the_input_that_was_read_and_no_more() {
    as_each_user(|lab| {
        let session = lab.start("");
        feed(&mut session.command("exec", &["--", "sh", "-c", "read x"]), b"mine\nfor-another\n").ok();
        assert_eq!(session.ask("show", &["1", "--json"]).json()["stdin"], "mine\n");
        assert!(!lab.state_contains("for-another"));
    });
}

#[test]
fn output_and_errors_that_go_to_one_place_keep_their_order() {
    as_each_user(|lab| {
        lab.write("talk", "for i in $(seq 300); do echo out $i; echo err $i >&2; done");
        let session = lab.start("");
        for script in ["$RUN sh talk 2>&1", "$RUN sh talk >../log 2>&1; cat ../log"] {
            assert!(as_outside(lab, &session, script).starts_with("out 1\nerr 1\nout 2\n"));
        }
        as_outside(lab, &session, "$RUN sh talk 2>../log | cksum; cksum <../log");
        assert!(lab.host("$PINFOLD run -- sh -c 'echo a; echo b >&2; echo c' 2>&1").starts_with("a\nb\nc\n"));
        session.ask("stop", &[]).ok();
        session.ask("replay", &[]).ok();
    });
}

#[test]
fn output_that_cannot_be_written_fails_the_call() {
    as_each_user(|lab| {
        lab.write("f", "content");
        let session = lab.start("");
        for call in
            [format!("exec {} -- echo hi", session.name), format!("read {} f", session.name), "run -- seq 99999".into()]
        {
            lab.try_host(&format!("$PINFOLD {call} >/dev/full")).fails(125, "cannot write the output: No space left");
        }
    });
}
