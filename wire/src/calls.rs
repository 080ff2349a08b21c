//! The calls that cross a channel, by their stable numbers.

#![allow(non_upper_case_globals, reason = "the names are CUDA's")]

/// A call that crosses a channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    /// Its number in a command.
    pub number: u16,
    /// Its name in the call table.
    pub name: &'static str,
    /// How it is ordered against other threads' deferred calls.
    pub order: Order,
    /// Whether the client can do without it, on a host that is too old to know it.
    pub is_optional: bool,
}

/// How a call is ordered against the deferred calls that other threads made before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// It follows them, but passes a blocked backlog that shares no stream or event with it.
    Scoped,
    /// It always follows them.
    Fence,
    /// It ignores them.
    Unordered,
}

/// The size of the bitmap by which a worker says which calls it knows: one bit for each number.
pub const BITMAP_LEN: usize = (u16::MAX as usize + 1) / 8;

impl Call {
    /// The call with this number, if this build knows it.
    pub fn find(number: u16) -> Option<Self> {
        ALL.iter().find(|call| call.number == number).copied()
    }

    /// The index of the call's byte in a bitmap of calls, and its bit there.
    pub fn bit(self) -> (usize, u8) {
        (usize::from(self.number / 8), 1 << (self.number % 8))
    }
}

include!(concat!(env!("OUT_DIR"), "/calls.rs"));
