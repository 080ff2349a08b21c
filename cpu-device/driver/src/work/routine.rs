//! Work that the CPU device's own libraries give a stream, in place of a kernel.
//!
//! A host function would not do: all streams share one thread for those, and nothing would keep
//! the routine's memory mapped.

use std::ffi::{CStr, c_char};
use std::sync::Arc;

use margay_abi::{self as abi, Access, DevicePtr, HostPtr, Status};

use super::Work;
use crate::context::{self, Context};
use crate::memory::space::{self, Block};
use crate::{output, process, stream};

/// A library's function and its data, which a graph may run many times.
pub struct Routine {
    /// The library call that made it.
    pub name: &'static CStr,
    run: extern "C" fn(data: HostPtr, running: &mut Running<'_>) -> Status,
    release: extern "C" fn(data: HostPtr),
    data: HostPtr,
}

/// One run of a routine. It is opaque to the library.
pub struct Running<'a> {
    context: &'a Context,
    held: Vec<Arc<Block>>,
}

impl Routine {
    /// Runs it to its end. A failure is reported, and becomes a sticky error.
    pub fn run(&self, context: &Context) {
        let held = Vec::new();
        if let Err(status) = (self.run)(self.data, &mut Running { context, held }).ok() {
            let name = self.name.to_string_lossy();
            output::report(format_args!("{name} failed in its stream: {status}"));
            context.fail(status);
        }
    }
}

impl Drop for Routine {
    fn drop(&mut self) {
        (self.release)(self.data);
    }
}

/// The blocks that cover a range, if the context's kernels may use all of it.
fn blocks_of(
    context: &Context,
    start: DevicePtr,
    len: usize,
    writes: bool,
) -> Option<Vec<Arc<Block>>> {
    let wanted = if writes {
        Access::READWRITE
    } else {
        Access::READ
    };
    let (mut blocks, mut next, end) = (Vec::new(), start, start.checked_add(len as u64)?);
    while next < end {
        let block = space::reached_at(next).filter(|block| {
            // Only the mappings of the virtual memory API join up.
            let may_join = block.view().is_some() || (next == start && end <= block.end());
            may_join && next < block.end() && block.kernel_access(context).0 & wanted.0 == wanted.0
        })?;
        next = blocks.push_mut(block).end();
    }
    Some(blocks)
}

/// Queues a routine, or gives it to a capture. `release` is called once, even on failure.
///
/// # Safety
/// `name` must be a string that is never freed.
#[unsafe(no_mangle)]
unsafe extern "C" fn margayCpuSubmit(
    stream: abi::Stream,
    name: *const c_char,
    run: extern "C" fn(data: HostPtr, running: &mut Running<'_>) -> Status,
    release: extern "C" fn(data: HostPtr),
    data: HostPtr,
) -> Status {
    // SAFETY: passed on to the caller.
    let name = unsafe { CStr::from_ptr(name) };
    let work = Work::Routine(Arc::new(Routine {
        name,
        run,
        release,
        data,
    }));
    (process::admit_call().and_then(|()| stream::get(stream)?.submit(work))).into()
}

/// Whether a routine may use a range, which then stays mapped until its run ends. Without a run,
/// whether one in the current context could.
#[unsafe(no_mangle)]
extern "C" fn margayCpuReach(
    running: Option<&mut Running<'_>>,
    start: DevicePtr,
    len: usize,
    writes: bool,
) -> bool {
    match running {
        Some(running) => blocks_of(running.context, start, len, writes)
            .map(|blocks| running.held.extend(blocks))
            .is_some(),
        None => context::current()
            .is_ok_and(|context| blocks_of(&context, start, len, writes).is_some()),
    }
}
