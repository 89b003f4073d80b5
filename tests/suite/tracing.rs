//! The trace.

use serde_json::Value;

use crate::lab::{as_each_user, eventually, feed};

#[test]
fn each_record_holds_the_hash_of_the_one_before() {
    as_each_user(|lab| {
        lab.pinfold(&["run", "--name", "s", "--", "true"]).ok();
        let path = lab.path("state/sessions/s/trace.jsonl");
        let text = std::fs::read_to_string(&path).unwrap();
        let records = lab.trace("s");
        assert_eq!(
            records.iter().map(|record| record["type"].as_str().unwrap()).collect::<Vec<_>>(),
            ["session", "start", "call", "process", "step", "stop"]
        );
        for (line, next) in text.lines().zip(&records[1..]) {
            assert_eq!(next["prev"], blake3::hash(line.as_bytes()).to_hex().as_str());
        }
        std::fs::write(&path, text.replace("\"argv\":[\"true\"]", "\"argv\":[\"fake\"]")).unwrap();
        lab.session("s").ask("log", &[]).fails(1, "trace.jsonl:4: the trace is damaged");
        std::fs::write(&path, text.replace("\"version\":1", "\"version\":2")).unwrap();
        lab.session("s").ask("log", &[]).fails(125, "upgrade Pinfold");
    });
}

#[test]
fn the_trace_says_who_ran_what_under_which_rules() {
    as_each_user(|lab| {
        lab.commit_all();
        let session = lab.session(lab.pinfold(&["start", "--label", "ticket=42"]).ok());
        let script = "printf '#!/bin/sh\\n(cat)' >/tmp/s; chmod +x /tmp/s; /tmp/s >f; rm /tmp/s; echo done";
        feed(&mut session.command("exec", &["--", "sh", "-c", script]), b"typed").ok();

        let header = &lab.trace(&session.name)[0];
        assert_eq!(
            (&header["version"], &header["labels"]["ticket"], &header["image"]["name"]),
            (&1.into(), &"42".into(), &"host".into())
        );
        assert_eq!(
            (&header["commit"], &header["host"]),
            (&lab.host("git rev-parse HEAD").into(), &lab.host("uname -n").into())
        );
        assert_eq!(header["policy"]["commands"]["deny"][0]["rule"], "git push");

        let step = session.ask("show", &["1", "--json"]).json();
        assert_eq!((&step["stdin"], &step["stdout"]), (&"typed".into(), &"done\n".into()));
        assert_eq!(step["caller"]["uid"].to_string(), lab.host("id -u"));
        assert!(step["usage"]["peak_memory"].as_u64().unwrap() > 0 && step["tree"] != header["tree"]);
        let processes = step["processes"].as_array().unwrap();
        let named = |name: &str| -> &Value { processes.iter().find(|process| process["argv"][0] == name).unwrap() };
        assert_eq!((&named("sh")["parent"], &named("/tmp/s")["parent"]), (&Value::Null, &named("sh")["id"]));
        assert_eq!((&named("cat")["parent"], &named("cat")["rule"]), (&named("/tmp/s")["id"], &"cat".into()));
        assert_eq!(step["scripts"][named("/tmp/s")["script"]["blob"].as_str().unwrap()], "#!/bin/sh\n(cat)");
    });
}

#[test]
fn a_call_is_in_the_trace_before_it_runs() {
    as_each_user(|lab| {
        let session = lab.start("");
        let mut call = session.command("exec", &["--", "sleep", "99"]).spawn().unwrap();
        session.wait_for_process("sleep");
        assert!(lab.trace(&session.name).iter().any(|record| record["type"] == "call" && record["argv"][0] == "sleep"));
        session.ask("stop", &[]).ok();
        assert_eq!(call.wait().unwrap().code(), Some(137));
        assert_eq!(session.log()[0]["outcome"], "interrupted");
    });
}

#[test]
fn a_call_that_cannot_be_recorded_does_not_run() {
    as_each_user(|lab| {
        let session = lab.start("");
        session.sh("touch before ~/before").ok();
        let length =
            std::fs::metadata(lab.path(&format!("state/sessions/{}/trace.jsonl", session.name))).unwrap().len();
        // The supervisor can now write only a part of the next record.
        lab.host(&format!("prlimit --pid {} --fsize={}", session.status()["pid"], length + 20));
        session.sh("touch ~/ran").fails(125, "cannot write the trace");
        eventually("the stop", || session.status()["state"] == "stopped");
        session.ask("resume", &[]).ok();
        assert_eq!(session.sh("ls . ~ | grep -c -e before -e ran").ok(), "2");
    });
}
