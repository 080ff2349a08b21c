//! Lays a function's blocks out so that diverged threads meet again as early as they can: each
//! block comes before those that it leads to, and each loop is in one piece.

use crate::code::{Kind, Op, Role};
use crate::exec::gang::PATIENCE;
use crate::limits::MAX_NESTING;
use crate::types::index;

/// The cost of going round a loop that may be waiting for another thread.
const POLL_COST: u32 = PATIENCE / 8;
/// The cost of going round a loop whose callees may be.
const CALL_COST: u32 = PATIENCE / 256;

/// Orders code in which every block starts with its own label and ends with a transfer, drops what
/// cannot be reached, and turns labels into indices. Execution starts at label 0.
pub fn lay_out(ops: Vec<Op>, labels: usize) -> Vec<Op> {
    let mut blocks: Vec<Vec<Op>> = std::iter::repeat_with(Vec::new).take(labels).collect();
    let mut current = 0;
    for op in ops {
        match op.kind {
            Kind::Label(label) => current = label as usize,
            _ => blocks[current].push(op),
        }
    }
    let successors = |block: &Vec<Op>| {
        let edges = block.last().map_or(&[][..], Op::edges);
        edges.iter().map(|edge| edge.target as usize).collect()
    };
    let mut graph = Graph {
        successors: blocks.iter().map(successors).collect(),
        number: vec![UNSEEN; labels],
        order: Vec::new(),
    };
    graph.arrange(&[0], 0);

    let mut starts = vec![0; labels];
    let mut code: Vec<Op> = Vec::new();
    for block in graph.order {
        code.pop_if(|last| matches!(last.kind, Kind::Jump(edge) if edge.target as usize == block));
        starts[block] = index(code.len());
        code.append(&mut blocks[block]);
    }
    let (mut last_poll, mut last_call) = (None, None);
    for (pc, op) in code.iter_mut().enumerate() {
        let pc = index(pc);
        if op.role == Role::Poll {
            last_poll = Some(pc);
        } else if matches!(op.kind, Kind::Call(_)) {
            last_call = Some(pc);
        }
        for edge in op.edges_mut() {
            edge.target = starts[edge.target as usize];
            edge.cost = match Some(edge.target) {
                target if target <= last_poll => POLL_COST,
                target if target <= last_call => CALL_COST,
                // By length, so that patience measures time.
                _ if edge.target <= pc => (1 + (pc - edge.target) / 64).min(CALL_COST),
                _ => 0,
            };
        }
    }
    code
}

const UNSEEN: usize = 0;
const PLACED: usize = usize::MAX;

struct Graph {
    successors: Vec<Vec<usize>>,
    /// A block's place on the search stack, counted from 1, while it is there.
    number: Vec<usize>,
    order: Vec<usize>,
}

impl Graph {
    /// Appends the unseen blocks that `roots` lead to.
    fn arrange(&mut self, roots: &[usize], depth: usize) {
        for component in self.components(roots).into_iter().rev() {
            if component.len() == 1 || depth == MAX_NESTING {
                self.order.extend(component);
                continue;
            }
            // Without its head, a loop falls apart into its body's blocks and inner loops.
            self.order.push(component[0]);
            component[1..]
                .iter()
                .for_each(|&block| self.number[block] = UNSEEN);
            self.arrange(&self.successors[component[0]].clone(), depth + 1);
        }
    }

    /// The strongly connected components, last first, each starting with the block by which it was
    /// entered. This is the path-based algorithm, without recursion.
    fn components(&mut self, roots: &[usize]) -> Vec<Vec<usize>> {
        let (mut components, mut stack, mut boundaries) = (Vec::new(), Vec::new(), Vec::new());
        let mut search: Vec<(Option<usize>, usize)> = vec![(None, 0)];
        while let Some((block, visited)) = search.last_mut() {
            let successors = block.map_or(roots, |block| &self.successors[block]);
            if let Some(&next) = successors.get(*visited) {
                *visited += 1;
                if self.number[next] == UNSEEN {
                    stack.push(next);
                    self.number[next] = stack.len();
                    boundaries.push(stack.len());
                    search.push((Some(next), 0));
                } else {
                    while boundaries.pop_if(|top| *top > self.number[next]).is_some() {}
                }
            } else if let Some((Some(block), _)) = search.pop()
                && let Some(start) = boundaries.pop_if(|top| *top == self.number[block])
            {
                let component = stack.split_off(start - 1);
                component
                    .iter()
                    .for_each(|&member| self.number[member] = PLACED);
                components.push(component);
            }
        }
        components
    }
}
