//! What the server has done since it started, in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Mutex;

use axum::http::StatusCode;

use super::api::{Answer, Asked, Nothing};
use super::history::{Exposition, Raw};
use crate::session::blocking;

/// In seconds.
const BUCKETS: [f64; 8] = [0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 60.0, 600.0];

#[derive(Default)]
pub struct Metrics(Mutex<Counts>);

#[derive(Clone, Default)]
struct Counts {
    requests: BTreeMap<(&'static str, u16), u64>,
    calls: BTreeMap<String, u64>,
    denials: BTreeMap<String, u64>,
    within: [u64; BUCKETS.len()],
    seconds: f64,
}

impl Metrics {
    pub fn count_request(&self, route: &'static str, status: StatusCode) {
        *self.0.lock().expect("no panic while locked").requests.entry((route, status.as_u16())).or_default() += 1;
    }

    pub fn count_call(&self, answer: &crate::session::Answer) {
        let (mut counts, seconds) = (self.0.lock().expect("no panic while locked"), answer.duration_ms / 1000.0);
        *counts.calls.entry(serde_json::json!(answer.ending.outcome).to_string()).or_default() += 1;
        answer
            .denials
            .iter()
            .for_each(|denial| *counts.denials.entry(serde_json::json!(denial.kind).to_string()).or_default() += 1);
        counts.within.iter_mut().zip(BUCKETS).for_each(|(count, most)| *count += u64::from(seconds <= most));
        counts.seconds += seconds;
    }
}

pub async fn metrics(asked: Asked, _: Nothing) -> Answer<Exposition> {
    let server = asked.server;
    let counts = server.metrics.0.lock().expect("no panic while locked").clone();
    let running = blocking(move || {
        let active = server.settings.home.active_sessions();
        active.iter().filter(|session| session.is_in_use() && server.find(session.name().as_str()).is_some()).count()
    });
    let (running, total, mut text) = (running.await, counts.calls.values().sum::<u64>(), String::new());
    let mut family = |name: &str, kind: &str, help: &str, samples: Vec<String>| {
        let _ = writeln!(text, "# HELP pinfold_{name} {help}\n# TYPE pinfold_{name} {kind}");
        samples.iter().for_each(|sample| _ = writeln!(text, "pinfold_{name}{sample}"));
    };
    let by = |label: &str, counts: &BTreeMap<String, u64>| {
        counts.iter().map(|(value, count)| format!("{{{label}={value}}} {count}")).collect()
    };
    let requests = counts
        .requests
        .iter()
        .map(|((route, status), count)| format!("{{route=\"{route}\",status=\"{status}\"}} {count}"));
    let buckets = BUCKETS.iter().zip(counts.within).map(|(most, count)| format!("_bucket{{le=\"{most}\"}} {count}"));
    let totals =
        [format!("_bucket{{le=\"+Inf\"}} {total}"), format!("_sum {}", counts.seconds), format!("_count {total}")];
    family("sessions_running", "gauge", "The server's sessions that are running.", vec![format!(" {running}")]);
    family("http_requests_total", "counter", "Requests that were answered.", requests.collect());
    family("calls_total", "counter", "Calls made through the server.", by("outcome", &counts.calls));
    family("denials_total", "counter", "Refusals and limits met in those calls.", by("kind", &counts.denials));
    family("call_duration_seconds", "histogram", "How long those calls ran.", buckets.chain(totals).collect());
    Ok(Raw(text.into()))
}
