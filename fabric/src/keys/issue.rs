//! Making credentials.

use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};

use super::{
    CLIENT_DOMAIN, END_OF_CERTIFICATE, FORMAT_PREFIX, FORMAT_VERSION, KeysError, NODE_DOMAIN, Name,
    Role,
};

/// Holds the authority's certificate and private key. No node or client needs it.
const AUTHORITY_FILE: &str = "authority.pem";
/// The name of the credentials that come with a new authority.
const FIRST_NAME: &str = "default";

/// A cluster's authority, which makes its credentials.
#[derive(Debug)]
pub struct Authority {
    folder: PathBuf,
    certificate: String,
    issuer: Issuer<'static, KeyPair>,
}

impl Authority {
    /// Makes a new cluster in `folder`: an authority, and a node's and a client's credential, both
    /// named `default`.
    pub fn create(folder: &Path) -> Result<Self, KeysError> {
        let roles = [Role::Node, Role::Client];
        let files = [AUTHORITY_FILE]
            .into_iter()
            .chain(roles.map(Role::file_name));
        if let Some(taken) = files
            .map(|file| folder.join(file))
            .find(|path| path.exists())
        {
            return Err(KeysError::Exists(taken));
        }
        let key = KeyPair::generate()?;
        let certificate = own_parameters().self_signed(&key)?.pem();
        write(
            folder,
            AUTHORITY_FILE,
            &[&certificate, &key.serialize_pem()],
        )?;
        let authority = Self::open(folder)?;
        for role in roles {
            authority.issue_into(folder, role, FIRST_NAME)?;
        }
        Ok(authority)
    }

    /// The authority that [`create`](Self::create) left in `folder`.
    pub fn open(folder: &Path) -> Result<Self, KeysError> {
        let path = folder.join(AUTHORITY_FILE);
        let text = super::read(&path)?;
        let damaged = |flaw: String| KeysError::Damaged(path.clone(), flaw);
        let (certificate, key) = text
            .split_once(END_OF_CERTIFICATE)
            .ok_or_else(|| damaged("it holds no certificate".to_owned()))?;
        let key = KeyPair::from_pem(key).map_err(|error| damaged(error.to_string()))?;
        Ok(Self {
            folder: folder.to_owned(),
            certificate: [certificate, END_OF_CERTIFICATE, "\n"].concat(),
            issuer: Issuer::new(own_parameters(), key),
        })
    }

    /// Makes one more credential, in a keys folder of its own, and returns that folder.
    pub fn issue(&self, role: Role, name: &Name) -> Result<PathBuf, KeysError> {
        let group = match role {
            Role::Node => "nodes",
            Role::Client => "clients",
        };
        let folder = self.folder.join(group).join(name.as_str());
        self.issue_into(&folder, role, name.as_str())?;
        Ok(folder)
    }

    /// Makes the files with which an etcd server at `host` speaks TLS, and returns their folder.
    pub fn issue_for_etcd(&self, host: &str) -> Result<PathBuf, KeysError> {
        use ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
        // No etcd may pass for a node or a client.
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-.:".contains(c);
        let is_ours = host
            .trim_end_matches('.')
            .to_lowercase()
            .ends_with(".invalid");
        if host.is_empty() || host.starts_with('.') || !host.chars().all(is_allowed) || is_ours {
            return Err(KeysError::Host(host.to_owned()));
        }
        // Its members connect to each other.
        let purposes = vec![ServerAuth, ClientAuth];
        let (certificate, key) = self.sign(host, vec![host.to_owned()], purposes)?;
        let folder = self.folder.join("etcd").join(host);
        write(&folder, "key.pem", &[&key])?;
        write(&folder, "certificate.pem", &[&certificate])?;
        write(&folder, "ca.pem", &[&self.certificate])?;
        Ok(folder)
    }

