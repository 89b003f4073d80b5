//! Printing. Recorded text is escaped on its way to a terminal.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::path::Path;

use serde::Serialize;

use crate::error::{Context, Error, Result};
use crate::policy::{Denial, Span};
use crate::text::Text;
use crate::text::escape;
pub use crate::text::one_line;

/// More refusals than this are left to `pinfold show`.
const MOST_DENIALS: usize = 10;

/// Standard output, buffered. When the reader goes away, as `head` does, the command ends quietly.
pub struct Out(io::BufWriter<io::StdoutLock<'static>>);

impl Out {
    pub fn new() -> Self {
        Self(io::BufWriter::new(io::stdout().lock()))
    }

    pub fn line(&mut self, text: impl Display) {
        self.raw(format!("{}\n", escape(text.to_string().as_bytes(), "\n\t")).as_bytes());
    }

    pub fn field(&mut self, name: &str, value: impl Display) {
        self.line(format_args!("{:<12}{value}", format!("{name}:")));
    }

    pub fn json(&mut self, value: &impl Serialize) {
        let written =
            serde_json::to_writer(&mut self.0, value).map_err(io::Error::from).and_then(|()| self.0.write_all(b"\n"));
        check(written);
    }

    /// A program's output or a file's content: exact in a pipe, and inert on a terminal.
    pub fn content(&mut self, bytes: &[u8]) {
        if self.0.get_ref().is_terminal() { self.raw(inert(bytes).as_bytes()) } else { self.raw(bytes) }
    }

    /// Rows in aligned columns.
    pub fn table(&mut self, rows: &[Vec<String>]) {
        let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        let widths: Vec<_> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
        for row in rows {
            let cells: Vec<_> = row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:<width$}")).collect();
            self.line(cells.join("  ").trim_end());
        }
    }

    fn raw(&mut self, bytes: &[u8]) {
        check(self.0.write_all(bytes));
    }
}

impl Write for Out {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.content(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

impl Drop for Out {
    fn drop(&mut self) {
        check(self.0.flush());
    }
}

fn check(written: io::Result<()>) {
    match written {
        Ok(()) => {}
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => crate::sys::process::exit(128 + libc::SIGPIPE),
        Err(error) => {
            note(format_args!("cannot write the output: {error}"));
            crate::sys::process::exit(super::FAILED.into());
        }
    }
}

/// Writes a file that only its owner can read. One that is there already stays until the new one is whole.
pub fn write_whole<T>(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<T>) -> Result<T> {
    let step = || format!("cannot write {}", Text::from(path));
    let fill = |file: &std::fs::File| {
        let mut out = io::BufWriter::new(file);
        write(&mut out).and_then(|value| out.flush().with_context(step).map(|()| value))
    };
    // A pipe or a device is written to, not replaced.
    if path.metadata().is_ok_and(|found| !found.is_file()) || path.is_symlink() {
        return fill(&std::fs::File::create(path).with_context(step)?);
    }
    let draft = tempfile::NamedTempFile::new_in(path.with_file_name(".")).with_context(step)?;
    fill(draft.as_file()).and_then(|value| draft.persist(path).with_context(step).map(|_| value))
}

pub fn inert(bytes: &[u8]) -> String {
    escape(bytes, "\n\t").replace("\\r\n", "\n")
}

/// A message for people, on standard error.
pub fn note(text: impl Display) {
    let _ = io::stderr().write_all(format!("pinfold: {}\n", escape(text.to_string().as_bytes(), "\n")).as_bytes());
}

pub fn error(error: &Error, json: bool) {
    note(format_args!("{error}{}", error.hint.as_ref().map(|hint| format!("\n  hint: {hint}")).unwrap_or_default()));
    if json {
        Out::new().json(&serde_json::json!({ "error": error }));
    }
}

pub fn denials(session: &str, denials: &[Denial]) {
    let mut distinct: Vec<&Denial> = Vec::new();
    for denial in denials {
        if !distinct.contains(&denial) {
            distinct.push(denial);
        }
    }
    distinct.iter().take(MOST_DENIALS).for_each(note);
    if distinct.len() > MOST_DENIALS {
        note(format_args!("and {} more refusals; `pinfold log {session}` lists them", distinct.len() - MOST_DENIALS));
    }
}

pub fn describe_duration(millis: f64) -> String {
    match millis {
        ..1000.0 => format!("{millis:.0}ms"),
        ..60_000.0 => format!("{:.1}s", millis / 1000.0),
        _ => Span::from_millis(millis as u64).to_string(),
    }
}

/// A recorded time, to the second.
pub fn describe_time(time: &str) -> String {
    format!("{}Z", time.split(['.', 'Z']).next().unwrap_or_default())
}
