//! Gives a function's values registers, reusing them so that the busy ones stay in cache.
//!
//! A value that lives only between two places where lanes can wait is a temporary. No waiting lane
//! holds one, so temporaries have registers of their own, which are written without masks.

use crate::code::{Kind, Op, Preset, Role, Slot};
use crate::types::{Class, index};

/// One of a function's values.
#[derive(Clone, Copy)]
pub struct Value {
    pub class: Class,
    pub preset: Option<Preset>,
}

/// Where a value is copied from a preset and set nowhere else, uses the preset instead.
pub fn propagate_presets(ops: &mut Vec<Op>, values: &[Value]) {
    let mut definitions = vec![0u32; values.len()];
    ops.iter()
        .flat_map(|op| &op.outputs)
        .for_each(|&value| definitions[value as usize] += 1);
    let mut source: Vec<Slot> = (0..index(values.len())).collect();
    ops.retain(|op| {
        let (Role::Copy, &[to], &[from]) = (op.role, &*op.outputs, &*op.inputs) else {
            return true;
        };
        let from = source[from as usize];
        let redundant = definitions[to as usize] == 1 && values[from as usize].preset.is_some();
        if redundant {
            source[to as usize] = from;
        }
        !redundant
    });
    ops.iter_mut()
        .flat_map(|op| &mut op.inputs)
        .for_each(|value| *value = source[*value as usize]);
}

/// An atomic whose result nobody reads cannot be a way of waiting.
pub fn demote_unread_polls(ops: &mut [Op], values: usize) {
    let mut is_read = vec![false; values];
    ops.iter()
        .flat_map(|op| &op.inputs)
        .for_each(|&value| is_read[value as usize] = true);
    for op in ops.iter_mut().filter(|op| op.role == Role::Poll) {
        if op
            .outputs
            .first()
            .is_some_and(|&value| !is_read[value as usize])
        {
            op.role = Role::Plain;
        }
    }
}

/// The ops from the first to the last at which a value needs its register.
#[derive(Clone, Copy)]
struct Life {
    first: usize,
    last: usize,
    temporary: bool,
}

fn lives(ops: &[Op], values: usize) -> Vec<Option<Life>> {
    let mut joins = vec![false; ops.len()];
    // For the start of each loop, its end.
    let mut loop_ends: Vec<usize> = (0..ops.len()).collect();
    for (pc, op) in ops.iter().enumerate() {
        for target in op.edges().iter().map(|edge| edge.target as usize) {
            joins[target] = true;
            loop_ends[target] = loop_ends[target].max(pc);
        }
    }
    let mut lives: Vec<Option<Life>> = vec![None; values];
    let mut stretch_start = 0;
    for (pc, op) in ops.iter().enumerate() {
        // A path that branches reads its condition at once; at other ops it may wait first.
        let waits = matches!(
            op.kind,
            Kind::Collective(_) | Kind::Barrier(_) | Kind::Call(_)
        );
        if joins[pc] || waits {
            stretch_start = pc;
        }
        let inputs = op.inputs.iter().map(|&value| (value, false));
        for (value, is_output) in inputs.chain(op.outputs.iter().map(|&value| (value, true))) {
            let fresh = Life {
                first: pc,
                last: pc,
                temporary: is_output,
            };
            let life = lives[value as usize].get_or_insert(fresh);
            life.last = pc;
            life.temporary &= life.first >= stretch_start && !waits;
        }
        if !matches!(op.kind, Kind::Compute(_)) {
            stretch_start = pc + 1;
        }
    }
    // Any other value may be carried around each loop that it is in.
    let mut outermost: Vec<(usize, usize)> = Vec::with_capacity(ops.len());
    while outermost.len() < ops.len() {
        let (start, mut end, mut pc) = (outermost.len(), outermost.len(), outermost.len());
        while pc <= end {
            (end, pc) = (end.max(loop_ends[pc]), pc + 1);
        }
        outermost.resize(end + 1, (start, end));
    }
    for life in lives.iter_mut().flatten().filter(|life| !life.temporary) {
        (life.first, life.last) = (outermost[life.first].0, outermost[life.last].1);
    }
    lives
}

#[derive(Default)]
struct Pool {
    classes: Vec<Class>,
    /// By class. The most recently freed register is the likeliest to be in cache.
    free: [Vec<Slot>; 3],
}

impl Pool {
    fn add(&mut self, class: Class) -> Slot {
        self.classes.push(class);
        index(self.classes.len() - 1)
    }

    fn take(&mut self, class: Class) -> Slot {
        self.free[class as usize]
            .pop()
            .unwrap_or_else(|| self.add(class))
    }
}

pub struct Allocation {
    pub registers: Vec<Class>,

    pub presets: Vec<(Slot, Preset)>,
}

/// Replaces the values in laid-out code by registers.
pub fn allocate(ops: &mut [Op], values: &[Value]) -> Allocation {
    let lives = lives(ops, values.len());
    let mut pools = [Pool::default(), Pool::default()];
    // Ops name register 0 for the operands that they do not have.
    pools[0].add(Class::Narrow);
    let (mut slots, mut presets, mut events) = (vec![0; values.len()], Vec::new(), Vec::new());
    for (value, life) in lives.iter().enumerate() {
        let Some(life) = life else { continue };
        if let Some(preset) = values[value].preset {
            slots[value] = pools[0].add(values[value].class);
            presets.push((slots[value], preset));
        } else {
            // An op's only output may take the register of a temporary that it reads last.
            let early =
                life.temporary && life.first < life.last && ops[life.last].outputs.len() == 1;
            events.push((life.first, Event::Start, value, life.temporary));
            let end = if early {
                Event::EndBefore
            } else {
                Event::EndAfter
            };
            events.push((life.last, end, value, life.temporary));
        }
    }
    events.sort_unstable();
    for (_, event, value, temporary) in events {
        let (pool, class) = (&mut pools[usize::from(temporary)], values[value].class);
        match event {
            Event::Start => slots[value] = pool.take(class),
            _ => pool.free[class as usize].push(slots[value]),
        }
    }
    let [
        Pool {
            classes: mut registers,
            ..
        },
        temporaries,
    ] = pools;
    let first_temporary = index(registers.len());
    registers.extend(temporaries.classes);
    for op in ops.iter_mut() {
        for value in op.inputs.iter_mut().chain(&mut op.outputs) {
            let temporary = lives[*value as usize].is_some_and(|life| life.temporary);
            *value = slots[*value as usize] + if temporary { first_temporary } else { 0 };
        }
        op.head[0] = op.outputs.first().copied().unwrap_or(0);
        op.head[1..]
            .iter_mut()
            .zip(&op.inputs)
            .for_each(|(head, &input)| *head = input);
    }
    super::liveness::annotate(ops, index(presets.len()) + 1..first_temporary);
    Allocation { registers, presets }
}

/// What happens to a value at an op, in the order in which it happens.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    EndBefore,
    Start,
    EndAfter,
}
