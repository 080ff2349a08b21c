//! Up to 256 threads that run together, and how they part and meet again.
//!
//! Lanes at the same op of the same frame form a path. The ready path that is deepest in calls, and
//! then earliest in the code, runs first. The compiler puts each block before the ones it leads to
//! and keeps loops in one piece, so paths meet at the first op they can. A gang that has spent its
//! patience in loops sets the running path aside, so that no thread waits for ever on another.

mod call;
mod sync;

use super::barrier::{Barriers, Ticket};
use super::frame::{Frame, Place};
use super::grid::Grid;
use super::mask::{Active, LANES, Mask};
use super::memory::{Memory, Recent, Row};
use super::{Context, Exchange, Trap, Violation};
use crate::code::{Edge, Kind, Op};
use crate::types::low;
use crate::{Fault, FaultKind, LaunchError};

/// What a gang may spend on [`Edge::cost`]s before it lets others run.
pub const PATIENCE: u32 = 1 << 14;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Ready,
    /// Set aside until the gang's next turn.
    Yielded,
    /// At a barrier op.
    Barrier(Ticket),
    /// At a warp-wide op, for which some lanes are missing.
    Collective,
}

#[derive(Clone, Copy)]
struct Path {
    lanes: Mask,
    frame: usize,
    pc: u32,
    state: State,
}

/// What a gang shares with the others of its block.
pub struct Commons<'a> {
    pub grid: &'a Grid<'a>,
    pub recent: &'a mut Recent,
    pub shared: &'a mut [u128],
    pub barriers: &'a mut Barriers,
}

/// How a gang's turn went.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Turn {
    /// No thread could run.
    Idle,
    /// Its threads ran until each waited or exited.
    Ran,
    /// Some threads can go on.
    Yielded,
}

pub type Halt<T = ()> = Result<T, LaunchError>;

pub struct Gang {
    place: Place,
    paths: Vec<Path>,
    /// The kernel's frame is the first. Its lanes are those that have not exited.
    frames: Vec<Frame>,
    local: Vec<Row>,
    patience: u32,
    /// The description of the lanes that ran last, which are likely to run next.
    active: Active,
    exchange: Box<Exchange>,
}

impl Default for Gang {
    fn default() -> Self {
        Self {
            place: Place::default(),
            paths: Vec::new(),
            frames: vec![Frame::default()],
            local: Vec::new(),
            patience: PATIENCE,
            active: Active::default(),
            exchange: Box::new(Exchange {
                present: Mask::NONE,
                values: [0; LANES],
            }),
        }
    }
}

impl Gang {
    /// Puts its threads at the start of the kernel.
    #[inline]
    pub fn start(&mut self, grid: &Grid<'_>, place: Place) {
        let lanes = Mask::prefix(place.threads as usize);
        (self.place, self.patience) = (place, PATIENCE);
        self.frames[1..]
            .iter_mut()
            .for_each(|frame| frame.lanes = Mask::NONE);
        let top = grid.function(grid.entry.function).frame_bytes;
        let frame = &mut self.frames[0];
        (frame.lanes, frame.top) = (lanes, top);
        frame.prepare(grid, &place, grid.entry.function);
        self.reserve_local(top);
        self.paths.clear();
        self.paths.push(Path {
            lanes,
            frame: 0,
            pc: 0,
            state: State::Ready,
        });
    }

    #[inline]
    fn reserve_local(&mut self, bytes: u32) {
        if self.local.len() < bytes as usize / 8 {
            self.local.resize(bytes as usize / 8, [0; LANES]);
        }
    }

    /// The host memory that it keeps for the next launch.
    pub fn retained_bytes(&self) -> usize {
        let registers = self
            .frames
            .iter()
            .map(|frame| size_of_val(&frame.registers[..]));
        size_of_val(&self.local[..]) + registers.sum::<usize>()
    }

    /// Runs until no thread is ready.
    #[inline]
    pub fn take_turn(&mut self, commons: &mut Commons<'_>) -> Halt<Turn> {
        let mut turn = Turn::Idle;
        while !self.paths.is_empty() {
            if let Some((path, stop)) = self.next_path() {
                self.execute(commons, path, stop)?;
            } else if !self.pass_barriers(commons) && !self.finish_collectives(commons) {
                break;
            }
            turn = Turn::Ran;
        }
        for path in self
            .paths
            .iter_mut()
            .filter(|path| path.state == State::Yielded)
        {
            (path.state, turn) = (State::Ready, Turn::Yielded);
        }
        Ok(turn)
    }

