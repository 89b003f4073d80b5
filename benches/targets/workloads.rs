//! The same work inside a session and outside.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use crate::bench::{Bench, PINFOLD, Target, medians, row};

fn compare(bench: &Bench, source: &Path, what: &str, script: &str, rounds: usize, target: Target) {
    let session = bench.output(source, &[PINFOLD, "start"]);
    // Through a pipe on both sides, so that output is really carried.
    let piped = |words: &[&str]| {
        bench.time(source, &[&["bash", "-o", "pipefail", "-c", "\"$@\" | cat", "bash"], words].concat())
    };
    let [inside, outside] = medians(
        rounds,
        [&mut || piped(&[PINFOLD, "exec", &session, "--", "sh", "-ec", script]), &mut || piped(&["sh", "-ec", script])],
    );
    row(what, inside, "outside", outside, target);
}

pub fn exec_loop(bench: &Bench) {
    let script = "for i in $(seq 2000); do /bin/true; done";
    compare(bench, &bench.files("source", 20), "a loop of 2000 execs", script, 9, Target::AtMost(1.35));
}

pub fn output(bench: &Bench) {
    compare(bench, &bench.files("source", 20), "1 GB of output", "head -c 1000000000 /dev/zero", 3, Target::None);
}

pub fn build(bench: &Bench) {
    let source = bench.path("source");
    bench.output(env!("CARGO_MANIFEST_DIR").as_ref(), &["git", "clone", "-q", ".", source.to_str().unwrap()]);
    let script = "rm -rf target; cargo test --offline --lib --target-dir target";
    compare(bench, &source, "this project: a clean build and its unit tests", script, 3, Target::AtMost(1.05));
}

/// From a server on loopback, which is the hardest case: nothing but the proxy can be the slow part.
pub fn download(bench: &Bench) {
    const BYTES: usize = 1_000_000_000;
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let host = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            BufReader::new(&client).lines().map_while(Result::ok).find(String::is_empty);
            write!(client, "HTTP/1.1 200 OK\r\nContent-Length: {BYTES}\r\n\r\n").unwrap();
            let piece = vec![b'x'; BYTES / 1000];
            (0..1000).for_each(|_| client.write_all(&piece).unwrap());
        }
    });
    let source = bench.files("source", 20);
    let session = bench.output(&source, &[PINFOLD, "start", "--allow-host", &host]);
    let status: serde_json::Value =
        serde_json::from_str(&bench.output(&source, &[PINFOLD, "status", "--json", &session])).unwrap();
    let peak = || bench.output(&source, &["sed", "-n", "s/VmHWM:\\s*//p", &format!("/proc/{}/status", status["pid"])]);
    let (before, curl) = (peak(), ["curl", "-fsS", "-o", "/dev/null", &host]);
    for (what, option) in [
        ("1 GB through a tunnel, as for HTTPS", "--proxytunnel"),
        ("1 GB of plain HTTP through the proxy", "--no-proxytunnel"),
    ] {
        let through = [&[PINFOLD, "exec", &session, "--"], &curl[..], &[option]].concat();
        let direct = [&curl[..], &["--noproxy", "*"]].concat();
        let [inside, outside] =
            medians(7, [&mut || bench.time(&source, &through), &mut || bench.time(&source, &direct)]);
        row(what, inside, "curl, direct", outside, Target::AtMost(2.0));
    }
    println!("the supervisor's peak memory: {before} before, {} after", peak());
}

/// Each task has an agent that makes one edit, and one check.
pub fn batch(bench: &Bench) {
    let source = bench.files("source", 20);
    for tasks in [100, 1000] {
        let defaults =
            "[defaults]\ndir = 'source'\nrun = 'echo >new'\ncheck = [{ name = 'made', run = 'test -e new' }]\n";
        let list: String = (0..tasks).map(|number| format!("[[task]]\nid = 'of{tasks}-{number}'\n")).collect();
        std::fs::write(bench.path("tasks.toml"), format!("{defaults}{list}")).unwrap();
        let mut batch = bench.command(&source, &[PINFOLD, "batch", "-j", "4", "../tasks.toml"]);
        let (began, mut peak) = (Instant::now(), String::new());
        let mut batch = batch.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        while batch.try_wait().unwrap().is_none() {
            let status = std::fs::read_to_string(format!("/proc/{}/status", batch.id())).unwrap_or_default();
            peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).map_or(peak, |now| now.trim().into());
            std::thread::sleep(Duration::from_millis(20));
        }
        assert!(batch.wait().unwrap().success());
        println!(
            "a batch of {tasks} tasks: {:.1} a second (target 50), peak memory {peak}",
            f64::from(tasks) / began.elapsed().as_secs_f64()
        );
    }
}
