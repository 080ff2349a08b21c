//! Up to 256 threads that run together, and how they part and meet again.
//!
//! Lanes at the same op of the same frame form a path. The ready path that is deepest in calls, and
//! then earliest in the code, runs first. The compiler puts each block before the ones it leads to
//! and keeps loops in one piece, so paths meet at the first op they can. A gang that has spent its
//! patience in loops sets the running path aside, so that no thread waits for ever on another.

mod call;
mod path;
mod step;
mod sync;

use self::path::{Path, Ready, Wait};
use self::step::Stepper;
use super::barrier::Barriers;
use super::frame::{Frame, Place};
use super::grid::Grid;
use super::mask::{Descriptions, LANES, Mask};
use super::memory::{Memory, Recent, Row};
use super::{Context, Exchange, Violation};
use crate::code::{Edge, Kind, Op};
use crate::tight::Workspace;
use crate::types::low;
use crate::{Fault, FaultKind, LaunchError};

/// What a gang may spend on [`Edge::cost`]s before it lets others run.
pub const PATIENCE: u32 = 1 << 14;

/// What a gang shares with the others of its block.
pub struct Commons<'a> {
    pub grid: &'a Grid<'a>,
    pub recent: &'a mut Recent,
    pub workspace: &'a Workspace,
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
    ready: Ready,
    waiting: Vec<(Path, Wait)>,
    /// The kernel's frame is the first. Its lanes are those that have not exited.
    frames: Vec<Frame>,
    /// How many lanes have not exited.
    threads: u32,
    local: Vec<Row>,
    patience: u32,
    descriptions: Descriptions,
    exchange: Box<Exchange>,
}

