//! `pinfold serve`.

use std::path::{Path, PathBuf};

use tokio::signal::unix::{SignalKind, signal};

use super::output::{Out, note};
use super::{Context, start};
use crate::error::{Context as _, Error, Result};
use crate::http::{self, Address, ServedPolicy, Settings};
use crate::policy::Policy;
use crate::session::{StartOptions, blocking};
use crate::text::{Text, some_of};
use crate::workspace::Source;

const SHORTEST_TOKEN: usize = 16;

#[derive(clap::Args)]
pub struct Args {
    /// Where to listen. Port 0 is any free one
    #[arg(long, value_name = "[ADDRESS:]PORT|unix:PATH", default_value = "127.0.0.1:7433")]
    listen: Address,
    /// A folder that sessions may work on. In a git repository, it is the whole repository
    #[arg(long, value_name = "FOLDER", default_value = ".")]
    source: Vec<PathBuf>,
    /// A policy that sessions may have. Requests name a file by its name without .toml
    #[arg(long, value_name = "NAME|FILE", default_value = "default")]
    policy: Vec<String>,
    /// The file with the server's token. It is made if it is missing [default: token in the state folder]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// A name that clients may reach the server by, besides the loopback's
    #[arg(long, value_name = "NAME")]
    host: Vec<String>,
    /// End when standard input does, as when the program that started it has gone
    #[arg(long)]
    until_eof: bool,
    /// Print the OpenAPI description, and serve nothing
    #[arg(long)]
    openapi: bool,
    #[command(flatten)]
    place: start::PlaceArgs,
}

pub fn serve(context: &Context, mut args: Args) -> Result<()> {
    if args.openapi {
        Out::new().json(&http::description());
        return Ok(());
    }
    let sources = args.source.iter().map(|folder| Ok(Source::of(folder)?.root)).collect::<Result<Vec<_>>>()?;
    let token_file = args.token_file.unwrap_or_else(|| context.home.root().join("token"));
    let token = token(&token_file)?;
    let real = token_file.canonicalize().unwrap_or(token_file);
    if !real.starts_with(context.home.root()) && sources.iter().any(|source| real.starts_with(source)) {
        return Err(Error::new("the token's file is in a source, where sessions could read it"));
    }
    let mut policies: Vec<ServedPolicy> = Vec::new();
    for reference in args.policy {
        let policy = Policy::load(&reference)?;
        let name = Path::new(&reference).file_stem().unwrap_or_default().to_string_lossy().into_owned();
        if policies.iter().any(|other| other.name == name) {
            return Err(Error::new(format!("two policies are named {name}")));
        }
        let real = std::fs::canonicalize(&reference).ok().filter(|_| !Policy::is_built_in(&reference));
        let origin = real.map_or(reference, |real| real.to_string_lossy().into_owned());
        policies.push(ServedPolicy { name, origin, policy });
    }
    if let Address::Tcp(address) = &args.listen
        && !address.ip().is_loopback()
    {
        note("this address is not the loopback, and the server has no TLS: put a proxy that has in front of it");
    }
    if let Address::Tcp(address) = &args.listen {
        args.host.extend(address.to_string().rsplit_once(':').map(|(host, _)| host.to_owned()));
    }
    let (token_file, shown) =
        (Text::from(real), some_of(&sources.iter().map(|path| Text::from(path.as_path())).collect::<Vec<_>>()));
    let ready = |url: String| match context.json {
        true => Out::new().json(&serde_json::json!({ "url": url, "token_file": token_file })),
        false => note(format_args!("serving {shown} at {url}; the token is in {token_file}")),
    };
    let options =
        Box::new(move || StartOptions { via: "http".into(), ..args.place.options(start::spawning_options()) });
    let settings = Settings { home: context.home.clone(), token, sources, policies, hosts: args.host, options };
    let stop = async {
        let mut terminate = signal(SignalKind::terminate()).ok();
        tokio::select! {
            Some(()) = async { terminate.as_mut()?.recv().await } => {}
            _ = async { blocking(|| std::io::copy(&mut std::io::stdin(), &mut std::io::sink())).await }, if args.until_eof => {}
            else => std::future::pending().await,
        }
    };
    http::serve(settings, args.listen, ready, stop)
}

fn token(path: &Path) -> Result<String> {
    let step = || format!("cannot use the token in {}", Text::from(path));
    let token = crate::sys::fs::read_or_make_secret(path).with_context(step)?;
    let is_fit = token.len() >= SHORTEST_TOKEN && token.bytes().all(|byte| byte.is_ascii_graphic());
    is_fit
        .then_some(token)
        .ok_or(format!("it must be one word of {SHORTEST_TOKEN} characters or more"))
        .with_context(step)
}
