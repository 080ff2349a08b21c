//! Times placements in a large pool, beside plain transactions on the same connection.

use std::time::{Duration, Instant};

use margay_node::{Booking, ClaimId};

use crate::etcd::{Entry, Guard, Lease};
use crate::record::{Record, VERSION};
use crate::{ClaimRecord, Claimant, GpuGroup, NodeRecord, Pool, PoolError, Request};

/// Long enough for the slowest run, and short enough that a killed one's records soon go.
const LIFE: Duration = Duration::from_secs(600);
/// etcd takes at most 128 in a transaction.
const BATCH: usize = 100;
/// How many plain transactions are timed for each placement.
const PLAIN_PER_TURN: usize = 5;

/// The records of nodes that do not exist, which go on drop.
#[derive(Debug)]
pub struct Crowd(Pool, Lease);

/// Medians.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// Of a transaction that compares one key and writes it.
    pub transaction: Duration,
    /// Of all from the first read to the node's grant.
    pub placement: Duration,
}

impl Crowd {
    /// Adds nodes of eight GPUs each, which between them have every number of those claimed.
    pub fn new(pool: &Pool, nodes: usize) -> Result<Self, PoolError> {
        let crowd = Self(pool.clone(), pool.etcd.grant(LIFE)?);
        let entries: Vec<_> = (0..nodes).flat_map(|number| node(pool, number)).collect();
        for batch in entries.chunks(BATCH) {
            pool.etcd.write(&[], batch, crowd.1)?;
        }
        Ok(crowd)
    }

    /// Takes turns at both. The request must prefer a node that does exist.
    pub fn time(
        &self,
        request: &Request,
        claimant: &Claimant,
        turns: usize,
    ) -> Result<Timing, PoolError> {
        let Self(pool, lease) = self;
        let plain = [(format!("{}plain", pool.layout.usage), vec![b'0'; 100])];
        let guard = [Guard::Leased(plain[0].0.clone(), *lease)];
        pool.etcd.write(&[], &plain, *lease)?;
        let (mut transactions, mut placements) = (Vec::new(), Vec::new());
        for _ in 0..turns.max(1) {
            for _ in 0..PLAIN_PER_TURN {
                let start = Instant::now();
                pool.etcd.write(&guard, &plain, *lease)?;
                transactions.push(start.elapsed());
            }
            let start = Instant::now();
            let claim = pool.claim(request, claimant)?;
            placements.push(start.elapsed());
            drop(claim);
            // The node's own writes, for the claim and its end, must not slow the next transactions.
            std::thread::sleep(Duration::from_millis(60));
        }
        Ok(Timing {
            transaction: median(transactions),
            placement: median(placements),
        })
    }
}

impl Drop for Crowd {
    fn drop(&mut self) {
        self.0.etcd.revoke(self.1);
    }
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort_unstable();
    times[times.len() / 2]
}

/// A node's record, and those of the claims on it.
fn node(pool: &Pool, number: usize) -> Vec<Entry> {
    let (name, taken) = (format!("gpu{number:04}.example"), number % 9);
    let group = |indices: std::ops::Range<usize>, claimed| GpuGroup {
        indices: indices.collect(),
        model: "NVIDIA H100 80GB HBM3".to_owned(),
        memory: 81_559 << 20,
        claimed,
        unclaimed: Booking::default(),
    };
    let mut gpus = vec![
        group(0..taken, Booking::EXCLUSIVE),
        group(taken..8, Booking::default()),
    ];
    gpus.retain(|group| !group.indices.is_empty());
    let record = NodeRecord {
        version: VERSION,
        host: format!("{number:036}"),
        socket: "/run/margay/node".into(),
        // Never dialled, since a real node is nearer; and reserved, so that it names no host.
        address: format!("gpu{number:04}.invalid:7451"),
        transports: vec!["tcp".to_owned(), "rdma".to_owned()],
        draining: false,
        load: 0.5,
        free_memory: 1 << 40,
        far_free: None,
        gpus,
    };
    let claim = |index| {
        let record = ClaimRecord {
            version: VERSION,
            holder: format!("vm-{number}-{index}"),
            from: "host.example".to_owned(),
            transport: "tcp".to_owned(),
            license: None,
            gpus: vec![index],
            booking: Booking::EXCLUSIVE,
        };
        let id = ClaimId((number * 8 + index) as u64);
        (
            format!("{}{id}", pool.layout.claims_on(&name)),
            record.to_bytes(),
        )
    };
    let own = (pool.layout.nodes.clone() + &name, record.to_bytes());
    (0..taken).map(claim).chain([own]).collect()
}
