//! Gives the values of a tight loop their places, and lists the steps of a lap.

use super::{Choice, Loop, Node, PAUSE, Primitive, Test, Value};
use crate::code::{Slot, Target};

/// The most values that differ between threads and are needed at once: about a first-level cache.
pub const ROWS: usize = 32;
/// When a value that the next lap reads is last needed.
const END: usize = usize::MAX;

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    /// It is the same in all threads.
    Scalar(u8),
    Row(u8),
}

impl Place {
    #[inline(always)]
    pub fn index(self) -> u8 {
        let (Self::Scalar(index) | Self::Row(index)) = self;
        index
    }
}

#[repr(u8)]
pub(super) enum Step {
    Apply {
        primitive: Primitive,
        output: Place,
        operands: [Place; 3],
    },
    /// Its values are rows, but for the primitive's later operands, which are scalars.
    Choose { choice: Choice<u8>, output: u8 },
    Leave {
        test: Test,
        when: bool,
        operands: [Place; 2],
        departure: Box<Departure>,
    },
}

/// What is done for a thread that leaves.
pub struct Departure {
    pub target: Target,
    pub saved: Vec<(Slot, Place)>,
    /// The rows that the other threads still need.
    pub kept: Vec<u8>,
}

pub(super) struct Plan {
    pub constants: Vec<(u32, Place)>,
    pub inputs: Vec<(Slot, Place)>,
    pub steps: Vec<Step>,
    pub pause: Departure,
}

/// For each value, the last node that needs it; `None` if none does.
fn last_uses(graph: &Loop, nodes: &[Node]) -> Vec<Option<usize>> {
    let mut last = vec![None; graph.nodes.len()];
    for &(_, _, next) in &graph.inputs {
        last[next] = Some(END);
    }
    for (position, &node) in nodes.iter().enumerate().rev() {
        if last[position].is_some() || matches!(node, Node::Leave { .. }) {
            for operand in graph.operands(node) {
                last[operand].get_or_insert(position);
            }
        }
    }
    last
}

/// For each value, whether it can differ between threads in any lap.
fn variation(graph: &Loop, signature: u64) -> Vec<bool> {
    let mut varies = vec![false; graph.nodes.len()];
    loop {
        let before = varies.clone();
        for (bit, &(_, value, next)) in graph.inputs.iter().enumerate() {
            varies[value] = signature >> bit & 1 == 0 || varies[next];
        }
        for (value, node) in graph.nodes.iter().enumerate() {
            if let Node::Apply(_, operands) = node {
                varies[value] = operands.iter().any(|&operand| varies[operand]);
            }
        }
        if varies == before {
            return varies;
        }
    }
}

/// The graph's nodes, with each selection that can be a [`Choice`] made one.
fn fuse_choices(graph: &Loop, varies: &[bool]) -> Vec<Node> {
    let mut readers = vec![0; graph.nodes.len()];
    let operands = graph.nodes.iter().flat_map(|&node| graph.operands(node));
    let carried = graph.inputs.iter().map(|&(.., next)| next);
    operands
        .chain(carried)
        .for_each(|value| readers[value] += 1);
    let fuse = |node| {
        let Node::Apply(Primitive::Select(bits), [a, b, tested]) = node else {
            return None;
        };
        let (computed, otherwise) = (a.max(b), a.min(b));
        let Node::Apply(primitive, operands) = graph.nodes[computed] else {
            return None;
        };
        let fits = readers[computed] == 1
            && operands.map(|value| varies[value]) == [true, false, false]
            && varies[tested]
            && varies[otherwise];
        fits.then_some(Node::Choose(Choice {
            primitive,
            operands,
            when_any: computed == a,
            tested,
            bits,
            otherwise,
        }))
    };
    let nodes = graph.nodes.iter();
    nodes.map(|&node| fuse(node).unwrap_or(node)).collect()
}

struct Planner<'a> {
    graph: &'a Loop,
    last_uses: Vec<Option<usize>>,
    varies: Vec<bool>,
    places: Vec<Place>,
    /// What each row holds, or last held.
    rows: Vec<Value>,
    /// The first rows are those of inputs.
    reserved: usize,
}

