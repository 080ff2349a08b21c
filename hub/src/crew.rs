//! The processes that serve one client on this host.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use margay_control::Error;
use margay_node::Worker;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

/// A client's worker and relays. Dropping it kills them and waits until they have let go.
///
/// Its descriptor becomes readable when any has ended, which is the end of the client.
#[derive(Debug)]
pub struct Crew {
    members: Vec<Worker>,
    deaths: OwnedFd,
}

impl Crew {
    pub(crate) fn new(members: Vec<Worker>) -> io::Result<Self> {
        let deaths = epoll::create(CreateFlags::CLOEXEC)?;
        for member in &members {
            epoll::add(&deaths, member, EventData::new_u64(0), EventFlags::IN)?;
        }
        Ok(Self { members, deaths })
    }

    /// Returns once nothing touches the client's memory. After an error the crew must be dropped.
    pub fn pause(&self, deadline: Instant) -> Result<(), Error> {
        let left = || deadline.saturating_duration_since(Instant::now());
        self.members
            .iter()
            .try_for_each(|member| member.pause(left()))
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&self) -> Result<(), Error> {
        self.members.iter().try_for_each(Worker::resume)
    }

    /// Kills them all, and does not wait.
    pub fn kill(&self) {
        self.members.iter().for_each(Worker::kill);
    }

    /// The descriptor of each process, which becomes readable when it has ended.
    pub fn processes(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.members.iter().map(AsFd::as_fd)
    }

    /// Why the node on this host ended the client, such as an eviction, once it has.
    pub fn end_reason(&self) -> Option<&str> {
        self.members.iter().find_map(Worker::end_reason)
    }
}

impl AsFd for Crew {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.deaths.as_fd()
    }
}
