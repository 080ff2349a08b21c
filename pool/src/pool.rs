//! One pool, and how this process reaches it.

use std::cmp::Reverse;
use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use etcd_client::{Certificate, Identity, TlsOptions};
use margay_fabric::keys::{Pem, Role};
use margay_fabric::{Keys, NodeAddress};
use margay_node::{Policy, PoolSettings};
use rustix::fs::{Access, access};

use crate::etcd::Etcd;
use crate::record::Layout;
use crate::route::{Vantage, this_host};
use crate::view::{Site, View, When, size};
use crate::{PoolError, Reach, Request, Route};

const DEFAULT_LEASE: Duration = Duration::from_secs(15);
/// The shortest that etcd grants.
const SHORTEST_LEASE: Duration = Duration::from_secs(2);
/// How often a lease is renewed in its life.
const RENEWALS: u32 = 3;
/// etcd gets until the next renewal to answer, and at least this long.
const LEAST_PATIENCE: Duration = Duration::from_secs(5);
const ETCD_PORT: u16 = 2379;

/// A pool. It connects to etcd when it is first used, and its clones share the connection.
#[derive(Clone, Debug)]
pub struct Pool {
    pub(crate) etcd: Arc<Etcd>,
    pub(crate) layout: Layout,
    pub(crate) lease: Duration,
    pub(crate) policy: Policy,
    keys: Option<Keys>,
}

impl Pool {
    /// The pool that the settings name, with a role's credential from the folder `keys`.
    pub fn new(
        settings: &PoolSettings,
        keys: Option<&Path>,
        role: Role,
    ) -> Result<Self, PoolError> {
        let text = settings.etcd.as_deref().unwrap_or_default();
        let urls = urls(text).ok_or_else(|| PoolError::Url(text.to_owned()))?;
        let is_encrypted = urls[0].starts_with("https");
        let tls = is_encrypted.then(|| tls(settings, keys, role));
        let lease = settings
            .lease
            .map(|it| Duration::from_secs(it.get().into()));
        let lease = lease.unwrap_or(DEFAULT_LEASE).max(SHORTEST_LEASE);
        let patience = (lease / RENEWALS).max(LEAST_PATIENCE);
        let client_keys = keys.filter(|_| role == Role::Client);
        Ok(Self {
            layout: Layout::new(settings.name.as_deref().unwrap_or("default"))?,
            etcd: Arc::new(Etcd::new(urls, tls.transpose()?, patience)?),
            lease,
            policy: settings.policy.unwrap_or_default(),
            keys: client_keys.map(Keys::load).transpose()?,
        })
    }

    /// How often leases are renewed, and nodes report what is used.
    pub fn period(&self) -> Duration {
        self.lease / RENEWALS
    }

    pub(crate) fn vantage(&self, sockets: &[PathBuf]) -> Vantage {
        let sockets = sockets.iter().flat_map(std::path::absolute);
        let is_open = |socket: &PathBuf| access(socket, Access::WRITE_OK).is_ok();
        Vantage {
            host: this_host(),
            sockets: sockets.filter(is_open).collect(),
            keys: self.keys.clone(),
            has_rdma: self.keys.is_some() && margay_fabric::has_rdma(),
        }
    }

    /// The nodes that will lend this much far memory, the best first: those over RDMA, and then
    /// those with most. There is at least one. Nothing is claimed, so a node may still refuse.
    pub fn memory_nodes(&self, bytes: u64) -> Result<Vec<NodeAddress>, PoolError> {
        let vantage = self.vantage(&[]);
        let view = View::read(self, |node| vantage.route(node, None))?;
        let candidate = |site: &Site| match &site.route {
            Some(route @ Route::Remote(address)) if !site.record.draining => {
                Some((route.reach(), site.record.far_free?, address.clone()))
            }
            _ => None,
        };
        let mut nodes: Vec<(Reach, _, _)> = view.sites.iter().filter_map(candidate).collect();
        let most = nodes.iter().map(|&(_, free, _)| free).max().unwrap_or(0);
        if nodes.is_empty() || most < bytes {
            return Err(PoolError::Busy {
                wanted: format!("{} of far memory on one node", size(bytes.max(1 << 20))),
                cure: "ask for less at a time, or give a node --lend-memory",
                stock: format!(
                    "The pool has {} nodes, {} of them in reach and lending memory, and the most free on one is {}",
                    view.sites.len(),
                    nodes.len(),
                    size(most)
                ),
            });
        }
        nodes.retain(|&(_, free, _)| free >= bytes);
        nodes.sort_by_key(|&(reach, free, _)| (reach, Reverse(free)));
        Ok(nodes.into_iter().map(|(.., address)| address).collect())
    }

