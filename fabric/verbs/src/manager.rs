//! The connection manager, which finds paths by IP address and swaps queue pairs' numbers.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::time::{Duration, Instant};
use std::{io, slice};

use rdma_sys::rdma_cm_event_type::{self as event_type, *};
use rdma_sys::{ibv_context, rdma_cm_id, rdma_event_channel, rdma_port_space};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::SocketAddrAny;

use crate::error::sets_errno;
use crate::library::{Library, text};
use crate::{Error, Port};

/// How long Linux is given to find a neighbour, each time. If the neighbour answers at once, Linux
/// can miss that, and looks again only when the time is up.
const ATTEMPT: Duration = Duration::from_millis(200);

/// What each end shows the other as they connect.
pub type Token = [u8; 16];

/// One end of a connection, or of an attempt, with a channel of its own for events.
pub(crate) struct Id {
    pub library: &'static Library,
    pub raw: NonNull<rdma_cm_id>,
    channel: Channel,
}

// SAFETY: librdmacm's objects may be used from any thread.
unsafe impl Send for Id {}
// SAFETY: it locks them itself.
unsafe impl Sync for Id {}

struct Channel(&'static Library, NonNull<rdma_event_channel>);

impl Channel {
    fn new(library: &'static Library) -> Result<Self, Error> {
        // SAFETY: it takes no arguments.
        let raw = NonNull::new(unsafe { (library.rdma_create_event_channel)() });
        let raw = raw.ok_or_else(|| Error::NoManager(io::Error::last_os_error()))?;
        Ok(Self(library, raw))
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: its one id has been destroyed.
        unsafe { (self.0.rdma_destroy_event_channel)(self.1.as_ptr()) }
    }
}

struct Event {
    kind: event_type::Type,
    status: i32,
    /// For a request to connect, a new id.
    id: *mut rdma_cm_id,
    token: Token,
}

impl Id {
    pub fn new() -> Result<Self, Error> {
        let library = Library::get()?;
        let channel = Channel::new(library)?;
        let (mut raw, space) = (ptr::null_mut(), rdma_port_space::RDMA_PS_TCP);
        // SAFETY: the channel outlives the id.
        unsafe { (library.rdma_create_id)(channel.1.as_ptr(), &mut raw, ptr::null_mut(), space) };
        let raw = NonNull::new(raw).ok_or_else(|| Error::last("make an RDMA endpoint"))?;
        Ok(Self {
            library,
            raw,
            channel,
        })
    }

    pub fn bind(&self, address: SocketAddr) -> Result<(), Error> {
        let mut address = SocketAddrAny::from(address);
        // SAFETY: the id is live, and the address whole.
        let result = unsafe {
            (self.library.rdma_bind_addr)(self.raw.as_ptr(), address.as_mut_ptr().cast())
        };
        sets_errno(result, "bind an RDMA endpoint")
    }

    /// The adapter that it is bound to, or null.
    pub fn context(&self) -> *mut ibv_context {
        // SAFETY: the id is live.
        unsafe { (*self.raw.as_ptr()).verbs }
    }

    pub fn port_number(&self) -> u8 {
        // SAFETY: the id is live.
        unsafe { (*self.raw.as_ptr()).port_num }
    }

    /// The next event, unless `deadline` comes first.
    fn next_event(&self, deadline: Instant) -> Result<Option<Event>, Error> {
        let ready = rustix::io::retry_on_intr(|| {
            let left = deadline
                .saturating_duration_since(Instant::now())
                .try_into()
                .ok();
            poll(&mut [PollFd::new(self, PollFlags::IN)], left.as_ref())
        });
        if ready != Ok(1) {
            return Ok(None);
        }
        let mut raw = ptr::null_mut();
        // SAFETY: the event and its data are copied before it is acknowledged, which frees it.
        unsafe {
            let result = (self.library.rdma_get_cm_event)(self.channel.1.as_ptr(), &mut raw);
            sets_errno(result, "read an RDMA event")?;
            let (event, parameters) = (&*raw, &(*raw).param.conn);
            let data = match parameters.private_data.is_null() {
                true => &[],
                false => slice::from_raw_parts(
                    parameters.private_data.cast(),
                    parameters.private_data_len.into(),
                ),
            };
            let event = Event {
                kind: event.event,
                status: event.status,
                id: event.id,
                token: data.first_chunk().copied().unwrap_or_default(),
            };
            (self.library.rdma_ack_cm_event)(raw);
            Ok(Some(event))
        }
    }

    fn describe(&self, event: &Event) -> String {
        // SAFETY: it returns a constant string for any number.
        let name = unsafe { text((self.library.rdma_event_str)(event.kind)) };
        format!("{name}, status {}", event.status)
    }
}

impl AsFd for Id {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps it open.
        unsafe { BorrowedFd::borrow_raw(self.channel.1.as_ref().fd) }
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: every event has been acknowledged, and a connection destroys its queue pair first.
        unsafe { (self.library.rdma_destroy_id)(self.raw.as_ptr()) };
    }
}

