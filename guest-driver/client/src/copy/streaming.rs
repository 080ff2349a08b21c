//! A copy that writes past the caches, for a destination that is too large to stay in them.
//!
//! `memcpy` does this for itself when it is given all the bytes at once. Given pieces, it first
//! reads each line of the destination, which halves its speed.

/// Copies shorter than this may still be in a cache when the program reads them.
pub const SHORTEST: usize = 16 << 20;

/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[cfg(target_arch = "x86_64")]
pub unsafe fn copy(source: *const u8, destination: *mut u8, len: usize) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
    const LINE: usize = 64;
    // A load waits for a store just before it with the same offset in a page, and a large `malloc`
    // lies 16 bytes into its page. So two lines are loaded whole before either is stored.
    const BLOCK: usize = 2 * LINE;
    const VECTORS: usize = BLOCK / size_of::<__m128i>();

    let start = destination.align_offset(LINE).min(len);
    let end = len - (len - start) % BLOCK;
    // SAFETY: the three parts make up the caller's ranges, each store is aligned, and the fence
    // comes before anything else can touch what was stored.
    unsafe {
        destination.copy_from_nonoverlapping(source, start);
        for block in (start..end).step_by(BLOCK) {
            let from = source.add(block).cast::<__m128i>();
            let to = destination.add(block).cast::<__m128i>();
            let loaded: [_; VECTORS] = std::array::from_fn(|at| _mm_loadu_si128(from.add(at)));
            for (at, bytes) in loaded.into_iter().enumerate() {
                _mm_stream_si128(to.add(at), bytes);
            }
        }
        _mm_sfence();
        (destination.add(end)).copy_from_nonoverlapping(source.add(end), len - end);
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub use std::ptr::copy_nonoverlapping as copy;

#[cfg(test)]
mod tests {
    #[test]
    fn just_the_bytes_arrive_at_any_alignment() {
        let source: Vec<u8> = (1..=255).collect();
        for (offset, len) in
            (0..70).flat_map(|offset| [0, 1, 127, 128, 200].map(|len| (offset, len)))
        {
            let (mut copied, mut expected) = ([0; 300], [0; 300]);
            expected[offset..][..len].copy_from_slice(&source[3..][..len]);
            // SAFETY: both ranges are inside their buffers.
            unsafe { super::copy(source[3..].as_ptr(), copied[offset..].as_mut_ptr(), len) };
            assert_eq!(copied, expected);
        }
    }
}
