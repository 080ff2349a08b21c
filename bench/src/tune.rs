//! Finds the numbers that suit a link, one at a time, by timing real copies over it.

use std::io::{self, Write};
use std::process::Command;

use margay_fabric::{Transport, Tuning};

use crate::remote::copy_len;
use crate::side::Side;
use crate::work::size;
use crate::{Error, Plan, Work, median};

/// Copies grow until they take about this long.
const COPY_SECONDS: f64 = 0.1;
/// Larger numbers cost memory, so the smallest that is this close to the best is chosen.
const CLOSE_ENOUGH: f64 = 0.97;
const BAR_WIDTH: u8 = 32;

/// One of a tuning's numbers. Each is its place in [`Tuning::numbers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Knob {
    Chunk = 0,
    Depth = 1,
    Capacity = 2,
    Lanes = 3,
}

impl Knob {
    fn title(self, transport: Transport) -> &'static str {
        match (self, transport) {
            (Self::Chunk, _) => "Chunk size",
            (Self::Depth, _) => "Pipeline depth",
            (Self::Capacity, _) => "Queue capacity",
            (Self::Lanes, Transport::Rdma) => "Queue pairs a rail",
            (Self::Lanes, Transport::Tcp) => "Connections",
        }
    }

    /// The tunings to try in place of `base`, from the smallest, for copies of `len` bytes.
    fn candidates(self, base: Tuning, len: usize) -> Vec<Tuning> {
        let values: Vec<usize> = match self {
            Self::Chunk => (16..=23)
                .map(|power| 1 << power)
                .filter(|chunk| chunk * 4 <= len)
                .collect(),
            Self::Depth => vec![1, 2, 4, 8, 16],
            Self::Capacity => vec![4, 16, 64, 256],
            Self::Lanes => vec![1, 2, 4, 8],
        };
        let with = |value| {
            let mut numbers = base.numbers();
            numbers[self as usize] = value;
            let [chunk_len, depth, capacity, lanes] = numbers;
            Tuning::new(chunk_len, depth, capacity, lanes).ok()
        };
        values.into_iter().filter_map(with).collect()
    }

    /// What a candidate is judged by.
    fn works(self, len: usize) -> Vec<Work> {
        let copies = [true, false].map(|upward| Work::pinned_copy(upward, len));
        // The capacity also bounds the commands that are on their way.
        let launches = (self == Self::Capacity).then_some(Work::ThousandLaunches);
        copies.into_iter().chain(launches).collect()
    }

    fn label(self, tuning: Tuning) -> String {
        match (self, tuning.numbers()[self as usize]) {
            (Self::Chunk, len) => size(len),
            (_, count) => count.to_string(),
        }
    }
}

/// Sweeps each number, prints the curves, and returns the best.
///
/// `side` makes the command for a side with a tuning, whose copies are at most so large.
pub fn tune(
    plan: Plan,
    transport: Transport,
    side: impl Fn(Tuning, usize) -> Command,
) -> Result<Tuning, Error> {
    let (mut best, mut out) = (Tuning::default(), io::stdout());
    let len = copy_len(|len| side(best, len), COPY_SECONDS, plan.largest_copy)?;
    writeln!(
        out,
        "Pinned copies of {}; medians of {} turns",
        size(len),
        plan.turns
    )?;
    for knob in [Knob::Chunk, Knob::Depth, Knob::Lanes, Knob::Capacity] {
        if (knob, transport) == (Knob::Capacity, Transport::Tcp) {
            writeln!(
                out,
                "\nQueue capacity applies only to RDMA: the kernel sizes TCP's buffers"
            )?;
            continue;
        }
        let candidates = knob.candidates(best, len);
        let sides = candidates
            .iter()
            .map(|&tuning| Side::start(side(tuning, len)));
        let times = race(plan, sides.collect::<Result<_, _>>()?, &knob.works(len))?;
        let scores = scores(&times);
        let chosen = choose(&scores);
        best = candidates[chosen];

        let third = if knob == Knob::Capacity {
            "launches/ms"
        } else {
            ""
        };
        writeln!(
            out,
            "\n{:<20}{:>10}{:>12}{third:>13}",
            knob.title(transport),
            "MB/s up",
            "MB/s down"
        )?;
        for (index, (&tuning, times)) in candidates.iter().zip(&times).enumerate() {
            let [up, down] = [times[0], times[1]].map(|seconds| len as f64 / seconds / 1e6);
            let launches = times
                .get(2)
                .map(|seconds| format!("{:.1}", 1.0 / seconds))
                .unwrap_or_default();
            let (label, mark) = (
                knob.label(tuning),
                if index == chosen { " chosen" } else { "" },
            );
            writeln!(
                out,
                "{label:>10}{up:>20.1}{down:>12.1}{launches:>13}  {}{mark}",
                bar(scores[index])
            )?;
        }
    }
    Ok(best)
}

/// Has the sides take turns, after one of warming up, and returns each one's median at each work.
fn race(plan: Plan, mut sides: Vec<Side>, works: &[Work]) -> Result<Vec<Vec<f64>>, Error> {
    let mut samples = vec![vec![Vec::new(); works.len()]; sides.len()];
    for side in &mut sides {
        side.time(works[0])?;
    }
    for _ in 0..plan.turns {
        for (side, samples) in sides.iter_mut().zip(&mut samples) {
            for (&work, samples) in works.iter().zip(samples) {
                samples.push(side.time(work)?);
            }
        }
    }
    let medians = |samples: Vec<Vec<f64>>| samples.into_iter().map(median).collect();
    Ok(samples.into_iter().map(medians).collect())
}

/// Each candidate's speed as a share of the best's. It is a geometric mean, so all works weigh alike.
fn scores(times: &[Vec<f64>]) -> Vec<f64> {
    let mean = |times: &Vec<f64>| times.iter().product::<f64>().powf(1.0 / times.len() as f64);
    let least = times.iter().map(mean).fold(f64::INFINITY, f64::min);
    times.iter().map(|times| least / mean(times)).collect()
}

fn choose(scores: &[f64]) -> usize {
    scores
        .iter()
        .position(|&score| score >= CLOSE_ENOUGH)
        .unwrap_or(0)
}

fn bar(score: f64) -> String {
    let cell = |cell| {
        if f64::from(cell) + 0.5 < score * f64::from(BAR_WIDTH) {
            '█'
        } else {
            '·'
        }
    };
    (0..BAR_WIDTH).map(cell).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_smallest_that_is_nearly_best_is_chosen() {
        let times = [[4.0, 4.0], [1.0, 2.0], [1.02, 1.02], [1.0, 1.0], [3.0, 1.0]].map(Vec::from);
        let scores = scores(&times);
        assert_eq!((choose(&scores), scores[0], scores[3]), (2, 0.25, 1.0));
        assert_eq!(bar(0.25).matches('█').count(), 8);
    }

    #[test]
    fn a_sweep_changes_only_its_own_number_and_is_never_empty() {
        let base: Tuning = "chunk=8388608,depth=16,capacity=4,lanes=8".parse().unwrap();
        for knob in [Knob::Chunk, Knob::Depth, Knob::Capacity, Knob::Lanes] {
            let candidates = knob.candidates(base, crate::remote::PROBE_LEN);
            assert!(candidates.len() > 1, "{knob:?}");
            for candidate in candidates {
                let mut numbers = candidate.numbers();
                numbers[knob as usize] = base.numbers()[knob as usize];
                assert_eq!(numbers, base.numbers());
            }
        }
    }
}
