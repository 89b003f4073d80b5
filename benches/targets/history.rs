//! Checkpoints, rollbacks, starts and forks in a large repository, beside git.

use std::path::Path;

use crate::bench::{Bench, PINFOLD, Target, medians, row};

const EDIT: &str = "echo edit >>d0/f0";

fn large() -> usize {
    std::env::var("PINFOLD_BENCH_FILES").map_or(50_000, |files| files.parse().unwrap())
}

pub fn edit_and_rollback(bench: &Bench) {
    let files = large();
    let (large, small) = (bench.repository("large", files), bench.repository("small", 1000));
    let start = |source: &Path| bench.output(source, &[PINFOLD, "start"]);
    let (in_large, in_small, crowded) = (start(&large), start(&small), start(&large));
    let crowd = format!("mkdir made; cd made; seq {files} | split -l 1 -a 6; sync");
    bench.output(&large, &[PINFOLD, "exec", &crowded, "--", "sh", "-ec", &crowd]);
    let edit = |session: &str, script: &str| bench.time(&large, &[PINFOLD, "exec", session, "--", "sh", "-c", script]);
    // The repository's own git folder serves as the shadow: the work is the same.
    let shadow_git = format!("{EDIT}; git add -A; git -c gc.auto=0 commit -qm step");
    let [ours, git, small, crowded] = medians(
        60,
        [
            &mut || edit(&in_large, EDIT),
            &mut || bench.time(&large, &["sh", "-ec", &shadow_git]),
            &mut || edit(&in_small, EDIT),
            &mut || edit(&crowded, "echo edit >>made/xaaaaaa"),
        ],
    );
    row(
        &format!("a call that edits one file, {files} files"),
        ours,
        "shadow git: add -A, commit",
        git,
        Target::Faster(30.0),
    );
    row("", ours, "the same on 1000 files", small, Target::AtMost(1.5));
    row(
        &format!("  after making {files} more in one folder"),
        crowded,
        "the same on 1000 files",
        small,
        Target::AtMost(1.5),
    );

    let [ours, git] = medians(
        30,
        [
            &mut || {
                edit(&in_large, EDIT);
                bench.time(&large, &[PINFOLD, "rollback", &in_large, "0"])
            },
            &mut || {
                bench.output(&large, &["sh", "-c", EDIT]);
                bench.time(&large, &["git", "reset", "--hard"])
            },
        ],
    );
    row("rollback of that call", ours, "git reset --hard", git, Target::Faster(10.0));
}

pub fn start_and_fork(bench: &Bench) {
    let files = large();
    let source = bench.repository("large", files);
    let shell = |script: &str| bench.output(&source, &["sh", "-ec", script, PINFOLD]);
    let [ours, git] = medians(
        3,
        [
            &mut || {
                let took = bench.time(&source, &[PINFOLD, "start", "--name", "first"]);
                shell("$0 rm first; $0 gc; sync");
                took
            },
            &mut || {
                shell("git init -q --bare ../shadow");
                let took = bench.time(&source, &["git", "--git-dir=../shadow", "--work-tree=.", "add", "-A"]);
                shell("rm -rf ../shadow; sync");
                took
            },
        ],
    );
    row(&format!("start, {files} files never seen"), ours, "a first git add -A", git, Target::Faster(2.0));

    shell("$0 start --name parent; $0 exec parent -- sh -c 'echo edit >>d0/f0'; sync");
    let timed_session = |words: &[&str]| {
        let took = bench.time(&source, words);
        shell("$0 rm --force new");
        took
    };
    let [git, start, fork] = medians(
        7,
        [
            &mut || {
                let took = bench.time(&source, &["git", "worktree", "add", "--detach", "../tree"]);
                shell("git worktree remove --force ../tree; sync");
                took
            },
            &mut || timed_session(&[PINFOLD, "start", "--name", "new"]),
            &mut || timed_session(&[PINFOLD, "fork", "parent", "--name", "new"]),
        ],
    );
    row("start, seen before", start, "git worktree add", git, Target::Faster(15.0));
    row("fork", fork, "git worktree add", git, Target::Faster(100.0));
}
