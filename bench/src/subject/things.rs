//! The things that the subject holds many of, and the process at the far end of its pipes.

use std::env;
use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use margay_abi::*;

use super::{BATCH, KERNEL, Subject, time};
use crate::side::{Side, Turn};
use crate::work::Thing;
use crate::{Error, Work};

pub enum Held {
    Allocation(DevicePtr),
    Event(Event),
    Module(Module),
    Client(#[expect(dead_code, reason = "it is held until it is dropped")] Side),
}

impl Subject {
    /// Times making and ending one thing, while `others` exist. A client's end is not timed.
    pub(super) fn time_one_more(&mut self, thing: Thing, others: usize) -> Result<Turn, Error> {
        while self.held.len() < others {
            self.held.push(self.make(thing)?);
        }
        if thing == Thing::Client {
            let start = Instant::now();
            return self.make(thing).map(|_client| Turn::once(start));
        }
        time(BATCH, || {
            (0..BATCH).try_for_each(|_| Ok::<_, Error>(self.end(self.make(thing)?)?))?;
            // Some of those calls are deferred.
            Ok(self.count().map(drop)?)
        })
    }

    fn make(&self, thing: Thing) -> Result<Held, Error> {
        let (mut address, mut event, mut module, mut kernel) = Default::default();
        let driver = &self.driver;
        // SAFETY: the pointers are to locals and constants.
        Ok(unsafe {
            match thing {
                Thing::Allocation => {
                    driver.cuMemAlloc_v2(&mut address, 4096)?;
                    Held::Allocation(address)
                }
                Thing::Event => {
                    driver.cuEventCreate(&mut event, 0)?;
                    Held::Event(event)
                }
                Thing::Module => {
                    driver.cuModuleLoadData(&mut module, HostPtr::new(KERNEL.as_ptr()))?;
                    driver.cuModuleGetFunction(&mut kernel, module, c"count".as_ptr())?;
                    Held::Module(module)
                }
                Thing::Client => Held::Client(another_client()?),
            }
        })
    }

    fn end(&self, held: Held) -> Result {
        // SAFETY: each was made by this driver, and is ended once.
        unsafe {
            match held {
                Held::Allocation(address) => self.driver.cuMemFree_v2(address),
                Held::Event(event) => self.driver.cuEventDestroy_v2(event),
                Held::Module(module) => self.driver.cuModuleUnload(module),
                Held::Client(_) => Ok(()),
            }
        }
    }
}

/// Another process like this one, which has finished a kernel.
fn another_client() -> Result<Side, Error> {
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args_os().skip(1));
    let mut side = Side::start(command)?;
    side.take_turn(Work::FirstKernel)?;
    Ok(side)
}

/// A process that sends back what it is sent.
pub struct Echoer(Child);

impl Echoer {
    pub fn start() -> Result<Self, Error> {
        let mut cat = Command::new("cat");
        Ok(Self(
            cat.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?,
        ))
    }

    pub fn time(&mut self) -> Result<Turn, Error> {
        let pipes = self.0.stdin.as_mut().zip(self.0.stdout.as_mut());
        let (there, back) = pipes.ok_or(Error::Ended)?;
        let mut round_trip = |_| {
            there
                .write_all(&[0])
                .and_then(|()| back.read_exact(&mut [0]))
        };
        Ok(time(BATCH, || (0..BATCH).try_for_each(&mut round_trip))?)
    }
}

impl Drop for Echoer {
    fn drop(&mut self) {
        // Waiting closes its input, which ends it.
        let _ = self.0.wait();
    }
}
