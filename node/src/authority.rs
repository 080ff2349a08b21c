//! The one place that knows who holds what of a host's GPUs.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fmt::Display;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::Thread;

use margay_control::{Socket, sealed_file};
use margay_ledger::Terms;
use parking_lot::Mutex;
use tempfile::TempDir;

use crate::account::{Account, Member};
use crate::admission::{self, Grant};
use crate::chore::Chore;
use crate::claims::{Claim, account_name};
use crate::far::FarBooks;
use crate::launcher::Launcher;
use crate::police::Police;
use crate::quarters::Quarters;
use crate::shelves::Shelves;
use crate::text::Throttle;
use crate::{
    Applicant, ClaimId, Config, ConfigError, Gpu, Installation, NodeError, Refusal, keeper,
    scheduler,
};

/// The most VMs, runs and remote connections at once.
pub const MAX_TENANCIES: usize = 4096;

#[derive(Debug)]
pub struct Authority {
    pub launcher: Launcher,
    pub state: Mutex<State>,
    /// The file in which CPU devices keep their books, unless the driver is NVIDIA's.
    pub books: Option<Arc<OwnedFd>>,
    scheduler: Chore,
    police: Chore,
}

#[derive(Debug)]
pub struct State {
    pub config: Config,
    pub is_draining: bool,
    pub accounts: BTreeMap<String, Account>,
    /// The claims of the pool's that it has granted.
    pub claims: BTreeMap<ClaimId, Claim>,
    /// Its name in a pool, and the thread that publishes it there.
    pub membership: Option<(String, Thread)>,
    pub(crate) far: FarBooks,
    /// What NVML last said of each GPU.
    pub memory_used: Vec<Option<u64>>,
    /// Whether an operator may ask for figures, so that they are measured even without a quota.
    is_watched: bool,
    /// Those of tenants that have left, so that coming back earns no more lines in the log.
    spent_throttles: BTreeMap<String, Throttle>,
    /// The folder of each tenancy.
    folders: BTreeMap<u64, PathBuf>,
    next_tenancy: u64,
    shelves: Shelves,
}

impl Authority {
    pub fn new(installation: Installation, config: Config) -> Result<Arc<Self>, NodeError> {
        let launcher = Launcher::new(installation, &config.node)?;
        config.check(&launcher.gpus)?;
        let state = Mutex::new(State {
            config,
            is_draining: false,
            accounts: BTreeMap::new(),
            claims: BTreeMap::new(),
            membership: None,
            far: FarBooks::default(),
            memory_used: vec![None; launcher.gpus.len()],
            is_watched: false,
            spent_throttles: BTreeMap::new(),
            folders: BTreeMap::new(),
            next_tenancy: 0,
            shelves: Shelves::default(),
        });
        // Only locks are kept there, so it may never hold a byte.
        let books = || sealed_file("margay-books", 0);
        let books = (!launcher.is_nvidia()).then(books).transpose()?;
        Ok(Arc::new(Self {
            launcher,
            state,
            books: books.map(Arc::new),
            scheduler: Chore::default(),
            police: Chore::default(),
        }))
    }

    /// Starts all that `margay node` runs, whether or not it is needed yet.
    pub fn watch(self: &Arc<Self>) {
        let mut state = self.state.lock();
        state.is_watched = true;
        self.react(&mut state);
    }

    /// Ends every client and removes the tenants' folders, before the process exits under the
    /// threads that own them.
    pub fn close(&self) {
        let state = &mut *self.state.lock();
        state.is_draining = true;
        for account in state.accounts.values_mut() {
            for slot in account.members.keys().copied().collect::<Vec<_>>() {
                account.end(slot, "the node was stopped");
            }
        }
        // At worst one stays behind.
        state
            .folders
            .values()
            .for_each(|folder| _ = std::fs::remove_dir_all(folder));
    }

