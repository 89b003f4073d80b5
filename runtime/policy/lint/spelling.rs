//! Rules, patterns and names that are written as some other tool would take them, and the form that works here.

use std::path::{Component, Path};

use crate::policy::{Programs, Rule};

const SHELL_OPERATORS: [&str; 10] = ["|", "||", "&&", "&", ";", ">", ">>", "<", "2>", "2>&1"];
/// Folders of the system that projects often have at their root too.
const ALSO_IN_PROJECTS: [&str; 7] = ["bin", "dev", "lib", "media", "run", "tmp", "var"];

pub fn of_rule(rule: &Rule) -> Option<String> {
    let (text, words) = (rule.text(), rule.words());
    if let Some(inner) = text.strip_prefix("Bash(").and_then(|rest| rest.strip_suffix(')')) {
        return Some(format!("can never match: write the command alone, as \"{}\"", inner.trim_end_matches(":*")));
    }
    if let Some(start) = text.strip_suffix(":*")
        && !text.contains("://")
        && !Programs::known().has_colon_tasks(&words)
    {
        return Some(format!(
            "matches only a word with a colon in it: write \"{start}\", which takes any further arguments"
        ));
    }
    if let Some(word) = words.iter().find(|word| SHELL_OPERATORS.contains(&word.as_str())) {
        return Some(format!("can never match: `{word}` is shell syntax, and a rule sees one program's arguments"));
    }
    if rule.program().contains('=') {
        return Some("can never match: a rule begins with the program, and sees no variables".into());
    }
    // A word in quotes is meant as it stands.
    if text.contains(['"', '\'']) {
        return None;
    }
    if let Some(word) = words.iter().find(|word| is_expanded_by_a_shell(word)) {
        return Some(format!(
            "can never match: a shell would have expanded `{word}`; write what it stands for, or `*`"
        ));
    }
    let is_regex = |word: &&String| {
        word.starts_with('^') || word.ends_with('$') || word.contains('|') || (word.contains('{') && word.contains(','))
    };
    let word = words.iter().find(is_regex)?;
    Some(format!("takes `{word}` as it stands: only `*` and `?` are wildcards, so write a rule for each choice"))
}

/// `written` is a pattern under `[workspace]`.
pub fn of_pattern(written: &str, source: Option<&Path>) -> Option<String> {
    if is_expanded_by_a_shell(written) && !written.starts_with('~') {
        return Some("matches nothing: variables are not expanded; write a path from the source's root".into());
    }
    if is_outside(written, source) {
        return Some(format!(
            "has no effect outside the source, since a pattern is relative to the source's root: \
             for a path in there, write \"./{}\"",
            written.trim_start_matches(['~', '/'])
        ));
    }
    if written.starts_with(char::is_whitespace) {
        return Some(format!("matches only a name that begins with a space: write \"{}\"", written.trim()));
    }
    if written.starts_with('^') || written.ends_with('$') || written.contains("\\.") {
        return Some("looks like a regular expression: write it as in a .gitignore, such as \"*.pem\"".into());
    }
    if written.split('\\').skip(1).any(|rest| rest.starts_with(char::is_alphanumeric)) {
        return Some(format!("has a backslash, which separates nothing: write \"{}\"", written.replace('\\', "/")));
    }
    None
}

pub fn of_variable(name: &str) -> Option<String> {
    if name.contains('=') {
        return Some("is no variable's name: a value belongs in `set` under [env]".into());
    }
    let bare = name.strip_prefix('$')?.trim_matches(['{', '}']);
    Some(format!("is no variable's name: write \"{bare}\""))
}

fn is_expanded_by_a_shell(word: &str) -> bool {
    word == "~" || word.starts_with("~/") || (word.starts_with('$') && word.len() > 1)
}

/// Whether it is an absolute path of this machine that neither leads into the source nor begins a path there.
fn is_outside(written: &str, source: Option<&Path>) -> bool {
    let Ok(pattern) = crate::policy::pattern(written) else { return false };
    let path = Path::new(&pattern);
    if written.starts_with("./") || !path.is_absolute() || source.is_some_and(|source| path.starts_with(source)) {
        return false;
    }
    let mut parts = path.components().skip(1);
    let Some(Component::Normal(first)) = parts.next() else { return false };
    if parts.next().is_none() && ALSO_IN_PROJECTS.iter().any(|name| first == *name) {
        return false;
    }
    written.starts_with('~')
        || (Path::new("/").join(first).is_dir() && !source.is_some_and(|source| source.join(first).exists()))
}
