//! Streams, events and host functions. The client makes the handles, so creating one need not wait.

use margay_abi::*;
use margay_wire::handles;
use margay_wire::messages::Callback;

use super::contexts::synchronize;
use super::peers::is_foreign;
use super::{cuStreamIsCapturing, given, require};
use crate::call::{Wait, mint};
use crate::memory::before_submit;
use crate::route::site_of_stream;
use crate::session::session;
use crate::{callbacks, couriers, forward, thread};

/// With this many streams and events, half of a worker's limit on handles, creating one waits. A
/// refusal then comes from that call, and does not stay with the context.
const MAX_UNASKED: usize = 1 << 21;

/// Creates a stream or an event in the current context.
fn create<H: Handle>(
    created: Out<'_, H>,
    id: H,
    is_valid: bool,
    call: impl FnOnce(Wait) -> Result,
) -> Result {
    let session = session()?;
    created.require()?;
    let registry = session.registry.read();
    let is_valid =
        is_valid && registry.active_context().is_some() && registry.members.count() < MAX_UNASKED;
    drop(registry);
    call(Wait::unless(is_valid))?;
    let context = thread::context();
    session
        .registry
        .write()
        .members
        .insert(id.bits(), [context.0, 0], context);
    created.set(id)
}

pub fn cuStreamCreateWithPriority(created: Out<'_, Stream>, flags: u32, priority: i32) -> Result {
    let id = if flags & flags::stream::NON_BLOCKING == 0 {
        mint()
    } else {
        handles::non_blocking(mint())
    };
    let is_valid = flags & !flags::stream::KNOWN == 0;
    create(created, id, is_valid, |wait| {
        forward::cuStreamCreateWithPriority(wait, id, flags, priority)
    })
}

pub fn cuStreamDestroy_v2(stream: Stream) -> Result {
    let session = session()?;
    let exists = !stream.is_builtin() && session.registry.read().stream_context(stream).is_ok();
    forward::cuStreamDestroy_v2(Wait::unless(exists), stream)?;
    session.update_hazards(|registry| {
        registry.end_capture(stream);
        registry.members.remove(stream.0);
    });
    Ok(())
}

pub fn cuStreamQuery(stream: Stream) -> Result {
    let settled = session()?.mirrors.settling_stream(stream);
    synchronize(|| forward::cuStreamQuery(stream).and(Ok(settled)))
}

pub fn cuStreamSynchronize(stream: Stream) -> Result {
    let settled = session()?.mirrors.settling_stream(stream);
    synchronize(|| forward::cuStreamSynchronize(stream).and(Ok(settled)))
}

pub fn cuStreamWaitEvent(stream: Stream, event: Event, flags: u32) -> Result {
    if is_foreign(event, site_of_stream(stream))? {
        let mut status = CaptureStatus::NONE;
        cuStreamIsCapturing(stream, (&mut status).into())?;
        return match status {
            CaptureStatus::NONE => require(flags == 0)
                .and(session())
                .and_then(|session| couriers::wait_for_event(session, stream, event)),
            _ => Err(Status::STREAM_CAPTURE_ISOLATION),
        };
    }
    let registry = session()?.registry.read();
    let is_valid =
        flags == 0 && registry.ready(stream).is_some() && registry.event_context(event).is_some();
    drop(registry);
    if flags & flags::event_wait::EXTERNAL != 0 {
        session()?.registry.write().has_graph_events = true;
    }
    forward::cuStreamWaitEvent(Wait::unless(is_valid), stream, event, flags)
}

pub fn cuStreamGetCtx_v2(
    stream: Stream,
    owner: Out<'_, Context>,
    green: Out<'_, GreenContext>,
) -> Result {
    owner.set(session()?.registry.read().stream_context(stream)?)?;
    green.offer(GreenContext::NULL);
    Ok(())
}

pub fn cuStreamGetDevice(stream: Stream, device: Out<'_, Device>) -> Result {
    let registry = session()?.registry.read();
    device.set(registry.context(registry.stream_context(stream)?)?.device)
}

