//! One side of a comparison: a CUDA program that times what it is asked to, and checks the results.

mod copies;
mod things;

use std::ffi::CStr;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use margay_abi::*;

use self::copies::Buffers;
use self::things::{Echoer, Held};
use crate::counts::Counts;
use crate::side::Turn;
use crate::work::Memory;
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

/// Does the work that each line of standard input names, and prints what came of it.
/// No copy may be larger than `largest_copy`.
///
/// # Safety
/// `driver` must name a library with the driver API.
pub unsafe fn serve(driver: &CStr, largest_copy: usize) -> Result<(), Error> {
    // SAFETY: passed on to the caller.
    let mut subject = Subject::new(unsafe { Driver::open(driver) }?, largest_copy)?;
    for line in io::stdin().lines() {
        let before = Counts::now(&subject.driver);
        let mut turn = subject.time(serde_json::from_str(&line?)?)?;
        turn.counts = Counts::now(&subject.driver).since(before);
        writeln!(io::stdout(), "{}", serde_json::to_string(&turn)?)?;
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
        ..Turn::default()
    })
}

fn repeat(count: u32, mut operation: impl FnMut() -> Result) -> Result {
    (0..count).try_for_each(|_| operation())
}

struct Subject {
    driver: Driver,
    kernel: Function,
    stream: Stream,
    counter: DevicePtr,
    launched: u64,
    largest_copy: usize,
    /// For each kind of memory.
    buffers: [Option<Buffers>; Memory::ALL.len()],
    held: Vec<Held>,
    echoer: Option<Echoer>,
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
            buffers: Default::default(),
            held: Vec::new(),
            echoer: None,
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
                memory,
                upward,
                len,
            } => return self.time_copy(memory, upward, len),
            Work::Pin(len) => return self.time_pin(len),
            Work::OneMore(thing, others) => return self.time_one_more(thing, others),
            Work::PipeRoundTrip => {
                let echoer = self.echoer.take().map_or_else(Echoer::start, Ok)?;
                return self.echoer.insert(echoer).time();
            }
            Work::FirstKernel => {
                let start = Instant::now();
                self.launch_and_wait(1).map(|()| Turn::once(start))
            }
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
}
