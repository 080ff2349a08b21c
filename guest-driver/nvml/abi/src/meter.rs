//! Turns counts of busy time into percentages.

use std::collections::BTreeMap;
use std::thread;
use std::time::{Duration, Instant};

/// Counts that are older say nothing of the present.
const LONGEST: Duration = Duration::from_secs(5);

/// How long each of some things has been busy so far.
pub type Counts<K> = BTreeMap<K, Duration>;

/// Remembers the last counts.
#[derive(Debug)]
pub struct Meter<K> {
    shortest: Duration,
    last: Option<(Instant, Counts<K>)>,
    percentages: BTreeMap<K, u32>,
}

impl<K: Ord + Copy> Meter<K> {
    /// A meter that takes no percentage over less than `shortest`.
    pub const fn new(shortest: Duration) -> Self {
        Self {
            shortest,
            last: None,
            percentages: BTreeMap::new(),
        }
    }

    /// The percentage of each thing that was busy since the last reading. Without a recent one, it
    /// takes two, and waits between them unless there is nothing to count.
    pub fn read(&mut self, count: impl Fn() -> Counts<K>) -> &BTreeMap<K, u32> {
        let (then, before) = match self.last.take() {
            Some(last) if last.0.elapsed() < self.shortest => {
                self.last = Some(last);
                return &self.percentages;
            }
            Some(last) if last.0.elapsed() < LONGEST => last,
            _ => {
                let first = (Instant::now(), count());
                if !first.1.is_empty() {
                    thread::sleep(self.shortest);
                }
                first
            }
        };
        let (now, counts) = (Instant::now(), count());
        self.percentages = percentages(&before, &counts, now - then);
        self.last = Some((now, counts));
        &self.percentages
    }
}

fn percentages<K: Ord + Copy>(
    before: &Counts<K>,
    after: &Counts<K>,
    elapsed: Duration,
) -> BTreeMap<K, u32> {
    let percentage = |(&key, busy): (&K, &Duration)| {
        let busy = busy.saturating_sub(before.get(&key).copied().unwrap_or_default());
        let percent = (100 * busy.min(elapsed).as_nanos()).div_ceil(elapsed.as_nanos().max(1));
        Some((key, percent.try_into().ok().filter(|&percent| percent > 0)?))
    };
    after.iter().filter_map(percentage).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_things_are_left_out_and_none_is_over_100() {
        let counts = |all: &[(char, u64)]| {
            all.iter()
                .map(|&(key, ms)| (key, Duration::from_millis(ms)))
                .collect()
        };
        let before = counts(&[('a', 50), ('b', 70), ('c', 0), ('g', 9)]);
        let after = counts(&[('a', 300), ('b', 70), ('c', 5000), ('n', 1)]);
        let found = percentages(&before, &after, Duration::from_secs(1));
        assert_eq!(found, [('a', 25), ('c', 100), ('n', 1)].into());
    }
}
