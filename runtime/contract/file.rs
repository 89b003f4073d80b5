//! Reads a task file, and refuses one that could not be carried out.

use std::collections::{HashMap, HashSet};
use std::path::{Component, Path};

use serde::Deserialize;

use super::{Bound, Contract};
use crate::error::{Context, Error, Result};
use crate::policy::{self, At, Document, Policy, Size};
use crate::text::{Text, nearest, some_of};

/// Each task gets a copy of the defaults, so a small file could otherwise stand for gigabytes.
const LARGEST_DEFAULTS: Size = Size(64 << 20);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct TaskFile<T> {
    defaults: T,
    task: Vec<At<T>>,
}

/// The tasks, each after those that it needs and otherwise in the file's order.
pub fn load(path: &Path) -> Result<Vec<Contract>> {
    let name = Text::from(path).to_string();
    let text = policy::read_file(path).with_context(|| format!("cannot read the task file {name}"))?;
    let (document, absolute) =
        (Document::new(&name, &text), std::path::absolute(path).context("cannot find the task file")?);
    // First with its types, for errors that name a line.
    document.parse::<TaskFile<Contract>>()?;
    let (file, mut ids) = (document.parse::<TaskFile<toml::Table>>()?, HashSet::new());
    policy::check_count(file.task.len(), "tasks").context(&name)?;
    let defaults_bytes = serde_json::to_vec(&file.defaults).context(&name)?.len();
    if (defaults_bytes * file.task.len()) as u64 > LARGEST_DEFAULTS.0 {
        return Err(Error::new(format!(
            "{name}: a copy of [defaults] for each task comes to more than {LARGEST_DEFAULTS}"
        )));
    }
    let mut tasks = Vec::new();
    for written in &file.task {
        let table: toml::Table = file.defaults.clone().into_iter().chain(toml::Table::clone(written)).collect();
        let task = table
            .try_into()
            .map_err(|error| error.to_string())
            .and_then(|task| resolve(task, absolute.parent().unwrap_or(&absolute)));
        let task = task.map_err(|why| document.error(written, why))?;
        if !ids.insert(task.id.clone()) {
            return Err(document.error(written, format!("the id `{}` is used twice", task.id)));
        }
        tasks.push(task);
    }
    for (task, written) in tasks.iter().zip(&file.task) {
        if let Some(need) = task.needs.iter().find(|need| !ids.contains(*need)) {
            let guess = nearest(need, ids.iter().map(String::as_str)).unwrap_or_default();
            return Err(document.error(
                written,
                format!("`{}` needs `{need}`, which is no task here; the nearest is `{guess}`", task.id),
            ));
        }
    }
    if tasks.is_empty() {
        return Err(Error::new(format!("{name} has no [[task]]")));
    }
    in_order(tasks).map_err(|cycle| {
        Error::new(format!("{name}: these tasks need one another in a cycle, or need such a task: {}", some_of(&cycle)))
    })
}

fn resolve(mut task: Contract, folder: &Path) -> Result<Contract, String> {
    if task.id.is_empty() {
        return Err("a task needs an `id`".into());
    }
    let dir = folder
        .join(&task.dir)
        .canonicalize()
        .map_err(|error| format!("cannot use the folder `{}`: {error}", task.dir))?;
    task.dir = dir.into_os_string().into_string().map_err(|_| "the folder's path is not UTF-8")?;
    if task.policy.is_empty() {
        task.policy = "default".into();
    } else if !Policy::is_built_in(&task.policy) {
        task.policy = folder.join(&task.policy).to_string_lossy().into_owned();
    }
    let artifacts: usize = task.check.iter().map(|check| check.artifacts.len()).sum();
    let patterns = task.scope.iter().flatten().count() + task.protect.len() + task.harness.len() + artifacts;
    policy::check_count(patterns, "patterns")?;
    for pattern in task
        .scope
        .iter_mut()
        .flatten()
        .chain(&mut task.protect)
        .chain(task.check.iter_mut().flat_map(|check| &mut check.artifacts))
    {
        *pattern = policy::pattern(pattern)?;
    }
    for written in &mut task.harness {
        *written = match written.strip_prefix('!') {
            Some(rest) => format!("!{}", policy::pattern(rest)?),
            None => policy::pattern(written)?,
        };
    }
    if task
        .features
        .iter()
        .flat_map(|path| Path::new(path).components())
        .any(|part| !matches!(part, Component::Normal(_) | Component::CurDir))
    {
        return Err("`features` must be a path inside the task's folder".into());
    }
    if task.attempts == Some(0) || task.check.iter().any(|check| check.repeat == Some(0)) {
        return Err("`attempts` and `repeat` must be at least 1".into());
    }
    for names in [task.leases.iter().collect::<Vec<_>>(), task.check.iter().map(|check| &check.name).collect()] {
        let mut seen = HashSet::new();
        if let Some(name) = names.into_iter().find(|name| !seen.insert(*name)) {
            return Err(format!("`{name}` is named twice"));
        }
    }
    for check in &task.check {
        if matches!((&check.min, &check.max), (Some(Bound::Absolute(least)), Some(Bound::Absolute(most))) if least > most)
        {
            return Err(format!("the check `{}` can never pass: its `min` is above its `max`", check.name));
        }
        if check.run.trim().is_empty() {
            return Err(format!("the check `{}` has nothing to run", check.name));
        }
        if check
            .min
            .iter()
            .chain(&check.max)
            .any(|bound| !matches!(bound, Bound::Absolute(number) if number.is_finite()) && bound.share().is_none())
        {
            return Err(format!(
                "the check `{}`: `min` and `max` take a number, or a share of step 0's such as \"110%\"",
                check.name
            ));
        }
    }
    Ok(task)
}

fn in_order(tasks: Vec<Contract>) -> Result<Vec<Contract>, Vec<String>> {
    let mut unmet: Vec<_> = tasks.iter().map(|task| task.needs.len()).collect();
    let mut needed_by: HashMap<&str, Vec<usize>> = HashMap::new();
    tasks
        .iter()
        .enumerate()
        .for_each(|(at, task)| task.needs.iter().for_each(|need| needed_by.entry(need).or_default().push(at)));
    let mut ready: std::collections::BTreeSet<_> = (0..tasks.len()).filter(|&at| unmet[at] == 0).collect();
    let mut ordered = Vec::new();
    while let Some(at) = ready.pop_first() {
        ordered.push(tasks[at].clone());
        for &later in needed_by.get(tasks[at].id.as_str()).into_iter().flatten() {
            unmet[later] -= 1;
            ready.extend((unmet[later] == 0).then_some(later));
        }
    }
    let stuck: Vec<_> =
        tasks.iter().zip(unmet).filter(|(_, unmet)| *unmet > 0).map(|(task, _)| task.id.clone()).collect();
    if stuck.is_empty() { Ok(ordered) } else { Err(stuck) }
}
