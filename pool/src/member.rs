//! A node in a pool: it keeps its records in etcd, under a lease.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fs, io};

use margay_fabric::{DEFAULT_PORT, NodeAddress};
use margay_node::{Membership, Occupancy, PoolSettings};

use crate::etcd::{Entry, Guard, Lease};
use crate::keeper::{Trouble, await_end};
use crate::record::{Record, VERSION, check_name};
use crate::route::{host_name, this_host};
use crate::usage::Meter;
use crate::{GpuGroup, NodeRecord, Pool, PoolError, Reach};

/// The least time between two records, however many tenants come and go.
const PACE: Duration = Duration::from_millis(20);
/// Free memory is told in steps of this, so that an idle node seldom writes.
const MEMORY_STEP: u64 = 64 << 20;

/// What a node is called in its pool, and where it is found.
#[derive(Clone, Debug)]
pub struct Address {
    name: String,
    socket: PathBuf,
    /// As `HOST:PORT`, unless it serves only its own host.
    remote: Option<String>,
}

impl Address {
    /// That of a node which serves its host at `socket`, and others at `bound`.
    pub fn new(
        settings: &PoolSettings,
        socket: PathBuf,
        bound: Option<SocketAddr>,
    ) -> Result<Self, PoolError> {
        let remote = |bound: SocketAddr| {
            let text = match &settings.advertise {
                Some(text) if text.contains(':') && !text.ends_with(']') => text.clone(),
                Some(host) => format!("{host}:{}", bound.port()),
                None if bound.ip().is_unspecified() => format!("{}:{}", host_name(), bound.port()),
                None => bound.to_string(),
            };
            match format!("tcp://{text}").parse::<NodeAddress>() {
                Ok(_) => Ok(text),
                Err(_) => Err(PoolError::Advertised(text)),
            }
        };
        let name = settings.node.clone().unwrap_or_else(|| match bound {
            Some(bound) if bound.port() != DEFAULT_PORT => {
                format!("{}:{}", host_name(), bound.port())
            }
            _ => host_name(),
        });
        Ok(Self {
            name: check_name(&name)?.to_owned(),
            socket: std::path::absolute(socket)?,
            remote: bound.map(remote).transpose()?,
        })
    }
}

/// A node that is published. Dropping it takes the node out of the pool.
#[derive(Debug)]
pub struct Member {
    is_over: Arc<AtomicBool>,
    thread: JoinHandle<()>,
    patience: Duration,
}

impl Pool {
    /// Publishes a node from now on, whenever etcd can be reached. `joined` is called the first time.
    pub fn join(
        &self,
        node: Membership,
        address: Address,
        joined: impl FnOnce(&str) + Send + 'static,
    ) -> io::Result<Member> {
        let is_over = Arc::new(AtomicBool::new(false));
        let publisher = Publisher {
            pool: self.clone(),
            node,
            record: NodeRecord {
                version: VERSION,
                host: this_host(),
                socket: address.socket,
                address: address.remote.unwrap_or_default(),
                ..NodeRecord::default()
            },
            name: address.name,
            lease: None,
            published: Vec::new(),
        };
        let stop = Arc::clone(&is_over);
        let thread = thread::Builder::new().name("publisher".to_owned());
        let thread = thread.spawn(move || publisher.run(&stop, joined))?;
        Ok(Member {
            is_over,
            thread,
            patience: self.etcd.patience,
        })
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.is_over.store(true, Ordering::SeqCst);
        self.thread.thread().unpark();
        await_end(&self.thread, self.patience);
    }
}

struct Publisher {
    pool: Pool,
    node: Membership,
    name: String,
    record: NodeRecord,
    lease: Option<Lease>,
    /// What etcd has under that lease.
    published: Vec<Entry>,
}

impl Publisher {
    fn run(mut self, is_over: &AtomicBool, joined: impl FnOnce(&str)) {
        self.node.begin(&self.name, thread::current());
        let (mut meter, mut trouble) = (Meter::new(self.node.survey()), Trouble::default());
        let (mut usage, mut due, mut joined) = (Vec::new(), Instant::now(), Some(joined));
        while !is_over.load(Ordering::SeqCst) {
            let is_due = Instant::now() >= due;
            if is_due {
                self.measure_host();
                usage = meter.read(self.node.survey()).to_bytes();
            }
            self.record.draining = self.node.is_draining();
            let far = self.node.far_memory();
            self.record.far_free =
                (far.capacity > 0).then(|| far.capacity.saturating_sub(far.lent));
            self.record.gpus = groups(self.node.occupancy());
            let outcome = self.publish(usage.clone(), is_due);
            if let Some(joined) = joined.take_if(|_| outcome.is_ok()) {
                joined(&self.name);
            }
            let has_failed = outcome.is_err();
            let rest = trouble.note("this node", outcome, self.pool.period());
            if is_due || has_failed {
                due = Instant::now() + rest;
            }
            thread::sleep(PACE);
            thread::park_timeout(due.saturating_duration_since(Instant::now()));
        }
        if let Some(lease) = self.lease {
            self.pool.etcd.revoke(lease);
        }
    }

