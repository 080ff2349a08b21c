//! Streams, host functions and stream memory operations.

use std::sync::Arc;

use margay_abi::*;

use crate::check::{ensure, given, known_flags, valid};
use crate::graph::capture;
use crate::queue::Marker;
use crate::stream::{self, Role, STREAMS};
use crate::work::{Attributes, HostCall, ValueOperations, Work};
use crate::{callbacks, caller, context};

pub fn cuStreamCreateWithPriority(created: Out<Stream>, flags: u32, priority: i32) -> Result {
    let context = context::current()?;
    known_flags(flags, flags::stream::KNOWN)?;
    created.require()?;
    let stream = stream::Stream::new(&context, flags);
    stream
        .attributes
        .lock()
        .set(LaunchAttributeId::PRIORITY, &Union::new(priority))?;
    created.set(STREAMS.add(stream))
}

pub fn cuStreamDestroy_v2(stream: Stream) -> Result {
    let stream = STREAMS.remove(stream)?;
    capture::release_stream(&stream);
    stream.context.health()
}

/// A stream whose progress the host may look at, which it may not during a capture.
fn observable(stream: Stream) -> Result<Arc<stream::Stream>> {
    let stream = stream::get(stream)?;
    capture::forbid_in(&stream)?;
    capture::forbid_unsafe_call()?;
    Ok(stream)
}

pub fn cuStreamQuery(stream: Stream) -> Result {
    let stream = observable(stream)?;
    ensure(stream.unfinished().is_empty(), Status::NOT_READY)?;
    stream.context.synchronized()
}

pub fn cuStreamSynchronize(stream: Stream) -> Result {
    let stream = observable(stream)?;
    stream.unfinished().iter().for_each(Marker::wait);
    stream.context.synchronized()
}

pub fn cuStreamGetPriority(stream: Stream, priority: Out<i32>) -> Result {
    priority.set(stream::get(stream)?.priority())
}

pub fn cuStreamGetFlags(stream: Stream, flags: Out<u32>) -> Result {
    let is_free = stream::get(stream)?.role == Role::NonBlocking;
    flags.set(if is_free {
        flags::stream::NON_BLOCKING
    } else {
        0
    })
}

pub fn cuStreamGetId(stream: Stream, id: Out<u64>) -> Result {
    id.set(stream::get(stream)?.id)
}

pub fn cuStreamGetDevice(stream: Stream, device: Out<Device>) -> Result {
    device.set(stream::get(stream)?.context.device.ordinal)
}

pub fn cuStreamGetCtx_v2(stream: Stream, owner: Out<Context>, green: Out<GreenContext>) -> Result {
    owner.offer(stream::get(stream)?.context.handle);
    green.offer(GreenContext::NULL);
    valid(!owner.is_null() || !green.is_null())
}

pub fn cuStreamCopyAttributes(destination: Stream, source: Stream) -> Result {
    let (destination, source) = (stream::get(destination)?, stream::get(source)?);
    valid(destination.context.id == source.context.id)?;
    let attributes = source.attributes.lock().clone();
    *destination.attributes.lock() = attributes;
    Ok(())
}

pub fn cuStreamGetAttribute(
    stream: Stream,
    id: LaunchAttributeId,
    value: Out<LaunchAttributeValue>,
) -> Result {
    let stream = stream::get(stream)?;
    Attributes::check_for_stream(id)?;
    value.set(stream.attributes.lock().get(id))
}

pub fn cuStreamSetAttribute(
    stream: Stream,
    id: LaunchAttributeId,
    value: Option<&LaunchAttributeValue>,
) -> Result {
    let stream = stream::get(stream)?;
    Attributes::check_for_stream(id)?;
    stream.attributes.lock().set(id, given(value)?)
}

/// Unlike a host function, the callback runs after a fault too, and is told of it.
pub fn cuStreamAddCallback(
    handle: Stream,
    function: HostPtr,
    user_data: HostPtr,
    flags: u32,
) -> Result {
    let stream = stream::get(handle)?;
    let callback = caller::stream_callback(function)?;
    valid(flags == 0)?;
    capture::forbid_in(&stream)?;
    let context = stream.context.clone();
    stream.queue.wait_for_room();
    stream.push(None, move || {
        callbacks::run(move || callback(handle, context.health().into(), user_data))
    });
    Ok(())
}

pub fn cuLaunchHostFunc(stream: Stream, function: HostPtr, user_data: HostPtr) -> Result {
    stream::get(stream)?.submit(Work::Host(HostCall::new(HostNodeParams {
        function,
        user_data,
    })?))
}

pub fn cuStreamBatchMemOp_v2(
    stream: Stream,
    _count: u32,
    operations: Option<&[MemOp]>,
    flags: u32,
) -> Result {
    let stream = stream::get(stream)?;
    valid(flags == 0)?;
    stream.submit(Work::Values(Arc::new(ValueOperations::new(
        stream.context.handle,
        given(operations)?,
    )?)))
}

macro_rules! value_operations {
    ($($name:ident: $type:ty, $operation:ident;)*) => {$(
        pub fn $name(stream: Stream, address: DevicePtr, value: $type, flags: u32) -> Result {
            let (operation, value) = (MemOpType::$operation, value.into());
            let operation = MemOp { operation, address, value, flags, ..MemOp::default() };
            cuStreamBatchMemOp_v2(stream, 1, Some(&[operation]), 0)
        }
    )*};
}

value_operations! {
    cuStreamWriteValue32_v2: u32, WRITE_VALUE_32;
    cuStreamWriteValue64_v2: u64, WRITE_VALUE_64;
    cuStreamWaitValue32_v2: u32, WAIT_VALUE_32;
    cuStreamWaitValue64_v2: u64, WAIT_VALUE_64;
}
