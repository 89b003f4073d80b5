//! `pinfold completions` and `pinfold man`.

use std::io::{self, Write};
use std::path::Path;

use clap_mangen::Man;

use super::output::Out;
use crate::error::{Context, Result};

#[derive(clap::Args)]
pub struct CompletionsArgs {
    shell: clap_complete::Shell,
}

#[derive(clap::Args)]
pub struct ManArgs {
    /// Write a page for each command into this folder
    #[arg(short, long, value_name = "FOLDER")]
    output: Option<std::path::PathBuf>,
}

pub fn completions(mut command: clap::Command, args: &CompletionsArgs) -> Result<()> {
    clap_complete::generate(args.shell, &mut command, "pinfold", &mut Out::new());
    Ok(())
}

pub fn man(command: clap::Command, args: &ManArgs) -> Result<()> {
    let mut command = command.disable_help_subcommand(true);
    command.build();
    match &args.output {
        Some(folder) => std::fs::create_dir_all(folder).and_then(|()| write_pages(&command, folder)),
        None => page(&command, &mut Out::new()),
    }
    .context("cannot write the manual")
}

fn write_pages(command: &clap::Command, folder: &Path) -> io::Result<()> {
    page(command, &mut std::fs::File::create(folder.join(Man::new(command.clone()).get_filename()))?)?;
    command.get_subcommands().try_for_each(|inner| write_pages(inner, folder))
}

fn page(command: &clap::Command, out: &mut dyn Write) -> io::Result<()> {
    let man = Man::new(command.clone()).source(concat!("pinfold ", env!("CARGO_PKG_VERSION")));
    man.render_title(out).and_then(|()| man.render_name_section(out))?;
    // The library's own synopsis leaves out the `--` that a command needs.
    let usage = command.clone().render_usage().to_string();
    writeln!(out, ".SH SYNOPSIS\n{}", usage.trim_start_matches("Usage: ").replace('-', "\\-"))?;
    man.render_options_section(out)?;
    if command.has_subcommands() { man.render_subcommands_section(out) } else { Ok(()) }
}
