//! What can be told from a task's changes without running anything.

use std::io;

use crate::contract::Contract;
use crate::session::digest;
use crate::store::{Change, Contents, patch};
use crate::trace::{Finding, Verification};
use crate::workspace::Patterns;

const TESTS: [&str; 10] =
    ["test/", "tests/", "__tests__/", "spec/", "test_*", "*_test.*", "*.test.*", "*.spec.*", "*_spec.*", "*Test.*"];
const MARKS: [(&str, &[&str]); 4] = [
    ("stub", &["NotImplemented", "todo!(", "unimplemented!(", "not implemented", "Not implemented"]),
    ("todo", &["TODO", "FIXME", "XXX"]),
    (
        "skipped test",
        &[".skip", "skipTest", "xfail", "#[ignore", ".only(", " xit(", "xdescribe(", "t.Skip", "@Disabled", "@Ignore"],
    ),
    (
        "debug print",
        &[
            "console.log(",
            "dbg!(",
            "debugger;",
            "breakpoint()",
            "set_trace(",
            "var_dump(",
            "DEBUG:",
            "print(\"debug",
            "print('debug",
        ],
    ),
];
const MOST_FINDINGS: usize = 200;

/// A verification with everything but its checks.
pub fn review(
    contract: &Contract,
    source: &std::path::Path,
    contents: &Contents,
    changes: &[Change],
) -> io::Result<Verification> {
    let mut verification = Verification { digest: digest(changes), ..Verification::default() };
    if changes.is_empty() {
        return Ok(verification);
    }
    let patterns = |list: &[String]| Patterns::new(list, source);
    let (scope, harness, tests) = (
        contract.scope.as_deref().map(patterns).transpose()?,
        patterns(&contract.harness_patterns())?,
        patterns(&TESTS.map(String::from))?,
    );
    let mut harness_changes = Vec::new();
    for change in changes {
        let path = &change.path;
        if scope.as_ref().is_some_and(|scope| !scope.cover(path, change.is_folder())) {
            verification.out_of_scope.push(path.clone());
        }
        if harness.cover(path, change.is_folder()) && !only_dependencies_changed(contents, change) {
            harness_changes.push(change);
        }
        if tests.cover(path, false) {
            verification.findings.push(Finding { kind: "test changed".into(), path: path.clone(), line: None });
        }
        let mut text = Vec::new();
        if change.after.as_ref().is_some_and(|after| after.bytes() < 1 << 20)
            && verification.findings.len() < MOST_FINDINGS
        {
            patch::write(&mut text, contents, change)?;
        }
        let text = String::from_utf8_lossy(&text);
        for line in text
            .lines()
            .skip_while(|line| !line.starts_with("@@"))
            .filter(|line| line.starts_with('+'))
            .map(|line| line.replacen('+', " ", 1))
        {
            let kind = MARKS.iter().find(|(_, marks)| marks.iter().any(|mark| line.contains(mark)));
            verification.findings.extend(kind.map(|(kind, _)| Finding {
                kind: kind.to_string(),
                path: path.clone(),
                line: Some(line.trim().chars().take(120).collect()),
            }));
        }
    }
    verification.findings.truncate(MOST_FINDINGS);
    verification.harness = harness_changes.iter().map(|change| change.path.clone()).collect();
    verification.harness_digest = digest(harness_changes);
    Ok(verification)
}

/// In a `package.json`, which is where a test runner's own package would not be.
fn only_dependencies_changed(contents: &Contents, change: &Change) -> bool {
    let rest = |side: &Option<_>| {
        let mut package: serde_json::Map<_, _> =
            serde_json::from_slice(&contents.read(&change.path, side.as_ref()?).ok()?).ok()?;
        package.retain(|key, _| !["dependencies", "version", "description"].contains(&key.as_str()));
        Some(package)
    };
    change.path.file_name() == b"package.json"
        && rest(&change.before).is_some_and(|before| Some(before) == rest(&change.after))
}
