//! One call through each interface for programs, beside sandlock's in-process `run`.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, ChildStdout, Stdio};
use std::time::{Duration, Instant};

use pinfold::session::{CallRequest, Home};
use serde_json::{Value, json};

use crate::bench::{Bench, PINFOLD, Target, medians, row};

const ROUNDS: usize = 500;
/// Times one run for each line of its input.
const SANDLOCK: &str = "
import sys, time, sandlock
box = sandlock.Sandbox(fs_readable=['/usr', '/lib', '/lib64', '/bin', '/etc'])
for _ in sys.stdin:
    began = time.perf_counter()
    assert box.run(['true']).success
    print(time.perf_counter() - began, flush=True)";

/// A program that answers a line with a line.
struct Peer(Child, BufReader<ChildStdout>);

impl Peer {
    fn start(bench: &Bench, source: &Path, words: &[&str]) -> Self {
        let mut command = bench.command(source, words);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        Self(child, output)
    }

    fn say(&mut self, line: &Value) {
        self.0.stdin.as_ref().unwrap().write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    fn hear(&mut self) -> Value {
        serde_json::from_str(&(&mut self.1).lines().next().unwrap().unwrap()).unwrap()
    }

    fn ask(&mut self, line: &Value) -> Value {
        self.say(line);
        self.hear()
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.0.wait().unwrap();
    }
}

fn post(connection: &mut BufReader<TcpStream>, token: &str, path: &str, body: &str) -> Value {
    let head = format!("Host: localhost\r\nAuthorization: Bearer {token}\r\nContent-Length: {}", body.len());
    connection.get_mut().write_all(format!("POST {path} HTTP/1.1\r\n{head}\r\n\r\n{body}").as_bytes()).unwrap();
    let lines = connection.lines().map(Result::unwrap).take_while(|line| !line.is_empty());
    let length = lines.filter_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).last().unwrap();
    serde_json::from_reader(connection.take(length)).unwrap()
}

/// The call must exit with 0.
fn timed(call: impl FnOnce() -> Value) -> Duration {
    let began = Instant::now();
    assert_eq!(call(), 0);
    began.elapsed()
}

pub fn fronts(bench: &Bench) {
    let source = bench.files("source", 20);
    let session = bench.output(&source, &[PINFOLD, "start"]);
    let mut client = Home::open(&bench.path("state")).unwrap().session(&session).unwrap().connect().unwrap();

    let mut mcp = Peer::start(bench, &source, &[PINFOLD, "mcp"]);
    let request =
        |method: &str, params: Value| json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params });
    let hello = json!({ "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": { "name": "bench", "version": "1" } });
    mcp.ask(&request("initialize", hello));
    mcp.say(&json!({ "jsonrpc": "2.0", "method": "notifications/initialized" }));
    let tool_call = request("tools/call", json!({ "name": "exec", "arguments": { "command": "true" } }));

    let mut server = Peer::start(bench, &source, &[PINFOLD, "serve", "--json", "--until-eof", "--listen", "0"]);
    let address = server.hear()["url"].as_str().unwrap().replace("http://", "");
    let (token, mut http) =
        (bench.output(&source, &["cat", "../state/token"]), BufReader::new(TcpStream::connect(address).unwrap()));
    post(&mut http, &token, "/v1/sessions", r#"{"name": "served"}"#);

    let python = std::env::var("PINFOLD_BENCH_PYTHON").unwrap_or_else(|_| "python3".into());
    let mut sandlock = bench
        .works(&[&python, "-c", "import sandlock"])
        .then(|| Peer::start(bench, &source, &[&python, "-c", SANDLOCK]));
    let [library, mcp, http, sandlock] = medians(
        ROUNDS,
        [
            &mut || timed(|| client.call(CallRequest::exec(["true"]), &[]).unwrap().0.ending.exit_code.into()),
            &mut || timed(|| mcp.ask(&tool_call)["result"]["structuredContent"]["exit_code"].take()),
            &mut || {
                timed(|| {
                    post(&mut http, &token, "/v1/sessions/served/exec", r#"{"argv": ["true"]}"#)["exit_code"].take()
                })
            },
            &mut || {
                Duration::from_secs_f64(sandlock.as_mut().map_or(0.0, |peer| peer.ask(&json!(0)).as_f64().unwrap()))
            },
        ],
    );
    for (front, ours) in [("the library", library), ("MCP", mcp), ("HTTP", http)] {
        row(&format!("a call through {front}"), ours, "sandlock's run", sandlock, Target::Faster(2.0));
    }
}
