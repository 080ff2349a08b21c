//! System calls, and other instructions that speak to the device rather than compute.

use super::printf::{self, read_string};
use crate::FaultKind;
use crate::code::Action;
use crate::compile::Decoder;
use crate::error::Checked;
use crate::exec::lanewise::effect;
use crate::exec::{Context, Trap, Violation};
use crate::types::Type::{self, B32, B64, U32};

/// A function that the driver provides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Builtin {
    Printf,
    Malloc,
    Free,
    AssertFail,
    /// What C++ puts in a virtual table for a pure function.
    PureVirtual,
}

impl Builtin {
    pub fn from_name(name: &str) -> Option<Self> {
        match name {
            "vprintf" => Some(Self::Printf),
            "malloc" => Some(Self::Malloc),
            "free" => Some(Self::Free),
            "__assertfail" => Some(Self::AssertFail),
            "__cxa_pure_virtual" => Some(Self::PureVirtual),
            _ => None,
        }
    }

    /// The types of its parameters and of its result.
    pub fn signature(self) -> (&'static [Type], Option<Type>) {
        match self {
            Self::Printf => (&[B64, B64], Some(B32)),
            Self::Malloc => (&[B64], Some(B64)),
            Self::Free => (&[B64], None),
            Self::PureVirtual => (&[], None),
            Self::AssertFail => (&[B64, B64, B32, B64, B64], None),
        }
    }

    pub fn action(self) -> Action {
        match self {
            Self::Printf => effect(|cx, lane, [format, arguments, ..]| {
                printf::print(cx, lane, format, arguments)
            }),
            Self::Malloc => effect(|cx, _, [size, ..]| {
                Ok(cx.memory.grid.environment.allocate(size).unwrap_or(0))
            }),
            Self::Free => effect(|cx, _, [address, ..]| {
                let freed = address == 0 || cx.memory.grid.environment.free(address);
                freed
                    .then_some(0)
                    .ok_or((FaultKind::IllegalAddress, Some(address)))
            }),
            Self::PureVirtual => effect(|_, _, _| Err((FaultKind::InvalidPc, None))),
            Self::AssertFail => {
                // Every thread that is here reports before the kernel ends.
                let report = effect(report_assertion);
                Action::new(move |cx, op| {
                    (report.run)(cx, op)?;
                    Err(Trap::new(cx.active.first, (FaultKind::Assert, None)))
                })
            }
        }
    }
}

fn report_assertion(
    cx: &mut Context<'_>,
    lane: usize,
    [condition, file, line, function, _]: [u64; 5],
) -> Result<u64, Violation> {
    let mut text = |address| {
        let bytes = read_string(cx, lane, address, usize::MAX)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    };
    let (condition, file, function) = (text(condition)?, text(file)?, text(function)?);
    let [block, thread] =
        [cx.block, cx.thread(lane)].map(|at| format!("[{},{},{}]", at.x, at.y, at.z));
    let report = format!(
        "{file}:{line}: {function}: block: {block}, thread: {thread} Assertion `{condition}` failed.\n"
    );
    cx.memory
        .grid
        .environment
        .report_assertion(report.as_bytes());
    Ok(0)
}

/// `trap` and `brkpt`.
pub fn trap(d: &mut Decoder<'_, '_>) -> Checked {
    d.perform(
        Action::new(|cx, _| Err(Trap::new(cx.active.first, (FaultKind::Trap, None)))),
        &[],
    );
    Ok(())
}

/// `nanosleep`, which may sleep for no time at all. A loop around it lets other threads run.
pub fn sleep(d: &mut Decoder<'_, '_>) -> Checked {
    let ty = d.ty(&[U32])?;
    d.input(0, ty)?;
    d.perform(Action::new(|_, _| Ok(())), &[]);
    d.mark_polling();
    Ok(())
}

/// `pmevent`. The device has no performance counters.
pub fn count_event(d: &mut Decoder<'_, '_>) -> Checked {
    d.flag("mask");
    d.immediate(0).map(drop)
}
