//! Memory of which the program and a worker each have a copy.
//!
//! A third copy, the twin, holds what both last agreed on, and so shows which side has changed a
//! byte. No page is ever protected, so system calls work on the memory.

use std::ops::Range;
use std::sync::Arc;

use margay_abi::{HostPtr, Result, Status};
use margay_wire::changes::{CHUNK_LEN, write_changes};
use margay_wire::sites::Site;
use parking_lot::Mutex;

use super::Block;
use super::reading::read_if_present;
use super::replica::{self, Part};
use super::space::{len_of, pages_of};
use crate::session::Session;
use crate::{forward, thread};

/// How this process reaches the worker's copy.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Counterpart {
    /// It is in shared memory.
    Shadow,
    /// It is a module's managed variable, which calls read and write.
    Variable(Site),
    /// It is on another host, with a twin of its own.
    Replica(Site),
}

pub struct Mirror {
    range: Range<u64>,
    /// The address of the first byte of the worker's copy.
    shared: u64,
    counterpart: Counterpart,
    twin: Mutex<Vec<u8>>,
    _block: Option<Arc<Block>>,
}

impl Mirror {
    fn new(
        range: &Range<u64>,
        shared: u64,
        counterpart: Counterpart,
        block: Option<Arc<Block>>,
    ) -> Result<Arc<Self>> {
        let twin = bytemuck::allocation::try_zeroed_vec(len_of(range))
            .map_err(|()| Status::OUT_OF_MEMORY)?;
        Ok(Arc::new(Self {
            range: range.clone(),
            shared,
            counterpart,
            twin: Mutex::new(twin),
            _block: block,
        }))
    }

    /// A block for a copy of `range`, and the address in it that has the same offset within a page.
    fn make_room(session: &'static Session, range: &Range<u64>) -> Result<(Arc<Block>, u64)> {
        let pages = pages_of(range.start, len_of(range))?;
        let block = Block::share(session, len_of(&pages))?;
        let start = block.address() + (range.start - pages.start);
        Ok((Arc::new(block), start))
    }

    /// Mirrors some of the program's memory in a new block.
    pub fn of_host_memory(
        session: &'static Session,
        range: &Range<u64>,
    ) -> Result<(Arc<Self>, Arc<Block>)> {
        let (block, start) = Self::make_room(session, range)?;
        let mirror = Self::new(range, start, Counterpart::Shadow, Some(Arc::clone(&block)));
        Ok((mirror?, block))
    }

    /// Mirrors some of the program's memory for one site, however far that is.
    pub fn for_site(
        session: &'static Session,
        site: Site,
        range: &Range<u64>,
    ) -> Result<Arc<Self>> {
        if !session.channels.get(site).is_remote {
            return Self::of_host_memory(session, range).map(|(mirror, _)| mirror);
        }
        let (block, start) = Self::make_room(session, range)?;
        Self::replica(site, range, block, start)
    }

    /// Mirrors some of the program's memory at a remote site, where it starts at `shared` in `block`.
    pub fn replica(
        site: Site,
        range: &Range<u64>,
        block: Arc<Block>,
        shared: u64,
    ) -> Result<Arc<Self>> {
        let mirror = Self::new(range, shared, Counterpart::Replica(site), Some(block))?;
        thread::at_site(site, || forward::margayReplicate(shared, len_of(range)))?;
        Ok(mirror)
    }

    /// Mirrors a module's managed variable in this process, at its own address.
    pub fn of_managed_variable(
        session: &'static Session,
        address: u64,
        len: usize,
    ) -> Result<Arc<Self>> {
        session.space.back_device_range(address, len)?;
        // SAFETY: the range has just been made writable, and may hold an unloaded module's bytes.
        unsafe { HostPtr::at(address).cast::<u8>().write_bytes(0, len) };
        let variable = Counterpart::Variable(session.site_of_address(address).unwrap_or_default());
        let mirror = Self::new(&(address..address + len as u64), address, variable, None)?;
        mirror.pull_directly(session, &mirror.range)?;
        Ok(mirror)
    }

    /// Its addresses in the program.
    pub fn range(&self) -> &Range<u64> {
        &self.range
    }

    /// The worker's address for one of the program's.
    pub fn to_shared(&self, address: u64) -> u64 {
        self.shared + (address - self.range.start)
    }

    /// Whether the worker at a site has the other copy.
    pub fn serves(&self, session: &Session, site: Site) -> bool {
        match self.counterpart {
            Counterpart::Shadow => !session.channels.get(site).is_remote,
            Counterpart::Variable(home) | Counterpart::Replica(home) => home == site,
        }
    }

    /// Visits part of the mirror in chunks, each with its address, a buffer of its length, and its twin.
    fn for_chunks(
        &self,
        part: &Range<u64>,
        mut visit: impl FnMut(u64, &mut [u8], &mut [u8]) -> Result,
    ) -> Result {
        let mut twin = self.twin.lock();
        let twin = &mut twin[len_of(&(self.range.start..part.start))..][..len_of(part)];
        let mut buffer = vec![0; twin.len().min(CHUNK_LEN)];
        let mut chunks = part
            .clone()
            .step_by(CHUNK_LEN)
            .zip(twin.chunks_mut(CHUNK_LEN));
        chunks.try_for_each(|(address, twin)| visit(address, &mut buffer[..twin.len()], twin))
    }

