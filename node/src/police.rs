//! Checks, through NVML, what workers hold against what they may.
//!
//! Contexts, code and libraries take memory that no worker sees, and a worker that a guest has
//! subverted may count nothing at all.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use margay_ledger::Figure;

use crate::account::Account;
use crate::authority::Authority;
use crate::monitor::{Measurement, Monitor};

const PERIOD: Duration = Duration::from_millis(200);
/// How long the node waits before it tries NVML again.
const RETRY: Duration = Duration::from_secs(10);
/// How far past its quota the driver's own rounding may take a tenant.
const SLACK: u64 = 64 << 20;
/// How many measurements in a row must find a tenant past that.
const STRIKES: u32 = 2;

#[derive(Default)]
pub struct Police {
    monitor: Option<Monitor>,
    failed_at: Option<Instant>,
}

impl Police {
    /// Measures once, and returns when to do so again, unless there is nothing to measure.
    pub fn patrol(&mut self, authority: &Authority) -> Option<Duration> {
        if self.failed_at.is_some_and(|then| then.elapsed() < RETRY) {
            return Some(RETRY);
        }
        authority
            .state
            .lock()
            .accounts
            .values()
            .for_each(reset_peaks);
        let measurements = self.measure(authority);
        let mut state = authority.state.lock();
        let (mut lines, now) = (Vec::new(), Instant::now());
        for (position, measurement) in measurements.iter().enumerate() {
            state.memory_used[position] = measurement.as_ref().map(|measurement| measurement.used);
            for (name, account) in &mut state.accounts {
                record(
                    account,
                    position,
                    measurement.as_ref().unwrap_or(&Measurement::default()),
                    now,
                );
                let gpu = authority.launcher.gpus[position].index;
                let ended = enforce(account, position, gpu);
                lines.extend(
                    ended.and_then(|line| account.throttle.pass(format_args!("{name}: {line}"))),
                );
            }
        }
        for account in state.accounts.values() {
            account.ledger.measurements.fetch_add(1, Ordering::SeqCst);
            account.publish();
        }
        let has_clients = state
            .accounts
            .values()
            .any(|account| !account.members.is_empty());
        drop(state);
        lines.iter().for_each(|line| log::warn!("{line}"));
        has_clients.then_some(PERIOD)
    }

    fn measure(&mut self, authority: &Authority) -> Vec<Option<Measurement>> {
        let monitor = self
            .monitor
            .take()
            .map_or_else(|| Monitor::start(authority), Ok);
        match monitor.and_then(|mut monitor| Ok((monitor.measure()?, monitor))) {
            Ok((mut measurements, monitor)) => {
                (self.monitor, self.failed_at) = (Some(monitor), None);
                measurements.resize_with(authority.launcher.gpus.len(), || None);
                measurements
            }
            Err(error) => {
                if self.failed_at.replace(Instant::now()).is_none() {
                    log::warn!(
                        "NVML does not answer ({error}), so quotas cover only what programs allocate themselves: install libnvidia-ml.so.1 with the driver"
                    );
                }
                authority.launcher.gpus.iter().map(|_| None).collect()
            }
        }
    }
}

/// Memory that is freed while NVML is being asked must not pass for memory that was never counted.
fn reset_peaks(account: &Account) {
    for position in 0..account.gpus.len() {
        for (_, _, usage) in account.users(position) {
            // In two steps, so that a charge in between is not lost.
            usage.set(Figure::Peak, 0);
            usage
                .cell(Figure::Peak)
                .fetch_max(usage.get(Figure::Claimed), Ordering::SeqCst);
        }
    }
}

fn record(account: &mut Account, position: usize, measurement: &Measurement, now: Instant) {
    let mut busy = Duration::ZERO;
    for (&slot, member) in &mut account.members {
        let Some(measured) = member.gpus.get_mut(&position) else {
            continue;
        };
        let usage = &account.ledger.slots[slot].gpus[position];
        measured.bytes = measurement.memory.get(&member.pid).copied().unwrap_or(0);
        let unseen = measured.bytes.saturating_sub(usage.get(Figure::Peak));
        if unseen > measured.unseen {
            measured.grew_at = Some(now);
        }
        measured.unseen = unseen;
        usage.set(Figure::Unseen, unseen);
        let sampled = measurement
            .busy
            .get(&member.pid)
            .copied()
            .unwrap_or_default();
        usage.add(Figure::Sampled, sampled.as_micros().try_into().unwrap_or(0));
        busy += sampled;
    }
    let standing = &mut account.gpus[position];
    if !std::mem::take(&mut standing.was_timed) {
        standing.gpu_time += busy;
    }
}

