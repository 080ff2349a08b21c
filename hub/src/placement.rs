//! Where a tenant's GPUs are.

use std::process::Command;
use std::sync::Arc;
use std::{io, thread};

use margay_abi::Uuid;
use margay_control::{Control, Socket};
use margay_node::{Node, Tenant, Worker};
use margay_wire::sites::{Distance, MAX_SITES};

use crate::Crew;
use crate::switchboard::{self, Member};

/// Makes the command that starts a relay for one of a tenant's clients.
pub type RelayCommand = Box<dyn Fn() -> Command + Send + Sync>;

/// A node that has some of a tenant's GPUs.
pub enum Source {
    /// This host's.
    Local(Node),
    /// Another host's. The function is called once for each admission of the tenant.
    Remote(Box<dyn Fn() -> RelayCommand + Send + Sync>),
}

/// GPUs that one client cannot have.
#[derive(Debug, thiserror::Error)]
#[error("the GPUs are on {0} nodes, and one program can use at most {MAX_SITES}")]
pub struct PlacementError(usize);

/// A tenant's GPUs, in the order in which its programs number them.
pub struct Placement {
    sources: Vec<Source>,
    /// Each GPU, and the position of its source. A source has its own in the same order.
    devices: Arc<[(usize, Uuid)]>,
    /// What gives the right to them for as long as it lasts.
    title: Option<Box<dyn Send + Sync>>,
    steward: Option<Box<dyn Fn() -> RelayCommand + Send + Sync>>,
}

impl From<Node> for Placement {
    fn from(node: Node) -> Self {
        Self {
            devices: node.devices().iter().map(|&uuid| (0, uuid)).collect(),
            sources: vec![Source::Local(node)],
            title: None,
            steward: None,
        }
    }
}

impl Placement {
    /// GPUs from these sources. Each of `devices` has the position of its source.
    pub fn new(sources: Vec<Source>, devices: Vec<(usize, Uuid)>) -> Result<Self, PlacementError> {
        if !(1..=MAX_SITES.into()).contains(&sources.len()) {
            return Err(PlacementError(sources.len()));
        }
        let devices = devices.into();
        Ok(Self {
            sources,
            devices,
            steward: None,
            title: None,
        })
    }

    /// The same, keeping something such as a claim on its GPUs until it is dropped.
    #[must_use]
    pub fn keeping(mut self, title: impl Send + Sync + 'static) -> Self {
        self.title = Some(Box::new(title));
        self
    }

    /// Whether it has GPUs on this host and on others, between which only a steward copies directly.
    pub fn is_mixed(&self) -> bool {
        let is_local = |source: &Source| matches!(source, Source::Local(_));
        self.sources.len() > 1 && self.sources.iter().any(is_local)
    }

    /// Gives each client a steward, which takes the place of one node. The function is called once
    /// for each admission of the tenant.
    pub fn add_steward(
        &mut self,
        admit: impl Fn() -> RelayCommand + Send + Sync + 'static,
    ) -> Result<(), PlacementError> {
        if self.sources.len() >= MAX_SITES.into() {
            return Err(PlacementError(self.sources.len() + 1));
        }
        self.steward = Some(Box::new(admit));
        Ok(())
    }

    /// Admits a group of clients that may share memory: one boot of a VM, or one `margay run`.
    /// It does not block.
    pub fn admit(&self) -> io::Result<Tenancy> {
        let admit = |source: &Source| match source {
            Source::Local(node) => node.admit_tenant().map(Starter::Worker),
            Source::Remote(admit) => Ok(Starter::Relay(admit(), Distance::REMOTE)),
        };
        // Last, so that a pause stops it only once the worker needs it no more.
        let steward = self.steward.iter();
        let steward = steward.map(|admit| Ok(Starter::Relay(admit(), Distance::STEWARD)));
        let starters = self.sources.iter().map(admit).chain(steward);
        Ok(Tenancy {
            starters: starters.collect::<io::Result<_>>()?,
            devices: Arc::clone(&self.devices),
        })
    }
}

enum Starter {
    Worker(Tenant),
    Relay(RelayCommand, Distance),
}

/// One admission of a tenant, at all its nodes.
pub struct Tenancy {
    starters: Vec<Starter>,
    devices: Arc<[(usize, Uuid)]>,
}

impl Tenancy {
    /// Starts a crew for a client in a VM, and returns it with its control socket.
    pub fn start(&self) -> io::Result<(Crew, Control)> {
        if let [Starter::Worker(tenant)] = &self.starters[..] {
            let (worker, control) = tenant.start_worker()?;
            return Ok((Crew::new(vec![worker])?, control));
        }
        let (ours, theirs) = Socket::pair()?;
        Ok((
            self.connect(self.start_members()?, theirs)?,
            Control::new(ours),
        ))
    }

    /// Starts a crew for the client at the other end of `control`.
    pub fn start_on(&self, control: Socket) -> io::Result<Crew> {
        if let [Starter::Worker(tenant)] = &self.starters[..] {
            return Crew::new(vec![tenant.start_worker_on(control)?]);
        }
        match self.start_members() {
            Ok(members) => self.connect(members, control),
            Err(error) => {
                // The client may have gone.
                let _ = margay_node::refuse(control, &error);
                Err(error)
            }
        }
    }

    fn start_members(&self) -> io::Result<Vec<(Worker, Member)>> {
        self.starters.iter().map(Starter::start).collect()
    }

    fn connect(&self, members: Vec<(Worker, Member)>, control: Socket) -> io::Result<Crew> {
        let (workers, members): (Vec<_>, Vec<_>) = members.into_iter().unzip();
        let devices = Arc::clone(&self.devices);
        thread::Builder::new()
            .name("hub".to_owned())
            .spawn(move || switchboard::serve(control, &members, &devices))?;
        Crew::new(workers)
    }
}

impl Starter {
    fn start(&self) -> io::Result<(Worker, Member)> {
        let ((worker, control), distance) = match self {
            Self::Worker(tenant) => (tenant.start_worker()?, Distance::LOCAL),
            Self::Relay(command, distance) => {
                let (ours, theirs) = Socket::pair()?;
                let relay = Worker::spawn(command(), theirs)?;
                ((relay, Control::new(ours)), *distance)
            }
        };
        Ok((worker, Member { control, distance }))
    }
}
