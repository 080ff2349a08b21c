//! What the node knows of all who go by one name.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use margay_ledger::{Figure, Ledger, NO_LIMIT, Usage};
use rustix::process::{Signal, pidfd_send_signal};

use crate::admission::{Grant, ceiling};
use crate::scheduler::Contender;
use crate::text::Throttle;
use crate::{ClaimId, ClientCount, Config, Gpu, Origin, Share, Size, Weight};

#[derive(Debug)]
pub struct Account {
    /// The name by which the configuration knows it.
    pub tenant: String,
    /// The claim of the pool's that it is for.
    pub claim: Option<ClaimId>,
    pub ledger: Arc<Ledger>,
    pub tenancies: BTreeMap<u64, (Origin, Grant)>,
    /// By slot in the ledger.
    pub members: BTreeMap<usize, Member>,
    /// By position in the node.
    pub gpus: Vec<Standing>,
    pub pinned_limit: Option<u64>,
    pub client_limit: u32,
    pub refused_clients: u64,
    /// The clients that the node has ended.
    pub ended_clients: u64,
    pub throttle: Throttle,
}

/// A tenant's dealings with one GPU.
#[derive(Debug, Default)]
pub struct Standing {
    pub memory_limit: Option<u64>,
    /// What it held when its limit was lowered, and may keep until it frees it.
    pub tolerated: u64,
    /// How many measurements in a row have found it over its limit.
    pub strikes: u32,
    pub weight: u32,
    pub contender: Contender,
    pub gpu_time: Duration,
    /// Whether events have timed it since the last measurement, so that NVML's figure is not needed.
    pub was_timed: bool,
    /// The figures of the clients that have ended.
    retired: [u64; Figure::COUNT],
}

/// One client.
#[derive(Debug)]
pub struct Member {
    pub origin: Origin,
    /// What NVML last said of each GPU that it may use, by position in the node.
    pub gpus: BTreeMap<usize, Measured>,
    /// Its worker's id, or zero while that is being started.
    pub pid: u32,
    pidfd: Option<OwnedFd>,
    pub started_at: Instant,
    pub is_paused: bool,
    pub end_reason: Option<String>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Measured {
    pub bytes: u64,
    /// The part that its worker has not counted, and when that last grew.
    pub unseen: u64,
    pub grew_at: Option<Instant>,
}

impl Account {
    pub fn new(tenant: &str, claim: Option<ClaimId>, gpus: usize) -> io::Result<Self> {
        Ok(Self {
            tenant: tenant.to_owned(),
            claim,
            ledger: Arc::new(Ledger::new()?),
            tenancies: BTreeMap::new(),
            members: BTreeMap::new(),
            gpus: std::iter::repeat_with(Standing::default)
                .take(gpus)
                .collect(),
            pinned_limit: None,
            client_limit: 0,
            refused_clients: 0,
            ended_clients: 0,
            throttle: Throttle::default(),
        })
    }

    /// Works its limits out again, from the configuration and from what its tenancies ask.
    pub fn revise(&mut self, config: &Config, gpus: &[Gpu]) {
        let name = &self.tenant;
        self.pinned_limit = config.limit(name, |limits| limits.pinned).map(Size::bytes);
        self.client_limit = config
            .limit(name, |limits| limits.clients)
            .unwrap_or(ClientCount::MOST)
            .get();
        for position in 0..gpus.len() {
            let wishes = self.tenancies.values().flat_map(|(_, grant)| grant);
            let wishes = wishes
                .filter(|(at, _)| *at == position)
                .map(|&(_, share)| share);
            let share = wishes.fold(ceiling(config, gpus, name, position), Share::least);
            let held = self.memory(position);
            let standing = &mut self.gpus[position];
            standing.tolerated = held.min(standing.most_memory());
            standing.memory_limit = share.memory.map(Size::bytes);
            standing.weight = share.weight.unwrap_or(Weight::ONE).get();
        }
        self.publish();
    }

