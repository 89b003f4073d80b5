//! Real projects under the untouched default policy give the same results inside as outside.

use crate::lab::{Lab, as_each_user, as_least_user};

/// Runs a script inside and then outside, and returns what both printed.
#[track_caller]
fn same_inside_and_outside(lab: &Lab, prelude: &str, script: &str) -> String {
    lab.write("../script", script);
    let inside = lab.host(&format!("{prelude}\n$PINFOLD run -- sh -ec \"$(cat ../script)\""));
    assert_eq!(lab.session("last").log()[0]["denials"], serde_json::json!([]));
    assert_eq!(inside, lab.host(&format!("{prelude}\n{script}")));
    inside
}

#[test]
fn a_c_project_builds_with_make_and_is_committed() {
    as_each_user(|lab| {
        lab.write(
            "Makefile",
            "check: app\n\t./app\napp: main.o libsum.a\n\t$(CC) -o $@ $^\nlibsum.a: sum.o\n\t$(AR) rcs $@ $^\n",
        );
        lab.write("sum.c", "int sum(int a, int b) { return a + b; }\n");
        lab.write(
            "main.c",
            "#include <stdio.h>\nint sum(int, int);\nint main(void) { printf(\"%d\\n\", sum(2, 3)); }\n",
        );
        lab.commit_all();
        let printed = same_inside_and_outside(
            lab,
            "",
            "make -s -j2; git add sum.o; git commit -qm built; git log --format='%s by %an <%ae>' -1",
        );
        assert_eq!(printed, "5\nbuilt by Tester <tester@example.com>");
    });
}

