//! The CPU device's driver, and the two exports of its by which routines run in a stream.

use std::ffi::{CStr, c_char, c_void};
use std::mem::transmute;
use std::ptr::{self, NonNull};
use std::sync::LazyLock;

use margay_abi::{Context, DevicePtr, Driver, HostPtr, Status, Stream};
use margay_cpu_maths::{Axis, Format, Layout, Number};

use crate::error::{Error, Result, require};

type Run = extern "C" fn(data: *mut Job, running: *mut c_void) -> Status;
type Release = extern "C" fn(data: *mut Job);
type Submit = unsafe extern "C" fn(Stream, *const c_char, Run, Release, *mut Job) -> Status;
type Reach =
    unsafe extern "C" fn(running: *mut c_void, DevicePtr, len: usize, writes: bool) -> bool;

/// How a routine ends. An error is sticky, like a kernel's.
pub type Outcome<T = ()> = margay_abi::Result<T>;

type Job = Box<dyn Fn(&mut Memory) -> Outcome + Send + Sync>;

pub struct Device {
    pub driver: Driver,
    submit: Submit,
    reach: Reach,
}

static DEVICE: LazyLock<Option<Device>> = LazyLock::new(|| {
    // SAFETY: the soname is the driver's, and the types are those of the CPU device's exports.
    unsafe {
        let driver = Driver::open(c"libcuda.so.1").ok()?;
        Some(Device {
            submit: transmute::<NonNull<c_void>, Submit>(driver.symbol(c"margayCpuSubmit")?),
            reach: transmute::<NonNull<c_void>, Reach>(driver.symbol(c"margayCpuReach")?),
            driver,
        })
    }
});

/// The driver, with a context current. As in the runtime, that is device 0's if none was.
pub fn current() -> Result<&'static Device> {
    let device = DEVICE
        .as_ref()
        .ok_or(Error::Unsupported("any driver but the CPU device"))?;
    let (driver, mut context) = (&device.driver, Context::NULL);
    // SAFETY: the pointers are to a local.
    let mut activate = || unsafe {
        driver.cuInit(0)?;
        driver.cuCtxGetCurrent(&mut context)?;
        if context.is_null() {
            driver.cuDevicePrimaryCtxRetain(&mut context, 0)?;
            driver.cuCtxSetCurrent(context)?;
        }
        Ok(device)
    };
    activate().map_err(|_: Status| Error::NoDevice)
}

impl Device {
    /// Checks that the current context may use a range.
    pub fn check(&self, start: DevicePtr, len: usize, writes: bool) -> Result {
        // SAFETY: without a run, the driver only looks the range up.
        require(unsafe { (self.reach)(ptr::null_mut(), start, len, writes) })
    }

    /// Has `routine` run in the stream's order.
    pub fn submit(
        &self,
        name: &'static CStr,
        stream: Stream,
        routine: impl Fn(&mut Memory) -> Outcome + Send + Sync + 'static,
    ) -> Result {
        extern "C" fn run(job: *mut Job, running: *mut c_void) -> Status {
            // SAFETY: the driver passes the job back until it releases it.
            unsafe { (*job)(&mut Memory(running)) }.into()
        }
        extern "C" fn release(job: *mut Job) {
            // SAFETY: the driver releases a job once, after its last run.
            drop(unsafe { Box::from_raw(job) });
        }
        let job: Box<Job> = Box::new(Box::new(routine));
        // SAFETY: the name is static, and the two functions take this job.
        let status =
            unsafe { (self.submit)(stream, name.as_ptr(), run, release, Box::into_raw(job)) };
        status.ok().map_err(|_| Error::Execution)
    }

    pub fn synchronize(&self, stream: Stream) -> Result {
        // SAFETY: the driver checks the handle.
        unsafe { self.driver.cuStreamSynchronize(stream) }.map_err(|_| Error::Execution)
    }
}

/// The memory that a running routine may reach. It lends one range at a time, so none alias.
pub struct Memory(*mut c_void);

impl Memory {
    /// The bytes of a range. They must only be read, unless `writes`.
    fn reach(&mut self, start: DevicePtr, len: usize, writes: bool) -> Outcome<*mut [u8]> {
        // SAFETY: the pointer is the driver's, and a `Memory` lasts only as long as its run.
        let is_allowed = |device: &Device| unsafe { (device.reach)(self.0, start, len, writes) };
        let first = match len {
            0 => ptr::dangling_mut(),
            _ if DEVICE.as_ref().is_some_and(is_allowed) => HostPtr::at(start).cast(),
            _ => return Err(Status::ILLEGAL_ADDRESS),
        };
        Ok(ptr::slice_from_raw_parts_mut(first, len))
    }

    pub fn bytes(&mut self, start: DevicePtr, len: usize) -> Outcome<&[u8]> {
        // SAFETY: the driver keeps the range mapped until the run ends.
        Ok(unsafe { &*self.reach(start, len, false)? })
    }

    pub fn bytes_mut(&mut self, start: DevicePtr, len: usize) -> Outcome<&mut [u8]> {
        // SAFETY: as for `bytes`, and the range is writable.
        Ok(unsafe { &mut *self.reach(start, len, true)? })
    }
}

/// What a routine makes of running out of host memory.
pub fn allocated<T>(values: Option<T>) -> Outcome<T> {
    values.ok_or(Status::LAUNCH_OUT_OF_RESOURCES)
}

/// An array of numbers in device memory.
#[derive(Clone, Debug)]
pub struct Array {
    pub start: DevicePtr,
    pub layout: Layout,
}

impl Array {
    /// The array whose axes have these lengths and strides, the fastest last.
    pub fn new(start: DevicePtr, format: Format, axes: &[(usize, i64)]) -> Result<Self> {
        let axes: Vec<_> = axes
            .iter()
            .map(|&(len, stride)| Axis { len, stride })
            .collect();
        let layout = Layout::new(format, &axes).ok_or(Error::Invalid)?;
        Ok(Self { start, layout })
    }

    /// The same layout at another address.
    pub fn at(&self, start: DevicePtr) -> Self {
        Self {
            start,
            ..self.clone()
        }
    }

    pub fn check(&self, device: &Device, writes: bool) -> Result {
        device.check(self.start, self.layout.extent(), writes)
    }

    pub fn load(&self, memory: &mut Memory) -> Outcome<Vec<Number>> {
        allocated(
            self.layout
                .load(memory.bytes(self.start, self.layout.extent())?),
        )
    }

    pub fn store(&self, memory: &mut Memory, values: &[Number]) -> Outcome {
        self.layout
            .store(values, memory.bytes_mut(self.start, self.layout.extent())?);
        Ok(())
    }
}