impl Default for Gang {
    fn default() -> Self {
        Self {
            place: Place::default(),
            ready: Ready::default(),
            waiting: Vec::new(),
            frames: vec![Frame::default()],
            threads: 0,
            local: Vec::new(),
            patience: PATIENCE,
            descriptions: Descriptions::default(),
            exchange: Box::new(Exchange {
                present: Mask::NONE,
                truth: Mask::NONE,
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
        (self.place, self.threads, self.patience) = (place, place.threads, PATIENCE);
        self.frames[1..]
            .iter_mut()
            .for_each(|frame| frame.lanes = Mask::NONE);
        let top = grid.function(grid.entry.function).frame_bytes;
        let frame = &mut self.frames[0];
        (frame.lanes, frame.top) = (lanes, top);
        frame.prepare(grid, &place, grid.entry.function);
        self.reserve_local(top);
        self.ready.clear();
        self.waiting.clear();
        self.ready.add(Path {
            lanes,
            frame: 0,
            depth: 0,
            pc: 0,
        });
    }

    #[inline]
    fn reserve_local(&mut self, bytes: u32) {
        if self.local.len() < bytes as usize / 8 {
            self.local.resize(bytes as usize / 8, [0; LANES]);
        }
    }

    #[inline]
    fn count(&self, lanes: Mask) -> u32 {
        if lanes == self.frames[0].lanes {
            self.threads
        } else {
            lanes.count()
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
        loop {
            if let Some(path) = self.ready.take() {
                self.execute(commons, path)?;
            } else if self.waiting.is_empty() {
                return Ok(turn);
            } else if !self.pass_barriers(commons) && !self.finish_collectives(commons) {
                break;
            }
            turn = Turn::Ran;
        }
        for (path, _) in self.waiting.extract_if(.., |(_, wait)| *wait == Wait::Turn) {
            self.ready.add(path);
            turn = Turn::Yielded;
        }
        Ok(turn)
    }

    /// The fault of a gang that is stuck, if it has any threads left.
    pub fn deadlock(&self, grid: &Grid<'_>) -> Option<LaunchError> {
        let (path, _) = self.waiting.first()?;
        Some(self.fault_in(grid, path, (FaultKind::Deadlock, None)))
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

    /// Sets a path aside, with any other that waits in the same place for the same thing.
    #[inline]
    fn suspend(&mut self, path: Path, wait: Wait) {
        let mut waiting = self.waiting.iter_mut();
        match waiting
            .find(|(other, why)| (other.pc, other.frame, *why) == (path.pc, path.frame, wait))
        {
            Some((other, _)) => other.lanes = other.lanes | path.lanes,
            None => self.waiting.push((path, wait)),
        }
    }

    /// The registers of a path's frame that lanes which cannot run will read.
    #[inline(always)]
    fn held_registers(&self, ops: &[Op], path: &Path) -> u64 {
        let mut elsewhere = self.frames[path.frame].lanes & !path.lanes;
        if elsewhere.is_empty() {
            return 0;
        }
        let mut held = 0;
        for (other, _) in self
            .waiting
            .iter()
            .filter(|(other, _)| other.frame == path.frame)
        {
            (held, elsewhere) = (held | ops[other.pc as usize].live, elsewhere & !other.lanes);
        }
        // Any lanes that are left are inside a call.
        let in_calls = self
            .ready
            .in_frame(path.frame)
            .fold(elsewhere, |rest, other| rest & !other.lanes);
        if in_calls.is_empty() { held } else { u64::MAX }
    }

    #[inline(always)]
    fn enter<'a>(&'a mut self, commons: &'a mut Commons<'_>, path: &Path) -> Stepper<'a> {
        let frame = &self.frames[path.frame];
        let ops = &commons.grid.function(frame.function).ops;
        let held = self.held_registers(ops, path);

        let cx = Context {
            registers: &frame.registers,
            protected: u64::MAX,
            active: self.descriptions.describe(path.lanes),
            memory: Memory {
                grid: commons.grid,
                recent: commons.recent,
                shared: commons.shared,
                local: &mut self.local[..frame.top as usize / 8],
            },
            block: self.place.block,
            first_thread: self.place.first_thread,
        };
        Stepper {
            cx,
            ops,
            ready: &mut self.ready,
            exchange: &mut self.exchange,
            is_alone: commons.barriers.need_only(self.threads),
            recent: &mut self.descriptions,
            patience: &mut self.patience,
            live: self.frames[0].lanes,
            held,
            workspace: commons.workspace,
            laps: (0, 0),
        }
    }

    /// Runs a frame's paths up to an op that the inner loop does not do, and does that op.
    #[inline]
    fn execute(&mut self, commons: &mut Commons<'_>, mut path: Path) -> Halt {
        let grid = commons.grid;
        let stepped = self.enter(commons, &path).run(&mut path);
        stepped.map_err(|trap| self.fault(grid, &path, trap.lane, trap.violation))?;
        let op = self.op(grid, &path);
        match &op.kind {
            Kind::Jump(edge) => self.follow(grid, path, *edge)?,
            Kind::Branch([taken, other]) => {
                let truth = self.frames[path.frame].registers[op.head[1] as usize]
                    .truth
                    .get();
                self.follow(grid, path.with(path.lanes & truth), *taken)?;
                self.follow(grid, path.with(path.lanes & !truth), *other)?;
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
            Kind::Collective(_) => self.suspend(path, Wait::Collective),
            Kind::Compute(_) | Kind::Label(_) => unreachable!("the inner loop runs these"),
        }
        Ok(())
    }

    /// A fault of all of a path's lanes, blamed on the first.
    #[cold]
    fn fault_in(&self, grid: &Grid<'_>, path: &Path, why: Violation) -> LaunchError {
        self.fault(grid, path, path.lanes.lanes().next().unwrap_or(0), why)
    }

    /// Moves a path, if it has lanes, to the end of an edge.
    #[inline]
    fn follow(&mut self, grid: &Grid<'_>, path: Path, edge: Edge) -> Halt {
        if path.lanes.is_empty() {
            return Ok(());
        }
        grid.check_running()?;
        if edge.cost >= self.patience {
            self.patience = PATIENCE;
            self.suspend(path.at(edge.target), Wait::Turn);
        } else {
            self.patience -= edge.cost;
            self.ready.add(path.at(edge.target));
        }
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
            visit(self, rest.with(lanes), value)?;
        }
        Ok(())
    }
}
