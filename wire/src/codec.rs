//! The encoding: values as their little-endian bytes, back to back, with no alignment.

use bytemuck::Pod;

const _: () = assert!(cfg!(all(
    target_endian = "little",
    target_pointer_width = "64"
)));

/// A message that breaks the protocol. The peer that sent it cannot be trusted further.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    /// It ends before a value does.
    #[error("a message ends too soon")]
    Truncated,
    /// It goes on after its last value.
    #[error("a message has bytes left over")]
    Trailing,
    /// It is longer than its limit.
    #[error("a message is longer than the protocol allows")]
    TooLong,
    /// The named part of it has a value that no peer sends.
    #[error("a message has an impossible {0}")]
    Impossible(&'static str),
}

/// Builds a message.
pub trait Writer {
    /// Appends bytes as they are.
    fn put_raw(&mut self, bytes: &[u8]);

    /// Appends a value.
    #[inline]
    fn put<T: Pod>(&mut self, value: T) {
        self.put_raw(bytemuck::bytes_of(&value));
    }

    /// Appends whether something follows.
    #[inline]
    fn put_flag(&mut self, flag: bool) {
        self.put(u8::from(flag));
    }

    /// Appends a count and that many values.
    #[inline]
    fn put_list<T: Pod>(&mut self, values: &[T]) {
        self.put(values.len());
        self.put_raw(bytemuck::cast_slice(values));
    }
}

impl Writer for Vec<u8> {
    #[inline]
    fn put_raw(&mut self, bytes: &[u8]) {
        self.extend_from_slice(bytes);
    }
}

/// Takes a message apart. It never allocates more than the message holds.
#[derive(Clone, Debug)]
pub struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    /// Starts at the message's first byte.
    #[inline]
    pub fn new(message: &'a [u8]) -> Self {
        Self(message)
    }

    /// Takes `len` bytes.
    #[inline]
    pub fn raw(&mut self, len: usize) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..len).ok_or(Malformed::Truncated)
    }

    /// Takes a value.
    #[inline]
    pub fn get<T: Pod>(&mut self) -> Result<T, Malformed> {
        self.raw(size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }

    /// Takes whether something follows.
    #[inline]
    pub fn flag(&mut self) -> Result<bool, Malformed> {
        match self.get::<u8>()? {
            flag @ (0 | 1) => Ok(flag == 1),
            _ => Err(Malformed::Impossible("flag")),
        }
    }

    /// Takes a list of bytes.
    #[inline]
    pub fn bytes(&mut self) -> Result<&'a [u8], Malformed> {
        let len = self.get()?;
        self.raw(len)
    }

    /// Takes a list of bytes as text, replacing what is not UTF-8.
    pub fn text(&mut self) -> Result<String, Malformed> {
        Ok(String::from_utf8_lossy(self.bytes()?).into_owned())
    }

    /// Takes a list of values.
    pub fn list<T: Pod>(&mut self) -> Result<Vec<T>, Malformed> {
        let len = self
            .get::<usize>()?
            .checked_mul(size_of::<T>())
            .ok_or(Malformed::TooLong)?;
        Ok(self
            .raw(len)?
            .chunks_exact(size_of::<T>())
            .map(bytemuck::pod_read_unaligned)
            .collect())
    }

    /// How many bytes are left.
    pub fn remaining(&self) -> usize {
        self.0.len()
    }

    /// Checks that nothing is left.
    pub fn finish(&self) -> Result<(), Malformed> {
        if self.0.is_empty() {
            Ok(())
        } else {
            Err(Malformed::Trailing)
        }
    }
}

/// A value with more to it than its bytes.
pub trait Message: Sized {
    /// Appends the value.
    fn encode(&self, message: &mut Vec<u8>);

    /// Takes a value.
    fn decode(reader: &mut Reader<'_>) -> Result<Self, Malformed>;

    /// The value as a message of its own.
    fn to_bytes(&self) -> Vec<u8> {
        let mut message = Vec::new();
        self.encode(&mut message);
        message
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_come_back_as_written() {
        let mut message = Vec::new();
        message.put_flag(true);
        message.put(0x0102_u16);
        message.put_list(&[7_u64, 8]);
        assert_eq!(message[..3], [1, 2, 1]);
        let mut reader = Reader::new(&message);
        assert_eq!((reader.flag(), reader.get::<u16>()), (Ok(true), Ok(0x0102)));
        assert_eq!(reader.finish(), Err(Malformed::Trailing));
        assert_eq!(reader.list::<u64>(), Ok(vec![7, 8]));
        assert_eq!(reader.get::<u8>(), Err(Malformed::Truncated));
    }

    #[test]
    fn a_huge_count_allocates_nothing() {
        assert_eq!(
            Reader::new(&[0xff; 8]).list::<u64>(),
            Err(Malformed::TooLong)
        );
        assert_eq!(Reader::new(&[0xff; 8]).bytes(), Err(Malformed::Truncated));
    }
}
