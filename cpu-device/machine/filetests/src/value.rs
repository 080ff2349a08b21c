//! Values as files spell them.

use crate::{Result, syntax};

/// The type of a value. Floats of 16 bits are written as bits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Predicate,
    /// An integer of this many bytes.
    Integer(usize),
    Single,
    Double,
}

#[derive(Clone, Copy)]
pub enum Expected {
    Bits(u64),
    /// A float within a distance of a value.
    Near(f64, f64),
    AnyNan,
    Anything,
}

impl Kind {
    pub fn parse(name: &str) -> Result<Self> {
        Ok(match name.split_at_checked(1) {
            _ if name == "pred" => Self::Predicate,
            Some(("f", "32")) => Self::Single,
            Some(("f", "64")) => Self::Double,
            Some(("b" | "u" | "s", "8")) => Self::Integer(1),
            Some(("b" | "u" | "s", "16")) => Self::Integer(2),
            Some(("b" | "u" | "s", "32")) => Self::Integer(4),
            Some(("b" | "u" | "s", "64")) => Self::Integer(8),
            _ => return Err(syntax(name)),
        })
    }

    pub fn bytes(self) -> usize {
        match self {
            Self::Integer(bytes) => bytes,
            Self::Predicate | Self::Single => 4,
            Self::Double => 8,
        }
    }

    pub fn truncate(self, bits: u64) -> u64 {
        self.decode(&bits.to_le_bytes())
    }

    pub fn decode(self, bytes: &[u8]) -> u64 {
        bytes[..self.bytes()]
            .iter()
            .rev()
            .fold(0, |bits, &byte| bits << 8 | u64::from(byte))
    }

    fn float(self, bits: u64) -> f64 {
        match u32::try_from(bits) {
            Ok(bits) if self == Self::Single => f32::from_bits(bits).into(),
            _ => f64::from_bits(bits),
        }
    }

    /// The bits of a number. Hexadecimal gives the bits themselves, whatever the type.
    pub fn bits(self, text: &str) -> Result<u64> {
        let bits = match (text.strip_prefix("0x"), self) {
            (Some(digits), _) => u64::from_str_radix(digits, 16).ok(),
            (_, Self::Single) => text.parse().ok().map(|value: f32| value.to_bits().into()),
            (_, Self::Double) => text.parse().ok().map(f64::to_bits),
            _ => text
                .parse()
                .or_else(|_| text.parse().map(i64::cast_unsigned))
                .ok(),
        };
        bits.map(|bits| self.truncate(bits))
            .ok_or_else(|| syntax(text))
    }

    pub fn show(self, bits: u64) -> String {
        match self {
            Self::Single | Self::Double => format!("{:e} ({bits:#x})", self.float(bits)),
            _ => format!("{bits} ({bits:#x})"),
        }
    }
}

impl Expected {
    pub fn parse(kind: Kind, text: &str) -> Result<Self> {
        let number = |text: &str| text.parse().map_err(|_| syntax(text));
        Ok(match (text, text.split_once('~')) {
            ("_", _) => Self::Anything,
            ("nan", _) => Self::AnyNan,
            (_, Some((value, distance))) => Self::Near(number(value)?, number(distance)?),
            _ => Self::Bits(kind.bits(text)?),
        })
    }

    pub fn admits(self, kind: Kind, actual: u64) -> bool {
        match self {
            Self::Bits(bits) => bits == actual,
            Self::Near(value, distance) => (kind.float(actual) - value).abs() <= distance,
            Self::AnyNan => kind.float(actual).is_nan(),
            Self::Anything => true,
        }
    }

    pub fn show(self, kind: Kind) -> String {
        match self {
            Self::Bits(bits) => kind.show(bits),
            Self::Near(value, distance) => format!("{value:e} within {distance:e}"),
            Self::AnyNan => "a NaN".into(),
            Self::Anything => "anything".into(),
        }
    }
}

/// Writes out a list's ranges (`0..8`, `8..0:-2`) and repetitions (`7*3`, `0..4*2`, `1,2*8`).
pub fn expand(list: &str) -> Result<Vec<String>> {
    let mut values = Vec::new();
    for term in list.split_whitespace() {
        let (group, times) = term.split_once('*').unwrap_or((term, "1"));
        let integer = |text: &str| text.parse::<i64>().map_err(|_| syntax(term));
        for item in (0..integer(times)?).flat_map(|_| group.split(',')) {
            let Some((start, rest)) = item.split_once("..") else {
                values.push(item.into());
                continue;
            };
            let (end, step) = rest.split_once(':').unwrap_or((rest, "1"));
            let (start, end, step) = (integer(start)?, integer(end)?, integer(step)?);
            let range = (0..)
                .map(|n| start + n * step)
                .take_while(|value| (end - value) * step > 0);
            values.extend(range.map(|value| value.to_string()));
        }
    }
    Ok(values)
}
