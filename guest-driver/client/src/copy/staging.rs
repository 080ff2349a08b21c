//! Pageable memory goes through a ring of shared buffers, so that this thread fills or empties one
//! while the driver works on another.
//!
//! The buffers of the plain ring are not registered with the driver. It therefore treats them as it
//! would the program's own memory, and has finished with one when its call returns. For a GPU that
//! means a second copy by a processor, so long copies have a pinned ring, and wait for their stream.

use std::collections::VecDeque;

use margay_abi::{HostPtr, Result};
use margay_wire::queue::Position;
use margay_wire::sites::Site;

use crate::call::Wait;
use crate::lane::Lane;
use crate::memory::Block;
use crate::session::Session;
use crate::{forward, thread};

/// The size of a buffer. All of them together stay in the processor's cache.
const PIECE_LEN: usize = 512 << 10;
/// The network works on one piece at a time, so there each must be long enough to fill a pipeline.
const REMOTE_PIECE_LEN: usize = 4 << 20;
const BUFFERS: usize = 4;
/// From this length a copy would wait for its stream on the plain ring too, once that was full.
const LONG_COPY: usize = 2 * BUFFERS * PIECE_LEN;

/// The size of the buffers for a site.
pub fn piece_len(session: &Session, site: Site) -> usize {
    match session.channels.get(site).is_remote {
        true => REMOTE_PIECE_LEN,
        false => PIECE_LEN,
    }
}

pub struct Staging {
    block: Block,
    /// The last command that named each buffer.
    users: [Option<Position>; BUFFERS],
    next: usize,
}

/// One of this thread's rings of buffers.
#[derive(Clone, Copy)]
pub struct Ring {
    site: Site,
    pub is_pinned: bool,
}

impl Ring {
    pub fn plain(site: Site) -> Self {
        Self {
            site,
            is_pinned: false,
        }
    }

    /// The ring for `len` contiguous bytes.
    pub fn for_copy(session: &'static Session, site: Site, len: usize) -> Self {
        let pinned = Self {
            site,
            is_pinned: true,
        };
        let is_worth_it = len >= LONG_COPY && !session.channels.get(site).is_remote;
        // A registration ends with its context, so it is asked for each time.
        let pin = || {
            let start = thread::with_lane(session, site, |lane| {
                Ok(pinned.of(session, lane)?.block.address())
            })?;
            thread::at_site(site, || {
                forward::margayPinStaging(start, BUFFERS * PIECE_LEN)
            })
        };
        match is_worth_it && pin().is_ok() {
            true => pinned,
            false => Self::plain(site),
        }
    }

    fn of<'a>(self, session: &'static Session, lane: &'a mut Lane) -> Result<&'a mut Staging> {
        Ok(match &mut lane.staging[usize::from(self.is_pinned)] {
            Some(staging) => staging,
            none => none.insert(Staging {
                block: Block::for_site(
                    session,
                    self.site,
                    BUFFERS * piece_len(session, self.site),
                )?,
                users: [None; BUFFERS],
                next: 0,
            }),
        })
    }

    /// Runs `send`, which makes one call, with the next buffer as soon as that is free.
    fn with_buffer(
        self,
        session: &'static Session,
        send: impl FnOnce(HostPtr) -> Result,
    ) -> Result<(HostPtr, Position)> {
        let len = piece_len(session, self.site);
        let (index, buffer) = thread::with_lane(session, self.site, |lane| {
            let staging = self.of(session, lane)?;
            let index = staging.next;
            staging.next = (index + 1) % BUFFERS;
            let buffer = HostPtr::at(staging.block.address() + (index * len) as u64);
            staging.users[index]
                .take()
                .map_or(Ok(()), |user| lane.await_finish(user))?;
            Ok((index, buffer))
        })?;
        thread::count(|costs| costs.staged += len as u64);
        send(buffer)?;
        thread::with_lane(session, self.site, |lane| {
            let last = lane.last;
            self.of(session, lane)?.users[index] = Some(last);
            Ok((buffer, last))
        })
    }
}

/// How the pieces of one copy wait.
#[derive(Clone, Copy)]
pub struct Pace {
    /// Whether the copy is sure to be accepted. If not, each piece waits for its verdict.
    pub is_valid: bool,
    /// Whether the copy must be over on return.
    pub blocks: bool,
}

impl Pace {
    /// The pieces' indices, each with how it waits. They go backwards unless the copy is valid, so
    /// that one which runs past its end fails before it has changed anything.
    fn schedule(self, count: usize) -> impl Iterator<Item = (usize, Wait)> {
        (0..count).map(move |step| match self.is_valid {
            true => (step, Wait::unless(!self.blocks || step + 1 < count)),
            false => (count - 1 - step, Wait::Yes),
        })
    }
}

/// Sends `count` pieces to the device. `send` fills a buffer with a piece, and makes its call.
pub fn upload(
    session: &'static Session,
    ring: Ring,
    pace: Pace,
    count: usize,
    send: impl Fn(usize, HostPtr, Wait) -> Result,
) -> Result {
    pace.schedule(count).try_for_each(|(piece, wait)| {
        ring.with_buffer(session, |buffer| send(piece, buffer, wait))
            .map(drop)
    })
}

/// Fetches `count` pieces from the device. `ask` makes a piece's call, and `store` empties its buffer.
pub fn download(
    session: &'static Session,
    ring: Ring,
    is_valid: bool,
    count: usize,
    ask: impl Fn(usize, HostPtr, Wait) -> Result,
    store: impl Fn(usize, HostPtr),
) -> Result {
    let mut asked = VecDeque::with_capacity(BUFFERS);
    let collect = |(piece, (buffer, position))| {
        thread::with_lane(session, ring.site, |lane| lane.await_finish(position))
            .map(|()| store(piece, buffer))
    };
    // The last piece waits for its reply, which reports any earlier piece's failure.
    for (piece, wait) in (Pace {
        is_valid,
        blocks: true,
    })
    .schedule(count)
    {
        if asked.len() == BUFFERS {
            asked.pop_front().map_or(Ok(()), collect)?;
        }
        asked.push_back((
            piece,
            ring.with_buffer(session, |buffer| ask(piece, buffer, wait))?,
        ));
    }
    asked.into_iter().try_for_each(collect)
}
