//! Finds what changed between two versions of some bytes, and writes only that.
//!
//! The other side may be changing its neighbours at that moment, so whole blocks cannot be copied.

use std::io;

use margay_abi::HostPtr;

/// Compared at a time, so that unchanged memory goes at the speed of `memcmp`.
const STRIDE: usize = 256;

/// Writes each byte of `new` that differs from `old` at its offset from `destination`.
///
/// # Safety
/// Each such byte must be writable.
pub unsafe fn write_changes(new: &[u8], old: &[u8], destination: HostPtr) {
    let strides = new.chunks(STRIDE).zip(old.chunks(STRIDE)).enumerate();
    for (index, (new, old)) in strides.filter(|(_, (new, old))| new != old) {
        for (offset, (&byte, _)) in new
            .iter()
            .zip(old)
            .enumerate()
            .filter(|(_, (new, old))| new != old)
        {
            // SAFETY: passed on to the caller.
            unsafe {
                destination
                    .cast::<u8>()
                    .add(index * STRIDE + offset)
                    .write_volatile(byte)
            };
        }
    }
}

/// Copies some of the program's memory, and returns false if it is no longer there.
///
/// A graph can go on naming a buffer that the program has freed, in a node that it has replaced.
pub fn read_if_present(source: HostPtr, buffer: &mut [u8]) -> bool {
    let local = libc::iovec {
        iov_base: buffer.as_mut_ptr().cast(),
        iov_len: buffer.len(),
    };
    let remote = libc::iovec {
        iov_base: source.cast(),
        iov_len: buffer.len(),
    };
    // SAFETY: the kernel checks `remote`, and `local` is the buffer.
    let read = unsafe { libc::process_vm_readv(libc::getpid(), &local, 1, &remote, 1, 0) };
    if read < 0 && io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT) {
        // SAFETY: a sandbox forbids the check, so the program is taken at its word, as natively.
        unsafe {
            source
                .cast::<u8>()
                .copy_to_nonoverlapping(buffer.as_mut_ptr(), buffer.len())
        };
        return true;
    }
    read.cast_unsigned() == buffer.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_sides_changes_survive() {
        let old = [0; 600];
        let (mut new, mut other) = (old, old);
        (new[0], new[599], other[1], other[598]) = (1, 2, 3, 4);
        // SAFETY: `other` is as long as `new`.
        unsafe { write_changes(&new, &old, HostPtr::new(other.as_mut_ptr())) };
        assert_eq!(
            (&other[..3], &other[597..]),
            (&[1, 3, 0][..], &[0, 4, 2][..])
        );
    }

    #[test]
    fn missing_memory_is_noticed() {
        let mut buffer = [0; 3];
        assert!(read_if_present(HostPtr::new(b"abc"), &mut buffer) && buffer == *b"abc");
        assert!(!read_if_present(HostPtr(8), &mut buffer));
    }
}
