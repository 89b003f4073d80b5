//! `batch --on kubernetes`, against an API server of the test's own, which keeps one Job and never starts a pod.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Child;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::batches::{column, write};
use crate::lab::{Lab, Ran, as_each_user, eventually, own_lab, signal};

#[derive(Default)]
struct State {
    job: Option<Value>,
    /// What the next requests with each method get in place of their answers. Code 0 closes the connection.
    faults: Vec<(&'static str, (u16, Value))>,
    is_quota_full: bool,
}

struct ApiServer(Arc<Mutex<State>>);

impl ApiServer {
    /// Also points the lab's kubeconfig at it.
    fn start(lab: &Lab, state: State) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let config = json!({
            "current-context": "mock",
            "contexts": [{ "name": "mock", "context": { "cluster": "mock" } }],
            "clusters": [{ "name": "mock", "cluster": { "server": format!("http://{}", listener.local_addr().unwrap()) } }],
        });
        lab.write("../home/.kube/config", &config.to_string());
        let state = Arc::new(Mutex::new(state));
        let shared = state.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                // A client that is killed leaves half a request.
                let _ = serve(&stream, &shared);
            }
        });
        Self(state)
    }

    fn has_job(&self) -> bool {
        self.0.lock().unwrap().job.is_some()
    }
}

fn serve(mut stream: &TcpStream, state: &Mutex<State>) -> std::io::Result<()> {
    let (mut reader, mut head) = (BufReader::new(stream), String::new());
    while !head.ends_with("\r\n\r\n") {
        if reader.read_line(&mut head)? == 0 {
            return Ok(());
        }
    }
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body)?;
    let words: Vec<_> = head.split([' ', '?']).collect();
    let (code, answer) = state.lock().unwrap().answer(words[0], words[1], &body);
    if code == 0 {
        return Ok(());
    }
    write!(stream, "HTTP/1.1 {code} Mock\r\ncontent-type: application/json\r\nconnection: close\r\n\r\n{answer}")
}

impl State {
    fn answer(&mut self, method: &str, path: &str, body: &[u8]) -> (u16, Value) {
        if let Some(next) = self.faults.iter().position(|(other, _)| *other == method) {
            return self.faults.remove(next).1;
        }
        let list = |items: Vec<Value>| (200, json!({ "metadata": {}, "items": items }));
        let missing = || status(404, "NotFound", "there is no such Job");
        match method {
            "GET" if path.ends_with("/jobs") => list(self.job.iter().cloned().collect()),
            "GET" if path.contains("/jobs/") => self.job.clone().map_or_else(missing, |job| (200, job)),
            "GET" => list(Vec::new()),
            "DELETE" => self.job.take().map_or_else(missing, |job| (200, job)),
            _ if self.is_quota_full => status(403, "Forbidden", "jobs.batch is forbidden: exceeded quota: room"),
            _ => (201, self.job.insert(serde_json::from_slice(body).unwrap()).clone()),
        }
    }
}

fn status(code: u16, reason: &str, message: &str) -> (u16, Value) {
    (code, json!({ "kind": "Status", "status": "Failure", "code": code, "reason": reason, "message": message }))
}

fn start_batch(lab: &Lab, options: &[&str]) -> Child {
    let mut command = lab.pinfold_command(&["batch", "--json", "../tasks.toml", "--on", "kubernetes"]);
    command.args(["--image", "worker"]).args(options).spawn().unwrap()
}

#[test]
fn a_session_that_is_in_a_pod_can_be_read_and_not_changed() {
    as_each_user(|lab| {
        lab.write("notes", "first\n");
        lab.commit_all();
        lab.policy("budget = { calls = 5, counters.pages = 5 }");
        write(lab, "[[task]]\nid = 'away'\npolicy = 'policy.toml'\nrun = 'touch made'");
        let server = ApiServer::start(lab, State::default());
        let (session, client) = (lab.session("away"), start_batch(lab, &[]));
        eventually("the Job", || server.has_job());
        let sent = lab.trace("away");
        let check = || {
            for command in [
                "rollback 0",
                "undo 1",
                "charge pages=1",
                "extend calls=1",
                "apply --force",
                "apply --force --branch work",
                "verify",
                "resume",
                "stop",
                "fork",
                "rm",
            ] {
                let words: Vec<_> = command.split(' ').collect();
                session.ask(words[0], &words[1..]).fails(1, "is with the Job pinfold-away-");
            }
            assert!(session.exec(&["true"]).err.contains("is with the Job pinfold-away-"));
            assert!(lab.pinfold(&["ls"]).ok().contains("in a pod"));
            for verb in ["status", "log", "diff", "audit"] {
                session.ask(verb, &[]).ok();
            }
            assert_eq!(lab.trace("away"), sent);
        };
        check();
        session.ask("rm", &["--force"]).fails(1, "wait for its batch");
        // The Job outlives the batch, and the batch's lock.
        signal(client.id(), rustix::process::Signal::KILL);
        Ran::of(client);
        check();
        session.ask("rm", &["--force"]).ok();
    });
}

fn lab_with_a_task() -> Lab {
    let lab = own_lab();
    lab.write("notes", "first\n");
    write(&lab, "[[task]]\nid = 'one'\nrun = 'touch made'");
    lab
}

#[test]
fn a_job_is_made_though_the_server_is_busy_or_fails_for_a_while() {
    let conflict = "Operation cannot be fulfilled on resourcequotas: the object has been modified";
    let faults = [
        ("POST", status(409, "Conflict", conflict)),
        ("POST", status(409, "AlreadyExists", "object is being deleted")),
        ("POST", status(403, "Forbidden", "jobs.batch is forbidden: status unknown for quota: room")),
        ("POST", status(408, "Timeout", "the request took too long")),
        ("POST", status(429, "TooManyRequests", "slow down")),
        ("POST", status(500, "InternalError", "etcd has a new leader")),
        ("POST", (0, Value::Null)),
        ("GET", (502, "a proxy's own page".into())),
        ("GET", (0, Value::Null)),
    ];
    for fault in faults {
        println!("{fault:?}");
        let lab = lab_with_a_task();
        let server = ApiServer::start(&lab, State { faults: vec![fault], ..State::default() });
        let mut client = start_batch(&lab, &[]);
        eventually("the Job, or the batch's end", || server.has_job() || client.try_wait().unwrap().is_some());
        assert!(server.0.lock().unwrap().job.take().is_some(), "{:?}", Ran::of(client));
        assert!(column(&Ran::of(client).json(), "reasons").to_string().contains("was deleted"));
    }
}

#[test]
fn a_job_waits_for_room_in_the_quota_until_the_start_timeout_and_a_plain_no_is_final() {
    let lab = lab_with_a_task();
    let server = ApiServer::start(&lab, State { is_quota_full: true, ..State::default() });
    let reasons = |options| column(&Ran::of(start_batch(&lab, options)).json(), "reasons").to_string();
    let said = reasons(&["--start-timeout", "1s"]);
    assert!(said.contains("there was no room for its Job") && said.contains("exceeded quota: room"), "{said}");
    assert!(lab.session("one").status()["away"].is_null());

    server.0.lock().unwrap().faults.push(("POST", status(403, "Forbidden", "this user cannot create jobs")));
    assert!(reasons(&[]).contains("this user cannot create jobs"));
}
