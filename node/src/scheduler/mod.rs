//! Shares a GPU's time among busy tenants by their weights.
//!
//! Those who would keep the GPU busy take turns, since events can time a tenant's work only while
//! no other's is sliced in between. The turn goes to the one that has had the least time for its
//! weight. One that uses the GPU only now and then needs no turn while it is behind.

#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use margay_ledger::{Figure, Gate, PATIENCE};

use crate::account::Account;
use crate::authority::State;

/// How often gates are set while tenants compete.
const TICK: Duration = Duration::from_millis(1);
/// How often the node looks whether they have begun to.
const SLOW_TICK: Duration = Duration::from_millis(20);
/// The shortest turn of a tenant that stays busy. The GPU idles for about a tick between turns.
const TURN: Duration = Duration::from_millis(40);
/// How long after its last work a tenant still counts as a rival.
const LINGER: Duration = Duration::from_secs(1);
/// The span over which a tenant must want the GPU for half of the time, to take turns.
const DUTY_SPAN: Duration = Duration::from_millis(30);
/// The most GPU time that a tenant can save up, in seconds, and the most that it can owe.
const MAX_CREDIT: f64 = 1.0;
const MAX_DEBT: f64 = 10.0;

/// What a tenant's workers report of one GPU. Counts and times are totals.
#[derive(Clone, Copy, Debug, Default)]
pub struct Report {
    weight: u32,
    launches: u64,
    finished: u64,
    busy: Duration,
    is_in_flight: bool,
    is_waiting: bool,
}

/// What the scheduler remembers of one tenant on one GPU.
#[derive(Debug, Default)]
pub struct Contender {
    gate: Gate,
    last: Report,
    seen_at: Option<Instant>,
    active_at: Option<Instant>,
    /// When its work in flight last advanced.
    moved_at: Option<Instant>,
    /// The recent part of the time in which it had work queued or waiting.
    duty: f64,
    /// When its turn began, while it has one.
    turn_since: Option<Instant>,
    /// Its charges in seconds, each divided by its weight.
    virtual_time: f64,
    meter: Meter,
}

/// One tenant's time since the competition began.
#[derive(Debug, Default)]
struct Meter {
    /// How long it has had the turn or work in flight, by the node's clock.
    held: Duration,
    /// What its events measured.
    reported: Duration,
}

impl Meter {
    /// Events can overlap, a worker can lie, and a tenant can hold the GPU without using it.
    fn charge(&self) -> Duration {
        self.reported.clamp(self.held / 2, self.held)
    }
}

impl Contender {
    /// Takes a report in, and returns what the tenant is charged for the time since the last.
    fn observe(&mut self, report: Report, now: Instant) -> Duration {
        let last = std::mem::replace(&mut self.last, report);
        let span = now - self.seen_at.replace(now).unwrap_or(now);
        let wants = report.is_in_flight || report.is_waiting;
        if wants || report.launches != last.launches {
            self.active_at = Some(now);
        }
        if !last.is_in_flight || report.finished != last.finished {
            self.moved_at = Some(now);
        }
        // Capped, so that one late tick does not decide alone.
        self.duty += (f64::from(wants) - self.duty) * span.div_duration_f64(DUTY_SPAN).min(0.25);
        let before = self.meter.charge();
        if last.is_in_flight || self.turn_since.is_some() {
            self.meter.held += span;
        }
        self.meter.reported = self
            .meter
            .reported
            .saturating_add(report.busy.saturating_sub(last.busy));
        let charge = self.meter.charge() - before;
        self.virtual_time += charge.as_secs_f64() / self.weight();
        charge
    }

    fn weight(&self) -> f64 {
        self.last.weight.max(1).into()
    }

    fn is_active(&self, now: Instant) -> bool {
        self.active_at.is_some_and(|then| now - then < LINGER)
    }

    fn is_stuck(&self, now: Instant) -> bool {
        self.last.is_in_flight && self.moved_at.is_some_and(|then| now - then > PATIENCE)
    }

