//! All that a worker holds for its client.

use std::sync::LazyLock;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use margay_abi::{Context, Device, Driver, Result, Status};
use margay_nvml_abi::Nvml;
use margay_wire::sites::Site;
use margay_wire::window::Window;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::Config;
use crate::account::Account;
use crate::exchange::Exchange;
use crate::holds::Holds;
use crate::hooks::Linkers;
use crate::libraries::Libraries;
use crate::memory::SharedMemory;
use crate::objects::Objects;
use crate::order::Turns;
use crate::pause::Pause;
use crate::quota::Holdings;
use crate::remote::{Carrier, Ferry, Loans, Replicas, Shelf};
use crate::share::Meter;
use crate::tickets::Tickets;

/// It lasts as long as the process.
pub struct Client {
    pub driver: Driver,
    /// The host's NVML, loaded if the client asks for it.
    pub nvml: LazyLock<Result<Nvml>, Box<dyn FnOnce() -> Result<Nvml> + Send>>,
    pub account: Account,
    pub holdings: Holdings,
    pub meter: Meter,
    pub memory: SharedMemory,
    pub objects: Objects,
    pub turns: Turns,
    pub pause: Pause,
    pub failures: Failures,
    pub exchange: Exchange,
    pub tickets: Tickets,
    pub linkers: Linkers,
    pub libraries: Libraries,
    /// Set if the client is on another host.
    pub carrier: OnceLock<Carrier>,
    /// Set if the client has other nodes that this worker may exchange bytes with.
    pub ferry: OnceLock<Ferry>,
    pub loans: Loans,
    pub replicas: Replicas,
    pub holds: Holds,
    /// Only the workers of remote clients have one.
    pub shelf: Option<Shelf>,
    /// The ids of the primary contexts, which outlive their resets.
    pub primaries: Mutex<FxHashMap<Device, Context>>,
}

impl Client {
    pub fn new(
        driver: Driver,
        window: Window,
        site: Site,
        config: &Config,
        account: Account,
        shelf: Option<Shelf>,
    ) -> Self {
        let path = config.driver.clone();
        Self {
            driver,
            nvml: LazyLock::new(Box::new(move || Nvml::open(path.as_deref()))),
            account,
            holdings: Holdings::default(),
            meter: Meter::default(),
            memory: SharedMemory::new(window),
            objects: Objects::new(site),
            turns: Turns::default(),
            pause: Pause::default(),
            failures: Failures::default(),
            exchange: Exchange::new(config.exchange.clone()),
            tickets: Tickets::default(),
            linkers: Linkers::default(),
            libraries: Libraries::new(&config.libraries, config.driver.as_deref()),
            carrier: OnceLock::new(),
            ferry: OnceLock::new(),
            holds: Holds::default(),
            shelf,
            loans: Loans::default(),
            replicas: Replicas::default(),
            primaries: Mutex::default(),
        }
    }

    /// Forgets what ended when the driver destroyed or reset a context.
    pub fn forget_contents(&self, context: Context) {
        self.holdings.end_context(context);
        self.meter
            .forget(self.objects.handle(context).unwrap_or_default());
        self.objects.destroy_owned(context.0);
        self.memory.end_registrations_of(context);
        // Before the failures, to which a copy that is given up adds.
        if let Some(ferry) = self.ferry.get() {
            ferry.forget(context);
        }
        self.failures.clear(context);
        self.holds.forget(context);
        if let Some(carrier) = self.carrier.get() {
            carrier.forget(context);
        }
    }
}

/// The first failure of a deferred call in each context. The program was told that the call had
/// succeeded, so nothing more may succeed there until the context is destroyed or reset.
#[derive(Default)]
pub struct Failures {
    any: AtomicBool,
    by_context: Mutex<FxHashMap<Context, Status>>,
}

impl Failures {
    #[inline]
    pub fn get(&self, context: Context) -> Option<Status> {
        self.any
            .load(Ordering::Acquire)
            .then(|| self.by_context.lock().get(&context).copied())?
    }

    /// Records a failure, and returns whether it is the context's first.
    pub fn record(&self, context: Context, status: Status) -> bool {
        let mut by_context = self.by_context.lock();
        let is_first = !by_context.contains_key(&context);
        by_context.entry(context).or_insert(status);
        self.any.store(true, Ordering::Release);
        is_first
    }

    fn clear(&self, context: Context) {
        let mut by_context = self.by_context.lock();
        by_context.remove(&context);
        self.any.store(!by_context.is_empty(), Ordering::Release);
    }
}