    /// Sets gates and measures anew, after clients have come or gone.
    fn react(self: &Arc<Self>, state: &mut State) {
        state.announce();
        let gpus = self.launcher.gpus.len();
        if scheduler::tick(state, gpus).is_some() || state.is_watched {
            let tick = move |authority: &Self| scheduler::tick(&mut authority.state.lock(), gpus);
            self.scheduler.rouse("scheduler", self, tick);
        }
        let mut standings = state.accounts.values().flat_map(|account| &account.gpus);
        let has_quota = standings.any(|standing| standing.memory_limit.is_some());
        if gpus > 0 && (state.is_watched || has_quota) {
            let mut police = Police::default();
            self.police
                .rouse("police", self, move |authority| police.patrol(authority));
        }
    }

    /// Puts a new configuration in force, and returns the keys whose change needs a restart.
    pub fn reconfigure(&self, mut config: Config) -> Result<Vec<&'static str>, ConfigError> {
        config.check(&self.launcher.gpus)?;
        let state = &mut *self.state.lock();
        let mut kept = config.node.keep_fixed(&state.config.node);
        if std::mem::replace(&mut config.pool, state.config.pool.clone()) != state.config.pool {
            kept.push("pool");
        }
        state.config = config;
        for account in state.accounts.values_mut() {
            account.revise(&state.config, &self.launcher.gpus);
        }
        Ok(kept)
    }

    pub fn gpus_of(&self, grant: &Grant) -> Vec<Gpu> {
        grant
            .iter()
            .map(|&(at, _)| self.launcher.gpus[at].clone())
            .collect()
    }

    /// The GPUs that an applicant would get.
    pub fn offer(&self, applicant: &Applicant) -> Result<Vec<Gpu>, Refusal> {
        let grant = admission::grant(
            &self.state.lock().config,
            &self.launcher.gpus,
            applicant,
            None,
        )?;
        Ok(self.gpus_of(&grant))
    }

    /// Admits a tenant. `user` is that of a process that came by the node's socket.
    pub fn admit(
        self: &Arc<Self>,
        applicant: Applicant,
        user: Option<u32>,
    ) -> Result<Arc<Tenancy>, Refusal> {
        let quarters = Quarters::new(self.launcher.policy.as_ref())?;
        let state = &mut *self.state.lock();
        let grant = state.grant(&self.launcher.gpus, &applicant, user)?;
        let tenancies = state
            .accounts
            .values()
            .map(|account| account.tenancies.len());
        if tenancies.sum::<usize>() >= MAX_TENANCIES {
            return Err(Refusal::TooManyTenants(MAX_TENANCIES));
        }
        let id = state.next_tenancy;
        state.next_tenancy += 1;
        let gpus = self.gpus_of(&grant);
        let (tenant, claim) = (&applicant.name, applicant.claim);
        let name = account_name(tenant, claim);
        let account = match state.accounts.entry(name.clone()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert(Account::new(tenant, claim, self.launcher.gpus.len())?)
            }
        };
        if let Some(throttle) = state.spent_throttles.remove(tenant) {
            account.throttle = throttle;
        }
        state.folders.insert(id, quarters.folder().to_owned());
        account
            .tenancies
            .insert(id, (applicant.origin.clone(), grant));
        account.revise(&state.config, &self.launcher.gpus);
        state.announce();
        Ok(Arc::new(Tenancy {
            authority: Arc::clone(self),
            id,
            name,
            applicant,
            user,
            gpus,
            quarters,
        }))
    }
}

/// One admission: a group of clients that may share memory with each other, and with nobody else.
#[derive(Debug)]
pub struct Tenancy {
    authority: Arc<Authority>,
    id: u64,
    /// Its account's.
    name: String,
    applicant: Applicant,
    user: Option<u32>,
    /// Its GPUs when it was admitted.
    pub gpus: Vec<Gpu>,
    quarters: Quarters,
}

