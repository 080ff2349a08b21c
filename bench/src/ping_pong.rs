//! The floor for any call between processes: one cache line there, and one back.

use std::hint::spin_loop;
use std::io;
use std::os::fd::AsFd;
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap};

use crate::{Error, median};

const BATCH: u32 = 100;
const TURN: Duration = Duration::from_millis(20);
const STOP: u64 = u64::MAX;
/// A side that has heard nothing for this long takes the other for dead.
const PATIENCE: Duration = Duration::from_secs(20);

#[repr(align(128))]
struct Line(AtomicU64);

/// Maps the two lines for the rest of the process's life.
fn map(file: impl AsFd) -> io::Result<&'static [Line; 2]> {
    ftruncate(&file, size_of::<[Line; 2]>() as u64)?;
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the mapping is new, page-aligned, backed by the file, never unmapped, and only
    // reached through atomics.
    unsafe {
        Ok(&*mmap(
            std::ptr::null_mut(),
            size_of::<[Line; 2]>(),
            access,
            MapFlags::SHARED,
            file,
            0,
        )?
        .cast())
    }
}

/// Spins until the line no longer holds `old`, and returns what it holds.
fn await_change(line: &Line, old: u64) -> Result<u64, Error> {
    let mut since = None;
    loop {
        for _ in 0..1 << 16 {
            match line.0.load(Ordering::Acquire) {
                value if value != old => return Ok(value),
                _ => spin_loop(),
            }
        }
        if since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
            return Err(Error::Ended);
        }
    }
}

/// The far side, whose standard input is the shared memory.
pub fn echo() -> Result<(), Error> {
    let [ping, pong] = map(io::stdin())?;
    let mut seen = 0;
    while seen != STOP {
        seen = await_change(ping, seen)?;
        pong.0.store(seen, Ordering::Release);
    }
    Ok(())
}

/// The median round trip in seconds over one turn, to a process that `echoer` starts.
pub(crate) fn measure(mut echoer: Command) -> Result<f64, Error> {
    let file = memfd_create(c"ping-pong", MemfdFlags::CLOEXEC).map_err(io::Error::from)?;
    let [ping, pong] = map(&file)?;
    let mut child = echoer.stdin(file).spawn()?;
    let mut sent = 0;
    let mut batch = || {
        let start = Instant::now();
        for _ in 0..BATCH {
            ping.0.store(sent + 1, Ordering::Release);
            sent = await_change(pong, sent)?;
        }
        Ok::<_, Error>(start.elapsed().as_secs_f64() / f64::from(BATCH))
    };
    // The first includes the other's start.
    batch()?;
    let (turn, mut times) = (Instant::now(), Vec::new());
    while times.is_empty() || turn.elapsed() < TURN {
        times.push(batch()?);
    }
    ping.0.store(STOP, Ordering::Release);
    child.wait()?;
    Ok(median(times))
}
