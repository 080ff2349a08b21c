//! Sizes and conditions that follow from a call's other arguments.
//!
//! Arithmetic is on 128 bits and saturates, so a size that overflows stays too large.

use crate::tokens::{Fault, Tokens};
use crate::{Argument, Element, Form, Kind, Parameter, Target};

/// A computation on a call's arguments.
#[derive(Debug)]
pub struct Expression(Node);

#[derive(Debug)]
enum Node {
    Number(i128),
    /// A parameter's value. That of a pointer only says whether it is null.
    Parameter(usize),
    Field(usize, usize),
    /// The elements that a parameter points at, folded into one.
    Fold(fn(Integers<'_>) -> i128, usize),
    /// One more than the offset of the last element of a tensor with these dimensions and strides.
    Span(usize, usize),
    Apply(fn(i128, i128, i128) -> i128, Vec<Node>),
    Choose(Box<[Node; 3]>),
}

type Integers<'a> = &'a mut dyn Iterator<Item = i128>;

/// The names of an entry's parameters, with the kinds of those that are objects.
pub struct Scope<'a>(pub Vec<(&'a str, Option<&'static Kind>)>);

impl Scope<'_> {
    pub fn parameter(&self, tokens: &mut Tokens<'_>) -> Result<usize, Fault> {
        let name = tokens.take()?;
        let index = self.0.iter().position(|(other, _)| *other == name);
        index.ok_or_else(|| format!("there is no parameter `{name}`"))
    }

    pub fn field(&self, object: usize, tokens: &mut Tokens<'_>) -> Result<usize, Fault> {
        let (name, kind) = (tokens.take()?, self.0[object].1);
        let index = kind.and_then(|kind| kind.fields.iter().position(|field| field == name));
        index.ok_or_else(|| format!("`{}` has no field `{name}`", self.0[object].0))
    }

    pub fn expression(&self, tokens: &mut Tokens<'_>) -> Result<Expression, Fault> {
        self.choice(tokens).map(Expression)
    }

    fn choice(&self, tokens: &mut Tokens<'_>) -> Result<Node, Fault> {
        let condition = self.binary(tokens, 0)?;
        if !tokens.eat("?") {
            return Ok(condition);
        }
        let yes = self.choice(tokens)?;
        tokens.expect(":")?;
        let no = self.choice(tokens)?;
        Ok(Node::Choose(Box::new([condition, yes, no])))
    }

    fn binary(&self, tokens: &mut Tokens<'_>, above: u8) -> Result<Node, Fault> {
        let mut left = self.operand(tokens)?;
        loop {
            let (precedence, apply): (u8, fn(i128, i128, i128) -> i128) = match tokens.peek() {
                "|" => (1, |a, b, _| (a != 0 || b != 0).into()),
                "==" => (2, |a, b, _| (a == b).into()),
                "<" => (2, |a, b, _| (a < b).into()),
                "+" => (3, |a, b, _| a.saturating_add(b)),
                "-" => (3, |a, b, _| a.saturating_sub(b)),
                "*" => (4, |a, b, _| a.saturating_mul(b)),
                "/" => (4, |a, b, _| a.checked_div(b).unwrap_or(0)),
                _ => return Ok(left),
            };
            if precedence <= above {
                return Ok(left);
            }
            tokens.take()?;
            left = Node::Apply(apply, vec![left, self.binary(tokens, precedence)?]);
        }
    }

    fn operand(&self, tokens: &mut Tokens<'_>) -> Result<Node, Fault> {
        if tokens.eat("(") {
            let inner = self.choice(tokens)?;
            return tokens.expect(")").map(|()| inner);
        }
        if tokens.eat("*") {
            let first = |all: Integers<'_>| all.next().unwrap_or(0);
            return Ok(Node::Fold(first, self.parameter(tokens)?));
        }
        if tokens.peek().starts_with(|it: char| it.is_ascii_digit()) {
            return tokens.number().map(Node::Number);
        }
        if tokens.0.get(1) == Some(&"(") {
            return self.function(tokens.take()?, tokens.list()?);
        }
        let parameter = self.parameter(tokens)?;
        Ok(match tokens.eat(".") {
            true => Node::Field(parameter, self.field(parameter, tokens)?),
            false => Node::Parameter(parameter),
        })
    }

    fn function(&self, name: &str, mut values: Vec<Tokens<'_>>) -> Result<Node, Fault> {
        let fold = |fold, array| Ok(Node::Fold(fold, self.parameter(array)?));
        let apply: fn(i128, i128, i128) -> i128 = match (name, &mut values[..]) {
            ("sum", [array]) => return fold(|all| all.sum(), array),
            ("product", [array]) => return fold(|all| all.fold(1, i128::saturating_mul), array),
            ("second", [array]) => return fold(|all| all.nth(1).unwrap_or(0), array),
            ("last", [array]) => return fold(|all| all.last().unwrap_or(0), array),
            ("span", [dimensions, strides]) => {
                return Ok(Node::Span(
                    self.parameter(dimensions)?,
                    self.parameter(strides)?,
                ));
            }
            ("min", [_, _]) => |a, b, _| a.min(b),
            ("max", [_, _]) => |a, b, _| a.max(b),
            ("vector", [_, _]) => |count, step, _| repeated(1, count, step.saturating_abs()),
            ("repeat", [_, _, _]) => repeated,
            ("bytes", [_, _]) => {
                |kind, count, _| count.saturating_mul(bits(kind)).saturating_add(7) / 8
            }
            ("complex", [_]) => |kind, _, _| matches!(kind, 4..=7 | 15).into(),
            _ => {
                return Err(format!(
                    "`{name}` is no function of {} values",
                    values.len()
                ));
            }
        };
        let operand = |value: &mut Tokens<'_>| {
            let node = self.choice(value)?;
            value.finish().map(|()| node)
        };
        let operands: Result<_, Fault> = values.iter_mut().map(operand).collect();
        Ok(Node::Apply(apply, operands?))
    }
}

