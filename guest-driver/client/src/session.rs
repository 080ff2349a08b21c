//! The process's one channel, from `cuInit` to its exit.

use std::fmt::Display;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::{env, io};

use margay_abi::{Device, Result, Status, visible_devices};
use margay_wire::codec::{Message, Reader};
use margay_wire::handshake::{self, Answer, Hello};
use margay_wire::messages::{DeviceInfo, Machine};
use parking_lot::{Mutex, RwLock};

use crate::lane::Lane;
use crate::link::{self, Link};
use crate::memory::{Mirrors, Space};
use crate::registry::Registry;
use crate::report::{say, say_once};
use crate::{forward, thread};

static SESSION: OnceLock<Result<Session>> = OnceLock::new();
/// Set in a child that was forked after `cuInit`, where CUDA is unusable, as it is natively.
static FORKED: AtomicBool = AtomicBool::new(false);

pub struct Session {
    link: Box<dyn Link>,
    pub space: Space,
    pub registry: RwLock<Registry>,
    pub mirrors: Mirrors,
    machine: OnceLock<Result<Machine>>,
    /// The last sequence number given to a command.
    pub sequence: AtomicU64,
    /// The queues of threads that have ended.
    pub spare_lanes: Mutex<Vec<Lane>>,
    /// Set while there is a capture or a failure, which change what calls return.
    must_wait: AtomicBool,
    /// `MARGAY_WAIT=1`
    always_wait: bool,
}

/// The session, once `cuInit` has opened it.
#[inline]
pub fn session() -> Result<&'static Session> {
    match SESSION.get() {
        Some(Ok(session)) if !FORKED.load(Ordering::Relaxed) => Ok(session),
        _ => Err(Status::NOT_INITIALIZED),
    }
}

/// Opens the channel and starts the driver, the first time. A failure stays, as it does natively.
pub fn initialize() -> Result {
    SESSION
        .get_or_init(Session::open)
        .as_ref()
        .map_err(|status| *status)?;
    let start = || {
        let mut machine = Machine::default();
        forward::margayInit(0, &mut machine).map(|()| machine)
    };
    session()?
        .machine
        .get_or_init(start)
        .as_ref()
        .map(drop)
        .map_err(|status| *status)
}

extern "C" fn after_fork_in_child() {
    if let Ok(session) = session() {
        FORKED.store(true, Ordering::Relaxed);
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
            .map(|value| value.to_string_lossy().into_owned());
        if let Some(value) = &mut visible_devices {
            value.truncate(value.floor_char_boundary(handshake::MAX_LEN - 64));
        }
        thread::count_wait();
        let answer = link.hello(
            &Hello {
                window: space.window(),
                visible_devices,
            }
            .to_bytes(),
        );
        match answer
            .and_then(|answer| Answer::decode(&mut Reader::new(&answer)).map_err(io::Error::other))
        {
            Ok(Answer::Welcome) => {}
            Ok(Answer::Refused { status, reason }) => return Err(fail(status, &reason)),
            Err(error) => {
                return Err(fail(
                    Status::SYSTEM_NOT_READY,
                    &format!("the host did not answer ({error}): see Margay's log there"),
                ));
            }
        }
        // SAFETY: the handler does only what is allowed after a fork.
        unsafe { libc::pthread_atfork(None, None, Some(after_fork_in_child)) };
        Ok(Self {
            link,
            space,
            registry: RwLock::default(),
            mirrors: Mirrors::default(),
            machine: OnceLock::new(),
            sequence: AtomicU64::new(0),
            spare_lanes: Mutex::default(),
            must_wait: AtomicBool::new(false),
            always_wait: env::var_os("MARGAY_WAIT").is_some_and(|value| value == "1"),
        })
    }

    /// The link, for one request.
    pub fn link(&self) -> &dyn Link {
        thread::count_wait();
        &*self.link
    }

    pub fn machine(&self) -> Result<&Machine> {
        self.machine
            .get()
            .and_then(|machine| machine.as_ref().ok())
            .ok_or(Status::NOT_INITIALIZED)
    }

    pub fn device(&self, device: Device) -> Result<&DeviceInfo> {
        let devices = &self.machine()?.devices;
        usize::try_from(device)
            .ok()
            .and_then(|index| devices.get(index))
            .ok_or(Status::INVALID_DEVICE)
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
