//! The exec gate.

use crate::lab::{Lab, Session, as_each_user};

fn only<'a>(lab: &'a Lab, commands: &str) -> Session<'a> {
    lab.start(&format!("extends = 'minimal'\n[commands]\n{commands}"))
}

#[test]
fn a_program_that_no_rule_allows_is_refused_and_recorded() {
    as_each_user(|lab| {
        let session = only(lab, "allow = ['sh']");
        let answer = session.call("cd . && touch x");
        assert_eq!((&answer["outcome"], &answer["exit_code"]), (&"exited".into(), &126.into()));
        assert_eq!(answer["denials"].as_array().unwrap().len(), 1);
        assert_eq!(answer["denials"][0]["subject"], "touch x");
        assert_eq!(session.log()[0]["processes"][1]["decision"], "deny");
        assert_eq!(session.changed(), "");

        let direct = session.ask("exec", &["--json", "--", "touch", "x"]);
        assert_eq!((direct.code, &direct.json()["outcome"]), (126, &"denied".into()));
        session.exec(&["touch", "x"]).fails(126, "--allow touch");
        lab.pinfold(&["run", "--policy", "minimal", "--allow", "touch", "--", "touch", "x"]).ok();
    });
}

#[test]
fn a_pipeline_of_allowed_programs_runs() {
    as_each_user(|lab| {
        lab.write("f", "one\n");
        lab.commit_all();
        lab.write("f", "aaa\n");
        assert!(only(lab, "allow = ['sh', 'git', 'grep']").sh("git diff | grep a").ok().contains("+aaa"));
    });
}

#[test]
fn git_push_is_refused_however_it_is_reached() {
    as_each_user(|lab| {
        lab.write("Makefile", "release:\n\tgit push origin main\n");
        lab.write("wrap", "#!/bin/sh\nexec \"$@\"\n");
        lab.host("chmod +x wrap && echo remote.git >.gitignore && git init -q --bare remote.git");
        lab.commit_all();
        lab.host("git remote add origin ./remote.git");
        let pushed = "git --git-dir remote.git rev-parse -q --verify main";
        lab.start("commands.allow = ['git push']").sh(&format!("make release && {pushed}")).ok();

        let session = lab.start("");
        for route in [
            "git -C . push origin main",
            "git --unknown-option value push",
            "make release",
            "python3 -c 'import subprocess; subprocess.run([\"git\", \"push\", \"origin\", \"main\"])'",
            "./wrap git push origin main",
            "echo main | xargs env git push origin",
            "git -c alias.p=push p origin main",
            "git send-pack ./remote.git main",
            "$(git --exec-path)/git-push origin main",
            "bash -c 'exec -a git-push git origin main'",
            "bash -c 'exec -a git $(git --exec-path)/git-add push origin main'",
            "cp $(git --exec-path)/git /tmp/tool && /tmp/tool push origin main",
        ] {
            assert_eq!(session.call(route)["denials"][0]["rule"], "git push", "{route}");
        }
        assert_ne!(session.sh(pushed).code, 0);
        session.exec(&["make", "release"]).fails(2, "started by: make release");
        session.sh("echo x >>wrap && git stash push -q && git commit -q --allow-empty -m push").ok();
    });
}

#[test]
fn a_program_is_the_file_that_runs_whatever_it_is_called() {
    let through_memfd = "python3 -c 'import os; fd = os.memfd_create(\"m\"); os.write(fd, open(\"/usr/bin/touch\", \"rb\").read()); \
                         os.execve(fd, [\"m\", \"made\"], {})'";
    let routes = [
        "$(ls /lib*/ld-linux*) /usr/bin/touch made",
        "cp $(ls /lib*/ld-linux*) loader && ./loader --argv0 ls /usr/bin/touch made",
        "ln -sf /usr/bin/touch ls && ./ls made",
        "cp /usr/bin/touch copy && ./copy made",
        "exec 7</usr/bin/touch && /proc/self/fd/7 made",
        "printf '#!/usr/bin/touch made' >script && chmod +x script && ./script",
        through_memfd,
    ];
    as_each_user(|lab| {
        let unlisted = "workspace = true\nallow = ['sh', 'ls', 'cp', 'ln', 'chmod', 'python3']";
        let (allowed, refusing) = (lab.start(""), [lab.start("commands.deny = ['touch']"), only(lab, unlisted)]);
        for route in routes {
            allowed.sh(&format!("({route}) && rm made")).ok();
            for session in &refusing {
                assert_eq!(session.call(route)["denials"][0]["kind"], "command", "{route}");
                assert_ne!(session.sh("test -e made").code, 0, "{route}");
            }
        }
    });
}

#[test]
fn a_file_planted_under_an_allowed_name_is_not_that_program() {
    as_each_user(|lab| {
        lab.write("ls", "#!/bin/sh\necho planted\n");
        lab.host("chmod +x ls");
        assert_eq!(only(lab, "allow = ['sh']\nworkspace = true").exec(&["./ls"]).ok(), "planted");
        only(lab, "allow = ['sh', 'ls']").sh("PATH=. ls").fails(126, "workspace = true");
        lab.start("commands.deny = ['ls']").exec(&["./ls"]).fails(126, "refused");
        lab.start("extends = 'readonly'\ncommands.workspace = false").exec(&["./ls"]).fails(126, "workspace = true");
    });
}

