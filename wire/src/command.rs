//! What comes before a call's arguments, and before its results.

use bytemuck::{Pod, Zeroable};
use margay_abi::{Context, Status, Stream};

use crate::handles;

/// The longest command or reply: the longest image, and room for what goes with it.
pub const MAX_MESSAGE_LEN: usize = margay_abi::image::MAX_LEN + (1 << 20);

/// The start of every command, and of every fragment of a long one.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Header {
    /// The command's place among all of its client's, from 1. Zero if it has none.
    pub sequence: u64,
    /// The calling thread's current context.
    pub context: Context,
    /// What the command must stay in order with.
    pub scope: Scope,
    /// The call's number.
    pub call: u16,
    /// The constants of this type.
    pub flags: u16,
}

impl Header {
    /// The client does not wait, and there is no reply.
    pub const DEFERRED: u16 = 1;
    /// The arguments go on in the next command.
    pub const MORE: u16 = 2;
    /// No call: the client asks for the next part of a long reply.
    pub const FETCH: u16 = 4;

    /// Whether the header has a flag.
    #[inline]
    pub fn has(&self, flag: u16) -> bool {
        self.flags & flag != 0
    }
}

/// The streams, events and executable graphs that a command uses, as short keys.
///
/// Two objects have the same key only if a thousand million handles were made between them.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Scope([u32; 3]);

impl Scope {
    /// A scope that overlaps every other.
    pub const EVERYTHING: Self = Self([u32::MAX; 3]);

    const NONE: u32 = 0;
    const LEGACY_STREAM: u32 = 2;
    /// Set in the key of a stream that the legacy stream orders against.
    const BLOCKING: u32 = 1;

    /// Adds a stream.
    #[inline]
    pub fn add_stream(&mut self, stream: Stream) {
        self.add(match stream {
            Stream::NULL | Stream::LEGACY => Self::LEGACY_STREAM,
            // No other thread can name this one's own stream, so it needs no key of its own.
            Stream::PER_THREAD => Self::BLOCKING,
            _ => Self::key(stream.0) | u32::from(handles::is_blocking(stream)),
        });
    }

    /// Adds an event or an executable graph.
    #[inline]
    pub fn add_object(&mut self, id: u64) {
        self.add(Self::key(id));
    }

    /// Adds an object of a maths library's. Their keys count down, away from those of the driver's.
    #[inline]
    pub fn add_library_object(&mut self, number: u32) {
        self.add(number.wrapping_neg() << 2);
    }

    #[expect(
        clippy::cast_possible_truncation,
        reason = "a key is the serial number's low bits"
    )]
    fn key(id: u64) -> u32 {
        (handles::serial(id) as u32) << 2
    }

    #[inline]
    fn add(&mut self, key: u32) {
        match self.0.iter_mut().find(|slot| **slot == Self::NONE) {
            Some(slot) => *slot = key,
            None => *self = Self::EVERYTHING,
        }
    }

    /// Whether the order of two threads' commands with these scopes can matter.
    pub fn overlaps(&self, other: &Self) -> bool {
        let holds_back = |a, b| a == Self::LEGACY_STREAM && b & Self::BLOCKING != 0;
        let clash =
            |a: u32, b: u32| (a == b && a > Self::BLOCKING) || holds_back(a, b) || holds_back(b, a);
        *self == Self::EVERYTHING
            || *other == Self::EVERYTHING
            || self.0.iter().any(|&a| other.0.iter().any(|&b| clash(a, b)))
    }
}

/// The start of every reply, and of every part of a long one.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct ReplyHeader {
    /// The call's result.
    pub status: Status,
    /// The constants of this type.
    pub flags: u32,
}

impl ReplyHeader {
    /// The results go on: ask with [`Header::FETCH`].
    pub const MORE: u32 = 1;
    /// The driver has printed something that the client has not read.
    pub const OUTPUT: u32 = 2;
    /// The status is that of an earlier deferred call, and this call was not made.
    pub const STICKY: u32 = 4;
    /// The worker does not know the call's number.
    pub const UNKNOWN_CALL: u32 = 8;

    /// Whether the header has a flag.
    #[inline]
    pub fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::handles::Mint;

    fn on(stream: Stream) -> Scope {
        let mut scope = Scope::default();
        scope.add_stream(stream);
        scope
    }

    #[test]
    fn scopes_overlap_as_streams_order() {
        let mint = Mint::client();
        let (blocking, other): (Stream, Stream) = (mint.next(), mint.next());
        let free = handles::non_blocking(mint.next());
        for (a, b, expected) in [
            (blocking, blocking, true),
            (free, free, true),
            (blocking, other, false),
            (Stream::NULL, blocking, true),
            (Stream::NULL, Stream::LEGACY, true),
            (Stream::LEGACY, Stream::PER_THREAD, true),
            (Stream::LEGACY, free, false),
            (Stream::PER_THREAD, Stream::PER_THREAD, false),
        ] {
            assert_eq!(on(a).overlaps(&on(b)), expected, "{a:?} {b:?}");
            assert_eq!(on(b).overlaps(&on(a)), expected, "{b:?} {a:?}");
        }
        assert!(Scope::EVERYTHING.overlaps(&Scope::default()));
        assert!(!Scope::default().overlaps(&Scope::default()));
    }
}
