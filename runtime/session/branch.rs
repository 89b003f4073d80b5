//! Bringing a session's commits out as a branch of the source's repository.
//!
//! The session controls its own `.git`, configuration included, so git runs on that only inside a
//! container. The host's git gets a pack, and checks it as it would one from a stranger.

use std::fs::File;
use std::io::{Seek, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use super::apply::{Applied, ApplyOptions};
use super::launch::caller;
use super::{CallRequest, Output, Session, StartOptions, Started};
use crate::error::{Context, Error, Result};
use crate::store::{Change, Contents, TreeId};
use crate::text::Text;
use crate::trace::{Apply, Branch, Header, Record};
use crate::workspace::Patterns;
use crate::workspace::git::Repository;

/// Reads the delivered paths on its input, and commits them on top of HEAD if they differ from it.
/// Its arguments are the commit that the session began at, a message, and any commit to take as it is instead.
/// It prints the tip, then a pack.
const PACK: &str = r#"
export GIT_INDEX_FILE=/tmp/index LC_ALL=C
git() { command git -c core.hooksPath=/dev/null -c core.fsmonitor=false -c core.splitIndex=false -c commit.gpgSign=false "$@"; }
git var GIT_COMMITTER_IDENT >/dev/null 2>&1 || export GIT_AUTHOR_NAME=Pinfold GIT_COMMITTER_NAME=Pinfold EMAIL=pinfold@localhost
head=$(git rev-parse -q --verify --end-of-options "${3:-HEAD}^{commit}") || head=
base=$(git rev-parse -q --verify "${1:-none}^{commit}") || base=
git read-tree ${head:---empty}
{
    cat
    if [ "$head" ] && [ "$base" ] && [ -z "$3" ]; then git diff-tree -r -z --name-only --no-renames --ignore-submodules $base $head; fi
} > /tmp/paths
git update-index --force-remove -z --stdin < /tmp/paths
# A path that is gone, is a folder now, or lies behind a link is not listed.
git ls-files -z --others > /tmp/present
sort -zu /tmp/paths > /tmp/once
sort -z /tmp/once /tmp/present > /tmp/both
uniq -zd /tmp/both > /tmp/added
git update-index --add --replace -z --stdin < /tmp/added
tree=$(git write-tree)
tip=$head
if [ -z "$head" ] || [ $tree != $(git rev-parse $head^{tree}) ]; then tip=$(git commit-tree ${head:+-p $head} -m "$2" $tree); fi
echo $tip
printf '%s\n' $tip ${base:+^$base} | git pack-objects --revs --stdout -q
"#;

impl Session {
    /// Makes `branch` hold the session's commits, and one more with what it has not committed.
    /// `start` must name the `pinfold` binary.
    pub fn apply_to_branch(&self, branch: &str, options: &ApplyOptions, start: &StartOptions) -> Result<Applied> {
        self.save(start)?;
        let (header, _pin) = (self.own_header()?, self.home.store().pin().context("cannot lock the store")?);
        let standing = self.finished(&header, self.standing()?, options, false)?;
        let source = header.source.as_path();
        if Repository::at(source).is_none() {
            return Err(Error::new(format!("{} is not a git repository, so it has no branches", header.source))
                .hint("apply without --branch"));
        }
        git(source, &["rev-parse", "--git-dir"], None).context("git can't use the source's repository")?;
        let reference = format!("refs/heads/{branch}");
        if branch.starts_with('-') || git(source, &["check-ref-format", &reference], None).is_err() {
            return Err(Error::new(format!("`{branch}` can't be the name of a branch")));
        }
        let contents = self.contents(&header)?;
        // A task was checked with the work of those that it needs.
        let from = if header.after.is_empty() { header.tree } else { header.base.tree };
        let mut delivery = self.chosen_delivery(&header, from, &standing, options)?;
        let nested = delivery
            .changes
            .extract_if(.., |change| is_in_nested_repository(&contents, standing.tree, change))
            .collect::<Vec<_>>();
        // Work that the branch leaves out still counts as unapplied.
        let mut covered = if nested.is_empty() { standing.tree } else { header.tree };
        delivery.withheld.extend(nested);
        // A branch of that name that the session has moved away from is what is meant.
        let set_aside = self.set_aside(&header, &standing)?.remove(&reference);
        if set_aside.is_some() && header.task.is_some() && !options.force {
            return Err(Error::declined(format!("no check has seen the session's own branch {branch}"))
                .hint("--force brings it anyway"));
        }
        if set_aside.is_some() {
            (delivery, covered) = (Default::default(), header.tree);
        }
        let mut applied =
            Applied { branch: Some(branch.into()), ..self.applied(&header, &contents, &standing, &delivery, options) };
        if options.dry_run {
            return Ok(applied);
        }

        let fetch = |tip: Option<String>| {
            let (commit, pack) =
                self.pack(self.scratch(&header, standing.tree, start)?, &header, tip, &delivery.changes)?;
            git(source, &["index-pack", "--stdin", "--strict"], Some(pack))
                .context("git refused the session's commits")?;
            git(source, &["cat-file", "commit", &commit], None).context("git did not get the session's commit")?;
            Ok::<_, Error>((protected_in(&self.bounded(&header, &standing)?, &commit)?, commit))
        };
        let (mut protected, mut commit) = fetch(set_aside.clone())?;
        if protected.is_some() && set_aside.is_none() && header.commit.is_some() {
            applied.squashed = protected;
            (protected, commit) = fetch(header.commit.clone())?;
        }
        if let Some(path) = protected {
            return Err(Error::declined(format!("the commits change {path}, which is protected"))
                .hint("check the branch out in the session, or apply without --branch"));
        }
        if let Ok(old) = git(source, &["rev-parse", "-q", "--verify", &reference], None) {
            let is_ours = standing.branches.iter().any(|(last, _)| last.name == branch && last.commit == old);
            if !options.force && !is_ours && git(source, &["merge-base", "--is-ancestor", &old, &commit], None).is_err()
            {
                return Err(Error::declined(format!("the branch {branch} already has other commits"))
                    .hint("choose another name, or replace it with --force"));
            }
        }
        // Git refuses to move a branch that is checked out.
        git(source, &["branch", "--force", "--no-track", branch, &commit], None)
            .with_context(|| format!("cannot make the branch {branch}"))?;
        applied.commit = Some(commit.clone());
        let (caller, branch) = (caller(&options.via), Some(Branch { name: branch.into(), commit }));
        self.amend(Record::Apply(Apply {
            caller,
            step: standing.step,
            tree: covered,
            branch,
            forced: options.force,
            changes: applied.changes.clone(),
        }))?;
        Ok(applied)
    }

    /// Runs [`PACK`] in a scratch session, and removes that.
    fn pack(
        &self,
        mut scratch: Started,
        header: &Header,
        tip: Option<String>,
        changes: &[Change],
    ) -> Result<(String, File)> {
        let message = format!("Uncommitted work from the Pinfold session {}", self.name);
        let argv = [
            "sh",
            "-ec",
            PACK,
            "sh",
            header.commit.as_deref().unwrap_or_default(),
            &message,
            tip.as_deref().unwrap_or_default(),
        ];
        let request = CallRequest { cwd: Some(header.source.clone()), stream: true, ..CallRequest::exec(argv) };
        let paths: Vec<u8> = changes
            .iter()
            .filter(|change| !change.is_folder())
            .flat_map(|change| change.path.iter().chain(&[0]))
            .copied()
            .collect();
        let mut file = tempfile::tempfile_in(self.home.root()).context("cannot make a file for the pack")?;
        let (mut errors, mut written) = (Vec::new(), Ok(()));
        let answer = scratch.client.call_with(request, &paths, |event| match event {
            super::Event::Output(Output::Stdout, bytes) if written.is_ok() => written = file.write_all(&bytes),
            super::Event::Output(Output::Stderr, bytes) if errors.len() < 4096 => errors.extend(bytes),
            _ => {}
        });
        scratch.session.remove(true)?;
        if answer?.ending.failed() {
            return Err(Error::new(format!(
                "git could not pack the session's commits: {}",
                String::from_utf8_lossy(&errors).trim()
            )));
        }
        let mut start = [0; 65];
        written
            .and_then(|()| std::os::unix::fs::FileExt::read_at(&file, &mut start, 0))
            .context("cannot keep the pack")?;
        let commit: String =
            start.iter().take_while(|byte| byte.is_ascii_hexdigit()).map(|&byte| char::from(byte)).collect();
        if !matches!(commit.len(), 40 | 64) {
            return Err(Error::new("git did not name the session's commit"));
        }
        file.seek(std::io::SeekFrom::Start(commit.len() as u64 + 1)).context("cannot read the pack")?;
        Ok((commit, file))
    }
}

/// A protected path that any of the session's commits changes.
fn protected_in(header: &Header, tip: &str) -> Result<Option<Text>> {
    let source = header.source.as_path();
    let patterns =
        Patterns::new(&header.policy.workspace.protect, source).context("cannot use the protected patterns")?;
    if patterns.is_empty() {
        return Ok(None);
    }
    let range = header.commit.as_ref().map_or(tip.into(), |base| format!("{base}..{tip}"));
    let changed = git(
        source,
        &["log", "-m", "--root", "--no-renames", "--no-show-signature", "--name-only", "-z", "--format=", &range, "--"],
        None,
    )?;
    let features = header.task.as_ref().and_then(|task| task.features_path(source));
    Ok(changed
        .split('\0')
        .map(Text::from)
        .find(|path| path.is_plain_relative() && patterns.cover(path, false) && Some(path) != features.as_ref()))
}

/// A submodule's files are in its own repository, not in a branch of this one.
fn is_in_nested_repository(contents: &Contents, tree: TreeId, change: &Change) -> bool {
    let has_git = |root: &_, folder: &Path| {
        contents.store.lookup(root, &Text::from(folder).join(b".git")).is_ok_and(|found| found.is_some())
    };
    let roots: Vec<_> = contents.store.root_of(tree).into_iter().chain([contents.base.clone()]).collect();
    let mut folders = change.path.as_path().ancestors().skip(1).filter(|folder| !folder.as_os_str().is_empty());
    folders.any(|folder| roots.iter().any(|root| has_git(root, folder)))
}

/// Runs the host's git in the user's own repository.
fn git(source: &Path, args: &[&str], input: Option<File>) -> Result<String> {
    let mut command = Command::new("git");
    for variable in ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY"] {
        command.env_remove(variable);
    }
    let output = command
        .current_dir(source)
        .args(args)
        .stdin(input.map_or(Stdio::null(), Stdio::from))
        .output()
        .context("cannot run git")?;
    let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(Error::new(text(&output.stderr))) }
}
