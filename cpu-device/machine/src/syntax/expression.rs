//! Constant expressions, operands and initializers.

use super::lexer::{Lexer, Token};
use super::{Initial, Literal, Operand};
use crate::LoadErrorKind::Invalid;
use crate::error::Checked;
use crate::limits::WARP_SIZE;
use crate::types::low;

/// Binary operators, loosest first.
const PRECEDENCE: [&[&str]; 10] = [
    &["||"],
    &["&&"],
    &["|"],
    &["^"],
    &["&"],
    &["==", "!="],
    &["<", "<=", ">", ">="],
    &["<<", ">>"],
    &["+", "-"],
    &["*", "/", "%"],
];

fn evaluate(operator: &str, a: i64, b: i64) -> Option<i64> {
    Some(match operator {
        "||" => (a != 0 || b != 0).into(),
        "&&" => (a != 0 && b != 0).into(),
        "|" => a | b,
        "^" => a ^ b,
        "&" => a & b,
        "==" => (a == b).into(),
        "!=" => (a != b).into(),
        "<" => (a < b).into(),
        "<=" => (a <= b).into(),
        ">" => (a > b).into(),
        ">=" => (a >= b).into(),
        "<<" => a.checked_shl(b.try_into().ok()?)?,
        ">>" => a.checked_shr(b.try_into().ok()?)?,
        "+" => a.wrapping_add(b),
        "-" => a.wrapping_sub(b),
        "*" => a.wrapping_mul(b),
        "/" => a.checked_div(b)?,
        _ => a
            .cast_unsigned()
            .checked_rem(b.cast_unsigned())?
            .cast_signed(),
    })
}

impl<'a> Lexer<'a> {
    /// An integer expression.
    pub fn integer(&mut self) -> Checked<u64> {
        match self.expression(0)? {
            Literal::Integer(value) => Ok(value),
            _ => Err(Invalid.at(self.line, "expected an integer, found a float")),
        }
    }

    /// A plain number below 2^32.
    pub fn count(&mut self) -> Checked<u32> {
        match self.token {
            Token::Number(Literal::Integer(value)) if value >> 32 == 0 => {
                self.advance()?;
                Ok(low(value))
            }
            _ => Err(self.expected("an integer of 32 bits")),
        }
    }

    fn expression(&mut self, loosest: usize) -> Checked<Literal> {
        let first = self.term()?;
        self.continue_expression(first, loosest)
    }

    fn continue_expression(&mut self, mut left: Literal, loosest: usize) -> Checked<Literal> {
        while let Token::Mark(operator) = self.token
            && let Some(level) = PRECEDENCE
                .iter()
                .position(|level| level.contains(&operator))
            && level >= loosest
        {
            self.advance()?;
            let value = match (left, self.expression(level + 1)?) {
                (Literal::Integer(a), Literal::Integer(b)) => {
                    evaluate(operator, a.cast_signed(), b.cast_signed())
                }
                _ => None,
            };
            let problem = || Invalid.at(self.line, format!("bad operands for `{operator}`"));
            left = Literal::Integer(value.ok_or_else(problem)?.cast_unsigned());
        }
        Ok(left)
    }

    fn term(&mut self) -> Checked<Literal> {
        let literal = match self.token {
            Token::Number(literal) => literal,
            Token::Word("WARP_SZ") => Literal::Integer(WARP_SIZE.into()),
            Token::Mark("(") => {
                self.advance()?;
                let inner = self.nested(|lexer| lexer.expression(0))?;
                return self.expect(")").map(|()| inner);
            }
            Token::Mark(sign @ ("+" | "-" | "~" | "!")) => {
                self.advance()?;
                return Ok(match (sign, self.nested(Self::term)?) {
                    ("+", value) => value,
                    ("-", Literal::Integer(value)) => Literal::Integer(value.wrapping_neg()),
                    ("-", Literal::Single(bits)) => Literal::Single(bits ^ 1 << 31),
                    ("-", Literal::Double(bits)) => Literal::Double(bits ^ 1 << 63),
                    ("~", Literal::Integer(value)) => Literal::Integer(!value),
                    ("!", Literal::Integer(value)) => Literal::Integer((value == 0).into()),
                    _ => return Err(Invalid.at(self.line, format!("`{sign}` needs an integer"))),
                });
            }
            _ => return Err(self.expected("an operand")),
        };
        self.advance()?;
        Ok(literal)
    }

    /// The `+4` or `-4` that may follow a name.
    fn offset(&mut self) -> Checked<u64> {
        if self.at("+") || self.at("-") {
            self.integer()
        } else {
            Ok(0)
        }
    }

    pub fn operand(&mut self, in_call: bool) -> Checked<Operand<'a>> {
        let first = self.single_operand(in_call)?;
        if !self.accept("|")? {
            return Ok(first);
        }
        Ok(Operand::Pair(Box::new([
            first,
            self.single_operand(false)?,
        ])))
    }

    pub fn single_operand(&mut self, in_call: bool) -> Checked<Operand<'a>> {
        let inner = |lexer: &mut Self| lexer.single_operand(false);
        if self.accept("[")? {
            return self.list("]", inner).map(Operand::Address);
        }
        if self.accept("{")? {
            return self.list("}", inner).map(Operand::Vector);
        }
        if in_call && self.accept("(")? {
            return self.list(")", inner).map(Operand::List);
        }
        if self.accept("!")? {
            return self.word().map(Operand::Not);
        }
        match self.token {
            Token::Word("_") => self.advance().map(|()| Operand::Sink),
            Token::Word(name) if name != "WARP_SZ" => {
                self.advance()?;
                Ok(Operand::Name(name, self.offset()?))
            }
            _ => self.expression(0).map(Operand::Literal),
        }
    }

    /// One element of an initializer.
    pub fn initial(&mut self) -> Checked<Initial<'a>> {
        if let Token::Word(word) = self.token
            && word != "WARP_SZ"
        {
            self.advance()?;
            let mut name = word;
            // Global and constant addresses are generic already.
            if word == "generic" && self.accept("(")? {
                name = self.word()?;
                self.expect(")")?;
            }
            return Ok(Initial::Address {
                name,
                offset: self.offset()?,
                shift: 0,
            });
        }
        let first = self.term()?;
        let (Literal::Integer(mask), true) = (first, self.accept("(")?) else {
            return self.continue_expression(first, 0).map(Initial::Literal);
        };
        let shift = mask.trailing_zeros() % 64;
        let selected = match self.nested(Self::initial)? {
            _ if mask >> shift != 0xff => return Err(Invalid.at(self.line, "bad byte mask")),
            Initial::Address { name, offset, .. } => Initial::Address {
                name,
                offset,
                shift,
            },
            Initial::Literal(Literal::Integer(value)) => {
                Initial::Literal(Literal::Integer((value & mask) >> shift))
            }
            Initial::Literal(_) => return Err(Invalid.at(self.line, "a float cannot be masked")),
        };
        self.expect(")").map(|()| selected)
    }
}
