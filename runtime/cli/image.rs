//! `pinfold image`.

use std::path::PathBuf;

use super::Context;
use super::output::{Out, note};
use crate::error::Result;
use crate::image::{BuildOptions, Stored};
use crate::policy::Size;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Build an image with the local engine
    Build {
        /// base, python, node, rust or worker, or a folder with a Dockerfile
        definition: String,
        /// [default: pinfold-DEFINITION]
        #[arg(long, value_name = "REF")]
        name: Option<String>,
        /// What to build on: an image, or a tar archive of a root file system
        #[arg(long, value_name = "REF|FILE")]
        parent: Option<String>,
        /// The engine's network for the build, such as host
        #[arg(long, value_name = "NAME")]
        network: Option<String>,
    },
    /// Bring in a `docker save` or OCI archive, or a tar archive of a root file system
    Import {
        file: PathBuf,
        #[arg(long, value_name = "REF")]
        name: String,
    },
    /// Fetch an image from its registry, with your Docker credentials
    Pull { reference: String },
    /// List the images in the state folder
    Ls,
    /// Remove an image from the state folder
    Rm {
        /// A name or a digest
        reference: String,
        /// Even if stopped sessions need it to be resumed
        #[arg(long)]
        force: bool,
    },
}

pub fn image(context: &Context, args: Args) -> Result<()> {
    let (images, progress) = (context.home.images()?, &|line: &str| note(line));
    let json =
        |one: &Stored| serde_json::json!({ "name": one.name, "digest": one.digest, "disk_bytes": one.disk_bytes() });
    let stored = match args.command {
        Command::Build { definition, name, parent, network } => {
            images.build(&definition, &BuildOptions { name, parent, network }, progress)
        }
        Command::Import { file, name } => images.import(&file, &name, progress),
        Command::Pull { reference } => images.pull(&reference, progress),
        Command::Rm { reference, force } => {
            context.home.remove_image(&reference, force)?;
            context.json.then(|| Out::new().json(&serde_json::json!({ "removed": reference })));
            return Ok(());
        }
        Command::Ls if context.json => {
            Out::new().json(&images.list().iter().map(json).collect::<Vec<_>>());
            return Ok(());
        }
        Command::Ls => {
            let rows = images
                .list()
                .into_iter()
                .map(|one| vec![one.name.clone(), Size(one.disk_bytes()).to_string(), one.digest.to_string()]);
            Out::new().table(
                &[["IMAGE", "DISK", "DIGEST"].map(String::from).into()].into_iter().chain(rows).collect::<Vec<_>>(),
            );
            return Ok(());
        }
    }?;
    if context.json {
        Out::new().json(&json(&stored))
    } else {
        Out::new().line(format_args!("{} {}", stored.name, stored.digest))
    }
    Ok(())
}
