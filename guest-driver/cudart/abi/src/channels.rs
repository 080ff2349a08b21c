//! Element formats: the runtime's bits per channel, and the driver's format and channel count.

use margay_abi::{ArrayFormat, Result};

use crate::codes::INVALID_CHANNEL_DESCRIPTOR;
use crate::types::{ChannelFormat, ChannelKind};

/// The formats that can have 1, 2 or 4 channels, with the bits in each.
const PLAIN: [(ChannelKind, i32, ArrayFormat); 8] = [
    (ChannelKind::Unsigned, 8, ArrayFormat::UNSIGNED_INT8),
    (ChannelKind::Unsigned, 16, ArrayFormat::UNSIGNED_INT16),
    (ChannelKind::Unsigned, 32, ArrayFormat::UNSIGNED_INT32),
    (ChannelKind::Signed, 8, ArrayFormat::SIGNED_INT8),
    (ChannelKind::Signed, 16, ArrayFormat::SIGNED_INT16),
    (ChannelKind::Signed, 32, ArrayFormat::SIGNED_INT32),
    (ChannelKind::Float, 16, ArrayFormat::HALF),
    (ChannelKind::Float, 32, ArrayFormat::FLOAT),
];

macro_rules! formats {
    ($($kind:ident $bits:tt = $format:ident,)*) => {
        &[$((ChannelKind::$kind, &$bits, ArrayFormat::$format)),*]
    };
}

/// The formats that fix their channels, and whose elements lie one after another.
const NORMALIZED: &[(ChannelKind, &[i32], ArrayFormat)] = formats! {
    UnsignedNormalized8X1 [8] = UNORM_INT8X1,
    UnsignedNormalized8X2 [8; 2] = UNORM_INT8X2,
    UnsignedNormalized8X4 [8; 4] = UNORM_INT8X4,
    UnsignedNormalized16X1 [16] = UNORM_INT16X1,
    UnsignedNormalized16X2 [16; 2] = UNORM_INT16X2,
    UnsignedNormalized16X4 [16; 4] = UNORM_INT16X4,
    SignedNormalized8X1 [8] = SNORM_INT8X1,
    SignedNormalized8X2 [8; 2] = SNORM_INT8X2,
    SignedNormalized8X4 [8; 4] = SNORM_INT8X4,
    SignedNormalized16X1 [16] = SNORM_INT16X1,
    SignedNormalized16X2 [16; 2] = SNORM_INT16X2,
    SignedNormalized16X4 [16; 4] = SNORM_INT16X4,
    UnsignedNormalized1010102 [10, 10, 10, 2] = UNORM_INT_101010_2,
};

/// The formats that are stored in planes or compressed blocks.
const ENCODED: &[(ChannelKind, &[i32], ArrayFormat)] = formats! {
    NV12 [8; 3] = NV12,
    UnsignedBlockCompressed1 [8; 4] = BC1_UNORM,
    UnsignedBlockCompressed1SRGB [8; 4] = BC1_UNORM_SRGB,
    UnsignedBlockCompressed2 [8; 4] = BC2_UNORM,
    UnsignedBlockCompressed2SRGB [8; 4] = BC2_UNORM_SRGB,
    UnsignedBlockCompressed3 [8; 4] = BC3_UNORM,
    UnsignedBlockCompressed3SRGB [8; 4] = BC3_UNORM_SRGB,
    UnsignedBlockCompressed4 [8] = BC4_UNORM,
    SignedBlockCompressed4 [8] = BC4_SNORM,
    UnsignedBlockCompressed5 [8; 2] = BC5_UNORM,
    SignedBlockCompressed5 [8; 2] = BC5_SNORM,
    UnsignedBlockCompressed6H [16; 3] = BC6H_UF16,
    SignedBlockCompressed6H [16; 3] = BC6H_SF16,
    UnsignedBlockCompressed7 [8; 4] = BC7_UNORM,
    UnsignedBlockCompressed7SRGB [8; 4] = BC7_UNORM_SRGB,
};

/// Every format that the runtime can describe, with the driver's format and channel count.
fn all() -> impl Iterator<Item = (ChannelFormat, (ArrayFormat, u32))> {
    let describe = |kind, bits: &[i32], format| {
        let [x, y, z, w] = std::array::from_fn(|index| bits.get(index).copied().unwrap_or(0));
        let count = bits.iter().map(|_| 1).sum();
        (ChannelFormat { x, y, z, w, kind }, (format, count))
    };
    let plain = PLAIN.into_iter().flat_map(move |(kind, bits, format)| {
        [1, 2, 4].map(|count| describe(kind, &[bits; 4][..count], format))
    });
    let fixed = NORMALIZED.iter().chain(ENCODED);
    plain.chain(fixed.map(move |&(kind, bits, format)| describe(kind, bits, format)))
}

impl ChannelFormat {
    /// The description of the driver's format and channel count.
    pub fn from_driver(format: ArrayFormat, channels: u32) -> Result<Self> {
        let found = all().find(|(_, drivers)| *drivers == (format, channels));
        found
            .map(|(ours, _)| ours)
            .ok_or(INVALID_CHANNEL_DESCRIPTOR)
    }

    /// The driver's format and channel count.
    pub fn to_driver(self) -> Result<(ArrayFormat, u32)> {
        let found = all().find(|(ours, _)| *ours == self);
        found
            .map(|(_, drivers)| drivers)
            .ok_or(INVALID_CHANNEL_DESCRIPTOR)
    }

    /// The bytes in an element, unless the format is planar or compressed.
    pub fn element_len(self) -> Option<usize> {
        let is_encoded = ENCODED.iter().any(|(kind, ..)| *kind == self.kind);
        let bits = self.x + self.y + self.z + self.w;
        usize::try_from(bits / 8).ok().filter(|_| !is_encoded)
    }

    /// Whether the channels hold integers that a texture can give as they are.
    pub fn is_integer(self) -> bool {
        matches!(self.kind, ChannelKind::Signed | ChannelKind::Unsigned)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_format_converts_both_ways() {
        for (ours, (format, channels)) in all() {
            assert_eq!(ours.to_driver(), Ok((format, channels)));
            assert_eq!(ChannelFormat::from_driver(format, channels), Ok(ours));
        }
    }

    #[test]
    fn gaps_mixed_widths_and_three_channels_are_refused() {
        for [x, y, z, w] in [
            [8, 0, 8, 0],
            [8, 16, 0, 0],
            [8, 8, 8, 0],
            [0; 4],
            [64, 0, 0, 0],
        ] {
            let kind = ChannelKind::Unsigned;
            assert_eq!(
                ChannelFormat { x, y, z, w, kind }.to_driver(),
                Err(INVALID_CHANNEL_DESCRIPTOR)
            );
        }
    }
}
