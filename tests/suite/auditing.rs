//! `audit`, `key`, sinks, and finding steps with `log`.

use std::io::{BufRead, BufReader};

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, TestRunner};
use serde_json::Value;

use crate::lab::{Lab, Ran, Session, as_each_user, eventually, own_lab};
use crate::server::Server;

pub fn worked_in(lab: &Lab) -> Session<'_> {
    lab.write("notes.txt", "one\n");
    let session = lab.start("");
    session.sh("echo two >>notes.txt; echo said").ok();
    session.sh("mkdir d; echo three >d/new").ok();
    session.exec(&["git", "push"]).fails(126, "refused");
    session
}

#[derive(Debug, Clone)]
pub enum Mutation {
    Flip(Index, u8),
    Cut(Index),
    Remove(Index),
    Repeat(Index),
    Swap(Index, Index),
    KeepLines(Index),
    /// Changes a record, and mends every hash after it, as a careful forger would.
    Rechain(Index),
}

impl Mutation {
    pub fn any() -> impl Strategy<Value = Self> {
        let index = any::<Index>;
        prop_oneof![
            (index(), 1..=255u8).prop_map(|(at, bits)| Self::Flip(at, bits)),
            index().prop_map(Self::Cut),
            index().prop_map(Self::Remove),
            index().prop_map(Self::Repeat),
            (index(), index()).prop_map(|(a, b)| Self::Swap(a, b)),
            index().prop_map(Self::KeepLines),
            index().prop_map(Self::Rechain),
        ]
    }

    /// The changed trace, and the first record in which it differs.
    pub fn apply(&self, whole: &[u8]) -> (Vec<u8>, usize) {
        let mut lines: Vec<_> = whole.split_inclusive(|&byte| byte == b'\n').map(<[u8]>::to_vec).collect();
        let (before, length) = (lines.clone(), lines.len());
        match *self {
            Self::Flip(at, bits) => {
                lines = vec![whole.to_vec()];
                lines[0][at.index(whole.len())] ^= bits;
            }
            Self::Cut(at) => lines = vec![whole[..1 + at.index(whole.len() - 1)].to_vec()],
            Self::Remove(at) => drop(lines.remove(at.index(length))),
            Self::Repeat(at) => lines.insert(at.index(length), lines[at.index(length)].clone()),
            Self::Swap(a, b) => lines.swap(a.index(length), (a.index(length) + 1 + b.index(length - 1)) % length),
            Self::KeepLines(at) => lines.truncate(1 + at.index(length - 1)),
            Self::Rechain(at) => {
                let hash = |line: &[u8]| blake3::hash(line.trim_ascii_end()).to_string();
                let replace =
                    |line: &[u8], old: &str, new: &str| str::from_utf8(line).unwrap().replacen(old, new, 1).into();
                lines[at.index(length)] = replace(&lines[at.index(length)], "\"time\":\"2", "\"time\":\"3");
                for next in at.index(length) + 1..length {
                    lines[next] = replace(&lines[next], &hash(&before[next - 1]), &hash(&lines[next - 1]));
                }
            }
        }
        let changed = lines.concat();
        let same = changed.split_inclusive(|&byte| byte == b'\n').zip(&before).take_while(|(a, b)| a == b).count();
        (changed, same)
    }
}

pub fn for_all<S: Strategy>(cases: u32, strategy: S, test: impl Fn(S::Value)) {
    let mut runner = TestRunner::new(Config { cases, failure_persistence: None, ..Config::default() });
    runner.run(&strategy, |value| Ok::<_, TestCaseError>(()).map(|()| test(value))).unwrap();
}

fn findings(audit: &Value) -> Vec<String> {
    let describe =
        |found: &Value| format!("{} {}", found["kind"].as_str().unwrap(), found["subject"].as_str().unwrap());
    audit["findings"].as_array().unwrap().iter().map(describe).collect()
}

