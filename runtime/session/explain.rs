//! What a policy would decide about a command, without running it.

use std::path::Path;

use super::Home;
use super::launch::users_home;
use crate::error::Result;
use crate::guest::{Explanation, Judge, find_program};
use crate::policy::Policy;
use crate::sandbox;
use crate::text::Text;
use crate::workspace::Source;

/// The exec gate's own judge, looking at this machine as a session started here would see it.
pub struct Explainer {
    judge: Judge,
    search_path: Text,
}

impl Home {
    pub fn explainer(&self, policy: &Policy) -> Result<Explainer> {
        let home = users_home()?;
        let source = Source::around(".".as_ref(), &home)?.root;
        // The home folder is never a source, and asking from there is no mistake.
        let source = if home.starts_with(&source) { self.root().join("stage") } else { source };
        let image = sandbox::host_image(&home, &source, self.root(), policy)?;
        let read_only = image.read_only.clone();
        let is_image = move |path: &Path| {
            !path.starts_with(&source) && read_only.iter().any(|folder| path.starts_with(folder.as_path()))
        };
        Ok(Explainer {
            judge: Judge::on_host(policy.command_rules(), Box::new(is_image), &image.path, &image.home),
            search_path: image.path,
        })
    }
}

impl Explainer {
    pub fn explain(&self, argv: &[Text]) -> Explanation {
        self.judge.explain(argv, &|program| self.find(program))
    }

    pub fn find(&self, program: &Text) -> Option<Text> {
        find_program(program, &self.search_path).ok().map(Text::from)
    }
}
