//! The meaning of `CUDA_VISIBLE_DEVICES`.

use std::fmt;
use std::num::ParseIntError;
use std::str::FromStr;

use crate::Uuid;

/// The variable's name.
pub const VARIABLE: &str = "CUDA_VISIBLE_DEVICES";

/// The positions in `devices` that the variable's value selects, in its order.
///
/// Entries are indices or unique prefixes of `GPU-` UUIDs. The first invalid one ends the list,
/// and a device named twice voids it.
pub fn select(value: Option<&str>, devices: &[Uuid]) -> Vec<usize> {
    let Some(value) = value else {
        return (0..devices.len()).collect();
    };
    let mut selected = Vec::new();
    for position in value
        .split(',')
        .map_while(|entry| find(entry.trim(), devices))
    {
        if selected.contains(&position) {
            return Vec::new();
        }
        selected.push(position);
    }
    selected
}

/// The position of the one device that an index or a UUID's prefix names.
pub fn find(entry: &str, devices: &[Uuid]) -> Option<usize> {
    if !entry.starts_with("GPU-") {
        return entry.parse().ok().filter(|&index| index < devices.len());
    }
    let mut matches = (0..devices.len()).filter(|&at| devices[at].to_string().starts_with(entry));
    matches.next().filter(|_| matches.next().is_none())
}

impl fmt::Display for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("GPU")?;
        for (index, byte) in self.bytes.iter().enumerate() {
            let dash = if matches!(index, 0 | 4 | 6 | 8 | 10) {
                "-"
            } else {
                ""
            };
            write!(f, "{dash}{byte:02x}")?;
        }
        Ok(())
    }
}

impl FromStr for Uuid {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, ParseIntError> {
        let digits = text.trim_start_matches("GPU").replace('-', "");
        u128::from_str_radix(&digits, 16).map(|value| Self {
            bytes: value.to_be_bytes(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_selects_its_devices() {
        let devices = [0xa1, 0xa2, 0xb3].map(|byte| Uuid { bytes: [byte; 16] });
        assert_eq!(select(None, &devices), [0, 1, 2]);
        for (value, expected) in [
            ("", &[][..]),
            ("2, 0", &[2, 0]),
            ("1,-1,0", &[1]),
            ("0,3,1", &[0]),
            ("0-1", &[]),
            ("1,1", &[]),
            ("GPU-b,0", &[2, 0]),
            ("GPU-a", &[]),
            ("GPU-a2a2a2a2-a2a2-a2a2-a2a2-a2a2a2a2a2a2", &[1]),
        ] {
            assert_eq!(select(Some(value), &devices), expected, "{value:?}");
        }
    }
}
