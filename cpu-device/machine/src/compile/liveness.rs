//! Finds which registers matter at each op. While some lanes wait, the others need masks only to
//! write the registers that matter where they wait.

use std::ops::Range;

use crate::code::{Kind, Op, Slot};
use crate::limits::MAX_NESTING;

/// The bit of all the registers that have none of their own.
const SHARED_BIT: u64 = 1 << 63;

/// Fills in [`Op::live`] and [`Op::output_bit`], for the registers in `tracked`.
pub fn annotate(ops: &mut [Op], tracked: Range<Slot>) {
    let bit = |slot: &Slot| {
        if tracked.contains(slot) {
            1 << (slot - tracked.start).min(63)
        } else {
            0
        }
    };
    let bits = |slots: &[Slot]| slots.iter().map(bit).fold(0, |all, bit| all | bit);
    for op in ops.iter_mut() {
        op.output_bit = op.outputs.first().map_or(0, bit);
    }
    // Each pass carries what is known across one more edge that leads backwards.
    for _ in 0..MAX_NESTING {
        let mut settled = true;
        for pc in (0..ops.len()).rev() {
            let op = &ops[pc];
            let after = match op.kind {
                Kind::Return | Kind::Exit => 0,
                Kind::Jump(_) | Kind::Branch(_) | Kind::Switch(_) => op
                    .edges()
                    .iter()
                    .fold(0, |live, edge| live | ops[edge.target as usize].live),
                _ => ops[pc + 1].live,
            };
            let live = after & (!bits(&op.outputs) | SHARED_BIT) | bits(&op.inputs);
            settled &= std::mem::replace(&mut ops[pc].live, live) == live;
        }
        if settled {
            return;
        }
    }
    ops.iter_mut().for_each(|op| op.live = u64::MAX);
}
