//! What work costs inside a guest, by counts, since its time may be emulated.

use std::io::{self, Write};
use std::process::Command;

use crate::comparison::medians;
use crate::side::Side;
use crate::{Error, Plan, Work};

/// The size of the copies.
const COPY_LEN: usize = 16 << 20;

/// Prints the counts for each operation, and how the time to allocate pinned memory grows.
/// `side` makes the command for a side in a guest, whose copies are at most so large.
pub fn count_in_guest(plan: Plan, side: impl Fn(usize) -> Command) -> Result<(), Error> {
    let len = COPY_LEN.min(plan.largest_copy);
    let (mut guest, mut out) = (Side::start(side(len))?, io::stdout());
    writeln!(
        out,
        "{:<36}{:>10}{:>10}{:>11}{:>8}",
        "For each operation", "waits", "doorbells", "interrupts", "copies"
    )?;
    let copies = Work::copies(len).filter(|&(_, size)| size == len);
    for work in Work::CALLS.into_iter().chain(copies.map(|(work, _)| work)) {
        let turn = || {
            let turn = guest.take_turn(work)?;
            let counts = turn.counts;
            let counts = [
                counts.waits,
                counts.doorbells,
                counts.interrupts,
                counts.staged,
            ];
            Ok(counts.map(|count| count as f64 / turn.operations))
        };
        let [waits, doorbells, interrupts, staged] = medians(plan, turn)?;
        let copies = staged / len as f64;
        writeln!(
            out,
            "{work:<36}{waits:>10.4}{doorbells:>10.4}{interrupts:>11.4}{copies:>8.1}"
        )?;
    }

    writeln!(
        out,
        "{:<36}{:>10}{:>10}",
        "The guest's seconds", "all", "a GiB"
    )?;
    // The host gives a guest each page when it is first touched, which is no cost of Margay's.
    guest.take_turn(Work::Pin(plan.largest_pin))?;
    for len in [8, 4, 2, 1].map(|part| plan.largest_pin / part) {
        let seconds = guest.time(Work::Pin(len))?;
        let each = seconds * f64::from(1 << 30) / len as f64;
        writeln!(out, "{:<36}{seconds:>10.2}{each:>10.2}", Work::Pin(len))?;
    }
    Ok(())
}
