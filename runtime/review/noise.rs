//! What differs between two runs of the same work without meaning anything.

use std::sync::LazyLock;

use regex::Regex;

use crate::trace::Header;

const MONTH: &str = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)";

static COLOURS: LazyLock<Regex> = LazyLock::new(|| pattern(r"\x1b\[[0-9;]*[mK]"));
/// Colours, cursor moves and titles.
static DRAWING: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"\x1b\[[0-9;?]*[A-Za-z]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)"));
static TIMING: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        &[
            r"(?:\b\d+(?:[.,]\d+)?(?:e-\d+)? ?(?:ns|µs|us|ms|s|m|h|secs?|seconds?|milliseconds?|mins?|minutes?) ?)+\b",
            r"\b\d+(?:\.\d+)? ?[kKMG]?i?(?:B|it|ops)/s\b",
            r"(?:duration|elapsed|time)\w*\W{1,3}\d+\.\d+",
            r"\b\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:[.,]\d+)?)?Z?)?",
            &format!(r"\b(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun),? )?(?:{MONTH} +\d\d?|\d\d? {MONTH})\b"),
            r"\b\d\d?:\d\d(?::\d\d)?(?:[.,]\d+)?(?: [AP]M)?(?: [A-Z]{3,4})?(?: 20\d\d)?\b",
            // Seconds since 1970, or finer.
            r"\b1[7-9]\d{8}(?:\d{3}){0,3}(?:\.\d+)?\b",
            r"\b0x[0-9a-f]{10,16}\b",
            r"/(?:sed|cc)[A-Za-z0-9]{6}[.:]",
            r"/tmp/(?:\.?tmp\.?|pytest-of-)[\w.-]+(?:/pytest-\d+)?",
        ]
        .join("|"),
    )
});
/// A commit's name has its time in it.
static COMMITS: LazyLock<Regex> = LazyLock::new(|| pattern(r"\b[0-9a-f]{7,64}\b"));

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is well formed")
}

/// Nothing that was printed is lost.
pub fn without_colours(text: &str) -> String {
    COLOURS.replace_all(text, "").replace("\r\n", "\n")
}

/// Output as a terminal would leave it.
pub fn as_drawn(output: &[u8]) -> String {
    let text = crate::text::escape(output, "\n\t\r\x1b\x07");
    let text = DRAWING.replace_all(&text, "");
    let last_written = |line: &str| line.trim_end_matches('\r').rsplit('\r').next().unwrap_or_default().to_owned();
    crate::text::escape(text.split('\n').map(last_written).collect::<Vec<_>>().join("\n").as_bytes(), "\n\t")
}

/// The lines of `output`, without times, addresses and the names of its session. They are sorted,
/// since what runs in parallel ends in any order.
pub fn essence(output: &[u8], header: &Header, has_commits: bool) -> Vec<String> {
    let text = as_drawn(output);
    let text = if has_commits { COMMITS.replace_all(&text, "<id>") } else { text.into() };
    let mut text = TIMING.replace_all(&text, "<time>").into_owned();
    // The source comes first, since it is often in the home folder, and is the same on both sides.
    for (own, name) in [(&header.source, "<source>"), (&header.image.home, "<home>")] {
        text = text.replace(&*own.lossy(), name);
    }
    // A line of `=` is as long as the time in the middle of it leaves room for.
    let mut lines: Vec<_> = text.split('\n').map(|line| line.trim_matches('=').to_owned()).collect();
    lines.iter_mut().filter(|line| **line == header.session).for_each(|line| *line = "<session>".into());
    lines.sort();
    lines
}
