//! The interpreter.
//!
//! A [`grid`] hands blocks to workers, one on each core. A [`block`] is up to four [`gang`]s of 256
//! threads, which take turns. A gang runs each op for all of its threads that are at that op.

pub mod access;
mod barrier;
mod block;
mod float_mode;
mod footprint;
mod frame;
pub mod gang;
pub mod grid;
pub mod lanewise;
pub mod mask;
pub mod memory;
mod pool;
pub mod register;
pub mod simd;

use self::mask::{Active, LANES, Mask};
use self::memory::Memory;
use self::register::Register;
use crate::code::{Op, Slot};
use crate::{Dim3, FaultKind};

/// What a thread did wrong, and the address or handle that it did it with.
pub type Violation = (FaultKind, Option<u64>);

/// A lane's violation.
#[derive(Debug)]
pub struct Trap {
    lane: usize,
    violation: Violation,
}

impl Trap {
    #[cold]
    pub fn new(lane: usize, violation: Violation) -> Box<Self> {
        Box::new(Self { lane, violation })
    }
}

pub type Outcome<T = ()> = Result<T, Box<Trap>>;

/// What the lanes in a warp-wide op offer one another.
pub struct Exchange {
    /// The lanes that take part.
    pub present: Mask,
    /// What they offer, if it is a predicate.
    pub truth: Mask,
    /// What they offer otherwise.
    pub values: [u64; LANES],
}

/// All that an action can see and change.
pub struct Context<'a> {
    registers: &'a [Register],
    /// The registers whose inactive lanes will be read, as in [`Op::live`].
    protected: u64,
    pub active: Active,
    pub memory: Memory<'a>,
    pub block: Dim3,
    /// The position in its block of the gang's first thread.
    pub first_thread: u32,
}

impl<'a> Context<'a> {
    #[inline(always)]
    pub fn register(&self, slot: Slot) -> &'a Register {
        &self.registers[slot as usize]
    }

    /// The registers of an op's first output and first three inputs.
    #[inline(always)]
    pub fn head(&self, op: &Op) -> [&'a Register; 4] {
        let [a, b, c, d] = op.head;
        [
            self.register(a),
            self.register(b),
            self.register(c),
            self.register(d),
        ]
    }

    /// Whether an op may change the inactive lanes of its first output too.
    #[inline(always)]
    pub fn may_clobber(&self, op: &Op) -> bool {
        op.output_bit & self.protected == 0
    }

    /// One lane's inputs, padded with zeros.
    #[inline]
    pub fn inputs<const N: usize>(&self, op: &Op, lane: usize) -> [u64; N] {
        let mut values = [0; N];
        for (value, &slot) in values.iter_mut().zip(&op.inputs) {
            *value = self.register(slot).get(lane);
        }
        values
    }

    /// The index in its block of a lane's thread.
    pub fn thread(&self, lane: usize) -> Dim3 {
        let position = self.first_thread + crate::types::index(lane);
        self.memory
            .grid
            .launch
            .geometry
            .block
            .point(position.into())
    }
}
