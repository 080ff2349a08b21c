//! Reading memory that the program may have unmapped.

use std::io;

use margay_abi::HostPtr;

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
    fn missing_memory_is_noticed() {
        let mut buffer = [0; 3];
        assert!(read_if_present(HostPtr::new(b"abc"), &mut buffer) && buffer == *b"abc");
        assert!(!read_if_present(HostPtr(8), &mut buffer));
    }
}
