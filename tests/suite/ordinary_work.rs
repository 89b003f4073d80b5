//! Things that work outside work inside.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::lab::{CONTENT, Ran, as_each_user, in_each_view};

#[test]
fn a_folder_of_the_source_can_be_renamed() {
    in_each_view(|lab| {
        lab.host("mkdir -p src/deep/er docs; echo a >src/a; echo b >src/deep/er/b; echo c >docs/c; touch -d 2020-01-01 src/deep");
        lab.commit_all();
        let session = lab.start("");
        session.python("import os; os.rename('src', 'lib')").ok();
        assert_eq!(
            session.sh("git mv docs manual && cat lib/deep/er/b && date -r lib/deep +%Y && ls -A").ok(),
            "b\n2020\n.git\nlib\nmanual"
        );
        session.sh("echo more >>lib/deep/er/b").ok();
        assert_eq!(crate::lab::changes(&session.log()[2]), "M lib/deep/er/b");
        assert_eq!(session.changed(), "D docs/c, A lib/a, A lib/deep/er/b, A manual/c, D src/a, D src/deep/er/b");
        let renamed = session.sh(CONTENT).ok();
        session.ask("apply", &[]).ok();
        assert_eq!(lab.host(CONTENT), renamed);
        session.ask("rollback", &["0"]).ok();
        assert_eq!(session.sh("git status --porcelain; cat src/deep/er/b").ok(), "b");
    });
}

#[test]
fn hard_links_process_pools_and_threads_work() {
    in_each_view(|lab| {
        lab.host("mkdir d; echo x >f");
        let session = lab.start("");
        session.sh("ln f d/f && echo out >/dev/stdout").ok();
        assert_eq!(session.python("import multiprocessing as m; print(m.Pool(2).map(abs, [-1, -2]))").ok(), "[1, 2]");
        assert_eq!(session.python("import asyncio; print(asyncio.run(asyncio.to_thread(abs, -3)))").ok(), "3");
        session.python("import os, pty, socket; pty.openpty(); socket.gethostbyname(socket.gethostname()); os.posix_fallocate(os.open('big', 66), 0, 4096)").ok();
    });
}

#[test]
#[ignore = "needs node and Python's venv"]
fn a_session_started_in_one_package_finds_what_is_at_the_repositorys_root() {
    as_each_user(|lab| {
        lab.write("package.json", r#"{"workspaces": ["packages/*"]}"#);
        lab.write("packages/shared/index.js", "module.exports = 'shared'");
        lab.write("packages/app/main.js", "console.log(require('shared'))");
        lab.host("mkdir node_modules; ln -s ../packages/shared node_modules/shared; python3 -m venv --without-pip .venv; echo .venv >.gitignore");
        lab.commit_all();
        let script = "node main.js; python -c \"import sys; print(sys.prefix)\"";
        let found = lab.host(&format!(". .venv/bin/activate; cd packages/app; $PINFOLD run -- sh -c '{script}'"));
        assert_eq!(found, format!("shared\n{}", lab.source().join(".venv").display()));
    });
}

#[test]
fn git_works_in_a_linked_worktree_and_in_a_submodule_and_the_hosts_refs_stay() {
    in_each_view(|lab| {
        lab.host("git init -q ../library; cd ../library; echo l >l; git add l; git commit -qm library");
        lab.write("f", "x");
        lab.commit_all();
        lab.host(
            "git -c protocol.file.allow=always submodule -q add ../library sub; git commit -qm sub; git worktree add -q ../linked -b side
             git -C ../linked -c protocol.file.allow=always submodule -q update --init",
        );
        let refs =
            "for d in . sub ../linked ../linked/sub; do git -C $d for-each-ref; git -C $d status --porcelain; done";
        let before = lab.host(refs);
        let commit = "test -z \"$(git status --porcelain)\"; echo y >new; git add new; git commit -qm inside; git log -1 --format='%s %an'";
        for (dir, script) in [
            (".", format!("cd sub; {commit}")),
            (".", commit.into()),
            ("sub", commit.into()),
            ("../linked", commit.into()),
            ("../linked", format!("cd sub; {commit}")),
        ] {
            assert_eq!(lab.pinfold(&["run", "--dir", dir, "--", "sh", "-ec", &script]).ok(), "inside Tester", "{dir}");
        }
        assert_eq!(lab.pinfold(&["run", "--dir", "../linked", "--", "git", "branch", "--show-current"]).ok(), "side");
        assert_eq!(lab.host(refs), before);
    });
}

#[test]
fn a_clean_repository_is_clean_inside() {
    in_each_view(|lab| {
        lab.host("echo x >f; ln -s f link; printf '#!/bin/sh' >tool; chmod +x tool; echo TRACKED=1 >.env");
        lab.commit_all();
        assert_eq!(lab.pinfold(&["run", "--", "git", "status", "--porcelain", "--ignored"]).ok(), "");
    });
}

#[test]
fn git_trusts_the_copies_of_unchanged_files_and_no_others() {
    for (format, version) in [("sha1", 2), ("sha256", 4)] {
        in_each_view(|lab| {
            lab.host(&format!(
                "git init -q --object-format {format}; mkdir d; echo 1 | tee same d/same edited later >/dev/null
                 touch -d yesterday * d/*; git add -A; git update-index --index-version {version}; sleep 1
                 echo 2 >edited; touch -r same edited"
            ));
            // Only its ctime tells this change, which comes within a moment of the copying.
            let swap = "cp -p edited same; echo $(git diff --name-only)";
            assert_eq!(lab.pinfold(&["run", "--", "sh", "-c", swap]).ok(), "edited same");
            lab.host("sleep 1; touch .git/index");
            // Unlike `status`, `diff-files` goes by the index alone.
            let seen = |name: &str, changed: &str| {
                let script = "git fsck 2>/dev/null && echo $(git diff-files --name-only) / $(git diff --name-only)";
                let said = lab.pinfold(&["run", "--name", name, "--", "sh", "-c", script]).ok();
                let (doubted, found) = said.split_once(" / ").unwrap();
                assert_eq!(found, changed);
                let status = lab.session(name).status();
                assert!(doubted == changed || status["view"] != "overlay" || status["backend"] != "native", "{said}");
            };
            seen("first", "edited");
            lab.host("git rm -qf edited; echo 2 >later; touch -r same later; touch new");
            seen("second", "later");
        });
    }
}

#[test]
fn arguments_are_passed_unchanged() {
    as_each_user(|lab| {
        let mut run = lab.pinfold_command(&["run", "--name", "s", "--", "printf", "[%s]", "a!b", "", "--json", "$x *"]);
        assert_eq!(
            Ran::of(run.arg(OsStr::from_bytes(b"\xff\xfe")).spawn().unwrap()).bytes,
            b"[a!b][][--json][$x *][\xff\xfe]"
        );
        assert_eq!(lab.session("s").log()[0]["argv"][6]["hex"], "fffe");
        assert_eq!(lab.host("$PINFOLD run -- sh -c 'echo $#' sh $(seq 50000)"), "50000");
    });
}

#[test]
fn without_a_terminal_nothing_pages_or_waits_for_input() {
    as_each_user(|lab| {
        lab.host("git init -q; for i in $(seq 60); do git commit -q --allow-empty -m $i; done");
        let session = lab.start("");
        assert!(session.exec(&["git", "log"]).ok().lines().count() > 300);
        assert_eq!(session.exec(&["cat"]).ok(), "");
    });
}