    /// How many GPUs a license can stand for now: those that its jobs hold, and those that a
    /// request like `each` would find free.
    pub fn supply(&self, license: &str, each: &Request) -> Result<usize, PoolError> {
        // The jobs run on other hosts, so what this one can reach says nothing.
        let mut view = View::read(self, |_| Some(Route::Local(PathBuf::new())))?;
        view.read_all_claims(self)?;
        let offers = |site: &Site| {
            let is_listed =
                |reach: Reach| site.record.transports.iter().any(|it| it == reach.name());
            each.reach
                .is_none_or(|reach| reach == Reach::Local || is_listed(reach))
        };
        let free = view.offers(each, When::Now);
        let free = free.filter(|offer| offers(&view.sites[offer.node]));
        let claims = view.sites.iter().flat_map(|site| &site.claims);
        let held = claims
            .flat_map(|(_, claims)| claims)
            .map(|(_, claim)| claim);
        let held = held.filter(|claim| claim.license.as_deref() == Some(license));
        let counts = free.map(|offer| offer.gpus.len());
        Ok(counts.chain(held.map(|claim| claim.gpus.len())).sum())
    }
}

/// One URL for each member, all with one scheme. A bare host is reached with TLS.
fn urls(text: &str) -> Option<Vec<String>> {
    let url = |text: &str| {
        let text = text.trim().trim_end_matches('/');
        let (scheme, rest) = text.split_once("://").unwrap_or(("https", text));
        let NodeAddress { host, .. } = format!("tcp://{rest}").parse().ok()?;
        let is_loopback =
            host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        match scheme {
            "http" if !is_loopback => log::warn!(
                "etcd at {text} has no TLS: whoever is on the path can read and change the pool's records"
            ),
            "http" | "https" => {}
            _ => return None,
        }
        Some(match rest.contains(':') && !rest.ends_with(']') {
            true => format!("{scheme}://{rest}"),
            false => format!("{scheme}://{rest}:{ETCD_PORT}"),
        })
    };
    let urls: Vec<_> = text.split(',').map(url).collect::<Option<_>>()?;
    let is_alike = |url: &String| url.starts_with("https") == urls[0].starts_with("https");
    urls.iter().all(is_alike).then_some(urls)
}

/// The settings' files, and the cluster's credential for what they leave out.
fn tls(settings: &PoolSettings, keys: Option<&Path>, role: Role) -> Result<TlsOptions, PoolError> {
    let read = |path: &PathBuf| fs::read(path).map_err(|it| PoolError::File(path.clone(), it));
    let own = keys.map(|folder| Pem::load(folder, role)).transpose()?;
    let authority = match (&settings.ca, &own) {
        (Some(path), _) => Certificate::from_pem(read(path)?),
        (None, Some(own)) => Certificate::from_pem(&own.authority),
        (None, None) => {
            let urls = settings.etcd.clone();
            return Err(PoolError::NoCredentials(urls.unwrap_or_default()));
        }
    };
    let identity = match (&settings.certificate, &settings.key) {
        (Some(certificate), Some(key)) => Some(Identity::from_pem(read(certificate)?, read(key)?)),
        (None, None) => own.map(|own| Identity::from_pem(own.certificate, own.key)),
        _ => return Err(PoolError::HalfCredential),
    };
    let options = TlsOptions::new().ca_certificate(authority);
    Ok(identity.into_iter().fold(options, TlsOptions::identity))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_has_tls_and_the_usual_port_unless_it_says() {
        let all = ["https://a:2379", "https://[::1]:2379", "https://b:1"];
        assert_eq!(urls("a, [::1],https://b:1/").unwrap(), all);
        assert_eq!(urls("http://localhost").unwrap(), ["http://localhost:2379"]);
        for text in [
            "",
            "a,",
            "tcp://a",
            "https://a/v3",
            "a:b",
            "a,http://localhost",
        ] {
            assert_eq!(urls(text), None, "{text}");
        }
    }
}
