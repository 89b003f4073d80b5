//! `pinfold completions` and `pinfold man`.

use std::io::Write;

use crate::error::{Context, Result};

#[derive(clap::Args)]
pub struct CompletionsArgs {
    shell: clap_complete::Shell,
}

#[derive(clap::Args)]
pub struct ManArgs {
    /// Write a page for each command into this folder, such as ~/.local/share/man/man1
    #[arg(short, long, value_name = "FOLDER")]
    output: Option<std::path::PathBuf>,
}

pub fn completions(mut command: clap::Command, args: &CompletionsArgs) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "pinfold", &mut script);
    std::io::stdout().write_all(&script).context("cannot write the script")
}

pub fn man(command: clap::Command, args: &ManArgs) -> Result<()> {
    match &args.output {
        Some(folder) => std::fs::create_dir_all(folder).and_then(|()| clap_mangen::generate_to(command, folder)),
        None => clap_mangen::Man::new(command).render(&mut std::io::stdout()),
    }
    .context("cannot write the manual")
}
