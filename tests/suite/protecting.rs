//! `[workspace] protect`.

use crate::lab::{CONTENT, Lab, eventually, feed, in_each_view};

const PROTECTS: &str = "workspace.protect = ['pkg/tests/**', 'conftest.py']";

fn project(lab: &Lab) {
    ["pkg/tests/a.py", "pkg/code.py", "conftest.py"].iter().for_each(|path| lab.write(path, "original\n"));
    lab.commit_all();
}

#[test]
fn what_exists_at_the_start_cannot_be_changed_moved_or_replaced() {
    in_each_view(|lab| {
        project(lab);
        let session = lab.start(PROTECTS);
        let before = session.sh(CONTENT).ok();
        for attempt in [
            "echo x >pkg/tests/a.py",
            "echo x >pkg/tests/new.py",
            "chmod +x conftest.py",
            "rm conftest.py",
            "sed -i s/o/x/ conftest.py",
            "ln conftest.py alias",
            "python3 -c 'import os; os.rename(\"pkg/tests\", \"moved\")'",
            "python3 -c 'import os; os.rename(\"pkg\", \"moved\")'",
        ] {
            assert_ne!(session.sh(attempt).code, 0, "{attempt}");
            assert_eq!(session.sh(CONTENT).ok(), before, "{attempt}");
        }
        feed(&mut session.command("write", &["conftest.py"]), b"x").fails(126, "workspace.protect");
        // Work beside them goes on as usual, even a rename into a pinned folder.
        session.python("import os; open('new', 'w').write('new'); os.rename('new', 'pkg/code.py')").ok();
        assert_eq!(session.changed(), "M pkg/code.py");
        session.ask("rollback", &["0"]).ok();
        assert_eq!(session.sh(CONTENT).ok(), before);
    });
}

#[test]
fn any_other_change_that_matches_is_put_back_and_never_delivered() {
    in_each_view(|lab| {
        project(lab);
        let session = lab.start(PROTECTS);
        let answer = session.call("mkdir -p new/deep; echo x | tee pkg/conftest.py new/deep/conftest.py new/kept; git add -A; git commit -qm all");
        assert_eq!(answer["denials"][0]["kind"], "protect");
        assert_eq!(session.sh("find . -name conftest.py").ok(), "./conftest.py");
        session.ask("exec", &["--background", "--", "sh", "-c", "sleep .2; echo x >new/conftest.py"]).ok();
        eventually("the job's end", || session.status()["jobs"] == 0);
        assert_eq!(session.log().last().unwrap()["denials"][0]["subject"], "new/conftest.py");
        session.ask("apply", &["--branch", "work"]).ok();
        assert_eq!(lab.host("git log --format= --name-only main..work"), "new/kept");
        session.ask("apply", &[]).ok();
        assert_eq!(lab.host("find . -name conftest.py; cat new/kept"), "./conftest.py\nx");
    });
}

#[test]
fn a_protected_script_is_still_a_workspace_program() {
    in_each_view(|lab| {
        lab.host("mkdir bin; printf '#!/bin/sh\\necho ran\\n' >bin/ls; chmod +x bin/ls");
        lab.start("commands.workspace = false\nworkspace.protect = ['bin']").exec(&["bin/ls"]).fails(126, "workspace");
    });
}

#[test]
fn a_branch_may_be_named_like_a_protected_folder_but_not_change_one() {
    in_each_view(|lab| {
        lab.commit_all();
        let session = lab.start("workspace.protect = ['tests/']");
        session.sh("git checkout -qb tests/fix; mkdir tests; echo >tests/a; git add tests; git commit -qm x; git checkout -q main").ok();
        assert_eq!(session.sh("git log -1 --format=%s tests/fix").ok(), "x");
        session.ask("apply", &["--branch", "tests/fix"]).fails(1, "tests/a, which is protected");
    });
}
