//! The same work inside a session and outside.

use std::path::Path;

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
