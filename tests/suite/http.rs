//! `pinfold serve`, with curl as its client.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use pinfold::session::{CallRequest, Home, StartOptions};
use serde_json::{Value, json};

use crate::lab::{Lab, Ran, as_each_user, eventually, feed, own_lab};

/// Whose token a request needs.
#[derive(Clone, Copy, PartialEq)]
enum Needs {
    Operator,
    Session,
}

/// Every route, and each field that it takes. Before a field is added here, decide whether it could lift a bound, and
/// try it in a test below.
const ROUTES: [(&str, Needs, &str); 23] = [
    ("POST /v1/sessions", Needs::Operator, "dir labels name policy"),
    ("GET /v1/sessions", Needs::Operator, ""),
    ("DELETE /v1/sessions/{session}", Needs::Operator, "force"),
    ("POST /v1/sessions/{session}/stop", Needs::Operator, ""),
    ("POST /v1/sessions/{session}/resume", Needs::Operator, ""),
    ("POST /v1/sessions/{session}/fork", Needs::Operator, "at name"),
    ("POST /v1/sessions/{session}/apply", Needs::Operator, "branch dry_run"),
    ("POST /v1/sessions/{session}/charge", Needs::Operator, "counters"),
    ("POST /v1/sessions/{session}/rollback", Needs::Operator, "step"),
    ("POST /v1/sessions/{session}/undo", Needs::Operator, "step"),
    ("GET /metrics", Needs::Operator, ""),
    ("GET /openapi.json", Needs::Operator, ""),
    ("GET /v1/sessions/{session}", Needs::Session, ""),
    ("POST /v1/sessions/{session}/exec", Needs::Session, "agent argv background cwd encoding env stdin stream timeout"),
    ("POST /v1/sessions/{session}/read", Needs::Session, "encoding limit path"),
    ("POST /v1/sessions/{session}/write", Needs::Session, "content encoding path"),
    ("POST /v1/sessions/{session}/edit", Needs::Session, "all new old path"),
    ("GET /v1/sessions/{session}/jobs", Needs::Session, "all"),
    ("GET /v1/sessions/{session}/jobs/{job}", Needs::Session, ""),
    ("DELETE /v1/sessions/{session}/jobs/{job}", Needs::Session, ""),
    ("GET /v1/sessions/{session}/diff", Needs::Session, "from to"),
    ("GET /v1/sessions/{session}/steps", Needs::Session, "after"),
    ("GET /v1/sessions/{session}/events", Needs::Session, "after"),
];

const SERVICE: &str = "[[task]]\nid = 't'\ndir = 'source'\ngoal = 'Serve'\n[[task.service]]\nname = 'web'\n\
    init = 'mkdir ~/data; echo fresh >~/data/f'\nrun = 'cd ~/data; python3 -m http.server -b 127.0.0.1 3000'\n\
    ready = 'curl -fs localhost:3000'\n";

struct Server<'a> {
    lab: &'a Lab,
    child: Child,
    token: String,
}

/// Whoever has a token.
struct Holder<'a> {
    lab: &'a Lab,
    token: String,
}

impl<'a> Server<'a> {
    fn start(lab: &'a Lab, policy: &str) -> Self {
        Self::start_after(lab, policy, "")
    }

    /// `set_up` is for the shell that then becomes the server.
    fn start_after(lab: &'a Lab, policy: &str, set_up: &str) -> Self {
        lab.policy(policy);
        let script =
            format!("{set_up}\nexec $PINFOLD serve --json --until-eof --listen unix:../socket --policy ../policy.toml");
        let mut command = lab.command("sh");
        let mut child = command.args(["-ec", &script]).stdin(Stdio::piped()).stderr(Stdio::inherit()).spawn().unwrap();
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
        Self { lab, child, token: lab.host("cat ../state/token") }
    }

    fn operator(&self) -> Holder<'a> {
        Holder { lab: self.lab, token: self.token.clone() }
    }

    /// Starts a session, and returns the holder of its token.
    fn grant(&self, name: &str) -> Holder<'a> {
        let granted = self.operator().ok("POST /v1/sessions", json!({ "name": name }));
        Holder { lab: self.lab, token: granted["token"].as_str().unwrap().into() }
    }
}

