//! Runs file tests on whichever `libcuda.so.1` the dynamic loader finds.

use std::ffi::CString;
use std::process::ExitCode;

use margay_abi::{Driver, HostPtr, Status};
use margay_ptx_filetests::{Argument, Device, Error, Launch, Result, run_files};

/// The first device of a driver, with its primary context current.
struct FirstDevice(Driver);

fn failed(call: &'static str) -> impl Fn(Status) -> Error {
    move |status| Error::Device(format!("{call}: {status:?}"))
}

macro_rules! call {
    ($driver:expr, $function:ident($($argument:expr),*)) => {
        $driver.$function($($argument),*).map_err(failed(stringify!($function)))
    };
}

impl FirstDevice {
    fn open() -> Result<Self> {
        let (mut device, mut context) = Default::default();
        // SAFETY: a library of this name implements the driver API, and the pointers are valid.
        unsafe {
            let driver =
                Driver::open(c"libcuda.so.1").map_err(|why| Error::Device(why.to_string()))?;
            call!(driver, cuInit(0))?;
            call!(driver, cuDeviceGet(&raw mut device, 0))?;
            call!(driver, cuDevicePrimaryCtxRetain(&raw mut context, device))?;
            call!(driver, cuCtxSetCurrent(context))?;
            Ok(Self(driver))
        }
    }
}

impl Device for FirstDevice {
    fn run(&mut self, ptx: &str, launch: &Launch, arguments: &mut [Argument]) -> Result {
        let text = |text: &str| CString::new(text).map_err(|_| Error::Syntax("a NUL".into()));
        let (ptx, name, driver) = (text(ptx)?, text(&launch.kernel)?, &self.0);
        let (mut module, mut function, mut values) = (
            Default::default(),
            Default::default(),
            vec![0; arguments.len()],
        );
        let ([x, y, z], [width, height, depth], shared) =
            (launch.grid, launch.block, launch.shared_bytes);
        // SAFETY: each pointer is valid for the length that goes with it. Each argument has eight
        // bytes, of which the driver reads as many as the kernel's parameter has.
        unsafe {
            call!(
                driver,
                cuModuleLoadData(&raw mut module, HostPtr::new(ptx.as_ptr()))
            )?;
            call!(
                driver,
                cuModuleGetFunction(&raw mut function, module, name.as_ptr())
            )?;
            for (value, argument) in values.iter_mut().zip(&*arguments) {
                match argument {
                    Argument::Value(bits) => *value = *bits,
                    Argument::Buffer(bytes) => {
                        call!(driver, cuMemAlloc_v2(value, bytes.len().max(1)))?;
                        call!(
                            driver,
                            cuMemcpyHtoD_v2(*value, HostPtr::new(bytes.as_ptr()), bytes.len())
                        )?;
                    }
                }
            }
            let pointers: Vec<_> = values.iter().map(|value| HostPtr::new(value)).collect();
            let (pointers, stream) = (HostPtr::new(pointers.as_ptr()), Default::default());
            if launch.cooperative {
                call!(
                    driver,
                    cuLaunchCooperativeKernel(
                        function, x, y, z, width, height, depth, shared, stream, pointers
                    )
                )?;
            } else {
                call!(
                    driver,
                    cuLaunchKernel(
                        function,
                        x,
                        y,
                        z,
                        width,
                        height,
                        depth,
                        shared,
                        stream,
                        pointers,
                        HostPtr::NULL
                    )
                )?;
            }
            call!(driver, cuCtxSynchronize())?;
            for (&address, argument) in values.iter().zip(arguments) {
                if let Argument::Buffer(bytes) = argument {
                    call!(
                        driver,
                        cuMemcpyDtoH_v2(HostPtr::new(bytes.as_mut_ptr()), address, bytes.len())
                    )?;
                    call!(driver, cuMemFree_v2(address))?;
                }
            }
            call!(driver, cuModuleUnload(module))
        }
    }
}

fn main() -> ExitCode {
    let paths: Vec<_> = std::env::args_os().skip(1).collect();
    if paths.is_empty() {
        eprintln!("usage: margay-ptx-filetests FILE...");
        return ExitCode::FAILURE;
    }
    let (count, failures) = match FirstDevice::open() {
        Ok(mut device) => run_files(&paths, &mut device),
        Err(error) => (0, vec![error.to_string()]),
    };
    failures
        .iter()
        .for_each(|failure| println!("FAILED {failure}"));
    println!("{count} launches, {} failures", failures.len());
    if failures.is_empty() {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}
