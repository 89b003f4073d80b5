//! Commands on inputs of the usual size, and on ten times that. None should take more than ten times as long.

use std::path::Path;
use std::time::Duration;

use crate::bench::{Bench, PINFOLD, Target, medians, row};

/// Each side has a state folder of its own.
fn compare(bench: &Bench, source: &Path, sizes: [&str; 2], commands: &[&str]) {
    for command in commands {
        let time = |side: &str| {
            let script =
                format!("export PINFOLD_HOME=\"$PINFOLD_HOME-{side}\"; {}", command.replace("pinfold ", "$0 "));
            bench.time(source, &["sh", "-ec", &script, PINFOLD])
        };
        // The first round fills the caches, and is the only one of a command that takes long.
        let [usual, large] = match [time("usual"), time("large")] {
            [_, large] if large < Duration::from_secs(2) => medians(3, [&mut || time("usual"), &mut || time("large")]),
            once => once,
        };
        row(
            &format!("{command:.43}").replace("pinfold ", ""),
            large,
            &format!("{} against {}", sizes[1], sizes[0]),
            usual,
            Target::AtMost(10.0),
        );
    }
}

fn on_each_side(bench: &Bench, source: &Path, usual: usize, script: &str) {
    for (side, size) in [("usual", usual), ("large", 10 * usual)] {
        let script = format!("export PINFOLD_HOME=\"$PINFOLD_HOME-{side}\"; N={size}; {script}");
        bench.output(source, &["sh", "-ec", &script, PINFOLD]);
    }
}

pub fn long_history(bench: &Bench) {
    let source = bench.files("source", 20);
    std::fs::write(bench.path("policy.toml"), "budget.calls = 1_000_000").unwrap();
    let work = "$0 start --name s --policy ../policy.toml
                $0 exec s --agent -- sh -c 'for i in $(seq $0); do sh -c \"echo $i >d0/f1\"; done' $N; sync";
    on_each_side(bench, &source, 10_000, work);
    let commands = [
        "pinfold exec s -- true",
        "pinfold status s",
        "pinfold diff s",
        "pinfold rollback s 5000",
        "pinfold show s 9000",
        "pinfold jobs s --all",
        "pinfold log s",
        "pinfold audit s",
        "pinfold fork s --name f; pinfold rm --force f",
        "pinfold stop s; pinfold resume s",
        "pinfold note s text",
        "pinfold apply s --dry-run",
        "pinfold export s -o \"$PINFOLD_HOME.zst\"",
        "pinfold audit \"$PINFOLD_HOME.zst\"",
        "pinfold report s -o ../page.html",
        "pinfold policy learn s",
        "pinfold gc",
    ];
    compare(bench, &source, ["10000", "100000 steps"], &commands);
    on_each_side(bench, &source, 0, "$0 rm --force s");
}

pub fn many_sessions(bench: &Bench) {
    let source = bench.files("source", 20);
    on_each_side(
        bench,
        &source,
        200,
        "for i in $(seq $N); do $0 run --name s$i -- sh -c \"echo $i >d0/f1\" 2>/dev/null; done; sync",
    );
    let commands = [
        "pinfold run -- true",
        "pinfold status last",
        "pinfold ls",
        "pinfold log --path d0/f1",
        "pinfold approvals",
        "pinfold gc",
        "pinfold run --name x -- true; pinfold rm x",
    ];
    compare(bench, &source, ["200", "2000 sessions"], &commands);
}

/// A few bytes of a large file change on each step, as in a database.
pub fn large_file(bench: &Bench) {
    let source = bench.files("source", 20);
    std::fs::write(bench.path("policy.toml"), "limits.disk = '40GiB'").unwrap();
    let change = "date +%N | dd of=data bs=1M seek=100 conv=notrunc status=none";
    let mut usual = Duration::ZERO;
    for megabytes in [500, 5000] {
        bench.output(&source, &["sh", "-ec", &format!("head -c {megabytes}000000 /dev/urandom >data; sync")]);
        bench.output(&source, &[PINFOLD, "start", "--name", "s", "--policy", "../policy.toml"]);
        let step = || bench.time(&source, &[PINFOLD, "exec", "s", "--", "sh", "-c", change]);
        let stored =
            || bench.output(&source, &["sh", "-c", "du -sk \"$PINFOLD_HOME/store\" | cut -f1"]).parse::<u64>().unwrap();
        let (first, before) = (step(), stored());
        let [later] = medians(3, [&mut || step()]);
        row(&format!("a step that changes a file of {megabytes} MB"), later, "500 MB", usual, Target::AtMost(10.0));
        let (each, back) = ((stored() - before) / 3, bench.time(&source, &[PINFOLD, "rollback", "s", "2"]));
        println!("  the first took {first:.2?}; each later one stored {each} KiB; a rollback took {back:.2?}");
        bench.output(&source, &["sh", "-ec", "$0 rm --force s; $0 gc", PINFOLD]);
        usual = later;
    }
}

/// What tools that keep their own records of files make of a new session's copy.
pub fn first_commands(bench: &Bench) {
    let first = |source: &Path, what: &str, script: &str| {
        let inside = &mut || {
            let session = bench.output(source, &[PINFOLD, "start"]);
            let took = bench.time(source, &[PINFOLD, "exec", &session, "--", "sh", "-ec", script]);
            bench.output(source, &["sh", "-ec", "$0 stop $1", PINFOLD, &session]);
            took
        };
        let [inside, outside] = medians(5, [inside, &mut || bench.time(source, &["sh", "-ec", script])]);
        row(what, inside, "outside", outside, Target::None);
    };
    first(&bench.repository("large", 50_000), "the first git status, 50000 files", "git status");
    let project = bench.path("project");
    bench.output(env!("CARGO_MANIFEST_DIR").as_ref(), &["git", "clone", "-q", ".", project.to_str().unwrap()]);
    let build = "cargo build --offline --target-dir target";
    bench.output(&project, &["sh", "-ec", build]);
    first(&project, "an unchanged cargo build of this project", build);
}
