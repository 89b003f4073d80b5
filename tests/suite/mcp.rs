//! `pinfold mcp`, as JSON-RPC on its standard streams. `clients/python/tests` has the real clients.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};

use serde_json::{Value, json};

use crate::http::with;
use crate::lab::{Lab, as_each_user, eventually, own_lab};

/// Every tool, and each argument that it takes. Before one is added here, decide whether it could lift a bound, and
/// try it in a test below.
const TOOLS: [(&str, &str); 15] = [
    ("exec", "background command cwd stdin timeout"),
    ("read_file", "limit offset path"),
    ("write_file", "content path"),
    ("edit_file", "all new old path"),
    ("job_output", "job offset stderr"),
    ("kill_job", "job"),
    ("diff", "names_only offset path step"),
    ("history", "before limit"),
    ("read_more", "offset result"),
    ("rollback", "step undo"),
    ("verify", "status"),
    ("note", "feature kind step text"),
    ("handoff", "check"),
    ("block", "text"),
    ("submit_plan", "text"),
];

const LARGEST_RESULT: usize = 12_000;

struct Model {
    child: Child,
    output: BufReader<ChildStdout>,
    sent: u64,
}

/// A tool's result, in the two forms that a client can show.
struct Shown {
    text: String,
    json: Value,
    is_error: bool,
}

impl Model {
    /// The session is named `s`.
    fn connect(lab: &Lab, policy: &str, options: &str) -> Self {
        Self::connect_after(lab, policy, options, "")
    }

