//! The one rule for who fits on a GPU, by which the pool chooses and the node decides.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Share, Size};

/// Names a claim throughout the pool. Its holder makes it up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ClaimId(pub u64);

impl fmt::Display for ClaimId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:012x}", self.0)
    }
}

impl FromStr for ClaimId {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        u64::from_str_radix(text, 16).map(Self)
    }
}

/// What one tenant or several have of a GPU. It is stored in etcd, so fields are only added.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Booking {
    /// How many they are.
    #[serde(skip_serializing_if = "is_default")]
    pub holders: u32,
    /// Whether one has it to itself.
    #[serde(skip_serializing_if = "is_default")]
    pub exclusive: bool,
    /// Whether one shares it with no limit on its memory.
    #[serde(skip_serializing_if = "is_default")]
    pub unlimited: bool,
    /// The sum of the others' limits, in bytes.
    #[serde(skip_serializing_if = "is_default")]
    pub memory: u64,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Booking {
    /// One tenant, alone.
    pub const EXCLUSIVE: Self = Self {
        holders: 1,
        exclusive: true,
        unlimited: false,
        memory: 0,
    };

    /// One tenant that shares the GPU.
    pub fn shared(limit: Option<Size>) -> Self {
        Self {
            holders: 1,
            exclusive: false,
            unlimited: limit.is_none(),
            memory: limit.map_or(0, Size::bytes),
        }
    }

    /// One claim.
    pub fn of_claim(is_exclusive: bool, share: Share) -> Self {
        match is_exclusive {
            true => Self::EXCLUSIVE,
            false => Self::shared(share.memory),
        }
    }

    /// Whether it stands for nobody.
    pub fn is_empty(&self) -> bool {
        is_default(self)
    }

    /// Both together.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        Self {
            holders: self.holders.saturating_add(other.holders),
            exclusive: self.exclusive || other.exclusive,
            unlimited: self.unlimited || other.unlimited,
            memory: self.memory.saturating_add(other.memory),
        }
    }

    /// Whether a GPU with this much memory can give each all that it was promised. A tenant with no
    /// limit could take what another was promised, so such tenants share only with each other.
    pub fn fits(self, memory: u64) -> bool {
        let is_crowded = self.exclusive && self.holders > 1;
        let is_mixed = self.unlimited && self.memory > 0;
        !is_crowded && !is_mixed && self.memory <= memory
    }
}

impl fmt::Display for Booking {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let holders = self.holders;
        match self {
            Self { holders: 0, .. } => f.write_str("free"),
            Self {
                exclusive: true, ..
            } => f.write_str("exclusive"),
            Self {
                unlimited: true, ..
            } => write!(f, "shared by {holders}, with no limit"),
            Self { memory, .. } => write!(f, "shared by {holders}, with {}MiB", memory >> 20),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_those_whose_promises_can_all_be_kept_fit_together() {
        let sized = |text: &str| Booking::shared(text.parse().ok());
        let (alone, open) = (Booking::EXCLUSIVE, Booking::shared(None));
        for (first, second, fit) in [
            (Booking::default(), alone, true),
            (alone, alone, false),
            (alone, open, false),
            (alone, sized("1M"), false),
            (open, open, true),
            (open, sized("1M"), false),
            (sized("3G"), sized("1G"), true),
            (sized("3G"), sized("1025M"), false),
        ] {
            assert_eq!(first.and(second).fits(4 << 30), fit, "{first}; {second}");
            assert_eq!(second.and(first).fits(4 << 30), fit, "{second}; {first}");
        }
    }
}
