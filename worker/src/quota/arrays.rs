//! How much memory an array takes. What the driver adds for alignment, the node measures.

use margay_abi::flags::array::{CUBEMAP, DEFERRED_MAPPING, LAYERED, SPARSE};
use margay_abi::{Array3DDescriptor, ArrayFormat as F};

/// The size of an element, unless the format is compressed, planar or packed.
pub fn element_bytes(shape: &Array3DDescriptor) -> Option<usize> {
    let channels = shape.channels as usize;
    Some(match shape.format {
        F::UNSIGNED_INT8 | F::SIGNED_INT8 => channels,
        F::UNSIGNED_INT16 | F::SIGNED_INT16 | F::HALF => 2 * channels,
        F::UNSIGNED_INT32 | F::SIGNED_INT32 | F::FLOAT => 4 * channels,
        F::UNORM_INT8X1 | F::SNORM_INT8X1 => 1,
        F::UNORM_INT8X2 | F::SNORM_INT8X2 | F::UNORM_INT16X1 | F::SNORM_INT16X1 => 2,
        F::UNORM_INT8X4 | F::SNORM_INT8X4 | F::UNORM_INT16X2 | F::SNORM_INT16X2 => 4,
        F::UNORM_INT_101010_2 => 4,
        F::UNORM_INT16X4 | F::SNORM_INT16X4 => 8,
        _ => return None,
    })
}

/// Whether it has memory of its own, and not only what is mapped into it later.
pub fn is_backed(shape: &Array3DDescriptor) -> bool {
    shape.flags & (SPARSE | DEFERRED_MAPPING) == 0
}

/// The size of an array with that many levels. Other formats count as one byte an element.
pub fn bytes(shape: &Array3DDescriptor, levels: u32) -> u64 {
    let shrinks_in_depth = shape.flags & (LAYERED | CUBEMAP) == 0;
    let level = |level: u32| {
        let depth = shape.depth >> if shrinks_in_depth { level } else { 0 };
        let factors = [
            shape.width >> level,
            shape.height >> level,
            depth,
            element_bytes(shape).unwrap_or(1),
        ];
        factors
            .into_iter()
            .map(|factor| factor.max(1) as u64)
            .fold(1, u64::saturating_mul)
    };
    match is_backed(shape) {
        true => (0..levels.clamp(1, usize::BITS))
            .map(level)
            .fold(0, u64::saturating_add),
        false => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn levels_halve_all_but_the_layers() {
        let shape = Array3DDescriptor {
            width: 4,
            height: 4,
            depth: 4,
            format: F::FLOAT,
            channels: 2,
            ..Array3DDescriptor::default()
        };
        assert_eq!(bytes(&shape, 3), 8 * (64 + 8 + 1));
        assert_eq!(
            bytes(
                &Array3DDescriptor {
                    flags: LAYERED,
                    ..shape
                },
                3
            ),
            8 * 4 * (16 + 4 + 1)
        );
        assert_eq!(
            bytes(
                &Array3DDescriptor {
                    width: usize::MAX,
                    ..shape
                },
                u32::MAX
            ),
            u64::MAX
        );
    }
}