/// A path to another host, on which a [`Connection`](crate::Connection) can be made.
pub struct Endpoint {
    pub(crate) id: Id,
    /// The address of the end that listens.
    address: SocketAddr,
}

impl Endpoint {
    /// Finds the way from `port` to a [`Listener`].
    pub fn resolve(port: &Port, address: SocketAddr, deadline: Instant) -> Result<Self, Error> {
        loop {
            let start = Instant::now();
            match Self::resolve_once(port, address, deadline) {
                // Only an attempt that ran out of time is worth another.
                Err(_) if start.elapsed() >= ATTEMPT / 2 && Instant::now() < deadline => {}
                outcome => return outcome,
            }
        }
    }

    fn resolve_once(port: &Port, address: SocketAddr, deadline: Instant) -> Result<Self, Error> {
        let endpoint = Self {
            id: Id::new()?,
            address,
        };
        let (library, id) = (endpoint.id.library, endpoint.id.raw.as_ptr());
        let mut from = SocketAddrAny::from(SocketAddr::new(port.address(), 0));
        let mut to = SocketAddrAny::from(address);
        let (from, to) = (from.as_mut_ptr().cast(), to.as_mut_ptr().cast());
        let millis = |time: Duration| time.as_millis().try_into().unwrap_or(i32::MAX).max(1);
        // SAFETY: the id is live, and the addresses whole.
        let started = unsafe { (library.rdma_resolve_addr)(id, from, to, millis(ATTEMPT)) };
        endpoint.finish(started, RDMA_CM_EVENT_ADDR_RESOLVED, deadline)?;
        let left = deadline.saturating_duration_since(Instant::now());
        // SAFETY: the id is live.
        let started = unsafe { (library.rdma_resolve_route)(id, millis(left)) };
        endpoint.finish(started, RDMA_CM_EVENT_ROUTE_RESOLVED, deadline)?;
        Ok(endpoint)
    }

    /// Sees a step through whose call has just returned `started`, and returns the peer's token.
    pub(crate) fn finish(
        &self,
        started: i32,
        wanted: event_type::Type,
        deadline: Instant,
    ) -> Result<Token, Error> {
        let why = match started {
            0 => match self.id.next_event(deadline)? {
                Some(event) if event.kind == wanted => return Ok(event.token),
                Some(event) => self.id.describe(&event),
                None => "no answer".to_owned(),
            },
            _ => io::Error::last_os_error().to_string(),
        };
        Err(Error::Unreachable(self.address, why))
    }

    /// Whether the manager has said that the connection or its adapter is gone.
    pub(crate) fn has_ended(&self) -> bool {
        let event = self.id.next_event(Instant::now());
        !event.is_ok_and(|event| event.is_none_or(|event| event.kind == RDMA_CM_EVENT_ADDR_CHANGE))
    }
}

/// Takes connections on one port.
pub struct Listener {
    id: Id,
    address: SocketAddr,
}

impl Listener {
    /// Listens on a number that the kernel chooses.
    pub fn new(port: &Port) -> Result<Self, Error> {
        const BACKLOG: i32 = 8;
        let id = Id::new()?;
        id.bind(SocketAddr::new(port.address(), 0))?;
        // SAFETY: the id is live.
        let number = unsafe {
            sets_errno(
                (id.library.rdma_listen)(id.raw.as_ptr(), BACKLOG),
                "listen for RDMA connections",
            )?;
            u16::from_be((id.library.rdma_get_src_port)(id.raw.as_ptr()))
        };
        let address = SocketAddr::new(port.address(), number);
        Ok(Self { id, address })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Waits for a caller that shows `token`. Others are rejected before anything is allocated.
    pub fn await_caller(&self, token: &Token, deadline: Instant) -> Result<Endpoint, Error> {
        let library = self.id.library;
        while Instant::now() < deadline {
            let channel = Channel::new(library)?;
            let Some(event) = self.id.next_event(deadline)? else {
                break;
            };
            let Some(raw) =
                NonNull::new(event.id).filter(|_| event.kind == RDMA_CM_EVENT_CONNECT_REQUEST)
            else {
                continue;
            };
            let id = Id {
                library,
                raw,
                channel,
            };
            // Without a branch for each byte, so that the time taken says nothing of the token.
            let difference =
                std::iter::zip(token, event.token).fold(0, |sum, (a, b)| sum | (a ^ b));
            if std::hint::black_box(difference) != 0 {
                // SAFETY: the id is live, and there is no data.
                unsafe { (library.rdma_reject)(raw.as_ptr(), ptr::null(), 0) };
                continue;
            }
            // SAFETY: its one event has been acknowledged, and it owns the channel.
            let result = unsafe { (library.rdma_migrate_id)(raw.as_ptr(), id.channel.1.as_ptr()) };
            sets_errno(result, "take an RDMA connection")?;
            return Ok(Endpoint {
                id,
                address: self.address,
            });
        }
        Err(Error::NobodyCame(self.address))
    }
}
