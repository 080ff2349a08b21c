//! The pointers that C callers pass, as types that safe code can use.

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::{fmt, ptr, slice};

use bytemuck::{Pod, Zeroable};

use crate::{Result, Status};

/// A pointer into the caller's own memory whose extent the call table does not know.
#[repr(transparent)]
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct HostPtr(pub usize);

impl HostPtr {
    /// The null pointer.
    pub const NULL: Self = Self(0);

    /// The address of `pointer`.
    pub fn new<T>(pointer: *const T) -> Self {
        Self(pointer.expose_provenance())
    }

    /// The pointer with this value in the unified address space.
    #[expect(
        clippy::cast_possible_truncation,
        reason = "only 64-bit targets are supported"
    )]
    pub const fn at(address: u64) -> Self {
        Self(address as usize)
    }

    /// The pointer's value in the unified address space.
    pub const fn address(self) -> u64 {
        self.0 as u64
    }

    /// The pointer, with a type.
    pub fn cast<T>(self) -> *mut T {
        ptr::with_exposed_provenance_mut(self.0)
    }

    /// Whether the pointer is null.
    pub fn is_null(self) -> bool {
        self == Self::NULL
    }

    /// Reads the value pointed at, at any alignment. Null is `INVALID_VALUE`.
    ///
    /// # Safety
    /// Unless null, the pointer must be readable for a `T`.
    pub unsafe fn read<T: Pod>(self) -> Result<T> {
        if self.is_null() {
            return Err(Status::INVALID_VALUE);
        }
        // SAFETY: the caller vouches for the memory, and any bytes are a valid `T`.
        Ok(unsafe { self.cast::<T>().read_unaligned() })
    }

    /// Overwrites the value pointed at, at any alignment. Null is `INVALID_VALUE`.
    ///
    /// # Safety
    /// Unless null, the pointer must be writable for a `T`.
    pub unsafe fn write<T: Pod>(self, value: T) -> Result {
        if self.is_null() {
            return Err(Status::INVALID_VALUE);
        }
        // SAFETY: the caller vouches for the memory.
        unsafe { self.cast::<T>().write_unaligned(value) };
        Ok(())
    }

    /// The `len` values pointed at. Null is `INVALID_VALUE` unless `len` is zero.
    ///
    /// # Safety
    /// Unless null, the pointer must be readable for `len` values, unchanged during `'a`.
    pub unsafe fn slice<'a, T: Pod>(self, len: usize) -> Result<&'a [T]> {
        // SAFETY: passed on to the caller.
        unsafe { in_slice(self.cast::<T>(), len) }?.ok_or(Status::INVALID_VALUE)
    }
}

impl fmt::Debug for HostPtr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// Where a caller wants one result. It may be null, and may alias the call's other results.
#[derive(Clone, Copy)]
pub struct Out<'a, T>(Option<&'a Cell<T>>);

impl<'a, T: Pod> Out<'a, T> {
    /// A result that nobody wants.
    pub const NULL: Self = Self(None);

    /// Wraps a C caller's pointer.
    ///
    /// # Safety
    /// Unless null, `pointer` must be aligned, and valid for reads and writes during `'a`.
    pub unsafe fn from_raw(pointer: *mut T) -> Self {
        // SAFETY: `Cell<T>` has the layout of `T`, and the caller vouches for the memory.
        Self(unsafe { pointer.cast::<Cell<T>>().as_ref() })
    }

    /// Whether the caller passed null.
    pub fn is_null(self) -> bool {
        self.0.is_none()
    }

    /// The place itself. Null is `INVALID_VALUE`.
    pub fn require(self) -> Result<&'a Cell<T>> {
        self.0.ok_or(Status::INVALID_VALUE)
    }

    /// What the caller put there, for an argument that goes both ways. Null is `INVALID_VALUE`.
    pub fn get(self) -> Result<T> {
        self.require().map(Cell::get)
    }

    /// Stores a result that the caller must take. Null is `INVALID_VALUE`.
    pub fn set(self, value: T) -> Result {
        self.require().map(|place| place.set(value))
    }

    /// Stores a result that the caller may decline.
    pub fn offer(self, value: T) {
        if let Some(place) = self.0 {
            place.set(value);
        }
    }
}

