//! Keeps mirrors in step with their replicas in remote workers.
//!
//! Both ends have a twin, so only what has changed crosses the network, and all of a site's mirrors
//! share one round trip.

use std::ops::Range;

use margay_abi::{Result, Status};
use margay_wire::changes::{self, BATCH_LEN};
use margay_wire::messages::Bytes;
use margay_wire::sites::Site;

use super::Mirror;
use crate::session::{Session, lost};
use crate::{forward, thread};

/// Part of a mirror, by the program's addresses.
pub type Part<'a> = (&'a Mirror, Range<u64>);

/// Gives a site what the program has changed.
pub fn push(session: &'static Session, site: Site, parts: &[Part<'_>]) -> Result {
    let _turn = session.channels.get(site).replication.lock();
    let send = |runs: &mut Vec<u8>| {
        let outcome = thread::aside(session, site, || forward::margayPush(runs, runs.len()));
        runs.clear();
        outcome
    };
    let mut runs = Vec::new();
    for (mirror, part) in parts {
        mirror.for_present_chunks(session, part, |address, now, twin| {
            changes::record(&mut runs, mirror.to_shared(address), now, twin);
            if runs.len() < BATCH_LEN {
                Ok(())
            } else {
                send(&mut runs)
            }
        })?;
    }
    if runs.is_empty() {
        Ok(())
    } else {
        send(&mut runs)
    }
}

/// Gives the program what a site's devices have changed.
pub fn pull(session: &'static Session, site: Site, parts: &mut [Part<'_>]) -> Result {
    let _turn = session.channels.get(site).replication.lock();
    let start = |mirror: &Mirror| mirror.to_shared(mirror.range().start);
    parts.sort_by_key(|(mirror, _)| start(mirror));
    let bounds = |(mirror, part): &Part<'_>| [part.start, part.end].map(|at| mirror.to_shared(at));
    let mut left: Vec<_> = parts.iter().map(bounds).collect();
    while !left.is_empty() {
        let (mut runs, mut compared) = (Bytes::default(), 0);
        let bounds = left.as_flattened();
        thread::aside(session, site, || {
            forward::margayPull(bounds, bounds.len(), &mut runs, &mut compared)
        })?;
        for run in changes::runs(&runs.0) {
            let (address, bytes) = run.map_err(lost)?;
            let after = parts.partition_point(|(mirror, _)| start(mirror) <= address);
            let mirror = parts[..after].last().map(|(mirror, _)| mirror);
            (mirror.and_then(|mirror| mirror.take_in(address, bytes))).ok_or_else(confused)?;
        }
        if compared == 0 {
            return Err(confused());
        }
        left.retain_mut(|[start, end]| {
            let done = compared.min(*end - *start);
            (*start, compared) = (*start + done, compared - done);
            start < end
        });
    }
    Ok(())
}

fn confused() -> Status {
    lost("a node answered about memory that it was not asked about")
}
