//! Where threads wait for one another: barriers, and warp-wide ops.

use super::{Commons, Gang, Halt, Path, Wait};
use crate::FaultKind;
use crate::code::{Barrier, Kind, Op};
use crate::exec::barrier::BARRIERS;
use crate::exec::mask::{LANES, Mask, WARP, set_bits};
use crate::exec::{Context, Exchange};
use crate::types::{Class, low};

/// Whether every live lane that the active ones name in a warp-wide op is itself active.
#[inline]
pub fn all_present(cx: &Context<'_>, op: &Op, live: Mask) -> bool {
    let members = cx.register(op.head[1]);
    (live & !cx.active.mask).warps().all(|(warp, absent)| {
        let lanes = cx.active.mask.warp(warp);
        if let Some(named) = members.uniform() {
            return lanes == 0 || low(named) & absent == 0;
        }
        set_bits(lanes).all(|lane| low(members.get(warp * WARP + lane)) & absent == 0)
    })
}

/// Adds what the active lanes offer in a warp-wide op.
pub fn offer(cx: &Context<'_>, op: &Op, exchange: &mut Exchange) {
    let alone = exchange.present.is_empty();
    exchange.present = exchange.present | cx.active.mask;
    let Some(offered) = op.inputs.get(1).map(|&slot| cx.register(slot)) else {
        return;
    };
    if offered.class() == Class::Predicate {
        exchange.truth = exchange.truth & !cx.active.mask | offered.truth.get() & cx.active.mask;
    } else if alone && offered.class() == Class::Narrow {
        let span = cx.active.first..cx.active.last + 1;
        for (value, lane) in exchange.values[span.clone()]
            .iter_mut()
            .zip(&offered.cells::<u32>()[span])
        {
            *value = lane.get().into();
        }
    } else {
        cx.active
            .mask
            .lanes()
            .for_each(|lane| exchange.values[lane] = offered.get(lane));
    }
}

impl Gang {
    #[inline]
    pub(super) fn arrive(
        &mut self,
        commons: &mut Commons<'_>,
        path: Path,
        op: &Op,
        kind: Barrier,
    ) -> Halt {
        self.for_each_value(path, op.head[1], |gang, part, barrier| {
            gang.for_each_value(part, op.head[2], |gang, part, expected| {
                let (barrier, expected) = (low(barrier) as usize, low(expected));
                if barrier >= BARRIERS || !(expected as usize).is_multiple_of(WARP) {
                    let why = (FaultKind::IllegalInstruction, None);
                    return Err(gang.fault_in(commons.grid, &part, why));
                }
                let live = gang.frames[0].lanes;
                let mut count_in = |gang: &mut Self, lanes: Mask, threads| {
                    let votes = op.inputs.get(2).map_or([0; 2], |&slot| {
                        let truth = gang.frames[path.frame].registers[slot as usize].truth.get();
                        [(lanes & truth).count(), (lanes & !truth).count()]
                    });
                    let ticket = commons.barriers.arrive(barrier, expected, threads, votes);
                    match kind {
                        Barrier::Arrive => gang.ready.add(path.with(lanes).at(path.pc + 1)),
                        _ => gang.suspend(path.with(lanes), Wait::Barrier(ticket)),
                    }
                };
                if expected == 0 {
                    let threads = gang.count(part.lanes);
                    count_in(gang, part.lanes, threads);
                    return Ok(());
                }
                // A barrier with a thread count takes warps one at a time, each as 32 threads.
                // A warp's lowest live lane stands in for those that are gone.
                for (warp, arriving) in part.lanes.warps() {
                    let (live, mut lanes) = (live.warp(warp), Mask::NONE);
                    *lanes.warp_mut(warp) = arriving;
                    let leads = arriving & live & live.wrapping_neg() != 0;
                    let gone = if leads { live.count_zeros() } else { 0 };
                    count_in(gang, lanes, arriving.count_ones() + gone);
                }
                Ok(())
            })
        })
    }

    /// Readies the paths whose barriers have opened, and says whether there were any.
    #[inline]
    pub(super) fn pass_barriers(&mut self, commons: &Commons<'_>) -> bool {
        let before = self.waiting.len();
        self.waiting.retain(|&(path, wait)| match wait {
            Wait::Barrier(ticket) if commons.barriers.is_open(ticket) => {
                let frame = &self.frames[path.frame];
                let op = &commons.grid.function(frame.function).ops[path.pc as usize];
                if let (Kind::Barrier(kind), Some(&output)) = (&op.kind, op.outputs.first()) {
                    let result = commons.barriers.result(ticket, *kind);
                    path.lanes
                        .lanes()
                        .for_each(|lane| frame.registers[output as usize].put(lane, result));
                }
                self.ready.add(path.at(path.pc + 1));
                false
            }
            _ => true,
        });
        self.waiting.len() < before
    }

    /// Finishes each warp-wide op whose lanes have all come, by whatever paths, and says whether
    /// there was one.
    pub(super) fn finish_collectives(&mut self, commons: &mut Commons<'_>) -> bool {
        let collectives = self
            .waiting
            .extract_if(.., |(_, wait)| *wait == Wait::Collective);
        let waiting: Vec<_> = collectives.map(|(path, _)| path).collect();
        if waiting.is_empty() {
            return false;
        }
        let grid = commons.grid;
        let mut members = [None; LANES];
        for path in &waiting {
            let named = &self.frames[path.frame].registers[self.op(grid, path).head[1] as usize];
            path.lanes
                .lanes()
                .for_each(|lane| members[lane] = Some(low(named.get(lane))));
        }
        let live = self.frames[0].lanes;
        let mut complete = Mask::NONE;
        for (warp, live) in live.warps() {
            let members = &members[warp * WARP..][..WARP];
            let mut rest = live;
            while let Some(lane) = set_bits(rest).next() {
                let alike = set_bits(rest).filter(|&other| members[other] == members[lane]);
                let alike = alike.fold(0, |all, other| all | 1 << other);
                if members[lane].is_some_and(|named| named & live & !alike == 0) {
                    *complete.warp_mut(warp) |= alike;
                }
                rest &= !alike;
            }
        }
        let parts = |lanes: Mask| {
            let parts = waiting
                .iter()
                .map(move |path| path.with(path.lanes & lanes));
            parts.filter(|part| !part.lanes.is_empty())
        };
        self.exchange.present = Mask::NONE;
        for part in parts(complete) {
            let op = self.op(grid, &part);
            let stepper = self.enter(commons, &part);
            offer(&stepper.cx, op, stepper.exchange);
        }
        for part in parts(complete) {
            let op = self.op(grid, &part);
            if let Kind::Collective(finish) = &op.kind {
                let stepper = self.enter(commons, &part);
                finish(&stepper.cx, op, stepper.exchange);
            }
            self.ready.add(part.at(part.pc + 1));
        }
        self.waiting
            .extend(parts(!complete).map(|part| (part, Wait::Collective)));
        !complete.is_empty()
    }
}
