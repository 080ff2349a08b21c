//! A cluster's credentials: one authority, which vouches for every node and client.
//!
//! A credential is one file. After a line that gives its format come, as PEM, its certificate, the
//! authority's certificate, and its private key. Certificates name no host, so a node may move.

mod issue;
mod seal;

use std::fmt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::{fs, io};

pub use issue::Authority;
use rustls::client::Resumption;
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::version::TLS13;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use seal::{Notary, Seal};

/// A file's first line is this, then its format's version.
const FORMAT_PREFIX: &str = "margay keys ";
const FORMAT_VERSION: &str = "1";
const END_OF_CERTIFICATE: &str = "-----END CERTIFICATE-----";

/// The name in every node's certificate, and the only one that a client accepts.
pub const NODE_DOMAIN: &str = "node.margay.invalid";
const CLIENT_DOMAIN: &str = "client.margay.invalid";

/// Why credentials cannot be made or read.
#[derive(Debug, thiserror::Error)]
pub enum KeysError {
    /// The file is not there.
    #[error(
        "there is no {0:?}: make a cluster's keys with `margay keys DIR`, copy that file here, and give its folder to --keys"
    )]
    Missing(PathBuf),
    /// The file is there, and would be overwritten.
    #[error(
        "{0:?} exists, and keys are never overwritten: add one with --client NAME or --node NAME, or name another folder"
    )]
    Exists(PathBuf),
    /// The file is of a later release.
    #[error("{0:?} has format {1:?}, and this release reads {FORMAT_VERSION}: upgrade Margay")]
    Version(PathBuf, String),
    /// The file is not what `margay keys` wrote.
    #[error("{0:?} is damaged ({1}): copy it again from where `margay keys` made it")]
    Damaged(PathBuf, String),
    /// The file cannot be read or written.
    #[error("cannot use {0:?}: {1}")]
    Io(PathBuf, io::Error),
    /// No certificate can name it.
    #[error("{0:?} is no host: write the name or IP address that is in etcd's URL, with no port")]
    Host(String),
    /// A key or a certificate could not be made.
    #[error("cannot make a key: {0}")]
    Making(#[from] rcgen::Error),
}

/// What a credential lets its holder be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A host that lends GPUs.
    Node,
    /// A host that uses them.
    Client,
}

impl Role {
    /// The name of the credential's file in a keys folder.
    pub fn file_name(self) -> &'static str {
        match self {
            Self::Node => "node.pem",
            Self::Client => "client.pem",
        }
    }
}

/// The name of a credential, by which a node admits its holder.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Name(String);

/// Text that is no [`Name`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{0:?} cannot name a credential: use up to 63 of a-z, 0-9, _ and -, with no - at either end"
)]
pub struct BadName(String);

impl Name {
    /// The name.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The name in a client's certificate, which has been verified.
    pub(crate) fn of_client(certificate: &CertificateDer<'_>) -> Option<Self> {
        let certificate = webpki::EndEntityCert::try_from(certificate).ok()?;
        certificate.valid_dns_names().find_map(|name| {
            let label = name.strip_suffix(CLIENT_DOMAIN)?.strip_suffix('.')?;
            label.parse().ok()
        })
    }
}

impl FromStr for Name {
    type Err = BadName;

    fn from_str(text: &str) -> Result<Self, BadName> {
        let is_allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_' | b'-');
        let is_label = (1..=63).contains(&text.len())
            && text.bytes().all(is_allowed)
            && text.trim_matches('-') == text;
        match is_label {
            true => Ok(Self(text.to_owned())),
            false => Err(BadName(text.to_owned())),
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A client's credential, ready for connecting.
#[derive(Clone, Debug)]
pub struct Keys(Arc<ClientConfig>, Arc<Notary>);

impl Keys {
    /// Reads `client.pem` in `folder`.
    pub fn load(folder: &Path) -> Result<Self, KeysError> {
        load(folder, Role::Client, |credential| Self::of(&credential))
    }

    fn of(credential: &Credential) -> Result<Self, Flaw> {
        let chain = vec![credential.certificate.clone()];
        let mut config = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])?
            .with_root_certificates(Arc::clone(&credential.authority))
            .with_client_auth_cert(chain, credential.key.clone_key())?;
        config.resumption = Resumption::disabled();
        Ok(Self(Arc::new(config), Arc::new(Notary::new(credential)?)))
    }

    pub(crate) fn notary(&self) -> &Notary {
        &self.1
    }

    /// How its holder speaks TLS, to a server called [`NODE_DOMAIN`].
    pub fn config(&self) -> Arc<ClientConfig> {
        Arc::clone(&self.0)
    }
}

/// A node's credential, ready for accepting.
#[derive(Clone, Debug)]
pub struct NodeKeys(Arc<ServerConfig>, Keys, Arc<Seal>);

impl NodeKeys {
    /// Reads `node.pem` in `folder`.
    pub fn load(folder: &Path) -> Result<Self, KeysError> {
        load(folder, Role::Node, |credential| {
            let (dialling, seal) = (Keys::of(&credential)?, Seal::new(&credential)?);
            let clients =
                WebPkiClientVerifier::builder_with_provider(credential.authority, provider());
            let mut config = ServerConfig::builder_with_provider(provider())
                .with_protocol_versions(&[&TLS13])?
                .with_client_cert_verifier(clients.build()?)
                .with_single_cert(vec![credential.certificate], credential.key)?;
            // Every connection shows its certificate.
            config.send_tls13_tickets = 0;
            Ok(Self(Arc::new(config), dialling, Arc::new(seal)))
        })
    }

