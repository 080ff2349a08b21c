//! PTX text as a tree. Nothing here knows what an instruction means.

mod expression;
mod lexer;
mod parser;

pub use parser::parse;

use crate::Dim3;
use crate::VariableKind;
use crate::softfloat::{self, Rounding};
use crate::types::{Space, Type};

/// One text.
#[derive(Debug, Default)]
pub struct Unit<'a> {
    pub target: u32,
    pub variables: Vec<Declaration<'a>>,
    pub functions: Vec<Function<'a>>,
    pub aliases: Vec<Alias<'a>>,
}

/// Who can see a symbol, and which of several definitions wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Linkage {
    Private,
    Extern,
    Weak,
    Visible,
}

#[derive(Debug)]
pub struct Alias<'a> {
    pub line: u32,
    pub name: &'a str,
    pub target: &'a str,
}

/// A variable, a parameter, a register or a numbered family of registers.
#[derive(Clone, Debug)]
pub struct Declaration<'a> {
    pub line: u32,
    pub name: &'a str,
    pub linkage: Linkage,
    pub space: Space,
    pub ty: Type,
    pub vector: u32,
    pub align: u64,
    /// What it is, if it lies in global or constant memory.
    pub kind: VariableKind,
    /// The `n` of `name<n>`.
    pub family: Option<u32>,
    /// The size in bytes, at most [`crate::limits::MAX_VARIABLE_BYTES`].
    pub size: u64,
    /// Initial values, each with the index of its element, which lies within `size`.
    pub initial: Vec<(u64, Initial<'a>)>,
}

#[derive(Clone, Copy, Debug)]
pub enum Initial<'a> {
    Literal(Literal),
    /// A symbol's address plus an offset, shifted right to select one of its bytes.
    Address {
        name: &'a str,
        offset: u64,
        shift: u32,
    },
}

#[derive(Debug)]
pub struct Function<'a> {
    pub line: u32,
    pub name: &'a str,
    pub linkage: Linkage,
    pub is_kernel: bool,
    pub results: Vec<Declaration<'a>>,
    pub parameters: Vec<Declaration<'a>>,
    pub max_block: Option<Dim3>,
    pub required_block: Option<Dim3>,
    pub body: Option<Vec<Statement<'a>>>,
}

#[derive(Debug)]
pub enum Statement<'a> {
    Block(Vec<Statement<'a>>),
    Label {
        line: u32,
        name: &'a str,
    },
    BranchTargets {
        line: u32,
        name: &'a str,
        labels: Vec<&'a str>,
    },
    Declaration(Box<Declaration<'a>>),
    Instruction(Instruction<'a>),
}

#[derive(Debug)]
pub struct Instruction<'a> {
    pub line: u32,
    pub guard: Option<Operand<'a>>,
    pub opcode: &'a str,
    pub modifiers: Vec<&'a str>,
    pub operands: Vec<Operand<'a>>,
}

#[derive(Debug)]
pub enum Operand<'a> {
    /// `name` or `name+offset`.
    Name(&'a str, u64),
    /// `!name`.
    Not(&'a str),
    Literal(Literal),
    /// `[a, ...]`.
    Address(Vec<Operand<'a>>),
    /// `{a, ...}`.
    Vector(Vec<Operand<'a>>),
    /// `(a, ...)`, in calls.
    List(Vec<Operand<'a>>),
    /// `a|b`.
    Pair(Box<[Operand<'a>; 2]>),
    /// `_`.
    Sink,
}

#[derive(Clone, Copy, Debug)]
pub enum Literal {
    Integer(u64),
    /// The bits of a single-precision float.
    Single(u64),
    /// The bits of a double-precision float.
    Double(u64),
}

impl Literal {
    /// Its bits as a value of type `ty`, if it can be one.
    pub fn encode(self, ty: Type) -> Option<u64> {
        let number = match (self, ty) {
            (Self::Integer(value), Type::Pred) => return Some((value != 0).into()),
            (Self::Integer(value), Type::F32 | Type::F64) => {
                softfloat::Number::from_integer(value.cast_signed().into())
            }
            (Self::Integer(bits), _)
            | (Self::Single(bits), Type::F32 | Type::B32)
            | (Self::Double(bits), Type::F64 | Type::B64) => return Some(ty.extend(bits)),
            (Self::Single(bits), _) => softfloat::F32.decode(bits),
            (Self::Double(bits), _) => softfloat::F64.decode(bits),
        };
        let format = if ty == Type::B32 {
            softfloat::F32
        } else {
            ty.format()?
        };
        Some(format.encode(number, Rounding::Nearest))
    }
}