    /// Likewise, with the program's bytes in the buffer. Chunks that it has unmapped are left out.
    pub(super) fn for_present_chunks(
        &self,
        session: &Session,
        part: &Range<u64>,
        mut visit: impl FnMut(u64, &[u8], &mut [u8]) -> Result,
    ) -> Result {
        let is_in_block = session.space.window().host().contains(&part.start);
        self.for_chunks(part, |address, now, twin| {
            if is_in_block {
                // SAFETY: the mirror keeps its block.
                unsafe { read(address, now) };
            } else if !read_if_present(HostPtr::at(address), now) {
                return Ok(());
            }
            visit(address, now, twin)
        })
    }

    /// Gives the program the changes among some bytes of the worker's copy, if they are in range.
    pub(super) fn take_in(&self, shared: u64, bytes: &[u8]) -> Option<()> {
        let (offset, mut twin) = (shared.checked_sub(self.shared)?, self.twin.lock());
        let twin = (twin.get_mut(HostPtr::at(offset).0..)?).get_mut(..bytes.len())?;
        // SAFETY: the device has written these bytes, so the program gave them to it for that.
        unsafe { merge(bytes, twin, self.range.start + offset) };
        Some(())
    }

    fn push_directly(&self, session: &'static Session, part: &Range<u64>) -> Result {
        self.for_present_chunks(session, part, |address, now, twin| {
            match self.counterpart {
                _ if now == twin => {}
                Counterpart::Variable(site) => {
                    let write = || forward::margayWriteManaged(address, now, twin, now.len());
                    thread::aside(session, site, write)?;
                    twin.copy_from_slice(now);
                }
                // SAFETY: the shadow is as long as the range, and lasts as long as the mirror.
                _ => unsafe { merge(now, twin, self.to_shared(address)) },
            }
            Ok(())
        })
    }

    fn pull_directly(&self, session: &'static Session, part: &Range<u64>) -> Result {
        self.for_chunks(part, |address, now, twin| {
            match self.counterpart {
                Counterpart::Variable(site) => thread::aside(session, site, || {
                    forward::margayReadManaged(now, twin.len(), address)
                })?,
                // SAFETY: as in `push_directly`.
                _ => unsafe { read(self.to_shared(address), now) },
            }
            // SAFETY: as in `take_in`.
            unsafe { merge(now, twin, address) };
            Ok(())
        })
    }
}

/// # Safety
/// `address` must be readable for the buffer's length.
unsafe fn read(address: u64, buffer: &mut [u8]) {
    let source = HostPtr::at(address).cast::<u8>();
    // SAFETY: passed on to the caller.
    unsafe { source.copy_to_nonoverlapping(buffer.as_mut_ptr(), buffer.len()) };
}

/// Writes what differs between `now` and `twin` at `address`, and makes them equal.
///
/// # Safety
/// Those bytes must be writable.
unsafe fn merge(now: &[u8], twin: &mut [u8], address: u64) {
    if now != twin {
        // SAFETY: passed on to the caller.
        unsafe { write_changes(now, twin, HostPtr::at(address)) };
        twin.copy_from_slice(now);
    }
}

/// Runs `directly` for each part that is no replica's, and `remotely` for each site's replicas.
fn for_each_kind<'a>(
    session: &Session,
    parts: impl Iterator<Item = Part<'a>> + Clone,
    directly: impl Fn(&Mirror, &Range<u64>) -> Result,
    remotely: impl Fn(Site, &mut [Part<'a>]) -> Result,
) -> Result {
    (parts.clone())
        .filter(|(mirror, _)| !matches!(mirror.counterpart, Counterpart::Replica(_)))
        .try_for_each(|(mirror, part)| directly(mirror, &part))?;
    session.channels.remote_sites().try_for_each(|site| {
        let is_there = |(mirror, _): &Part<'_>| mirror.counterpart == Counterpart::Replica(site);
        remotely(
            site,
            &mut parts.clone().filter(is_there).collect::<Vec<_>>(),
        )
    })
}

/// Gives the workers what the program has changed.
pub fn push<'a>(
    session: &'static Session,
    parts: impl Iterator<Item = Part<'a>> + Clone,
) -> Result {
    for_each_kind(
        session,
        parts,
        |mirror, part| mirror.push_directly(session, part),
        |site, parts| replica::push(session, site, parts),
    )
}

/// Gives the program what the devices have changed.
pub fn pull<'a>(
    session: &'static Session,
    parts: impl Iterator<Item = Part<'a>> + Clone,
) -> Result {
    for_each_kind(
        session,
        parts,
        |mirror, part| mirror.pull_directly(session, part),
        |site, parts| replica::pull(session, site, parts),
    )
}