impl Tenancy {
    /// Starts a worker, and returns its process id, its pidfd and its leash.
    pub fn start_worker(
        self: &Arc<Self>,
        control: Socket,
    ) -> Result<(u32, OwnedFd, Socket), Refusal> {
        let launcher = &self.authority.launcher;
        let folder = self.quarters.new_folder()?;
        let mut state = self.authority.state.lock();
        let (slot, grant) = self.take_slot(&mut state).inspect_err(|_| {
            state.account(&self.name).refused_clients += 1;
        })?;
        self.authority.react(&mut state);
        let settings = state.config.node.clone();
        let terms = Terms {
            ledger: Arc::clone(&state.account(&self.name).ledger),
            slot,
            gpus: launcher.gpus.iter().map(|gpu| gpu.uuid).collect(),
            clears_memory: settings.clear_memory.unwrap_or(launcher.is_nvidia()),
            books: self.authority.books.clone(),
            // Without one, images are merely sent every time.
            shelf: matches!(self.applicant.origin, crate::Origin::Remote { .. })
                .then(|| state.shelves.of(&self.applicant.name).ok())
                .flatten(),
        };
        drop(state);
        let seat = Seat {
            tenancy: Arc::clone(self),
            terms,
            folder,
        };
        let mut command = launcher.command(&settings);
        let gpus = self.authority.gpus_of(&grant);
        self.quarters.house(&mut command, seat.folder.path(), &gpus);
        Ok(keeper::start(command, control, Some(seat))?)
    }

    /// Decides again, since the configuration may have changed.
    fn take_slot(&self, state: &mut State) -> Result<(usize, Grant), Refusal> {
        let (name, gpus) = (&self.name, &self.authority.launcher.gpus);
        if state.is_draining {
            return Err(Refusal::Draining);
        }
        let grant = state.grant(gpus, &self.applicant, self.user)?;
        let origin = &self.applicant.origin;
        state
            .account(name)
            .tenancies
            .insert(self.id, (origin.clone(), grant.clone()));
        state.revise(name, gpus);
        let account = state.account(name);
        match account.seat(origin.clone(), &grant) {
            Some(slot) => Ok((slot, grant)),
            None => Err(Refusal::TooManyClients(name.clone(), account.client_limit)),
        }
    }
}

impl Drop for Tenancy {
    fn drop(&mut self) {
        let (mut state, name) = (self.authority.state.lock(), &self.name);
        let account = state.account(name);
        account.tenancies.remove(&self.id);
        if account.tenancies.is_empty()
            && let Some(account) = state.accounts.remove(name)
        {
            state
                .spent_throttles
                .insert(account.tenant, account.throttle);
            state
                .spent_throttles
                .retain(|_, throttle| !throttle.is_rested());
        }
        state.folders.remove(&self.id);
        state.revise(name, &self.authority.launcher.gpus);
        state.announce();
    }
}

impl State {
    fn revise(&mut self, name: &str, gpus: &[Gpu]) {
        if let Some(account) = self.accounts.get_mut(name) {
            account.revise(&self.config, gpus);
        }
    }

    fn account(&mut self, name: &str) -> &mut Account {
        self.accounts
            .get_mut(name)
            .expect("an account lasts as long as its tenancies")
    }
}

/// One client's place among those of its tenant, which is free again on drop.
#[derive(Debug)]
pub struct Seat {
    // Before the tenancy, in whose folder it lies.
    folder: TempDir,
    tenancy: Arc<Tenancy>,
    /// What its worker is told first.
    pub terms: Terms,
}

impl Seat {
    fn with_account<T>(&self, action: impl FnOnce(&mut Account) -> T) -> T {
        action(
            self.tenancy
                .authority
                .state
                .lock()
                .account(&self.tenancy.name),
        )
    }

    fn with_member<T>(&self, action: impl FnOnce(&mut Member) -> T) -> Option<T> {
        self.with_account(|account| account.members.get_mut(&self.terms.slot).map(action))
    }

    /// Records the worker's process.
    pub fn occupy(&self, pid: u32, pidfd: OwnedFd) {
        self.with_account(|account| account.occupy(self.terms.slot, pid, pidfd));
    }

    pub fn set_paused(&self, is_paused: bool) {
        self.with_member(|member| member.is_paused = is_paused);
    }

    pub fn end_reason(&self) -> Option<String> {
        self.with_member(|member| member.end_reason.clone())?
    }

    /// Logs a line, within the tenant's allowance.
    pub fn log(&self, line: impl Display) {
        let line = format_args!("{}: {line}", self.tenancy.name);
        if let Some(line) = self.with_account(|account| account.throttle.pass(line)) {
            log::error!("{line}");
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let authority = &self.tenancy.authority;
        let mut state = authority.state.lock();
        state.account(&self.tenancy.name).unseat(self.terms.slot);
        authority.react(&mut state);
    }
}
