//! Bytes that are usually text: paths, arguments and output.

use std::borrow::Cow;
use std::ffi::{OsStr, OsString};
use std::fmt::{self, Display, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use serde::de::{self, MapAccess, Visitor};
use serde::ser::SerializeMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// In JSON this is a string, or `{"hex": "…"}` when it isn't UTF-8. It displays with control
/// characters escaped, so it is safe to print on a terminal.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Text(pub Vec<u8>);

impl Text {
    pub fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }

    pub fn lossy(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.0)
    }

    /// Appends a path component. The empty path is the root of a tree.
    pub fn join(&self, name: &[u8]) -> Self {
        Self(if self.0.is_empty() { name.to_vec() } else { [&self.0, &b"/"[..], name].concat() })
    }

    pub fn components(&self) -> impl DoubleEndedIterator<Item = &[u8]> {
        self.0.split(|&byte| byte == b'/').filter(|name| !name.is_empty())
    }

    pub fn file_name(&self) -> &[u8] {
        self.components().next_back().unwrap_or_default()
    }

    /// Whether it is a path that stays beneath wherever it starts.
    pub fn is_plain_relative(&self) -> bool {
        self.split(|&byte| byte == b'/').all(|part| !matches!(part, b"" | b"." | b"..") && !part.contains(&0))
    }

    /// A path as the source's root sees it.
    pub fn within(source: &Path, path: &Path) -> crate::error::Result<Self> {
        let relative: PathBuf = path
            .strip_prefix(source)
            .unwrap_or(path)
            .components()
            .filter(|part| *part != std::path::Component::CurDir)
            .collect();
        match relative.components().all(|part| matches!(part, std::path::Component::Normal(_))) {
            true => Ok(relative.into()),
            false => Err(crate::error::Error::new(format!("{} is not a path inside the source", Text::from(path)))),
        }
    }

    pub fn parent(&self) -> Self {
        self.0[..self.0.iter().rposition(|&byte| byte == b'/').unwrap_or(0)].into()
    }
}

impl std::ops::Deref for Text {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl std::borrow::Borrow<[u8]> for Text {
    fn borrow(&self) -> &[u8] {
        &self.0
    }
}

impl From<&[u8]> for Text {
    fn from(bytes: &[u8]) -> Self {
        Self(bytes.to_vec())
    }
}

impl From<&str> for Text {
    fn from(text: &str) -> Self {
        text.as_bytes().into()
    }
}

impl From<OsString> for Text {
    fn from(text: OsString) -> Self {
        Self(text.into_vec())
    }
}

impl From<&Path> for Text {
    fn from(path: &Path) -> Self {
        path.as_os_str().as_bytes().into()
    }
}

impl From<PathBuf> for Text {
    fn from(path: PathBuf) -> Self {
        path.into_os_string().into()
    }
}

impl Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&escape(&self.0, ""))
    }
}

impl fmt::Debug for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{self}\"")
    }
}

/// Spells out whatever could steer a terminal or reorder a line, except the characters in `keep`.
pub fn escape(bytes: &[u8], keep: &str) -> String {
    let mut shown = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            let reorders = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
            if (c.is_control() || reorders) && !keep.contains(c) {
                shown.extend(c.escape_default());
            } else {
                shown.push(c);
            }
        }
        for byte in chunk.invalid() {
            let _ = write!(shown, "\\x{byte:02x}");
        }
    }
    shown
}

pub fn one_line(text: &str) -> String {
    escape(text.as_bytes(), "")
}

/// The last line of a command's output, to follow a reason.
pub fn last_line(output: &str) -> String {
    output.trim_end().lines().next_back().map(|line| format!(": {:.200}", line.trim())).unwrap_or_default()
}

/// The start and the end of `bytes`, about `most` in all.
pub fn clipped(bytes: &[u8], most: usize) -> String {
    if bytes.len() <= most {
        return String::from_utf8_lossy(bytes).into_owned();
    }
    let [head, tail] = [&bytes[..most / 2], &bytes[bytes.len() - most / 2..]].map(String::from_utf8_lossy);
    format!("{head}\n[pinfold: {} bytes left out]\n{tail}", bytes.len() - most / 2 * 2)
}

