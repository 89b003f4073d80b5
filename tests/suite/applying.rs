//! `apply`.

use crate::lab::{CONTENT, EVERYTHING, Lab, Ran, Session, as_each_user, in_each_view};

#[test]
fn the_source_becomes_what_the_session_made() {
    in_each_view(|lab| {
        lab.host("mkdir -p d/e to-file gone/deep mode; echo x | tee d/old d/e/f to-file/f gone/deep/f to-folder tool ' lead' 'new\nline'; ln -s tool link");
        let session = lab.start("");
        session
            .sh("rm -r d gone to-file to-folder; mkdir d empty to-folder; touch d/new to-folder/f to-file; chmod +x tool; chmod 700 mode; ln -sf d link
                 echo y | tee ' lead' new* 日本語")
            .ok();
        let untouched = lab.host(EVERYTHING);
        assert!(session.ask("apply", &["--dry-run"]).ok().contains("A\td/new"));
        assert_eq!(lab.host(EVERYTHING), untouched);
        session.ask("apply", &[]).ok();
        assert_eq!(lab.host(CONTENT), session.sh(CONTENT).ok());
        assert_eq!(lab.host("ls d; find . ! -user $(id -u)"), "new");
        session.ask("rm", &[]).ok();
    });
}

#[test]
fn the_users_own_edits_and_commits_are_kept() {
    as_each_user(|lab| {
        lab.host("seq 9 >both; echo a >a; echo b >b; mkdir d; echo x >d/old");
        lab.commit_all();
        let session = lab.start("");
        session.sh("echo session >a; sed -i s/1/one/ both; rm -r d; touch -d 2001-01-01 a").ok();
        lab.host("echo user >b; sed -i s/9/nine/ both; chmod +x both; git commit -qam mine; echo mine >d/new; touch -d '1 minute ago' ../before");
        session.ask("apply", &[]).ok();
        assert_eq!(
            lab.host("cat a b; xargs <both; test -x both; ls d; git log -1 --format=%s; test a -nt ../before"),
            "session\nuser\none 2 3 4 5 6 7 8 nine\nnew\nmine"
        );
    });
}

#[test]
fn a_conflict_names_the_paths_and_writes_nothing() {
    as_each_user(|lab| {
        lab.host("echo x | tee line deleted fine; printf '\\0a' >binary");
        let session = lab.start("");
        session.sh("echo session | tee line deleted fine added; printf '\\0b' >binary").ok();
        lab.host("echo user | tee line added; rm deleted; printf '\\0c' >binary");
        let before = lab.host(EVERYTHING);
        for flags in [&["--json"][..], &["--json", "--force"]] {
            assert_eq!(
                session.ask("apply", flags).fails(1, "conflict: line").json()["error"]["conflicts"],
                serde_json::json!(["added", "binary", "deleted", "line"])
            );
        }
        assert_eq!(lab.host(EVERYTHING), before);
    });
}

#[test]
fn applying_again_brings_only_what_is_new() {
    as_each_user(|lab| {
        lab.host("echo '*.out' >.gitignore; echo 0 >f");
        let session = lab.start("");
        session.sh("echo 1 >f; echo x | tee a.out b.out").ok();
        session.ask("apply", &[]).fails(0, "left out 2 changes to ignored files");
        lab.host("echo reworked >f");
        session.ask("apply", &[]).fails(0, "nothing new");
        session.sh("touch g").ok();
        session.ask("stop", &[]).ok();
        session.ask("rm", &[]).fails(1, "1 unapplied change");
        assert_eq!(session.ask("apply", &["--include", "./a.out"]).ok(), "A\ta.out\nA\tg");
        assert_eq!(lab.host("cat f; ls"), "reworked\na.out\nf\ng");
        session.ask("apply", &["--include", "missing"]).fails(125, "no ignored file there");
        session.ask("rollback", &["1"]).ok();
        assert_eq!(session.ask("apply", &[]).ok(), "D\tg");
    });
}

#[test]
fn applies_at_the_same_time_lose_no_edit() {
    as_each_user(|lab| {
        lab.host("seq 0 30 >f");
        let sessions: Vec<_> = (0..6).map(|_| lab.start("")).collect();
        sessions
            .iter()
            .zip(1..)
            .for_each(|(session, n)| drop(session.sh(&format!("sed -i '{}s/$/ edited/' f", 4 * n)).ok()));
        let applies: Vec<_> =
            sessions.iter().chain(&sessions).map(|session| session.command("apply", &[]).spawn().unwrap()).collect();
        applies.into_iter().for_each(|apply| drop(Ran::of(apply).ok()));
        assert_eq!(lab.host("grep -c '^[0-9]* edited$' f; ls -A"), "6\nf");
    });
}

#[test]
fn no_link_is_followed_on_either_side() {
    as_each_user(|lab| {
        lab.host("mkdir d e ../outside; echo x | tee d/f e/f ../outside/f; ln -s ../outside away");
        let (swaps, writes) = (lab.start(""), lab.start(""));
        swaps.sh("rm -r d away; ln -s ../outside d; mkdir away; echo changed >away/f").ok();
        swaps.ask("apply", &[]).fails(0, "look at d: it is a link that leads out of the source");
        writes.sh("echo changed >d/f; touch d/new").ok();
        writes.ask("apply", &[]).fails(1, "conflict: d");
        assert_eq!(lab.host("ls ../outside; cat ../outside/f away/f"), "f\nx\nchanged");
    });
}

#[test]
fn hooks_and_git_configuration_are_never_applied_or_run_on_the_host() {
    as_each_user(|lab| {
        lab.write("f", "x");
        lab.commit_all();
        let (session, marker) = (lab.start(""), lab.path("ran").display().to_string());
        session
            .sh(&format!(
                "printf '#!/bin/sh\\ntouch {marker}' >/tmp/hook; chmod +x /tmp/hook; for hook in pre-commit reference-transaction; do cp /tmp/hook .git/hooks/$hook; done
                 git config core.fsmonitor 'touch {marker}'; git init -q nested; cp /tmp/hook nested/.git/hooks/post-checkout; echo y >f
                 mkdir -p .github/workflows .vscode; touch .github/workflows/ci.yml .vscode/tasks.json .envrc; cp /tmp/hook setuid; chmod 4755 setuid"
            ))
            .ok();
        session.ask("apply", &["--branch", "out"]).ok();
        let hazards = session.ask("apply", &["--json"]).json()["hazards"].clone();
        assert_eq!(
            hazards.as_array().unwrap().iter().map(|hazard| hazard["path"].as_str().unwrap()).collect::<Vec<_>>(),
            [".envrc", ".github/workflows/ci.yml", ".vscode/tasks.json"]
        );
        assert_eq!(lab.host("git commit -qam applied; test ! -e ../ran; test ! -e nested/.git; ! grep fsmonitor .git/config; stat -c %a setuid"), "755");
    });
}

#[test]
fn a_git_folder_under_another_name_is_not_written_to() {
    as_each_user(|lab| {
        lab.host("git init -q --separate-git-dir=meta");
        let session = lab.start("");
        session.sh("touch meta/hooks/pre-commit f").ok();
        assert_eq!(session.ask("apply", &[]).ok(), "A\tf");
    });
}

#[test]
fn a_full_disk_leaves_the_source_whole_and_the_changes_kept() {
    as_each_user(|lab| {
        lab.host("echo old | tee a z");
        let session = lab.start("");
        session.sh("echo new | tee a z; head -c 3000000 /dev/urandom >m").ok();
        session.ask("stop", &[]).ok();
        // The small disk exists only in a namespace of the test's own.
        let script = format!(
            "cp -a . ../copy; mount -t tmpfs -o size=4m none .; cd \"$PWD\"; cp -r ../copy/. .; head -c 2M /dev/zero >filler
             ! $PINFOLD apply {0}; rm filler; ls -A; cat a z; $PINFOLD apply {0} >/dev/null; cat a z",
            session.name
        );
        let ran = Ran::of(lab.command("unshare").args(["-Urm", "sh", "-ec", &script]).spawn().unwrap());
        assert_eq!(ran.fails(0, "No space left").out, "a\nz\nold\nold\nnew\nnew\n");
    });
}

#[test]
fn a_branch_holds_the_commits_and_the_rest_and_leaves_the_checkout_alone() {
    in_each_view(|lab| {
        lab.host("echo x | tee a b mine; mkdir secrets; echo x >secrets/s; echo '*.log' >.gitignore");
        lab.commit_all();
        lab.host("echo dirty >mine");
        let session = lab.start("workspace.hide = ['secrets/']");
        session.sh("echo one >a; git commit -qm first a; rm b; echo new >c; touch x.log").ok();
        let checkout = "git status --porcelain; git rev-parse HEAD; cat a b";
        let before = lab.host(checkout);
        session.ask("apply", &["--branch", "work"]).fails(0, "checkout is untouched");
        assert_eq!(lab.host(checkout), before);
        assert_eq!(
            lab.host("git fsck --no-dangling; git log --format=%s work~1; git diff --name-status main work"),
            "first\nbase\nM\ta\nD\tb\nA\tc"
        );

        session.sh("echo more >>c").ok();
        session.ask("apply", &["--branch", "work"]).ok();
        assert_eq!(lab.host("git show work:c"), "new\nmore");
        lab.host("git branch taken $(git commit-tree -m other HEAD^{tree})");
        session.ask("apply", &["--branch", "taken"]).fails(1, "already has other commits");
        session.ask("apply", &["--branch", "main", "--force"]).fails(125, "cannot make the branch");
        session.ask("apply", &["--branch", "a..b"]).fails(125, "can't be the name");
        assert_eq!(lab.pinfold(&["ls", "--json"]).json().as_array().unwrap().len(), 1);
        session.ask("rm", &[]).ok();
    });
}

#[test]
fn a_commit_that_git_would_refuse_from_a_stranger_is_refused() {
    as_each_user(|lab| {
        lab.commit_all();
        let session = lab.start("");
        session.sh("git update-ref HEAD $(printf 'tree %s\\nauthor nobody\\ncommitter nobody\\n\\nbad' $(git write-tree) | git hash-object -t commit -w --literally --stdin)").ok();
        session.ask("apply", &["--branch", "bad"]).fails(125, "git refused the session's commits");
        assert_eq!(lab.host("git branch --list bad"), "");
    });
}

#[test]
fn commits_on_another_branch_or_in_the_stash_count_as_unapplied() {
    as_each_user(|lab| {
        lab.write("a", "a\n");
        lab.commit_all();
        let session = lab.start("");
        session.sh("git checkout -qb idea; echo b >b; git add b; git commit -qm idea; git checkout -q main").ok();
        session.ask("rm", &[]).fails(1, "--branch idea");
        session.ask("apply", &["--branch", "idea"]).ok();
        assert_eq!(lab.host("git show idea:b"), "b");
        session.sh("echo c >a; git stash -q").ok();
        session.ask("rm", &[]).fails(1, "stash");
        session.sh("git stash drop").ok();
        session.ask("rm", &[]).ok();
    });
}

#[test]
fn a_file_and_a_folder_can_trade_places_even_over_ignored_files() {
    as_each_user(|lab| {
        ["file", "folder/a", "folder/a.log", "back"].iter().for_each(|path| lab.write(path, "old\n"));
        lab.write(".gitignore", "*.log\n");
        lab.commit_all();
        let session = lab.start("");
        session.sh("git rm -q back; git commit -qm gone; echo old >back; rm -r file folder; mkdir file; echo new | tee file/a >folder").ok();
        session.ask("apply", &["--branch", "work"]).ok();
        assert_eq!(lab.host("git ls-tree -r --name-only work"), ".gitignore\nback\nfile/a\nfolder");
        session.ask("apply", &[]).ok();
        assert_eq!(lab.host("cat file/a folder"), "new\nnew");
        lab.host("rm -r file folder; git checkout -q .; echo old >folder/a.log");
        session.ask("apply", &["--again"]).ok();
        assert_eq!(lab.host("cat file/a folder"), "new\nnew");
    });
}

#[test]
fn work_that_a_crash_interrupted_is_applied_too() {
    as_each_user(|lab| {
        let session = lab.start("");
        let mut call = session.command("exec", &["--", "sh", "-c", "echo work >kept; exec sleep 60"]).spawn().unwrap();
        session.wait_for_process("sleep");
        session.crash();
        call.wait().unwrap();
        session.ask("apply", &[]).ok();
        assert_eq!(lab.host("cat kept"), "work");
    });
}

/// Runs `script` on the host, in a mount namespace of the test's own. The source has a mount at `disk`, and
/// `../bound` is mounted on `conf`.
fn with_mounts(lab: &Lab, script: &str) -> Ran {
    let mounts = "mount --bind ../disk disk; mount --bind ../bound conf";
    Ran::of(lab.command("unshare").args(["-Urm", "sh", "-ec", &format!("{mounts}\n{script}")]).spawn().unwrap())
}

fn start_before_mounts(lab: &Lab) -> Session<'_> {
    lab.host(
        "mkdir -p disk/gone z; echo old | tee a conf disk/f disk/gone/f z/f; cp -a disk ../disk; cp conf ../bound",
    );
    lab.start("")
}

