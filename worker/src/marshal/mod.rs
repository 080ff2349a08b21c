//! How each type crosses from the client to the driver, and back.
//!
//! Decoding is where the checks are: ids become handles, and no address of the client's comes out
//! as a host pointer unless it lies in memory that the client has shared.

mod graph;
mod launch;
mod memory;

use margay_abi::*;
use margay_wire::codec::{Message, Writer};
use margay_wire::handles::Owners;
use margay_wire::messages::*;

pub use launch::PackedArguments;
pub use memory::require_device_memory;

use crate::frame::{Failure, Frame};

/// A type that a call takes.
pub trait Argument: Sized {
    fn decode(frame: &mut Frame<'_>) -> Result<Self, Failure>;
}

/// A type that a call returns. Handles in it that have no id yet end with `owners`.
pub trait Outcome: Sized {
    fn encode(&self, frame: &mut Frame<'_>, owners: Owners) -> Result;

    fn encode_all(values: &[Self], frame: &mut Frame<'_>, owners: Owners) -> Result {
        values
            .iter()
            .try_for_each(|value| value.encode(frame, owners))
    }
}

/// A type that a call takes and changes. Only what may have changed goes back.
pub trait Update {
    fn encode(&self, frame: &mut Frame<'_>, owners: Owners) -> Result;
}

/// For types that hold no handle and no pointer.
macro_rules! plain {
    ($($type:ty),* $(,)?) => {$(
        impl Argument for $type {
            #[inline]
            fn decode(frame: &mut Frame<'_>) -> Result<Self, Failure> {
                Ok(frame.arguments.get()?)
            }
        }

        impl Outcome for $type {
            #[inline]
            fn encode(&self, frame: &mut Frame<'_>, owners: Owners) -> Result {
                Self::encode_all(&[*self], frame, owners)
            }

            #[inline]
            fn encode_all(values: &[Self], frame: &mut Frame<'_>, _: Owners) -> Result {
                frame.results.put_raw(bytemuck::cast_slice(values));
                Ok(())
            }
        }
    )*};
}

margay_wire::for_plain_types!(plain);
// The client has given their devices this site's numbers.
plain!(Location, AccessDesc);

macro_rules! handles {
    ($($type:ty),*) => {$(
        impl Argument for $type {
            #[inline]
            fn decode(frame: &mut Frame<'_>) -> Result<Self, Failure> {
                Ok(frame.objects().handle(frame.arguments.get()?)?)
            }
        }

        impl Outcome for $type {
            fn encode(&self, frame: &mut Frame<'_>, owners: Owners) -> Result {
                frame.results.put(frame.objects().reveal(*self, owners));
                Ok(())
            }
        }
    )*};
}

handles!(
    Context,
    Event,
    Module,
    Function,
    Library,
    Kernel,
    LinkState,
    Array,
    MipmappedArray
);
handles!(TextureRef, SurfaceRef);
handles!(Allocation, MemPool, Graph, GraphNode, GraphExec, UserObject);

macro_rules! messages {
    ($($type:ty),*) => {$(
        impl Outcome for $type {
            fn encode(&self, frame: &mut Frame<'_>, _: Owners) -> Result {
                Message::encode(self, frame.results);
                Ok(())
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

/// For types of which all goes back.
macro_rules! replaced {
    ($($type:ty),*) => {$(
        impl Update for $type {
            fn encode(&self, frame: &mut Frame<'_>, owners: Owners) -> Result {
                Outcome::encode(self, frame, owners)
            }
        }
    )*};
}

replaced!(usize, CaptureMode, JitOptions);

impl Argument for JitOptions {
    fn decode(frame: &mut Frame<'_>) -> Result<Self, Failure> {
        Ok(Message::decode(&mut frame.arguments)?)
    }
}

impl Argument for Stream {
    #[inline]
    fn decode(frame: &mut Frame<'_>) -> Result<Self, Failure> {
        let id = frame.arguments.get()?;
        Ok(stream(frame, id)?)
    }
}

/// The default streams go as they are: this thread has the client thread's context and no other
/// thread's calls.
#[inline]
fn stream(frame: &Frame<'_>, id: Stream) -> Result<Stream> {
    if id.is_builtin() {
        Ok(id)
    } else {
        frame.objects().handle(id)
    }
}
