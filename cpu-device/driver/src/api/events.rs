//! Events.

use margay_abi::flags::event::{DISABLE_TIMING, INTERPROCESS, KNOWN};
use margay_abi::*;

use crate::check::{ensure, known_flags, valid};
use crate::event::{self, EVENTS};
use crate::{context, stream};

pub fn cuEventCreate(created: Out<Event>, flags: u32) -> Result {
    let context = context::current()?;
    known_flags(flags, KNOWN)?;
    valid(flags & INTERPROCESS == 0 || flags & DISABLE_TIMING != 0)?;
    created.require()?.set(event::Event::create(context, flags));
    Ok(())
}

pub fn cuEventDestroy_v2(event: Event) -> Result {
    EVENTS.remove(event)?.context.health()
}

pub fn cuEventRecordWithFlags(event: Event, stream: Stream, flags: u32) -> Result {
    let (event, stream) = (event::get(event)?, stream::get(stream)?);
    known_flags(flags, flags::event_record::KNOWN)?;
    ensure(
        event.context.id == stream.context.id,
        Status::INVALID_HANDLE,
    )?;
    ensure(flags == 0, Status::ILLEGAL_STATE)?;
    event.record(&stream);
    Ok(())
}

pub fn cuStreamWaitEvent(stream: Stream, event: Event, flags: u32) -> Result {
    let (event, stream) = (event::get(event)?, stream::get(stream)?);
    known_flags(flags, flags::event_wait::KNOWN)?;
    ensure(flags == 0, Status::ILLEGAL_STATE)?;
    event.hold_back(&stream);
    Ok(())
}

pub fn cuEventQuery(event: Event) -> Result {
    let event = event::get(event)?;
    ensure(event.pending().is_none(), Status::NOT_READY)?;
    event.context.synchronized()
}

pub fn cuEventSynchronize(event: Event) -> Result {
    let event = event::get(event)?;
    event.pending().inspect(|marker| marker.wait());
    event.context.synchronized()
}

pub fn cuEventElapsedTime(milliseconds: Out<f32>, start: Event, end: Event) -> Result {
    let (start, end) = (event::get(start)?, event::get(end)?);
    milliseconds.require()?;
    ensure(start.context.id == end.context.id, Status::INVALID_HANDLE)?;
    let (start, end) = start.time()?.zip(end.time()?).ok_or(Status::NOT_READY)?;
    // One of the two differences is zero.
    milliseconds.set(((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1e3)
}

pub fn cuCtxRecordEvent(target: Context, event: Event) -> Result {
    let (context, event) = (context::usable(target)?, event::get(event)?);
    ensure(event.context.id == context.id, Status::INVALID_HANDLE)?;
    let stream = stream::Stream::new(&context, flags::stream::NON_BLOCKING);
    stream.follow(context.work());
    event.record(&stream);
    Ok(())
}

pub fn cuCtxWaitEvent(target: Context, event: Event) -> Result {
    let (context, event) = (context::usable(target)?, event::get(event)?);
    event.pending().inspect(|marker| context.hold_back(marker));
    Ok(())
}
