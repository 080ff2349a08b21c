//! Descriptors, which are plain bytes so that a caller may allocate and copy them.

use margay_abi::HostPtr;

use crate::caller;
use crate::error::{Error, Result, require};

/// Room for a descriptor of any kind.
type Storage = [u64; 8];

/// A type of descriptor. Its bytes are its tag, then the attributes in order.
pub struct Kind {
    tag: [u8; 4],
    /// Each attribute's number, size and first value.
    attributes: &'static [(u32, usize, u64)],
}

/// Declares a kind, and a module of its attributes' numbers.
macro_rules! kind {
    ($kind:ident = $tag:literal, $module:ident { $($name:ident = $number:literal: $type:ty = $default:expr,)* }) => {
        pub mod $module {
            $(pub const $name: u32 = $number;)*
        }
        pub const $kind: Kind = Kind {
            tag: *$tag,
            attributes: &[$(($module::$name, size_of::<$type>(), $default)),*],
        };
    };
}

/// The value of `BIAS_DATA_TYPE` that stands for the result's type.
pub const SAME_TYPE: u64 = u32::MAX as u64;

kind!(LAYOUT = b"layo", layout {
    TYPE = 0: u32 = 0,
    ORDER = 1: u32 = 0,
    ROWS = 2: u64 = 0,
    COLS = 3: u64 = 0,
    LD = 4: i64 = 0,
    BATCH_COUNT = 5: i32 = 1,
    STRIDED_BATCH_OFFSET = 6: i64 = 0,
});

kind!(MATMUL = b"matm", matmul {
    COMPUTE_TYPE = 0: u32 = 0,
    SCALE_TYPE = 1: u32 = 0,
    POINTER_MODE = 2: u32 = 0,
    TRANSA = 3: u32 = 0,
    TRANSB = 4: u32 = 0,
    EPILOGUE = 7: u32 = 1,
    BIAS_POINTER = 8: u64 = 0,
    BIAS_BATCH_STRIDE = 10: i64 = 0,
    SM_COUNT_TARGET = 15: i32 = 0,
    FAST_ACCUM = 25: i8 = 0,
    BIAS_DATA_TYPE = 26: u32 = SAME_TYPE,
});

kind!(PREFERENCE = b"pref", preference {
    SEARCH_MODE = 0: u32 = 0,
    MAX_WORKSPACE_BYTES = 1: u64 = 0,
    REDUCTION_SCHEME_MASK = 3: u32 = 7,
    MIN_ALIGNMENT_A_BYTES = 5: u32 = 256,
    MIN_ALIGNMENT_B_BYTES = 6: u32 = 256,
    MIN_ALIGNMENT_C_BYTES = 7: u32 = 256,
    MIN_ALIGNMENT_D_BYTES = 8: u32 = 256,
    MAX_WAVES_COUNT = 9: f32 = 0,
    IMPL_MASK = 12: u64 = u64::MAX,
});

const OTHER_ATTRIBUTES: Error = Error::Unsupported("that attribute");

impl Kind {
    fn len(&self) -> usize {
        self.tag.len()
            + self
                .attributes
                .iter()
                .map(|(_, size, _)| size)
                .sum::<usize>()
    }

    /// Fills in the `room` bytes at `place`. `given` replaces some first values.
    pub fn initialize(&self, place: HostPtr, room: usize, given: &[(u32, u64)]) -> Result {
        require(room >= self.len())?;
        let mut bytes = self.tag.to_vec();
        for &(number, size, default) in self.attributes {
            let value = given.iter().find(|(its, _)| *its == number);
            bytes.extend(&value.map_or(default, |&(_, value)| value).to_le_bytes()[..size]);
        }
        caller::bytes_mut(place, bytes.len())?.copy_from_slice(&bytes);
        Ok(())
    }

    pub fn create(&self, descriptor: HostPtr, given: &[(u32, u64)]) -> Result {
        require(!descriptor.is_null())?;
        let place = HostPtr::new(Box::into_raw(Box::<Storage>::default()));
        self.initialize(place, size_of::<Storage>(), given)?;
        caller::write(descriptor, place)
    }

    pub fn destroy(&self, descriptor: HostPtr) -> Result {
        if !descriptor.is_null() {
            self.open(descriptor)?;
            // SAFETY: the C caller passes what `create` gave it, once.
            drop(unsafe { Box::from_raw(descriptor.cast::<Storage>()) });
        }
        Ok(())
    }

    pub fn open(&self, place: HostPtr) -> Result<Descriptor<'_>> {
        require(caller::slice::<u8>(place, self.tag.len())? == self.tag)?;
        Ok(Descriptor { kind: self, place })
    }
}

/// A descriptor of a known kind, for the length of a call.
pub struct Descriptor<'a> {
    kind: &'a Kind,
    place: HostPtr,
}

impl Descriptor<'_> {
    fn find(&self, wanted: u32) -> Result<(HostPtr, usize)> {
        let mut offset = self.kind.tag.len();
        for &(number, size, _) in self.kind.attributes {
            if number == wanted {
                return Ok((HostPtr(self.place.0 + offset), size));
            }
            offset += size;
        }
        Err(OTHER_ATTRIBUTES)
    }

    /// An attribute's bits.
    pub fn value(&self, attribute: u32) -> Result<u64> {
        let ((place, size), mut bytes) = (self.find(attribute)?, [0; 8]);
        bytes[..size].copy_from_slice(caller::slice(place, size)?);
        Ok(u64::from_le_bytes(bytes))
    }

    pub fn set(&self, attribute: u32, buffer: HostPtr, len: usize) -> Result {
        let bytes = caller::slice::<u8>(buffer, len)?;
        match self.find(attribute) {
            Ok((place, size)) => {
                require(len == size)?;
                caller::bytes_mut(place, size)?.copy_from_slice(bytes);
                Ok(())
            }
            // Zero turns each of the other features off, as they already are.
            Err(_) if len > 0 && bytes.iter().all(|&byte| byte == 0) => Ok(()),
            Err(error) => Err(error),
        }
    }

    pub fn get(&self, attribute: u32, buffer: HostPtr, len: usize, written: HostPtr) -> Result {
        let (place, size) = self.find(attribute)?;
        if len > 0 {
            require(len == size)?;
            caller::bytes_mut(buffer, size)?.copy_from_slice(caller::slice(place, size)?);
        }
        if len == 0 || !written.is_null() {
            caller::write(written, size)?;
        }
        Ok(())
    }
}
