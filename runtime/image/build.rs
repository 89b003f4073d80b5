//! Builds an image with the local engine, from a built-in definition or a folder.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Seek};
use std::path::Path;

use bollard::query_parameters::BuildImageOptionsBuilder;
use futures_util::StreamExt;

use super::{Images, Progress, Stored, full_name};
use crate::engine::{self, Engine};
use crate::error::{Context, Error, Result};
use ignore::gitignore::{Gitignore, GitignoreBuilder};

const DEFINITIONS: [(&str, &str); 5] = [
    ("base", include_str!("../../images/base.Dockerfile")),
    ("python", include_str!("../../images/python.Dockerfile")),
    ("node", include_str!("../../images/node.Dockerfile")),
    ("rust", include_str!("../../images/rust.Dockerfile")),
    ("worker", include_str!("../../images/worker.Dockerfile")),
];
const BASE: &str = "pinfold-base";

#[derive(Default)]
pub struct BuildOptions {
    pub name: Option<String>,
    /// An image of the engine or of the state folder, or a tar archive of a root file system.
    pub parent: Option<String>,
    /// The engine's network for the build's commands.
    pub network: Option<String>,
}

impl Images {
    /// `what` is a built-in definition's name, or a folder with a Dockerfile.
    pub fn build(&self, what: &str, options: &BuildOptions, progress: Progress) -> Result<Stored> {
        let (engine, definition) = (Engine::find()?, DEFINITIONS.iter().find(|(name, _)| *name == what));
        if definition.is_none() && !Path::new(what).join("Dockerfile").is_file() {
            let known = DEFINITIONS.map(|(name, _)| name).join(", ");
            return Err(Error::new(format!("{what} is neither a folder with a Dockerfile nor one of: {known}")));
        }
        let name = options.name.clone().or(definition.map(|(name, _)| format!("pinfold-{name}")));
        let name = full_name(&name.ok_or_else(|| Error::new("an image that is built from a folder needs a --name"))?)?;
        if definition.is_some() && what != "base" && options.parent.is_none() && engine.image_id(BASE)?.is_none() {
            self.build("base", &BuildOptions { network: options.network.clone(), ..Default::default() }, progress)?;
        }
        let parent = options.parent.as_ref().map(|parent| self.in_engine(&engine, parent, progress)).transpose()?;
        let context = self.archive(|archive| match definition {
            None => append_context(archive, what.as_ref(), "".as_ref(), &ignore_rules(what.as_ref())?),
            Some((_, text)) => {
                let mut header = tar::Header::new_gnu();
                header.set_size(text.len() as u64);
                header.set_mode(0o644);
                archive.append_data(&mut header, "Dockerfile", text.as_bytes())?;
                (what == "worker")
                    .then(|| archive.append_file("pinfold", &mut File::open("/proc/self/exe")?))
                    .transpose()
                    .map(drop)
            }
        })?;
        let arguments: HashMap<_, _> = parent.into_iter().map(|parent| ("PARENT", parent)).collect();
        let request =
            BuildImageOptionsBuilder::new().dockerfile("Dockerfile").t(&name).forcerm(true).buildargs(&arguments);
        let request = request.networkmode(options.network.as_deref().unwrap_or("default")).build();
        let id = engine.run(async |docker| {
            let mut said = std::pin::pin!(docker.build_image(
                request,
                None,
                Some(bollard::body_try_stream(engine::pieces(context)))
            ));
            while let Some(piece) = said.next().await {
                let piece = piece.with_context(|| format!("cannot build {name}"))?;
                piece
                    .stream
                    .or(piece.status)
                    .iter()
                    .flat_map(|text| text.lines())
                    .filter(|line| !line.trim().is_empty())
                    .for_each(progress);
            }
            engine::image_id(docker, &name).await?.ok_or_else(|| Error::new(format!("the engine did not build {name}")))
        })?;
        self.copy_from(&engine, id, &name, progress)
    }

