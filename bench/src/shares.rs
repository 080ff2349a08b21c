//! How two busy tenants divide a GPU.
//!
//! A tenant's share is the rate at which its kernels finish, over that rate when it is alone. So it
//! is measured from the outside, and not by what the node believes that it has charged.

use std::ffi::CStr;
use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use margay_abi::*;

use crate::Error;

/// Each thread steps a generator `rounds` times, and the first of each block then counts the block.
const KERNEL: &CStr = c".version 7.0
.target sm_70
.address_size 64
.visible .entry spin(.param .u64 words, .param .u32 rounds) {
    .reg .pred %more;
    .reg .u32 %left, %state, %thread;
    .reg .u64 %words;
    ld.param.u64 %words, [words];
    ld.param.u32 %left, [rounds];
    mov.u32 %thread, %tid.x;
    mov.u32 %state, %thread;
again:
    mad.lo.u32 %state, %state, %state, 12345;
    sub.u32 %left, %left, 1;
    setp.ne.u32 %more, %left, 0;
    @%more bra again;
    setp.ne.u32 %more, %thread, 0;
    @%more bra done;
    red.add.u64 [%words], 1;
done:
    st.u32 [%words+8], %state;
    ret;
}";
const BLOCK: u32 = 256;
const BLOCKS_PER_PROCESSOR: u32 = 4;

const SHORT_KERNEL: Duration = Duration::from_millis(1);
/// How many times as long a long kernel takes.
const LONG: u32 = 100;
const MAX_ROUNDS: u32 = 1 << 30;
/// What goes uncounted at each end of a run, while the other tenant may not be running.
const MARGIN: Duration = Duration::from_millis(500);

/// Is a tenant. For each line of a kernel's rounds, the kernels in a batch and a time in
/// milliseconds, it keeps the GPU busy for that long and prints how many kernels finish in a second.
///
/// # Safety
/// `driver` must name a library with the driver API.
pub unsafe fn contend(driver: &CStr) -> Result<(), Error> {
    // SAFETY: passed on to the caller.
    let mut load = Load::new(unsafe { Driver::open(driver) }?)?;
    for line in io::stdin().lines() {
        let numbers: Vec<u32> = line?
            .split(' ')
            .filter_map(|word| word.parse().ok())
            .collect();
        let [rounds, batch, milliseconds] = numbers[..] else {
            return Err(Error::Wrong("unknown work"));
        };
        let rate = load.run(rounds, batch, Duration::from_millis(milliseconds.into()))?;
        writeln!(io::stdout(), "{rate}")?;
    }
    Ok(())
}

struct Load {
    driver: Driver,
    kernel: Function,
    grid: u32,
    words: DevicePtr,
    /// After the batch that is running, and after the one behind it.
    events: [Event; 2],
    blocks: u64,
}

impl Load {
    fn new(driver: Driver) -> Result<Self> {
        let (mut context, mut module, mut kernel, mut words, mut processors) = Default::default();
        let mut events = [Event::NULL; 2];
        // SAFETY: the pointers are to locals and constants.
        unsafe {
            driver.cuInit(0)?;
            driver.cuDeviceGetAttribute(
                &mut processors,
                DeviceAttribute::MULTIPROCESSOR_COUNT,
                0,
            )?;
            driver.cuDevicePrimaryCtxRetain(&mut context, 0)?;
            driver.cuCtxSetCurrent(context)?;
            driver.cuModuleLoadData(&mut module, HostPtr::new(KERNEL.as_ptr()))?;
            driver.cuModuleGetFunction(&mut kernel, module, c"spin".as_ptr())?;
            driver.cuMemAlloc_v2(&mut words, 16)?;
            driver.cuMemsetD8_v2(words, 0, 16)?;
            for event in &mut events {
                driver.cuEventCreate(event, flags::event::BLOCKING_SYNC)?;
            }
        }
        let grid = BLOCKS_PER_PROCESSOR * processors.unsigned_abs();
        Ok(Self {
            driver,
            kernel,
            grid,
            words,
            events,
            blocks: 0,
        })
    }

    fn queue(&mut self, rounds: u32, batch: u32) -> Result {
        let params = [HostPtr::new(&self.words), HostPtr::new(&rounds)];
        self.events.reverse();
        self.blocks += u64::from(batch * self.grid);
        // SAFETY: the handles are the driver's, and the parameters are the kernel's.
        unsafe {
            for _ in 0..batch {
                let (params, stream) = (HostPtr::new(&params), Stream::NULL);
                self.driver.cuLaunchKernel(
                    self.kernel,
                    self.grid,
                    1,
                    1,
                    BLOCK,
                    1,
                    1,
                    0,
                    stream,
                    params,
                    HostPtr::NULL,
                )?;
            }
            self.driver.cuEventRecord(self.events[1], Stream::NULL)
        }
    }