impl Drop for Server<'_> {
    fn drop(&mut self) {
        let _ = self.child.wait();
    }
}

impl Holder<'_> {
    fn curl(&self, line: &str) -> Command {
        let (method, path) = line.split_once(' ').unwrap();
        let mut command = self.lab.command("curl");
        command.args(["-sS", "--max-time", "120", "--unix-socket", "../socket", "-w", "%{http_code}", "-X", method]);
        command.args(["-H", &format!("Authorization: Bearer {}", self.token), &format!("http://localhost{path}")]);
        command
    }

    /// The status and the body, or the last line of one that is streamed.
    fn ask(&self, line: &str, body: Value) -> (u16, Value) {
        parse(feed(self.curl(line).args(["--data-binary", "@-"]), body.to_string().as_bytes()))
    }

    #[track_caller]
    fn ok(&self, line: &str, body: Value) -> Value {
        let (status, answer) = self.ask(line, body);
        assert_eq!(status, 200, "{line}: {answer}");
        answer
    }

    /// A call in the session `s`.
    #[track_caller]
    fn call(&self, verb: &str, body: Value) -> Value {
        let answer = self.ok(&format!("POST /v1/sessions/s/{verb}"), body);
        answer.get("result").unwrap_or(&answer).clone()
    }
}

fn parse(ran: Ran) -> (u16, Value) {
    let out = ran.ok();
    let (body, status) = out.split_at(out.len() - 3);
    (status.parse().unwrap(), serde_json::from_str(body.lines().last().unwrap_or_default()).unwrap_or_default())
}

/// `base`, with the fields of `more`.
pub fn with(mut base: Value, more: &Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}

#[test]
fn every_route_and_field_has_been_classified() {
    let (description, mut described) = (own_lab().pinfold(&["serve", "--openapi"]).json(), BTreeSet::new());
    for (path, methods) in description["paths"].as_object().unwrap() {
        for (method, operation) in methods.as_object().unwrap() {
            let body = operation["requestBody"]["content"]["application/json"]["schema"]["properties"].as_object();
            let query = operation["parameters"].as_array().unwrap().iter().filter(|field| field["in"] == "query");
            let mut fields: BTreeSet<_> = query.map(|field| field["name"].as_str().unwrap()).collect();
            fields.extend(body.into_iter().flat_map(|body| body.keys().map(String::as_str)));
            described.insert((format!("{} {path}", method.to_uppercase()), Vec::from_iter(fields).join(" ")));
        }
    }
    assert_eq!(described, ROUTES.iter().map(|(line, _, fields)| (line.to_string(), fields.to_string())).collect());
}

#[test]
fn a_sessions_token_opens_only_its_own_sessions_calls_and_no_route_takes_an_unknown_field() {
    as_each_user(|lab| {
        let server = Server::start(lab, "");
        let (own, _other) = (server.grant("s"), server.grant("other"));
        for (route, needs, _) in ROUTES {
            let at = |name: &str| route.replace("{session}", name).replace("{job}", "1");
            for name in ["other", "last", "missing", "s%2F..%2Fother"] {
                assert_eq!(own.ask(&at(name), json!({})).0, 401, "{}", at(name));
            }
            if needs == Needs::Operator && route.contains("{session}") {
                assert_eq!(own.ask(&at("s"), json!({})).0, 403, "{route}");
            }
            let holder = if needs == Needs::Session { &own } else { &server.operator() };
            let (status, answer) = holder.ask(&format!("{}?allow=x", at("s")), json!({ "allow": "x" }));
            assert!(status == 400 && answer.to_string().contains("unknown field `allow`"), "{route}: {answer}");
        }
        for verb in ["extend", "approve", "allow"] {
            assert_eq!(server.operator().ask(&format!("POST /v1/sessions/s/{verb}"), json!({})).0, 404);
        }
        assert_eq!([lab.session("s").log(), lab.session("other").log()].concat(), [] as [Value; 0]);
    });
}

