//! What an idle session holds, and how fast a trace is read.

use std::time::Duration;

use crate::bench::{Bench, PINFOLD, medians};

/// The sum of a field's values in a `/proc` file.
fn field(path: &str, key: &str) -> u64 {
    let text = std::fs::read_to_string(path).unwrap_or_default();
    text.lines()
        .filter(|line| line.contains(key))
        .filter_map(|line| line.split_whitespace().nth(1)?.parse::<u64>().ok())
        .sum()
}

pub fn idle(bench: &Bench) {
    let (source, mut processes) = (bench.files("source", 20), Vec::new());
    for sessions in [1, 200] {
        while processes.len() < 2 * sessions {
            let status: serde_json::Value =
                serde_json::from_str(&bench.output(&source, &[PINFOLD, "start", "--json"])).unwrap();
            bench.output(
                &source,
                &[PINFOLD, "exec", status["session"].as_str().unwrap(), "--", "sh", "-c", "date >new"],
            );
            let guest = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", status["pid"])).unwrap();
            processes.extend([status["pid"].to_string(), guest.trim().to_owned()]);
        }
        let total =
            |file: &str, key: &str| processes.iter().map(|pid| field(&format!("/proc/{pid}/{file}"), key)).sum::<u64>();
        std::thread::sleep(Duration::from_secs(2));
        let switches = total("status", "ctxt_switches:");
        std::thread::sleep(Duration::from_secs(5));
        let (wake_ups, mebibytes) = (
            total("status", "ctxt_switches:") - switches,
            total("smaps_rollup", "Pss:") as f64 / 1024.0 / sessions as f64,
        );
        let verdict = if mebibytes <= 3.0 && wake_ups == 0 { "met" } else { "MISSED" };
        println!(
            "{:<44}{mebibytes:>7.2} MiB   PSS each, {wake_ups} wake-ups in 5 s (target 3 MiB and none: {verdict})",
            format!("an idle session, of {sessions}")
        );
    }
}

pub fn log(bench: &Bench) {
    let source = bench.files("source", 20);
    let agent = "for i in $(seq 10000); do sh -c '/bin/true; /bin/true; /bin/true; echo $0 >d0/f1' $i; done";
    bench.output(&source, &[PINFOLD, "run", "--name", "long", "--agent", "--", "sh", "-c", agent]);
    let records = std::fs::read_to_string(bench.path("state/sessions/long/trace.jsonl")).unwrap().lines().count();
    for verb in ["log", "audit"] {
        let [took] = medians(5, [&mut || bench.time(&source, &[PINFOLD, verb, "long", "--json"])]);
        let rate = records as f64 / took.as_secs_f64();
        let verdict = if rate >= 100_000.0 { "met" } else { "MISSED" };
        let what = format!("{verb} --json, {records} records");
        println!("{what:<44}{rate:>11.0}   records a second (target 100000: {verdict})");
    }
    let opened = "[performance.now(), document.querySelector('.tally').innerText]";
    let (browser, page) = (include_str!("../../tests/suite/programs/browser.py"), bench.path("page.html"));
    bench.output(&source, &[PINFOLD, "report", "long", "-o", "../page.html"]);
    if bench.works(&["chromium", "--version"]) {
        let seen = bench.output(&source, &["python3", "-c", browser, &format!("file://{}", page.display()), opened]);
        println!("its report is drawn after [ms, steps]: {seen} (target 2000 ms)");
    }
}

/// How far a session that fills memory or disk as fast as it can gets past a limit of 256 MiB.
pub fn overshoot(bench: &Bench) {
    let source = bench.files("source", 20);
    let fills =
        [("memory", "held.append(b'x' * (1 << 20))"), ("disk", "open(f'/tmp/{n}', 'wb').write(bytes(1 << 20))")];
    for (limit, fill) in fills {
        std::fs::write(bench.path("policy.toml"), format!("limits.{limit} = '256MiB'")).unwrap();
        let script = format!("held = []\nfor n in range(1, 1025):\n {fill}\n print(n, flush=True)");
        let reach = |_| {
            let run = [PINFOLD, "run", "--policy", "../policy.toml", "--", "python3", "-c", &script];
            let filled =
                bench.command(&source, &run).output().unwrap().stdout.iter().filter(|&&byte| byte == b'\n').count();
            let status: serde_json::Value =
                serde_json::from_str(&bench.output(&source, &[PINFOLD, "status", "--json", "last"])).unwrap();
            bench.output(&source, &[PINFOLD, "rm", "last"]);
            (filled, status["enforcement"][limit].to_string())
        };
        let (most, holder) = (0..5).map(reach).max().unwrap();
        println!("a {limit} limit of 256 MiB, held by {holder}: at most {most} MiB filled in 5 runs");
    }
}
