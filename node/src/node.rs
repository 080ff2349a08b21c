//! A node as its users hold it, whether it runs inside their process or is `margay node`.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use margay_abi::Uuid;

use crate::authority::Authority;
use crate::connection::Connection;
use crate::{
    Applicant, Config, Gpu, GpuSpec, Installation, Membership, NodeError, Origin, Petition,
    Refusal, Rejection, Reservation, Tenant,
};

#[derive(Clone, Debug)]
pub(crate) enum Place {
    Here(Arc<Authority>),
    Socket(PathBuf),
}

/// The authority over some of a host's GPUs.
#[derive(Clone, Debug)]
pub struct Node {
    pub(crate) place: Place,
    driver: PathBuf,
    /// Whom [`admit_tenant`](Self::admit_tenant) admits.
    applicant: Applicant,
    devices: Vec<Uuid>,
}

impl Node {
    /// A node inside the running `margay` program, with no limits. No specs mean [`GpuSpec::Auto`].
    pub fn new(specs: &[GpuSpec]) -> Result<Self, NodeError> {
        Self::with_installation(Installation::current()?, specs)
    }

    /// Likewise, with workers that come from `installation`.
    pub fn with_installation(
        installation: Installation,
        specs: &[GpuSpec],
    ) -> Result<Self, NodeError> {
        let mut config = Config::default();
        config.node.gpus = specs.iter().cloned().map(Into::into).collect();
        Self::start(installation, config)
    }

    /// A node inside this process.
    pub fn start(installation: Installation, config: Config) -> Result<Self, NodeError> {
        let authority = Authority::new(installation, config)?;
        Ok(Self {
            driver: authority.launcher.driver(),
            applicant: Applicant::new("local", Origin::Run),
            devices: uuids(&authority.launcher.gpus),
            place: Place::Here(authority),
        })
    }

    /// The `margay node` that listens at `socket`, if it would admit `applicant`.
    pub fn connect(socket: &Path, applicant: Applicant) -> Result<Self, NodeError> {
        let welcome = Connection::open(socket, &applicant)?.1;
        Ok(Self {
            place: Place::Socket(std::path::absolute(socket)?),
            driver: welcome.driver,
            applicant,
            devices: uuids(&welcome.gpus),
        })
    }

    /// The same node, as the source of workers for `applicant`, if it would admit it.
    pub fn serving(self, applicant: Applicant) -> Result<Self, Refusal> {
        let devices = uuids(&self.offer(&applicant)?);
        Ok(Self {
            applicant,
            devices,
            ..self
        })
    }

    /// The library that its workers load, by path or by a name for the dynamic loader.
    pub fn driver(&self) -> PathBuf {
        self.driver.clone()
    }

    /// The devices that the clients of [`admit_tenant`](Self::admit_tenant) get.
    pub fn devices(&self) -> &[Uuid] {
        &self.devices
    }

    /// The GPUs that an applicant would get now, in the order in which its clients would see them.
    pub fn offer(&self, applicant: &Applicant) -> Result<Vec<Gpu>, Refusal> {
        match &self.place {
            Place::Here(authority) => authority.offer(applicant),
            Place::Socket(path) => Ok(Connection::open(path, applicant)?.1.gpus),
        }
    }

    /// Admits a group of clients that may share memory.
    pub fn admit(&self, applicant: Applicant) -> Result<Tenant, Refusal> {
        let tenant = Tenant::new(self.place.clone(), applicant);
        tenant.gpus()?;
        Ok(tenant)
    }

    /// Its face to a pool, if it runs in this process.
    pub fn membership(&self) -> Option<Membership> {
        match &self.place {
            Place::Here(authority) => Some(Membership(Arc::clone(authority))),
            Place::Socket(_) => None,
        }
    }

    /// Grants a claim of the pool's to a remote tenant.
    pub fn reserve(&self, tenant: &str, petition: Petition) -> Result<Reservation, Rejection> {
        let membership = self.membership();
        let here = membership.ok_or_else(|| Rejection::for_good("the node is in no pool"))?;
        here.0.reserve(tenant, None, petition)
    }

    /// One boot of the VM, or the one `margay run`, that this node serves.
    ///
    /// It does not wait for the node, which decides when the first worker is asked for.
    pub fn admit_tenant(&self) -> io::Result<Tenant> {
        Ok(Tenant::new(self.place.clone(), self.applicant.clone()))
    }
}

fn uuids(gpus: &[Gpu]) -> Vec<Uuid> {
    gpus.iter().map(|gpu| gpu.uuid).collect()
}
