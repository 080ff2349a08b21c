//! Finds a function's tight loops, and turns each into a graph in which every value is set once.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{Exit, Loop, MAX_INPUTS, MAX_NODES, Node, PAUSE, Primitive, Test, Value};
use crate::Simd;
use crate::code::{Kind, Op, Preset, Slot};
use crate::types::{Class, index, low};

/// The most ops in a tight loop. A longer lap hides the cost of divergence well enough.
const MAX_OPS: usize = 128;
/// The value for operands that a primitive does not have.
const ZERO: Value = 0;

/// Sets [`Op::tight`] at the top of each tight loop in finished code.
pub fn annotate(ops: &mut [Op], classes: &[Class], presets: &[(Slot, Preset)], simd: Simd) {
    let constant = |&(slot, preset): &(Slot, Preset)| match (preset, classes[slot as usize]) {
        (Preset::Constant(1..), Class::Predicate) => Some((slot, u32::MAX)),
        (Preset::Constant(bits), _) => Some((slot, low(bits))),
        _ => None,
    };
    let constants = presets.iter().filter_map(constant).collect();
    let edges = ops.iter().flat_map(Op::edges);
    let tops: BTreeSet<_> = edges
        .filter_map(|edge| (edge.cost > 0).then_some(edge.target as usize))
        .collect();
    for top in tops {
        ops[top].tight = extent(ops, top, classes).and_then(|(body, cost)| {
            let graph = Graph {
                ops,
                top,
                body,
                constants: &constants,
                nodes: vec![Node::Constant(0)],
                inputs: Vec::new(),
                current: BTreeMap::new(),
                exits: Vec::new(),
            };
            graph.build(cost, simd).map(Box::new)
        });
    }
}

/// The ops of the loop that starts at `top` and the cost of a lap, if it is tight.
fn extent<'a>(ops: &'a [Op], top: usize, classes: &[Class]) -> Option<(&'a [Op], u32)> {
    let closes = |op: &Op| op.edges().iter().any(|edge| edge.target as usize == top);
    let last = top + ops[top..].iter().take(MAX_OPS).position(closes)?;
    let is_narrow = |&slot: &Slot| classes[slot as usize] != Class::Wide;
    let fits = |pc: usize| {
        let (op, next) = (&ops[pc], if pc == last { top } else { pc + 1 });
        match &op.kind {
            Kind::Compute(action) => {
                action.primitive.is_some() && op.inputs.iter().chain(&op.outputs).all(is_narrow)
            }
            Kind::Jump(edge) => edge.target as usize == next,
            Kind::Branch(edges) => {
                let [a, b] = edges.map(|edge| edge.target as usize);
                a.min(b) == next && a.max(b) > last
            }
            _ => false,
        }
    };
    let cost = ops[last].edges().iter().map(|edge| edge.cost).max()?;
    (top..=last).all(fits).then(|| (&ops[top..=last], cost))
}

struct Graph<'a> {
    ops: &'a [Op],
    top: usize,
    body: &'a [Op],
    constants: &'a HashMap<Slot, u32>,
    nodes: Vec<Node>,
    inputs: Vec<(Slot, Value)>,
    /// What each register holds at the op at hand.
    current: BTreeMap<Slot, Value>,
    exits: Vec<Exit>,
}