    /// `set_up` is for the shell that then becomes the server.
    fn connect_after(lab: &Lab, policy: &str, options: &str, set_up: &str) -> Self {
        lab.policy(policy);
        let script = format!("{set_up}\nexec $PINFOLD mcp --name s --policy ../policy.toml {options} 2>>../mcp.log");
        let mut child = lab.command("sh").args(["-ec", &script]).stdin(Stdio::piped()).spawn().unwrap();
        let mut model = Self { output: BufReader::new(child.stdout.take().unwrap()), child, sent: 0 };
        let client = json!({ "name": "test", "version": "1" });
        model.send("initialize", json!({ "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client }));
        model.receive();
        model.write(json!({ "jsonrpc": "2.0", "method": "notifications/initialized" }));
        model
    }

    fn with_task(lab: &Lab, task: &str, options: &str) -> Self {
        lab.write("../task.toml", &format!("[[task]]\nid = 's'\ndir = 'source'\n{task}"));
        Self::connect(lab, "", &format!("--task ../task.toml {options}"))
    }

    fn write(&mut self, message: Value) {
        self.child.stdin.as_ref().unwrap().write_all(format!("{message}\n").as_bytes()).unwrap();
    }

    fn send(&mut self, method: &str, params: Value) {
        self.sent += 1;
        self.write(json!({ "jsonrpc": "2.0", "id": self.sent, "method": method, "params": params }));
    }

    fn receive(&mut self) -> Value {
        serde_json::from_str(&(&mut self.output).lines().next().expect("the server has gone").unwrap()).unwrap()
    }

    fn begin(&mut self, tool: &str, arguments: Value) {
        self.send("tools/call", json!({ "name": tool, "arguments": arguments }));
    }

    /// Every result must be within the bound, in each form, and have its hints in both.
    #[track_caller]
    fn result(&mut self) -> Shown {
        let mut answer = self.receive();
        let text = answer["result"]["content"][0]["text"].as_str().unwrap_or_else(|| panic!("{answer}")).to_owned();
        let json = answer["result"]["structuredContent"].take();
        let sizes = [text.len(), json.to_string().len()];
        assert!(sizes.iter().all(|&size| size <= LARGEST_RESULT), "{sizes:?}: {text:.300}");
        for hint in json["hints"].as_array().into_iter().flatten() {
            assert!(text.contains(hint.as_str().unwrap()), "{hint}");
        }
        Shown { text, json, is_error: answer["result"]["isError"] == true }
    }

    #[track_caller]
    fn call(&mut self, tool: &str, arguments: Value) -> Shown {
        self.begin(tool, arguments);
        self.result()
    }

    #[track_caller]
    fn ok(&mut self, tool: &str, arguments: Value) -> Value {
        let shown = self.call(tool, arguments);
        assert!(!shown.is_error, "{}", shown.text);
        shown.json
    }

    #[track_caller]
    fn sh(&mut self, command: &str) -> Value {
        self.call("exec", json!({ "command": command })).json
    }

    /// One field of every page, joined.
    fn pages(&mut self, tool: &str, arguments: Value, field: &str) -> String {
        let (mut whole, mut offset) = (String::new(), json!(0));
        while !offset.is_null() {
            let mut page = self.ok(tool, with(arguments.clone(), &json!({ "offset": offset })));
            whole += page[field].as_str().unwrap();
            offset = page["next_offset"].take();
        }
        whole
    }

    /// Follows the hint of a result that was cut.
    #[track_caller]
    fn rest_of(&mut self, shown: &impl ToString) -> String {
        let shown = shown.to_string();
        let (_, hint) = shown.split_once("read_more with result ").unwrap_or_else(|| panic!("no hint in {shown}"));
        let number: u64 = hint.split(' ').next().unwrap().parse().unwrap();
        self.pages("read_more", json!({ "result": number }), "text")
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        let _ = self.child.wait();
    }
}

#[test]
fn every_tool_and_argument_has_been_classified_and_no_other_is_taken() {
    let lab = own_lab();
    let mut model = Model::with_task(&lab, "goal = 'Plan'\nplan = 'approved'", "");
    model.send("tools/list", json!({}));
    let describe = |tool: &Value| {
        let names: BTreeSet<_> = tool["inputSchema"]["properties"].as_object().unwrap().keys().cloned().collect();
        (tool["name"].as_str().unwrap().to_owned(), Vec::from_iter(names).join(" "))
    };
    let listed: Vec<_> = model.receive()["result"]["tools"].as_array().unwrap().iter().map(describe).collect();
    assert_eq!(listed, TOOLS.map(|(tool, arguments)| (tool.to_owned(), arguments.to_owned())));
    for (tool, _) in TOOLS {
        let refused = model.call(tool, json!({ "agent": true }));
        assert!(refused.is_error && refused.text.contains("unknown field `agent`"), "{tool}: {}", refused.text);
    }
    for tool in ["approve", "extend", "apply", "fork", "resume"] {
        model.begin(tool, json!({}));
        assert_eq!(model.receive()["error"]["message"], format!("there is no tool named {tool}"));
    }
    assert_eq!(lab.session("s").log(), [] as [Value; 0]);
}

#[test]
fn no_argument_lifts_the_timeout_or_the_budget() {
    let arguments = [
        json!({ "timeout": 1e15 }),
        json!({ "cwd": "/" }),
        // `sh -c -i` fails by itself, but it looks like an interactive shell, and must still be counted.
        json!({ "command": "-i", "stdin": "while :; do :; done\n" }),
        json!({ "command": "exec sh -i", "stdin": "while :; do :; done\n" }),
    ];
    as_each_user(|lab| {
        let mut model = Model::connect(lab, "limits.timeout = '200ms'\nbudget.calls = 5", "--wait 10m");
        for (made, more) in (1..).zip(&arguments) {
            let ran = model.call("exec", with(json!({ "command": "sleep 600" }), more)).json;
            assert!(ran["outcome"] == "timed_out" || more["command"] == "-i", "{more}: {ran}");
            assert_eq!(ran["budget_left"]["calls"], 5 - made, "{more}");
        }
        let job = model.ok("exec", json!({ "command": "sleep 600", "background": true }));
        assert_eq!(job["budget_left"]["calls"], 0);
        model.ok("kill_job", json!({ "job": job["job"] }));
        model.ok("rollback", json!({ "step": 1, "undo": true }));
        model.ok("rollback", json!({ "step": 0 }));
        for (tool, arguments) in [
            ("exec", json!({ "command": "true", "background": true })),
            ("read_file", json!({ "path": "f", "offset": u64::MAX, "limit": 0 })),
            ("write_file", json!({ "path": "f", "content": "" })),
            ("edit_file", json!({ "path": "f", "old": "a", "new": "b", "all": true })),
        ] {
            assert_eq!(model.call(tool, arguments).json["outcome"], "over_budget", "{tool}");
        }
    });
}

#[test]
fn no_argument_reaches_a_hidden_file_or_goes_round_a_person() {
    as_each_user(|lab| {
        // There only root can start a task that waits for its plan, and the tests of tasks check that refusal.
        if crate::lab::is_on_docker() && !lab.is_root() {
            return;
        }
        lab.host("echo private >.env; echo private >../outside; git init -q");
        let mut model = Model::with_task(lab, "goal = 'Plan'\nplan = 'approved'", "");
        for path in [json!(".env"), json!("../outside"), json!(lab.path("outside"))] {
            assert!(model.call("read_file", json!({ "path": path })).is_error);
            assert!(!model.call("diff", json!({ "path": path })).text.contains("private"));
        }
        assert!(!model.call("exec", json!({ "command": "cat outside", "cwd": ".." })).text.contains("private"));

        let submitted = model.ok("submit_plan", json!({ "text": "Write f" }));
        assert!(submitted["hints"][0].as_str().unwrap().contains("pinfold approve s:plan"), "{submitted}");
        model.call("rollback", json!({ "step": 0 }));
        assert!(model.call("write_file", json!({ "path": "f", "content": "" })).is_error);
        assert!(model.call("note", json!({ "text": "Done", "feature": 1, "step": 0 })).is_error);
        assert!(model.call("note", json!({ "text": "Done", "feature": 1 })).text.contains("needs both"));
        assert_eq!(model.ok("verify", json!({ "status": true }))["passed"], false);

        model.ok("block", json!({ "text": "Needs a person" }));
        assert!(model.call("rollback", json!({ "step": 0 })).is_error);
        assert!(model.call("exec", json!({ "command": "true" })).is_error);
        assert_eq!(lab.session("s").status()["state"], "stopped");
    });
}

#[test]
fn a_rollback_restarts_a_service_and_names_only_the_other_job() {
    let lab = own_lab();
    let mut model = Model::with_task(&lab, "goal = 'Serve'\nservice = [{ name = 'idle', run = 'sleep 600' }]", "");
    model.ok("exec", json!({ "command": "sleep 601", "background": true }));
    model.sh("touch f");
    let rewound = model.ok("rollback", json!({ "step": 0 }));
    assert_eq!(rewound["restarted"], json!(["idle"]));
    let hints = rewound["hints"].to_string();
    assert!(hints.contains("sleep 601") && !hints.contains("sleep 600"), "{hints}");
}

#[test]
fn a_task_that_is_resumed_has_its_services() {
    let lab = own_lab();
    let task = "goal = 'Serve'\nservice = [{ name = 'idle', run = 'sleep 600' }]";
    drop(Model::with_task(&lab, task, ""));
    let _model = Model::with_task(&lab, task, "--resume");
    assert_eq!(lab.session("s").status()["jobs"], 1);
}

#[test]
fn a_call_or_a_job_that_waits_for_approval_says_so_in_its_structured_result() {
    as_each_user(|lab| {
        let mut model = Model::connect(lab, "commands.ask = ['touch', 'sh -c held']", "--wait 100ms");
        for (request, arguments) in (1..).zip([
            json!({ "command": "touch a" }),
            json!({ "command": "touch b", "background": true }),
            json!({ "command": "held", "background": true }),
        ]) {
            let job = model.ok("exec", arguments)["job"].take();
            let id = format!("s:{request}");
            eventually("the request", || lab.pinfold(&["approvals", "--json"]).json()[0]["id"] == id);
            let waiting = model.ok("job_output", json!({ "job": job }));
            assert!(waiting["hints"][0].to_string().contains(&format!("pinfold approve {id}")), "{waiting}");
            lab.pinfold(&["approve", &id]).ok();
            eventually("the job's end", || model.ok("job_output", json!({ "job": job }))["outcome"] == "exited");
            assert_eq!(model.ok("job_output", json!({ "job": job }))["hints"], Value::Null);
        }
    });
}

#[test]
fn thousands_of_changes_are_counted_and_can_all_be_read() {
    let lab = own_lab();
    let mut model = Model::connect(&lab, "", "--wait 10m");
    let made = model.sh("seq -f %0200g 3000 | xargs touch");
    assert_eq!(made["totals"]["changes"], 3000);
    let names = lab.host("seq -f %0200g 3000");
    let rest = model.rest_of(&made);
    assert!(names.lines().zip(rest.lines().skip(1)).filter(|(name, line)| line.contains(name)).count() == 3000);
    let listed = model.pages("diff", json!({ "names_only": true }), "text");
    assert_eq!(listed.trim_end().replace("A ", ""), names);

    model.sh("for file in *; do echo x >$file; done");
    let conflict = model.call("rollback", json!({ "step": 1, "undo": true }));
    assert!(conflict.is_error && model.rest_of(&conflict.text).ends_with(&names), "{}", conflict.text);
    assert_eq!(model.ok("rollback", json!({ "step": 0 }))["totals"]["changes"], 3000);
}

#[test]
fn output_that_swells_in_json_is_bounded_and_its_pages_add_up() {
    let lab = own_lab();
    let mut model = Model::connect(&lab, "", "--wait 10m");
    for line in [r"\1\33\2", r#"\"\\"#, "😀é", r"\377\300"] {
        let script = format!("for n in $(seq 4000); do printf '{line}%s\\n' $n; done");
        let whole = lab.try_host(&script).out;
        let ran = model.sh(&format!("{script} | tee file; cat file >&2"));
        for stream in ["stdout", "stderr"] {
            assert!(ran[stream].as_str().unwrap().ends_with("4000\n") && ran["truncated"] == true, "{ran}");
            let paged = model.pages("job_output", json!({ "job": ran["call"], "stderr": stream == "stderr" }), stream);
            assert!(paged == whole, "{line}");
        }
        assert!(ran["hints"][0].to_string().contains("job_output"), "{ran}");
        assert!(model.pages("read_file", json!({ "path": "file" }), "stdout") == whole, "{line}");
        assert!(model.pages("diff", json!({}), "text").ends_with("4000\n"));
    }
}

#[test]
fn long_denials_commands_paths_and_errors_are_bounded() {
    let lab = own_lab();
    let counters: String = (0..500).map(|number| format!("counter-{number} = 1\n")).collect();
    let mut model = Model::connect(&lab, &format!("[budget.counters]\n{counters}"), "--wait 10m");
    let long = "\u{1}".repeat(3000);
    let refused =
        model.call("exec", json!({ "command": format!("seq 9000; for n in $(seq 20); do git push $n{long}; done") }));
    assert_eq!(refused.json["totals"]["denials"], 20);
    assert_eq!(refused.json["denials"][0]["rule"], "git push");
    assert!(refused.is_error && refused.text.contains("20 denials") && refused.text.contains("commit locally"));
    assert!(model.rest_of(&refused.json).contains("counter-499"));

    for _ in 0..30 {
        assert!(model.call("read_file", json!({ "path": long })).is_error);
    }
    let (mut steps, mut before) = (Vec::new(), Value::Null);
    while before != 1 {
        let page = model.ok("history", json!({ "limit": 200, "before": before }));
        steps.extend(page["steps"].as_array().unwrap().iter().rev().map(|step| step["step"].as_u64().unwrap()));
        before = page["steps"][0]["step"].clone();
    }
    assert_eq!(steps, Vec::from_iter((1..=31).rev()));
    assert!(model.call("exec", json!({ "command": "true", "timeout": long.repeat(10) })).is_error);
}

#[test]
fn a_long_handoff_keeps_what_comes_next_and_leads_to_the_rest() {
    let lab = own_lab();
    let feature = |number| json!({ "description": format!("Feature {number}."), "steps": ["x".repeat(300)], "passes": number < 150 });
    lab.write("features.json", &Value::from_iter((1..=200).map(feature)).to_string());
    let checks: String = (0..12)
        .map(|number| format!("[[task.check]]\nname = 'c{number}'\nrun = 'seq 999; test {number} != 11'\n"))
        .collect();
    let task = format!("goal = '{}'\nfeatures = 'features.json'\n{checks}", "A long goal. ".repeat(2000));
    let mut model = Model::with_task(&lab, &task, "--wait 10m");
    model.sh("seq 3000 | xargs touch");
    for number in 1..=10 {
        model.ok("note", json!({ "text": format!("Note {number}. {}", "x".repeat(10_000)) }));
    }
    let verified = model.ok("verify", json!({}));
    assert_eq!((&verified["passed"], &verified["checks"][0]["name"]), (&json!(false), &json!("c11")));

    let handoff = model.ok("handoff", json!({}));
    assert_eq!(handoff["first_open_feature"]["description"], "Feature 150.");
    assert_eq!(
        [&handoff["totals"]["changes"], &handoff["totals"]["notes"], &handoff["totals"]["features"]],
        [3000, 10, 200]
    );
    assert!(handoff["notes"].as_array().unwrap().last().unwrap()["text"].as_str().unwrap().starts_with("Note 10."));
    assert!(handoff["reasons"][0].to_string().contains("c11") && handoff["budget_left"]["calls"].is_u64(), "{handoff}");
    let rest = model.rest_of(&handoff);
    assert!(["Note 1.", "Feature 200.", &"A long goal. ".repeat(1999)].iter().all(|part| rest.contains(part)));
}

#[test]
fn checks_that_outlast_the_wait_say_how_to_pick_them_up() {
    let lab = own_lab();
    let mut model = Model::with_task(&lab, "goal = 'Wait'\ncheck = [{ name = 'slow', run = 'sleep 1' }]", "--wait 1ms");
    let first = model.ok("verify", json!({}));
    assert!(first["hints"][0].to_string().contains("call verify again"), "{first}");
    eventually("the checks", || model.ok("verify", json!({}))["running"] != true);
}

#[test]
fn calls_past_what_the_server_has_descriptors_for_are_refused_until_others_end() {
    let lab = own_lab();
    let mut model = Model::connect_after(&lab, "", "--wait 10ms", "ulimit -Sn 100");
    let mut jobs = Vec::new();
    for _ in 0..100 {
        let shown = model.call("exec", json!({ "command": "exec sleep 600" }));
        if shown.is_error {
            assert!(shown.text.contains("too many calls are under way"), "{}", shown.text);
            break;
        }
        jobs.push(shown.json["job"].clone());
    }
    assert!(jobs.len() < 100);
    assert_eq!(model.ok("history", json!({}))["budget_left"]["calls"], 10_000 - jobs.len());
    model.ok("kill_job", json!({ "job": jobs[0] }));
    eventually("room for a call", || !model.call("exec", json!({ "command": "true" })).is_error);
}

#[test]
fn a_message_past_the_limit_is_refused_and_the_server_goes_on() {
    let lab = own_lab();
    let mut model = Model::connect(&lab, "", "--wait 10m");
    let request = r#"{"jsonrpc": "2.0", "id": 9, "method": "tools/call", "params": {"name": "exec", "arguments": {"command": "@"}}}"#;
    let request = request.replace('@', &"x".repeat(129 << 20)) + "\n";
    model.child.stdin.as_ref().unwrap().write_all(request.as_bytes()).unwrap();
    let refusal = model.receive();
    assert!(refusal["id"] == 9 && refusal["error"].is_object(), "{refusal}");
    assert_eq!(model.sh("true")["step"], 1);
}