    /// Writes what the workers must know, over whatever one of them may have written there.
    pub fn publish(&self) {
        let slots_end = self
            .members
            .last_key_value()
            .map_or(0, |(slot, _)| slot + 1);
        self.ledger
            .slots_end
            .store(slots_end as u64, Ordering::SeqCst);
        self.ledger
            .pinned_limit
            .store(self.pinned_limit.unwrap_or(NO_LIMIT), Ordering::SeqCst);
        for (standing, allowance) in self.gpus.iter().zip(&self.ledger.gpus) {
            allowance
                .memory
                .store(standing.memory_limit.unwrap_or(NO_LIMIT), Ordering::SeqCst);
            let gpu_time = standing.gpu_time.as_micros().try_into().unwrap_or(u64::MAX);
            allowance.gpu_time.store(gpu_time, Ordering::Relaxed);
        }
    }

    /// Adds a client, unless the tenant has all that it may, and returns its slot.
    pub fn seat(&mut self, origin: Origin, grant: &Grant) -> Option<usize> {
        let slot = (0..).find(|slot| !self.members.contains_key(slot));
        let slot = slot.filter(|_| self.members.len() < self.client_limit as usize)?;
        let member = Member {
            origin,
            gpus: grant
                .iter()
                .map(|&(at, _)| (at, Measured::default()))
                .collect(),
            pid: 0,
            pidfd: None,
            started_at: Instant::now(),
            is_paused: false,
            end_reason: None,
        };
        self.members.insert(slot, member);
        self.publish();
        Some(slot)
    }

    /// Records a client's worker.
    pub fn occupy(&mut self, slot: usize, pid: u32, pidfd: OwnedFd) {
        if let Some(member) = self.members.get_mut(&slot) {
            (member.pid, member.pidfd) = (pid, Some(pidfd));
            member.kill_if_doomed();
        }
    }

    /// Kills a client's worker, and returns whether it was not being killed already.
    pub fn end(&mut self, slot: usize, reason: &str) -> bool {
        let Some(member) = self
            .members
            .get_mut(&slot)
            .filter(|member| member.end_reason.is_none())
        else {
            return false;
        };
        member.end_reason = Some(reason.to_owned());
        member.kill_if_doomed();
        self.ended_clients += 1;
        true
    }

    /// Removes a client whose worker is dead, and with it all that it was charged.
    pub fn unseat(&mut self, slot: usize) {
        self.members.remove(&slot);
        let slot = &self.ledger.slots[slot];
        for (standing, usage) in self.gpus.iter_mut().zip(&slot.gpus) {
            for (total, figure) in standing.retired.iter_mut().zip(usage.take()) {
                *total = total.saturating_add(figure);
            }
        }
        slot.pinned.store(0, Ordering::SeqCst);
        slot.pid.store(0, Ordering::Relaxed);
        self.publish();
    }

    /// The clients that may use a GPU, with their slots and what they report of it.
    pub fn users(&self, position: usize) -> impl Iterator<Item = (usize, &Member, &Usage)> {
        let users = self
            .members
            .iter()
            .filter(move |(_, member)| member.gpus.contains_key(&position));
        users.map(move |(&slot, member)| (slot, member, &self.ledger.slots[slot].gpus[position]))
    }

    /// A figure that only grows, over all the clients that it has had on a GPU.
    pub fn total(&self, position: usize, figure: Figure) -> u64 {
        let living = self.users(position).map(|(_, _, usage)| usage.get(figure));
        living.fold(
            self.gpus[position].retired[figure as usize],
            u64::saturating_add,
        )
    }

    /// What its clients hold of a GPU's memory.
    pub fn memory(&self, position: usize) -> u64 {
        let each = self
            .users(position)
            .map(|(_, member, usage)| member.memory(position, usage));
        each.fold(0, u64::saturating_add)
    }
}

impl Standing {
    /// The most memory for which no client is ended.
    pub fn most_memory(&self) -> u64 {
        self.memory_limit.unwrap_or(NO_LIMIT).max(self.tolerated)
    }
}

impl Member {
    /// What its worker has counted of a GPU's memory, and what NVML found beyond that.
    pub fn memory(&self, position: usize, usage: &Usage) -> u64 {
        let unseen = self
            .gpus
            .get(&position)
            .map_or(0, |measured| measured.unseen);
        usage.get(Figure::Claimed).saturating_add(unseen)
    }

    fn kill_if_doomed(&self) {
        if let Some(pidfd) = self.pidfd.as_ref().filter(|_| self.end_reason.is_some()) {
            // It fails only if the worker is dead already.
            let _ = pidfd_send_signal(pidfd, Signal::KILL);
        }
    }
}
