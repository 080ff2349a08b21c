//! Result codes as Rust results and as text.

use std::ffi::{CStr, CString};
use std::fmt;
use std::sync::LazyLock;

use crate::Status;

/// A driver call's outcome. The error is never [`Status::SUCCESS`].
pub type Result<T = (), E = Status> = std::result::Result<T, E>;

impl Status {
    /// `CUDA_SUCCESS`
    pub const SUCCESS: Self = Self(0);

    /// The code as a Rust result.
    #[inline]
    pub fn ok(self) -> Result {
        if self == Self::SUCCESS {
            Ok(())
        } else {
            Err(self)
        }
    }

    /// Whether the code reports a fault that leaves its context unusable.
    pub fn is_fault(self) -> bool {
        matches!(self.0, 700 | 702 | 710 | 714..=719)
    }

    /// The name of the code's C constant, for `cuGetErrorName`.
    pub fn c_name(self) -> Option<&'static CStr> {
        self.texts().map(|(name, _)| name.as_c_str())
    }

    /// The code in words, for `cuGetErrorString`.
    pub fn description(self) -> Option<&'static CStr> {
        self.texts().map(|(_, words)| words.as_c_str())
    }

    fn texts(self) -> Option<&'static (CString, CString)> {
        static TEXTS: LazyLock<Vec<(u32, (CString, CString))>> = LazyLock::new(|| {
            let text = |text: String| CString::new(text).unwrap_or_default();
            let errors = Status::VALUES.iter().map(|&(name, code)| {
                let words = name.to_lowercase().replace('_', " ");
                (code, (text(format!("CUDA_ERROR_{name}")), text(words)))
            });
            let success = (0, (c"CUDA_SUCCESS".into(), c"no error".into()));
            errors.chain([success]).collect()
        });
        let known = TEXTS.iter().find(|(code, _)| *code == self.0);
        known.map(|(_, texts)| texts)
    }
}

impl From<Result> for Status {
    #[inline]
    fn from(result: Result) -> Self {
        result.err().unwrap_or(Self::SUCCESS)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.c_name() {
            Some(name) => f.write_str(&name.to_string_lossy()),
            None => write!(f, "CUDA error {}", self.0),
        }
    }
}

impl std::error::Error for Status {}
