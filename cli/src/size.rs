//! Amounts of memory on the command line.

use std::str::FromStr;

const MIB: u64 = 1 << 20;

/// A positive whole number of mebibytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(u64);

impl Size {
    pub fn bytes(self) -> u64 {
        self.0
    }

    /// As QEMU spells it.
    pub fn for_qemu(self) -> String {
        format!("{}M", self.0 / MIB)
    }
}

impl FromStr for Size {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let units = [('M', MIB), ('G', MIB << 10), ('T', MIB << 20)];
        let text = text.strip_suffix("iB").unwrap_or(text);
        let bytes = units.into_iter().find_map(|(letter, unit)| {
            text.strip_suffix([letter, letter.to_ascii_lowercase()])?
                .parse::<u64>()
                .ok()?
                .checked_mul(unit)
        });
        bytes
            .filter(|&bytes| bytes > 0)
            .map(Self)
            .ok_or("write a size like 512M, 4G or 4GiB")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_needs_a_unit_and_must_fit() {
        assert_eq!("512M".parse(), Ok(Size(512 << 20)));
        assert_eq!("4GiB".parse::<Size>().unwrap().for_qemu(), "4096M");
        for text in [
            "",
            "4",
            "0G",
            "G",
            "-1G",
            "1.5G",
            "4G,share=off",
            "99999999T",
        ] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }
}
