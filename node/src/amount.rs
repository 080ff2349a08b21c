//! Sizes and weights, as people write them in flags and files.

use std::fmt;
use std::str::FromStr;

use serde::de::{self, Deserializer};
use serde::{Deserialize, Serialize, Serializer};

const MIB: u64 = 1 << 20;
const UNITS: [(&str, u64); 3] = [("T", MIB << 20), ("G", MIB << 10), ("M", MIB)];

/// Text that is not the amount that was needed.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadAmount {
    /// It is no [`Size`].
    #[error(
        "{0:?} is no size: write a number and a unit, like \"512M\", \"4G\" or \"4096 MiB\", for at least 1 MiB"
    )]
    Size(String),
    /// It is no whole number in the range.
    #[error("{0:?} does not fit here: write a whole number from 1 to {1}")]
    Count(String, u32),
}

/// A positive whole number of mebibytes. Every unit is a power of 1024.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(u64);

impl Size {
    /// The size in bytes.
    pub fn bytes(self) -> u64 {
        self.0
    }

    /// In whole MiB.
    pub fn mib(self) -> u64 {
        self.0 / MIB
    }

    fn read(text: &str) -> Option<Self> {
        let text = text.trim().to_ascii_uppercase();
        let text = text.strip_suffix('B').unwrap_or(&text);
        let text = text.strip_suffix('I').unwrap_or(text);
        let (number, unit) = UNITS
            .into_iter()
            .find_map(|(letter, unit)| Some((text.strip_suffix(letter)?.trim_end(), unit)))?;
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        // In 4.096M, the point may well part the thousands.
        if fraction.len() > 2 || !fraction.bytes().all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        let hundredths: u64 = format!("{fraction:0<2}").parse().ok()?;
        let bytes = whole.parse::<u64>().ok()?.checked_mul(unit)?;
        let bytes = bytes.checked_add(hundredths * unit / 100)?;
        (bytes >= MIB).then_some(Self(bytes - bytes % MIB))
    }
}

impl FromStr for Size {
    type Err = BadAmount;

    fn from_str(text: &str) -> Result<Self, BadAmount> {
        Self::read(text).ok_or_else(|| BadAmount::Size(text.to_owned()))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let exact = UNITS.iter().find(|(_, unit)| self.0.is_multiple_of(*unit));
        let (letter, unit) = exact.unwrap_or(&UNITS[2]);
        write!(f, "{}{letter}iB", self.0 / unit)
    }
}

/// A whole number from 1 to `MAX`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Count<const MAX: u32>(u32);

/// A tenant's claim on a GPU's time.
pub type Weight = Count<10_000>;
/// A number of processes that use CUDA at once.
pub type ClientCount = Count<1024>;

impl<const MAX: u32> Count<MAX> {
    /// The least count.
    pub const ONE: Self = Self(1);
    /// The greatest count.
    pub const MOST: Self = Self(MAX);

    /// The number.
    pub fn get(self) -> u32 {
        self.0
    }
}

impl<const MAX: u32> FromStr for Count<MAX> {
    type Err = BadAmount;

    fn from_str(text: &str) -> Result<Self, BadAmount> {
        match text.trim().parse() {
            Ok(count) if (1..=MAX).contains(&count) => Ok(Self(count)),
            _ => Err(BadAmount::Count(text.to_owned(), MAX)),
        }
    }
}

/// Reads a value that has a spelling in flags, whether a file gives it as text or as a number.
pub(crate) fn as_in_flags<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: FromStr<Err: fmt::Display>,
{
    struct Spelling;
    impl de::Visitor<'_> for Spelling {
        type Value = String;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("one number, or text in quotes")
        }

        fn visit_str<E>(self, text: &str) -> Result<String, E> {
            Ok(text.to_owned())
        }

        fn visit_i64<E>(self, number: i64) -> Result<String, E> {
            Ok(number.to_string())
        }

        fn visit_u64<E>(self, number: u64) -> Result<String, E> {
            Ok(number.to_string())
        }

        fn visit_f64<E>(self, number: f64) -> Result<String, E> {
            Ok(format!("{number:?}"))
        }
    }
    let text = deserializer.deserialize_any(Spelling)?;
    text.parse().map_err(de::Error::custom)
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        as_in_flags(deserializer)
    }
}

impl<'de, const MAX: u32> Deserialize<'de> for Count<MAX> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        as_in_flags(deserializer)
    }
}

impl Serialize for Size {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_read_in_every_usual_spelling() {
        for text in [
            "4G",
            "4g",
            "4GiB",
            "4GB",
            "4Gi",
            "4096 MiB",
            " 4096M ",
            "4\u{a0}GiB",
            "4.0G",
        ] {
            assert_eq!(text.parse(), Ok(Size(4 << 30)), "{text}");
        }
        assert_eq!("1.5G".parse::<Size>().unwrap().mib(), 1536);
        assert_eq!(Size(1536 << 20).to_string(), "1536MiB");
    }

    #[test]
    fn a_size_needs_a_unit_and_must_fit() {
        for text in [
            "",
            "4",
            "0G",
            "G",
            "-1G",
            "1,5G",
            "4.096M",
            "0.5M",
            "1.+5G",
            "4G,share=off",
            "99999999T",
        ] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }
}
