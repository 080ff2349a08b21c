//! Keeps two copies of some memory in step, while both may be written.
//!
//! Each side has a twin: what both last agreed on. What differs from the twin is that side's own
//! change. Only changed bytes are written to the other copy, whose neighbours may be changing.

use margay_abi::HostPtr;

use crate::codec::{Malformed, Reader, Writer};

/// Compared at a time, so that unchanged memory goes at the speed of `memcmp`.
const STRIDE: usize = 256;
const WORD: usize = size_of::<u64>();
const TOP_BITS: u64 = u64::from_ne_bytes([0x80; WORD]);

/// How much memory is best compared in one step: a copy of it stays in the processor's cache.
pub const CHUNK_LEN: usize = 32 << 10;
/// A list of runs is sent once it is this long.
pub const BATCH_LEN: usize = 4 << 20;

/// Writes each byte of `new` that differs from `old` at its offset from `destination`.
///
/// # Safety
/// Each such byte must be writable.
pub unsafe fn write_changes(new: &[u8], old: &[u8], destination: HostPtr) {
    let ((new_words, new_rest), (old_words, old_rest)) = (new.as_chunks(), old.as_chunks());
    let mut place = destination.cast::<u8>();
    for (new, old) in new_words.iter().zip(old_words) {
        let mut changed = changed_bytes(new, old);
        if changed == TOP_BITS {
            // SAFETY: passed on to the caller.
            unsafe { place.cast::<[u8; WORD]>().write_unaligned(*new) };
        } else {
            while changed != 0 {
                let at = changed.trailing_zeros() as usize / 8;
                // SAFETY: passed on to the caller.
                unsafe { place.wrapping_add(at).write_volatile(new[at]) };
                changed &= changed - 1;
            }
        }
        place = place.wrapping_add(WORD);
    }
    for (at, (new, old)) in new_rest.iter().zip(old_rest).enumerate() {
        if new != old {
            // SAFETY: passed on to the caller.
            unsafe { place.wrapping_add(at).write_volatile(*new) };
        }
    }
}

/// The top bit of each byte in which two words differ.
fn changed_bytes(new: &[u8; WORD], old: &[u8; WORD]) -> u64 {
    let difference = u64::from_le_bytes(*new) ^ u64::from_le_bytes(*old);
    // Any of a byte's low seven bits carries into its top one, and no further.
    (((difference & !TOP_BITS) + !TOP_BITS) | difference) & TOP_BITS
}

/// Appends to `runs` the parts of `now` that differ from `twin`, and makes `twin` equal to it.
/// Both stand for the memory at `address`.
///
/// A run is an address and a list of bytes. Some may be unchanged, as the other side's twin shows.
pub fn record(runs: &mut Vec<u8>, address: u64, now: &[u8], twin: &mut [u8]) {
    if now == twin {
        return;
    }
    let mut strides = now.chunks(STRIDE).zip(twin.chunks(STRIDE));
    let mut start = 0;
    while let Some(same) = strides.position(|(now, twin)| now != twin) {
        let changed = 1
            + (strides.by_ref())
                .take_while(|(now, twin)| now != twin)
                .count();
        start += same * STRIDE;
        runs.put(address + start as u64);
        runs.put_list(&now[start..now.len().min(start + changed * STRIDE)]);
        // The stride that ended the run has been passed too.
        start += (changed + 1) * STRIDE;
    }
    twin.copy_from_slice(now);
}

/// The address and the bytes of each run that [`record`] made. Stop at the first error.
pub fn runs(runs: &[u8]) -> impl Iterator<Item = Result<(u64, &[u8]), Malformed>> {
    let mut reader = Reader::new(runs);
    std::iter::from_fn(move || {
        (reader.finish().is_err()).then(|| Ok((reader.get()?, reader.bytes()?)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_sides_changes_survive() {
        let old = [0; 600];
        let (mut new, mut other) = (old, old);
        (new[0], new[599], other[1], other[598]) = (1, 2, 3, 4);
        new[8..16].fill(5);
        // SAFETY: `other` is as long as `new`.
        unsafe { write_changes(&new, &old, HostPtr::new(other.as_mut_ptr())) };
        assert_eq!(
            other[..17],
            [1, 3, 0, 0, 0, 0, 0, 0, 5, 5, 5, 5, 5, 5, 5, 5, 0]
        );
        assert_eq!(other[597..], [0, 4, 2]);
    }

    #[test]
    fn every_pattern_of_changed_bytes_is_written_and_no_other() {
        const LEN: usize = WORD + 3;
        for (pattern, flip) in
            (0..1 << LEN).flat_map(|each| [1, 0x80, 0xff].map(|flip| (each, flip)))
        {
            let with = |unchanged| -> [u8; LEN] {
                std::array::from_fn(|at| {
                    if pattern >> at & 1 == 1 {
                        7 ^ flip
                    } else {
                        unchanged
                    }
                })
            };
            let mut other = [9; LEN];
            // SAFETY: `other` is as long as the new bytes.
            unsafe { write_changes(&with(7), &[7; LEN], HostPtr::new(other.as_mut_ptr())) };
            assert_eq!(other, with(9));
        }
    }

    #[test]
    fn every_pattern_of_changed_strides_is_recorded_and_no_other() {
        const LEN: usize = 5 * STRIDE + 7;
        for pattern in 0..1_u32 << 6 {
            let (mut now, mut twin, mut other) = ([0; LEN], [0; LEN], [0; LEN]);
            for stride in (0..6).filter(|stride| pattern >> stride & 1 == 1) {
                now[stride * STRIDE + 6] = 1;
            }
            let (mut recorded, mut strides) = (Vec::new(), 0);
            record(&mut recorded, 0x1000, &now, &mut twin);
            for (address, bytes) in runs(&recorded).map(Result::unwrap) {
                other[HostPtr::at(address - 0x1000).0..][..bytes.len()].copy_from_slice(bytes);
                strides += bytes.len().div_ceil(STRIDE);
            }
            assert_eq!((other, twin), (now, now));
            assert_eq!(strides, pattern.count_ones() as usize);
        }
    }
}
