//! Changes as a patch that `git apply` takes.

use std::io::{self, Read, Write};

use imara_diff::{Algorithm, Diff, Hunk, InternedInput};

use super::{Change, Contents, Entry, Kind};
use crate::text::Text;

const CONTEXT: u32 = 3;
/// Larger files are treated as binary, which is streamed.
pub const LARGEST_TEXT: u64 = 64 << 20;

/// Whether git would call these bytes binary.
pub fn is_binary(bytes: &[u8]) -> bool {
    bytes[..bytes.len().min(8000)].contains(&0)
}

/// Lines added and removed, or `None` for a binary file.
pub fn line_counts(contents: &Contents, change: &Change) -> io::Result<Option<(u32, u32)>> {
    Ok(texts(contents, &change.path, change.before.as_ref(), change.after.as_ref())?.map(|[old, new]| {
        let diff = Diff::compute(Algorithm::Myers, &InternedInput::new(&old[..], &new[..]));
        (diff.count_additions(), diff.count_removals())
    }))
}

/// Writes nothing for what a patch can't say: empty folders, and modes other than "executable".
pub fn write(out: &mut dyn Write, contents: &Contents, change: &Change) -> io::Result<()> {
    let (before, after) = (change.before.as_ref(), change.after.as_ref());
    let is_link = |entry: &Entry| matches!(entry.kind, Kind::Link(_));
    if change.is_folder() {
        Ok(())
    } else if before.zip(after).is_some_and(|(old, new)| is_link(old) != is_link(new)) {
        write_file(out, contents, &change.path, before, None)?;
        write_file(out, contents, &change.path, None, after)
    } else {
        write_file(out, contents, &change.path, before, after)
    }
}

/// For people, in about `most` bytes. Binary files, and what a patch can't say, get a line each.
pub fn for_reading(contents: &Contents, changes: &[Change], most: usize) -> io::Result<String> {
    const LARGEST_READ: u64 = 4 << 20;
    let mut text = String::new();
    for (shown, change) in changes.iter().enumerate() {
        if text.len() >= most {
            text += &format!("[pinfold: {} more files left out]\n", changes.len() - shown);
            break;
        }
        let (before, after, mut patch) = (change.before.as_ref(), change.after.as_ref(), Vec::new());
        let is_small = before.iter().chain(&after).all(|entry| entry.bytes() <= LARGEST_READ);
        let is_text = is_small && texts(contents, &change.path, before, after)?.is_some();
        is_text.then(|| write(&mut patch, contents, change)).transpose()?;
        if patch.is_empty() {
            let side = |entry: Option<&Entry>| {
                entry.map_or("nothing".into(), |entry| format!("{} bytes, mode {:o}", entry.bytes(), entry.mode))
            };
            let what = if is_text || change.is_folder() { "" } else { "binary or large: " };
            writeln!(patch, "diff {}\n{what}was {}; is {}", quoted("", &change.path), side(before), side(after))?;
        }
        text += &crate::text::clipped(crate::text::escape(&patch, "\n\t").as_bytes(), most);
    }
    Ok(text)
}

fn write_file(
    out: &mut dyn Write,
    contents: &Contents,
    path: &Text,
    before: Option<&Entry>,
    after: Option<&Entry>,
) -> io::Result<()> {
    let same_bytes = before.map(|entry| &entry.kind) == after.map(|entry| &entry.kind);
    let modes = (before.map(git_mode), after.map(git_mode));
    if same_bytes && modes.0 == modes.1 {
        return Ok(());
    }
    let (old_name, new_name) = (quoted("a/", path), quoted("b/", path));
    writeln!(out, "diff --git {old_name} {new_name}")?;
    match modes {
        (None, Some(mode)) => writeln!(out, "new file mode {mode}")?,
        (Some(mode), None) => writeln!(out, "deleted file mode {mode}")?,
        (Some(old), Some(new)) if old != new => writeln!(out, "old mode {old}\nnew mode {new}")?,
        _ => {}
    }
    if same_bytes {
        return Ok(());
    }
    let (old_id, new_id) = (git_id(contents, path, before)?, git_id(contents, path, after)?);
    let Some([old, new]) = texts(contents, path, before, after)? else {
        writeln!(out, "index {old_id}..{new_id}\nGIT binary patch")?;
        return [after, before].into_iter().try_for_each(|side| write_literal(out, contents, path, side));
    };
    match modes {
        (Some(old), Some(new)) if old == new => writeln!(out, "index {old_id:.12}..{new_id:.12} {new}")?,
        _ => writeln!(out, "index {old_id:.12}..{new_id:.12}")?,
    }
    if old.is_empty() && new.is_empty() {
        return Ok(());
    }
    // A tab ends a name that has spaces in it.
    let label = |side: Option<&Entry>, name: &str| match side {
        None => "/dev/null".to_owned(),
        Some(_) if name.contains(' ') => format!("{name}\t"),
        Some(_) => name.to_owned(),
    };
    writeln!(out, "--- {}\n+++ {}", label(before, &old_name), label(after, &new_name))?;
    write_hunks(out, &old, &new)
}

