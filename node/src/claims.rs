//! The node's last word on the pool's claims.
//!
//! etcd only helps a claimant to choose. What a node has promised is kept here, for as long as the
//! claimant's [`Hold`] lasts, so neither a stale record nor an outage can over-commit a GPU.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::net::{Shutdown, shutdown};
use serde::{Deserialize, Serialize};

use crate::account::Account;
use crate::admission::{self, Grant, ceiling};
use crate::authority::{Authority, MAX_TENANCIES, State};
use crate::{Applicant, Booking, Choice, ClaimId, Gpu, Origin, Refusal, Share, Survey, Wish};

/// How long a release waits for the claim's workers to die, so that the next claim finds room.
const DEATH_LIMIT: Duration = Duration::from_secs(3);
const DEATH_POLL: Duration = Duration::from_millis(5);

/// What a claimant asks of one node. It is sent as JSON, and fields are only added.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Petition {
    /// The claim.
    pub id: ClaimId,
    /// The node's name in the pool, since another may have taken its address.
    pub node: String,
    /// The GPUs, by their indices on the host.
    pub gpus: Vec<usize>,
    /// Whether nobody else may use them.
    pub exclusive: bool,
    /// Its part of each. An exclusive claim has all the memory, which must be at least this.
    pub share: Share,
}

/// Why a node does not grant a [`Petition`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[error("{reason}")]
pub struct Rejection {
    /// The cause and its cure.
    pub reason: String,
    /// The index of the GPU at fault, unless it is the whole node.
    pub gpu: Option<usize>,
    /// Whether only a change of the node's configuration would help.
    pub lasting: bool,
}

impl Rejection {
    /// One for the whole node, which may pass.
    pub fn for_now(reason: impl ToString) -> Self {
        Self {
            reason: reason.to_string(),
            gpu: None,
            lasting: false,
        }
    }

    /// One for the whole node, which waiting does not cure.
    pub fn for_good(reason: impl ToString) -> Self {
        Self {
            lasting: true,
            ..Self::for_now(reason)
        }
    }

    fn of_gpu(self, index: usize) -> Self {
        let gpu = Some(index);
        Self { gpu, ..self }
    }
}

/// A node's answer to a [`Petition`].
pub type Verdict = Result<Vec<Gpu>, Rejection>;

/// A claim that the node has granted.
#[derive(Debug)]
pub(crate) struct Claim {
    tenant: String,
    user: Option<u32>,
    petition: Petition,
    grant: Grant,
    /// A claimant may connect again before the node has seen its first connection fail.
    holds: u32,
}

impl Petition {
    /// What it books of each of its GPUs.
    pub fn booking(&self) -> Booking {
        Booking::of_claim(self.exclusive, self.share)
    }

    /// Its limits on each.
    fn limits(&self) -> Share {
        let memory = self.share.memory.filter(|_| !self.exclusive);
        Share {
            memory,
            ..self.share
        }
    }
}

/// Each claim has quotas of its own, and so an account.
pub(crate) fn account_name(tenant: &str, claim: Option<ClaimId>) -> String {
    claim.map_or_else(|| tenant.to_owned(), |id| format!("{tenant}/{id}"))
}

impl State {
    /// What claims have of the GPU at `position`.
    fn claimed(&self, position: usize) -> Booking {
        let claims = self.claims.values();
        let claims = claims.filter(|claim| claim.grant.iter().any(|&(at, _)| at == position));
        claims.fold(Booking::default(), |sum, claim| {
            sum.and(claim.petition.booking())
        })
    }

    /// What the tenants that have no claim may take of it, but for the account `except`.
    fn unclaimed(&self, gpus: &[Gpu], position: usize, except: Option<&str>) -> Booking {
        let counts = |(name, account): &(&String, &Account)| {
            // The workers of a claim that has ended keep their memory until they are dead.
            let is_left = |id| !self.claims.contains_key(&id) && !account.members.is_empty();
            Some(name.as_str()) != except && account.claim.is_none_or(is_left)
        };
        let most = |(_, account): (_, &Account)| {
            let grants = account.tenancies.values().flat_map(|(_, grant)| grant);
            let wishes = grants.filter(|&&(at, _)| at == position);
            let each = wishes.map(|&(_, wish)| self.limit(gpus, &account.tenant, position, wish));
            each.max_by_key(|booking| (booking.unlimited, booking.memory))
        };
        let accounts = self.accounts.iter().filter(counts);
        accounts
            .filter_map(most)
            .fold(Booking::default(), Booking::and)
    }

    fn limit(&self, gpus: &[Gpu], tenant: &str, position: usize, wish: Share) -> Booking {
        let most = ceiling(&self.config, gpus, tenant, position);
        Booking::shared(most.least(wish).memory)
    }

