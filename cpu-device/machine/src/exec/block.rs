//! A block: its gangs, and the shared memory and barriers that join them.

use super::barrier::Barriers;
use super::frame::Place;
use super::gang::{Commons, Gang, Halt, Turn};
use super::grid::Grid;
use super::mask::LANES;
use super::memory::Recent;
use crate::tight::Workspace;
use crate::types::{index, low};

#[derive(Default)]
pub struct Block {
    /// Gangs beyond `gangs_in_use` are kept for later launches.
    gangs: Vec<Gang>,
    gangs_in_use: usize,
    shared: Vec<u128>,
    barriers: Barriers,
}

impl Block {
    /// Makes this the block at a position in the grid, with its threads at the kernel's start.
    #[inline]
    pub fn start(&mut self, grid: &Grid<'_>, position: u64, multiprocessor: u32) {
        let geometry = &grid.launch.geometry;
        let (block, threads) = (geometry.grid.point(position), low(geometry.block.volume()));
        self.gangs_in_use = (threads as usize).div_ceil(LANES);
        if self.gangs.len() < self.gangs_in_use {
            self.gangs.resize_with(self.gangs_in_use, Gang::default);
        }
        let words = (low(grid.shared.start + grid.shared.len) as usize).div_ceil(size_of::<u128>());
        if self.shared.len() < words {
            self.shared.resize(words, 0);
        }
        self.barriers.reset(threads);
        for (number, gang) in self.gangs[..self.gangs_in_use].iter_mut().enumerate() {
            let first_thread = index(number * LANES);
            let threads = (threads - first_thread).min(index(LANES));
            gang.start(
                grid,
                Place {
                    block,
                    first_thread,
                    threads,
                    multiprocessor,
                },
            );
        }
    }

    /// Runs until all threads have exited, which it reports, or until some yield.
    #[inline]
    pub fn run(
        &mut self,
        grid: &Grid<'_>,
        recent: &mut Recent,
        workspace: &Workspace,
    ) -> Halt<bool> {
        let mut commons = Commons {
            grid,
            recent,
            workspace,
            shared: &mut self.shared,
            barriers: &mut self.barriers,
        };
        let gangs = &mut self.gangs[..self.gangs_in_use];
        loop {
            let mut round = Turn::Idle;
            for gang in gangs.iter_mut() {
                round = round.max(gang.take_turn(&mut commons)?);
            }
            match round {
                _ if commons.barriers.live() == 0 => return Ok(true),
                Turn::Yielded => return Ok(false),
                Turn::Ran => {}
                Turn::Idle => {
                    return gangs
                        .iter()
                        .find_map(|gang| gang.deadlock(grid))
                        .map_or(Ok(true), Err);
                }
            }
        }
    }

    /// The host memory that it keeps for the next launch.
    pub fn retained_bytes(&self) -> usize {
        size_of_val(&self.shared[..]) + self.gangs.iter().map(Gang::retained_bytes).sum::<usize>()
    }
}