/// How far `count` runs of `len` elements reach, if each starts `stride` after the last.
fn repeated(len: i128, count: i128, stride: i128) -> i128 {
    if len <= 0 || count <= 0 {
        return 0;
    }
    (count - 1)
        .saturating_mul(stride.max(0))
        .saturating_add(len)
}

/// The size of a `cudaDataType`. One that is newer than this list counts as the least possible.
fn bits(kind: i128) -> i128 {
    match kind {
        16 | 18 | 33 => 4,
        31 | 32 => 6,
        3 | 8 | 17 | 19 | 28..=30 => 8,
        2 | 7 | 9 | 14 | 20 | 22 => 16,
        0 | 6 | 10 | 12 | 15 | 21 | 23 => 32,
        1 | 4 | 11 | 13 | 24 | 26 => 64,
        5 | 25 | 27 => 128,
        _ => 1,
    }
}

impl Expression {
    pub(crate) const ONE: Self = Self(Node::Number(1));

    /// Its value for these arguments.
    pub fn evaluate(&self, parameters: &[Parameter], arguments: &[Argument<'_>]) -> i128 {
        self.0.evaluate(parameters, arguments)
    }

    /// Whether it looks at what any pointer points at.
    pub(crate) fn reads_memory(&self) -> bool {
        self.0.reads_memory()
    }
}

impl Node {
    fn evaluate(&self, parameters: &[Parameter], arguments: &[Argument<'_>]) -> i128 {
        let evaluate = |node: &Self| node.evaluate(parameters, arguments);
        let elements = |index: usize| integers(&parameters[index], arguments[index].bytes);
        match *self {
            Self::Number(number) => number,
            Self::Parameter(index) => match (&parameters[index].form, arguments[index].word) {
                (Form::Value(Element::Signed(_)), word) => word.cast_signed().into(),
                (Form::Value(_), word) => word.into(),
                (_, word) => (word != 0).into(),
            },
            Self::Field(object, field) => arguments[object].fields[field].into(),
            Self::Fold(fold, array) => fold(&mut elements(array)),
            Self::Span(dimensions, strides) => {
                let axes = elements(dimensions).zip(elements(strides));
                axes.fold(1, |len, (count, stride)| repeated(len, count, stride))
            }
            Self::Apply(apply, ref operands) => {
                let operand = |index: usize| operands.get(index).map_or(0, evaluate);
                apply(operand(0), operand(1), operand(2))
            }
            Self::Choose(ref parts) => {
                evaluate(&parts[if evaluate(&parts[0]) == 0 { 2 } else { 1 }])
            }
        }
    }

    fn reads_memory(&self) -> bool {
        match self {
            Self::Fold(..) | Self::Span(..) => true,
            Self::Apply(_, operands) => operands.iter().any(Self::reads_memory),
            Self::Choose(parts) => parts.iter().any(Self::reads_memory),
            _ => false,
        }
    }
}

/// The integers behind a pointer. An attribute's value is one, of whatever length it has.
fn integers(parameter: &Parameter, bytes: &[u8]) -> impl Iterator<Item = i128> {
    let size = match &parameter.form {
        Form::Pointer(pointer) => match pointer.target {
            Target::Fixed(element) => element.size(),
            Target::Selected(..) => bytes.len(),
        },
        _ => 0,
    };
    let size = size.clamp(1, 8);
    let integer = move |word| Element::Signed(size).extend(word).cast_signed().into();
    crate::words(bytes, size).map(integer)
}
