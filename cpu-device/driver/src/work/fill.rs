//! Memsets, all of which are described as two-dimensional.

use std::slice;

use margay_abi::{Access, HostPtr, MemsetNodeParams, Result};

use crate::check::{given, valid};
use crate::memory::space::{Place, Span};

/// A checked memset of at least one element.
pub struct Fill {
    /// The memset as the program described it.
    pub description: MemsetNodeParams,
    span: Span,
}

impl Fill {
    /// Checks a description. A memset of nothing is `None`.
    pub fn new(description: &MemsetNodeParams) -> Result<Option<Self>> {
        let MemsetNodeParams {
            destination,
            pitch,
            element_size,
            width,
            height,
            ..
        } = *description;
        valid(matches!(element_size, 1 | 2 | 4))?;
        if width == 0 || height == 0 {
            return Ok(None);
        }
        valid(destination.is_multiple_of(element_size.into()))?;
        let row = given(width.checked_mul(element_size as usize))?;
        valid(height == 1 || (row <= pitch && pitch.is_multiple_of(element_size as usize)))?;
        let len = given(
            pitch
                .checked_mul(height - 1)
                .and_then(|rows| rows.checked_add(row)),
        )?;
        let span = Span::known(destination, len, Access::READWRITE)?;
        Ok(Some(Self {
            description: *description,
            span,
        }))
    }

    /// Where its memory lives.
    pub fn place(&self) -> Place {
        self.span.place
    }

    /// Whether the program has asked that plain memsets of its memory always wait.
    pub fn sync_memops(&self) -> bool {
        self.span.sync_memops
    }

    /// Sets the elements.
    pub fn run(&self) {
        let value = self.description.value;
        let [low, high, ..] = value.to_le_bytes();
        match self.description.element_size {
            1 => self.fill_rows(low),
            2 => self.fill_rows(u16::from_le_bytes([low, high])),
            _ => self.fill_rows(value),
        }
    }

    fn fill_rows<T: Copy>(&self, value: T) {
        let MemsetNodeParams {
            destination,
            pitch,
            width,
            height,
            ..
        } = self.description;
        for y in 0..height {
            let row = HostPtr::at(destination + (y * pitch) as u64).cast::<T>();
            // SAFETY: the row is aligned, and lies in a writable span that is held.
            unsafe { slice::from_raw_parts_mut(row, width) }.fill(value);
        }
    }
}
