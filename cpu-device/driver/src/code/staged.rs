//! The launch that the deprecated calls put together piece by piece.

use margay_abi::Result;
use margay_ptx_machine::limits::MAX_PARAMETER_BYTES;

use crate::check::{convert, valid};

/// A function's next launch, but for its grid and its stream.
#[derive(Clone, Default)]
pub struct Staged {
    /// The shape of a block. It is zero, which no launch accepts, until it is set.
    pub block: [u32; 3],
    /// The dynamic shared memory of a block.
    pub shared_bytes: u32,
    /// How many bytes of arguments the program says that there are.
    len: usize,
    /// What has been written. The size may be declared before or after.
    arguments: Vec<u8>,
}

impl Staged {
    /// Declares the size of the arguments.
    pub fn set_len(&mut self, len: u32) -> Result {
        valid(len <= MAX_PARAMETER_BYTES)?;
        self.len = len as usize;
        Ok(())
    }

    /// Sets some bytes of the arguments.
    pub fn write(&mut self, offset: i32, bytes: &[u8]) -> Result {
        let start: usize = convert(offset)?;
        let end = start + bytes.len();
        valid(end <= MAX_PARAMETER_BYTES as usize)?;
        self.arguments.resize(end.max(self.arguments.len()), 0);
        self.arguments[start..end].copy_from_slice(bytes);
        Ok(())
    }

    /// The arguments, at their declared size.
    pub fn into_arguments(mut self) -> Vec<u8> {
        self.arguments.resize(self.len, 0);
        self.arguments
    }
}