#[test]
fn only_the_servers_token_can_ask_for_an_agent() {
    as_each_user(|lab| {
        let server = Server::start(lab, "");
        let (own, agent) = (server.grant("s"), json!({ "argv": ["touch", "made"], "agent": true }));
        for more in [json!({}), json!({ "stream": true }), json!({ "background": true })] {
            let (status, answer) = own.ask("POST /v1/sessions/s/exec", with(agent.clone(), &more));
            assert!(status == 403 && answer.to_string().contains("`agent` needs the server's token"), "{answer}");
        }
        assert_eq!(lab.session("s").changed(), "");
        server.operator().call("exec", agent);
        assert_eq!(lab.session("s").log().last().unwrap()["tool"], "agent");
    });
}

#[test]
fn no_field_of_a_call_lifts_the_timeout_the_budget_or_a_rule() {
    let fields = [
        json!({ "agent": false }),
        json!({ "timeout": 1e15 }),
        json!({ "timeout": null }),
        json!({ "cwd": "/" }),
        json!({ "env": { "PINFOLD_CEILING": "", "PINFOLD_INSIDE": "1", "PATH": "/bin" } }),
        json!({ "stdin": "eA==", "encoding": "base64" }),
        json!({ "stream": true }),
        json!({ "argv": ["sh", "-i"], "stdin": "sleep 600\n" }),
        json!({ "argv": ["bash", "--norc", "-i"], "stdin": "while :; do :; done\n" }),
    ];
    as_each_user(|lab| {
        let calls = 2 * fields.len() + 1;
        let server = Server::start(lab, &format!("limits.timeout = '200ms'\nbudget.calls = {calls}"));
        let own = server.grant("s");
        for more in &fields {
            let slept = own.call("exec", with(json!({ "argv": ["sleep", "600"] }), more));
            assert_eq!(slept["outcome"], "timed_out", "{more}");
            let pushed = own.call("exec", with(more.clone(), &json!({ "argv": ["git", "push"] })));
            // On a busy machine the timeout can come first.
            assert!(pushed["outcome"] == "denied" || pushed["outcome"] == "timed_out", "{more}: {pushed}");
        }
        // A job outlives the timeout, as one that a command leaves with `&` does. Its call is counted.
        let background = json!({ "background": true });
        let job = own.call("exec", with(json!({ "argv": ["sleep", "600"] }), &background));
        assert_eq!((&job["outcome"], &job["budget_left"]["calls"]), (&json!("running"), &json!(0)));
        for more in fields.iter().chain([&background]) {
            assert_eq!(own.call("exec", with(json!({ "argv": ["true"] }), more))["outcome"], "over_budget", "{more}");
        }
        for (verb, body) in [
            ("read", json!({ "path": "f", "limit": 0, "encoding": "base64" })),
            ("write", json!({ "path": "f", "content": "" })),
            ("edit", json!({ "path": "f", "old": "a", "new": "b", "all": true })),
        ] {
            assert_eq!(own.call(verb, body)["outcome"], "over_budget", "{verb}");
        }
        for wrong in [json!({ "timeout": 0 }), json!({ "timeout": -1 }), json!({ "timeout": 1e300 })] {
            assert_eq!(
                own.ask("POST /v1/sessions/s/exec", with(json!({ "argv": ["true"] }), &wrong)).0,
                400,
                "{wrong}"
            );
        }
    });
}

