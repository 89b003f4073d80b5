//! Git's configuration files, line by line.

use std::path::Path;

pub struct Setting<'a> {
    /// The whole line, with its ending.
    line: &'a str,
    /// What is between the brackets of the last heading.
    section: &'a str,
    key: &'a str,
    pub value: &'a str,
}

impl Setting<'_> {
    pub fn is(&self, section: &str, key: &str) -> bool {
        let name = self.section.split(' ').next().unwrap_or_default();
        name.eq_ignore_ascii_case(section) && self.key.eq_ignore_ascii_case(key)
    }
}

/// One item for each line. Headings and comments have no key.
pub fn settings(text: &str) -> impl Iterator<Item = Setting<'_>> {
    let mut section = "";
    text.split_inclusive('\n').map(move |line| {
        if let Some((heading, _)) = line.trim().strip_prefix('[').and_then(|rest| rest.rsplit_once(']')) {
            section = heading;
            return Setting { line, section, key: "", value: "" };
        }
        let (key, value) = line.split_once('=').unwrap_or_default();
        Setting { line, section, key: key.trim(), value: value.trim() }
    })
}

/// A repository's configuration without the tokens that CI systems and clone commands leave in it.
/// A `moved` git folder also forgets where its working folder was.
pub fn scrub(text: &str, moved: bool) -> String {
    let is_dropped = |setting: &Setting| {
        setting.is("http", "extraheader")
            || setting.is("credential", "helper")
            || (moved && (setting.is("core", "worktree") || setting.is("core", "bare")))
    };
    settings(text).filter(|setting| !is_dropped(setting)).map(|setting| without_login(setting.line)).collect()
}

/// A token can be the user name as well as the password.
fn without_login(line: &str) -> String {
    let scrubbed = ["https://", "http://"].into_iter().find_map(|scheme| {
        let (before, address) = line.split_once(scheme)?;
        let login = address.split(['/', ' ']).next()?.rfind('@')?;
        Some(format!("{before}{scheme}{}", &address[login + 1..]))
    });
    scrubbed.unwrap_or_else(|| line.to_owned())
}

/// A configuration file with only the user's name and e-mail, as git would find them for `source`.
pub fn identity(home: &Path, source: &Path) -> String {
    let mut identity = String::from("[user]\n");
    let xdg = std::env::var_os("XDG_CONFIG_HOME").map_or(home.join(".config"), Into::into).join("git/config");
    for file in [xdg, std::env::var_os("GIT_CONFIG_GLOBAL").map_or(home.join(".gitconfig"), Into::into)] {
        add_identity(&file, home, source, 0, &mut identity);
    }
    identity
}

fn add_identity(file: &Path, home: &Path, source: &Path, depth: usize, identity: &mut String) {
    let expand = |path: &str| path.strip_prefix("~/").map_or(file.with_file_name(path), |rest| home.join(rest));
    for setting in settings(&std::fs::read_to_string(file).unwrap_or_default()) {
        let covers_source = || {
            let folder = setting.section.split_once("\"gitdir:").map(|(_, rest)| rest.trim_end_matches(['"', '*']));
            folder.is_some_and(|folder| source.join(".git").starts_with(expand(folder)))
        };
        if setting.is("user", "name") || setting.is("user", "email") {
            identity.push_str(&format!("\t{} = {}\n", setting.key, setting.value));
        } else if depth < 8 && (setting.is("include", "path") || (setting.is("includeIf", "path") && covers_source())) {
            add_identity(&expand(setting.value.trim_matches('"')), home, source, depth + 1, identity);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_are_scrubbed_and_the_rest_is_kept() {
        let config = "[remote \"origin\"]\n\turl = https://ci:s3cret@example.com/a@b.git\n\
                      [http \"https://example.com/\"]\n\textraheader = AUTHORIZATION: basic s3cret\n[core]\n\tbare = false\n";
        let expected = "[remote \"origin\"]\n\turl = https://example.com/a@b.git\n\
                        [http \"https://example.com/\"]\n[core]\n\tbare = false\n";
        assert_eq!(scrub(config, false), expected);
    }
}