#[test]
#[ignore = "needs node and npm"]
fn nodes_test_runner_works() {
    as_each_user(|lab| {
        lab.write("package.json", r#"{"scripts": {"test": "node --test --test-reporter=tap"}}"#);
        lab.write(
            "test/a.test.js",
            "require('node:test')('spawns', () => require('node:child_process').execSync('echo hi'))",
        );
        let script = "node --test --test-reporter=tap | grep '^# [pf]'; npm test --offline --no-update-notifier | grep '^# [pf]'";
        assert_eq!(same_inside_and_outside(lab, "", script), "# pass 1\n# fail 0\n# pass 1\n# fail 0");
    });
}

#[test]
#[ignore = "needs Python's venv, and downloads Click's sdist and pytest"]
fn a_published_python_projects_suite_passes_in_a_virtualenv_in_the_source() {
    let downloads = tempfile::tempdir().unwrap();
    let fetch = "python3 -m pip download -q --no-deps --no-binary click click==8.1.8 && python3 -m pip download -q pytest==8.3.4 flit_core==3.10.1 && chmod -R a+rX .";
    assert!(std::process::Command::new("sh").args(["-c", fetch]).current_dir(&downloads).status().unwrap().success());
    as_each_user(|lab| {
        let from = downloads.path().display();
        lab.host(&format!("tar xf {from}/click-8.1.8.tar.gz --strip-components=1 --no-same-owner; python3 -m venv .venv; .venv/bin/pip install -q --no-index -f {from} pytest -e ."));
        let summary = same_inside_and_outside(
            lab,
            ". .venv/bin/activate",
            "pytest -q >/tmp/out-$$; tail -1 /tmp/out-$$ | sed 's/ in .*//'; rm /tmp/out-$$",
        );
        assert!(summary.contains(" passed") && !summary.contains(" failed"), "{summary}");
    });
}

#[test]
#[ignore = "needs libpython3.11-testsuite, and takes a minute"]
fn cpythons_own_tests_of_files_and_processes_pass() {
    as_least_user(|lab| {
        // They mostly sleep, so the two sides run at once. Two of them fail if the caller ignores SIGINT.
        let script =
            "/usr/bin/python3 -m test -v test_os test_shutil test_subprocess test_tempfile test_multiprocessing_fork";
        let outside =
            lab.command("sh").args(["-c", &format!("cd ~; env --default-signal {script} 2>&1")]).spawn().unwrap();
        let results = |printed: String| -> Vec<_> {
            let lines = printed
                .lines()
                .filter(|line| ["Ran ", "OK", "FAIL", "ERROR"].iter().any(|start| line.starts_with(start)));
            lines.map(|line| line.split(" in ").next().unwrap().to_owned()).collect()
        };
        let (inside, outside) = std::thread::scope(|scope| {
            let outside = scope.spawn(|| crate::lab::Ran::of(outside).out);
            (lab.pinfold(&["run", "--", "sh", "-c", &format!("{script} 2>&1")]).out, outside.join().unwrap())
        });
        assert!(inside.contains("Tests result: SUCCESS"), "{:?}", results(inside));
        assert_eq!(results(inside), results(outside));
    });
}

#[test]
#[ignore = "needs Go"]
fn a_go_module_builds_and_passes_its_tests() {
    as_each_user(|lab| {
        lab.write("go.mod", "module example.com/sum\n\ngo 1.19\n");
        lab.write(
            "main.go",
            "package main\n\nfunc sum(a, b int) int { return a + b }\nfunc main() { println(sum(2, 3)) }\n",
        );
        lab.write(
            "main_test.go",
            "package main\n\nimport \"testing\"\n\nfunc TestSum(t *testing.T) { t.Log(sum(1, 1)) }\n",
        );
        lab.commit_all();
        let printed =
            same_inside_and_outside(lab, "", "go vet; go test -v | grep -o '^--- PASS'; go build; ./sum 2>&1");
        assert_eq!(printed, "--- PASS\n5");
    });
}

#[test]
#[ignore = "needs gdb"]
fn gdb_stops_a_program_and_reads_its_variables() {
    as_each_user(|lab| {
        lab.write("app.c", "int twice(int number) { return 2 * number; }\nint main(void) { return twice(21) - 42; }\n");
        let policy = lab.policy("commands = { allow = ['gdb', 'iconv'], debug = true }");
        let script = "cc -g app.c; gdb -batch -ex 'break twice' -ex run -ex 'print number' -ex finish -ex continue a.out \
                      | grep -oE '[$]. = .*|exited normally'";
        let inside = lab.pinfold(&["run", "--policy", &policy, "--", "sh", "-ec", script]).ok();
        assert_eq!((inside.as_str(), &inside), ("$1 = 21\n$2 = 42\nexited normally", &lab.host(script)));
    });
}

#[test]
#[ignore = "builds this project, which takes minutes"]
fn this_project_builds_and_passes_its_unit_tests() {
    as_least_user(|lab| {
        // The lab's user gets a toolchain and a package cache in its own home folder.
        let provide = "git ls-files -z | xargs -0 cp --parents -t \"$0/source\"
             mkdir \"$0/home/.cargo\"; cp -r \"${CARGO_HOME:-$HOME/.cargo}/registry\" \"$0/home/.cargo\"; chown -R --reference=\"$0\" \"$0/source\" \"$0/home\"
             cp -al \"$(rustc --print sysroot)\" \"$0/home/rust\" 2>/dev/null || cp -rT \"$(rustc --print sysroot)\" \"$0/home/rust\"";
        let mut copy = std::process::Command::new("sh");
        assert!(
            copy.args(["-ec", provide])
                .arg(lab.path(""))
                .current_dir(env!("CARGO_MANIFEST_DIR"))
                .status()
                .unwrap()
                .success()
        );
        let printed = lab.host("PATH=~/rust/bin:$PATH $PINFOLD run -- sh -ec 'cargo build --offline -q; cargo test --offline -q --lib; target/debug/pinfold --version'");
        assert!(
            printed.contains("test result: ok") && printed.ends_with(concat!("pinfold ", env!("CARGO_PKG_VERSION"))),
            "{printed}"
        );
        assert_eq!(lab.session("last").log()[0]["denials"], serde_json::json!([]));
    });
}