    /// Decides on an applicant: by the configuration, and then by the claims.
    pub(crate) fn grant(
        &self,
        gpus: &[Gpu],
        applicant: &Applicant,
        user: Option<u32>,
    ) -> Result<Grant, Refusal> {
        let mut grant = admission::grant(&self.config, gpus, applicant, user)?;
        let name = &applicant.name;
        let account = self.accounts.get(&account_name(name, applicant.claim));
        if account.is_some_and(|account| account.claim != applicant.claim) {
            return Err(Refusal::WrongUser(name.clone()));
        }
        for (position, share) in &mut grant {
            match applicant.claim {
                Some(id) => *share = share.least(self.promise(id, name, user, *position)?),
                None => self.check_room(gpus, name, *position, *share)?,
            }
        }
        Ok(grant)
    }

    // These two refuse with `Failed`, which the backends of earlier releases can read.
    fn promise(
        &self,
        id: ClaimId,
        tenant: &str,
        user: Option<u32>,
        position: usize,
    ) -> Result<Share, Refusal> {
        let claim = self.claims.get(&id);
        let claim = claim.filter(|claim| claim.tenant == tenant && claim.user == user);
        let promise = claim.and_then(|claim| claim.grant.iter().find(|(at, _)| *at == position));
        promise.map(|&(_, share)| share).ok_or_else(|| {
            Refusal::Failed(format!(
                "the node does not hold claim {id} for {tenant:?}: if it has just been restarted, try again; otherwise see the log of the claim's holder"
            ))
        })
    }

    fn check_room(
        &self,
        gpus: &[Gpu],
        tenant: &str,
        position: usize,
        wish: Share,
    ) -> Result<(), Refusal> {
        let claimed = self.claimed(position);
        if claimed.is_empty() {
            return Ok(());
        }
        let others = claimed.and(self.unclaimed(gpus, position, Some(tenant)));
        let Gpu { index, memory, .. } = gpus[position];
        match others
            .and(self.limit(gpus, tenant, position, wish))
            .fits(memory)
        {
            true => Ok(()),
            false => Err(Refusal::Failed(format!(
                "the pool has claimed GPU {index} ({others}), and {tenant:?} does not fit beside that: name another GPU, or use --gpu pool:1"
            ))),
        }
    }

    fn judge(
        &self,
        gpus: &[Gpu],
        (tenant, user): (&str, Option<u32>),
        petition: &Petition,
    ) -> Result<Grant, Rejection> {
        let Petition { id, node, .. } = petition;
        if self.membership.as_ref().map(|(name, _)| name) != Some(node) {
            let reason = format!("the node there is not {node:?} of the pool");
            return Err(Rejection::for_now(reason));
        }
        let mut applicant = Applicant::new(tenant, Origin::Run);
        let allowed = admission::grant(&self.config, gpus, &applicant, user);
        let allowed = allowed.map_err(Rejection::for_good)?;
        let account = account_name(tenant, Some(*id));
        // Work that has outlived its hold is no newcomer to a draining node.
        if self.is_draining && !self.accounts.contains_key(&account) {
            return Err(Rejection::for_now(Refusal::Draining));
        }
        self.check_count(tenant)?;
        for &index in &petition.gpus {
            let mut positions = allowed.iter().map(|&(at, _)| at);
            let position = positions.find(|&at| gpus[at].index == index);
            let position = position.ok_or_else(|| {
                let reason = format!("the node does not give GPU {index} to {tenant:?}");
                Rejection::for_good(reason).of_gpu(index)
            })?;
            self.check_gpu(gpus, (tenant, &account), position, petition)
                .map_err(|rejection| rejection.of_gpu(index))?;
            applicant.wishes.push(Wish {
                gpus: Choice::Named(index.to_string()),
                share: petition.limits(),
            });
        }
        if applicant.wishes.is_empty() {
            return Err(Rejection::for_good("a claim needs a GPU"));
        }
        admission::grant(&self.config, gpus, &applicant, user).map_err(Rejection::for_good)
    }

    fn check_count(&self, tenant: &str) -> Result<(), Rejection> {
        if self.claims.len() >= MAX_TENANCIES {
            return Err(Rejection::for_now(Refusal::TooManyTenants(MAX_TENANCIES)));
        }
        let own = self.claims.values().filter(|claim| claim.tenant == tenant);
        match self.config.limit(tenant, |limits| limits.claims) {
            Some(most) if own.count() >= most.get() as usize => Err(Rejection::for_now(format!(
                "{tenant:?} has reached its limit of {} claims: end one, or raise `claims` in the node's configuration",
                most.get()
            ))),
            _ => Ok(()),
        }
    }

    fn check_gpu(
        &self,
        gpus: &[Gpu],
        (tenant, account): (&str, &str),
        position: usize,
        petition: &Petition,
    ) -> Result<(), Rejection> {
        let Gpu { index, memory, .. } = gpus[position];
        let quota = ceiling(&self.config, gpus, tenant, position).memory;
        let most = quota.map_or(memory, |quota| quota.bytes().min(memory));
        if petition
            .share
            .memory
            .is_some_and(|size| size.bytes() > most)
        {
            return Err(Rejection::for_good(format!(
                "the node gives {tenant:?} at most {}MiB of GPU {index}",
                most >> 20
            )));
        }
        let others = self.unclaimed(gpus, position, Some(account));
        let others = others.and(self.claimed(position));
        match others.and(petition.booking()).fits(memory) {
            true => Ok(()),
            false => Err(Rejection::for_now(format!(
                "GPU {index} is taken ({others})"
            ))),
        }
    }

