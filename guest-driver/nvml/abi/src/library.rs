//! A loaded NVML.

use std::ffi::{CStr, CString, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{NonNull, null_mut};

use margay_abi::{Driver, HostPtr, Pod, Result, Uuid};

use crate::*;

/// The name by which programs load NVML.
pub const SONAME: &str = "libnvidia-ml.so.1";

/// An initialized library with NVML's C ABI. It is never unloaded.
///
/// Each function in the call table is a method. One that the library lacks is not supported.
pub struct Nvml(Driver);

impl Nvml {
    /// The NVML beside the driver at this path, or else the one that the dynamic loader finds.
    pub fn open(driver: Option<&Path>) -> Result<Self> {
        let path = driver.map_or(SONAME.into(), |driver| driver.with_file_name(SONAME));
        let path = CString::new(path.as_os_str().as_bytes()).unwrap_or_default();
        // SAFETY: a library of this name is NVML, and only its symbols are looked up.
        unsafe {
            let nvml = Self(Driver::open(&path).map_err(|_| status::LIBRARY_NOT_FOUND)?);
            nvml.nvmlInit_v2().map(|()| nvml)
        }
    }

    fn function(&self, name: &CStr) -> Result<NonNull<c_void>> {
        self.0.symbol(name).ok_or(status::NOT_SUPPORTED)
    }

    /// The result that a call writes through one pointer.
    pub fn value<T: Pod>(call: impl FnOnce(*mut T) -> Result) -> Result<T> {
        let mut value = T::zeroed();
        call(&mut value).map(|()| value)
    }

    /// The text that a call writes into a buffer of a given length.
    pub fn text(call: impl FnOnce(*mut u8, u32) -> Result) -> Result<String> {
        let mut buffer = [0; 1025];
        call(buffer.as_mut_ptr(), 1024)?;
        let text = CStr::from_bytes_until_nul(&buffer).unwrap_or_default();
        Ok(text.to_string_lossy().into_owned())
    }

    /// The list that a call gives, which may grow between two calls.
    fn list<T: Pod>(call: impl Fn(*mut T, &mut u32) -> Result) -> Result<Vec<T>> {
        let mut items = Vec::new();
        for _ in 0..8 {
            let mut count = items.len().try_into().map_err(|_| status::MEMORY)?;
            let room = if count == 0 {
                null_mut()
            } else {
                items.as_mut_ptr()
            };
            match call(room, &mut count) {
                Err(status::INSUFFICIENT_SIZE) => items.resize(count as usize + 16, T::zeroed()),
                Err(status::NOT_FOUND) => return Ok(Vec::new()),
                outcome => {
                    items.truncate(count as usize);
                    return outcome.map(|()| items);
                }
            }
        }
        Err(status::INSUFFICIENT_SIZE)
    }

    /// The GPU or MIG instance that CUDA knows by this UUID.
    pub fn device(&self, uuid: Uuid) -> Result<Gpu> {
        let named = |name: String| {
            let name = CString::new(name).unwrap_or_default();
            // SAFETY: the pointers are to locals.
            Self::value(|gpu| unsafe { self.nvmlDeviceGetHandleByUUID(name.as_ptr(), gpu) })
        };
        named(uuid.to_string()).or_else(|_| named(uuid.to_string().replacen("GPU", "MIG", 1)))
    }

    /// A device's memory.
    pub fn memory(&self, gpu: Gpu) -> Result<Memory> {
        // SAFETY: the pointer is to a local.
        Self::value(|memory| unsafe { self.nvmlDeviceGetMemoryInfo(gpu, memory) })
    }

    /// How busy a device is.
    pub fn utilization(&self, gpu: Gpu) -> Result<Utilization> {
        // SAFETY: the pointer is to a local.
        Self::value(|rates| unsafe { self.nvmlDeviceGetUtilizationRates(gpu, rates) })
    }

    /// A device's place on the bus.
    pub fn pci(&self, gpu: Gpu) -> Result<PciInfo> {
        // SAFETY: the pointer is to a local.
        Self::value(|info| unsafe { self.nvmlDeviceGetPciInfo_v3(gpu, info) })
    }

    /// The driver's release.
    pub fn driver_version(&self) -> Result<String> {
        // SAFETY: the buffer has the length given.
        Self::text(|text, len| unsafe { self.nvmlSystemGetDriverVersion(text, len) })
    }

    /// The processes that compute on a device.
    pub fn processes(&self, gpu: Gpu) -> Result<Vec<Process>> {
        // SAFETY: there is room for `count` of them.
        Self::list(|room, count| unsafe {
            self.nvmlDeviceGetComputeRunningProcesses_v3(gpu, count, room)
        })
    }

    /// The newest sample of each process that has used a device since a time, in microseconds
    /// since 1970.
    pub fn activity(&self, gpu: Gpu, since: u64) -> Result<Vec<ProcessSample>> {
        // SAFETY: there is room for `count` of them.
        let mut samples = Self::list(|room, count| unsafe {
            self.nvmlDeviceGetProcessUtilization(gpu, room, count, since)
        })?;
        samples.sort_by_key(|sample| (sample.pid, std::cmp::Reverse(sample.time)));
        samples.dedup_by_key(|sample| sample.pid);
        Ok(samples)
    }
}

include!(concat!(env!("OUT_DIR"), "/methods.rs"));
