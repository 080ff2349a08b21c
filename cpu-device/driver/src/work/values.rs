//! Stream memory operations: waits for values, and writes of them.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
use std::thread;
use std::time::Duration;

use margay_abi::flags::{wait_value, write_value};
use margay_abi::{Access, HostPtr, MemOp, MemOpType, Result, Status};

use crate::check::{known_flags, valid};
use crate::context::Context;
use crate::memory::space::Span;

const MAX_OPERATIONS: usize = 255;
const FIRST_PAUSE: Duration = Duration::from_micros(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(1);

/// A checked batch of operations.
pub struct ValueOperations {
    /// The operations as the program described them.
    pub description: Vec<MemOp>,
    /// The context that the program named.
    pub context: margay_abi::Context,
    _spans: Vec<Span>,
}

impl ValueOperations {
    /// Checks a batch.
    pub fn new(context: margay_abi::Context, operations: &[MemOp]) -> Result<Self> {
        valid(operations.len() <= MAX_OPERATIONS)?;
        let spans = operations
            .iter()
            .filter_map(|operation| check(operation).transpose());
        Ok(Self {
            _spans: spans.collect::<Result<_>>()?,
            description: operations.to_vec(),
            context,
        })
    }

    /// Does each operation in turn, until a fault ruins the context.
    pub fn run(&self, context: &Context) {
        for operation in &self.description {
            match operation.operation {
                MemOpType::WRITE_VALUE_32 | MemOpType::WRITE_VALUE_64 => store(operation),
                MemOpType::WAIT_VALUE_32 | MemOpType::WAIT_VALUE_64 => {
                    poll(context, || is_satisfied(operation, load(operation)));
                }
                _ => fence(Ordering::SeqCst),
            }
            if context.health().is_err() {
                return;
            }
        }
    }
}

/// Waits for a change to memory, of which nothing gives notice, or for the context's ruin.
pub fn poll(context: &Context, is_done: impl Fn() -> bool) {
    let mut pause = FIRST_PAUSE;
    while !is_done() && context.health().is_ok() {
        thread::sleep(pause);
        pause = LONGEST_PAUSE.min(pause + pause / 4);
    }
}

fn check(operation: &MemOp) -> Result<Option<Span>> {
    let access = match operation.operation {
        MemOpType::WRITE_VALUE_32 | MemOpType::WRITE_VALUE_64 => {
            known_flags(operation.flags, write_value::KNOWN)?;
            Access::READWRITE
        }
        MemOpType::WAIT_VALUE_32 | MemOpType::WAIT_VALUE_64 => {
            known_flags(operation.flags, wait_value::KNOWN)?;

            Access::READ
        }
        MemOpType::BARRIER | MemOpType::FLUSH_REMOTE_WRITES => return Ok(None),
        _ => return Err(Status::INVALID_VALUE),
    };
    let size = if is_wide(operation) { 8 } else { 4 };
    valid(operation.address.is_multiple_of(size as u64))?;
    Span::known(operation.address, size, access).map(Some)
}

fn is_wide(operation: &MemOp) -> bool {
    matches!(
        operation.operation,
        MemOpType::WAIT_VALUE_64 | MemOpType::WRITE_VALUE_64
    )
}

fn load(operation: &MemOp) -> u64 {
    let place = HostPtr::at(operation.address);
    // SAFETY: `check` found the place aligned, in a span that the batch holds.
    let value = unsafe {
        match is_wide(operation) {
            true => AtomicU64::from_ptr(place.cast()).load(Ordering::Relaxed),
            false => AtomicU32::from_ptr(place.cast())
                .load(Ordering::Relaxed)
                .into(),
        }
    };
    // Only relaxed loads are allowed on memory that may be read-only.
    fence(Ordering::Acquire);
    value
}

#[expect(
    clippy::cast_possible_truncation,
    reason = "a narrow operation has a narrow value"
)]
fn store(operation: &MemOp) {
    let (place, value) = (HostPtr::at(operation.address), operation.value);
    // SAFETY: `check` found the place aligned and writable, in a span that the batch holds.
    unsafe {
        match is_wide(operation) {
            true => AtomicU64::from_ptr(place.cast()).store(value, Ordering::Release),
            false => AtomicU32::from_ptr(place.cast()).store(value as u32, Ordering::Release),
        }
    }
}

fn is_satisfied(operation: &MemOp, found: u64) -> bool {
    let mask = if is_wide(operation) {
        u64::MAX
    } else {
        u32::MAX.into()
    };
    let wanted = operation.value & mask;
    // The fence after each load is all that a flush needs.
    match operation.flags & !wait_value::FLUSH {
        wait_value::EQ => found == wanted,
        wait_value::AND => found & wanted != 0,
        wait_value::NOR => found | wanted != mask,
        // The comparison is cyclic, so that counters may wrap.
        _ => found.wrapping_sub(wanted) & mask <= mask / 2,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comparisons_use_the_width_of_the_operation() {
        let holds = |operation, flags, value, found| {
            is_satisfied(
                &MemOp {
                    operation,
                    flags,
                    value,
                    ..MemOp::default()
                },
                found,
            )
        };
        let (narrow, wide) = (MemOpType::WAIT_VALUE_32, MemOpType::WAIT_VALUE_64);
        assert!(holds(narrow, 0, 5, 5) && !holds(narrow, 0, 5, 4));
        assert!(holds(narrow, 0, 0xffff_ffff, 1) && !holds(wide, 0, 0xffff_ffff, 1));
        assert!(holds(narrow, wait_value::EQ, 1 << 32 | 7, 7));
        assert!(holds(narrow, wait_value::AND, 6, 2) && !holds(narrow, wait_value::AND, 6, 1));
        assert!(!holds(narrow, wait_value::NOR, 0xffff_0000, 0xffff));
        assert!(holds(wide, wait_value::NOR, 0xffff_0000, 0xffff));
    }
}
