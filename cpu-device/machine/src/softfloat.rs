//! IEEE 754 arithmetic in any format and rounding mode, for what the host cannot do directly.
//!
//! Operations are exact, or keep so many bits, with the lowest marking what was lost, that
//! [`Format::encode`] rounds as if they were.

/// A binary interchange format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    exponent_bits: u32,
    fraction_bits: u32,
}

pub const F16: Format = Format {
    exponent_bits: 5,
    fraction_bits: 10,
};
pub const BF16: Format = Format {
    exponent_bits: 8,
    fraction_bits: 7,
};
/// In a register, these 19 bits are the top of a single-precision float.
pub const TF32: Format = Format {
    exponent_bits: 8,
    fraction_bits: 10,
};
pub const F32: Format = Format {
    exponent_bits: 8,
    fraction_bits: 23,
};
pub const F64: Format = Format {
    exponent_bits: 11,
    fraction_bits: 52,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    /// To the nearest, ties to even.
    Nearest,
    Zero,
    Down,
    Up,
}

#[derive(Clone, Copy, Debug)]
enum Magnitude {
    Nan,
    Infinite,
    Zero,
    /// A nonzero mantissa times two to a power.
    Finite(u128, i32),
}

use Magnitude::{Finite, Infinite, Nan, Zero};

/// A value that is not yet rounded.
#[derive(Clone, Copy, Debug)]
pub struct Number {
    negative: bool,
    magnitude: Magnitude,
}

/// Shifts a mantissa left until its top bit is bit 125, which leaves room for a carry.
fn normalize(mantissa: u128, exponent: i32) -> (u128, i32) {
    let shift = mantissa.leading_zeros() - 2;
    (mantissa << shift, exponent - shift.cast_signed())
}

/// Shifts right, setting the lowest bit if any set bit is lost.
fn shift_sticky(value: u128, shift: u32) -> u128 {
    let kept = value.unbounded_shr(shift);
    kept | u128::from(kept.unbounded_shl(shift) != value)
}

impl Format {
    pub fn sign(self) -> u64 {
        1 << (self.exponent_bits + self.fraction_bits)
    }

    pub fn infinity(self) -> u64 {
        ((1 << self.exponent_bits) - 1) << self.fraction_bits
    }

    /// The canonical NaN.
    pub fn nan(self) -> u64 {
        self.sign() - 1
    }

    pub fn one(self) -> u64 {
        ((1 << (self.exponent_bits - 1)) - 1) << self.fraction_bits
    }

    pub fn is_nan(self, bits: u64) -> bool {
        bits & (self.sign() - 1) > self.infinity()
    }

    /// Replaces a subnormal by a zero of its sign.
    pub fn flush(self, bits: u64) -> u64 {
        if bits & self.infinity() == 0 {
            bits & self.sign()
        } else {
            bits
        }
    }

    /// Clamps to [0, 1]; NaN becomes 0.
    pub fn saturate(self, bits: u64) -> u64 {
        if self.is_nan(bits) || bits & self.sign() != 0 {
            0
        } else {
            bits.min(self.one())
        }
    }

    /// Clamps negative values to 0.
    pub fn rectify(self, bits: u64) -> u64 {
        match bits {
            _ if self.is_nan(bits) => self.nan(),
            _ if bits & self.sign() != 0 => 0,
            _ => bits,
        }
    }

    /// The weight of a subnormal's lowest bit, as a power of two.
    fn least_exponent(self) -> i32 {
        2 - (1 << (self.exponent_bits - 1)) - self.fraction_bits.cast_signed()
    }

    pub fn decode(self, bits: u64) -> Number {
        let hidden = 1 << self.fraction_bits;
        let fraction = bits & (hidden - 1);
        let field = crate::types::low((bits & self.infinity()) >> self.fraction_bits).cast_signed();
        let magnitude = match (field, fraction) {
            _ if self.is_nan(bits) => Nan,
            _ if bits & self.infinity() == self.infinity() => Infinite,
            (0, 0) => Zero,
            (0, _) => Finite(fraction.into(), self.least_exponent()),
            _ => Finite(
                (fraction | hidden).into(),
                self.least_exponent() + field - 1,
            ),
        };
        Number {
            negative: bits & self.sign() != 0,
            magnitude,
        }
    }