impl<'a, T> From<&'a mut T> for Out<'a, T> {
    fn from(place: &'a mut T) -> Self {
        Self(Some(Cell::from_mut(place)))
    }
}

/// Where a caller wants several results, unless it passed null.
pub type OutSlice<'a, T> = Option<&'a [Cell<T>]>;

fn checked_len<T>(pointer: *const T, len: impl TryInto<usize>) -> Result<usize> {
    let len = len.try_into().map_err(|_| Status::INVALID_VALUE)?;
    let addressable = std::alloc::Layout::array::<T>(len).is_ok();
    if addressable && pointer.is_aligned() {
        Ok(len)
    } else {
        Err(Status::INVALID_VALUE)
    }
}

/// A C caller's array. Null is `None`, unless the array is empty.
///
/// # Safety
/// Unless null, `pointer` must be readable for `len` values, unchanged during `'a`.
pub unsafe fn in_slice<'a, T: Pod>(
    pointer: *const T,
    len: impl TryInto<usize>,
) -> Result<Option<&'a [T]>> {
    Ok(match checked_len(pointer, len)? {
        0 => Some(&[]),
        _ if pointer.is_null() => None,
        // SAFETY: size and alignment are checked, and the caller vouches for the memory.
        len => Some(unsafe { slice::from_raw_parts(pointer, len) }),
    })
}

/// A C caller's array for results.
///
/// # Safety
/// Unless null, `pointer` must be valid for reads and writes of `len` values during `'a`.
pub unsafe fn out_slice<'a, T: Pod>(
    pointer: *mut T,
    len: impl TryInto<usize>,
) -> Result<OutSlice<'a, T>> {
    if pointer.is_null() {
        return Ok(None);
    }
    let len = checked_len(pointer, len)?;
    // SAFETY: size and alignment are checked, `Cell<T>` has the layout of `T`, and the caller
    // vouches for the memory.
    Ok(Some(unsafe { slice::from_raw_parts(pointer.cast(), len) }))
}

/// A C caller's string.
///
/// # Safety
/// Unless null, `pointer` must point at a NUL-terminated string, unchanged during `'a`.
pub unsafe fn in_str<'a>(pointer: *const c_char) -> Option<&'a CStr> {
    // SAFETY: not null, and the caller vouches for the rest.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) })
}

/// Fills a caller's buffer with as much of `text` as fits before a NUL, and returns how much.
pub fn write_text(buffer: &[Cell<u8>], text: &[u8]) -> usize {
    let kept = &text[..text.len().min(buffer.len().saturating_sub(1))];
    for (place, &byte) in buffer.iter().zip(kept.iter().chain(&[0])) {
        place.set(byte);
    }
    kept.len()
}

/// A C union of `WORDS` 64-bit words, whose members are read and written as whole values.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Union<const WORDS: usize>(pub [u64; WORDS]);

impl<const WORDS: usize> Union<WORDS> {
    /// The union that holds `member`, and zeros after it.
    pub fn new<T: Pod>(member: T) -> Self {
        let mut union = Self::zeroed();
        *union.member_mut() = member;
        union
    }

    /// The member of type `T`.
    pub fn member<T: Pod>(&self) -> T {
        const { assert!(size_of::<T>() <= 8 * WORDS) };
        bytemuck::pod_read_unaligned(&bytemuck::bytes_of(self)[..size_of::<T>()])
    }

    /// The member of type `T`, to change in place.
    pub fn member_mut<T: Pod>(&mut self) -> &mut T {
        const { assert!(size_of::<T>() <= 8 * WORDS && align_of::<T>() <= 8) };
        bytemuck::from_bytes_mut(&mut bytemuck::bytes_of_mut(self)[..size_of::<T>()])
    }
}
