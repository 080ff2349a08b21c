//! Calls, returns and exits.

use super::{Commons, Gang, Halt, Path};
use crate::FaultKind;
use crate::code::{Call, Kind, Op, Span};
use crate::exec::frame::{Caller, Frame};
use crate::exec::grid::Grid;
use crate::exec::mask::{LANES, Mask};
use crate::exec::memory::FUNCTION_WINDOW;
use crate::limits::{MAX_CALL_DEPTH, MAX_LIVE_VALUES};

/// The registers of all of a gang's frames. Recursion beyond this is a stack overflow, as on a
/// GPU, where saved registers take stack too.
const MAX_FRAME_REGISTERS: usize = 4 * MAX_LIVE_VALUES;

impl Gang {
    pub(super) fn call(&mut self, grid: &Grid<'_>, path: Path, op: &Op, call: &Call) -> Halt {
        grid.check_running()?;
        if let Some(callee) = call.callee {
            return self.push_frame(grid, path, call, callee);
        }
        self.for_each_value(path, op.head[1], |gang, part, address| {
            let callee = u32::try_from(address.wrapping_sub(FUNCTION_WINDOW))
                .ok()
                .filter(|&callee| {
                    let code = grid.module.program().functions.get(callee as usize);
                    code.is_some_and(|code| {
                        !code.is_kernel && code.signature.matches(&call.signature)
                    })
                });
            let invalid = || gang.fault_in(grid, &part, (FaultKind::InvalidPc, Some(address)));
            let callee = callee.ok_or_else(invalid)?;
            gang.push_frame(grid, part, call, callee)
        })
    }

    fn push_frame(&mut self, grid: &Grid<'_>, path: Path, call: &Call, callee: u32) -> Halt {
        let code = grid.function(callee);
        let Frame {
            base: caller_base,
            top: caller_top,
            depth,
            ..
        } = self.frames[path.frame];
        let base = caller_top.next_multiple_of(code.frame_align);
        let top = base + code.frame_bytes;
        let fits = top <= grid.stack_limit && depth < MAX_CALL_DEPTH;
        let Some(index) = fits.then(|| self.free_frame(grid, callee)).flatten() else {
            return Err(self.fault_in(grid, &path, (FaultKind::StackOverflow, Some(top.into()))));
        };
        self.reserve_local(top);
        let frame = &mut self.frames[index];
        (frame.lanes, frame.base, frame.top, frame.depth) = (path.lanes, base, top, depth + 1);
        frame.caller = Some(Caller {
            frame: path.frame,
            pc: path.pc,
        });
        frame.prepare(grid, &self.place, callee);
        let (from, to) = (&call.signature.arguments, &code.signature.arguments);
        self.pass(path.lanes, (caller_base, from), (base, to));
        self.ready.add(Path {
            frame: index,
            depth: depth + 1,
            pc: 0,
            ..path
        });
        Ok(())
    }

    /// A frame that is not in use, if possible one that is already set up for the function.
    fn free_frame(&mut self, grid: &Grid<'_>, function: u32) -> Option<usize> {
        let free = || {
            self.frames
                .iter()
                .enumerate()
                .skip(1)
                .filter(|(_, f)| f.lanes.is_empty())
        };
        let prepared = free().find(|(_, f)| (f.function, f.serial) == (function, grid.serial));
        if let Some((index, _)) = prepared.or_else(|| free().find(|(_, f)| f.serial != grid.serial))
        {
            return Some(index);
        }
        let registers: usize = self.frames.iter().map(|frame| frame.registers.len()).sum();
        if registers > MAX_FRAME_REGISTERS {
            return free().next().map(|(index, _)| index);
        }
        self.frames.push(Frame::default());
        Some(self.frames.len() - 1)
    }

    /// Copies arguments or results between two frames, each given by its base.
    fn pass(&mut self, lanes: Mask, from: (u32, &[Span]), to: (u32, &[Span])) {
        for (source, target) in from.1.iter().zip(to.1) {
            for word in 0..source.size.div_ceil(8) {
                let rows = [from.0 + source.offset, to.0 + target.offset];
                let rows = self
                    .local
                    .get_disjoint_mut(rows.map(|at| (at / 8 + word) as usize));
                let [source, target] = rows.expect("frames are disjoint and reserved");
                if lanes == Mask::ALL {
                    *target = *source;
                } else {
                    lanes
                        .lanes()
                        .for_each(|lane| target[lane % LANES] = source[lane % LANES]);
                }
            }
        }
    }

    pub(super) fn return_from(&mut self, grid: &Grid<'_>, path: Path) {
        let frame = &mut self.frames[path.frame];
        frame.lanes = frame.lanes & !path.lanes;
        let Caller { frame: caller, pc } = frame.caller.expect("kernels exit instead");
        let from = (
            frame.base,
            &grid.function(frame.function).signature.results[..],
        );
        let resumed = Path {
            frame: caller,
            depth: path.depth - 1,
            pc,
            ..path
        };
        if let Kind::Call(call) = &self.op(grid, &resumed).kind {
            self.pass(
                path.lanes,
                from,
                (self.frames[caller].base, &call.signature.results),
            );
        }
        self.ready.add(resumed.at(pc + 1));
    }

    #[inline]
    pub(super) fn exit(&mut self, commons: &mut Commons<'_>, path: Path) {
        let threads = self.count(path.lanes);
        self.threads -= threads;
        commons.barriers.leave(threads);
        let mut next = Some(path.frame);
        while let Some(frame) = next.map(|index| &mut self.frames[index]) {
            frame.lanes = frame.lanes & !path.lanes;
            next = frame.caller.map(|caller| caller.frame);
        }
    }
}