#[test]
fn any_change_to_a_trace_is_caught_at_its_first_record() {
    let lab = own_lab();
    let session = worked_in(&lab);
    session.ask("stop", &[]).ok();
    session.ask("resume", &[]).ok();
    session.ask("stop", &[]).ok();
    session.ask("apply", &[]).ok();
    eventually("the supervisor's end", || lab.host("ls ../state/running").is_empty());
    let whole = std::fs::read(session.trace_path()).unwrap();
    for_all(400, Mutation::any(), |mutation| {
        let (changed, first) = mutation.apply(&whole);
        std::fs::write(session.trace_path(), changed).unwrap();
        let audit = session.ask("audit", &["--json"]);
        assert_eq!((audit.code, &audit.json()["first_bad"]["record"]), (1, &first.into()), "{}", audit.out);
    });
    std::fs::write(session.trace_path(), whole).unwrap();
    assert!(session.ask("audit", &[]).ok().contains("whole and sealed"));
}

#[test]
fn changed_content_is_caught_at_the_record_that_names_it() {
    as_each_user(|lab| {
        let session = worked_in(lab);
        session.ask("stop", &[]).ok();
        session.ask("audit", &[]).ok();
        for (text, step) in [("three", 2), ("said", 1), ("one", 0)] {
            lab.host(&format!("grep -rlx {text} ../state/store | xargs sed -i s/{text}/{}/", text.to_uppercase()));
            let audit = session.ask("audit", &["--json"]).json();
            let record = &lab.trace(&session.name)[audit["first_bad"]["record"].as_u64().unwrap() as usize];
            assert_eq!(record["step"].as_u64().unwrap_or(0), step, "{audit}");
        }
    });
}

#[test]
fn a_crash_is_told_from_a_cut_off_end_and_no_command_seals_the_cut() {
    as_each_user(|lab| {
        let session = worked_in(lab);
        assert_eq!(session.ask("audit", &["--json"]).json()["closure"], "running");
        session.crash();
        assert_eq!(session.status()["state"], "stopped");
        let audit = session.ask("audit", &["--json"]).json();
        assert_eq!((&audit["ok"], &audit["closure"]), (&true.into(), &"crashed".into()));
        assert!(findings(&audit).contains(&"crash the supervisor was killed".into()));

        lab.host(&format!("sed -i '$d' {}", session.trace_path().display()));
        for verb in ["resume", "export", "status"] {
            session.ask(verb, &[]).fails(1, "cut off");
        }
        assert!(session.ask("audit", &[]).out.contains("the end was cut off"));
    });
}

#[test]
fn audit_says_whose_key_signed_and_no_session_can_read_it() {
    as_each_user(|lab| {
        let session = worked_in(lab);
        let (key, secret) = (lab.pinfold(&["key"]).ok(), lab.host("cat ../state/key"));
        let path = lab.path("state/key").display().to_string();
        session.exec(&["cat", &path]).fails(1, "No such file");
        let bundle = session.export();
        assert!(!lab.host(&format!("cat {}", session.trace_path().display())).contains(&secret));
        let said = lab.elsewhere(&["audit", &bundle]).ok();
        assert!(said.contains(&key) && !said.contains("this state folder's key"), "{said}");
        lab.elsewhere(&["audit", &bundle, "--key", &key]).ok();
        let other = lab.elsewhere(&["key"]).ok();
        assert_eq!(lab.elsewhere(&["audit", &bundle, "--key", &other]).code, 1);
        lab.elsewhere(&["audit", &bundle, "--key", "nonsense"]).fails(125, "64 hexadecimal digits");

        lab.host("cp ../other/state/key ../state/key");
        assert!(session.ask("audit", &[]).out.contains(&format!("it is not signed by {other}")));
    });
}

