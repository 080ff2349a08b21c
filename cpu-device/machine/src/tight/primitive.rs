//! The operations that tight loops are made of.

/// What an action does to each lane if none of its operands is 64 bits wide. A predicate counts as
/// all ones or zero.
#[derive(Clone, Copy, PartialEq)]
pub enum Primitive {
    Copy,
    Add,
    Subtract,
    Multiply,
    MultiplyAdd,
    /// Three times the first operand, plus the second. Hosts add much faster than they multiply.
    TripleAdd,
    And,
    Or,
    Xor,
    ShiftLeft,
    ShiftRight,
    ShiftRightSigned,
    FloatAdd,
    FloatSubtract,
    FloatMultiply,
    FloatDivide,
    FloatMultiplyAdd,
    /// The first operand where the third has any of these bits, and the second elsewhere.
    Select(u32),
    /// Whether a test has this result.
    Compare(Test, bool),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Test {
    Equal,
    Less,
    LessSigned,
    FloatEqual,
    FloatLess,
    FloatLessOrEqual,
}

/// Code that is compiled once for each primitive, around that primitive's function.
pub trait Applier {
    fn binary(self, function: impl Fn(u32, u32) -> u32);
    fn ternary(self, function: impl Fn(u32, u32, u32) -> u32);
}

/// Code that is compiled once for each test.
pub trait Tester {
    fn test(self, holds: impl Fn(u32, u32) -> bool);
}

#[inline(always)]
fn float(bits: u32) -> f32 {
    f32::from_bits(bits)
}

impl Primitive {
    #[inline(always)]
    pub fn apply(self, to: impl Applier) {
        match self {
            Self::Copy => to.binary(|a, _| a),
            Self::Add => to.binary(u32::wrapping_add),
            Self::Subtract => to.binary(u32::wrapping_sub),
            Self::Multiply => to.binary(u32::wrapping_mul),
            Self::MultiplyAdd => to.ternary(|a, b, c| a.wrapping_mul(b).wrapping_add(c)),
            Self::TripleAdd => to.binary(|a, b| a.wrapping_mul(3).wrapping_add(b)),
            Self::And => to.binary(|a, b| a & b),
            Self::Or => to.binary(|a, b| a | b),
            Self::Xor => to.binary(|a, b| a ^ b),
            Self::ShiftLeft => to.binary(u32::unbounded_shl),
            Self::ShiftRight => to.binary(u32::unbounded_shr),
            Self::ShiftRightSigned => {
                to.binary(|a, b| (a.cast_signed() >> b.min(31)).cast_unsigned());
            }
            Self::FloatAdd => to.binary(|a, b| (float(a) + float(b)).to_bits()),
            Self::FloatSubtract => to.binary(|a, b| (float(a) - float(b)).to_bits()),
            Self::FloatMultiply => to.binary(|a, b| (float(a) * float(b)).to_bits()),
            Self::FloatDivide => to.binary(|a, b| (float(a) / float(b)).to_bits()),
            Self::FloatMultiplyAdd => to.ternary(
                #[inline(always)]
                |a, b, c| float(a).mul_add(float(b), float(c)).to_bits(),
            ),
            Self::Select(bits) => to.ternary(|a, b, c| if c & bits == 0 { b } else { a }),
            Self::Compare(test, when) => test.apply(Comparer { to, when }),
        }
    }
}

struct Comparer<A> {
    to: A,
    when: bool,
}

impl<A: Applier> Tester for Comparer<A> {
    #[inline(always)]
    fn test(self, holds: impl Fn(u32, u32) -> bool) {
        let flip = if self.when { 0 } else { u32::MAX };
        self.to
            .binary(|a, b| u32::from(holds(a, b)).wrapping_neg() ^ flip);
    }
}

impl Test {
    #[inline(always)]
    pub fn apply(self, to: impl Tester) {
        match self {
            Self::Equal => to.test(|a, b| a == b),
            Self::Less => to.test(|a, b| a < b),
            Self::LessSigned => to.test(|a, b| a.cast_signed() < b.cast_signed()),
            Self::FloatEqual => to.test(|a, b| float(a) == float(b)),
            Self::FloatLess => to.test(|a, b| float(a) < float(b)),
            Self::FloatLessOrEqual => to.test(|a, b| float(a) <= float(b)),
        }
    }
}