impl Graph<'_> {
    fn build(mut self, cost: u32, simd: Simd) -> Option<Loop> {
        assert_eq!(self.exit_to(self.top), PAUSE);
        for op in self.body {
            let mut operands = [ZERO; 3];
            for (operand, &slot) in operands.iter_mut().zip(&op.inputs) {
                *operand = self.read(slot);
            }
            match &op.kind {
                Kind::Compute(action) => {
                    let value = self.apply(action.primitive?, operands);
                    self.current.insert(op.head[0], value);
                }
                Kind::Branch([taken, other]) => {
                    let exit = self.exit_to(taken.target.max(other.target) as usize);
                    self.leave(operands[0], taken.target > other.target, exit);
                }
                _ => {}
            }
            if self.nodes.len() + self.inputs.len() > MAX_NODES || self.inputs.len() > MAX_INPUTS {
                return None;
            }
        }
        let mut inputs = Vec::new();
        for (slot, value) in std::mem::take(&mut self.inputs) {
            let mut next = self.current[&slot];
            // Inputs all change at once, so one that moves to another must be set aside first.
            if next != value && matches!(self.nodes[next], Node::Input(_)) {
                next = self.add(Node::Apply(Primitive::Copy, [next, ZERO, ZERO]));
            }
            inputs.push((slot, value, next));
        }
        Some(Loop {
            nodes: self.nodes,
            inputs,
            exits: self.exits,
            cost,
            simd,
            plans: Default::default(),
        })
    }

    fn add(&mut self, node: Node) -> Value {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    fn read(&mut self, slot: Slot) -> Value {
        if let Some(&value) = self.current.get(&slot) {
            return value;
        }
        let value = match self.constants.get(&slot) {
            Some(&bits) => self.add(Node::Constant(bits)),
            None => {
                self.inputs.push((slot, self.nodes.len()));
                self.add(Node::Input(slot))
            }
        };
        self.current.insert(slot, value);
        value
    }

    /// Adds an exit from the op at hand.
    fn exit_to(&mut self, target: usize) -> usize {
        let live = self.ops[target].live;
        let changed = self.body.iter().filter(|op| op.output_bit & live != 0);
        let slots: BTreeSet<_> = changed.map(|op| op.head[0]).collect();
        let saved = slots.iter().map(|&slot| (slot, self.read(slot))).collect();
        self.exits.push(Exit {
            target: index(target),
            saved,
        });
        self.exits.len() - 1
    }

    fn apply(&mut self, primitive: Primitive, operands @ [a, b, c]: [Value; 3]) -> Value {
        let node = match (primitive, self.bit_test(c)) {
            (Primitive::Copy, _) => return a,
            (Primitive::Multiply | Primitive::MultiplyAdd, _)
                if self.nodes[b] == Node::Constant(3) =>
            {
                Node::Apply(Primitive::TripleAdd, [a, c, ZERO])
            }
            (Primitive::Select(_), Some((tested, bits, when_any))) => {
                let [a, b] = if when_any { [a, b] } else { [b, a] };
                Node::Apply(Primitive::Select(bits), [a, b, tested])
            }
            _ => Node::Apply(primitive, operands),
        };
        self.add(node)
    }

    /// If a predicate says whether a value has any of some bits: the value, the bits, and the
    /// predicate where it has.
    fn bit_test(&self, predicate: Value) -> Option<(Value, u32, bool)> {
        let Node::Apply(Primitive::Compare(Test::Equal, when), [a, b, _]) = self.nodes[predicate]
        else {
            return None;
        };
        let (tested, bits) = match self.nodes[a] {
            Node::Apply(Primitive::And, [tested, mask, _])
                if let Node::Constant(bits) = self.nodes[mask] =>
            {
                (tested, bits)
            }
            _ => (a, u32::MAX),
        };
        match self.nodes[b] {
            Node::Constant(0) => Some((tested, bits, !when)),
            Node::Constant(bit) if bit == bits && bit.is_power_of_two() => {
                Some((tested, bits, when))
            }
            _ => None,
        }
    }

    /// Has threads take an exit where a predicate is `when`.
    fn leave(&mut self, predicate: Value, when: bool, exit: usize) {
        let (test, when, operands) = match (self.nodes[predicate], when) {
            (Node::Apply(Primitive::And, [a, b, _]), false)
            | (Node::Apply(Primitive::Or, [a, b, _]), true)
                if self.nodes.len() < MAX_NODES =>
            {
                self.leave(a, when, exit);
                return self.leave(b, when, exit);
            }
            (Node::Apply(Primitive::Compare(test, result), [a, b, _]), _) => {
                (test, result == when, [a, b])
            }
            _ => (Test::Equal, !when, [predicate, ZERO]),
        };
        self.add(Node::Leave {
            test,
            when,
            operands,
            exit,
        });
    }
}
