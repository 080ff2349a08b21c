//! Has the two sides take turns, and prints their figures side by side.

use std::io::{self, Write};
use std::process::Command;

use crate::plot::{Plot, Point};
use crate::side::Side;
use crate::{Error, Work, median, ping_pong};

/// How much to measure.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    /// How many turns each side gets at each piece of work.
    pub turns: usize,
    /// The largest copy.
    pub largest_copy: usize,
    /// The largest allocation of pinned memory.
    pub largest_pin: usize,
}

impl Plan {
    /// For work that takes much of a second.
    pub(crate) fn briefly(self) -> Self {
        Self {
            turns: self.turns.min(5),
            ..self
        }
    }

    fn for_copy(self, len: usize) -> Self {
        if len >= 256 << 20 {
            self.briefly()
        } else {
            self
        }
    }
}

/// Makes the commands that start the two sides, each of which runs [`serve`](crate::serve).
#[derive(Clone, Copy)]
pub struct Sides<'a> {
    /// On the driver alone.
    pub native: &'a dyn Fn() -> Command,
    /// Through Margay, on the same driver.
    pub margay: &'a dyn Fn() -> Command,
}

impl Sides<'_> {
    /// The native side, and Margay's.
    pub(crate) fn start(self) -> Result<[Side; 2], Error> {
        Ok([Side::start((self.native)())?, Side::start((self.margay)())?])
    }
}

/// The median of each of several measurements that take turns, after one turn of warming up.
pub(crate) fn medians<const COUNT: usize>(
    plan: Plan,
    mut turn: impl FnMut() -> Result<[f64; COUNT], Error>,
) -> Result<[f64; COUNT], Error> {
    turn()?;
    let turns = (0..plan.turns)
        .map(|_| turn())
        .collect::<Result<Vec<_>, _>>()?;
    Ok(std::array::from_fn(|index| {
        median(turns.iter().map(|times| times[index]).collect())
    }))
}

/// Prints the cost of calls. `echoer` makes a command that runs [`echo`](crate::echo).
pub fn compare_calls(
    plan: Plan,
    sides: Sides<'_>,
    echoer: impl Fn() -> Command,
) -> Result<(), Error> {
    let [mut native, mut margay] = sides.start()?;
    let mut out = io::stdout();
    writeln!(
        out,
        "{:<36}{:>10}{:>10}{:>11}{:>19}",
        "µs", "native", "Margay", "ping-pong", "ping-pongs added"
    )?;
    for work in Work::CALLS {
        let turn = || {
            Ok([
                native.time(work)?,
                margay.time(work)?,
                ping_pong::measure(echoer())?,
            ])
        };
        let [alone, through, floor] = medians(plan, turn)?.map(|seconds| seconds * 1e6);
        writeln!(
            out,
            "{work:<36}{alone:>10.3}{through:>10.3}{floor:>11.3}{:>19.1}",
            (through - alone) / floor
        )?;
    }
    Ok(())
}

/// Prints the speed of copies, and returns it as a picture.
pub fn compare_copies(plan: Plan, sides: Sides<'_>) -> Result<Plot, Error> {
    let [mut native, mut margay] = sides.start()?;
    let mut out = io::stdout();
    writeln!(
        out,
        "{:<36}{:>10}{:>10}{:>11}",
        "GB/s", "native", "Margay", "of native"
    )?;
    let mut points = Vec::new();
    for (work, len) in Work::copies(plan.largest_copy) {
        let turn = || Ok([native.time(work)?, margay.time(work)?]);
        let medians = medians(plan.for_copy(len), turn)?;
        let [alone, through] = medians.map(|seconds| len as f64 / seconds / 1e9);
        writeln!(
            out,
            "{work:<36}{alone:>10.2}{through:>10.2}{:>10.0}%",
            100.0 * through / alone
        )?;
        let speeds = [alone, through];
        points.push(Point { work, speeds });
    }
    Ok(Plot(points))
}