#[test]
fn no_path_or_variable_in_a_request_reaches_past_the_policy_or_the_ceiling() {
    as_each_user(|lab| {
        lab.host("echo private >hidden; echo kept >guarded; echo \"env.set.FIXED = 'ceiling'\" >../ceiling.toml");
        let policy = "workspace = { hide = ['hidden'], protect = ['guarded'] }";
        let server = Server::start_after(lab, policy, "export PINFOLD_CEILING=$PWD/../ceiling.toml");
        let own = server.grant("s");
        let print = |env: Value| json!({ "argv": ["printenv", "FIXED"], "env": env });
        assert_eq!(own.call("exec", print(json!({ "FIXED": "mine" })))["stdout"], "ceiling\n");
        assert_eq!(own.ask("POST /v1/sessions/s/exec", print(json!({ "FIXED=mine": "" }))).0, 400);
        for path in [json!("hidden"), json!("../state/token"), json!(lab.path("state/token"))] {
            let read = own.call("read", json!({ "path": path }));
            assert!(read["exit_code"] != 0 && read["stdout"] == "", "{read}");
        }
        for cwd in [json!(".."), json!(lab.path("state"))] {
            let read = own.call("exec", json!({ "argv": ["cat", "token", "state/token"], "cwd": cwd }));
            assert!(read["exit_code"] != 0 && read["stdout"] == "", "{read}");
        }
        assert_eq!(own.call("write", json!({ "path": "guarded", "content": "" }))["outcome"], "denied");
        assert_eq!(own.call("edit", json!({ "path": "guarded", "old": "kept", "new": "" }))["outcome"], "denied");
        assert_eq!(own.call("read", json!({ "path": "guarded" }))["stdout"], "kept\n");
    });
}

#[test]
fn nothing_that_the_servers_token_asks_for_gives_back_budget_or_changes_the_policy() {
    as_each_user(|lab| {
        let server = Server::start(lab, "budget = { calls = 1, counters = { tokens = 10 } }");
        let (operator, own) = (server.operator(), server.grant("s"));
        own.call("write", json!({ "path": "f", "content": "" }));
        operator.call("charge", json!({ "counters": { "tokens": 4 } }));
        for counters in [json!({ "tokens": -4 }), json!({ "tokens": 0.5 }), json!({ "calls": 0 }), json!({ "x": 1 })] {
            assert_eq!(operator.ask("POST /v1/sessions/s/charge", json!({ "counters": counters })).0, 400);
        }
        operator.call("undo", json!({ "step": 1 }));
        operator.call("rollback", json!({ "step": 0 }));
        operator.call("stop", json!({}));
        let (resumed, fork) = (operator.call("resume", json!({})), operator.call("fork", json!({ "at": 0 })));
        for status in [&resumed, &fork] {
            assert_eq!(status["budget_left"], json!({ "calls": 0, "counters": { "tokens": 6 } }));
            assert_eq!(status["policy"], lab.session("s").status()["policy"]);
        }
        // The sum must not wrap round.
        let charged = operator.call("charge", json!({ "counters": { "tokens": u64::MAX } }));
        assert_eq!(charged["budget_left"]["counters"]["tokens"], 0);
        assert_eq!(operator.ask("POST /v1/sessions/s/fork", json!({ "name": "s" })).0, 400);

        for (start, status) in [
            (json!({ "policy": "default" }), 403),
            (json!({ "dir": ".." }), 403),
            (json!({ "name": "s" }), 400),
            (json!({ "name": "../s" }), 400),
        ] {
            assert_eq!(operator.ask("POST /v1/sessions", start).0, status);
        }
        let labels = json!({ "pinfold.served": "default", "pinfold.scratch": "s" });
        assert_eq!(operator.ok("POST /v1/sessions", json!({ "labels": labels }))["labels"], resumed["labels"]);
    });
}

#[test]
fn a_task_that_is_forked_or_resumed_has_its_services_and_is_not_applied_unverified() {
    as_each_user(|lab| {
        let server = Server::start(lab, "");
        let operator = server.operator();
        server.grant("plain");
        lab.write("../task.toml", SERVICE);
        lab.pinfold(&["fork", "plain", "--name", "s", "--task", "../task.toml"]).ok();
        lab.session("s").sh("echo used >~/data/f; touch work").ok();
        operator.call("fork", json!({ "name": "fork" }));
        operator.call("stop", json!({}));
        operator.call("resume", json!({}));
        operator.call("resume", json!({}));
        let served = ["s", "fork"].map(|name| lab.session(name).sh("curl -fsS localhost:3000/f").ok());
        assert_eq!(served, ["used", "fresh"]);
        assert_eq!(operator.ok("GET /v1/sessions/s", json!({}))["jobs"], 1);

        lab.commit_all();
        for apply in [json!({}), json!({ "branch": "work" })] {
            assert_eq!(operator.ask("POST /v1/sessions/s/apply", apply).0, 409);
        }
        operator.call("apply", json!({ "dry_run": true }));
        assert_eq!(lab.host("ls; git branch --list work"), "");
    });
}

