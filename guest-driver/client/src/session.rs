//! The process's link to its workers, from `cuInit` to its exit.

use std::fmt::Display;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::{env, io, ptr};

use margay_abi::{Device, Result, Status, visible_devices};
use margay_wire::codec::{Message, Reader};
use margay_wire::handshake::{self, Answer, Hello};
use margay_wire::messages::{DeviceInfo, Machine};
use margay_wire::sites::{Roster, Seat, Site};
use parking_lot::RwLock;

use crate::channel::Channels;
use crate::copy::Spares;
use crate::far::{Allocations, Paths};
use crate::link::{self, Link};
use crate::memory::{Mirrors, Space};
use crate::registry::Registry;
use crate::report::{say, say_once};
use crate::{forward, monitor, thread};

type Slot = OnceLock<Result<Session>>;

static FIRST: Slot = Slot::new();
/// The process's slot. A forked child gets another.
static SLOT: AtomicPtr<Slot> = AtomicPtr::new(ptr::from_ref(&FIRST).cast_mut());

#[inline]
fn slot() -> &'static Slot {
    // SAFETY: it points at a static or a leaked slot, to which no mutable reference is made.
    unsafe { &*SLOT.load(Ordering::Relaxed) }
}

pub struct Session {
    link: Box<dyn Link>,
    /// The link's [`granule`](Link::granule).
    pub granule: usize,
    pub space: Space,
    pub registry: RwLock<Registry>,
    pub mirrors: Mirrors,
    pub far: Allocations,
    pub paths: Paths,
    pub spares: Spares,
    machine: OnceLock<Result<Machine>>,
    pub channels: Channels,
    /// Set while there is a capture or a failure, which change what calls return.
    must_wait: AtomicBool,
    /// `MARGAY_WAIT=1`
    always_wait: bool,
}

/// The session, once `cuInit` has opened it.
#[inline]
pub fn session() -> Result<&'static Session> {
    match slot().get() {
        Some(Ok(session)) => Ok(session),
        _ => Err(Status::NOT_INITIALIZED),
    }
}

/// Opens the channel and starts the driver, the first time. A failure stays, as it does natively.
pub fn initialize() -> Result {
    slot()
        .get_or_init(Session::open)
        .as_ref()
        .map_err(|status| *status)?;
    let session = session()?;
    session
        .machine
        .get_or_init(|| start_drivers(&session.channels))
        .as_ref()
        .map(drop)
        .map_err(|status| *status)
}

/// Starts each site's driver, and describes all their devices in the program's order.
fn start_drivers(channels: &Channels) -> Result<Machine> {
    let start = |site| {
        let mut machine = Machine::default();
        thread::at_site(site, || forward::margayInit(0, &mut machine)).map(|()| machine)
    };
    let mut machines = channels.sites().map(start).collect::<Result<Vec<_>>>()?;
    if !channels.are_several() {
        return machines.pop().ok_or(Status::NO_DEVICE);
    }
    let describe = |&(site, own): &(Site, Device)| {
        let devices = &machines[site.index()].devices;
        let info = usize::try_from(own).ok().and_then(|own| devices.get(own));
        (info.cloned()).ok_or_else(|| lost("a node has fewer GPUs than it said"))
    };
    let versions = machines.iter().map(|machine| machine.driver_version);
    Ok(Machine {
        driver_version: versions.min().unwrap_or_default(),
        devices: channels
            .devices()
            .iter()
            .map(describe)
            .collect::<Result<_>>()?,
    })
}

/// Reads an answer to the hello, and the roster that may follow it.
fn read_answer(answer: &[u8]) -> io::Result<(Answer, Option<Roster>)> {
    let mut reader = Reader::new(answer);
    let answer = Answer::decode(&mut reader).map_err(io::Error::other)?;
    let has_roster = answer == Answer::Welcome && reader.finish().is_err();
    let roster = has_roster.then(|| Roster::decode(&mut reader)).transpose();
    Ok((answer, roster.map_err(io::Error::other)?))
}

extern "C" fn after_fork_in_child() {
    if let Ok(session) = session() {
        // As they do natively, NVML starts afresh here and CUDA stays unusable.
        let fresh = match monitor::is_this_copy() {
            true => Slot::new(),
            false => Slot::from(Err(Status::NOT_INITIALIZED)),
        };
        SLOT.store(Box::leak(Box::new(fresh)), Ordering::Relaxed);
        thread::disown_lanes();
        // SAFETY: the link is never used again in this process. Closing lets the worker end with
        // the parent, however long the child lives.
        unsafe { libc::close(session.link.lifeline()) };
    }
}