    fn takes_turns(&self, now: Instant) -> bool {
        self.duty >= 0.5 && !self.is_stuck(now)
    }
}

/// Sets the gates of all who have clients on one GPU, and returns whether they compete.
fn decide(all: &mut [&mut Contender], now: Instant) -> bool {
    let active = all.iter().filter(|one| one.is_active(now)).count();
    if active < 2 {
        let latest = (0..all.len()).max_by_key(|&index| all[index].active_at);
        for (index, one) in all.iter_mut().enumerate() {
            // The others are timed from their first launch, so that none can queue minutes of work.
            let is_lone = Some(index) == latest;
            one.gate = if is_lone { Gate::Free } else { Gate::Open };
            (one.turn_since, one.virtual_time, one.meter) = (None, 0.0, Meter::default());
        }
        return false;
    }
    let busy: Vec<_> = (0..all.len())
        .filter(|&index| all[index].takes_turns(now))
        .collect();
    let Some(&neediest) = busy
        .iter()
        .min_by(|&&a, &&b| all[a].virtual_time.total_cmp(&all[b].virtual_time))
    else {
        all.iter_mut()
            .for_each(|one| (one.gate, one.turn_since) = (Gate::Open, None));
        return true;
    };
    let is_young = |index: &&usize| {
        all[**index]
            .turn_since
            .is_some_and(|since| now - since < TURN)
    };
    let leader = *busy.iter().find(is_young).unwrap_or(&neediest);
    let is_clear = busy
        .iter()
        .all(|&index| index == leader || !all[index].last.is_in_flight);
    let (clock, front) = (all[neediest].virtual_time, all[leader].virtual_time);
    for (index, one) in all.iter_mut().enumerate() {
        one.virtual_time = match one.is_active(now) {
            true => one.virtual_time.clamp(
                clock - MAX_CREDIT / one.weight(),
                clock + MAX_DEBT / one.weight(),
            ),
            false => clock,
        };
        one.turn_since = one
            .turn_since
            .or(is_clear.then_some(now))
            .filter(|_| index == leader);
        let may_pass = one.is_stuck(now) || (!busy.contains(&index) && one.virtual_time <= front);
        one.gate = match one.turn_since.is_some() || may_pass {
            true => Gate::Open,
            false => Gate::Shut,
        };
    }
    true
}

fn report(account: &Account, position: usize) -> Report {
    let any = |figure| {
        account
            .users(position)
            .any(|(_, member, usage)| !member.is_paused && usage.get(figure) > 0)
    };
    Report {
        weight: account.gpus[position].weight,
        launches: account.total(position, Figure::Launches),
        finished: account.total(position, Figure::Finished),
        busy: Duration::from_nanos(account.total(position, Figure::Busy)),
        is_in_flight: any(Figure::InFlight),
        is_waiting: any(Figure::Waiting),
    }
}

/// Sets every gate, and returns when to do so again, unless no GPU has two tenants.
pub fn tick(state: &mut State, gpus: usize) -> Option<Duration> {
    let now = Instant::now();
    let periods = (0..gpus).filter_map(|position| {
        let is_present = |account: &&mut Account| account.users(position).next().is_some();
        let mut present: Vec<_> = state.accounts.values_mut().filter(is_present).collect();
        let mut charges = Vec::new();
        for account in &mut present {
            let report = report(account, position);
            charges.push(account.gpus[position].contender.observe(report, now));
        }
        let mut contenders: Vec<_> = present
            .iter_mut()
            .map(|account| &mut account.gpus[position].contender)
            .collect();
        let compete = decide(&mut contenders, now);
        for (account, charge) in present.iter_mut().zip(charges) {
            let standing = &mut account.gpus[position];
            if compete {
                standing.gpu_time += charge;
                standing.was_timed = true;
            }
            account.ledger.gpus[position].set_gate(standing.contender.gate);
        }
        (present.len() > 1).then_some(if compete { TICK } else { SLOW_TICK })
    });
    periods.min()
}