#[test]
fn a_sink_gets_heads_and_the_bundle_and_shows_a_rewritten_history() {
    as_each_user(|lab| {
        let sink = lab.path("sink").display().to_string();
        lab.host("mkdir ../sink");
        let script =
            format!("cd {sink} && if [ $PINFOLD_EVENT = head ]; then cat >>heads; else cat >$PINFOLD_SESSION.zst; fi");
        lab.write("../ceiling.toml", &format!("audit.sink = '{script}'"));
        let start = |name| {
            let mut command = lab.pinfold_command(&["start", "--name", name]);
            Ran::of(command.env("PINFOLD_CEILING", lab.path("ceiling.toml")).spawn().unwrap())
        };
        let (session, heads) = (lab.session(start("s").ok()), format!("{sink}/heads"));
        session.ask("stop", &[]).ok();
        eventually("the supervisor's end", || lab.host("ls ../state/running").is_empty());
        lab.host("cp -r ../state/sessions/s ../before");
        session.ask("resume", &[]).ok();
        session.sh("echo hidden deed").ok();
        let has_step =
            || lab.host("tail -n1 ../sink/heads").contains(&format!("\"records\":{},", lab.trace("s").len()));
        eventually("a head after the step", has_step);
        session.ask("stop", &[]).ok();
        lab.elsewhere(&["audit", &format!("{sink}/s.zst"), "--heads", &heads]).ok();
        assert!(lab.elsewhere(&["log", &format!("{sink}/s.zst")]).ok().contains("hidden deed"));

        eventually("the supervisor's end", || lab.host("ls ../state/running").is_empty());
        lab.host("cp ../before/trace.* ../state/sessions/s/");
        session.ask("audit", &[]).ok();
        assert!(session.ask("audit", &["--heads", &heads]).out.contains("the end was cut off"));

        let late = lab.session(start("late").ok());
        lab.host("mv ../sink ../away");
        start("never").fails(125, "audit sink did not take");
        late.ask("stop", &[]).fails(125, "audit sink did not take");
        late.ask("rm", &[]).fails(125, "audit sink did not take");
        lab.host("mv ../away ../sink");
        late.ask("rm", &[]).ok();
        lab.elsewhere(&["audit", &format!("{sink}/late.zst")]).ok();
        lab.pinfold(&["start", "--policy", &lab.policy("audit.sink = 'true'")]).fails(125, "belongs in a ceiling");
    });
}

#[test]
fn findings_and_filters_point_at_the_steps_that_matter() {
    as_each_user(|lab| {
        let server = Server::plain(lab);
        lab.write("tests/a.py", "");
        let policy = format!(
            "commands.ask = ['sort']\napprovals.timeout = '1ms'\nworkspace.protect = ['tests/']\n[secrets.TOKEN]\nenv = 'TOKEN'\nhosts = ['127.0.0.1:{}']",
            server.port
        );
        let session = lab.start_trusting(&policy, &[("TOKEN", "a-secret-value")]);
        let target = format!("127.0.0.1:{}", server.port);
        session.sh("git push");
        session.sh("git -C . push origin");
        session.sh("echo x >tests/a.py");
        session.sh(&format!("curl -sH \"X-Token: $TOKEN\" http://{target}/hello >got")).ok();
        session.exec(&["sort"]);
        session.ask("exec", &["--timeout", "50ms", "--", "sleep", "60"]);
        session.ask("apply", &["--force"]).ok();
        let found = findings(&session.ask("audit", &["--json"]).json()).join("\n");
        let wanted = ["forced_apply the source", "repeated_try git push", "protected tests/a.py", "refusal git push"];
        let more = ["limit timeout", "approval sort", &format!("secret TOKEN to {target}"), &format!("host {target}")];
        wanted.iter().chain(&more).for_each(|line| assert!(found.contains(line), "{line} is not in {found}"));

        let other = lab.start("");
        other.sh("echo y >got").ok();
        let steps = |args: &[&str]| {
            let lines = lab.pinfold(&[&["log", "--json"], args].concat()).ok();
            let steps = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
            let name =
                |step: Value| format!("{}{}", if step["session"] == *other.name { "other " } else { "" }, step["step"]);
            steps.map(name).collect::<Vec<_>>().join(", ")
        };
        assert_eq!(steps(&["--path", "got"]), "4, other 1");
        assert_eq!(steps(&[&other.name, "--path", lab.path("source/got").to_str().unwrap()]), "other 1");
        assert_eq!(steps(&["--program", "git"]), "1, 2");
        assert_eq!(steps(&["--program", "git", "--decision", "allow"]), "");
        assert_eq!(steps(&["--decision", "deny"]), "1, 2, 5");
        assert_eq!(steps(&["--decision", "ask"]), "5");
        assert_eq!(steps(&["--host", "127.*"]), "4");
        assert_eq!(steps(&["--since", session.log()[5]["time"].as_str().unwrap()]), "6, other 1");
        assert_eq!(steps(&["--until", "1h"]), "");
    });
}

