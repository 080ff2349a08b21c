//! The memory that a node holds for one client, as that client's visitors name it.

use std::collections::BTreeMap;
use std::io;
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;

use margay_node::FarLoan;
use margay_wire::far::Place;
use margay_wire::window::PAGE_SIZE;
use parking_lot::Mutex;

use super::meetings::Meetings;
use super::{Roads, size};
use crate::keys::Name;
use crate::link::LinkError;
use crate::link::rdma::{Door, Doors, Pins};
use crate::memory::{Mapping, Span};

/// Far memory is registered with an adapter in parts of this size, as each is first used.
const PINNED_PART_LEN: usize = 64 << 20;

/// One allocation, or a worker's rings.
pub struct Area {
    // In the order in which they must go.
    pins: Pins,
    mapping: Arc<Mapping>,
    _loan: Option<FarLoan>,
    part_len: usize,
}

/// Bytes of a store, which stay mapped while this lasts.
pub struct Held {
    pub span: Span,
    _area: Arc<Area>,
}

/// Whom a store's visitors find there.
pub enum Keeper {
    /// Nobody: it is far memory. Its node can fetch into it from the client's other memory nodes.
    Lease(Roads),
    /// A worker, whose rings it is.
    Worker(Arc<Meetings>),
}

/// All that one client has at a node for others to reach.
pub struct Store {
    /// The credential of the client's host.
    pub owner: Name,
    pub keeper: Keeper,
    pub doors: Doors,
    areas: Mutex<Areas>,
    pub sockets: Sockets,
}

#[derive(Default)]
struct Areas {
    by_offset: BTreeMap<u64, Arc<Area>>,
    /// Offsets are never used twice, so a visitor's old keys and places can open nothing new.
    next: u64,
}

impl Store {
    pub fn new(owner: Name, keeper: Keeper) -> Self {
        Self {
            owner,
            keeper,
            doors: Doors::default(),
            areas: Mutex::default(),
            sockets: Sockets::default(),
        }
    }

    /// Adds `len` bytes of zeros, and returns their offset.
    pub fn allocate(&self, len: usize, loan: FarLoan) -> io::Result<u64> {
        self.add(Arc::new(Mapping::lent(len)?), PINNED_PART_LEN, Some(loan))
    }

    /// Adds memory that is registered in parts of `part_len`. The first to be added is at zero.
    pub fn add(
        &self,
        mapping: Arc<Mapping>,
        part_len: usize,
        loan: Option<FarLoan>,
    ) -> io::Result<u64> {
        let mut areas = self.areas.lock();
        let offset = areas.next;
        let end = offset + mapping.span().len().next_multiple_of(PAGE_SIZE) as u64;
        if end >= Place::OFFSETS {
            return Err(io::Error::other(
                "a process can allocate 64 PiB at a node in its life",
            ));
        }
        let area = Area {
            pins: Pins::default(),
            mapping,
            _loan: loan,
            part_len,
        };
        areas.by_offset.insert(offset, Arc::new(area));
        areas.next = end;
        Ok(offset)
    }

    /// Frees what starts at an offset, as soon as no transfer uses it.
    pub fn free(&self, offset: u64) -> Result<(), String> {
        let area = self.areas.lock().by_offset.remove(&offset);
        area.map(drop).ok_or_else(not_held)
    }

    /// The area that holds an offset, and how far into it that is.
    fn find(&self, offset: u64) -> Result<(Arc<Area>, usize), String> {
        let areas = self.areas.lock();
        let (start, area) = (areas.by_offset.range(..=offset).next_back()).ok_or_else(not_held)?;
        Ok((Arc::clone(area), size(offset - start)))
    }

    /// The `len` bytes from an offset, if one area holds them all.
    pub fn hold(&self, offset: u64, len: u64) -> Result<Held, String> {
        let (area, skip) = self.find(offset)?;
        let span = (area.mapping.span().part(skip, size(len))).ok_or_else(not_held)?;
        Ok(Held { span, _area: area })
    }

    /// Lets a visitor's adapter reach the part that holds an offset. Returns the part's offset, its
    /// length and its key.
    pub fn expose(&self, offset: u64, door: &Door) -> Result<[u64; 3], String> {
        let (area, skip) = self.find(offset)?;
        let (whole, start) = (area.mapping.span(), skip - skip % area.part_len);
        let len = area.part_len.min(whole.len().saturating_sub(start));
        let part = whole.part(start, len).filter(|_| skip < whole.len());
        // SAFETY: the area drops its pins before its mapping.
        let key = unsafe { area.pins.key(door, part.ok_or_else(not_held)?) };
        let key = key.map_err(|error| error.to_string())?;
        Ok([offset - (skip - start) as u64, len as u64, key.into()])
    }

    /// Ends all visits, and frees all areas.
    pub fn close(&self) {
        self.sockets.close();
        if let Keeper::Lease(roads) = &self.keeper {
            roads.close();
        }
        let areas = std::mem::take(&mut self.areas.lock().by_offset);
        drop(areas);
    }
}

fn not_held() -> String {
    "the node holds no such memory for this client".to_owned()
}

/// Connections that are all closed at once, which ends whatever waits on them.
#[derive(Debug)]
pub struct Sockets(Arc<Mutex<Option<Vec<Arc<TcpStream>>>>>);

/// One connection's place among [`Sockets`], which it leaves when this is dropped.
#[derive(Debug)]
pub struct Listed(Sockets, Arc<TcpStream>);

impl Default for Sockets {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Some(Vec::new()))))
    }
}

impl Sockets {
    /// More than a client's threads, and the streams of all its sites, can use at once.
    const MOST: usize = 2048;

    /// Adds a connection, unless they have been closed or are too many.
    pub fn add(&self, socket: &TcpStream) -> Result<Listed, LinkError> {
        let mut all = self.0.lock();
        let all = all.as_mut().ok_or(LinkError::Closed)?;
        if all.len() >= Self::MOST {
            let reason = format!(
                "a client can have {} connections to its memory at a node",
                Self::MOST
            );
            return Err(LinkError::Failed(reason));
        }
        let socket = Arc::new(socket.try_clone()?);
        all.push(Arc::clone(&socket));
        Ok(Listed(Self(Arc::clone(&self.0)), socket))
    }

    /// Closes them, and refuses all later ones.
    pub fn close(&self) {
        for socket in self.0.lock().take().unwrap_or_default() {
            // It fails only if the connection is already over.
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        if let Some(all) = &mut *self.0.0.lock() {
            all.retain(|socket| !Arc::ptr_eq(socket, &self.1));
        }
    }
}
