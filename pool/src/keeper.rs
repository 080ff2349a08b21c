//! The threads that keep a claim alive, in etcd and at its nodes.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsFd, BorrowedFd};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use margay_node::{ClaimId, Hold, Petition};
use rustix::event::{PollFd, PollFlags, poll};

use crate::etcd::{Entry, Lease};
use crate::route::Vantage;
use crate::{Part, Pool, PoolError};

/// How soon it tries again what has failed.
const RETRY: Duration = Duration::from_millis(500);

/// How long a claimant that is leaving waits for a silent node.
const FAREWELL_LIMIT: Duration = Duration::from_secs(5);

/// Waits for a thread that has been told to stop, unless a silent etcd or node holds it up. Both
/// find out by themselves that this process has gone.
pub fn await_end(thread: &JoinHandle<()>, limit: Duration) {
    let start = Instant::now();
    while !thread.is_finished() && start.elapsed() < limit {
        thread::sleep(Duration::from_millis(1));
    }
}

/// A thread that is told to stop on drop, and is waited for.
#[derive(Debug)]
pub struct Keeper {
    stopper: Option<PipeWriter>,
    thread: JoinHandle<()>,
    patience: Duration,
}

impl Keeper {
    fn spawn(
        name: &str,
        patience: Duration,
        work: impl FnOnce(Stop) + Send + 'static,
    ) -> io::Result<Self> {
        let (stop, stopper) = io::pipe()?;
        let thread = thread::Builder::new().name(name.to_owned());
        Ok(Self {
            stopper: Some(stopper),
            thread: thread.spawn(|| work(Stop(stop)))?,
            patience,
        })
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.stopper = None;
        await_end(&self.thread, self.patience);
    }
}

struct Stop(PipeReader);

impl Stop {
    /// Waits for the time to pass or for `other` to be readable, and returns whether to go on.
    fn rest(&self, limit: Option<Duration>, other: Option<BorrowedFd<'_>>) -> bool {
        let fds = [self.0.as_fd()].into_iter().chain(other);
        let watch = |fd| PollFd::from_borrowed_fd(fd, PollFlags::IN);
        let mut watched: Vec<_> = fds.map(watch).collect();
        let limit = limit.and_then(|limit| limit.try_into().ok());
        let _ = rustix::io::retry_on_intr(|| poll(&mut watched, limit.as_ref()));
        watched[0].revents().is_empty()
    }
}

/// Logs a lasting fault once, and once more when it ends.
#[derive(Default)]
pub struct Trouble(bool);

impl Trouble {
    /// Returns how long to rest until the next attempt.
    pub fn note(&mut self, what: &str, outcome: Result<(), String>, period: Duration) -> Duration {
        match (&outcome, self.0) {
            (Err(error), false) => {
                log::warn!("{what} cannot be kept in the pool, but work goes on: {error}")
            }
            (Ok(()), true) => log::warn!("{what} is in the pool again"),
            _ => {}
        }
        self.0 = outcome.is_err();
        // Not all at once, or a thousand hosts would greet a restarted etcd together.
        match self.0 {
            true => RETRY.mul_f32(1.0 + fastrand::f32()).min(period),
            false => period,
        }
    }
}

/// Renews a claim's lease, and writes its entries again under a new one if it has run out.
pub fn keep_lease(
    pool: Pool,
    id: ClaimId,
    lease: Lease,
    entries: Vec<Entry>,
) -> io::Result<Keeper> {
    Keeper::spawn("claim-lease", pool.etcd.patience, move |stop| {
        let (mut lease, mut trouble) = (lease, Trouble::default());
        let mut renew = || -> Result<(), PoolError> {
            if !pool.etcd.renew(lease)? {
                // With no guard: its nodes have held its GPUs for it all the while.
                let fresh = pool.etcd.grant(pool.lease)?;
                pool.etcd.write(&[], &entries, fresh)?;
                lease = fresh;
            }
            Ok(())
        };
        let mut rest = pool.period();
        while stop.rest(Some(rest), None) {
            let outcome = renew().map_err(|error| error.to_string());
            rest = trouble.note(&format!("claim {id}"), outcome, pool.period());
        }
        pool.etcd.revoke(lease);
    })
}

/// Asks a node again whenever the connection to it ends.
pub fn keep_hold(
    mut hold: Hold,
    Part { node, route, gpus }: Part,
    petition: Petition,
    vantage: Vantage,
    tenant: String,
) -> io::Result<Keeper> {
    Keeper::spawn("claim-hold", FAREWELL_LIMIT, move |stop| {
        let id = petition.id;
        let ask = || match vantage.hold(&route, &tenant, &petition) {
            Ok((hold, granted)) if granted == gpus => Ok(hold),
            Ok(_) => Err("it has other GPUs now".to_owned()),
            Err(rejection) => Err(rejection.reason),
        };
        while stop.rest(None, Some(hold.as_fd())) {
            log::warn!("claim {id} has lost node {node}, and waits for it to come back");
            drop(hold);
            let mut told = None;
            hold = loop {
                if !stop.rest(Some(RETRY), None) {
                    return;
                }
                match ask() {
                    Ok(hold) => break hold,
                    Err(reason) if told.as_ref() == Some(&reason) => {}
                    Err(reason) => log::warn!("claim {id}, node {node}: {}", told.insert(reason)),
                }
            };
            log::warn!("claim {id} has node {node} again");
        }
    })
}
