//! One connection to a store, at the end that dials it.

use std::collections::BTreeMap;

use margay_wire::codec::{Malformed, Reader};

use super::order::{SLOW, Talk, kind};
use super::store::{Listed, Sockets};
use super::{Near, Way, size};
use crate::Transport;
use crate::dial::dial;
use crate::keys::Keys;
use crate::link::rdma::Reach;
use crate::link::{LinkError, SILENCE_LIMIT};
use crate::opening::{Calling, Opening};

/// The most remote keys that a visit remembers. Past that it starts afresh.
const MAX_KEYS: usize = 1 << 16;

/// It carries one transfer at a time.
pub struct Visit {
    // Dropped first: the node takes the connection's end to mean that no more bytes will land.
    reach: Option<Reach>,
    /// The length and key of each part that the node has exposed, by its offset.
    keys: BTreeMap<u64, (u64, u32)>,
    _listed: Listed,
    pub talk: Talk,
}

impl Visit {
    pub fn open(
        address: std::net::SocketAddr,
        keys: &Keys,
        calling: &Calling,
        sockets: &Sockets,
    ) -> Result<Self, LinkError> {
        let (mut setup, answer) = dial(address, keys, &Opening::Visit(calling.clone()))?;
        let is_encrypted = Reader::new(&answer).flag()?;
        let reach = match calling.transport {
            Transport::Tcp => None,
            Transport::Rdma => {
                let reach = Reach::connect(&mut setup);
                Some(setup.or_refuse(reach)?)
            }
        };
        let wire = setup.into_wire(is_encrypted);
        Ok(Self {
            reach,
            keys: BTreeMap::new(),
            _listed: sockets.add(wire.socket())?,
            talk: Talk(wire),
        })
    }

    /// Moves bytes between this host and an offset in the store, and returns once they have landed.
    pub fn transfer(&mut self, offset: u64, near: Near, way: Way) -> Result<(), LinkError> {
        if self.reach.is_some() {
            return self.transfer_one_sided(offset, near, way);
        }
        // SAFETY: the caller keeps the bytes mapped, and they are only copied.
        let bytes = unsafe { near.span.bytes() };
        let (words, limit) = ([offset, bytes.len() as u64, 0], Some(SILENCE_LIMIT));
        match way {
            Way::Read => {
                self.talk.order(kind::READ, words, &[])?;
                self.talk.answer::<()>(limit)?;
                self.talk.receive(bytes, limit)
            }
            Way::Write => {
                self.talk.order(kind::WRITE, words, bytes)?;
                self.talk.answer(limit)
            }
        }
    }

    fn transfer_one_sided(&mut self, offset: u64, near: Near, way: Way) -> Result<(), LinkError> {
        let mut done = 0;
        while done < near.span.len() {
            let (skip, left, key) = self.key_for(offset.wrapping_add(done as u64))?;
            let len = size(left).min(near.span.len() - done);
            let part = Near {
                span: near.span.part(done, len).ok_or(Malformed::TooLong)?,
                buffer: near.buffer.filter(|_| done == 0),
            };
            let reach = self.reach.as_mut().ok_or(LinkError::Closed)?;
            reach.transfer(part, (key, skip), way)?;
            done += len;
        }
        Ok(())
    }

    /// How far into its exposed part an offset is, how much of that part is left, and its key.
    fn key_for(&mut self, offset: u64) -> Result<(u64, u64, u32), LinkError> {
        let within = |(&start, &(len, key)): (&u64, &(u64, u32))| {
            let skip = offset.checked_sub(start).filter(|&skip| skip < len)?;
            Some((skip, len - skip, key))
        };
        if let Some(known) = self.keys.range(..=offset).next_back().and_then(within) {
            return Ok(known);
        }
        self.talk.order(kind::EXPOSE, [offset, 0, 0], &[])?;
        let [start, len, key]: [u64; 3] = self.talk.answer(Some(SLOW))?;
        let part = (
            len,
            key.try_into()
                .map_err(|_| Malformed::Impossible("remote key"))?,
        );
        if self.keys.len() >= MAX_KEYS {
            self.keys.clear();
        }
        self.keys.insert(start, part);
        Ok(within((&start, &part)).ok_or(Malformed::Impossible("exposed part"))?)
    }

    /// Waits until the worker at the other end is ready with the chunk that has this key, and then
    /// moves it.
    pub fn meet(&mut self, key: u64, near: Near, way: Way) -> Result<(), LinkError> {
        let words = [key, near.span.len() as u64, way as u64];
        self.talk.order(kind::MEET, words, &[])?;
        // That worker's stream may have any amount of work before it.
        let offset = self.talk.answer(None)?;
        self.transfer(offset, near, way)?;
        self.talk.order(kind::PART, [0; 3], &[])
    }
}
