//! A Docker or Podman engine on this machine, through its socket.

use std::io::Read;
use std::path::PathBuf;
use std::time::Duration;

use bollard::errors::Error as Said;
use bollard::query_parameters::RemoveContainerOptions;
use bollard::{ClientVersion, Docker};
use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, Result};
use crate::text::Text;

/// In seconds, until the head of an answer.
const TIMEOUT: u64 = 300;
const SHORT_TIMEOUT: u64 = 20;
/// Versions 1.x of the API. Docker 20 to 28 take the first, and Docker 25 and later the second.
const USUAL_VERSIONS: [usize; 2] = [41, 44];

#[derive(Clone, Serialize, Deserialize)]
pub struct Engine {
    socket: PathBuf,
}

impl Engine {
    /// The one that `$DOCKER_HOST` names, or the first that has a socket in a usual place.
    pub fn find() -> Result<Self> {
        if let Some(named) = std::env::var("DOCKER_HOST").ok().filter(|named| !named.is_empty()) {
            let socket = named.strip_prefix("unix://").ok_or_else(|| {
                Error::new(format!(
                    "$DOCKER_HOST is {named}, and Pinfold needs an engine on this machine, at a unix:// socket"
                ))
            })?;
            return Ok(Self { socket: socket.into() });
        }
        let own = std::env::var_os("XDG_RUNTIME_DIR").map(|folder| PathBuf::from(folder).join("podman/podman.sock"));
        let usual = PathBuf::from("/var/run/docker.sock");
        let mut sockets = [usual.clone()].into_iter().chain(own).chain(["/run/podman/podman.sock".into()]);
        Ok(Self { socket: sockets.find(|socket| socket.exists()).unwrap_or(usual) })
    }

    /// Runs `work` to its end, on a thread of its own, so that the caller may be in an event loop.
    pub fn run<T: Send>(&self, work: impl AsyncFnOnce(&Docker) -> Result<T> + Send) -> Result<T> {
        self.run_at(None, TIMEOUT, work)
    }

    /// For what a running session waits on, which an engine that hangs must not hold up for long.
    fn run_briefly<T: Send>(&self, work: impl AsyncFnOnce(&Docker) -> Result<T> + Send) -> Result<T> {
        self.run_at(None, SHORT_TIMEOUT, work)
    }

    /// Without a `version` of the API, it agrees on one first.
    fn run_at<T: Send>(
        &self,
        version: Option<&ClientVersion>,
        timeout: u64,
        work: impl AsyncFnOnce(&Docker) -> Result<T> + Send,
    ) -> Result<T> {
        let unreachable = |cause: &dyn std::fmt::Display| {
            Error::new(format!("cannot reach a Docker engine at {}: {cause}", Text::from(self.socket.as_path()))).hint(
                "start Docker or Podman's service, check that you may use its socket, or name another in DOCKER_HOST",
            )
        };
        std::os::unix::net::UnixStream::connect(&self.socket).map_err(|error| unreachable(&error))?;
        crate::sys::reactor::run_apart(async || {
            let docker = Docker::connect_with_unix(
                &self.socket.to_string_lossy(),
                timeout,
                version.unwrap_or(bollard::API_DEFAULT_VERSION),
            );
            let docker = docker.map_err(|error| unreachable(&error))?;
            let docker = if version.is_some() { Ok(docker) } else { docker.negotiate_version().await };
            work(&docker.map_err(|error| unreachable(&error))?).await
        })
        .context("cannot start an event loop")?
    }

    /// Its name and version.
    pub fn describe(&self) -> Result<String> {
        self.run(async |docker| describe(docker).await)
    }

    /// The id of an image that it has.
    pub fn image_id(&self, name: &str) -> Result<Option<String>> {
        // Agreeing on a version takes ten times as long as the question, and each start from such an image asks it.
        let ask = |version: Option<&ClientVersion>| {
            self.run_at(version, TIMEOUT, async |docker| image_id(docker, name).await)
        };
        let at = |minor_version| ask(Some(&ClientVersion { major_version: 1, minor_version })).ok()?;
        USUAL_VERSIONS.into_iter().find_map(at).map_or_else(|| ask(None), |id| Ok(Some(id)))
    }

    pub fn update_container(&self, name: &str, update: bollard::models::ContainerUpdateBody) -> Result<()> {
        self.run_briefly(async |docker| docker.update_container(name, update).await.context("cannot change the limits"))
    }

    /// Returns once the container has gone.
    pub fn remove_container(&self, name: &str) -> Result<()> {
        self.run_briefly(async |docker| {
            for _ in 0..3000 {
                let options = RemoveContainerOptions { force: true, v: true, ..Default::default() };
                match docker.remove_container(name, Some(options)).await {
                    // The engine is removing it already.
                    Err(error) if status(&error) == Some(409) => tokio::time::sleep(Duration::from_millis(10)).await,
                    Err(error) if status(&error) != Some(404) => {
                        return Err(error).context("cannot remove the container");
                    }
                    _ => break,
                }
            }
            Ok(())
        })
    }
}

pub async fn describe(docker: &Docker) -> Result<String> {
    let version = docker.version().await.context("cannot ask the engine")?;
    let first = version.components.into_iter().flatten().next();
    Ok(first.map_or("an engine".into(), |part| format!("{} {}", part.name, part.version)))
}

pub async fn image_id(docker: &Docker, name: &str) -> Result<Option<String>> {
    match docker.inspect_image(name, None::<bollard::query_parameters::InspectImageOptions>).await {
        Err(error) if matches!(status(&error), Some(400 | 404)) => Ok(None),
        found => Ok(found.context("cannot ask the engine about an image")?.id),
    }
}

/// Makes an image of a tar archive of a root file system. `changes` are lines of a Dockerfile.
pub async fn import(docker: &Docker, name: &str, changes: String, archive: impl Read + Send + 'static) -> Result<()> {
    use futures_util::TryStreamExt;
    let options = bollard::query_parameters::CreateImageOptionsBuilder::new().from_src("-").repo(name);
    let options = if changes.is_empty() { options } else { options.changes(vec![changes]) }.build();
    let replies = docker
        .create_image(Some(options), Some(bollard::body_try_stream(pieces(archive))), None)
        .try_collect::<Vec<_>>();
    replies.await.map(drop).context("the engine did not take an image")
}

fn status(error: &Said) -> Option<u16> {
    if let Said::DockerResponseServerError { status_code, .. } = error { Some(*status_code) } else { None }
}

/// The body of a request, as pieces of what `reader` has.
pub fn pieces(
    mut reader: impl Read + Send,
) -> impl futures_util::Stream<Item = std::io::Result<hyper::body::Bytes>> + Send {
    futures_util::stream::iter(std::iter::from_fn(move || {
        let mut piece = Vec::new();
        (&mut reader)
            .take(256 << 10)
            .read_to_end(&mut piece)
            .map(|length| (length > 0).then(|| piece.into()))
            .transpose()
    }))
}