    /// The fault of a gang that is stuck, if it has any threads left.
    pub fn deadlock(&self, grid: &Grid<'_>) -> Option<LaunchError> {
        let path = self.paths.first()?;
        Some(self.fault(
            grid,
            path,
            path.lanes.lanes().next()?,
            (FaultKind::Deadlock, None),
        ))
    }

    #[cold]
    fn fault(&self, grid: &Grid<'_>, path: &Path, lane: usize, why: Violation) -> LaunchError {
        let thread = u64::from(self.place.first_thread) + lane as u64;
        LaunchError::Fault(Box::new(Fault {
            kind: why.0,
            kernel: grid.kernel.name.clone(),
            block: self.place.block,
            thread: grid.launch.geometry.block.point(thread),
            address: why.1,
            line: self.op(grid, path).line,
        }))
    }

    #[inline]
    fn op<'a>(&self, grid: &Grid<'a>, path: &Path) -> &'a Op {
        &grid.function(self.frames[path.frame].function).ops[path.pc as usize]
    }

    /// Adds a path, or its lanes to one that is in the same place and state.
    #[inline]
    fn park(&mut self, path: Path) {
        let same = |other: &&mut Path| {
            (other.pc, other.frame, other.state) == (path.pc, path.frame, path.state)
        };
        match self.paths.iter_mut().find(same) {
            Some(other) => other.lanes = other.lanes | path.lanes,
            None => self.paths.push(path),
        }
    }

    /// Takes the path to run, and finds the op at which it must stop to let another catch up.
    #[inline]
    fn next_path(&mut self) -> Option<(Path, u32)> {
        if let [only] = self.paths[..] {
            return self
                .paths
                .pop_if(|_| only.state == State::Ready)
                .map(|path| (path, u32::MAX));
        }
        let ready = self.paths.iter().filter(|path| path.state == State::Ready);
        let rank = |path: &&Path| (!self.frames[path.frame].depth, path.frame, path.pc);
        let mut chosen = *ready.min_by_key(rank)?;
        let mut stop = u32::MAX;
        self.paths.retain(|path| {
            if path.state != State::Ready || path.frame != chosen.frame {
                return true;
            }
            if path.pc == chosen.pc {
                chosen.lanes = chosen.lanes | path.lanes;
            } else {
                stop = stop.min(path.pc);
            }
            path.pc != chosen.pc
        });
        Some((chosen, stop))
    }

    /// What actions see when they run for a path, and the gang's other state that ops need.
    #[inline(always)]
    fn enter<'a>(
        &'a mut self,
        commons: &'a mut Commons<'_>,
        path: &Path,
    ) -> (Context<'a>, Sides<'a>) {
        if self.active.mask != path.lanes {
            self.active = Active::new(path.lanes);
        }
        let frame = &self.frames[path.frame];
        let first_temporary = commons.grid.function(frame.function).first_temporary;
        let context = Context {
            registers: &frame.registers,
            clobber_from: if path.lanes == frame.lanes {
                0
            } else {
                first_temporary
            },
            active: self.active,
            memory: Memory {
                grid: commons.grid,
                recent: commons.recent,
                shared: commons.shared,
                local: &mut self.local[..frame.top as usize / 8],
            },
            block: self.place.block,
            first_thread: self.place.first_thread,
        };
        let sides = Sides {
            live: self.frames[0].lanes,
            patience: &mut self.patience,
            exchange: &mut self.exchange,
        };
        (context, sides)
    }

    /// Runs a path until it reaches `stop` or an op that changes the set of paths.
    #[inline]
    fn execute(&mut self, commons: &mut Commons<'_>, mut path: Path, stop: u32) -> Halt {
        let grid = commons.grid;
        let ops = &grid.function(self.frames[path.frame].function).ops;
        let (mut cx, mut sides) = self.enter(commons, &path);
        let stepped = step(&mut cx, &mut sides, ops, &mut path.pc, stop);
        if let Err(trap) = stepped {
            return Err(self.fault(grid, &path, trap.lane, trap.violation));
        }
        if path.pc >= stop {
            self.park(path);
            return Ok(());
        }
        let op = &ops[path.pc as usize];
        match &op.kind {
            Kind::Jump(edge) => self.follow(grid, path, *edge)?,
            Kind::Branch([taken, other]) => {
                let truth = self.frames[path.frame].registers[op.head[1] as usize]
                    .truth
                    .get();
                self.follow(
                    grid,
                    Path {
                        lanes: path.lanes & truth,
                        ..path
                    },
                    *taken,
                )?;
                self.follow(
                    grid,
                    Path {
                        lanes: path.lanes & !truth,
                        ..path
                    },
                    *other,
                )?;
            }
            Kind::Switch(edges) => self.for_each_value(path, op.head[1], |gang, part, value| {
                let edge = edges.get(low(value) as usize);
                let invalid = || gang.fault_in(grid, &part, (FaultKind::InvalidPc, None));
                let edge = *edge.ok_or_else(invalid)?;
                gang.follow(grid, part, edge)
            })?,
            Kind::Call(call) => self.call(grid, path, op, call)?,
            Kind::Return => self.return_from(grid, path),
            Kind::Exit => self.exit(commons, path),
            Kind::Barrier(kind) => self.arrive(commons, path, op, *kind)?,
            Kind::Collective(_) => self.park(Path {
                state: State::Collective,
                ..path
            }),
            Kind::Compute(_) | Kind::Label(_) => unreachable!("`step` runs these"),
        }
        Ok(())
    }

    /// A fault of all of a path's lanes, blamed on the first.
    #[cold]
    fn fault_in(&self, grid: &Grid<'_>, path: &Path, why: Violation) -> LaunchError {
        self.fault(grid, path, path.lanes.lanes().next().unwrap_or(0), why)
    }

    /// Parks a path, if it has lanes, at the end of an edge.
    #[inline]
    fn follow(&mut self, grid: &Grid<'_>, mut path: Path, edge: Edge) -> Halt {
        if path.lanes.is_empty() {
            return Ok(());
        }
        if edge.cost >= self.patience {
            grid.check_running()?;
            (path.state, self.patience) = (State::Yielded, PATIENCE);
        } else {
            self.patience -= edge.cost;
        }
        self.park(Path {
            pc: edge.target,
            ..path
        });
        Ok(())
    }

    /// Splits a path by the value of a register.
    #[inline]
    fn for_each_value(
        &mut self,
        mut rest: Path,
        slot: u32,
        mut visit: impl FnMut(&mut Self, Path, u64) -> Halt,
    ) -> Halt {
        if let Some(value) = self.frames[rest.frame].registers[slot as usize].uniform() {
            return visit(self, rest, value);
        }
        while let Some(first) = rest.lanes.lanes().next() {
            let register = &self.frames[rest.frame].registers[slot as usize];
            let value = register.get(first);
            let lanes = rest.lanes.filter(|lane| register.get(lane) == value);
            rest.lanes = rest.lanes ^ lanes;
            visit(self, Path { lanes, ..rest }, value)?;
        }
        Ok(())
    }
}

