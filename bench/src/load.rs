//! A call that waits when there are fewer cores than threads, beside pipes under the same load.

use std::io::{self, Write};
use std::process::Command;
use std::time::Instant;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::comparison::medians;
use crate::side::Side;
use crate::{Error, Plan, Sides, Work};

/// How many clients, on how many cores.
const LOADS: [(usize, usize); 2] = [(1, 1), (16, 2)];
/// So many turns in a row, that all the sides are busy for most of the time.
const TURNS_IN_A_RUN: usize = 5;

/// Starts sides that, with all their descendants, keep to the first `cores` that this thread has.
fn start_on(cores: usize, count: usize, side: &dyn Fn() -> Command) -> Result<Vec<Side>, Error> {
    let (own, mut few) = (sched_getaffinity(None)?, CpuSet::new());
    let allowed = (0..CpuSet::MAX_CPU).filter(|&core| own.is_set(core));
    allowed.take(cores).for_each(|core| few.set(core));
    sched_setaffinity(None, &few)?;
    let sides = (0..count).map(|_| Side::start(side())).collect();
    sched_setaffinity(None, &own)?;
    sides
}

/// The mean seconds of an operation while all sides work at once. A median would hide the time
/// that a side spends off its core.
fn mean(sides: &mut [Side], work: Work) -> Result<f64, Error> {
    let (start, mut operations) = (Instant::now(), 0.0);
    for _ in 0..TURNS_IN_A_RUN {
        sides.iter_mut().try_for_each(|side| side.ask(work))?;
    }
    for side in &mut *sides {
        for _ in 0..TURNS_IN_A_RUN {
            operations += side.answer()?.operations;
        }
    }
    Ok(start.elapsed().as_secs_f64() * sides.len() as f64 / operations)
}

/// Prints the cost of a call that waits under each load.
pub fn compare_under_load(plan: Plan, sides: Sides<'_>) -> Result<(), Error> {
    let mut out = io::stdout();
    writeln!(
        out,
        "{:<36}{:>10}{:>10}{:>13}",
        "µs for a call that waits", "pipes", "Margay", "times pipes"
    )?;
    for (clients, cores) in LOADS {
        let mut pipes = start_on(cores, clients, sides.native)?;
        let mut margay = start_on(cores, clients, sides.margay)?;
        let turn = || {
            Ok([
                mean(&mut pipes, Work::PipeRoundTrip)?,
                mean(&mut margay, Work::WaitingCall)?,
            ])
        };
        let [piped, through] = medians(plan.briefly(), turn)?.map(|seconds| seconds * 1e6);
        let name = format!("clients: {clients}, cores: {cores}");
        writeln!(
            out,
            "{name:<36}{piped:>10.2}{through:>10.2}{:>13.2}",
            through / piped
        )?;
    }
    Ok(())
}