impl Plan {
    /// `None` if it needs too many rows.
    pub fn new(graph: &Loop, signature: u64) -> Option<Self> {
        let own_scalar = |value| u8::try_from(value).ok().map(Place::Scalar);
        let varies = variation(graph, signature);
        let nodes = fuse_choices(graph, &varies);
        let mut planner = Planner {
            graph,
            last_uses: last_uses(graph, &nodes),
            varies,
            places: (0..graph.nodes.len())
                .map(own_scalar)
                .collect::<Option<_>>()?,
            rows: Vec::new(),
            reserved: 0,
        };
        let mut inputs = Vec::new();
        for &(slot, value, _) in &graph.inputs {
            inputs.push((slot, planner.place(value, None)?));
            planner.reserved = planner.rows.len();
        }
        let pause = planner.departure(PAUSE, END);
        let (mut constants, mut steps) = (Vec::new(), Vec::new());
        for (position, &node) in nodes.iter().enumerate() {
            match node {
                Node::Constant(bits) => constants.push((bits, planner.places[position])),
                Node::Apply(primitive, operands) if planner.last_uses[position].is_some() => {
                    steps.push(Step::Apply {
                        primitive,
                        operands: operands.map(|operand| planner.places[operand]),
                        output: planner.place(position, planner.superseded_by(position))?,
                    });
                }
                Node::Choose(choice) if planner.last_uses[position].is_some() => {
                    let index = |value: Value| planner.places[value].index();
                    let choice = Choice {
                        primitive: choice.primitive,
                        operands: choice.operands.map(index),
                        when_any: choice.when_any,
                        tested: index(choice.tested),
                        bits: choice.bits,
                        otherwise: index(choice.otherwise),
                    };
                    let output = planner
                        .place(position, planner.superseded_by(position))?
                        .index();
                    steps.push(Step::Choose { choice, output });
                }
                Node::Leave {
                    test,
                    when,
                    operands,
                    exit,
                } => steps.push(Step::Leave {
                    test,
                    when,
                    operands: operands.map(|operand| planner.places[operand]),
                    departure: Box::new(planner.departure(exit, position)),
                }),
                Node::Apply(..) | Node::Choose(_) | Node::Input(_) => {}
            }
        }
        for &(_, value, next) in &graph.inputs {
            let [output, from, zero] = [value, next, 0].map(|value| planner.places[value]);
            steps.extend((output != from).then_some(Step::Apply {
                primitive: Primitive::Copy,
                output,
                operands: [from, zero, zero],
            }));
        }
        Some(Self {
            constants,
            inputs,
            steps,
            pause,
        })
    }
}

impl Planner<'_> {
    fn is_needed_after(&self, value: Value, position: usize) -> bool {
        self.last_uses[value] > Some(position)
    }

    /// An input that becomes a value in the next lap, and can give it its place at once.
    fn superseded_by(&self, value: Value) -> Option<Value> {
        self.graph.inputs.iter().find_map(|&(_, input, next)| {
            let is_alike = next == value && self.varies[input] == self.varies[value];
            (is_alike && !self.is_needed_after(input, value)).then_some(input)
        })
    }

    fn place(&mut self, value: Value, superseded: Option<Value>) -> Option<Place> {
        if let Some(input) = superseded {
            self.places[value] = self.places[input];
        } else if self.varies[value] {
            let mut rows = self.reserved..self.rows.len();
            let free = rows.find(|&row| !self.is_needed_after(self.rows[row], value));
            let row = free.unwrap_or(self.rows.len());
            self.rows.resize(self.rows.len().max(row + 1), value);
            self.places[value] = Place::Row(u8::try_from(row).ok().filter(|_| row < ROWS)?);
        }
        if let Place::Row(row) = self.places[value] {
            self.rows[usize::from(row)] = value;
        }
        Some(self.places[value])
    }

    fn departure(&self, exit: usize, position: usize) -> Departure {
        let exit = &self.graph.exits[exit];
        let saved = exit.saved.iter();
        let rows = (0..).zip(&self.rows);
        let kept = rows.filter(|&(_, &value)| self.is_needed_after(value, position));
        Departure {
            target: exit.target,
            saved: saved
                .map(|&(slot, value)| (slot, self.places[value]))
                .collect(),
            kept: kept.map(|(row, _)| row).collect(),
        }
    }
}
