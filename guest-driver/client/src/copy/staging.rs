//! Pageable memory goes through a ring of shared buffers, so that this thread fills or empties one
//! while the driver works on another.
//!
//! The buffers are not registered with the driver. It therefore treats them as it would the
//! program's own memory, and has finished with one when its call returns.

use std::collections::VecDeque;

use margay_abi::{HostPtr, Result};
use margay_wire::queue::Position;
use margay_wire::sites::Site;

use crate::call::Wait;
use crate::memory::Block;
use crate::session::Session;
use crate::thread;

/// The size of a buffer. All of them together stay in the processor's cache.
const PIECE_LEN: usize = 512 << 10;
/// The network works on one piece at a time, so there each must be long enough to fill a pipeline.
const REMOTE_PIECE_LEN: usize = 4 << 20;
const BUFFERS: usize = 4;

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

/// Runs `send`, which makes one call, with the next buffer as soon as that is free.
fn with_buffer(
    session: &'static Session,
    site: Site,
    send: impl FnOnce(HostPtr) -> Result,
) -> Result<(HostPtr, Position)> {
    let len = piece_len(session, site);
    let (index, buffer) = thread::with_lane(session, site, |lane| {
        let staging = match &mut lane.staging {
            Some(staging) => staging,
            none => none.insert(Staging {
                block: Block::for_site(session, site, BUFFERS * len)?,
                users: [None; BUFFERS],
                next: 0,
            }),
        };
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
    thread::with_lane(session, site, |lane| {
        lane.staging
            .iter_mut()
            .for_each(|staging| staging.users[index] = Some(lane.last));
        Ok((buffer, lane.last))
    })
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
    site: Site,
    pace: Pace,
    count: usize,
    send: impl Fn(usize, HostPtr, Wait) -> Result,
) -> Result {
    pace.schedule(count).try_for_each(|(piece, wait)| {
        with_buffer(session, site, |buffer| send(piece, buffer, wait)).map(drop)
    })
}

/// Fetches `count` pieces from the device. `ask` makes a piece's call, and `store` empties its buffer.
pub fn download(
    session: &'static Session,
    site: Site,
    is_valid: bool,
    count: usize,
    ask: impl Fn(usize, HostPtr, Wait) -> Result,
    store: impl Fn(usize, HostPtr),
) -> Result {
    let mut asked = VecDeque::with_capacity(BUFFERS);
    let collect = |(piece, (buffer, position))| {
        thread::with_lane(session, site, |lane| lane.await_finish(position))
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
            with_buffer(session, site, |buffer| ask(piece, buffer, wait))?,
        ));
    }
    asked.into_iter().try_for_each(collect)
}
