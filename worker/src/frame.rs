//! One call's private copy of its arguments, and its results.

use std::any::Any;
use std::ffi::{CStr, CString, c_char};
use std::ptr;

use bytemuck::Pod;
use margay_abi::{Context, Driver, Handle, HostPtr, Status};
use margay_wire::codec::{Malformed, Reader};
use margay_wire::messages::MAX_RESULT_COUNT;
use smallvec::SmallVec;

use crate::client::Client;
use crate::marshal::Argument;
use crate::objects::{Newborn, Objects};

/// Why a call did not succeed.
#[derive(Debug)]
pub enum Failure {
    /// The driver refused it, or would have.
    Status(Status),
    /// A deferred call before it failed, so it was not made.
    Earlier(Status),
    /// It is newer than this worker.
    UnknownCall,
    /// No client sends this.
    Malformed(Malformed),
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        Self::Status(status)
    }
}

impl From<Malformed> for Failure {
    fn from(malformed: Malformed) -> Self {
        Self::Malformed(malformed)
    }
}

pub struct Frame<'a> {
    pub client: &'static Client,
    /// The id of the calling thread's context.
    pub context: Context,
    /// Whether the call may have changed this thread's current context.
    pub changed_context: bool,
    /// The id that the client chose for the object that the call creates.
    pub newest_id: u64,
    pub arguments: Reader<'a>,
    pub results: &'a mut Vec<u8>,
    /// What decoded structures point at.
    kept: Vec<Box<dyn Any>>,
}

impl<'a> Frame<'a> {
    pub fn new(
        client: &'static Client,
        context: Context,
        arguments: &'a [u8],
        results: &'a mut Vec<u8>,
    ) -> Self {
        Self {
            client,
            context,
            changed_context: false,
            newest_id: 0,
            arguments: Reader::new(arguments),
            results,
            kept: Vec::new(),
        }
    }

    pub fn driver(&self) -> &'static Driver {
        &self.client.driver
    }

    pub fn objects(&self) -> &'static Objects {
        &self.client.objects
    }

    pub fn argument<T: Argument>(&mut self) -> Result<T, Failure> {
        T::decode(self)
    }

    /// The id of the handle that comes next, which is left to be decoded.
    pub fn peek_id(&self) -> Result<u64, Malformed> {
        self.arguments.clone().get()
    }

    pub fn flag(&mut self) -> Result<bool, Malformed> {
        self.arguments.flag()
    }

    pub fn bytes(&mut self) -> Result<&'a [u8], Malformed> {
        self.arguments.bytes()
    }

    pub fn list<T: Argument>(&mut self) -> Result<Vec<T>, Failure> {
        // It grows as values are decoded, so a false count allocates nothing.
        (0..self.arguments.get::<usize>()?)
            .map(|_| self.argument())
            .collect()
    }

    pub fn string(&mut self) -> Result<Option<CString>, Malformed> {
        let text = |bytes| CString::new(bytes).map_err(|_| Malformed::Impossible("string"));
        self.flag()?
            .then(|| self.bytes().and_then(text))
            .transpose()
    }

    pub fn newborn<H: Handle>(&mut self) -> Result<Newborn<H>, Failure> {
        self.newest_id = self.arguments.get()?;
        self.objects().expect(H::from_bits(self.newest_id))
    }

    pub fn finish(&self) -> Result<(), Malformed> {
        self.arguments.finish()
    }

    /// A pointer to `values` that is good until the call ends. It is null if there are none.
    pub fn keep<T: Pod>(&mut self, values: Vec<T>) -> HostPtr {
        let start = HostPtr::new(raw_list(Some(&values)));
        self.kept.push(Box::new(values));
        start
    }
}

/// Checks that an array is as long as the driver will be told.
pub fn expect_len<T>(values: &[T], len: impl TryInto<usize>) -> Result<(), Malformed> {
    let agrees = len.try_into().is_ok_and(|len| len == values.len());
    agrees.then_some(()).ok_or(Malformed::Impossible("length"))
}

/// An array for results. Most are short, and need no allocation.
pub type Room<T> = SmallVec<[T; 32]>;

/// Makes an array for `len` results.
pub fn make_room<T: Default + Clone>(
    values: &mut Room<T>,
    len: impl TryInto<usize>,
) -> Result<(), Status> {
    let len = len
        .try_into()
        .ok()
        .filter(|&len| len <= MAX_RESULT_COUNT)
        .ok_or(Status::INVALID_VALUE)?;
    values.resize(len, T::default());
    Ok(())
}

pub fn raw<T>(value: Option<&T>) -> *const T {
    value.map_or(ptr::null(), ptr::from_ref)
}

/// Null for an empty list, as C callers pass it.
pub fn raw_list<T>(values: Option<&[T]>) -> *const T {
    values
        .filter(|values| !values.is_empty())
        .map_or(ptr::null(), <[T]>::as_ptr)
}

pub fn raw_mut<T: ?Sized, Element>(place: Option<&mut T>) -> *mut Element {
    place.map_or(ptr::null_mut(), |place| ptr::from_mut(place).cast())
}

pub fn raw_str(text: Option<&CStr>) -> *const c_char {
    text.map_or(ptr::null(), CStr::as_ptr)
}
