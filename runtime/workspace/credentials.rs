//! Files that hold credentials, going by their names.

use std::sync::LazyLock;

use crate::text::Text;

const FILES: &[&str] = &[
    ".env",
    ".env.*",
    "*.env",
    ".envrc",
    "id_rsa",
    "id_dsa",
    "id_ecdsa",
    "id_ed25519",
    "id_ecdsa_sk",
    "id_ed25519_sk",
    "*.pem",
    "*.key",
    "*.p12",
    "*.pfx",
    "*.jks",
    "*.keystore",
    "*.ppk",
    ".netrc",
    ".npmrc",
    ".pypirc",
    ".pgpass",
    ".git-credentials",
    ".dockercfg",
    ".vault-token",
    "credentials",
    "credentials.json",
    "credentials.toml",
    "service-account*.json",
    "secrets.json",
    "secrets.toml",
    "secrets.yaml",
    "secrets.yml",
    "kubeconfig",
    "*.tfstate",
    "*.tfstate.backup",
    "*.tfvars",
];
/// Templates, and bundles of public certificates.
const HARMLESS: &[&str] =
    &["*.example", "*.sample", "*.template", "*.dist", "example.*", "sample.*", "cacert.pem", "ca-bundle.pem"];
/// Everything in these is a credential.
const FOLDERS: &[&[u8]] = &[b".ssh", b".aws", b".gnupg", b".kube"];
/// What is in these came with a package, like its own certificates and test keys, or belongs to git.
const PUBLISHED: &[&[u8]] = &[b"node_modules", b"site-packages", b"dist-packages", b"vendor", b".git"];

pub fn is_credential(folder: &Text, name: &[u8]) -> bool {
    let is_within = |folders: &[&[u8]]| folder.components().any(|part| folders.contains(&part));
    ((any_matches(&FILE_PATTERNS, name) && !any_matches(&HARMLESS_PATTERNS, name)) || is_within(FOLDERS))
        && !is_within(PUBLISHED)
}

/// The text before a pattern's `*`, and after it if it has one. Every name in a source is tested,
/// and comparing ends is much cheaper than matching globs.
type Pattern = (&'static str, Option<&'static str>);

static FILE_PATTERNS: LazyLock<Vec<Pattern>> = LazyLock::new(|| split(FILES));
static HARMLESS_PATTERNS: LazyLock<Vec<Pattern>> = LazyLock::new(|| split(HARMLESS));

fn split(globs: &[&'static str]) -> Vec<Pattern> {
    globs.iter().map(|glob| glob.split_once('*').map_or((*glob, None), |(start, end)| (start, Some(end)))).collect()
}

fn any_matches(patterns: &[Pattern], name: &[u8]) -> bool {
    patterns.iter().any(|(start, end)| match end {
        None => name == start.as_bytes(),
        Some(end) => name.ends_with(end.as_bytes()) && name.starts_with(start.as_bytes()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_told_from_templates_and_from_a_packages_own_certificates() {
        let check = |path: &str| is_credential(&Text::from(path).parent(), Text::from(path).file_name());
        for path in [".env", "api/.env.local", "deploy/id_rsa", "tls/server.pem", ".aws/config"] {
            assert!(check(path), "{path}");
        }
        for path in [".env.example", "id_rsa.pub", "src/main.rs", ".venv/lib/site-packages/grpc/roots.pem"] {
            assert!(!check(path), "{path}");
        }
    }
}
