//! Works out what an exec would run: the file, its interpreters, and the program behind a loader.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::{self, Read};

use rustix::io::Errno;

use super::catalog::is_wholly_in_image;
use super::identify::Identifier;
use super::locate::{FileId, Located};
use crate::guest::protocol::LARGEST_SCRIPT;
use crate::guest::task::{PathAt, Task};
use crate::policy::{Program, Programs};
use crate::store::{Id, Time};
use crate::text::Text;
use crate::trace::Script;

/// How much of a file the kernel reads to find its interpreter.
const HEAD: usize = 256;
const MOST_INTERPRETERS: usize = 5;
/// Options of the dynamic loader that take a value.
const LOADER_OPTIONS: [&[u8]; 7] = [
    b"--argv0",
    b"--audit",
    b"--glibc-hwcaps-mask",
    b"--glibc-hwcaps-prepend",
    b"--inhibit-rpath",
    b"--library-path",
    b"--preload",
];

pub struct Request {
    pub at: PathAt,
    pub argv: Vec<Text>,
}

#[derive(Default)]
pub struct Attempt {
    pub exe: Text,
    pub interpreter: Option<Text>,
    /// Each of these must be allowed.
    pub programs: Vec<Program>,
    /// These need no rule of their own, but must not be denied.
    pub bystanders: Vec<Program>,
    pub script: Option<(Script, Vec<u8>)>,
    /// The file that was named.
    pub file: Option<FileId>,
    /// `None` if the kernel would not know how to run it.
    pub expected: Option<Expected>,
    /// Why it can't be judged.
    pub unknowable: Option<&'static str>,
}

/// What the process must look like after the exec, if nothing was swapped meanwhile.
#[derive(PartialEq)]
pub struct Expected {
    pub exe: FileId,
    pub original: Option<FileId>,
    pub argv: Vec<Text>,
}

#[derive(Clone)]
struct Opened {
    path: Text,
    /// `None` if the file can't be read.
    head: Option<Vec<u8>>,
}

/// What is known of the image's programs, by file, time of change and name.
#[derive(Default)]
pub struct OpenedFiles(RefCell<HashMap<(FileId, Time, String), Opened>>);

impl OpenedFiles {
    fn get(&self, file: &Located) -> io::Result<Opened> {
        let key = file.names.last().map(|name| (file.id, file.changed, name.clone()));
        if let Some(known) = key.as_ref().and_then(|key| self.0.borrow().get(key).cloned()) {
            return Ok(known);
        }
        if !file.is_executable() {
            return Err(Errno::ACCESS.into());
        }
        let opened = Opened { path: file.path()?, head: read_start(file, HEAD as u64).ok() };
        self.0.borrow_mut().extend(key.map(|key| (key, opened.clone())));
        Ok(opened)
    }
}

impl Attempt {
    /// An error is what the exec itself would fail with, and is no attempt at all.
    pub fn examine(identifier: &Identifier, opened: &OpenedFiles, task: &Task, request: &Request) -> io::Result<Self> {
        let mut attempt = Self::default();
        let mut file = identifier.locator.locate(task, &request.at)?;
        let (mut argv, mut name) = (request.argv.clone(), name_for_interpreter(&request.at));
        for depth in 0..=MOST_INTERPRETERS {
            let Opened { path, head } = opened.get(&file)?;
            if depth == 0 {
                (attempt.exe, attempt.file) = (path.clone(), Some(file.id));
            } else {
                attempt.interpreter = Some(path.clone());
            }
            let Some(head) = head else {
                attempt.unknowable = Some("the program can't be read, so it can't be checked");
                return Ok(attempt);
            };
            let identity = identifier.identify(&file, &path, &argv)?;
            if let Some(line) = interpreter_line(&head) {
                attempt.record_script(&file, path)?;
                attempt.programs.push(identity.program);
                let interpreter = PathAt { folder: libc::AT_FDCWD, path: line[0].clone() };
                file = identifier.locator.locate(task, &interpreter)?;
                argv.splice(..1, line.into_iter().chain([name]));
                name = interpreter.path;
                continue;
            }
            if head.starts_with(b"\x7fELF") {
                attempt.expected = Some(Expected { exe: file.id, original: identity.original, argv: argv.clone() });
            }
            attempt.add_binary(identifier, task, identity.program, &argv, depth > 0)?;
            return Ok(attempt);
        }
        Err(Errno::LOOP.into())
    }

    pub fn everyone(&self) -> impl Iterator<Item = &Program> + Clone {
        self.programs.iter().chain(&self.bystanders)
    }

    fn add_binary(
        &mut self,
        identifier: &Identifier,
        task: &Task,
        program: Program,
        argv: &[Text],
        interprets: bool,
    ) -> io::Result<()> {
        let known = Programs::known();
        let is = |test: &dyn Fn(&str) -> bool| program.forms.iter().any(|form| test(&form.name));
        if is(&|name| known.is_loader(name))
            && let Some((target, argv)) = loader_target(argv)
        {
            self.bystanders.push(program);
            return self.add_loaded(identifier, task, target, &argv);
        }
        // In `#!/usr/bin/env bash`, what `env` starts is checked in its turn.
        if interprets && is(&|name| name == "env") {
            self.bystanders.push(program);
            return Ok(());
        }
        if !interprets
            && is(&|name| known.is_interpreter(name))
            && let Some((at, script)) = script_operands(argv).find_map(|at| {
                let script =
                    identifier.locator.locate(task, &PathAt { folder: libc::AT_FDCWD, path: argv[at].clone() });
                Some((at, script.ok()?))
            })
            && script.path().is_ok_and(|path| !path.as_path().starts_with("/proc"))
        {
            self.bystanders.push(identifier.identify(&script, &script.path()?, &argv[at..])?.program);
            // The interpreter will say so itself if it can't be read.
            let _ = self.record_script(&script, script.path()?);
        }
        self.programs.push(program);
        Ok(())
    }