/// The parts of a gang that a running path uses besides its [`Context`].
struct Sides<'a> {
    live: Mask,
    patience: &'a mut u32,
    exchange: &'a mut Exchange,
}

/// The inner loop: runs ops for as long as all of the context's lanes stay together.
#[inline(always)]
fn step(
    cx: &mut Context<'_>,
    sides: &mut Sides<'_>,
    ops: &[Op],
    pc: &mut u32,
    stop: u32,
) -> Result<(), Box<Trap>> {
    while *pc < stop {
        let op = &ops[*pc as usize];
        if let Kind::Compute(action) = &op.kind {
            action(cx, op)?;
            *pc += 1;
            continue;
        }
        let edge = match &op.kind {
            Kind::Jump(edge) => *edge,
            Kind::Branch([taken, other]) => {
                match cx.register(op.head[1]).truth.get() & cx.active.mask {
                    truth if truth == cx.active.mask => *taken,
                    truth if truth.is_empty() => *other,
                    _ => break,
                }
            }
            Kind::Collective(finish) if sync::all_present(cx, op, sides.live) => {
                sides.exchange.present = Mask::NONE;
                sync::offer(cx, op, sides.exchange);
                finish(cx, op, sides.exchange);
                Edge::to(*pc + 1)
            }
            _ => break,
        };
        if edge.cost >= *sides.patience {
            break;
        }
        *sides.patience -= edge.cost;
        *pc = edge.target;
    }
    Ok(())
}
