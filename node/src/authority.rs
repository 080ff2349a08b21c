//! The one place that knows who holds what of a host's GPUs.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use margay_control::Socket;
use parking_lot::Mutex;
use tempfile::TempDir;

use crate::account::{Account, Member};
use crate::admission::{self, Grant};
use crate::launcher::Launcher;
use crate::quarters::Quarters;
use crate::text::Throttle;
use crate::{Applicant, ClientCount, Config, Gpu, Installation, NodeError, Refusal, keeper};

/// The most VMs, runs and remote connections at once.
pub const MAX_TENANCIES: usize = 4096;

#[derive(Debug)]
pub struct Authority {
    pub launcher: Launcher,
    pub state: Mutex<State>,
}

#[derive(Debug)]
pub struct State {
    pub config: Config,
    pub is_draining: bool,
    pub accounts: BTreeMap<String, Account>,
    /// For the lines about those who have no account.
    pub throttle: Throttle,
    next_tenancy: u64,
}

impl Authority {
    pub fn new(installation: Installation, config: Config) -> Result<Arc<Self>, NodeError> {
        let launcher = Launcher::new(installation, &config.node)?;
        config.check(&launcher.gpus)?;
        let state = Mutex::new(State {
            config,
            is_draining: false,
            accounts: BTreeMap::new(),
            throttle: Throttle::default(),
            next_tenancy: 0,
        });
        Ok(Arc::new(Self { launcher, state }))
    }

    fn gpus_of(&self, grant: &Grant) -> Vec<Gpu> {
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
        let grant = admission::grant(&state.config, &self.launcher.gpus, &applicant, user)?;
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
        let account = state.accounts.entry(applicant.name.clone()).or_default();
        account
            .tenancies
            .insert(id, (applicant.origin.clone(), grant));
        Ok(Arc::new(Tenancy {
            authority: Arc::clone(self),
            id,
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
        let (slot, grant) = self.take_slot(&mut state)?;
        let settings = state.config.node.clone();
        drop(state);
        let seat = Seat {
            tenancy: Arc::clone(self),
            slot,
            folder,
        };
        let mut command = launcher.command(&settings);
        let gpus = self.authority.gpus_of(&grant);
        self.quarters.house(&mut command, seat.folder.path(), &gpus);
        Ok(keeper::start(command, control, Some(seat))?)
    }

    /// Decides again, since the configuration may have changed.
    fn take_slot(&self, state: &mut State) -> Result<(usize, Grant), Refusal> {
        let (name, gpus) = (&self.applicant.name, &self.authority.launcher.gpus);
        if state.is_draining {
            return Err(Refusal::Draining);
        }
        let grant = admission::grant(&state.config, gpus, &self.applicant, self.user)?;
        let limit = state.config.limit(name, |limits| limits.clients);
        let limit = limit.unwrap_or(ClientCount::MOST).get();
        let account = state.account(name);
        if account.members.len() >= limit as usize {
            return Err(Refusal::TooManyClients(name.clone(), limit));
        }
        account
            .tenancies
            .insert(self.id, (self.applicant.origin.clone(), grant.clone()));
        Ok((account.seat(self.id, &grant), grant))
    }
}

impl Drop for Tenancy {
    fn drop(&mut self) {
        let (mut state, name) = (self.authority.state.lock(), &self.applicant.name);
        let account = state.account(name);
        account.tenancies.remove(&self.id);
        if account.tenancies.is_empty() {
            state.accounts.remove(name);
        }
    }
}

impl State {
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
    slot: usize,
}

impl Seat {
    fn with_account<T>(&self, action: impl FnOnce(&mut Account) -> T) -> T {
        action(
            self.tenancy
                .authority
                .state
                .lock()
                .account(&self.tenancy.applicant.name),
        )
    }

    fn with_member<T>(&self, action: impl FnOnce(&mut Member) -> T) -> Option<T> {
        self.with_account(|account| account.members.get_mut(&self.slot).map(action))
    }

    /// Records the worker's process.
    pub fn occupy(&self, pid: u32, pidfd: OwnedFd) {
        self.with_member(|member| member.occupy(pid, pidfd));
    }

    pub fn set_paused(&self, is_paused: bool) {
        self.with_member(|member| member.is_paused = is_paused);
    }

    pub fn end_reason(&self) -> Option<String> {
        self.with_member(|member| member.end_reason.clone())?
    }

    /// Logs a line, within the tenant's allowance.
    pub fn log(&self, line: impl Display) {
        let line = format_args!("{}: {line}", self.tenancy.applicant.name);
        if let Some(line) = self.with_account(|account| account.throttle.pass(line)) {
            log::error!("{line}");
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.with_account(|account| account.unseat(self.slot));
    }
}
