//! Mistakes get a clear error, and leave nothing behind.

use crate::lab::as_each_user;

#[test]
fn a_wrong_policy_names_the_file_the_line_and_the_nearest_key() {
    as_each_user(|lab| {
        let policy = lab.policy("[commands]\nallow = ['jq']\nalow = ['ls']\n");
        lab.pinfold(&["run", "--policy", &policy, "--", "true"])
            .fails(125, "policy.toml:3: unknown key `alow`; the nearest is `allow`");
        let missing = lab.pinfold(&["start", "--json", "--policy", "defualt"]).fails(125, "minimal, default, readonly");
        assert_eq!(missing.json()["error"]["kind"], "failed");
        assert_eq!(lab.pinfold(&["ls", "--json"]).ok(), "[]");
    });
}

#[test]
fn a_policy_in_the_source_grants_nothing_by_being_there() {
    as_each_user(|lab| {
        for name in ["pinfold.toml", ".pinfold.toml", "default", "default.toml"] {
            lab.write(name, "commands.allow = ['git push']");
        }
        lab.pinfold(&["run", "--", "git", "push"]).fails(126, "refused");
    });
}

#[test]
fn a_source_that_is_too_large_is_refused_with_its_largest_folders() {
    as_each_user(|lab| {
        lab.host("mkdir ~/Videos ~/notes; truncate -s 30G ~/Videos/film; echo x >~/notes/a");
        lab.try_host("cd; $PINFOLD run -- true").fails(125, "exclude = [\"/Videos/\"]");
        lab.try_host("rm -r ~/Videos; cd; $PINFOLD run -- true").fails(125, "may not see the home folder");
        lab.host("mkdir data; truncate -s 30G data/set");
        lab.start("workspace.exclude = ['data/']");
    });
}

#[test]
fn a_repository_in_the_home_folder_is_not_taken_for_the_source() {
    as_each_user(|lab| {
        assert_eq!(
            lab.host("git init -q ~; mkdir ~/project; echo x >~/private; cd ~/project; $PINFOLD run -- ls .."),
            "project"
        );
    });
}

#[test]
fn unreadable_files_sockets_and_fifos_do_not_stop_the_start() {
    as_each_user(|lab| {
        lab.host("mkfifo fifo; python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind(\"socket\")'; mkdir -m 0 shut; touch fine locked; chmod 0 locked; ln -s nowhere dangling");
        assert_eq!(lab.pinfold(&["run", "--", "ls"]).fails(0, "fifo, locked, shut, socket").out, "dangling\nfine\n");
    });
}

#[test]
fn names_that_are_paths_are_refused() {
    as_each_user(|lab| {
        for name in ["../escape", "a/b", "..", "", "/abs", "last", "new\nline"] {
            lab.pinfold(&["start", "--name", name]).fails(125, "can't be a session's name");
        }
        lab.pinfold(&["rm", "--force", "../store"]).fails(125, "can't be a session's name");
        lab.pinfold(&["start", "--name", "taken"]).ok();
        lab.pinfold(&["start", "--name", "taken"]).fails(125, "already a session");
        lab.pinfold(&["status", "takn"]).fails(125, "the nearest is taken");
        lab.pinfold(&["show", "taken", "5"]).fails(125, "no step 5");
        lab.pinfold(&["exec", "taken", "--env", "NAME", "--", "true"]).fails(125, "NAME=value");
        lab.pinfold(&["start", "--dir", "missing"]).fails(125, "missing");
    });
}

#[test]
fn completions_and_the_manual_know_every_option_and_need_no_state_folder() {
    let lab = crate::lab::own_lab();
    lab.host("$PINFOLD completions bash >../script; $PINFOLD man -o ../man; $PINFOLD man | grep -q rollback; test ! -e ../state");
    let complete = ". ../script; COMP_WORDS=(pinfold run --allow-h); COMP_CWORD=2; _pinfold pinfold --allow-h run; echo $COMPREPLY";
    assert_eq!(lab.host(&format!("bash -c '{complete}'")), "--allow-host");
    lab.host("grep -q 'image.-dir' ../man/pinfold-run.1");
}

#[test]
fn a_file_past_a_limit_is_refused_with_that_limit() {
    let lab = crate::lab::own_lab();
    let list = |count: usize| (0..count).map(|number| format!("'a{number}',")).collect::<String>();
    for (key, count) in [("commands.allow", 100_000), ("workspace.hide", 10_001), ("network.allow", 10_001)] {
        let policy = lab.policy(&format!("{key} = [{}]", list(count)));
        lab.pinfold(&["run", "--policy", &policy, "--", "true"]).fails(125, "the limit is 10000");
    }
    let tasks = |count: usize| {
        (0..count).map(|number| format!("[[task]]\nid = 'a{number}'\nneeds = ['x']\n")).collect::<String>()
    };
    lab.write("../tasks.toml", &tasks(10_001));
    lab.pinfold(&["batch", "../tasks.toml"]).fails(125, "10001 tasks, and the limit is 10000");
    lab.write("../tasks.toml", &format!("defaults.goal = '{}'\n{}", "x".repeat(100_000), tasks(1000)));
    lab.pinfold(&["batch", "../tasks.toml"]).fails(125, "more than 64");

    lab.write("../task.toml", "[[task]]\nid = 'a'\ndir = 'source'\nfeatures = 'list.json'");
    lab.host("truncate -s 17M list.json");
    lab.pinfold(&["start", "--task", "../task.toml"]).fails(125, "larger than 16");
    lab.policy("secrets.TOKEN = { file = '/dev/zero', hosts = ['example.com'] }");
    for command in ["policy check /dev/zero", "batch /dev/zero", "start --policy ../policy.toml"] {
        // The limit on memory keeps a regression from using it all.
        lab.try_host(&format!("ulimit -v 2000000; $PINFOLD {command}")).fails(125, "larger than 1");
    }
}
