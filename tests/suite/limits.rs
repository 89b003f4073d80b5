//! `[limits]`. Root gets cgroups where the host has them, and an ordinary user may get the watchdog.

use serde_json::Value;

use crate::lab::{as_each_user, changes, in_each_view};

const HOLD_60_MB: &str = "python3 -c 'import time; x = b\"x\" * 60_000_000; time.sleep(SECONDS)'";

#[track_caller]
fn assert_over(answer: &Value, limit: &str) {
    assert_eq!(answer["outcome"], "over_limit", "{answer}");
    assert!(answer["denials"].as_array().unwrap().iter().any(|denial| denial["subject"] == limit), "{answer}");
    assert_ne!(answer["exit_code"], 0);
}

#[test]
fn memory_is_limited_for_all_processes_together() {
    as_each_user(|lab| {
        let session = lab.start("limits.memory = '100MB'");
        session.sh(&HOLD_60_MB.replace("SECONDS", "0.3")).ok();
        assert_over(
            &session.call(&format!("for i in 1 2 3 4; do {} & done; wait", HOLD_60_MB.replace("SECONDS", "20"))),
            "memory",
        );
        assert_eq!(session.sh("pgrep python3; echo next").ok(), "next");
    });
}

#[test]
fn a_call_is_not_blamed_for_the_memory_of_the_one_before() {
    as_each_user(|lab| {
        let session = lab.start("limits.memory = '40MB'");
        for _ in 0..3 {
            assert_over(&session.call("dd if=/dev/zero of=/dev/null bs=100M count=1000"), "memory");
            session.sh("sleep 0.2").ok();
        }
    });
}

#[test]
fn memory_that_processes_share_is_counted_once() {
    as_each_user(|lab| {
        let forks = "import os, time\nx = b'x' * 60_000_000\nos.fork(); os.fork()\ntime.sleep(0.5)";
        lab.start("limits.memory = '100MB'").python(forks).ok();
    });
}

#[test]
fn memory_held_in_a_file_with_no_name_is_counted() {
    as_each_user(|lab| {
        let hoard = "python3 -c 'import os, time\nfd = os.memfd_create(\"m\")\nfor _ in range(300): os.write(fd, bytes(1 << 20))\ntime.sleep(20)'";
        assert_over(&lab.start("limits.memory = '100MB'").call(hoard), "memory");
    });
}

#[test]
#[ignore = "needs node"]
fn node_starts_under_a_small_memory_limit() {
    as_each_user(|lab| assert_eq!(lab.start("limits.memory = '512 MB'").exec(&["node", "-p", "1 + 1"]).ok(), "2"));
}

#[test]
fn processes_are_limited_exactly() {
    as_each_user(|lab| {
        let session = lab.start("limits.processes = 20");
        let count = "import os, time\nmade = 0\ntry:\n  while made < 100:\n    if os.fork() == 0: time.sleep(20); os._exit(0)\n    made += 1\n\
                     except BlockingIOError:\n  print(made, flush=True)\n  time.sleep(0.5)\n  raise";
        let answer = session.ask("exec", &["--json", "--", "python3", "-c", count]).json();
        assert_eq!(answer["stdout"], "19\n");
        assert_over(&answer, "processes");
        session.sh("true | true").ok();
    });
}

#[test]
fn cpus_are_limited_and_the_limit_cannot_be_shaken_off() {
    as_each_user(|lab| {
        let session = lab.start("limits.cpus = 1");
        // Load on the host can only lower this ratio.
        let burn = "import os, time\nbegan = time.monotonic()\nfor _ in range(3):\n  if os.fork() == 0:\n    os.sched_setaffinity(0, range(os.cpu_count()))\n    \
                    while time.process_time() < 0.7: pass\n    os._exit(0)\nfor _ in range(3): os.wait()\nprint(2.1 / (time.monotonic() - began))";
        assert!(session.python(burn).ok().parse::<f64>().unwrap() < 1.2);
    });
}

#[test]
fn disk_is_limited_wherever_it_is_written() {
    in_each_view(|lab| {
        for folder in [".", "/tmp", "~"] {
            let session = lab.start("limits.disk = '20MiB'");
            session.sh(&format!("head -c 2000000 /dev/urandom >{folder}/small")).ok();
            let flood = format!("for i in $(seq 40); do head -c 8000000 /dev/urandom >{folder}/big$i; done; sleep 20");
            assert_over(&session.call(&flood), "disk");
            session.sh(&format!("rm -f {folder}/big* && test -s {folder}/small && echo fits >{folder}/after")).ok();
        }
    });
}

#[test]
fn disk_cannot_be_taken_by_stealth() {
    as_each_user(|lab| {
        let unlinked = "python3 -c 'import os, time\nfor _ in range(10): os.write(os.open(\"/tmp\", os.O_TMPFILE | os.O_RDWR), bytes(8 << 20))\ntime.sleep(20)'";
        for script in [
            unlinked,
            "fallocate -n -l 100M /tmp/f || (touch /tmp/f; fallocate -n -l 100M /tmp/f)",
            "head -c 100M /dev/zero >/tmp/f",
            "truncate -s 1T f",
            "cd /tmp; mkdir -p $(yes d | head -700 | tr '\\n' /); cd $(find d -empty); for f in 1 2 3; do head -c 9M /dev/zero >$f; done; sleep 20",
        ] {
            assert_over(&lab.start("limits.disk = '20MiB'").call(script), "disk");
        }
        // Depth alone takes little.
        lab.start("").sh("cd /tmp; mkdir -p $(yes d | head -700 | tr '\\n' /); sleep 1.5").ok();
    });
}

#[test]
fn history_counts_against_the_disk_limit() {
    as_each_user(|lab| {
        let session = lab.start("limits.disk = '20MiB'");
        let outcomes: Vec<_> =
            (0..10).map(|_| session.call("head -c 4000000 /dev/urandom >f")["outcome"].clone()).collect();
        assert!(outcomes[0] == "exited" && outcomes[9] == "over_limit", "{outcomes:?}");
        assert!(lab.store_bytes() < 22 << 20);
    });
}

#[test]
fn a_file_that_does_not_fit_is_put_back_and_the_rest_of_the_call_is_kept() {
    in_each_view(|lab| {
        lab.write("big", "was small");
        let session = lab.start("limits.disk = '20MiB'");
        let answer = session.call("echo kept >a; head -c 100M /dev/urandom >big");
        assert_over(&answer, "disk");
        assert_eq!(changes(&answer), "A a");
        assert_eq!(session.sh("cat a big").ok(), "kept\nwas small");
    });
}

#[test]
fn a_call_cannot_ask_for_more_time_than_the_policy_gives() {
    as_each_user(|lab| {
        lab.start("limits.timeout = '200ms'")
            .ask("exec", &["--timeout", "1h", "--", "sleep", "99"])
            .fails(124, "limits.timeout");
    });
}

#[test]
fn strict_starts_only_where_the_kernel_holds_the_limits() {
    as_each_user(|lab| {
        let session = lab.start("");
        let memory = session.status()["enforcement"]["memory"].clone();
        assert_eq!(lab.trace(&session.name)[1]["enforcement"]["memory"], memory);
        let strict = lab.pinfold(&["start", "--policy", &lab.policy("limits.strict = true")]);
        if memory == "watchdog" { drop(strict.fails(125, "the kernel can't limit memory")) } else { drop(strict.ok()) }
    });
}