pub fn cuStreamGetAttribute(
    stream: Stream,
    id: LaunchAttributeId,
    value: Out<'_, LaunchAttributeValue>,
) -> Result {
    let mut attribute = LaunchAttribute {
        id,
        ..LaunchAttribute::default()
    };
    forward::margayGetStreamAttribute(stream, &mut attribute)?;
    value.set(attribute.value)
}

pub fn cuStreamSetAttribute(
    stream: Stream,
    id: LaunchAttributeId,
    value: Option<&LaunchAttributeValue>,
) -> Result {
    forward::margaySetStreamAttribute(
        stream,
        &LaunchAttribute {
            id,
            reserved: 0,
            value: *given(value)?,
        },
    )
}

fn queue_callback(wait: Wait, callback: Callback) -> Result {
    require(!callback.function.is_null())?;
    before_submit()?;
    callbacks::start()?;
    forward::margayHostCall(wait, callback.stream, &callback)
}

/// It waits, because it promises to be called even after an error, which only its success ensures.
pub unsafe fn cuStreamAddCallback(
    stream: Stream,
    function: HostPtr,
    user_data: HostPtr,
    flags: u32,
) -> Result {
    require(flags == 0)?;
    queue_callback(
        Wait::Yes,
        Callback {
            function,
            user_data,
            stream,
            takes_status: 1,
            ..Callback::default()
        },
    )
}

pub unsafe fn cuLaunchHostFunc(stream: Stream, function: HostPtr, user_data: HostPtr) -> Result {
    let is_valid = session()?.registry.read().ready(stream).is_some();
    queue_callback(
        Wait::unless(is_valid),
        Callback {
            function,
            user_data,
            stream,
            ..Callback::default()
        },
    )
}

pub fn cuEventCreate(event: Out<'_, Event>, flags: u32) -> Result {
    let id = mint();
    if flags & flags::event::INTERPROCESS != 0 {
        event.require()?;
        return forward::cuEventCreate(Wait::Yes, id, flags).and_then(|()| event.set(id));
    }
    let is_valid = flags & !(flags::event::BLOCKING_SYNC | flags::event::DISABLE_TIMING) == 0;
    create(event, id, is_valid, |wait| {
        forward::cuEventCreate(wait, id, flags)
    })
}

pub fn cuEventDestroy_v2(event: Event) -> Result {
    let session = session()?;
    let exists = session.registry.read().event_context(event).is_some();
    forward::cuEventDestroy_v2(Wait::unless(exists), event)?;
    let mut registry = session.registry.write();
    registry.members.remove(event.0);
    registry.captured_events.remove(&event);
    Ok(())
}

pub fn cuEventRecordWithFlags(event: Event, stream: Stream, flags: u32) -> Result {
    let session = session()?;
    let registry = session.registry.read();
    let is_valid = flags == 0
        && registry
            .ready(stream)
            .is_some_and(|(context, _)| registry.event_context(event) == Some(context));
    let may_be_captured = !registry.captures.is_empty();
    drop(registry);
    let is_plain = is_valid && !may_be_captured;
    let behind = is_plain.then_some(stream);
    session.mirrors.record_event(event, behind, || {
        forward::cuEventRecordWithFlags(Wait::unless(is_valid), event, stream, flags)
    })?;
    if is_plain {
        return Ok(());
    }
    let mut registry = session.registry.write();
    registry.has_graph_events |= flags & flags::event_record::EXTERNAL != 0;
    // Waiting for an event that was last recorded in a capture is an error, so it counts as
    // unknown until it is recorded again.
    if may_be_captured && registry.event_context(event).is_some() {
        registry.members.remove(event.0);
        registry.captured_events.insert(event);
    } else if !may_be_captured && registry.captured_events.remove(&event) {
        let context = registry.stream_context(stream)?;
        registry.members.insert(event.0, [context.0, 0], context);
    }
    Ok(())
}

/// Runs `call`, which succeeds if the event has happened.
fn await_event(event: Event, call: impl FnOnce() -> Result) -> Result {
    let session = session()?;
    synchronize(|| session.mirrors.await_event(session, event, call))
}

pub fn cuEventQuery(event: Event) -> Result {
    await_event(event, || forward::cuEventQuery(event))
}

pub fn cuEventSynchronize(event: Event) -> Result {
    await_event(event, || forward::cuEventSynchronize(event))
}
