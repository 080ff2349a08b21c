//! How each type crosses from the program to the worker, and back. The worker's `marshal` module
//! is the other half.
//!
//! Structures that hold pointers are only encoded for exported calls, whose C callers promise that
//! those pointers are what CUDA documents. The `unsafe` blocks in this module rest on that.

mod graph;
mod places;

use std::collections::BTreeMap;

use bytemuck::Pod;
use margay_abi::*;
use margay_wire::codec::{Malformed, Message, Reader, Writer};
use margay_wire::messages::*;
use margay_wire::sites::Site;
use parking_lot::Mutex;

use crate::call::Request;
use crate::session::{lost, session};

/// A type that a call takes.
pub trait Argument: Sized {
    fn encode(&self, request: &mut Request) -> Result;

    #[inline]
    fn encode_all(values: &[Self], request: &mut Request) -> Result {
        request.bytes.put(values.len());
        values.iter().try_for_each(|value| value.encode(request))
    }
}

/// A type that a call returns.
pub trait Outcome: Sized {
    fn decode(results: &mut Results<'_>) -> Result<Self>;
}

/// A type that a call takes and changes.
pub trait Update {
    fn decode(&mut self, results: &mut Results<'_>) -> Result;
}

/// A call's results, as they are decoded.
pub struct Results<'a> {
    pub reader: Reader<'a>,
    /// The object that the call asked about, and the call's number.
    pub subject: (u64, u16),
    /// Where they come from.
    pub site: Site,
}

impl<'a> Results<'a> {
    #[inline]
    fn take<T>(&mut self, read: impl FnOnce(&mut Reader<'a>) -> Result<T, Malformed>) -> Result<T> {
        read(&mut self.reader).map_err(lost)
    }

    #[inline]
    pub fn fill<T: Pod>(&mut self, values: &mut [T]) -> Result {
        let bytes = bytemuck::cast_slice_mut(values);
        bytes.copy_from_slice(self.take(|reader| reader.raw(bytes.len()))?);
        Ok(())
    }
}

/// Stores a list that the driver API returns as its own memory, and returns its address.
///
/// It stays there until a different list is stored under the same key. Null if it is empty.
pub fn keep<T: Pod>(key: (u64, u16), part: u8, values: &[T]) -> HostPtr {
    /// Aligned for any kernel argument.
    type Storage = Vec<u128>;
    static KEPT: Mutex<BTreeMap<(u64, u16, u8), Storage>> = Mutex::new(BTreeMap::new());

    let bytes: &[u8] = bytemuck::cast_slice(values);
    let mut storage: Storage = vec![0; bytes.len().div_ceil(size_of::<u128>())];
    bytemuck::cast_slice_mut(&mut storage)[..bytes.len()].copy_from_slice(bytes);
    let mut kept = KEPT.lock();
    let slot = kept.entry((key.0, key.1, part)).or_default();
    if *slot != storage {
        *slot = storage;
    }
    if bytes.is_empty() {
        HostPtr::NULL
    } else {
        HostPtr::new(slot.as_mut_ptr())
    }
}

/// For types that go as their bytes. The worker translates any handles in them.
macro_rules! plain {
    ($($type:ty),* $(,)?) => {$(
        impl Argument for $type {
            #[inline]
            fn encode(&self, request: &mut Request) -> Result {
                request.bytes.put(*self);
                Ok(())
            }

            #[inline]
            fn encode_all(values: &[Self], request: &mut Request) -> Result {
                request.bytes.put_list(values);
                Ok(())
            }
        }

        impl Outcome for $type {
            #[inline]
            fn decode(results: &mut Results<'_>) -> Result<Self> {
                results.take(Reader::get)
            }
        }
    )*};
}

margay_wire::for_plain_types!(plain);
plain!(LinearCopy, Memcpy3D, UpdateResultInfo, InstantiateResult);
plain!(IpcMemHandle, IpcEventHandle, PoolPointerHandle);

/// For handles. Those with a `scope` order the call against other threads' calls that use them.
macro_rules! handles {
    ($($type:ty $(: $scope:ident($($field:tt)?))?),*) => {$(
        impl Argument for $type {
            #[inline]
            fn encode(&self, request: &mut Request) -> Result {
                $(request.scope.$scope((*self)$(.$field)?);)?
                if request.subject == 0 {
                    request.subject = self.0;
                }
                match Self::KIND {
                    HandleKind::Stream => request.note_stream(Stream(self.0)),
                    _ => request.note_handle(self.0, 0),
                }
                request.bytes.put(*self);
                Ok(())
            }
        }

        impl Outcome for $type {
            fn decode(results: &mut Results<'_>) -> Result<Self> {
                let id = results.take(Reader::get)?;
                Ok(Self(match Self::KIND {
                    HandleKind::Library => session()?.registry.read().namesakes.public(id),
                    _ => id,
                }))
            }
        }
    )*};
}

handles!(Stream: add_stream(), Event: add_object(0), GraphExec: add_object(0));
handles!(
    Context,
    Module,
    Function,
    Library,
    Kernel,
    LinkState,
    Array,
    MipmappedArray
);
handles!(TextureRef, SurfaceRef);
handles!(Allocation, MemPool, Graph, GraphNode, UserObject);

macro_rules! messages {
    ($($type:ty),*) => {$(
        impl Outcome for $type {
            fn decode(results: &mut Results<'_>) -> Result<Self> {
                results.take(Message::decode)
            }
        }
    )*};
}

messages!(
    Machine,
    Bytes,
    Output,
    FunctionInfo,
    JitOptions,
    CaptureInfo
);

/// For types of which all comes back.
macro_rules! replaced {
    ($($type:ty),*) => {$(
        impl Update for $type {
            fn decode(&mut self, results: &mut Results<'_>) -> Result {
                *self = Outcome::decode(results)?;
                Ok(())
            }
        }
    )*};
}

replaced!(usize, CaptureMode, JitOptions);

impl Argument for JitOptions {
    fn encode(&self, request: &mut Request) -> Result {
        Message::encode(self, &mut request.bytes);
        Ok(())
    }
}

impl Argument for LaunchAttribute {
    fn encode(&self, request: &mut Request) -> Result {
        match self.id {
            LaunchAttributeId::PROGRAMMATIC_EVENT | LaunchAttributeId::LAUNCH_COMPLETION_EVENT => {
                request.scope.add_object(self.value.member());
            }
            LaunchAttributeId::DEVICE_UPDATABLE_KERNEL_NODE => {
                return Err(crate::report::refuse(
                    "a device-updatable kernel node",
                    "its handle would be the host's",
                ));
            }
            _ => {}
        }
        request.bytes.put(*self);
        Ok(())
    }
}

impl Update for LaunchAttribute {
    fn decode(&mut self, results: &mut Results<'_>) -> Result {
        *self = results.take(Reader::get)?;
        Ok(())
    }
}

impl Argument for LaunchConfig {
    fn encode(&self, request: &mut Request) -> Result {
        request.bytes.put(*self);
        // SAFETY: see the module's comment.
        LaunchAttribute::encode_all(
            unsafe { self.attributes.slice(self.attribute_count as usize) }?,
            request,
        )
    }
}
