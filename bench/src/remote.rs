//! A remote GPU beside the raw link, in turns. Each command starts a side that uses that GPU.

use std::io::{self, Write};
use std::process::Command;

use crate::comparison::medians;
use crate::raw::{Request, Waiting};
use crate::side::Side;
use crate::{Error, Plan, Raw, Work};

/// The smallest copy that is tried, which also tells how fast the link is.
pub(crate) const PROBE_LEN: usize = 1 << 20;
/// A copy that would take this long counts as large.
const LARGE_COPY_SECONDS: f64 = 1.0;
/// So does one of this size, on any link.
pub(crate) const LARGE_COPY: usize = 256 << 20;

/// The size of a copy that takes about `seconds`, up to `largest`. `side` makes the command for a
/// side whose copies are at most so large.
pub(crate) fn copy_len(
    side: impl Fn(usize) -> Command,
    seconds: f64,
    largest: usize,
) -> Result<usize, Error> {
    let mut side = Side::start(side(PROBE_LEN))?;
    let mut probe = || side.time(Work::pinned_copy(true, PROBE_LEN));
    let seconds_per_byte = probe()?.min(probe()?) / PROBE_LEN as f64;
    let mut len = PROBE_LEN;
    while len * 2 <= largest && len as f64 * seconds_per_byte < seconds {
        len *= 2;
    }
    Ok(len)
}

/// Prints the speed of a large copy, beside a raw stream of as many bytes. `side` makes the command
/// for a side whose copies are at most so large.
pub fn compare_remote_copies(
    plan: Plan,
    side: impl Fn(usize) -> Command,
    raw: &mut Raw,
) -> Result<(), Error> {
    let len = copy_len(&side, LARGE_COPY_SECONDS, plan.largest_copy.min(LARGE_COPY))?;
    let (mut margay, mut out) = (Side::start(side(len))?, io::stdout());
    writeln!(
        out,
        "{:<36}{:>10}{:>10}{:>11}",
        "MB/s",
        raw.name(),
        "Margay",
        "of raw"
    )?;
    for (upward, request) in [(true, Request::Take(len)), (false, Request::Give(len))] {
        let work = Work::pinned_copy(upward, len);
        let turn = || Ok([raw.time(request)?, margay.time(work)?]);
        let [bare, through] = medians(plan, turn)?.map(|seconds| len as f64 / seconds / 1e6);
        writeln!(
            out,
            "{work:<36}{bare:>10.1}{through:>10.1}{:>10.0}%",
            100.0 * through / bare
        )?;
    }
    Ok(())
}

/// Prints the cost of a call that waits, beside a raw round trip whose ends poll and one whose
/// ends sleep.
pub fn compare_remote_calls(plan: Plan, margay: Command, raw: &mut Raw) -> Result<(), Error> {
    let (mut margay, mut out) = (Side::start(margay)?, io::stdout());
    writeln!(
        out,
        "{:<36}{:>10}{:>10}{:>11}",
        "µs",
        raw.name(),
        "Margay",
        "times raw"
    )?;
    let turn = || {
        Ok([
            raw.time(Request::Echo(Waiting::Polling))?,
            raw.time(Request::Echo(Waiting::Sleeping))?,
            margay.time(Work::WaitingCall)?,
        ])
    };
    let [polling, sleeping, through] = medians(plan, turn)?.map(|seconds| seconds * 1e6);
    for (manner, bare) in [("polls", polling), ("sleeps", sleeping)] {
        let name = format!("{}; raw {manner}", Work::WaitingCall);
        writeln!(
            out,
            "{name:<36}{bare:>10.1}{through:>10.1}{:>11.2}",
            through / bare
        )?;
    }
    Ok(())
}

/// Prints what a link's delay adds to a call that waits, and to a long run of launches.
pub fn compare_delay(plan: Plan, direct: Command, delayed: Command) -> Result<(), Error> {
    let (mut direct, mut delayed) = (Side::start(direct)?, Side::start(delayed)?);
    let mut out = io::stdout();
    writeln!(
        out,
        "{:<36}{:>10}{:>10}{:>11}",
        "ms", "direct", "delayed", "added"
    )?;
    for work in [Work::WaitingCall, Work::ThousandLaunches] {
        let turn = || Ok([direct.time(work)?, delayed.time(work)?]);
        let [prompt, late] = medians(plan, turn)?.map(|seconds| seconds * 1e3);
        writeln!(
            out,
            "{work:<36}{prompt:>10.2}{late:>10.2}{:>11.2}",
            late - prompt
        )?;
    }
    Ok(())
}