#[test]
fn log_follows_a_session_until_it_stops_and_keeps_its_text_inert() {
    as_each_user(|lab| {
        let session = lab.start("");
        session.exec(&["echo", "first"]).ok();
        let mut follower = session.command("log", &["--follow"]).spawn().unwrap();
        let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines().map(Result::unwrap);
        assert!(lines.next().unwrap().ends_with("echo first"));
        session.exec(&["git", "push", "\x1b[2J\u{202e}"]);
        session.ask("stop", &[]).ok();
        let shown = [lines.collect(), session.ask("audit", &[]).ok(), session.ask("show", &[]).ok()];
        assert!(
            shown.iter().all(|text: &String| text.contains("[2J") && !text.contains(['\x1b', '\u{202e}'])),
            "{shown:?}"
        );
        assert!(follower.wait().unwrap().success());
    });
}

#[test]
fn a_trace_without_signatures_is_broken_and_no_command_signs_it() {
    let lab = own_lab();
    let session = worked_in(&lab);
    session.ask("stop", &[]).ok();
    eventually("the supervisor's end", || lab.host("ls ../state/running").is_empty());
    let (mut stripped, mut last) = (String::new(), pinfold::store::Id::default());
    for mut record in lab.trace(&session.name) {
        record.as_object_mut().unwrap().retain(|field, _| field != "signer" && field != "signature");
        record["prev"] = serde_json::json!(last);
        last = pinfold::store::Id::of(record.to_string().as_bytes());
        stripped += &format!("{record}\n");
    }
    std::fs::write(session.trace_path(), &stripped).unwrap();
    lab.host("rm ../state/sessions/*/trace.head");
    let audit = session.ask("audit", &["--json"]);
    assert_eq!((audit.code, &audit.json()["closure"]), (1, &"broken".into()));
    assert_eq!(audit.json()["first_bad"]["reason"], "it is not signed");
    for (verb, args) in [("log", &[][..]), ("export", &["-o", "../out.zst"]), ("resume", &[]), ("rollback", &["0"])] {
        session.ask(verb, args).fails(1, "is not signed");
    }
    assert_eq!(std::fs::read_to_string(session.trace_path()).unwrap(), stripped);
}

#[test]
fn no_command_signs_over_an_edit() {
    let lab = own_lab();
    let session = worked_in(&lab);
    session.ask("stop", &[]).ok();
    eventually("the supervisor's end", || lab.host("ls ../state/running").is_empty());
    lab.host(&format!(
        "sed -i 's/asked to stop/all is well/' {}; rm ../state/sessions/*/trace.head",
        session.trace_path().display()
    ));
    session.ask("resume", &[]).fails(1, "changed after it was signed");
    session.ask("fork", &[]).fails(1, "was changed");
    assert_eq!(session.ask("audit", &[]).code, 1);
    lab.pinfold(&["start", "--label", "pinfold.scratch=x"]).fails(125, "Pinfold's own");
}
