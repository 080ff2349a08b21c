//! Events.

use margay_abi::flags::event::{DISABLE_TIMING, INTERPROCESS, KNOWN};
use margay_abi::*;

use crate::check::{ensure, known_flags, valid};
use crate::event::{self, EVENTS};
use crate::graph::{Operation, capture};
use crate::{context, stream};

pub fn cuEventCreate(created: Out<Event>, flags: u32) -> Result {
    let context = context::current()?;
    known_flags(flags, KNOWN)?;
    valid(flags & INTERPROCESS == 0 || flags & DISABLE_TIMING != 0)?;
    created
        .require()?
        .set(event::Event::create(context, flags)?);
    Ok(())
}

pub fn cuEventDestroy_v2(event: Event) -> Result {
    EVENTS.remove(event)?.context.health()
}

/// Captures a record or a wait as a node of its own, which is an error outside a capture.
fn add_external(stream: &stream::Stream, operation: Operation) -> Result {
    ensure(
        capture::intercept(stream, |_| Ok(operation))?,
        Status::ILLEGAL_STATE,
    )
}

pub fn cuEventRecordWithFlags(event: Event, stream: Stream, flags: u32) -> Result {
    let (event, stream) = (event::get(event)?, stream::get(stream)?);
    known_flags(flags, flags::event_record::KNOWN)?;
    ensure(
        event.context.id == stream.context.id,
        Status::INVALID_HANDLE,
    )?;
    if flags != 0 {
        return add_external(&stream, Operation::Record(event));
    }
    if !capture::record(&stream, &event)? {
        event.record(&stream);
    }
    Ok(())
}

pub fn cuStreamWaitEvent(stream: Stream, event: Event, flags: u32) -> Result {
    let (event, stream) = (event::get(event)?, stream::get(stream)?);
    known_flags(flags, flags::event_wait::KNOWN)?;
    if flags != 0 {
        return add_external(&stream, Operation::Wait(event));
    }
    if !capture::wait(&stream, &event)? {
        stream.follow(event.pending());
    }
    Ok(())
}

/// An event whose progress the host may look at, which it may not during a capture.
fn observable(event: Event) -> Result<std::sync::Arc<event::Event>> {
    let event = event::get(event)?;
    capture::forbid_captured(&event)?;
    capture::forbid_unsafe_call()?;
    Ok(event)
}

pub fn cuEventQuery(event: Event) -> Result {
    let event = observable(event)?;
    ensure(!event.is_pending(), Status::NOT_READY)?;
    event.context.synchronized()
}

pub fn cuEventSynchronize(event: Event) -> Result {
    let event = observable(event)?;
    event.pending().inspect(|marker| marker.wait());
    event.context.synchronized()
}

pub fn cuEventElapsedTime(milliseconds: Out<f32>, start: Event, end: Event) -> Result {
    let (start, end) = (observable(start)?, observable(end)?);
    milliseconds.require()?;
    ensure(start.context.id == end.context.id, Status::INVALID_HANDLE)?;
    let (start, end) = start.time()?.zip(end.time()?).ok_or(Status::NOT_READY)?;
    // One of the two differences is zero.
    milliseconds.set(((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1e3)
}

pub fn cuCtxRecordEvent(target: Context, event: Event) -> Result {
    let (context, event) = (context::usable(target)?, event::get(event)?);
    ensure(event.context.id == context.id, Status::INVALID_HANDLE)?;
    capture::forbid_in_context(&context)?;
    let stream = stream::Stream::new(&context, flags::stream::NON_BLOCKING);
    stream.follow(context.work());
    event.record(&stream);
    Ok(())
}

pub fn cuCtxWaitEvent(target: Context, event: Event) -> Result {
    let (context, event) = (context::usable(target)?, event::get(event)?);
    capture::forbid_in_context(&context)?;
    ensure(
        event.captured().is_none(),
        Status::STREAM_CAPTURE_UNSUPPORTED,
    )?;
    event.pending().inspect(|marker| context.hold_back(marker));
    Ok(())
}