    pub fn encode(self, number: Number, rounding: Rounding) -> u64 {
        let sign = if number.negative { self.sign() } else { 0 };
        let (mantissa, exponent) = match number.magnitude {
            Nan => return self.nan(),
            Infinite => return sign | self.infinity(),
            Zero => return sign,
            Finite(mantissa, exponent) => (mantissa, exponent),
        };
        let top = exponent + mantissa.ilog2().cast_signed();
        let unit = (top - self.fraction_bits.cast_signed()).max(self.least_exponent());
        // Two bits below the unit: a half, and whether there is anything less.
        let shift = unit - 2 - exponent;
        let scaled = match shift {
            0.. => shift_sticky(mantissa, shift.unsigned_abs()),
            _ => mantissa << shift.unsigned_abs(),
        };
        let (kept, rest) = (scaled >> 2, scaled & 3);
        let outward = match rounding {
            Rounding::Nearest => true,
            Rounding::Zero => false,
            Rounding::Down => number.negative,
            Rounding::Up => !number.negative,
        };
        let increment = match rounding {
            Rounding::Nearest => rest > 2 || (rest == 2 && kept & 1 == 1),
            _ => outward && rest != 0,
        };
        // The hidden bit, and any carry out of the fraction, add themselves to the exponent.
        let field = u128::from((unit - self.least_exponent()).unsigned_abs());
        let bits = (field << self.fraction_bits) + kept + u128::from(increment);
        let largest = self.infinity() - u64::from(!outward);
        sign | u64::try_from(bits).map_or(largest, |bits| bits.min(largest))
    }

    /// The nearest value of this format.
    pub fn round(self, value: f64) -> u64 {
        self.encode(F64.decode(value.to_bits()), Rounding::Nearest)
    }

    /// The value of `bits`, which a double holds exactly.
    pub fn value(self, bits: u64) -> f64 {
        f64::from_bits(F64.encode(self.decode(bits), Rounding::Nearest))
    }
}

impl Number {
    pub fn from_integer(value: i128) -> Self {
        let magnitude = if value == 0 {
            Zero
        } else {
            Finite(value.unsigned_abs(), 0)
        };
        Self {
            negative: value < 0,
            magnitude,
        }
    }

    pub fn negated(self) -> Self {
        Self {
            negative: !self.negative,
            ..self
        }
    }

    /// The sum of decoded values or their products. The rounding decides the sign of a zero.
    pub fn plus(self, other: Self, rounding: Rounding) -> Self {
        let opposed = self.negative != other.negative;
        let cancelled = Self {
            negative: rounding == Rounding::Down,
            magnitude: Zero,
        };
        let (a, b) = match (self.magnitude, other.magnitude) {
            (Infinite, Infinite) if opposed => {
                return Self {
                    magnitude: Nan,
                    ..self
                };
            }
            (Zero, Zero) if opposed => return cancelled,
            (_, Nan) => return other,
            (Nan | Infinite, _) | (_, Zero) => return self,
            (_, Infinite) | (Zero, _) => return other,
            (Finite(a, a_exponent), Finite(b, b_exponent)) => {
                (normalize(a, a_exponent), normalize(b, b_exponent))
            }
        };
        let (large, small, negative) = if (a.1, a.0) >= (b.1, b.0) {
            (a, b, self.negative)
        } else {
            (b, a, other.negative)
        };
        let aligned = shift_sticky(small.0, large.1.abs_diff(small.1));
        match if opposed {
            large.0 - aligned
        } else {
            large.0 + aligned
        } {
            0 => cancelled,
            sum => Self {
                negative,
                magnitude: Finite(sum, large.1),
            },
        }
    }

