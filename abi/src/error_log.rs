//! The log of failed calls, which programs read through `cuLogs*`. Each driver library keeps its own.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::{HostPtr, Status};

/// The most that CUDA documents a dump to hold, terminator included.
const MAX_DUMP_LEN: usize = 25_600;
const TRUNCATED: &str = "Older messages are left out.\n";
/// `CU_LOG_LEVEL_ERROR`
const ERROR_LEVEL: u32 = 0;

type Callback = unsafe extern "C" fn(HostPtr, u32, *mut u8, usize);

struct Log {
    lines: VecDeque<String>,
    len: usize,
    /// The number of the next line, which is what CUDA calls an iterator. It wraps.
    end: u32,
    /// Each with its handle and its user's data.
    callbacks: Vec<(HostPtr, Callback, HostPtr)>,
    last_handle: usize,
}

fn log() -> MutexGuard<'static, Log> {
    static LOG: Mutex<Log> = Mutex::new(Log::EMPTY);
    LOG.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Log {
    const EMPTY: Self = Self {
        lines: VecDeque::new(),
        len: 0,
        end: 0,
        callbacks: Vec::new(),
        last_handle: 0,
    };

    fn push(&mut self, line: String) {
        self.len += line.len();
        self.end = self.end.wrapping_add(1);
        self.lines.push_back(line);
        while self.len + TRUNCATED.len() >= MAX_DUMP_LEN {
            self.len -= self.lines.pop_front().map_or(0, |oldest| oldest.len());
        }
    }

    /// The newest of the lines from number `start` on that fit in `room` bytes, unless none does.
    fn dump(&self, start: u32, room: usize) -> Option<String> {
        let wanted = self.end.wrapping_sub(start) as usize;
        let newest = |room: usize| {
            let lines = self.lines.iter().rev().take(wanted);
            let fitting = lines.scan(room, |left, line| {
                *left = left.checked_sub(line.len())?;
                Some(line.as_str())
            });
            fitting.collect::<Vec<_>>()
        };
        let mut lines = newest(room);
        if lines.len() < wanted {
            lines = newest(room.checked_sub(TRUNCATED.len())?);
            lines.first()?;
            lines.push(TRUNCATED);
        }
        Some(lines.into_iter().rev().collect())
    }
}

/// Logs a call's status if it is a failure, and passes it through.
#[inline]
pub fn note(call: &str, status: Status) -> Status {
    // A forked child gets `NOT_INITIALIZED`, and must not take a lock that a lost thread held.
    if !matches!(
        status,
        Status::SUCCESS | Status::NOT_READY | Status::NOT_INITIALIZED
    ) {
        record(call, status);
    }
    status
}

#[cold]
fn record(call: &str, status: Status) {
    let message = format!("{call} returned {status}");
    let callbacks = {
        let mut log = log();
        log.push(format!("{message}\n"));
        log.callbacks.clone()
    };
    for (_, callback, user_data) in callbacks {
        let mut text = format!("{message}\0").into_bytes();
        // SAFETY: the program registered this function for such arguments.
        unsafe { callback(user_data, ERROR_LEVEL, text.as_mut_ptr(), message.len()) };
    }
}

/// The functions of the driver API, with the call table's safe types.
#[allow(non_snake_case, missing_docs, reason = "the functions are CUDA's")]
pub mod api {
    use std::ffi::{CStr, OsStr};
    use std::os::unix::ffi::OsStrExt;

    use super::{Callback, MAX_DUMP_LEN, log};
    use crate::{HostPtr, Out, OutSlice, Result, Status, write_text};

    fn require(condition: bool) -> Result {
        condition.then_some(()).ok_or(Status::INVALID_VALUE)
    }

    /// # Safety
    /// `function` must be a `CUlogsCallback`.
    pub unsafe fn cuLogsRegisterCallback(
        function: HostPtr,
        user_data: HostPtr,
        handle: Out<'_, HostPtr>,
    ) -> Result {
        require(!function.is_null())?;
        // SAFETY: passed on to the caller.
        let callback = unsafe { std::mem::transmute::<*mut (), Callback>(function.cast()) };
        let mut log = log();
        log.last_handle += 1;
        let new = HostPtr(log.last_handle);
        log.callbacks.push((new, callback, user_data));
        handle.offer(new);
        Ok(())
    }

    pub fn cuLogsUnregisterCallback(handle: HostPtr) -> Result {
        require(
            log()
                .callbacks
                .extract_if(.., |each| each.0 == handle)
                .count()
                == 1,
        )
    }

    pub fn cuLogsCurrent(iterator: Out<'_, u32>, flags: u32) -> Result {
        require(flags == 0)?;
        iterator.set(log().end)
    }

    pub fn cuLogsDumpToFile(iterator: Out<'_, u32>, path: Option<&CStr>, flags: u32) -> Result {
        require(flags == 0)?;
        let path = OsStr::from_bytes(path.ok_or(Status::INVALID_VALUE)?.to_bytes());
        let log = log();
        let text = log.dump(iterator.get().unwrap_or(0), MAX_DUMP_LEN);
        require(text.is_some_and(|text| std::fs::write(path, text).is_ok()))?;
        iterator.offer(log.end);
        Ok(())
    }

    pub fn cuLogsDumpToMemory(
        iterator: Out<'_, u32>,
        buffer: OutSlice<'_, u8>,
        len: Out<'_, usize>,
        flags: u32,
    ) -> Result {
        let buffer = buffer
            .filter(|buffer| flags == 0 && !buffer.is_empty())
            .ok_or(Status::INVALID_VALUE)?;
        let log = log();
        let text = log.dump(iterator.get().unwrap_or(0), buffer.len() - 1);
        len.set(write_text(
            buffer,
            text.as_deref().unwrap_or_default().as_bytes(),
        ))?;
        require(text.is_some())?;
        iterator.offer(log.end);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dump_keeps_the_newest_lines_and_says_when_it_drops_any() {
        let mut log = Log::EMPTY;
        (0..10_000).for_each(|number| log.push(format!("line {number:04}\n")));
        assert_eq!(log.dump(10_000, 0).unwrap(), "");
        assert_eq!(log.dump(9_998, 20).unwrap(), "line 9998\nline 9999\n");
        assert_eq!(log.dump(9_998, 19), None);
        assert_eq!(
            log.dump(9_000, TRUNCATED.len() + 15).unwrap(),
            format!("{TRUNCATED}line 9999\n")
        );
        let all = log.dump(0, usize::MAX).unwrap();
        assert!(all.starts_with(TRUNCATED) && all.len() < MAX_DUMP_LEN);
    }
}
