//! Who uses what, as `margay ps --json` prints it. Within a version, fields are only added.

use std::collections::BTreeMap;
use std::collections::BTreeSet;
use std::sync::atomic::Ordering;

use margay_ledger::Figure;
use serde::{Deserialize, Serialize};

use crate::account::{Account, Member};
use crate::authority::Authority;
use crate::{Gpu, Origin};

/// The version of this format.
const VERSION: u32 = 1;

/// A node at one moment. Sizes are in bytes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Survey {
    /// The version of this format.
    pub version: u32,
    /// Whether the node refuses new clients.
    pub draining: bool,
    /// Its GPUs.
    pub gpus: Vec<GpuRow>,
    /// Its tenants, by name.
    pub tenants: Vec<TenantRow>,
    /// The most far memory that it lends.
    #[serde(default)]
    pub far_capacity: u64,
    /// The far memory that each tenant holds.
    #[serde(default)]
    pub far: BTreeMap<String, u64>,
}

/// One GPU.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GpuRow {
    /// What does not change about it.
    #[serde(flatten)]
    pub gpu: Gpu,
    /// Its memory in use, by tenants and by others, if NVML tells.
    pub memory_used: Option<u64>,
}

/// All who go by one name.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TenantRow {
    /// The VM's name, or the credential's.
    pub name: String,
    /// How each of its VMs, runs and remote backends reaches the node.
    pub origins: Vec<Origin>,
    /// Its pinned host memory.
    pub pinned: u64,
    /// The most of that.
    pub pinned_limit: Option<u64>,
    /// The most clients that it may have.
    pub client_limit: u32,
    /// The clients that it was refused.
    pub clients_refused: u64,
    /// The clients that were evicted, or ended for their memory.
    pub clients_ended: u64,
    /// Its use of each GPU that it has.
    pub gpus: Vec<UseRow>,
    /// Its processes that use CUDA.
    pub clients: Vec<ClientRow>,
}

/// One tenant's use of one GPU. Counts and times run from its admission.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UseRow {
    /// The GPU's index.
    pub gpu: usize,
    /// The GPU's UUID.
    pub uuid: String,
    /// Its device memory.
    pub memory: u64,
    /// The most of that.
    pub memory_limit: Option<u64>,
    /// Its claim on the GPU's time.
    pub weight: u32,
    /// Its GPU time.
    pub gpu_seconds: f64,
    /// How long its threads have waited for their turn.
    pub gated_seconds: f64,
    /// Its calls that reached the host.
    pub calls: u64,
    /// Those that launched a kernel, a graph or a library's work.
    pub launches: u64,
    /// The launches that were timed, because it had a rival.
    pub timed_launches: u64,
    /// The calls for whose result it waited.
    pub waits: u64,
    /// The calls that failed.
    pub errors: u64,
    /// The allocations that a quota refused.
    pub refusals: u64,
    /// The bytes of its copies.
    pub copied: u64,
}

/// One process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClientRow {
    /// Its worker's process id on this host.
    pub id: u32,
    /// Its own process id where it runs, if it has said.
    pub pid: Option<u32>,
    /// How it reaches the node.
    pub origin: Origin,
    /// Whether its VM is paused.
    pub paused: bool,
    /// How long ago it started.
    pub age_seconds: u64,
    /// Its memory on all its GPUs.
    pub memory: u64,
    /// Its pinned host memory.
    pub pinned: u64,
    /// Its calls that reached the host.
    pub calls: u64,
}

impl Survey {
    pub(crate) fn of(authority: &Authority) -> Self {
        let (state, gpus) = (authority.state.lock(), &authority.launcher.gpus);
        let rows = gpus.iter().cloned().zip(&state.memory_used);
        Self {
            version: VERSION,
            draining: state.is_draining,
            far_capacity: state.far_memory().capacity,
            far: (state
                .far
                .by_tenant()
                .map(|(name, bytes)| (name.to_owned(), bytes)))
            .collect(),
            gpus: rows
                .map(|(gpu, &memory_used)| GpuRow { gpu, memory_used })
                .collect(),
            tenants: state
                .accounts
                .iter()
                .map(|(name, account)| TenantRow::of(name, account, gpus))
                .collect(),
        }
    }

    /// How many clients the node has.
    pub fn client_count(&self) -> usize {
        self.tenants.iter().map(|tenant| tenant.clients.len()).sum()
    }
}

impl TenantRow {
    fn of(name: &str, account: &Account, gpus: &[Gpu]) -> Self {
        let granted = account
            .tenancies
            .values()
            .flat_map(|(_, grant)| grant)
            .map(|&(at, _)| at);
        let in_use = account
            .members
            .values()
            .flat_map(|member| member.gpus.keys().copied());
        let positions: BTreeSet<_> = granted.chain(in_use).collect();
        let clients: Vec<_> = account
            .members
            .iter()
            .map(|(&slot, member)| ClientRow::of(account, slot, member))
            .collect();
        Self {
            name: name.to_owned(),
            origins: account
                .tenancies
                .values()
                .map(|(origin, _)| origin.clone())
                .collect(),
            pinned: clients
                .iter()
                .map(|client| client.pinned)
                .fold(0, u64::saturating_add),
            pinned_limit: account.pinned_limit,
            client_limit: account.client_limit,
            clients_refused: account.refused_clients,
            clients_ended: account.ended_clients,
            gpus: positions
                .into_iter()
                .map(|at| UseRow::of(account, at, &gpus[at]))
                .collect(),
            clients,
        }
    }
}

impl UseRow {
    fn of(account: &Account, position: usize, gpu: &Gpu) -> Self {
        let (standing, total) = (&account.gpus[position], |figure| {
            account.total(position, figure)
        });
        Self {
            gpu: gpu.index,
            uuid: gpu.uuid.to_string(),
            memory: account.memory(position),
            memory_limit: standing.memory_limit,
            weight: standing.weight,
            gpu_seconds: standing.gpu_time.as_secs_f64(),
            gated_seconds: total(Figure::Gated) as f64 / 1e9,
            calls: total(Figure::Calls),
            launches: total(Figure::Launches),
            timed_launches: total(Figure::Finished),
            waits: total(Figure::Waits),
            errors: total(Figure::Errors),
            refusals: total(Figure::Refusals),
            copied: total(Figure::Copied),
        }
    }
}

impl ClientRow {
    fn of(account: &Account, slot: usize, member: &Member) -> Self {
        let slot = &account.ledger.slots[slot];
        let sum = |of: &dyn Fn(usize) -> u64| {
            member
                .gpus
                .keys()
                .map(|&at| of(at))
                .fold(0, u64::saturating_add)
        };
        Self {
            id: member.pid,
            pid: Some(slot.pid.load(Ordering::Relaxed)).filter(|&pid| pid != 0),
            origin: member.origin.clone(),
            paused: member.is_paused,
            age_seconds: member.started_at.elapsed().as_secs(),
            memory: sum(&|at| member.memory(at, &slot.gpus[at])),
            pinned: slot.pinned.load(Ordering::Relaxed),
            calls: sum(&|at| slot.gpus[at].get(Figure::Calls)),
        }
    }
}
