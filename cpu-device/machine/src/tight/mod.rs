//! Tight loops: those that only compute on 32-bit registers, and branch only to leave.
//!
//! Threads leave such a loop at unrelated times, and a gang would go on paying for their empty
//! lanes. So the threads that are still inside are kept packed together, apart from their
//! registers, and need no masks. [`find`] turns a loop's ops into a graph of values, [`plan`]
//! places the values once it is known which are the same in all threads, and [`run`] goes round.

mod find;
mod plan;
mod primitive;
mod run;

use std::sync::OnceLock;

pub use self::find::annotate;
use self::plan::Plan;
pub use self::primitive::{Primitive, Test};
pub use self::run::Workspace;
use crate::Simd;
use crate::code::{Slot, Target};

/// The most nodes in a loop's graph.
const MAX_NODES: usize = 256;
/// The most registers that a loop reads before it writes them: one for each bit of a signature.
const MAX_INPUTS: usize = 64;

/// Names a value by the position of the node that makes it.
type Value = usize;

#[derive(Clone, Copy, PartialEq)]
enum Node {
    Constant(u32),
    /// What a register holds at the top of the loop.
    Input(Slot),
    Apply(Primitive, [Value; 3]),
    Choose(Choice<Value>),
    /// Threads take an exit where the test of two values is `when`.
    Leave {
        test: Test,
        when: bool,
        operands: [Value; 2],
        exit: usize,
    },
}

/// A selection that computes one of its alternatives itself, which spares storing that.
#[derive(Clone, Copy, PartialEq)]
struct Choice<T> {
    primitive: Primitive,
    /// Only the first differs between threads.
    operands: [T; 3],
    /// The primitive's result is chosen where `tested` has any of `bits`, or where it has none.
    when_any: bool,
    tested: T,
    bits: u32,
    otherwise: T,
}

/// A way out of a loop.
struct Exit {
    target: Target,
    /// The registers that the loop has changed and that matter there, with their values.
    saved: Vec<(Slot, Value)>,
}

/// The exit that leads to the top of the loop, for when the gang has to yield.
const PAUSE: usize = 0;

pub struct Loop {
    nodes: Vec<Node>,
    /// Each register that it reads at its top, its value there, and its value one lap later.
    inputs: Vec<(Slot, Value, Value)>,
    exits: Vec<Exit>,
    /// What a lap uses up of a gang's patience.
    cost: u32,
    simd: Simd,
    /// By signature: one bit for each input that is the same in all threads on entry.
    plans: [OnceLock<(u64, Option<Plan>)>; 4],
}

impl Loop {
    /// The values that a node reads.
    fn operands(&self, node: Node) -> Vec<Value> {
        match node {
            Node::Constant(_) | Node::Input(_) => Vec::new(),
            Node::Apply(_, operands) => operands.into(),
            Node::Choose(choice) => {
                [&choice.operands[..], &[choice.tested, choice.otherwise]].concat()
            }
            Node::Leave { operands, exit, .. } => {
                let saved = self.exits[exit].saved.iter().map(|&(_, value)| value);
                saved.chain(operands).collect()
            }
        }
    }

    /// The plan for a signature, unless it needs too much room or there are too many plans.
    fn plan(&self, signature: u64) -> Option<&Plan> {
        let make = || (signature, Plan::new(self, signature));
        let mut plans = self.plans.iter().map(|plan| plan.get_or_init(make));
        plans.find(|(key, _)| *key == signature)?.1.as_ref()
    }
}
