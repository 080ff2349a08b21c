//! One side of a comparison: a CUDA program that times what it is asked to, and checks the results.

use std::ffi::CStr;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use margay_abi::*;

use crate::side::Turn;
use crate::{Error, Work, median};

/// Adds `n` to the counter at `a`, which for `n` of one is all that the counting driver does.
const KERNEL: &CStr = c".version 7.0
.target sm_70
.address_size 64
.visible .entry count(.param .u64 a, .param .u64 b, .param .u64 c, .param .u32 n) {
    .reg .u64 %counter, %step;
    ld.param.u64 %counter, [a];
    ld.param.u32 %step, [n];
    red.add.u64 [%counter], %step;
    ret;
}";

/// How long one turn lasts, at least.
const TURN: Duration = Duration::from_millis(20);
/// Calls are timed in batches, so that reading the clock does not count.
pub(crate) const BATCH: u32 = 100;
const LAUNCHES_IN_A_RUN: u32 = 2000;

/// Does the work that each line of standard input names, and prints its time in seconds and how
/// often it was done. No copy may be larger than `largest_copy`.
///
/// # Safety
/// `driver` must name a library with the driver API.
pub unsafe fn serve(driver: &CStr, largest_copy: usize) -> Result<(), Error> {
    // SAFETY: passed on to the caller.
    let mut subject = Subject::new(unsafe { Driver::open(driver) }?, largest_copy)?;
    for line in io::stdin().lines() {
        let work = Work::named(&line?).ok_or(Error::Wrong("unknown work"))?;
        let Turn {
            seconds,
            operations,
        } = subject.time(work)?;
        writeln!(io::stdout(), "{seconds} {operations}")?;
    }
    Ok(())
}

/// Repeats `batch`, which does `count` operations, for one turn.
pub(crate) fn time<E>(
    count: u32,
    mut batch: impl FnMut() -> std::result::Result<(), E>,
) -> std::result::Result<Turn, E> {
    let (turn, mut times) = (Instant::now(), Vec::new());
    while times.is_empty() || turn.elapsed() < TURN {
        let start = Instant::now();
        batch()?;
        times.push(start.elapsed().as_secs_f64() / f64::from(count));
    }
    Ok(Turn {
        operations: times.len() as f64 * f64::from(count),
        seconds: median(times),
    })
}

fn repeat(count: u32, mut operation: impl FnMut() -> Result) -> Result {
    (0..count).try_for_each(|_| operation())
}

/// A source, a destination, and the device memory between them.
struct Buffers {
    source: &'static mut [u64],
    destination: &'static mut [u64],
    device: DevicePtr,
}

struct Subject {
    driver: Driver,
    kernel: Function,
    stream: Stream,
    counter: DevicePtr,
    launched: u64,
    largest_copy: usize,
    /// Pageable, then pinned.
    buffers: [Option<Buffers>; 2],
}

impl Subject {
    fn new(driver: Driver, largest_copy: usize) -> Result<Self> {
        let (mut context, mut module, mut kernel, mut stream, mut counter) = Default::default();
        // SAFETY: the pointers are to locals and constants.
        unsafe {
            driver.cuInit(0)?;
            driver.cuDevicePrimaryCtxRetain(&mut context, 0)?;
            driver.cuCtxSetCurrent(context)?;
            driver.cuModuleLoadData(&mut module, HostPtr::new(KERNEL.as_ptr()))?;
            driver.cuModuleGetFunction(&mut kernel, module, c"count".as_ptr())?;
            driver.cuStreamCreate(&mut stream, 0)?;
            driver.cuMemAlloc_v2(&mut counter, 8)?;
            driver.cuMemcpyHtoD_v2(counter, HostPtr::new(&0_u64), 8)?;
        }
        Ok(Self {
            driver,
            kernel,
            stream,
            counter,
            launched: 0,
            largest_copy,
            buffers: [None, None],
        })
    }

