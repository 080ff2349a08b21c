//! How long a module's image is. The driver API passes images without a length.
//!
//! Fatbins and cubins are opaque here: only the header fields that give their length are read.

use std::ffi::CStr;

use crate::{HostPtr, Result, Status};

/// The longest image accepted.
pub const MAX_LEN: usize = 2 << 30;

/// Starts the wrapper that compilers register, which points at the image.
const WRAPPER_MAGIC: [u8; 4] = 0x4662_43b1_u32.to_le_bytes();
const FATBIN_MAGIC: [u8; 4] = 0xba55_ed50_u32.to_le_bytes();
const ELF_MAGIC: [u8; 4] = *b"\x7fELF";

/// The format of an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// NVIDIA's container of code for several architectures.
    Fatbin,
    /// Machine code in an ELF file.
    Cubin,
    /// A compiler's wrapper, which holds a pointer to the image.
    Wrapper,
    /// Anything else, taken to be PTX.
    Text,
}

impl Format {
    /// The format of the image that starts with `bytes`.
    pub fn of(bytes: &[u8]) -> Self {
        match bytes.first_chunk() {
            Some(&FATBIN_MAGIC) => Self::Fatbin,
            Some(&ELF_MAGIC) => Self::Cubin,
            Some(&WRAPPER_MAGIC) => Self::Wrapper,
            _ => Self::Text,
        }
    }
}

/// Reads a little-endian field of `size` bytes at an offset.
type Field<'a> = &'a dyn Fn(usize, usize) -> Option<usize>;

fn little_endian(bytes: &[u8]) -> usize {
    bytes
        .iter()
        .rev()
        .fold(0, |value, &byte| value << 8 | usize::from(byte))
}

/// The length that a binary image's header declares.
fn declared_len(format: Format, field: Field<'_>) -> Option<usize> {
    // The offsets of a table's position, entry size and entry count in a 64-bit ELF header.
    let table_end =
        |start, size, count| field(start, 8)?.checked_add(field(size, 2)? * field(count, 2)?);
    let len = match format {
        Format::Fatbin => field(6, 2)?.checked_add(field(8, 8)?)?,
        Format::Cubin => table_end(0x20, 0x36, 0x38)?
            .max(table_end(0x28, 0x3a, 0x3c)?)
            .max(0x40),
        Format::Wrapper | Format::Text => return None,
    };
    (len <= MAX_LEN).then_some(len)
}

/// Whether `bytes` hold all of an image, so that a driver given their address reads no further.
pub fn is_whole(bytes: &[u8]) -> bool {
    let field = |offset, size| bytes.get(offset..offset + size).map(little_endian);
    match Format::of(bytes) {
        Format::Text => bytes.last() == Some(&0),
        format => declared_len(format, &field).is_some_and(|len| len <= bytes.len()),
    }
}

/// The image at `start`, or the one that a wrapper there points at. Text includes its NUL.
///
/// # Safety
/// Unless null, `start` must point at a whole image or wrapper, unchanged during `'a`.
pub unsafe fn at<'a>(start: HostPtr) -> Result<&'a [u8]> {
    // SAFETY: the caller vouches for the image, and so for what its wrapper points at. Each read
    // stays within the text, the header or the length that the header declares.
    unsafe {
        let start = match format_at(start)? {
            Format::Wrapper => HostPtr(start.0 + 8).read()?,
            _ => start,
        };
        let field = |offset, size| {
            HostPtr(start.0 + offset)
                .slice(size)
                .ok()
                .map(little_endian)
        };
        match format_at(start)? {
            Format::Text => Ok(CStr::from_ptr(start.cast()).to_bytes_with_nul()),
            format => start.slice(declared_len(format, &field).ok_or(Status::INVALID_IMAGE)?),
        }
    }
}

/// # Safety
/// As for [`at`].
unsafe fn format_at(start: HostPtr) -> Result<Format> {
    if start.is_null() {
        return Err(Status::INVALID_VALUE);
    }
    // SAFETY: no magic number holds a NUL, and `strnlen` stops at the one that ends short text.
    unsafe { start.slice(libc::strnlen(start.cast(), 4)).map(Format::of) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fatbin(payload: u64) -> Vec<u8> {
        [
            &FATBIN_MAGIC[..],
            &[1, 0, 16, 0],
            &payload.to_le_bytes(),
            &[7; 40],
        ]
        .concat()
    }

    fn measure(start: *const u8) -> Result<usize> {
        // SAFETY: the tests pass whole images, or lengths that are refused.
        unsafe { at(HostPtr::new(start)) }.map(<[u8]>::len)
    }

    #[test]
    fn each_format_gives_its_length() {
        assert_eq!(measure(c"ab".as_ptr().cast()), Ok(3));
        let image = fatbin(24);
        assert_eq!(measure(image.as_ptr()), Ok(40));
        let wrapper = [0x1_4662_43b1, image.as_ptr() as u64, 0];
        assert_eq!(measure(wrapper.as_ptr().cast()), Ok(40));
        let mut elf = [0; 256];
        elf[..4].copy_from_slice(&ELF_MAGIC);
        (elf[0x28], elf[0x3a], elf[0x3c]) = (100, 64, 2);
        assert_eq!(measure(elf.as_ptr()), Ok(228));
    }

    #[test]
    fn impossible_lengths_are_refused() {
        assert_eq!(measure(std::ptr::null()), Err(Status::INVALID_VALUE));
        assert_eq!(
            measure(fatbin(u64::MAX).as_ptr()),
            Err(Status::INVALID_IMAGE)
        );
        assert!(is_whole(&fatbin(40)) && !is_whole(&fatbin(41)));
        assert!(is_whole(b"text\0") && !is_whole(b"text") && !is_whole(b""));
        assert!(!is_whole(&[&WRAPPER_MAGIC[..], &[0; 20]].concat()));
    }
}