    /// The name by which the engine knows `parent`, once it has been given any that it could not find itself.
    fn in_engine(&self, engine: &Engine, parent: &str, progress: Progress) -> Result<String> {
        let (name, stored) = if Path::new(parent).is_file() {
            let step = || format!("cannot read {parent}");
            let (id, _) =
                File::open(parent).and_then(|file| crate::store::hash_file(&file, u64::MAX)).with_context(step)?;
            (format!("pinfold-parent:{id:.16}"), None)
        } else {
            let Some(stored) = self.stored(parent)?.filter(|stored| stored.engine_id.is_none()) else {
                return Ok(parent.into());
            };
            (format!("pinfold-parent:{:.16}", stored.digest.hex()), Some(stored))
        };
        if engine.image_id(&name)?.is_none() {
            progress(&format!("giving {parent} to the engine"));
            let variables = stored.as_ref().map(Stored::env).transpose()?.unwrap_or_default();
            let escaped =
                |text: &str| text.replace('\\', "\\\\").replace('"', "\\\"").replace('$', "\\$").replace('\n', " ");
            let changes =
                variables.iter().map(|(name, value)| format!("ENV \"{}\"=\"{}\"", escaped(name), escaped(value)));
            let changes = changes.collect::<Vec<_>>().join("\n");
            let file = match stored {
                Some(stored) => self.archive(|archive| append_as_root(archive, &stored.files(), "".as_ref())),
                None => File::open(parent).with_context(|| format!("cannot read {parent}")),
            }?;
            engine.run(async |docker| engine::import(docker, &name, changes, file).await)?;
        }
        Ok(name)
    }

    fn archive(&self, fill: impl FnOnce(&mut tar::Builder<File>) -> io::Result<()>) -> Result<File> {
        let made = self.scratch_file().and_then(|file| {
            let mut archive = tar::Builder::new(file);
            archive.follow_symlinks(false);
            fill(&mut archive)?;
            archive.into_inner().and_then(|mut file| file.rewind().map(|()| file))
        });
        made.context("cannot make an archive for the engine")
    }
}

/// The lines of a `.dockerignore`, each with whether it takes an exception. Its patterns are all from the root.
fn ignore_rules(root: &Path) -> io::Result<Vec<(Gitignore, bool)>> {
    let file = root.join(".dockerignore");
    let text = if file.exists() { std::fs::read_to_string(file)? } else { String::new() };
    let rule = |line: &str| {
        let pattern = line.trim_start_matches('!').trim().trim_start_matches("./").trim_matches('/');
        let matcher = GitignoreBuilder::new("").add_line(None, &format!("/{pattern}")).and_then(|lines| lines.build());
        Ok((matcher.map_err(io::Error::other)?, line.starts_with('!')))
    };
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    lines.filter(|line| !line.is_empty() && !line.starts_with('#')).map(rule).collect()
}

fn append_context(
    archive: &mut tar::Builder<File>,
    root: &Path,
    folder: &Path,
    rules: &[(Gitignore, bool)],
) -> io::Result<()> {
    for entry in std::fs::read_dir(root.join(folder))? {
        let entry = entry?;
        let path = folder.join(entry.file_name());
        let last = rules.iter().rfind(|(matcher, _)| matcher.matched_path_or_any_parents(&path, true).is_ignore());
        let is_sent = last.is_none_or(|(_, is_exception)| *is_exception) || path == Path::new("Dockerfile");
        if is_sent {
            archive.append_path_with_name(entry.path(), &path)?;
        }
        if entry.file_type()?.is_dir() && (is_sent || rules.iter().any(|(_, is_exception)| *is_exception)) {
            append_context(archive, root, &path, rules)?;
        }
    }
    Ok(())
}

fn append_as_root(archive: &mut tar::Builder<File>, root: &Path, folder: &Path) -> io::Result<()> {
    for entry in std::fs::read_dir(root.join(folder))? {
        let (entry, mut header) = (entry?, tar::Header::new_gnu());
        let (path, found) = (folder.join(entry.file_name()), entry.metadata()?);
        header.set_metadata(&found);
        header.set_uid(0);
        header.set_gid(0);
        match entry.path().read_link() {
            Ok(target) => archive.append_link(&mut header, &path, target),
            Err(_) if found.is_dir() => {
                archive.append_data(&mut header, &path, io::empty()).and_then(|()| append_as_root(archive, root, &path))
            }
            Err(_) => archive.append_data(&mut header, &path, File::open(entry.path())?),
        }?;
    }
    Ok(())
}