    /// The same credential, ready for connecting to another node.
    pub(crate) fn for_dialling(&self) -> &Keys {
        &self.1
    }

    pub(crate) fn seal(&self) -> &Seal {
        &self.2
    }

    /// How its holder speaks TLS.
    pub fn config(&self) -> Arc<ServerConfig> {
        Arc::clone(&self.0)
    }
}

/// A credential's parts as PEM, for speaking TLS to etcd.
#[derive(Clone)]
pub struct Pem {
    /// Its holder's certificate.
    pub certificate: String,
    /// The authority's.
    pub authority: String,
    /// Its holder's private key.
    pub key: String,
}

impl Pem {
    /// Reads a role's file in `folder`.
    pub fn load(folder: &Path, role: Role) -> Result<Self, KeysError> {
        let path = folder.join(role.file_name());
        let text = read(&path)?;
        let parts: Vec<_> = text.split_inclusive(END_OF_CERTIFICATE).collect();
        let flaw = || KeysError::Damaged(path, "it must hold two certificates".to_owned());
        let parts: [&str; 3] = parts.try_into().map_err(|_| flaw())?;
        let [certificate, authority, key] = parts.map(str::to_owned);
        Ok(Self {
            certificate,
            authority,
            key,
        })
    }
}

#[allow(
    deprecated,
    reason = "ring has no post-quantum key exchange; the docs say so"
)]
fn provider() -> Arc<CryptoProvider> {
    use ring::cipher_suite::{TLS13_AES_128_GCM_SHA256, TLS13_CHACHA20_POLY1305_SHA256};
    Arc::new(CryptoProvider {
        // The quickest first, since every byte of a copy goes through it.
        cipher_suites: vec![TLS13_AES_128_GCM_SHA256, TLS13_CHACHA20_POLY1305_SHA256],
        ..ring::default_provider()
    })
}

type Flaw = Box<dyn std::error::Error>;

struct Credential {
    certificate: CertificateDer<'static>,
    authority: Arc<RootCertStore>,
    key: PrivateKeyDer<'static>,
}

impl Credential {
    fn parse(text: &str) -> Result<Self, Flaw> {
        let certificates: Result<Vec<_>, _> =
            CertificateDer::pem_slice_iter(text.as_bytes()).collect();
        let [certificate, root] = certificates?
            .try_into()
            .map_err(|_| "it must hold two certificates")?;
        let mut authority = RootCertStore::empty();
        authority.add(root)?;
        Ok(Self {
            certificate,
            authority: Arc::new(authority),
            key: PrivateKeyDer::from_pem_slice(text.as_bytes())?,
        })
    }
}

fn load<T>(
    folder: &Path,
    role: Role,
    configure: impl FnOnce(Credential) -> Result<T, Flaw>,
) -> Result<T, KeysError> {
    let path = folder.join(role.file_name());
    Credential::parse(&read(&path)?)
        .and_then(configure)
        .map_err(|flaw| KeysError::Damaged(path, flaw.to_string()))
}

/// The PEM in a file of a format that this release knows.
fn read(path: &Path) -> Result<String, KeysError> {
    let bytes = fs::read(path).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => KeysError::Missing(path.to_owned()),
        _ => KeysError::Io(path.to_owned(), error),
    })?;
    if fs::metadata(path).is_ok_and(|file| file.permissions().mode() & 0o004 != 0) {
        log::warn!("every user may read the private key in {path:?}: `chmod 600` it");
    }
    let text = String::from_utf8_lossy(&bytes);
    let (first, rest) = text.split_once('\n').unwrap_or_default();
    match first.trim_end().strip_prefix(FORMAT_PREFIX) {
        Some(FORMAT_VERSION) => Ok(rest.to_owned()),
        Some(version) => Err(KeysError::Version(path.to_owned(), version.to_owned())),
        None => Err(KeysError::Damaged(
            path.to_owned(),
            "its first line gives no format".to_owned(),
        )),
    }
}
