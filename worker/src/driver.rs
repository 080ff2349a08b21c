//! Loads a driver, and asks it what does not change.

use std::ffi::{CStr, CString, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use margay_abi::{Device, DeviceAttribute, Driver, OpenError, Result, Status};
use margay_wire::messages::{DeviceInfo, Machine};

/// The first version with `cuFuncGetParamInfo`, without which no launch can be carried.
const OLDEST_VERSION: i32 = 12_040;
/// Attributes up to this number are asked for, so that those of newer drivers come along.
const ATTRIBUTE_COUNT: u32 = 192;

/// Why a driver cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum DriverError {
    /// The dynamic loader finds no driver of NVIDIA's.
    #[error(
        "NVIDIA's driver (libcuda.so.1) is not installed: install release 550 or later, or use --gpu cpu"
    )]
    Missing,
    /// The library does not load.
    #[error(
        "cannot load the driver ({0}): check the path, and that Margay's lib folder is beside its bin folder"
    )]
    Unloadable(#[from] OpenError),
    /// The library is the one that forwards to a worker.
    #[error(
        "{0:?} is Margay's guest library, not a driver: take its folder out of LD_LIBRARY_PATH"
    )]
    GuestLibrary(CString),
    /// The library does not say which version it is.
    #[error("{0:?} is no CUDA driver: name a library with the driver API, and no toolkit's stub")]
    NotADriver(CString),
    /// The driver is too old.
    #[error(
        "the driver supports CUDA {}, and Margay needs {}: install NVIDIA's release 550 or later",
        dotted(*.0),
        dotted(OLDEST_VERSION)
    )]
    TooOld(i32),
    /// The driver does not start.
    #[error(
        "the driver does not start ({0}): check that nvidia-smi works for this user, or use --gpu cpu"
    )]
    Init(Status),
}

fn dotted(version: i32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

/// Loads the driver at `path`, or NVIDIA's. From here on, nothing tells the two apart.
pub fn load(path: Option<&Path>) -> Result<Driver, DriverError> {
    let path = match path {
        Some(path) => CString::new(path.as_os_str().as_bytes()).unwrap_or_default(),
        None => locate_nvidia().ok_or(DriverError::Missing)?,
    };
    // SAFETY: the operator chose this library as the driver.
    let driver = unsafe { Driver::open(&path) }?;
    if driver.symbol(c"margayGuestProtocol").is_some() {
        return Err(DriverError::GuestLibrary(path));
    }
    let mut version = 0;
    // SAFETY: the pointer is to a local.
    match unsafe { driver.cuDriverGetVersion(&mut version) } {
        Err(_) => Err(DriverError::NotADriver(path)),
        Ok(()) if version < OLDEST_VERSION => Err(DriverError::TooOld(version)),
        Ok(()) => Ok(driver),
    }
}

/// Has cudarc find and load NVIDIA's driver, and returns its path.
///
/// Calls do not go through cudarc, whose result type is a closed enum and which panics on a
/// missing symbol.
fn locate_nvidia() -> Option<CString> {
    use cudarc::driver::sys::{culib, is_culib_present};
    let mut found = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: `culib` panics only when the library is absent, and never unloads it. `dladdr` fills
    // `found` in when it succeeds, with a name that lasts as long as the library.
    unsafe {
        let library = is_culib_present().then(|| culib())?;
        let address = *library.get::<*const c_void>(b"cuInit\0").ok()?;
        (libc::dladdr(address, found.as_mut_ptr()) != 0)
            .then(|| CStr::from_ptr(found.assume_init().dli_fname).to_owned())
    }
}

/// Loads and starts a driver, and describes its devices.
pub fn probe(path: Option<&Path>) -> Result<Machine, DriverError> {
    start(&load(path)?, 0).map_err(DriverError::Init)
}

/// Starts a driver, and describes its devices.
pub fn start(driver: &Driver, flags: u32) -> Result<Machine> {
    let (mut driver_version, mut count) = (0, 0);
    // SAFETY: the pointers are to locals.
    unsafe {
        driver.cuInit(flags)?;
        driver.cuDriverGetVersion(&mut driver_version)?;
        driver.cuDeviceGetCount(&mut count)?;
    }
    let devices = (0..count)
        .map(|device| describe(driver, device))
        .collect::<Result<_>>()?;
    Ok(Machine {
        driver_version,
        devices,
    })
}

fn describe(driver: &Driver, device: Device) -> Result<DeviceInfo> {
    let text = |buffer: &[u8]| {
        CStr::from_bytes_until_nul(buffer)
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned()
    };
    let (mut name, mut bus_id, mut info) = ([0; 256], [0; 32], DeviceInfo::default());
    // SAFETY: the pointers are to locals, which are longer than the driver is told.
    unsafe {
        driver.cuDeviceGetName(name.as_mut_ptr(), 255, device)?;
        driver.cuDeviceGetPCIBusId(bus_id.as_mut_ptr(), 31, device)?;
        driver.cuDeviceGetUuid_v2(&mut info.uuid, device)?;
        driver.cuDeviceTotalMem_v2(&mut info.memory, device)?;
    }
    let attribute = |number| {
        let mut value = 0;
        // SAFETY: the pointer is to a local.
        unsafe { driver.cuDeviceGetAttribute(&mut value, DeviceAttribute(number), device) }.ok()?;
        Some(value)
    };
    let attributes = (0..ATTRIBUTE_COUNT).map(attribute).collect();
    Ok(DeviceInfo {
        name: text(&name),
        bus_id: text(&bus_id),
        attributes,
        ..info
    })
}
