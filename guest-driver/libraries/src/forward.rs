//! Has the host's library run a call, and waits only if the call has not succeeded before.

use std::sync::Arc;

use margay_abi::HostPtr;
use margay_library_table::{Access, Entry, Form, Returns, Trouble, Waiting, apply_settings};
use margay_wire::codec::{Malformed, Reader};
use margay_wire::libraries::{ReplyHeader, Submission};
use parking_lot::Mutex;

use crate::objects::{Digest, Object, STATE, State};
use crate::request::Request;
use crate::{Function, Outcome, channel};

pub fn call(function: Function, words: &[u64]) -> Outcome {
    let (channel, entry) = (channel::open()?, function.entry);
    let mut request = Request::new(channel, function, words)?;
    let waiting = entry.effects.waiting;
    let is_deferrable = waiting == Waiting::Repeat
        && entry.returns == Returns::Status
        && request.outputs.is_empty()
        && request.filled.is_empty();
    let is_remembered = is_deferrable || waiting == Waiting::Fixed;
    let earlier = is_remembered
        .then(|| STATE.lock().recall(request.whole))
        .flatten();
    let is_repeat = earlier.is_some();
    let reply = match earlier.flatten() {
        Some(reply) => Some(reply),
        None => {
            let submission = Submission {
                request: request.bytes.as_ptr(),
                request_len: request.bytes.len(),
                ranges: request.ranges.as_ptr(),
                range_count: request.ranges.len(),
                context: request.context,
                stream: request.stream.unwrap_or_default(),
                objects: request.scope,
                uses_stream: request.stream.is_some(),
                is_work: entry.effects.is_work,
                may_finish: entry.effects.is_work || entry.effects.destroys.is_some(),
                is_repeat,
            };
            // SAFETY: the pointers are those of the request's vectors.
            unsafe { channel.submit(&submission) }?.map(Arc::new)
        }
    };
    let value = match &reply {
        Some(reply) => receive(entry, &mut request, reply)
            .unwrap_or_else(|malformed| Err(Trouble::Failed.because(malformed)))?,
        None => 0,
    };
    if entry.succeeded(value) {
        let mut state = STATE.lock();
        if is_remembered && !is_repeat {
            state.remember(request.whole, reply.filter(|_| waiting == Waiting::Fixed));
        }
        record(&mut state, entry, request, words);
    }
    Ok(value)
}

/// Gives the program its outputs.
fn receive(entry: &Entry, request: &mut Request, reply: &[u8]) -> Result<Outcome, Malformed> {
    let mut reply = Reader::new(reply);
    let ReplyHeader { value, refusal } = reply.get()?;
    if refusal != 0 {
        let trouble = Trouble::ALL
            .into_iter()
            .find(|&trouble| trouble as u64 + 1 == refusal);
        return Ok(Err(trouble
            .unwrap_or(Trouble::Failed)
            .because(reply.text()?)));
    }
    if !entry.succeeded(value) && !entry.effects.always_returns {
        return Ok(Ok(value));
    }
    for output in &request.outputs {
        let bytes = Some(reply.bytes()?).filter(|bytes| bytes.len() <= output.len);
        let bytes = bytes.ok_or(Malformed::TooLong)?;
        let argument = &mut request.arguments[output.parameter];
        let place = HostPtr::at(argument.word);
        // SAFETY: see the crate's comment. The request does not outlive the call.
        unsafe {
            if output.access == Access::Static {
                place.cast::<HostPtr>().write_unaligned(keep(bytes));
            } else {
                argument.bytes = &[];
                place.cast::<u8>().copy_from(bytes.as_ptr(), bytes.len());
                argument.bytes = place.slice(bytes.len()).unwrap_or_default();
            }
        }
    }
    Ok(Ok(value))
}

/// The address of a copy of a library's constants, which lasts as long as the process.
fn keep(bytes: &[u8]) -> HostPtr {
    static KEPT: Mutex<Vec<(Digest, Vec<u64>)>> = Mutex::new(Vec::new());
    let (mut kept, digest) = (KEPT.lock(), Digest::of(bytes));
    let index = kept
        .iter()
        .position(|(other, _)| *other == digest)
        .unwrap_or_else(|| {
            kept.push((digest, margay_library_table::words(bytes, 8).collect()));
            kept.len() - 1
        });
    HostPtr::new(kept[index].1.as_mut_ptr())
}

/// Records what a successful call did to objects, and hands the program those that it made.
fn record(state: &mut State, entry: &Entry, mut request: Request, words: &[u64]) {
    apply_settings(entry, &mut request.arguments);
    let arguments = &request.arguments;
    for ((parameter, argument), &place) in entry.parameters.iter().zip(arguments).zip(words) {
        if let (Form::New(kind), 1..) = (&parameter.form, place) {
            let mut object = Object::new(kind, request.context);
            object.change((0, 0), request.change);
            state.objects.insert(argument.word, object);
            let id = argument.word.to_le_bytes();
            // SAFETY: see the crate's comment.
            unsafe {
                HostPtr::at(place)
                    .cast::<u8>()
                    .copy_from(id.as_ptr(), if kind.is_narrow { 4 } else { 8 })
            };
        }
    }
    for change in &entry.effects.changes {
        let argument = &arguments[change.object];
        if let Some(object) = state.objects.get_mut(&argument.word) {
            let attribute = change.attribute.map_or(0, |index| arguments[index].word);
            // A call that changes two objects does not make them alike.
            let role = Digest(change.object as u128);
            object.change((entry.key, attribute), request.change.then(role));
            if let Some(scalars) = request.scalars.take() {
                object.scalars = scalars;
            }
        }
    }
    for setting in &entry.effects.settings {
        let argument = &arguments[setting.object];
        if let Some(object) = state.objects.get_mut(&argument.word) {
            object.fields[setting.field] = argument.fields[setting.field];
        }
    }
    for id in &request.filled {
        if let Some(object) = state.objects.get_mut(id) {
            object.change((entry.key, 0), Digest::unique());
        }
    }
    if let Some(index) = entry.effects.destroys {
        state.objects.remove(&arguments[index].word);
    }
}
