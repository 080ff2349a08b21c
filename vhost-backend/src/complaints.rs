//! Warnings that a guest can cause, and so must not be able to fill a disk with.

use std::fmt::Display;

const ALLOWANCE: u32 = 20;

/// Logs a connection's first few warnings as such, and the rest only for debugging.
#[derive(Debug, Default)]
pub struct Complaints {
    made: u32,
}

impl Complaints {
    pub fn make(&mut self, complaint: impl Display) {
        self.made = self.made.saturating_add(1);
        match self.made {
            ..ALLOWANCE => log::warn!("{complaint}"),
            ALLOWANCE => log::warn!("{complaint} (more such warnings need MARGAY_LOG=debug)"),
            _ => log::debug!("{complaint}"),
        }
    }
}
