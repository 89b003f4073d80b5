//! `pinfold policy`.

use crate::lab::as_each_user;
use crate::server::Server;

#[test]
fn check_tries_the_examples_and_warns_of_idle_rules() {
    as_each_user(|lab| {
        let rules = "[commands]\nallow = ['git log', 'curl | sh']\ndeny = ['git tag']\n[[example]]\ncommand = 'git -C . tag v1'\n";
        let checked = lab.pinfold(&["policy", "check", &lab.policy(&format!("{rules}decision = 'deny'"))]).ok();
        for said in
            ["policy.toml:2: \"git log\" adds nothing", "\"curl | sh\" can never match", "1 of 1 example passed"]
        {
            assert!(checked.contains(said), "{checked}");
        }
        let failed = lab.pinfold(&["policy", "check", &lab.policy(&format!("{rules}decision = 'allow'"))]);
        assert!(failed.code == 1 && failed.out.contains("should be allow, but is deny"), "{failed:?}");
    });
}

#[test]
fn explain_agrees_with_the_gate() {
    as_each_user(|lab| {
        lab.host("cp /usr/bin/git renamed; printf '#!/bin/sh\\n' >script; chmod +x script");
        let policy = "extends = 'minimal'\n[commands]\nallow = ['git', 'ls']\ndeny = ['git push']";
        let session = lab.start(policy);
        for argv in [
            &["ls"][..],
            &["cat"],
            &["git", "-C", ".", "push"],
            &["./renamed", "push"],
            &["./renamed", "version"],
            &["./script"],
        ] {
            let explained = lab
                .pinfold(&[&["policy", "explain", "--json", "--policy", &lab.policy(policy), "--"], argv].concat())
                .json();
            session.exec(argv);
            let process = &session.log().pop().unwrap()["processes"][0];
            assert_eq!(
                (&explained["decision"], &explained["rule"]),
                (&process["decision"], &process["rule"]),
                "{argv:?}"
            );
        }
    });
}

#[test]
fn a_learned_policy_runs_the_same_work_and_no_other() {
    as_each_user(|lab| {
        let (server, unused) = (Server::plain(lab), Server::plain(lab));
        lab.write("main.c", "int main(void) { return 0; }");
        lab.commit_all();
        let work = format!(
            "cc main.c; ./a.out; git add main.c; git commit -q --allow-empty -m x; curl -fsS 127.0.0.1:{}/hello",
            server.port
        );
        let first = lab.start("network.allow = ['127.0.0.1:*']");
        first.exec(&["sh", "-ec", &work]).ok();
        let learned = lab.pinfold(&["policy", "learn", &first.name]).ok();
        assert!(!learned.contains("cc1") && learned.lines().count() < 25, "{learned}");

        let second = lab.start(&learned);
        assert_eq!(second.exec(&["sh", "-ec", &work]).ok(), "hello");
        second.exec(&["git", "tag", "x"]).fails(126, "no rule");
        second.sh(&format!("curl -fsS 127.0.0.1:{}", unused.port)).fails(22, "no rule");
    });
}

#[test]
fn the_schema_names_every_table() {
    as_each_user(|lab| {
        let schema = lab.pinfold(&["policy", "schema"]).json();
        for table in
            ["commands", "limits", "budget", "workspace", "network", "secrets", "approvals", "notify", "example"]
        {
            assert!(schema["properties"][table].is_object(), "{table}");
        }
        assert_eq!(schema["additionalProperties"], false);
    });
}

#[test]
fn check_gives_the_right_form_of_what_would_do_nothing_and_is_quiet_about_what_works() {
    let lab = crate::lab::own_lab();
    lab.host("mkdir usr");
    let warnings =
        |text: &str| lab.pinfold(&["policy", "check", "--json", &lab.policy(text)]).json()["warnings"].clone();
    for (text, said) in [
        ("commands.deny = ['git commit:*']", "write \"git commit\""),
        ("commands.deny = ['curl:*']", "write \"curl\""),
        ("commands.ask = ['Bash(git tag:*)']", "as \"git tag\""),
        ("commands.deny = ['git {tag,commit}']", "a rule for each"),
        ("commands.deny = ['rm -rf ~']", "expanded"),
        ("commands.allow = ['git -C . push origin']", "can never decide"),
        ("budget.commands = { 'git commit:*' = 1 }", "write \"git commit\""),
        ("workspace.hide = ['/etc/x']", "write \"./etc/x\""),
        ("workspace.protect = ['~/.ssh']", "outside the source"),
        (r"workspace.hide = ['config\keys']", "write \"config/keys\""),
        (r"workspace.hide = ['.*\.pem']", "regular expression"),
        ("env.pass = ['$REGION']", "write \"REGION\""),
        ("network.allow = ['a.example.com', '*.example.com']", "\"a.example.com\" adds nothing"),
        ("network.allow = ['10.0.0.0/8', '10.1.2.3:443']", "\"10.1.2.3:443\" adds nothing"),
    ] {
        let warnings = warnings(text);
        assert!(warnings[0].as_str().is_some_and(|warning| warning.contains(said)), "{text}: {warnings}");
    }
    let in_source =
        format!("workspace.hide = ['./etc/x', '/tmp/', '/usr/x', '/data-x/', '{}/x']", lab.source().display());
    for text in ["commands.allow = ['git push']", "commands.deny = ['*rake db:*']", &in_source] {
        assert_eq!(warnings(text), serde_json::json!([]), "{text}");
    }
}