    fn run(&mut self, rounds: u32, batch: u32, time: Duration) -> Result<f64, Error> {
        let (start, margin, mut ends) = (Instant::now(), MARGIN.min(time), Vec::new());
        self.queue(rounds, batch)?;
        while start.elapsed() < time + 2 * margin || ends.len() < 2 {
            self.queue(rounds, batch)?;
            // SAFETY: the handle is the driver's.
            unsafe { self.driver.cuEventSynchronize(self.events[0]) }?;
            let now = start.elapsed();
            ends.extend((now >= margin && (now <= margin + time || ends.len() < 2)).then_some(now));
        }
        let mut blocks = 0_u64;
        // SAFETY: the destination is a local of that size.
        unsafe {
            self.driver
                .cuMemcpyDtoH_v2(HostPtr::new(&raw mut blocks), self.words, 8)
        }?;
        if blocks != self.blocks {
            return Err(Error::Wrong("not every launch ran once"));
        }
        let span = ends[ends.len() - 1] - ends[0];
        Ok(f64::from(batch) * (ends.len() - 1) as f64 / span.as_secs_f64())
    }
}

/// A process that runs [`contend`].
struct Tenant {
    process: Child,
    orders: Option<ChildStdin>,
    rates: BufReader<ChildStdout>,
}

impl Tenant {
    fn start(mut command: Command) -> Result<Self, Error> {
        let mut process = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let rates = BufReader::new(process.stdout.take().ok_or(Error::Ended)?);
        Ok(Self {
            orders: process.stdin.take(),
            process,
            rates,
        })
    }

    fn begin(&mut self, kernel: Length, time: Duration) -> Result<(), Error> {
        let orders = self.orders.as_mut().ok_or(Error::Ended)?;
        Ok(writeln!(
            orders,
            "{} {} {}",
            kernel.rounds,
            kernel.batch,
            time.as_millis()
        )?)
    }

    /// The seconds for each kernel.
    fn pace(&mut self) -> Result<f64, Error> {
        let mut line = String::new();
        self.rates.read_line(&mut line)?;
        line.trim()
            .parse()
            .map(f64::recip)
            .map_err(|_| Error::Ended)
    }

    fn pace_alone(&mut self, kernel: Length, time: Duration) -> Result<f64, Error> {
        self.begin(kernel, time)?;
        self.pace()
    }

    /// Adds rounds until a kernel takes that many seconds, and returns it with what it does take.
    fn lengthen(
        &mut self,
        mut kernel: Length,
        seconds: f64,
        time: Duration,
    ) -> Result<(Length, f64), Error> {
        loop {
            let pace = self.pace_alone(kernel, time)?;
            if pace >= seconds || kernel.rounds >= MAX_ROUNDS {
                return Ok((kernel, pace));
            }
            kernel.rounds += if 4.0 * pace < seconds {
                kernel.rounds
            } else {
                kernel.rounds / 8
            };
        }
    }
}

impl Drop for Tenant {
    fn drop(&mut self) {
        self.orders = None;
        let _ = self.process.wait();
    }
}

/// A kernel, and how many are launched between events.
#[derive(Clone, Copy)]
struct Length {
    rounds: u32,
    batch: u32,
}

/// Prints the shares of tenants of weights 1 and 3, whose commands run [`contend`], over `time`.
pub fn compare_shares(commands: [Command; 2], time: Duration) -> Result<(), Error> {
    let [light, heavy] = commands.map(Tenant::start);
    let (mut light, mut heavy) = (light?, heavy?);
    let first = Length {
        rounds: 16,
        batch: 10,
    };
    let (short, pace) = light.lengthen(first, SHORT_KERNEL.as_secs_f64(), time / 200)?;
    let rounds = short.rounds.saturating_mul(LONG).min(MAX_ROUNDS);
    let (long, _) = light.lengthen(
        Length { rounds, batch: 1 },
        pace * f64::from(LONG),
        time / 200,
    )?;
    println!("{:>22}  {:>17}", "Kernels, ms", "Shares, %");
    println!("  weight 1    weight 3  weight 1 weight 3   Ratio    Off 3 by");
    for kernels in [[short, short], [long, short], [short, long]] {
        // Alone both before and after, so that a drift in the machine's speed cancels.
        let mut alone = [0.0; 2];
        let mut add_paces_alone = |tenant: &mut Tenant| {
            let mut each = alone.iter_mut().zip(kernels);
            each.try_for_each(|(mean, kernel)| {
                tenant
                    .pace_alone(kernel, time / 10)
                    .map(|pace| *mean += pace / 2.0)
            })
        };
        add_paces_alone(&mut light)?;
        light.begin(kernels[0], time)?;
        heavy.begin(kernels[1], time)?;
        let together = [light.pace()?, heavy.pace()?];
        add_paces_alone(&mut light)?;
        let [first, second] = [0, 1].map(|index| 100.0 * alone[index] / together[index]);
        let ([one, other], ratio) = (alone.map(|pace| 1000.0 * pace), second / first);
        let error = 100.0 * (ratio / 3.0 - 1.0);
        println!(
            "{one:>10.1}  {other:>10.1}  {first:>8.1} {second:>8.1}  {ratio:>6.2}  {error:>+9.1}%"
        );
    }
    Ok(())
}