    fn measure_host(&mut self) {
        let record = &mut self.record;
        record.free_memory = free_memory().map_or(0, |bytes| bytes - bytes % MEMORY_STEP);
        record.load = load().unwrap_or(0.0);
        let transports = [
            Some(Reach::Tcp),
            margay_fabric::has_rdma().then_some(Reach::Rdma),
        ];
        let transports = transports.into_iter().flatten();
        let transports = transports.filter(|_| !record.address.is_empty());
        record.transports = transports.map(|reach| reach.name().to_owned()).collect();
    }

    fn publish(&mut self, usage: Vec<u8>, renews: bool) -> Result<(), String> {
        let layout = &self.pool.layout;
        let entries = vec![
            (layout.nodes.clone() + &self.name, self.record.to_bytes()),
            (layout.usage.clone() + &self.name, usage),
        ];
        // If a write fails, nobody knows what etcd has.
        let published = std::mem::take(&mut self.published);
        let mut changed = entries.clone();
        changed.retain(|entry| !published.contains(entry));
        let is_ours = match self.update(&entries[0].0, &changed, renews) {
            Ok(false) => self.enter(&entries),
            outcome => outcome,
        };
        if !is_ours.map_err(|error| error.to_string())? {
            return Err(format!(
                "another node is called {:?}: give each its own --name, or wait until a dead one's lease ends",
                self.name
            ));
        }
        self.published = entries;
        Ok(())
    }

    /// Writes what has changed, and returns whether the records are still this node's.
    fn update(&self, key: &str, changed: &[Entry], renews: bool) -> Result<bool, PoolError> {
        let (etcd, Some(lease)) = (&self.pool.etcd, self.lease) else {
            return Ok(false);
        };
        if renews && !etcd.renew(lease)? {
            return Ok(false);
        }
        if changed.is_empty() && !renews {
            return Ok(true);
        }
        etcd.write(&[Guard::Leased(key.to_owned(), lease)], changed, lease)
    }

    /// Writes all under a new lease, unless the name is another's, and returns whether it did.
    fn enter(&mut self, entries: &[Entry]) -> Result<bool, PoolError> {
        let (etcd, key) = (&self.pool.etcd, &entries[0].0);
        let (revision, found) = etcd.read(std::slice::from_ref(key))?;
        let old = found[0].iter().find(|(other, _)| other == key);
        // Only one node at a time can have a socket, so a record with ours is from before a restart.
        let is_foreign = |old: NodeRecord| {
            (old.host, old.socket) != (self.record.host.clone(), self.record.socket.clone())
        };
        let old = old.and_then(|(_, value)| NodeRecord::parse(value));
        if old.is_some_and(is_foreign) {
            return Ok(false);
        }
        let lease = *self.lease.insert(etcd.grant(self.pool.lease)?);
        etcd.write(&[Guard::Unchanged(key.clone(), revision)], entries, lease)
    }
}

fn groups(gpus: Vec<Occupancy>) -> Vec<GpuGroup> {
    let mut groups: Vec<GpuGroup> = Vec::new();
    for Occupancy {
        gpu,
        claimed,
        unclaimed,
    } in gpus
    {
        let is_alike = |group: &&mut GpuGroup| {
            (&group.model, group.memory, group.claimed, group.unclaimed)
                == (&gpu.name, gpu.memory, claimed, unclaimed)
        };
        match groups.iter_mut().find(is_alike) {
            Some(group) => group.indices.push(gpu.index),
            None => groups.push(GpuGroup {
                indices: vec![gpu.index],
                model: gpu.name,
                memory: gpu.memory,
                claimed,
                unclaimed,
            }),
        }
    }
    groups
}

fn free_memory() -> Option<u64> {
    let text = fs::read_to_string("/proc/meminfo").ok()?;
    let line = text
        .lines()
        .find_map(|line| line.strip_prefix("MemAvailable:"))?;
    let kibibytes: u64 = line.split_whitespace().next()?.parse().ok()?;
    kibibytes.checked_mul(1024)
}

/// To one decimal place, so that an idle node seldom writes.
fn load() -> Option<f32> {
    let text = fs::read_to_string("/proc/loadavg").ok()?;
    let load: f32 = text.split_whitespace().next()?.parse().ok()?;
    let cores = thread::available_parallelism().ok()?.get();
    Some((load / cores as f32 * 10.0).round() / 10.0)
}