/// Both sides, unless either is binary.
fn texts(
    contents: &Contents,
    path: &Text,
    before: Option<&Entry>,
    after: Option<&Entry>,
) -> io::Result<Option<[Vec<u8>; 2]>> {
    if before.iter().chain(&after).any(|entry| entry.folder().is_none() && entry.bytes() > LARGEST_TEXT) {
        return Ok(None);
    }
    let read = |side: Option<&Entry>| side.map_or(Ok(Vec::new()), |entry| contents.read(path, entry));
    Ok(Some([read(before)?, read(after)?]).filter(|sides| !sides.iter().any(|side| is_binary(side))))
}

/// The changed lines, as in a unified diff.
pub fn write_hunks(out: &mut dyn Write, old: &[u8], new: &[u8]) -> io::Result<()> {
    let input = InternedInput::new(old, new);
    let mut diff = Diff::compute(Algorithm::Myers, &input);
    diff.postprocess_lines(&input);
    let hunks: Vec<Hunk> = diff.hunks().collect();
    let lines = |out: &mut dyn Write, sign: u8, side: &[imara_diff::Token], range: std::ops::Range<u32>| {
        side[range.start as usize..range.end as usize].iter().try_for_each(|&token| {
            let line: &[u8] = input.interner[token];
            let ending: &[u8] = if line.ends_with(b"\n") { b"" } else { b"\n\\ No newline at end of file\n" };
            out.write_all(&[&[sign], line, ending].concat())
        })
    };
    for group in hunks.chunk_by(|a, b| b.before.start - a.before.end <= 2 * CONTEXT) {
        let (first, last) = (&group[0], &group[group.len() - 1]);
        let lead = first.before.start.min(CONTEXT);
        let trail = (input.before.len() as u32 - last.before.end).min(CONTEXT);
        let span = |start: u32, end: u32| match end + trail - (start - lead) {
            0 => format!("{start},0"),
            1 => format!("{}", start - lead + 1),
            length => format!("{},{length}", start - lead + 1),
        };
        writeln!(
            out,
            "@@ -{} +{} @@",
            span(first.before.start, last.before.end),
            span(first.after.start, last.after.end)
        )?;
        let mut shown = first.before.start - lead;
        for hunk in group {
            lines(out, b' ', &input.before, shown..hunk.before.start)?;
            lines(out, b'-', &input.before, hunk.before.clone())?;
            lines(out, b'+', &input.after, hunk.after.clone())?;
            shown = hunk.before.end;
        }
        lines(out, b' ', &input.before, shown..shown + trail)?;
    }
    Ok(())
}

/// One side of a binary patch: the whole file, deflated, in lines of git's base 85.
fn write_literal(out: &mut dyn Write, contents: &Contents, path: &Text, side: Option<&Entry>) -> io::Result<()> {
    const DIGITS: &[u8; 85] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
    let (reader, size) = open(contents, path, side)?;
    writeln!(out, "literal {size}")?;
    let mut deflated = io::BufReader::new(flate2::read::ZlibEncoder::new(reader, flate2::Compression::fast()));
    let mut piece = Vec::new();
    while (&mut deflated).take(52).read_to_end(&mut piece)? > 0 {
        // The line starts with its length in bytes, as a letter.
        let mut line = vec![DIGITS[9 + piece.len()]];
        piece.resize(piece.len().next_multiple_of(4), 0);
        for word in piece.as_chunks::<4>().0 {
            let value = u32::from_be_bytes(*word);
            line.extend([4, 3, 2, 1, 0].map(|place| DIGITS[(value / 85u32.pow(place) % 85) as usize]));
        }
        line.push(b'\n');
        out.write_all(&line)?;
        piece.clear();
    }
    writeln!(out)
}

fn open(contents: &Contents, path: &Text, side: Option<&Entry>) -> io::Result<(Box<dyn Read>, u64)> {
    Ok(match side.map(|entry| &entry.kind) {
        Some(Kind::File { blob, size }) => (Box::new(contents.open(path, *blob, *size)?), *size),
        Some(Kind::Link(target)) => (Box::new(io::Cursor::new(target.0.clone())), target.len() as u64),
        _ => (Box::new(io::empty()), 0),
    })
}

/// Git's name for a side's bytes, which it checks before it applies a binary patch.
fn git_id(contents: &Contents, path: &Text, side: Option<&Entry>) -> io::Result<String> {
    if side.is_none() {
        return Ok("0".repeat(40));
    }
    let (mut reader, size) = open(contents, path, side)?;
    let mut hasher = sha1_smol::Sha1::from(format!("blob {size}\0"));
    let mut buffer = [0; 16 << 10];
    loop {
        match reader.read(&mut buffer)? {
            0 => return Ok(hasher.digest().to_string()),
            read => hasher.update(&buffer[..read]),
        }
    }
}

fn git_mode(entry: &Entry) -> &'static str {
    match entry.kind {
        Kind::Link(_) => "120000",
        _ if entry.mode & 0o100 != 0 => "100755",
        _ => "100644",
    }
}

/// A path as git writes it: in C quotes if it has anything unusual in it.
pub fn quoted(prefix: &str, path: &Text) -> String {
    let plain = crate::text::escape(path, "");
    if plain.as_bytes() == &path[..] && !plain.contains(['"', '\\']) {
        return format!("{prefix}{plain}");
    }
    let escaped = path.iter().map(|&byte| match byte {
        b'"' | b'\\' | b'\n' | b'\t' => byte.escape_ascii().to_string(),
        b' '..=b'~' => char::from(byte).to_string(),
        _ => format!("\\{byte:03o}"),
    });
    format!("\"{prefix}{}\"", escaped.collect::<String>())
}
