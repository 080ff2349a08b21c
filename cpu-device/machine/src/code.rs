//! Executable code: what the compiler makes of a function, and what the interpreter runs.

use crate::exec::{Context, Exchange, Outcome};
use crate::tight::{Loop, Primitive};
use crate::types::{Class, Type};

/// Names a register: one of the function's values until registers are allocated, and from then on
/// a place in its register file.
pub type Slot = u32;

/// Names a place in the code: a label until the code is laid out, and from then on an index.
pub type Target = u32;

/// Does an op's work for the active lanes. Outputs may share registers with inputs.
pub struct Action {
    pub run: Box<Work>,
    pub primitive: Option<Primitive>,
}

type Work = dyn Fn(&mut Context<'_>, &Op) -> Outcome + Send + Sync;

impl Action {
    pub fn new(run: impl Fn(&mut Context<'_>, &Op) -> Outcome + Send + Sync + 'static) -> Self {
        Self {
            run: Box::new(run),
            primitive: None,
        }
    }

    /// Notes that it is a primitive, and so can be part of a tight loop.
    pub fn is(self, primitive: impl Into<Option<Primitive>>) -> Self {
        Self {
            primitive: primitive.into(),
            ..self
        }
    }
}

/// Finishes a warp-wide op for the active lanes, given what all who take part have offered.
pub type Collective = Box<dyn Fn(&Context<'_>, &Op, &Exchange) + Send + Sync>;

/// One step of a function. An instruction becomes a few of them, usually one.
pub struct Op {
    pub kind: Kind,
    /// The first output and the first three inputs, where the commonest actions find them quickly.
    pub head: [Slot; 4],
    pub outputs: Box<[Slot]>,
    pub inputs: Box<[Slot]>,
    /// One bit for each register that holds a value which this op, or a later one, will read.
    /// Temporaries and presets have no bit, and bit 63 stands for all that have none of their own.
    pub live: u64,
    /// The first output's bit in such a set.
    pub output_bit: u64,
    pub line: u32,
    pub role: Role,
    /// The tight loop that starts here.
    pub tight: Option<Box<Loop>>,
}

/// What the compiler needs to know of an action.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Plain,
    /// It copies its input.
    Copy,
    /// A loop around it may be waiting for another thread.
    Poll,
}

pub enum Kind {
    Compute(Action),
    /// Waits for the lanes named by input 0, each of which offers its input 1.
    Collective(Collective),
    /// Marks a target. None is left in finished code.
    Label(Target),
    Jump(Edge),
    /// Takes the first edge where input 0 is true, and the second elsewhere.
    Branch([Edge; 2]),
    /// Takes the edge that input 0 selects.
    Switch(Box<[Edge]>),
    Call(Box<Call>),
    Return,
    Exit,
    /// Arrives at barrier input 0, which waits for input 1 threads, or for all if that is 0.
    Barrier(Barrier),
}

#[derive(Clone, Copy)]
pub struct Edge {
    pub target: Target,
    /// How much of its gang's patience taking it uses up; 0 unless it closes a loop.
    pub cost: u32,
}

impl Edge {
    pub fn to(target: Target) -> Self {
        Self { target, cost: 0 }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Barrier {
    Arrive,
    Sync,
    /// Outputs how many threads gave a true input 2.
    Count,
    All,
    Any,
}

pub struct Call {
    /// The function, or `None` if input 0 holds its address.
    pub callee: Option<u32>,
    pub signature: Signature,
}

/// Where arguments and results lie in a frame's local memory.
#[derive(Clone, Debug, Default)]
pub struct Signature {
    pub arguments: Vec<Span>,
    pub results: Vec<Span>,
}

/// Bytes of a frame's local memory. Each starts on an 8-byte word and shares its words with none.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub offset: u32,
    pub size: u32,
}

impl Signature {
    pub fn matches(&self, other: &Self) -> bool {
        let words = |span: &Span| span.size.div_ceil(8);
        let same = |a: &[Span], b: &[Span]| a.iter().map(words).eq(b.iter().map(words));
        same(&self.arguments, &other.arguments) && same(&self.results, &other.results)
    }
}

impl Op {
    pub fn new(kind: Kind, outputs: &[Slot], inputs: &[Slot], line: u32) -> Self {
        let (outputs, inputs) = (outputs.into(), inputs.into());
        Self {
            kind,
            head: [0; 4],
            outputs,
            inputs,
            live: 0,
            output_bit: 0,
            line,
            role: Role::Plain,
            tight: None,
        }
    }

    pub fn edges(&self) -> &[Edge] {
        match &self.kind {
            Kind::Jump(edge) => std::slice::from_ref(edge),
            Kind::Branch(edges) => edges,
            Kind::Switch(edges) => edges,
            _ => &[],
        }
    }

    pub fn edges_mut(&mut self) -> &mut [Edge] {
        match &mut self.kind {
            Kind::Jump(edge) => std::slice::from_mut(edge),
            Kind::Branch(edges) => edges,
            Kind::Switch(edges) => edges,
            _ => &mut [],
        }
    }
}

/// A value that no op computes: it is in its register when the function starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Preset {
    Constant(u64),
    /// The address of a global or constant variable.
    Variable(u32),
    /// The address of a shared variable, which depends on the kernel.
    Shared(u32),
    /// The kernel's parameter bytes at an offset.
    Parameter(u32, Type),
    /// The local address of the function's frame, plus an offset.
    Frame(u32),
    ThreadIndex(usize),
    BlockIndex(usize),
    BlockSize(usize),
    GridSize(usize),
    Lane,
    Warp,
    /// The lanes of the warp that are [below, at, above] this one.
    LaneMask([bool; 3]),
    Multiprocessor,
    LaunchSerial,
    DynamicSharedBytes,
    TotalSharedBytes,
    /// The address of a cooperative grid's workspace, shifted right.
    Workspace(u32),
}

impl Preset {
    /// Whether it can differ between two calls by the same lanes in one launch.
    pub fn is_per_call(self) -> bool {
        matches!(self, Self::Frame(_) | Self::BlockIndex(_))
    }
}

pub struct Function {
    pub ops: Vec<Op>,
    /// The class of each register.
    pub registers: Vec<Class>,
    pub launch_presets: Vec<(Slot, Preset)>,
    pub call_presets: Vec<(Slot, Preset)>,
    pub signature: Signature,
    pub frame_bytes: u32,
    pub frame_align: u32,
    pub is_kernel: bool,
}
