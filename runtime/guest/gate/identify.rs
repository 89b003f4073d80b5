//! What a file is, whatever it was called: the commands that running it amounts to.

use std::io;

use super::catalog::Catalog;
use super::locate::{FileId, Located, Locator};
use crate::policy::{Form, Program, Programs};
use crate::text::Text;

pub struct Identifier<'a> {
    pub locator: &'a Locator,
    pub catalog: &'a Catalog,
    /// Whether to find every name that the file has, which is slow the first time.
    pub thorough: bool,
}

pub struct Identity {
    pub program: Program,
    /// The file in the image that it is, or is an unchanged copy of.
    pub original: Option<FileId>,
}

impl Identifier<'_> {
    pub fn identify(&self, file: &Located, path: &Text, argv: &[Text]) -> io::Result<Identity> {
        let words: Vec<String> = argv.iter().map(|word| word.lossy().into_owned()).collect();
        let form = |name: &String| Form { name: name.clone(), args: words[1..].to_vec() };
        if file.in_image {
            return Ok(Identity {
                program: self.image_program(file, path, &words, self.thorough),
                original: Some(file.id),
            });
        }
        // A rule can name a workspace file by its name, its path, or `./name`.
        let spellings = file
            .chosen_names
            .iter()
            .flat_map(|name| [name.clone(), format!("./{name}")])
            .chain([path.lossy().into_owned()]);
        let lookalikes = spellings.map(|name| form(&name));
        Ok(match self.catalog.original(self.locator, file) {
            Some(original) => {
                let mut program = self.image_program(&original, &original.path()?, &words, true);
                program.lookalikes.extend(lookalikes);
                Identity { program, original: Some(original.id) }
            }
            None => {
                let program = Program {
                    path: path.lossy().into_owned(),
                    forms: Vec::new(),
                    lookalikes: lookalikes.collect(),
                    writable: true,
                };
                Identity { program, original: None }
            }
        })
    }

    fn image_program(&self, file: &Located, path: &Text, words: &[String], thorough: bool) -> Program {
        let known = Programs::known();
        let mut names = file.names.clone();
        for name in self.catalog.names(self.locator, file.id, thorough).chain([&path.lossy().into_owned()]) {
            if !names.contains(name) {
                names.push(name.clone());
            }
        }
        let last_part = |name: &str| name.rsplit('/').next().unwrap_or_default().to_owned();
        // A login shell is called with a dash in front.
        let called_as = last_part(&words[0]).trim_start_matches('-').to_owned();
        let args = &words[1..];
        let form = |name: &str, args: &[String]| Form { name: name.to_owned(), args: args.to_vec() };
        // Of the file's paths, only those that end in the name that it acts as stand for it.
        let acting_as = |name: &str, args: &[String]| -> Vec<Form> {
            let paths = names.iter().filter(|path| path.contains('/') && last_part(path) == name);
            [name].into_iter().chain(paths.map(String::as_str)).map(|name| form(name, args)).collect()
        };
        let git = |subcommand: Option<&str>| {
            acting_as("git", &subcommand.map(str::to_owned).into_iter().chain(args.iter().cloned()).collect::<Vec<_>>())
        };

        let mut program = Program { path: path.lossy().into_owned(), ..Program::default() };
        if let Some(own_name) = known.multi_call.iter().find(|name| names.contains(name)) {
            let is_toolbox = known.toolboxes.contains(own_name);
            let (mut name, mut args) = (called_as, args);
            while is_toolbox
                && name.starts_with(own_name)
                && let Some((applet, rest)) = args.split_first()
                && !applet.starts_with('-')
            {
                program.lookalikes.push(form(own_name, args));
                (name, args) = (last_part(applet), rest);
            }
            program.forms = acting_as(&name, args);
        } else if is_git_itself(file, path) {
            program.forms = git(called_as.strip_prefix("git-"));
        } else {
            program.forms = names.iter().map(|name| form(name, args)).collect();
            program.forms.extend(
                file.names.iter().filter_map(|name| name.strip_prefix("git-")).flat_map(|helper| git(Some(helper))),
            );
        }
        program
    }
}

/// Git installs itself under many names, as links or copies, and acts as the one that it is called by.
fn is_git_itself(file: &Located, path: &Text) -> bool {
    let is_twin = || std::fs::metadata(path.parent().join(b"git").as_path()).is_ok_and(|git| git.len() == file.size);
    path.file_name() == b"git" || (path.file_name().starts_with(b"git-") && is_twin())
}