/// Ends one client of a tenant that is past its quota, and says so. Only NVML's figures count.
fn enforce(account: &mut Account, position: usize, gpu: usize) -> Option<String> {
    let living = || {
        account
            .users(position)
            .filter(|(_, member, _)| member.end_reason.is_none())
    };
    let each = || living().map(|(slot, member, _)| (slot, member.pid, member.gpus[&position]));
    let held = each().fold(0, |sum: u64, (_, _, measured)| {
        sum.saturating_add(measured.bytes)
    });
    let culprit = each().max_by_key(|(_, _, measured)| (measured.grew_at, measured.bytes));
    let counted = account.memory(position);
    let standing = &mut account.gpus[position];
    standing.tolerated = standing.tolerated.min(held.max(counted));
    let is_past = held > standing.most_memory().saturating_add(SLACK);
    standing.strikes = if is_past { standing.strikes + 1 } else { 0 };
    let (slot, pid, _) = culprit.filter(|_| standing.strikes >= STRIKES)?;
    let reason = format!(
        "its tenant held {} MiB of GPU {gpu}, past its quota of {} MiB. Contexts, code and libraries count too: use less, or raise `memory`",
        held >> 20,
        standing.memory_limit? >> 20,
    );
    account.end(slot, &reason);
    Some(format!("ended worker {pid}: {reason}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Origin, Share};

    const GIB: u64 = 1 << 30;

    /// Two clients, with process ids 1 and 2, of a tenant that may hold 4 GiB.
    fn account() -> Account {
        let mut account = Account::new("a", None, 1).unwrap();
        (account.client_limit, account.gpus[0].memory_limit) = (2, Some(4 * GIB));
        for pid in [1, 2] {
            let slot = account
                .seat(Origin::Run, &vec![(0, Share::default())])
                .unwrap();
            account.members.get_mut(&slot).unwrap().pid = pid;
        }
        account
    }

    /// Returns the process ids of the clients that have been ended.
    fn measure(account: &mut Account, gibibytes: [u64; 2]) -> Vec<u32> {
        let memory = [1, 2]
            .into_iter()
            .zip(gibibytes.map(|count| count * GIB))
            .collect();
        reset_peaks(account);
        record(
            account,
            0,
            &Measurement {
                memory,
                ..Measurement::default()
            },
            Instant::now(),
        );
        enforce(account, 0, 0);
        let ended = account
            .members
            .values()
            .filter(|member| member.end_reason.is_some());
        ended.map(|member| member.pid).collect()
    }

    #[test]
    fn a_worker_that_counts_nothing_and_lifts_its_own_limit_is_ended_alone() {
        let mut account = account();
        account.ledger.slots[0].gpus[0].set(Figure::Claimed, 3 * GIB);
        account.ledger.gpus[0]
            .memory
            .store(u64::MAX, Ordering::SeqCst);
        assert_eq!(measure(&mut account, [3, 1]), [0; 0]);
        assert_eq!(account.ledger.sum(|slot| slot.gpus[0].memory()), 4 * GIB);
        assert_eq!(measure(&mut account, [3, 2]), [0; 0]);
        assert_eq!(measure(&mut account, [3, 2]), [2]);
        assert_eq!(measure(&mut account, [3, 2]), [2]);
    }

    #[test]
    fn what_was_held_under_an_older_quota_may_be_kept_but_not_taken_again() {
        let mut account = account();
        account.gpus[0].tolerated = 8 * GIB;
        for held in [[8, 0], [8, 0], [8, 0], [5, 0], [5, 0], [5, 1]] {
            assert_eq!(measure(&mut account, held), [0; 0], "{held:?}");
        }
        assert_eq!(measure(&mut account, [5, 1]), [2]);
    }
}