    fn add_loaded(&mut self, identifier: &Identifier, task: &Task, target: Text, argv: &[Text]) -> io::Result<()> {
        let located = identifier.locator.locate(task, &PathAt { folder: libc::AT_FDCWD, path: target.clone() });
        let (true, Ok(file)) = (target.contains(&b'/'), located) else {
            self.unknowable = Some("the dynamic loader was not given the path of a program");
            return Ok(());
        };
        self.interpreter = Some(std::mem::replace(&mut self.exe, file.path()?));
        self.programs.push(identifier.identify(&file, &self.exe, argv)?.program);
        // The loader opens the path only after this check, so a path that the session can
        // redirect is as good as a program that it can write.
        let is_fixed = ["/usr/", "/bin/", "/sbin/", "/lib"].iter().any(|start| target.starts_with(start.as_bytes()))
            && target.components().all(|part| part != b"..")
            && is_wholly_in_image(&file);
        if !is_fixed {
            self.programs.push(Program { path: target.to_string(), writable: true, ..Program::default() });
        }
        Ok(())
    }

    fn record_script(&mut self, file: &Located, path: Text) -> io::Result<()> {
        if !file.in_image && self.script.is_none() {
            let content = read_start(file, LARGEST_SCRIPT)?;
            self.script = Some((Script { path, blob: Id::of(&content), size: file.size }, content));
        }
        Ok(())
    }
}

fn read_start(file: &Located, most: u64) -> io::Result<Vec<u8>> {
    let mut start = Vec::with_capacity(file.size.min(most) as usize);
    file.open()?.take(most).read_to_end(&mut start)?;
    Ok(start)
}

/// How the kernel names a script to its interpreter.
fn name_for_interpreter(at: &PathAt) -> Text {
    if at.folder == libc::AT_FDCWD || at.path.starts_with(b"/") {
        return at.path.clone();
    }
    let folder = Text(format!("/dev/fd/{}", at.folder).into());
    if at.path.is_empty() { folder } else { folder.join(&at.path) }
}

/// The interpreter and its one optional argument, read as the kernel reads them.
fn interpreter_line(head: &[u8]) -> Option<Vec<Text>> {
    let is_blank = |byte: &u8| matches!(byte, b' ' | b'\t');
    let trim_start = |text: &[u8]| Text::from(&text[text.iter().take_while(|byte| is_blank(byte)).count()..]);
    let line =
        head[..head.len().min(HEAD - 1)].strip_prefix(b"#!")?.split(|&byte| byte == b'\n' || byte == 0).next()?;
    let line = trim_start(&line[..line.len() - line.iter().rev().take_while(|byte| is_blank(byte)).count()]);
    let mut words = line.splitn(2, is_blank).map(trim_start);
    let interpreter = words.next().filter(|interpreter| !interpreter.is_empty())?;
    Some([interpreter].into_iter().chain(words).collect())
}

/// The program that a dynamic loader is asked to run, and the arguments that it will see.
fn loader_target(argv: &[Text]) -> Option<(Text, Vec<Text>)> {
    let (mut at, mut argv0) = (1, None);
    while argv.get(at)?.starts_with(b"--") && &argv[at][..] != b"--" {
        if &argv[at][..] == b"--argv0" {
            argv0 = argv.get(at + 1);
        }
        at += if LOADER_OPTIONS.contains(&&argv[at][..]) { 2 } else { 1 };
    }
    let (target, args) = argv[at + usize::from(&argv[at][..] == b"--")..].split_first()?;
    Some((target.clone(), [argv0.unwrap_or(target)].into_iter().chain(args).cloned().collect()))
}

/// Where an interpreter's arguments may name a script: a word after an option could be that option's
/// value, and so is not the last to try. After `-c` or `-m` comes code, not a file.
fn script_operands(argv: &[Text]) -> impl Iterator<Item = usize> {
    let is_option = |at: usize| at > 0 && matches!(argv[at].first(), Some(b'-' | b'+'));
    let takes_code =
        move |at: usize| is_option(at) && !argv[at].starts_with(b"--") && matches!(argv[at].last(), Some(b'c' | b'm'));
    let could_be_value = move |at: usize| at == 0 || is_option(at) || is_option(at - 1);
    (1..argv.len()).take_while(move |&at| !takes_code(at) && could_be_value(at - 1)).filter(move |&at| !is_option(at))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interpreter_line_is_split_as_the_kernel_splits_it() {
        let words = |line: &str| {
            interpreter_line(line.as_bytes()).map(|words| words.iter().map(Text::to_string).collect::<Vec<_>>())
        };
        assert_eq!(words("#!/bin/sh\necho").unwrap(), ["/bin/sh"]);
        assert_eq!(words("#! /usr/bin/env \t-S a b \n").unwrap(), ["/usr/bin/env", "-S a b"]);
        assert_eq!(words("#!/bin/sh\r\n").unwrap(), ["/bin/sh\\r"]);
        assert_eq!(words("#! \n"), None);
        assert_eq!(words("echo"), None);
    }
}
