//! Far memory: host memory of other nodes, at addresses in the steward's slice of the window.

mod paths;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use margay_abi::{Result, Status};
use margay_wire::codec::{Malformed, Message, Reader};
use margay_wire::far::{Denial, Errand, MAX_ERRAND_LEN, Outcome, Place};
use margay_wire::messages::Bytes;
use margay_wire::sites::Site;
use margay_wire::window::{PAGE_SIZE, holds};
use parking_lot::Mutex;
pub(crate) use paths::Paths;
use rangemap::RangeMap;

use crate::report::{refuse, say_once};
use crate::session::{self, Session, session};
use crate::{forward, thread};

/// One allocation.
pub(crate) struct Allocation {
    range: Range<u64>,
    place: Place,
    /// Its node's address.
    pub node: String,
    /// A bit for each site at which copies of it have been queued.
    sites: AtomicU32,
}

/// The map keeps neighbours apart by this.
impl PartialEq for Allocation {
    fn eq(&self, other: &Self) -> bool {
        self.range == other.range
    }
}

impl Eq for Allocation {}

/// The bytes of an allocation that a copy names.
pub(crate) struct Far {
    pub place: Place,
    pub allocation: Arc<Allocation>,
}

impl Far {
    /// Notes that freeing the allocation must wait for a site's streams.
    pub fn note_use(&self, site: Site) {
        (self.allocation.sites).fetch_or(1 << site.index(), Ordering::Relaxed);
    }

    /// Fails, and says why, if its node is known to be lost.
    pub fn check(&self, session: &Session) -> Result {
        (ask_steward(session, &Errand::Check(self.place.peer())).map(drop)).map_err(report)
    }
}

/// The allocations, by their addresses.
#[derive(Default)]
pub(crate) struct Allocations(Mutex<RangeMap<u64, Arc<Allocation>>>);

/// The addresses that far memory can have, if the program can have any.
#[inline]
fn area(session: &Session) -> Option<Range<u64>> {
    let steward = session.channels.steward()?;
    Some((session.space.window()).device_slice(session.channels.get(steward).seat))
}

/// Whether only far memory can be at an address.
#[inline]
pub(crate) fn is_far(session: &Session, address: u64) -> bool {
    area(session).is_some_and(|area| area.contains(&address))
}

/// The far memory at an address, which must hold all `len` bytes, or none if it is no far address.
pub(crate) fn locate(session: &Session, address: u64, len: usize) -> Result<Option<Far>> {
    if !is_far(session, address) {
        return Ok(None);
    }
    let allocation = session.far.0.lock().get(&address).cloned();
    let allocation = allocation.filter(|it| holds(&it.range, address, len));
    let allocation = allocation.ok_or(Status::INVALID_VALUE)?;
    let place = Place(allocation.place.0 + (address - allocation.range.start));
    Ok(Some(Far { place, allocation }))
}

/// Sends an errand to a site's ferry, or to the steward.
pub(crate) fn ask(site: Site, errand: &Errand) -> Result<Vec<u8>, Denial> {
    let (errand, mut outcome) = (errand.to_bytes(), Bytes::default());
    match thread::at_site(site, || {
        forward::margayErrand(&errand, errand.len(), &mut outcome)
    }) {
        Ok(()) => {
            Outcome::decode(&mut Reader::new(&outcome.0))
                .map_err(garbled)?
                .0
        }
        Err(Status::NOT_SUPPORTED) => Err(Denial::unsupported(
            "a node's Margay is too old: upgrade it",
        )),
        Err(status) => Err(Denial::new(
            status,
            format!("far memory cannot be used now: {status}"),
        )),
    }
}

pub(crate) fn ask_steward(session: &Session, errand: &Errand) -> Result<Vec<u8>, Denial> {
    let absent = || Denial::unsupported("the host gives this program none: start it with --far");
    ask(session.channels.steward().ok_or_else(absent)?, errand)
}

fn garbled(malformed: Malformed) -> Denial {
    Denial::new(
        Status::UNKNOWN,
        format!("the host's answer is garbled: {malformed}"),
    )
}

/// Says a denial's reason, and returns its status.
pub(crate) fn report(denial: Denial) -> Status {
    say_once(denial.reason);
    denial.status
}

/// Allocates zeros on the node that has this name, or with an empty name on any. Returns the address.
pub fn allocate(len: usize, node: &str) -> Result<u64> {
    session::initialize()?;
    let session = session()?;
    if len == 0 || node.len() > MAX_ERRAND_LEN / 8 {
        return Err(Status::INVALID_VALUE);
    }
    let node = node.to_owned();
    let granted = ask_steward(session, &Errand::Allocate { len, node }).and_then(|result| {
        let mut result = Reader::new(&result);
        let place = Place(result.get().map_err(garbled)?);
        Ok((place, result.text().map_err(garbled)?))
    });
    let (place, node) = granted.map_err(|Denial { status, reason }| match status {
        Status::NOT_SUPPORTED => refuse("far memory", &reason),
        _ => report(Denial::new(
            status,
            format!("cannot allocate far memory: {reason}"),
        )),
    })?;
    let mut all = session.far.0.lock();
    let fit = |gap: Range<u64>| {
        Some(gap.start.next_multiple_of(PAGE_SIZE as u64)).filter(|&start| holds(&gap, start, len))
    };
    let Some(start) = area(session).and_then(|area| all.gaps(&area).find_map(fit)) else {
        drop(all);
        ask_steward(session, &Errand::Free(place)).map_err(report)?;
        say_once("the program has used up its addresses for far memory: free some".to_owned());
        return Err(Status::OUT_OF_MEMORY);
    };
    let range = start..start + len as u64;
    let allocation = Allocation {
        range: range.clone(),
        place,
        node,
        sites: AtomicU32::new(0),
    };
    all.insert(range, Arc::new(allocation));
    Ok(start)
}

/// Frees an allocation, once the copies of it that are queued have run. Null is ignored.
pub fn free(address: u64) -> Result {
    if address == 0 {
        return Ok(());
    }
    let session = session().map_err(|_| Status::INVALID_VALUE)?;
    let mut all = session.far.0.lock();
    let allocation = all.get(&address).filter(|it| it.range.start == address);
    let allocation = Arc::clone(allocation.ok_or(Status::INVALID_VALUE)?);
    all.remove(allocation.range.clone());
    drop(all);
    let (sites, len) = (
        allocation.sites.load(Ordering::Relaxed),
        allocation.range.end - address,
    );
    let len = usize::try_from(len).map_err(|_| Status::INVALID_VALUE)?;
    for site in (session.channels.sites()).filter(|site| sites >> site.index() & 1 == 1) {
        // It fails only where a fault has ended the copies, which that site's next call reports.
        let _ = thread::at_site(site, || {
            forward::margaySettleShipments(allocation.place.0, len)
        });
    }
    (ask_steward(session, &Errand::Free(allocation.place)).map(drop)).map_err(report)
}

/// The address of the node that holds a byte of far memory.
pub fn node_of(address: u64) -> Result<String> {
    let session = session().map_err(|_| Status::INVALID_VALUE)?;
    let far = locate(session, address, 1)?.ok_or(Status::INVALID_VALUE)?;
    Ok(far.allocation.node.clone())
}