#[test]
fn rewriting_the_arguments_during_an_exec_never_runs_the_denied_form() {
    as_each_user(|lab| {
        lab.compile("race");
        lab.start("").sh("./race 300 && test -e good && test -e evil").ok();
        let session = lab.start("commands.deny = ['touch evil']");
        session.exec(&["./race", "10000"]).ok();
        assert_eq!(session.changed(), "A good");
        let caught = session.ask("log", &["--json"]).ok().matches("changed while they were being checked").count();
        assert!(caught > 0, "the race was never hit, so this showed nothing");
    });
}

#[test]
fn threads_that_exec_at_once_do_not_hang_the_gate() {
    as_each_user(|lab| {
        lab.compile("crowd");
        lab.start("").exec(&["./crowd"]).ok();
    });
}

#[test]
fn a_script_is_judged_as_itself_and_as_its_interpreter() {
    as_each_user(|lab| {
        lab.write("hello", "#!/usr/bin/env bash\necho hello $1\n");
        lab.write("plain", "echo no interpreter line\n");
        lab.host("chmod +x hello plain");
        assert_eq!(only(lab, "allow = ['bash']\nworkspace = true").exec(&["./hello", "you"]).ok(), "hello you");
        only(lab, "allow = ['sh']\nworkspace = true").exec(&["./hello"]).fails(126, "no rule allows `bash`");
        assert_eq!(lab.start("").exec(&["./plain"]).ok(), "no interpreter line");

        // `zcat` is a shell script.
        let session = lab.start("commands.deny = ['zcat']");
        session.sh("sh /usr/bin/zcat --version").fails(126, "\"zcat\"");
        lab.start("commands.deny = ['sh']").exec(&["zcat", "--version"]).fails(126, "\"sh\"");
    });
}

#[test]
fn a_rule_covers_every_name_of_its_program() {
    as_each_user(|lab| {
        let real = std::fs::canonicalize("/bin/sh").unwrap();
        only(lab, "allow = ['sh']").exec(&[real.to_str().unwrap(), "-c", ":"]).ok();
        only(lab, "allow = ['/bin/sh']").sh(":").ok();
        lab.start("commands.deny = ['/bin/sh']").exec(&[real.to_str().unwrap(), "-c", ":"]).fails(126, "\"/bin/sh\"");
    });
}

#[test]
#[ignore = "needs busybox"]
fn a_multi_call_program_is_judged_as_what_it_acts_as() {
    as_each_user(|lab| {
        let session = lab.start("commands.deny = ['touch']");
        assert_eq!(session.exec(&["busybox", "echo", "hi"]).ok(), "hi");
        for route in [
            "busybox touch x",
            "ln -s $(which busybox) /tmp/touch && /tmp/touch x",
            "bash -c 'exec -a touch busybox x'",
        ] {
            session.sh(route).fails(126, "\"touch\"");
        }
    });
}

#[test]
fn allowing_a_compiler_allows_its_helpers() {
    as_each_user(|lab| {
        lab.write("a.c", "int main(void) { return 0; }");
        only(lab, "allow = ['cc']").exec(&["cc", "a.c"]).ok();
    });
}

#[test]
fn an_ask_rule_refuses_when_nobody_answers() {
    as_each_user(|lab| {
        let session = lab.start("commands.ask = ['touch']\napprovals.timeout = '50ms'");
        session.exec(&["touch", "x"]).fails(126, "approv");
        assert_eq!(session.log()[0]["processes"][0]["decision"], "ask");
    });
}

#[test]
fn a_counted_command_is_counted_exactly() {
    as_each_user(|lab| {
        lab.commit_all();
        let session = lab.start("budget.commands = { 'git status' = 2 }");
        let answer = session.call("PATH=/none:/nor/this:$PATH; for i in 1 2 3; do env git -C . status >/dev/null; echo $?; git --version >/dev/null; done");
        assert_eq!(answer["stdout"], "0\n0\n126\n");
        assert_eq!(answer["denials"][0]["kind"], "budget");
        assert_eq!(answer["budget_left"]["commands"]["git status"], 0);
        session.ask("extend", &["git status=1"]).ok();
        session.exec(&["git", "status"]).ok();
        assert_eq!(session.ask("exec", &["--json", "--", "git", "status"]).json()["outcome"], "over_budget");
    });
}

#[test]
fn a_shim_and_the_program_behind_it_count_once() {
    as_each_user(|lab| {
        lab.write("bin/seq", "#!/bin/sh\nexec /usr/bin/seq \"$@\"\n");
        lab.host("chmod +x bin/seq");
        let session = lab.start("budget.commands = { seq = 5 }");
        assert_eq!(session.call("bin/seq 1")["budget_left"]["commands"]["seq"], 4);
    });
}

#[test]
fn debug_allows_ptrace_and_the_trace_says_so() {
    as_each_user(|lab| {
        lab.compile("probe");
        let session = lab.start("commands.debug = true");
        session.sh("./probe ptrace && ./probe memory").ok();
        assert!(lab.trace(&session.name)[1]["weakened"][0].as_str().unwrap().starts_with("debug"));
    });
}

#[test]
fn allowing_one_subcommand_does_not_allow_another_behind_an_option() {
    as_each_user(|lab| {
        lab.commit_all();
        let session = lab.start("extends = 'minimal'\ncommands.allow = ['git status']");
        session.exec(&["git", "--no-pager", "status"]).ok();
        session.exec(&["git", "--no-pager", "tag", "x"]).fails(126, "no rule");
    });
}

#[test]
fn a_script_is_found_behind_its_interpreters_options() {
    as_each_user(|lab| {
        lab.write("deploy.sh", "echo ran");
        lab.start("commands.deny = ['deploy.sh']")
            .exec(&["bash", "-euo", "pipefail", "deploy.sh"])
            .fails(126, "deploy.sh");
    });
}