#[test]
fn files_on_a_mount_inside_the_source_are_applied() {
    as_each_user(|lab| {
        let session = start_before_mounts(lab);
        session.sh("rm -r disk/gone; mkdir disk/made; echo newer | tee a conf disk/f disk/made/f; chmod +x conf").ok();
        let inside = session.sh(CONTENT).ok();
        session.ask("stop", &[]).ok();
        assert_eq!(with_mounts(lab, &format!("$PINFOLD apply {} >/dev/null; {CONTENT}", session.name)).ok(), inside);
        assert_eq!(lab.host("cat ../bound ../disk/f"), "newer\nnewer");
    });
}

#[test]
fn an_apply_that_fails_part_way_is_taken_back_on_every_mount() {
    as_each_user(|lab| {
        let session = start_before_mounts(lab);
        session.sh("rm -r disk/gone; echo n | tee a conf disk/f disk/new; head -c 1M /dev/urandom >z/f").ok();
        session.ask("stop", &[]).ok();
        // The last file is a mount too, on a disk that is too small for it.
        let small =
            "mkdir ../small; mount -t tmpfs -o size=64k none ../small; cp z/f ../small; mount --bind ../small/f z/f";
        let script = format!(
            "{small}; ({CONTENT}) >../before; ! $PINFOLD apply {}; ({CONTENT}) | diff ../before -",
            session.name
        );
        with_mounts(lab, &script).fails(0, "z/f: No space left");

        let remover = lab.start("");
        remover.sh("rm conf").ok();
        remover.ask("stop", &[]).ok();
        with_mounts(lab, &format!("$PINFOLD apply {}", remover.name)).fails(125, "conf: it is a mount point");
    });
}

#[test]
fn a_folder_is_removed_from_a_source_that_is_on_an_overlay() {
    as_each_user(|lab| {
        lab.host("mkdir -p gone/deep; touch gone/deep/f kept; cp -a . ../lower");
        let session = lab.start("");
        session.sh("rm -r gone").ok();
        session.ask("stop", &[]).ok();
        let script = format!(
            "cd ..; mkdir layers; mount -t tmpfs none layers; mkdir layers/upper layers/work
             mount -t overlay -o lowerdir=lower,upperdir=layers/upper,workdir=layers/work,userxattr none source
             $PINFOLD apply {} >/dev/null; ls -A source",
            session.name
        );
        assert_eq!(Ran::of(lab.command("unshare").args(["-Urm", "sh", "-ec", &script]).spawn().unwrap()).ok(), "kept");
    });
}