    fn issue_into(&self, folder: &Path, role: Role, name: &str) -> Result<(), KeysError> {
        use ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
        let (domains, purposes) = match role {
            // A node may connect too, so that one day it can copy straight to another.
            Role::Node => (
                vec![NODE_DOMAIN.to_owned(), format!("{name}.{NODE_DOMAIN}")],
                vec![ServerAuth, ClientAuth],
            ),
            Role::Client => (vec![format!("{name}.{CLIENT_DOMAIN}")], vec![ClientAuth]),
        };
        let (certificate, key) = self.sign(name, domains, purposes)?;
        let parts: [&str; 3] = [&certificate, &self.certificate, &key];
        write(folder, role.file_name(), &parts)
    }

    /// A new certificate and its private key, as PEM.
    fn sign(
        &self,
        name: &str,
        domains: Vec<String>,
        purposes: Vec<ExtendedKeyUsagePurpose>,
    ) -> Result<(String, String), KeysError> {
        let mut parameters = CertificateParams::new(domains)?;
        parameters.distinguished_name = called(name);
        parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        parameters.extended_key_usages = purposes;
        let key = KeyPair::generate()?;
        let certificate = parameters.signed_by(&key, &self.issuer)?.pem();
        Ok((certificate, key.serialize_pem()))
    }
}

/// These are part of the format: a later credential must name its issuer as the first ones did.
fn own_parameters() -> CertificateParams {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name = called("Margay cluster authority");
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    parameters
}

fn called(name: &str) -> DistinguishedName {
    let mut subject = DistinguishedName::new();
    subject.push(DnType::CommonName, name);
    subject
}

/// Writes a new file that only this user can read.
fn write(folder: &Path, file_name: &str, parts: &[&str]) -> Result<(), KeysError> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    made.map_err(|error| KeysError::Io(folder.to_owned(), error))?;
    let path = folder.join(file_name);
    let text = format!("{FORMAT_PREFIX}{FORMAT_VERSION}\n{}", parts.concat());
    let mut options = File::options();
    options.write(true).create_new(true).mode(0o600);
    options
        .open(&path)
        .and_then(|mut file| {
            file.write_all(text.as_bytes())
                .and_then(|()| file.sync_all())
        })
        .map_err(|error| match error.kind() {
            io::ErrorKind::AlreadyExists => KeysError::Exists(path),
            _ => KeysError::Io(path, error),
        })
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::PermissionsExt;

    use super::*;
    use crate::keys::{Keys, NodeKeys};

    #[test]
    fn keys_are_private_and_never_overwritten() {
        let parent = tempfile::tempdir().unwrap();
        let folder = parent.path().join("keys");
        Authority::create(&folder).unwrap();
        let (authority, name) = (Authority::open(&folder).unwrap(), "a-1".parse().unwrap());
        let added = authority.issue(Role::Client, &name).unwrap();
        let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
        assert_eq!([mode(&folder), mode(&added)], [0o700; 2]);
        for path in [folder.join(AUTHORITY_FILE), added.join("client.pem")] {
            assert_eq!(mode(&path), 0o600);
        }
        assert!(Keys::load(&added).is_ok() && NodeKeys::load(&folder).is_ok());

        let again = authority.issue(Role::Client, &name);
        assert!(matches!(again, Err(KeysError::Exists(_))));
        assert!(matches!(
            Authority::create(&added),
            Err(KeysError::Exists(_))
        ));
        assert!(!added.join(AUTHORITY_FILE).exists());
    }

    #[test]
    fn each_kind_of_bad_file_is_told_apart() {
        let folder = tempfile::tempdir().unwrap();
        let (folder, path) = (folder.path(), folder.path().join("client.pem"));
        assert!(matches!(Keys::load(folder), Err(KeysError::Missing(_))));
        Authority::create(folder).unwrap();
        let text = fs::read_to_string(&path).unwrap();
        fs::write(&path, text.replace("keys 1", "keys 2")).unwrap();
        assert!(matches!(Keys::load(folder), Err(KeysError::Version(..))));
        for damaged in ["", &text[..text.len() / 2], &text[14..]] {
            fs::write(&path, damaged).unwrap();
            assert!(matches!(Keys::load(folder), Err(KeysError::Damaged(..))));
        }
    }

    #[test]
    fn a_name_is_one_label() {
        for text in ["", "-a", "a-", "a.b", "../a", "A", &"a".repeat(64)] {
            assert!(text.parse::<Name>().is_err(), "{text}");
        }
    }
}
