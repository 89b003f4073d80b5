//! The certificate authorities that a session's programs trust: the host's, and the session's own.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::secrets::base64;
use crate::error::{Context, Result};
use crate::text::Text;

/// Where the session sees them.
pub const TRUST_FOLDER: &str = "/run/pinfold";
/// Each names a bundle, to one tool or another.
const VARIABLES: [&str; 9] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
    "npm_config_cafile",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
];
/// A key store must have one, even if it holds nothing secret.
const JAVA_PASSWORD: &str = "changeit";

pub fn host_has_own() -> bool {
    VARIABLES.iter().chain(&["SSL_CERT_DIR"]).any(|name| std::env::var_os(name).is_some())
}

pub fn host_roots() -> Vec<Text> {
    let bundles: std::collections::BTreeSet<_> =
        VARIABLES.iter().filter_map(std::env::var_os).map(PathBuf::from).collect();
    let named = bundles.iter().flat_map(|bundle| rustls_native_certs::load_certs_from_paths(Some(bundle), None).certs);
    let roots: std::collections::BTreeSet<_> = rustls_native_certs::load_native_certs()
        .certs
        .into_iter()
        .chain(named)
        .map(|root| Text(root.to_vec()))
        .collect();
    roots.into_iter().collect()
}

pub fn variables() -> impl Iterator<Item = (String, String)> {
    VARIABLES.into_iter().map(|name| (name.into(), format!("{TRUST_FOLDER}/ca.pem")))
}

pub fn java_options() -> String {
    format!(" -Djavax.net.ssl.trustStore={TRUST_FOLDER}/ca.jks -Djavax.net.ssl.trustStorePassword={JAVA_PASSWORD}")
}

pub fn write<'a>(folder: &Path, certificates: impl Iterator<Item = &'a [u8]>) -> Result<()> {
    let certificates: Vec<_> = certificates.collect();
    let pem = |der: &&[u8]| {
        let lines: String = der.chunks(48).map(|line| base64(line) + "\n").collect();
        format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
    };
    let files = [
        ("ca.pem", certificates.iter().map(pem).collect::<String>().into_bytes()),
        ("ca.jks", java_store(&certificates)),
    ];
    let write = |(name, bytes): &(&str, Vec<u8>)| {
        std::fs::write(folder.join(name), bytes)
            .and_then(|()| std::fs::set_permissions(folder.join(name), PermissionsExt::from_mode(0o644)))
    };
    files.iter().try_for_each(write).context("cannot write the session's certificate authorities")
}

/// Java reads no PEM. This is its JKS format, with trusted certificates alone.
fn java_store(certificates: &[&[u8]]) -> Vec<u8> {
    const MAGIC: u32 = 0xfeed_feed;
    const VERSION: u32 = 2;
    const TRUSTED_CERTIFICATE: u32 = 2;
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let mut store: Vec<u8> =
        [MAGIC, VERSION, certificates.len() as u32].iter().flat_map(|number| number.to_be_bytes()).collect();
    for (alias, der) in certificates.iter().enumerate() {
        let (kind, created, length) = (TRUSTED_CERTIFICATE.to_be_bytes(), [0; 8], (der.len() as u32).to_be_bytes());
        store.extend([&kind[..], &text(&alias.to_string()), &created, &text("X.509"), &length, der].concat());
    }
    // The format's checksum is over the password, these fixed words, and the store.
    let password: Vec<u8> = JAVA_PASSWORD.encode_utf16().flat_map(u16::to_be_bytes).collect();
    let checksum = sha1_smol::Sha1::from([&password[..], b"Mighty Aphrodite", &store].concat()).digest().bytes();
    [store, checksum.into()].concat()
}
