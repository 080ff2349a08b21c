//! PTX's fundamental types and state spaces.

use crate::softfloat::{self, Format};

/// A fundamental type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Type {
    Pred,
    B8,
    B16,
    B32,
    B64,
    U8,
    U16,
    U32,
    U64,
    S8,
    S16,
    S32,
    S64,
    F16,
    F16x2,
    Bf16,
    Bf16x2,
    Tf32,
    F32,
    F64,
}

impl Type {
    pub fn from_name(name: &str) -> Option<Self> {
        Some(match name {
            "pred" => Self::Pred,
            "b8" => Self::B8,
            "b16" => Self::B16,
            "b32" => Self::B32,
            "b64" => Self::B64,
            "u8" => Self::U8,
            "u16" => Self::U16,
            "u32" => Self::U32,
            "u64" => Self::U64,
            "s8" => Self::S8,
            "s16" => Self::S16,
            "s32" => Self::S32,
            "s64" => Self::S64,
            "f16" => Self::F16,
            "f16x2" => Self::F16x2,
            "bf16" => Self::Bf16,
            "bf16x2" => Self::Bf16x2,
            "tf32" => Self::Tf32,
            "f32" => Self::F32,
            "f64" => Self::F64,
            _ => return None,
        })
    }

    pub fn bits(self) -> u32 {
        match self {
            Self::Pred => 1,
            Self::B8 | Self::U8 | Self::S8 => 8,
            Self::B16 | Self::U16 | Self::S16 | Self::F16 | Self::Bf16 => 16,
            Self::B64 | Self::U64 | Self::S64 | Self::F64 => 64,
            _ => 32,
        }
    }

    pub fn bytes(self) -> u32 {
        self.bits().div_ceil(8)
    }

    pub fn is_signed(self) -> bool {
        matches!(self, Self::S8 | Self::S16 | Self::S32 | Self::S64)
    }

    pub fn is_float(self) -> bool {
        self.format().is_some()
    }

    /// Whether it holds two 16-bit floats.
    pub fn is_pair(self) -> bool {
        matches!(self, Self::F16x2 | Self::Bf16x2)
    }

    /// The format of a float, or of each float of a pair.
    pub fn format(self) -> Option<Format> {
        match self {
            Self::F16 | Self::F16x2 => Some(softfloat::F16),
            Self::Bf16 | Self::Bf16x2 => Some(softfloat::BF16),
            Self::Tf32 => Some(softfloat::TF32),
            Self::F32 => Some(softfloat::F32),
            Self::F64 => Some(softfloat::F64),
            _ => None,
        }
    }

    pub fn class(self) -> Class {
        match self.bits() {
            1 => Class::Predicate,
            64 => Class::Wide,
            _ => Class::Narrow,
        }
    }

    /// Extends the type's bits of `value` to 64, by its signedness.
    pub fn extend(self, value: u64) -> u64 {
        let spare = 64 - self.bits();
        if self.is_signed() {
            ((value << spare).cast_signed() >> spare).cast_unsigned()
        } else {
            value << spare >> spare
        }
    }
}

/// How a register is stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Class {
    /// 32 bits a lane. The bits above a shorter type's are unspecified.
    #[default]
    Narrow,
    /// 64 bits a lane.
    Wide,
    /// One bit a lane.
    Predicate,
}

/// A state space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    Generic,
    Register,
    Global,
    Const,
    Shared,
    Local,
    Param,
}

impl Space {
    pub fn from_name(name: &str) -> Option<Self> {
        Some(match name {
            "reg" => Self::Register,
            "global" => Self::Global,
            "const" => Self::Const,
            "shared" | "shared::cta" => Self::Shared,
            "local" => Self::Local,
            "param" | "param::entry" | "param::func" => Self::Param,
            _ => return None,
        })
    }
}

/// The low half of a 64-bit value.
#[inline(always)]
pub const fn low(value: u64) -> u32 {
    (value & 0xffff_ffff) as u32
}

/// An index into one of the program's tables, whose lengths the limits keep far below 2^32.
#[inline(always)]
pub const fn index(position: usize) -> u32 {
    low(position as u64)
}