#[test]
fn the_library_gives_a_task_its_services_too() {
    let lab = own_lab();
    lab.write("../task.toml", SERVICE);
    lab.pinfold(&["start", "--task", "../task.toml"]).ok();
    let session = Home::open(&lab.path("state")).unwrap().session("t").unwrap();
    let options = StartOptions::new(lab.path("pinfold"));
    session.stop().unwrap();
    for mut client in [session.resume(&options).unwrap(), session.fork(None, &options).unwrap().client] {
        let (_, [stdout, _]) = client.call(CallRequest::exec(["curl", "-fsS", "localhost:3000/f"]), &[]).unwrap();
        assert_eq!(stdout, b"fresh\n");
    }
    let before = session.status().unwrap().step;
    lab.session("t").sh("touch discarded").ok();
    assert_eq!(session.rollback(before, &options).unwrap().restarted, ["web"]);
}

#[test]
fn an_answer_says_that_output_is_missing_only_when_it_is() {
    let lab = own_lab();
    lab.host("seq 1000 >long; touch plain");
    let server = Server::start(&lab, "limits.output = 100");
    let (own, length) = (server.grant("s"), std::fs::read(lab.source().join("long")).unwrap().len());
    for (verb, body, missing) in [
        ("exec", json!({ "argv": ["cat", "long"] }), length - 100),
        ("exec", json!({ "argv": ["cat", "long"], "stream": true }), 0),
        ("read", json!({ "path": "long" }), 0),
        ("read", json!({ "path": "long", "limit": 7 }), length - 7),
    ] {
        let made = own.call(verb, body);
        assert_eq!((&made["truncated"], &made["dropped"]["stdout"]), (&json!(missing > 0), &json!(missing)));
    }
    assert_eq!(own.call("exec", json!({ "argv": ["./plain"], "stream": true }))["errno"], libc::EACCES);
}

#[test]
fn more_calls_at_once_than_the_server_has_descriptors_for_wait_their_turn() {
    let lab = own_lab();
    // Only the server is to be short of them, so an earlier one starts the session.
    let own = Server::start(&lab, "").grant("s");
    let _server = Server::start_after(&lab, "", "ulimit -n 128");
    let wait = json!({ "argv": ["sh", "-c", "until test -e /tmp/go; do sleep 0.2; done"] }).to_string();
    let begin = || own.curl("POST /v1/sessions/s/exec").args(["-d", &wait]).spawn().unwrap();
    let calls: Vec<_> = (0..100).map(|_| begin()).collect();
    eventually("many calls", || lab.session("s").status()["jobs"].as_u64().unwrap() >= 20);
    lab.session("s").sh("touch /tmp/go").ok();
    for call in calls {
        let (status, answer) = parse(Ran::of(call));
        assert!(status == 200 && answer["exit_code"] == 0, "{status}: {answer}");
    }
    assert_eq!(own.ok("GET /v1/sessions/s", json!({}))["spent"]["calls"], 101);
}

#[test]
fn a_body_past_the_limit_is_refused_whether_or_not_it_states_its_length() {
    let lab = own_lab();
    let server = Server::start(&lab, "");
    let own = server.grant("s");
    let stated = ["-H", "Content-Length: 200000000", "-d", "{}"];
    assert_eq!(parse(Ran::of(own.curl("POST /v1/sessions/s/write").args(stated).spawn().unwrap())).0, 413);
    let endless = Ran::of(own.curl("POST /v1/sessions/s/read").args(["-T", "/dev/zero"]).spawn().unwrap());
    // The server may close the connection before curl has read its answer.
    assert!(endless.out.ends_with("413") || endless.code == 55, "{endless:?}");
    assert_eq!(own.call("exec", json!({ "argv": ["true"] }))["step"], 1);
}