impl Session {
    fn open() -> Result<Self> {
        let fail = |status, reason: &dyn Display| {
            say(reason);
            status
        };
        let link = link::open().map_err(|why| fail(why.status, &why.reason))?;
        let space = Space::reserve().ok_or_else(|| {
            fail(Status::OUT_OF_MEMORY, &"cannot reserve 8 TiB of addresses for CUDA: lift the limit that `ulimit -v` shows")
        })?;
        let mut visible_devices = env::var_os(visible_devices::VARIABLE)
            .filter(|_| !monitor::is_this_copy())
            .map(|value| value.to_string_lossy().into_owned());
        if let Some(value) = &mut visible_devices {
            value.truncate(value.floor_char_boundary(handshake::MAX_LEN - 64));
        }
        thread::count_wait();
        let answer = link.hello(
            &Hello {
                window: space.window(),
                visible_devices,
                seat: Some(Seat::ALONE),
                process: std::process::id(),
                features: Hello::STEWARD,
            }
            .to_bytes(),
        );
        let roster = match answer.and_then(|answer| read_answer(&answer)) {
            Ok((Answer::Welcome, roster)) => roster,
            Ok((Answer::Refused { status, reason }, _)) => return Err(fail(status, &reason)),
            Err(error) => {
                return Err(fail(
                    Status::SYSTEM_NOT_READY,
                    &format!("the host did not answer ({error}): see Margay's log there"),
                ));
            }
        };
        // SAFETY: the handler only closes and allocates, which glibc allows after a fork.
        unsafe { libc::pthread_atfork(None, None, Some(after_fork_in_child)) };
        Ok(Self {
            granule: link.granule(),
            link,
            space,
            registry: RwLock::default(),
            mirrors: Mirrors::default(),
            far: Allocations::default(),
            paths: Paths::default(),
            spares: Spares::default(),
            machine: OnceLock::new(),
            channels: Channels::new(roster),
            must_wait: AtomicBool::new(false),
            always_wait: env::var_os("MARGAY_WAIT").is_some_and(|value| value == "1"),
        })
    }

    /// The link, for one request.
    pub fn link(&self) -> &dyn Link {
        thread::count_wait();
        &*self.link
    }

    #[inline]
    pub fn machine(&self) -> Result<&Machine> {
        self.machine
            .get()
            .and_then(|machine| machine.as_ref().ok())
            .ok_or(Status::NOT_INITIALIZED)
    }

    #[inline]
    pub fn device(&self, device: Device) -> Result<&DeviceInfo> {
        let devices = &self.machine()?.devices;
        usize::try_from(device)
            .ok()
            .and_then(|index| devices.get(index))
            .ok_or(Status::INVALID_DEVICE)
    }

    /// The site whose driver has put something at an address, if one can have.
    pub fn site_of_address(&self, address: u64) -> Option<Site> {
        let window = self.space.window();
        let has_slice =
            |&site: &Site| (window.device_slice(self.channels.get(site).seat)).contains(&address);
        (self.channels.sites().find(has_slice)).or_else(|| self.space.site_of_stray(address))
    }

    /// Whether calls may be deferred at all.
    #[inline]
    pub fn may_defer(&self) -> bool {
        !self.always_wait && !self.must_wait.load(Ordering::Relaxed)
    }

    /// Changes the registry's captures or failures.
    pub fn update_hazards<T>(&self, change: impl FnOnce(&mut Registry) -> T) -> T {
        let mut registry = self.registry.write();
        let result = change(&mut registry);
        self.must_wait
            .store(registry.has_hazards(), Ordering::Relaxed);
        result
    }
}

/// Reports that the worker is gone, and returns what every call returns from then on.
#[cold]
pub fn lost(cause: impl Display) -> Status {
    if let Ok(session) = session() {
        session.update_hazards(|registry| registry.failed.insert(thread::context()));
    }
    say_once(format!(
        "the connection to the GPU is lost ({cause}): see Margay's log on the host, and start the program again"
    ));
    Status::DEVICE_UNAVAILABLE
}
