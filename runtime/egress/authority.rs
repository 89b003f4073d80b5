//! Ends TLS to the hosts that get a secret, with a certificate authority whose key never leaves this process.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::error::{Context, Result};
use crate::text::Text;

const MOST_REMEMBERED: usize = 256;

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    acceptors: RefCell<HashMap<String, TlsAcceptor>>,
    /// Checks the real host against what this machine trusts.
    pub connector: TlsConnector,
}

impl Authority {
    pub fn new(roots: &[Text]) -> Result<Self> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "Pinfold session");
        (params.is_ca, params.key_usages) =
            (IsCa::Ca(BasicConstraints::Constrained(0)), vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign]);
        let issuer = KeyPair::generate()
            .and_then(|key| CertifiedIssuer::self_signed(params, key))
            .context("cannot make the session's certificate authority")?;
        let mut trusted = RootCertStore::empty();
        trusted.add_parsable_certificates(roots.iter().map(|root| CertificateDer::from(&root[..])));
        let client = ClientConfig::builder_with_provider(crate::sys::net::tls_provider().into())
            .with_safe_default_protocol_versions()
            .context("cannot set up TLS")?;
        let connector = Arc::new(client.with_root_certificates(trusted).with_no_client_auth()).into();
        Ok(Self { issuer, acceptors: RefCell::default(), connector })
    }

    pub fn certificate(&self) -> &[u8] {
        self.issuer.der()
    }

    pub fn acceptor(&self, host: &str) -> Result<TlsAcceptor, Box<dyn std::error::Error>> {
        let mut acceptors = self.acceptors.borrow_mut();
        if let Some(known) = acceptors.get(host) {
            return Ok(known.clone());
        }
        let (key, mut params) = (KeyPair::generate()?, CertificateParams::new([host.to_owned()])?);
        params.distinguished_name.push(DnType::CommonName, "Pinfold proxy");
        // Strict clients, such as Python 3.13, want both.
        (params.use_authority_key_identifier_extension, params.extended_key_usages) =
            (true, vec![ExtendedKeyUsagePurpose::ServerAuth]);
        let chain = vec![params.signed_by(&key, &self.issuer)?.der().clone()];
        let config = ServerConfig::builder_with_provider(crate::sys::net::tls_provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into())?;
        if acceptors.len() >= MOST_REMEMBERED {
            acceptors.clear();
        }
        Ok(acceptors.entry(host.into()).or_insert(Arc::new(config).into()).clone())
    }
}
