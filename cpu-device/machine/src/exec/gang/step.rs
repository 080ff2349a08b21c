//! The inner loop: runs the paths of one frame, parting and joining them, until one has to wait,
//! to call or to leave.

use super::path::{Path, Ready};
use super::sync;
use crate::code::{Barrier, Edge, Kind, Op};
use crate::exec::barrier::BARRIERS;
use crate::exec::mask::{Descriptions, Mask};
use crate::exec::{Context, Exchange, Outcome};
use crate::tight::Workspace;

/// How often a tight loop goes round op by op. Packing its threads costs about that many laps.
const TRIAL_LAPS: u32 = 3;

pub struct Stepper<'a> {
    pub cx: Context<'a>,
    pub ops: &'a [Op],
    pub ready: &'a mut Ready,
    pub exchange: &'a mut Exchange,
    /// Whether the gang's threads are all that a barrier could wait for.
    pub is_alone: bool,
    pub recent: &'a mut Descriptions,
    pub patience: &'a mut u32,
    /// The gang's lanes that have not exited.
    pub live: Mask,
    /// The registers that lanes outside `ready` and the running path will read.
    pub held: u64,
    pub workspace: &'a Workspace,
    /// The top of the latest loop to go round, and how often it has in a row.
    pub laps: (u32, u32),
}

/// Runs the actions with which `ops` begins, advancing `pc` past each.
#[inline(never)]
fn run_actions(cx: &mut Context<'_>, ops: &[Op], pc: &mut u32) -> Outcome {
    for op in ops {
        let Kind::Compute(action) = &op.kind else {
            break;
        };
        (action.run)(cx, op)?;
        *pc += 1;
    }
    Ok(())
}

impl Stepper<'_> {
    /// Makes a path the running one, and finds where it must stop to let another catch up.
    #[inline(always)]
    fn activate(&mut self, path: &Path) -> usize {
        if self.cx.active.mask != path.lanes {
            self.cx.active = self.recent.describe(path.lanes);
        }
        let others = || {
            self.ready
                .in_frame(path.frame)
                .map(|other| other.pc as usize)
        };
        self.cx.protected = others().fold(self.held, |held, pc| held | self.ops[pc].live);
        others().next().unwrap_or(self.ops.len())
    }

    /// Runs until `path`, which may become another of its frame, is at an op for the gang to do.
    #[inline(always)]
    pub fn run(&mut self, path: &mut Path) -> Outcome {
        let mut stop = self.activate(path);
        loop {
            if let Some(
                ops @ [
                    Op {
                        kind: Kind::Compute(_),
                        ..
                    },
                    ..,
                ],
            ) = self.ops.get(path.pc as usize..stop)
            {
                run_actions(&mut self.cx, ops, &mut path.pc)?;
            }
            if path.pc as usize >= stop {
                let next = self
                    .ready
                    .take()
                    .expect("code ends with a transfer, so a path is here");
                if next.pc == path.pc {
                    path.lanes = path.lanes | next.lanes;
                } else {
                    self.ready.add(std::mem::replace(path, next));
                }
                stop = self.activate(path);
                continue;
            }
            let op = &self.ops[path.pc as usize];
            let edge = match op.kind {
                Kind::Jump(edge) => edge,
                Kind::Branch([taken, other]) => {
                    let truth = self.cx.register(op.head[1]).truth.get() & path.lanes;
                    if truth == path.lanes {
                        taken
                    } else if truth.is_empty() {
                        other
                    } else if self.spend(taken.cost.max(other.cost)) {
                        let mut parts = [
                            path.with(truth).at(taken.target),
                            path.with(truth ^ path.lanes).at(other.target),
                        ];
                        if taken.target > other.target {
                            parts.reverse();
                        }
                        self.ready.add(parts[1]);
                        *path = parts[0];
                        if taken.cost | other.cost != 0 {
                            self.finish_lap(path);
                        }
                        stop = self.activate(path);
                        continue;
                    } else {
                        return Ok(());
                    }
                }
                Kind::Barrier(Barrier::Sync) if self.is_whole_block(op) => Edge::to(path.pc + 1),
                Kind::Collective(ref finish) if sync::all_present(&self.cx, op, self.live) => {
                    self.exchange.present = Mask::NONE;
                    sync::offer(&self.cx, op, self.exchange);
                    finish(&self.cx, op, self.exchange);
                    Edge::to(path.pc + 1)
                }
                _ => return Ok(()),
            };
            if !self.spend(edge.cost) {
                return Ok(());
            }
            path.pc = edge.target;
            if edge.cost != 0 && self.finish_lap(path) {
                stop = self.activate(path);
            }
        }
    }

    /// Notes that a path is back at the top of a loop. If that is a tight one which shows no sign
    /// of ending, runs it, replaces the path by the next to run, and says so.
    #[inline(always)]
    fn finish_lap(&mut self, path: &mut Path) -> bool {
        let laps = if self.laps.0 == path.pc {
            self.laps.1
        } else {
            0
        };
        self.laps = (path.pc, laps + 1);
        let tight = self.ops[path.pc as usize].tight.as_ref();
        let Some(tight) = tight.filter(|_| laps + 1 == TRIAL_LAPS) else {
            return false;
        };
        self.activate(path);
        let Some(departed) = tight.run(&self.cx, self.workspace, self.patience) else {
            return false;
        };
        for (target, lanes) in departed {
            self.ready.add(path.with(lanes).at(target));
        }
        *path = self.ready.take().expect("the lanes went somewhere");
        self.laps.1 = 0;
        true
    }

    /// Pays for an edge, unless the gang has to yield or to stop.
    #[inline(always)]
    fn spend(&mut self, cost: u32) -> bool {
        if cost == 0 {
            return true;
        }
        let affordable = cost < *self.patience && !self.cx.memory.grid.is_stopping();
        *self.patience -= if affordable { cost } else { 0 };
        affordable
    }

    /// Whether a barrier op is for the whole block, all of which is here.
    #[inline(always)]
    fn is_whole_block(&self, op: &Op) -> bool {
        let [barrier, threads] = [1, 2].map(|input| self.cx.register(op.head[input]).uniform());
        self.is_alone
            && self.cx.active.mask == self.live
            && threads == Some(0)
            && barrier.is_some_and(|barrier| barrier < BARRIERS as u64)
    }
}
