//! Statements that a node signs, so that they can pass through a guest and still be believed.

use std::sync::Arc;

use margay_wire::codec::{Reader, Writer};
use rustls::SignatureScheme::{ECDSA_NISTP256_SHA256, ECDSA_NISTP384_SHA384};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::sign::SigningKey;
use webpki::ring::{ECDSA_P256_SHA256, ECDSA_P384_SHA384};

use super::{Credential, Flaw, NODE_DOMAIN, provider};

/// Comes before all that is signed, so that no signature passes for one of TLS's.
const PREAMBLE: &[u8] = b"margay sealed statement 1\0";

/// What a node signs with.
#[derive(Debug)]
pub struct Seal {
    certificate: CertificateDer<'static>,
    key: Arc<dyn SigningKey>,
}

impl Seal {
    pub(super) fn new(credential: &Credential) -> Result<Self, Flaw> {
        Ok(Self {
            certificate: credential.certificate.clone(),
            key: (provider().key_provider).load_private_key(credential.key.clone_key())?,
        })
    }

    /// The statement, the node's certificate and its signature, as three lists of bytes.
    pub fn close(&self, statement: &[u8]) -> Result<Vec<u8>, rustls::Error> {
        let signer = (self.key).choose_scheme(&[ECDSA_NISTP256_SHA256, ECDSA_NISTP384_SHA384]);
        let signer = signer
            .ok_or_else(|| rustls::Error::General("the key is neither P-256 nor P-384".into()))?;
        let mut sealed = Vec::new();
        sealed.put_list(statement);
        sealed.put_list(&self.certificate);
        sealed.put_list(&signer.sign(&[PREAMBLE, statement].concat())?);
        Ok(sealed)
    }
}

/// Knows the seals of a cluster's nodes.
#[derive(Debug)]
pub struct Notary(Arc<WebPkiServerVerifier>);

impl Notary {
    pub(super) fn new(credential: &Credential) -> Result<Self, Flaw> {
        let authority = Arc::clone(&credential.authority);
        let verifier = WebPkiServerVerifier::builder_with_provider(authority, provider());
        Ok(Self(verifier.build()?))
    }

    /// The statement, if a node of the cluster has signed it.
    pub fn open<'a>(&self, sealed: &'a [u8]) -> Option<&'a [u8]> {
        let mut reader = Reader::new(sealed);
        let mut next = || reader.bytes().ok();
        let (statement, certificate, signature) = (next()?, next()?.into(), next()?);
        let name = ServerName::try_from(NODE_DOMAIN).ok()?;
        (self.0)
            .verify_server_cert(&certificate, &[], &name, &[], UnixTime::now())
            .ok()?;
        let signed = [PREAMBLE, statement].concat();
        let signer = webpki::EndEntityCert::try_from(&certificate).ok()?;
        let is_signed = |scheme| signer.verify_signature(scheme, &signed, signature).is_ok();
        (is_signed(ECDSA_P384_SHA384) || is_signed(ECDSA_P256_SHA256)).then_some(statement)
    }
}
