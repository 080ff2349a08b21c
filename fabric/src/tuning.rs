//! The numbers that suit a link. The relay chooses them, and the node checks them.

use std::fmt;
use std::str::FromStr;

use margay_control::{BadBounce, Bounce};

/// The most streams that can have copies queued at once.
const RINGS: usize = 16;
/// The most bounce memory that a client can make its node hold. Large rings make for fewer.
const BOUNCE_LIMIT: usize = 512 << 20;

/// The numbers that suit a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tuning {
    bounce: Bounce,
    capacity: usize,
    lanes: usize,
}

/// Numbers that are no [`Tuning`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadTuning {
    /// The chunks or their count are out of bounds.
    #[error(transparent)]
    Bounce(#[from] BadBounce),
    /// The capacity or the lanes are out of bounds.
    #[error("the queue capacity must be 4 to 4096, and the lanes 1 to 16")]
    Queues,
    /// The text has another form.
    #[error("{0:?} is no setting: write chunk=BYTES, depth=N, capacity=N or lanes=N")]
    Text(String),
}

impl Tuning {
    /// Checks the numbers, which the methods of the same names explain.
    pub fn new(
        chunk_len: usize,
        depth: usize,
        capacity: usize,
        lanes: usize,
    ) -> Result<Self, BadTuning> {
        let ring_len = Bounce::new(chunk_len, depth, 1)?.ring_len();
        if !(4..=4096).contains(&capacity) || !(1..=16).contains(&lanes) {
            return Err(BadTuning::Queues);
        }
        Ok(Self {
            bounce: Bounce::new(chunk_len, depth, RINGS.min(BOUNCE_LIMIT / ring_len))?,
            capacity,
            lanes,
        })
    }

    /// The most bytes in one move.
    pub fn chunk_len(self) -> usize {
        self.bounce.chunk_len()
    }

    /// How many chunks of one stream can be on their way.
    pub fn depth(self) -> usize {
        self.bounce.depth()
    }

    /// The work requests that a queue pair holds. TCP has no use for it.
    pub fn capacity(self) -> usize {
        self.capacity
    }

    /// The queue pairs on each rail for bulk data, or the TCP connections in each direction.
    pub fn lanes(self) -> usize {
        self.lanes
    }

    /// The shape of the gateway's bounce buffers.
    pub fn bounce(self) -> Bounce {
        self.bounce
    }

    /// The arguments of [`new`](Self::new).
    pub fn numbers(self) -> [usize; 4] {
        [self.chunk_len(), self.depth(), self.capacity, self.lanes]
    }
}

impl Default for Tuning {
    fn default() -> Self {
        Self::new(1 << 20, 4, 64, 1).expect("the defaults are in bounds")
    }
}

/// `chunk=1048576,depth=4,capacity=64,lanes=1`. What is left out keeps its default.
impl FromStr for Tuning {
    type Err = BadTuning;

    fn from_str(text: &str) -> Result<Self, BadTuning> {
        let [mut chunk_len, mut depth, mut capacity, mut lanes] = Self::default().numbers();
        for setting in text.split(',') {
            let parts = setting.split_once('=');
            match parts.map(|(name, value)| (name, value.parse())) {
                Some(("chunk", Ok(value))) => chunk_len = value,
                Some(("depth", Ok(value))) => depth = value,
                Some(("capacity", Ok(value))) => capacity = value,
                Some(("lanes", Ok(value))) => lanes = value,
                _ => return Err(BadTuning::Text(setting.to_owned())),
            }
        }
        Self::new(chunk_len, depth, capacity, lanes)
    }
}

impl fmt::Display for Tuning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [chunk, depth, capacity, lanes] = self.numbers();
        write!(
            f,
            "chunk={chunk},depth={depth},capacity={capacity},lanes={lanes}"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_comes_back_and_numbers_are_bounded() {
        let tuning: Tuning = "chunk=16777216,depth=8,lanes=2".parse().unwrap();
        assert_eq!(tuning.numbers(), [16 << 20, 8, 64, 2]);
        assert_eq!(tuning.bounce().file_len(), BOUNCE_LIMIT);
        assert_eq!(tuning.to_string().parse(), Ok(tuning));
        for text in ["", "chunk=1", "depth=0", "lanes=17", "capacity=x", "size=1"] {
            assert!(text.parse::<Tuning>().is_err(), "{text}");
        }
    }
}
