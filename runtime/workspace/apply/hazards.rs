//! Changes that deserve a look before they reach the host, because something there may run them unasked.

use std::path::{Component, Path};

use serde::Serialize;

use crate::policy::glob_matches;
use crate::store::{Change, Kind};
use crate::text::Text;

/// Globs of a path from any folder down.
const RUN_BY: [(&str, &[&str]); 5] = [
    (
        "git may run it, or what it names",
        &[
            ".githooks/*",
            ".husky/*",
            ".pre-commit-config.yaml",
            "lefthook.y*ml",
            ".lefthook*",
            ".gitattributes",
            ".gitmodules",
            "HEAD",
        ],
    ),
    ("a shell may run it on entering the folder", &[".envrc", "mise.toml", ".mise.toml", ".autoenv*"]),
    (
        "an editor or a coding agent may run it",
        &[
            ".vscode/*.json",
            "*.code-workspace",
            ".idea/*.xml",
            ".devcontainer/*",
            ".devcontainer.json",
            ".zed/*",
            ".exrc",
            ".nvim.lua",
            ".dir-locals.el",
            ".claude/settings*",
            ".claude/hooks/*",
            ".codex/*",
            ".cursor/*.json",
            ".mcp.json",
        ],
    ),
    (
        "CI runs it",
        &[
            ".github/workflows/*",
            ".github/actions/*",
            ".gitlab-ci.yml",
            ".circleci/*",
            ".buildkite/*",
            ".ci/*",
            "Jenkinsfile",
            ".travis.yml",
            "azure-pipelines.yml",
            "bitbucket-pipelines.yml",
            ".woodpecker*",
            ".forgejo/workflows/*",
        ],
    ),
    (
        "it changes what a package manager runs",
        &[".cargo/config*", ".npmrc", ".yarnrc*", ".pnpmfile.cjs", "*.pth", "sitecustomize.py"],
    ),
];

#[derive(Debug, Clone, Serialize)]
pub struct Hazard {
    pub path: Text,
    pub reason: String,
}

/// `hooks` is where the source's own git configuration keeps its hooks, if that is inside it.
pub fn hazards(source: &Path, hooks: Option<&Path>, changes: &[Change]) -> Vec<Hazard> {
    let hazard = |change: &Change| {
        let (entry, path) = (change.after.as_ref().filter(|entry| entry.folder().is_none())?, &change.path);
        let reason = match &entry.kind {
            Kind::Link(target) if may_leave(source, path, target.as_path()) => {
                format!("it is a link that leads out of the source, to {target}")
            }
            _ if hooks.is_some_and(|hooks| path.as_path().starts_with(hooks)) => RUN_BY[0].0.into(),
            _ if path.parent().file_name() == b"hooks" && entry.mode & 0o100 != 0 => "it looks like a hook".into(),
            _ => run_by(&path.lossy())?.into(),
        };
        Some(Hazard { path: path.clone(), reason })
    };
    changes.iter().filter_map(hazard).collect()
}

fn run_by(path: &str) -> Option<&'static str> {
    let tails = || [path].into_iter().chain(path.match_indices('/').map(|(at, _)| &path[at + 1..]));
    RUN_BY
        .iter()
        .find(|(_, globs)| globs.iter().any(|glob| tails().any(|tail| glob_matches(glob, tail))))
        .map(|(reason, _)| *reason)
}

fn may_leave(source: &Path, link: &Text, target: &Path) -> bool {
    let (depth, target) = match target.strip_prefix(source) {
        Ok(inside) => (0, inside),
        Err(_) => (link.components().count() - 1, target),
    };
    let climbs = target
        .components()
        .take_while(|part| !matches!(part, Component::Normal(_)))
        .filter(|part| *part == Component::ParentDir)
        .count();
    // After a name, which could be another link, `..` can lead anywhere.
    target.is_absolute()
        || climbs > depth
        || target.components().filter(|part| *part == Component::ParentDir).count() > climbs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_that_may_leave_the_source_are_told_from_those_that_stay() {
        let leaves = |target: &str| may_leave("/src".as_ref(), &"a/link".into(), target.as_ref());
        assert!(["/etc/passwd", "../../x", "b/../../..", "/src/../x"].into_iter().all(leaves));
        assert!(!["b", "../b", "./b/c", "/src/b"].into_iter().any(leaves));
    }
}
