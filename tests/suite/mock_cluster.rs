//! `batch --on kubernetes`, against an API server of the test's own, which keeps one Job and never starts a pod.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Child;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::batches::write;
use crate::lab::{Lab, Ran, as_each_user, eventually, signal};

#[derive(Default)]
struct State {
    job: Option<Value>,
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
    write!(stream, "HTTP/1.1 {code} Mock\r\ncontent-type: application/json\r\nconnection: close\r\n\r\n{answer}")
}

impl State {
    fn answer(&mut self, method: &str, path: &str, body: &[u8]) -> (u16, Value) {
        let list = |items: Vec<Value>| (200, json!({ "metadata": {}, "items": items }));
        let missing = || status(404, "NotFound", "there is no such Job");
        match method {
            "GET" if path.ends_with("/jobs") => list(self.job.iter().cloned().collect()),
            "GET" if path.contains("/jobs/") => self.job.clone().map_or_else(missing, |job| (200, job)),
            "GET" => list(Vec::new()),
            "DELETE" => self.job.take().map_or_else(missing, |job| (200, job)),
            _ => (201, self.job.insert(serde_json::from_slice(body).unwrap()).clone()),
        }
    }
}

fn status(code: u16, reason: &str, message: &str) -> (u16, Value) {
    (code, json!({ "kind": "Status", "status": "Failure", "code": code, "reason": reason, "message": message }))
}

fn start_batch(lab: &Lab) -> Child {
    lab.pinfold_command(&["batch", "--json", "../tasks.toml", "--on", "kubernetes", "--image", "worker"])
        .spawn()
        .unwrap()
}

#[test]
fn a_session_that_is_in_a_pod_can_be_read_and_not_changed() {
    as_each_user(|lab| {
        lab.write("notes", "first\n");
        lab.commit_all();
        lab.policy("budget = { calls = 5, counters.pages = 5 }");
        write(lab, "[[task]]\nid = 'away'\npolicy = 'policy.toml'\nrun = 'touch made'");
        let server = ApiServer::start(lab, State::default());
        let (session, client) = (lab.session("away"), start_batch(lab));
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
