//! Why a call fails, in terms that each library has a code for.

use std::collections::BTreeSet;
use std::ffi::CStr;

use margay_abi::Status;
use parking_lot::Mutex;

unsafe extern "C" {
    static mut stderr: *mut libc::FILE;
}

pub type Result<T = ()> = std::result::Result<T, Error>;

#[derive(Clone, Copy, Debug)]
pub enum Error {
    /// The handle is not one that the library made.
    Handle,
    /// An argument is out of range, or names memory that the device cannot use.
    Invalid,
    /// NVIDIA's library has this, and ours does not.
    Unsupported(&'static str),
    /// There is no usable device.
    NoDevice,
    /// The stream did not take the work.
    Execution,
    /// A code that only one library has.
    Code(u32),
}

impl Error {
    /// Says, once, what a function lacks.
    pub fn reported(self, function: &'static CStr) -> Self {
        static SAID: Mutex<BTreeSet<(&CStr, &str)>> = Mutex::new(BTreeSet::new());
        if let Self::Unsupported(what) = self
            && SAID.lock().insert((function, what))
        {
            let function = function.to_string_lossy();
            let line = format!("margay: CPU device: {function} does not support {what}\n");
            // A worker passes on to its client what is written to C's stream.
            // SAFETY: C keeps `stderr` open, and the line has the length given.
            unsafe { libc::fwrite(line.as_ptr().cast(), 1, line.len(), stderr) };
        }
        self
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        match status {
            Status::INVALID_VALUE => Self::Invalid,
            _ => Self::Execution,
        }
    }
}

/// [`Error::Invalid`] unless the condition holds.
pub fn require(condition: bool) -> Result {
    condition.then_some(()).ok_or(Error::Invalid)
}

/// A size, which may not be negative.
pub fn size(value: impl TryInto<usize>) -> Result<usize> {
    value.try_into().map_err(|_| Error::Invalid)
}