    /// Has the pool's record of this node written anew.
    pub(crate) fn announce(&self) {
        if let Some((_, publisher)) = &self.membership {
            publisher.unpark();
        }
    }
}

impl Authority {
    /// Grants a claim. `user` is that of a process that came by the node's socket.
    pub fn reserve(
        self: &Arc<Self>,
        tenant: &str,
        user: Option<u32>,
        petition: Petition,
    ) -> Result<Reservation, Rejection> {
        let (state, id) = (&mut *self.state.lock(), petition.id);
        let grant = match state.claims.get_mut(&id) {
            Some(old) if (&*old.tenant, old.user, &old.petition) == (tenant, user, &petition) => {
                old.holds += 1;
                old.grant.clone()
            }
            Some(_) => return Err(Rejection::for_now(format!("claim {id} is another's"))),
            None => {
                let grant = state.judge(&self.launcher.gpus, (tenant, user), &petition)?;
                let claim = Claim {
                    tenant: tenant.to_owned(),
                    user,
                    petition,
                    grant: grant.clone(),
                    holds: 1,
                };
                state.claims.insert(id, claim);
                state.announce();
                grant
            }
        };
        Ok(Reservation {
            authority: Arc::clone(self),
            id,
            gpus: self.gpus_of(&grant),
        })
    }
}

/// The node's end of a claim, which ends on drop.
#[derive(Debug)]
pub struct Reservation {
    authority: Arc<Authority>,
    id: ClaimId,
    gpus: Vec<Gpu>,
}

impl Reservation {
    /// The claim's GPUs.
    pub fn gpus(&self) -> &[Gpu] {
        &self.gpus
    }

    /// Lasts until the other end of `connection` hangs up, and returns once the GPUs are free.
    pub fn keep_while(self, connection: BorrowedFd<'_>) {
        await_hang_up(connection, None);
        let (authority, id) = (Arc::clone(&self.authority), self.id);
        drop(self);
        let has_workers = || {
            let state = authority.state.lock();
            let mut accounts = state.accounts.values();
            accounts.any(|account| account.claim == Some(id) && !account.members.is_empty())
        };
        let start = Instant::now();
        while has_workers() && start.elapsed() < DEATH_LIMIT {
            thread::sleep(DEATH_POLL);
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let state = &mut *self.authority.state.lock();
        if let Some(claim) = state.claims.get_mut(&self.id) {
            claim.holds -= 1;
            if claim.holds == 0 {
                state.claims.remove(&self.id);
                state.announce();
            }
        }
    }
}

/// Neither end says anything more, so whatever wakes it is the end.
fn await_hang_up(connection: BorrowedFd<'_>, limit: Option<Duration>) {
    let limit = limit.and_then(|limit| limit.try_into().ok());
    let mut watched = [PollFd::from_borrowed_fd(connection, PollFlags::IN)];
    let _ = retry_on_intr(|| poll(&mut watched, limit.as_ref()));
}

/// The claimant's end: a connection, which becomes readable if the node is lost. Dropping it gives
/// the GPUs back, and waits a little until the node has them.
#[derive(Debug)]
pub struct Hold(OwnedFd);

impl From<OwnedFd> for Hold {
    fn from(connection: OwnedFd) -> Self {
        Self(connection)
    }
}

impl AsFd for Hold {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if shutdown(&self.0, Shutdown::Write).is_ok() {
            await_hang_up(self.0.as_fd(), Some(DEATH_LIMIT + Duration::from_secs(1)));
        }
    }
}

/// Who has what of one GPU.
#[derive(Clone, Debug)]
pub struct Occupancy {
    /// The GPU.
    pub gpu: Gpu,
    /// What the pool's claims have.
    pub claimed: Booking,
    /// What the tenants that named it have.
    pub unclaimed: Booking,
}

/// What a node in this process shows of itself to the pool.
#[derive(Clone, Debug)]
pub struct Membership(pub(crate) Arc<Authority>);

impl Membership {
    /// From now on the node grants claims under this name, and unparks `publisher` at each change.
    pub fn begin(&self, name: &str, publisher: Thread) {
        self.0.state.lock().membership = Some((name.to_owned(), publisher));
    }

    /// Who has what of each GPU.
    pub fn occupancy(&self) -> Vec<Occupancy> {
        let (state, gpus) = (self.0.state.lock(), &self.0.launcher.gpus);
        let of = |(position, gpu): (usize, &Gpu)| Occupancy {
            gpu: gpu.clone(),
            claimed: state.claimed(position),
            unclaimed: state.unclaimed(gpus, position, None),
        };
        gpus.iter().enumerate().map(of).collect()
    }

    /// Whether it refuses newcomers.
    pub fn is_draining(&self) -> bool {
        self.0.state.lock().is_draining
    }

    /// Who uses what.
    pub fn survey(&self) -> Survey {
        Survey::of(&self.0)
    }
}
