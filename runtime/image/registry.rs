//! Pulls an image from a registry, with the user's Docker credentials.

use std::io::{self, Seek, Write};
use std::time::Duration;

use docker_credential::{CredentialRetrievalError, DockerCredential};
use futures_util::StreamExt;
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference};

use super::{Digest, Images, Progress};
use crate::policy::{Endpoint, Size};

pub fn pull(images: &Images, name: &str, progress: Progress) -> io::Result<Digest> {
    let reference: Reference = name.parse().map_err(io::Error::other)?;
    let login = login(reference.resolve_registry())?;
    // It fails only if there is one already.
    let _ = crate::sys::net::tls_provider().install_default();
    let pulled = std::thread::scope(|scope| scope.spawn(|| pull_with(images, &reference, &login, progress)).join());
    pulled.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn pull_with(images: &Images, reference: &Reference, login: &RegistryAuth, progress: Progress) -> io::Result<Digest> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let ask = |protocol| {
        let (connect_timeout, read_timeout) = (Some(Duration::from_secs(15)), Some(Duration::from_secs(120)));
        let client = Client::try_from(ClientConfig { protocol, connect_timeout, read_timeout, ..Default::default() })
            .map_err(explained)?;
        let (manifest, _, config) =
            runtime.block_on(client.pull_manifest_and_config(reference, login)).map_err(explained)?;
        Ok::<_, io::Error>((client, manifest, config))
    };
    // As with Docker, only a registry on the loopback may do without TLS.
    let registry = reference.resolve_registry();
    let is_loopback = registry.parse().unwrap_or_else(|_| Endpoint::new(registry, 443)).is_loopback();
    let (client, manifest, config) =
        ask(ClientProtocol::Https).or_else(|error| if is_loopback { ask(ClientProtocol::Http) } else { Err(error) })?;
    let layer = |index: usize| {
        let layer = manifest.layers.get(index).ok_or_else(|| io::Error::other("the manifest lacks it"))?;
        super::spool::check_size(layer.size.max(0) as u64)?;
        progress(&format!("downloading {}", Size(layer.size.max(0) as u64)));
        let (mut file, mut left) = (images.scratch_file()?, layer.size.max(0) as u64);
        runtime.block_on(async {
            // By its digest alone, so that a manifest can't send the request elsewhere.
            let mut pieces = client.pull_blob_stream(reference, layer.digest.as_str()).await.map_err(explained)?;
            while let Some(piece) = pieces.next().await.transpose()? {
                left = left
                    .checked_sub(piece.len() as u64)
                    .ok_or_else(|| io::Error::other("it is larger than its manifest says"))?;
                file.write_all(&piece)?;
            }
            file.rewind()
        })?;
        Ok(Box::new(file) as Box<dyn io::Read>)
    };
    images.install(config.as_bytes(), layer, progress)
}

fn login(registry: &str) -> io::Result<RegistryAuth> {
    // `docker login` keeps the default registry's under its old address.
    let mut found = [registry.to_owned(), format!("https://{registry}/v1/")]
        .into_iter()
        .map(|key| docker_credential::get_credential(&key));
    let is_broken = |error: &_| {
        matches!(
            error,
            CredentialRetrievalError::CredentialDecodingError | CredentialRetrievalError::MalformedHelperResponse
        )
    };
    match found.find(|found| found.as_ref().map_or_else(is_broken, |_| true)) {
        Some(Ok(DockerCredential::UsernamePassword(user, password))) => Ok(RegistryAuth::Basic(user, password)),
        // The user name that registries take a refresh token under.
        Some(Ok(DockerCredential::IdentityToken(token))) => {
            Ok(RegistryAuth::Basic("00000000-0000-0000-0000-000000000000".into(), token))
        }
        Some(Err(error)) => Err(io::Error::other(format!("cannot read your Docker credentials: {error}"))),
        None => Ok(RegistryAuth::Anonymous),
    }
}

fn explained(error: oci_client::errors::OciDistributionError) -> io::Error {
    io::Error::other(crate::error::with_cause(&error))
}
