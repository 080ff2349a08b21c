//! Carries the maths libraries' calls, so that they keep their order with the driver's.

use std::ffi::c_void;
use std::slice;

use margay_abi::{Context, Result, Status};
use margay_wire::calls;
use margay_wire::codec::Writer;
use margay_wire::libraries::{DeviceRange, Interface, Memory, Receive, Submission};

use crate::call::{Pending, Wait};
use crate::memory::{Settled, before_submit};
use crate::session::{Session, lost, session};
use crate::thread;

/// What `libcuda` exports for them.
pub static LIBRARY_INTERFACE: Interface = Interface {
    context,
    locate,
    submit,
};

extern "C" fn context() -> Context {
    let active = session()
        .ok()
        .and_then(|session| session.registry.read().active_context());
    active.map_or(Context::NULL, |(context, _)| context)
}

extern "C" fn locate(address: u64) -> Memory {
    match session() {
        Ok(session) if session.space.is_device(address) => Memory::Device,
        Ok(session) if session.space.window().host().contains(&address) => Memory::Shared,
        _ => Memory::Private,
    }
}

/// # Safety
/// The submission's pointers have their lengths, and `receive` may be called with `receiver`.
unsafe extern "C" fn submit(call: &Submission, receive: Receive, receiver: *mut c_void) -> Status {
    // SAFETY: the caller vouches for all three.
    let (request, ranges, mut deliver) = unsafe {
        (
            slice::from_raw_parts(call.request, call.request_len),
            slice::from_raw_parts(call.ranges, call.range_count),
            |reply: &[u8]| receive(receiver, reply.as_ptr(), reply.len()),
        )
    };
    let outcome = session().and_then(|session| {
        let exists = |context: &Context| {
            context.is_null() || session.registry.read().contexts.contains_key(context)
        };
        let context = Some(call.context)
            .filter(exists)
            .unwrap_or_else(thread::context);
        thread::within(context, || {
            send(session, call, request, ranges, &mut deliver)
        })
    });
    outcome.into()
}

fn send(
    session: &'static Session,
    call: &Submission,
    arguments: &[u8],
    ranges: &[DeviceRange],
    deliver: &mut dyn FnMut(&[u8]),
) -> Result {
    if call.is_work {
        before_submit()?;
    }
    let is_deferred = call.is_repeat && session.may_defer() && is_sound(session, call, ranges);
    let mut pending = Pending::begin(calls::margayLibraryCall)?;
    let request = pending.request();
    if call.uses_stream {
        request.scope.add_stream(call.stream);
    }
    for object in call.objects.into_iter().filter(|&object| object != 0) {
        request.scope.add_library_object(object);
    }
    for range in ranges.iter().filter(|_| !session.channels.is_plain()) {
        request.note_words(session, &range.address.to_le_bytes());
    }
    request.bytes.put_list(arguments);
    request.bytes.put(arguments.len());
    request.bytes.put(u32::from(is_deferred));
    pending.complete(Wait::unless(is_deferred), &mut |results| {
        results.reader.bytes().map(&mut *deliver).map_err(lost)
    })?;
    if call.may_finish && !is_deferred {
        session.mirrors.after_wait(session, Settled::NOTHING)?;
    }
    Ok(())
}

/// Whether the call's stream and memory are known to be good, which its earlier success does not show.
fn is_sound(session: &Session, call: &Submission, ranges: &[DeviceRange]) -> bool {
    let (registry, context) = (session.registry.read(), thread::context());
    let is_held = |range: &DeviceRange| {
        registry
            .device_ranges
            .holds(range.address, range.len, context)
    };
    (!call.uses_stream || registry.ready(call.stream).is_some()) && ranges.iter().all(is_held)
}