    fn time(&mut self, work: Work) -> Result<Turn, Error> {
        let turn = match work {
            Work::WaitingCall => time(BATCH, || repeat(BATCH, || self.count().map(drop))),
            Work::DeferredLaunch => time(LAUNCHES_IN_A_RUN, || {
                self.launch_and_wait(LAUNCHES_IN_A_RUN)
            }),
            Work::LaunchAndWait => time(BATCH, || repeat(BATCH, || self.launch_and_wait(1))),
            Work::ThousandLaunches => time(1, || self.launch_and_wait(1000)),
            Work::AllocateAndFree => time(BATCH, || repeat(BATCH, || self.allocate_and_free())),
            Work::Copy {
                pinned,
                upward,
                len,
            } => return self.time_copy(pinned, upward, len),
        }?;
        if self.count()? == self.launched {
            Ok(turn)
        } else {
            Err(Error::Wrong("not every launch ran once"))
        }
    }

    fn count(&self) -> Result<u64> {
        let mut count = 0;
        // SAFETY: the destination is a local of that size.
        unsafe {
            self.driver
                .cuMemcpyDtoH_v2(HostPtr::new(&raw mut count), self.counter, 8)
        }
        .map(|()| count)
    }

    fn launch_and_wait(&mut self, launches: u32) -> Result {
        let (counter, one) = (HostPtr::new(&self.counter), HostPtr::new(&1_u32));
        let params = [counter, counter, counter, one];
        self.launched += u64::from(launches);
        // SAFETY: the parameters are the kernel's.
        unsafe {
            repeat(launches, || {
                self.driver.cuLaunchKernel(
                    self.kernel,
                    1,
                    1,
                    1,
                    1,
                    1,
                    1,
                    0,
                    self.stream,
                    HostPtr::new(&params),
                    HostPtr::NULL,
                )
            })?;
            self.driver.cuStreamSynchronize(self.stream)
        }
    }

    fn allocate_and_free(&self) -> Result {
        let mut address = 0;
        // SAFETY: the pointer is to a local.
        unsafe {
            self.driver
                .cuMemAlloc_v2(&mut address, 64 << 10)
                .and_then(|()| self.driver.cuMemFree_v2(address))
        }
    }

    fn allocate_buffers(&self, pinned: bool) -> Result<Buffers> {
        let len = self.largest_copy;
        let host = || -> Result<&'static mut [u64]> {
            if !pinned {
                return Ok(vec![0; len / 8].leak());
            }
            let mut start = HostPtr::NULL;
            // SAFETY: the driver returns `len` aligned bytes, which are never freed.
            unsafe {
                self.driver.cuMemAllocHost_v2(&mut start, len)?;
                Ok(std::slice::from_raw_parts_mut(start.cast(), len / 8))
            }
        };
        let mut buffers = Buffers {
            source: host()?,
            destination: host()?,
            device: 0,
        };
        // SAFETY: the pointer is to a local.
        unsafe { self.driver.cuMemAlloc_v2(&mut buffers.device, len) }?;
        for (word, index) in buffers.source.iter_mut().zip(1_u64..) {
            *word = index.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        }
        Ok(buffers)
    }

    /// Copies fresh data there and back, one way of which is timed, and compares.
    fn time_copy(&mut self, pinned: bool, upward: bool, len: usize) -> Result<Turn, Error> {
        if len > self.largest_copy {
            return Err(Error::Wrong("a copy is larger than its buffers"));
        }
        let slot = usize::from(pinned);
        let buffers = self.buffers[slot]
            .take()
            .map_or_else(|| self.allocate_buffers(pinned), Ok)?;
        let Buffers {
            source,
            destination,
            device,
        } = self.buffers[slot].insert(buffers);
        let (source, destination) = (&mut source[..len / 8], &mut destination[..len / 8]);
        source
            .iter_mut()
            .step_by(512)
            .for_each(|word| *word = word.wrapping_add(1));
        let (from, to) = (
            HostPtr::new(source.as_ptr()),
            HostPtr::new(destination.as_mut_ptr()),
        );
        // SAFETY: all three buffers are at least `len` long.
        let up = || unsafe { self.driver.cuMemcpyHtoD_v2(*device, from, len) };
        // SAFETY: likewise.
        let down = || unsafe { self.driver.cuMemcpyDtoH_v2(to, *device, len) };
        let mut turn = match upward {
            true => time(1, up).and_then(|turn| down().map(|()| turn)),
            false => up().and_then(|()| time(1, down)),
        }?;
        // The copy the other way.
        turn.operations += 1.0;
        if source == destination {
            Ok(turn)
        } else {
            Err(Error::Wrong("a copy changed its data"))
        }
    }
}