/// One word, quoted as a shell would need it.
pub fn quote(word: &[u8]) -> String {
    let shown = escape(word, "");
    let plain = |c: char| c.is_alphanumeric() || "-_./:=@%+,".contains(c);
    if !shown.is_empty() && shown.chars().all(plain) { shown } else { format!("'{}'", shown.replace('\'', r"'\''")) }
}

/// An argv on one line for people to read. A long one loses its middle, since agents put their own command last.
pub fn command_line(argv: &[Text]) -> String {
    const LONGEST: usize = 300;
    const HEAD: usize = 80;
    let clip = |word: &Text| match word.len().checked_sub(8 * LONGEST) {
        Some(middle) => quote(&[&word[..4 * LONGEST], &word[4 * LONGEST + middle..]].concat()),
        None => quote(word),
    };
    let skipped = LONGEST..argv.len().saturating_sub(LONGEST);
    let words: Vec<_> =
        argv.iter().enumerate().filter(|(at, _)| !skipped.contains(at)).map(|(_, word)| clip(word)).collect();
    let line: Vec<char> = words.join(" ").chars().collect();
    match line.len().checked_sub(LONGEST) {
        Some(extra @ 1..) => line[..HEAD].iter().chain(&['…']).chain(&line[HEAD + extra..]).collect(),
        _ => line.into_iter().collect(),
    }
}

/// "1 file", "2 files".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The first few of a list, and how many more there are.
pub fn some_of<T: Display>(items: &[T]) -> String {
    const SHOWN: usize = 5;
    let shown = items.iter().take(SHOWN).map(T::to_string).collect::<Vec<_>>().join(", ");
    if items.len() > SHOWN { format!("{shown} and {} more", items.len() - SHOWN) } else { shown }
}

/// A value's name in JSON, in plain words.
pub fn name_of(value: impl Serialize) -> String {
    serde_json::to_value(value).ok().and_then(|name| Some(name.as_str()?.replace('_', " "))).unwrap_or_default()
}

/// The candidate that a mistyped word most likely meant.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    candidates.into_iter().max_by(|a, b| strsim::jaro_winkler(word, a).total_cmp(&strsim::jaro_winkler(word, b)))
}

impl schemars::JsonSchema for Text {
    fn schema_name() -> Cow<'static, str> {
        "Text".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        let bytes = serde_json::json!({ "type": "object", "properties": { "hex": { "type": "string" } } });
        schemars::json_schema!({ "anyOf": [{ "type": "string" }, bytes] })
    }
}

impl Serialize for Text {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if !serializer.is_human_readable() {
            return serializer.serialize_bytes(&self.0);
        }
        if let Ok(text) = str::from_utf8(&self.0) {
            return serializer.serialize_str(text);
        }
        let mut map = serializer.serialize_map(Some(1))?;
        map.serialize_entry("hex", &hex::encode(&self.0))?;
        map.end()
    }
}

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            deserializer.deserialize_any(TextVisitor)
        } else {
            deserializer.deserialize_bytes(TextVisitor)
        }
    }
}

struct TextVisitor;

impl<'de> Visitor<'de> for TextVisitor {
    type Value = Text;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_str<E>(self, text: &str) -> Result<Text, E> {
        Ok(text.into())
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Text, E> {
        Ok(bytes.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Text, A::Error> {
        match map.next_entry::<String, String>()? {
            Some((key, digits)) if key == "hex" => hex::decode(digits).map(Text).map_err(de::Error::custom),
            _ => Err(de::Error::missing_field("hex")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_that_are_not_utf8_survive_json() {
        for text in [Text::from("naïve"), Text(vec![b'a', 0xff])] {
            let json = serde_json::to_string(&text).unwrap();
            assert_eq!(serde_json::from_str::<Text>(&json).unwrap(), text);
        }
    }

    #[test]
    fn a_command_line_cannot_steer_the_terminal() {
        let argv = ["echo".into(), "\x1b[2J\n".into(), "".into(), "it's".into()];
        assert_eq!(command_line(&argv), r"echo '\u{1b}[2J\n' '' 'it'\''s'");
    }
}