    /// The product of decoded values.
    pub fn times(self, other: Self) -> Self {
        let magnitude = match (self.magnitude, other.magnitude) {
            (Nan, _) | (_, Nan) | (Infinite, Zero) | (Zero, Infinite) => Nan,
            (Infinite, _) | (_, Infinite) => Infinite,
            (Zero, _) | (_, Zero) => Zero,
            (Finite(a, a_exponent), Finite(b, b_exponent)) => {
                Finite(a * b, a_exponent + b_exponent)
            }
        };
        Self {
            negative: self.negative != other.negative,
            magnitude,
        }
    }

    /// The quotient of decoded values.
    pub fn over(self, other: Self) -> Self {
        let magnitude = match (self.magnitude, other.magnitude) {
            (Nan, _) | (_, Nan) | (Infinite, Infinite) | (Zero, Zero) => Nan,
            (Infinite, _) | (_, Zero) => Infinite,
            (Zero, _) | (_, Infinite) => Zero,
            (Finite(a, a_exponent), Finite(b, b_exponent)) => {
                let (a, a_exponent) = normalize(a, a_exponent);
                Finite((a / b) | u128::from(a % b != 0), a_exponent - b_exponent)
            }
        };
        Self {
            negative: self.negative != other.negative,
            magnitude,
        }
    }

    /// The square root of a decoded value.
    pub fn root(self) -> Self {
        let magnitude = match self.magnitude {
            Zero => Zero,
            _ if self.negative => Nan,
            Finite(mantissa, exponent) => {
                let (mantissa, exponent) = normalize(mantissa, exponent);
                let square = mantissa << (exponent & 1);
                let root = square.isqrt();
                Finite(root | u128::from(root * root != square), exponent >> 1)
            }
            other => other,
        };
        Self { magnitude, ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Doubles from every binade, with short mantissas and near neighbours among them.
    fn samples() -> impl Iterator<Item = [f64; 3]> {
        let mut random = fastrand::Rng::with_seed(754);
        (0..100_000).map(move |_| {
            let near = random.u64(..);
            [(); 3].map(|()| {
                let bits = near ^ (random.u64(..) >> random.u32(..20));
                f64::from_bits(
                    (bits & u64::MAX << random.u32(..64)) ^ u64::from(random.bool()) << 63,
                )
            })
        })
    }

    fn assert_same(number: Number, host: f64, operands: [f64; 3]) {
        let ours = f64::from_bits(F64.encode(number, Rounding::Nearest));
        let same = ours.to_bits() == host.to_bits() || (ours.is_nan() && host.is_nan());
        assert!(same, "{ours:e} is not {host:e}, for {operands:?}");
    }

    #[test]
    fn rounding_to_nearest_agrees_with_the_host() {
        for operands @ [a, b, c] in samples() {
            let [x, y, z] = operands.map(|value| F64.decode(value.to_bits()));
            assert_same(x.plus(y, Rounding::Nearest), a + b, operands);
            assert_same(x.times(y), a * b, operands);
            assert_same(
                x.times(y).plus(z, Rounding::Nearest),
                a.mul_add(b, c),
                operands,
            );
            assert_same(x.over(y), a / b, operands);
            assert_same(x.root(), a.sqrt(), operands);
        }
    }

    #[test]
    fn directed_roundings_are_the_neighbours_of_the_exact_value() {
        for [exact, ..] in samples().filter(|[value, ..]| value.is_finite()) {
            let [down, up, zero] = [Rounding::Down, Rounding::Up, Rounding::Zero].map(|rounding| {
                f32::from_bits(crate::types::low(
                    F32.encode(F64.decode(exact.to_bits()), rounding),
                ))
            });
            assert!(
                f64::from(down) <= exact && exact < f64::from(down.next_up()),
                "{exact:e}"
            );
            assert!(
                f64::from(up) >= exact && exact > f64::from(up.next_down()),
                "{exact:e}"
            );
            assert_eq!(zero, if exact < 0.0 { up } else { down });
        }
    }
}
