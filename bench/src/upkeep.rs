//! What a client costs apart from its calls: its start, its idleness, and having much of something.

use std::io::{self, Write};
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::comparison::medians;
use crate::processes::{self, family};
use crate::side::Side;
use crate::work::Thing;
use crate::{Error, Plan, Sides, Work};

/// How many of each thing a large program, or a busy VM, usually has.
const USUAL_COUNTS: [(Thing, usize); 4] = [
    (Thing::Allocation, 2000),
    (Thing::Event, 2000),
    (Thing::Module, 500),
    (Thing::Client, 6),
];
/// Long enough for both ends to give up polling and napping.
const SETTLING: Duration = Duration::from_millis(200);
const IDLING: Duration = Duration::from_secs(1);
/// The longest wait for a worker to end after its client.
const ENDING_LIMIT: Duration = Duration::from_secs(10);

/// Times work, and waits for the processes that it started to end, so that they slow no other turn.
fn time_to_quiet(side: &mut Side, work: Work) -> Result<f64, Error> {
    let (before, seconds) = (family(side.id()).len(), side.time(work)?);
    let start = Instant::now();
    while family(side.id()).len() > before && start.elapsed() < ENDING_LIMIT {
        sleep(Duration::from_millis(1));
    }
    Ok(seconds)
}

/// The wake-ups in a second of a side that does nothing, and the MiB that one more such client
/// takes. The first also fills the driver's cache of compiled code, and has its `margay run`.
fn idle(side: &mut Side) -> Result<[f64; 2], Error> {
    side.take_turn(Work::FirstKernel)?;
    sleep(SETTLING);
    let root = side.id();
    let switches = || {
        family(root)
            .into_iter()
            .map(processes::switches)
            .sum::<u64>()
    };
    let bytes = || {
        family(root)
            .into_iter()
            .map(processes::memory)
            .sum::<io::Result<u64>>()
    };
    let before = switches();
    sleep(IDLING);
    let wakeups = switches().saturating_sub(before) as f64 / IDLING.as_secs_f64();

    let with_one = bytes()?;
    side.take_turn(Work::OneMore(Thing::Client, 1))?;
    sleep(IDLING);
    let added = bytes()?.saturating_sub(with_one);
    Ok([wakeups, added as f64 / f64::from(1 << 20)])
}

/// Prints what starting a client costs, and what an idle one does.
pub fn compare_upkeep(plan: Plan, sides: Sides<'_>) -> Result<(), Error> {
    let [mut native, mut margay] = sides.start()?;
    let (alone, through) = (idle(&mut native)?, idle(&mut margay)?);

    let another = Work::OneMore(Thing::Client, 0);
    let cold = |side: &dyn Fn() -> _| {
        let start = Instant::now();
        let mut side = Side::start(side())?;
        side.take_turn(Work::FirstKernel)?;
        Ok::<_, Error>(start.elapsed().as_secs_f64())
    };
    let turn = || {
        Ok([
            time_to_quiet(&mut native, another)?,
            time_to_quiet(&mut margay, another)?,
            cold(sides.margay)?,
        ])
    };
    let [start, client, launcher] = medians(plan.briefly(), turn)?.map(|seconds| seconds * 1e3);

    let mut out = io::stdout();
    writeln!(
        out,
        "{:<36}{:>10}{:>10}{:>11}",
        "", "native", "Margay", "added"
    )?;
    for (name, alone, through) in [
        ("ms to the first finished kernel", start, client),
        ("the same, with starting a node", start, launcher),
        ("wake-ups in an idle second", alone[0], through[0]),
        ("MiB of an idle client", alone[1], through[1]),
    ] {
        writeln!(
            out,
            "{name:<36}{alone:>10.1}{through:>10.1}{:>11.1}",
            through - alone
        )?;
    }
    Ok(())
}

/// Prints what one more of a thing costs through Margay beside the usual count, and ten times that.
pub fn compare_counts(plan: Plan, sides: Sides<'_>) -> Result<(), Error> {
    let mut out = io::stdout();
    writeln!(
        out,
        "{:<36}{:>10}{:>10}{:>11}",
        "µs through Margay", "usual", "tenfold", "ratio"
    )?;
    for (thing, usual) in USUAL_COUNTS {
        // A plan of one turn only checks that this works.
        let usual = if plan.turns == 1 { 1 } else { usual };
        let works = [usual, usual * 10].map(|count| Work::OneMore(thing, count));
        let [mut few, mut many] = [
            Side::start((sides.margay)())?,
            Side::start((sides.margay)())?,
        ];
        few.take_turn(works[0])?;
        many.take_turn(works[1])?;
        let turn = || {
            Ok([
                time_to_quiet(&mut few, works[0])?,
                time_to_quiet(&mut many, works[1])?,
            ])
        };
        let [among_few, among_many] = medians(plan, turn)?.map(|seconds| seconds * 1e6);
        writeln!(
            out,
            "{:<36}{among_few:>10.2}{among_many:>10.2}{:>11.2}",
            works[0],
            among_many / among_few
        )?;
    }
    Ok(())
}
