//! The whole chain at once: a child process copies a buffer to each GPU and back.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::fs::File;
use std::io::{self, Seek};
use std::process::{Command, ExitCode, ExitStatus, Stdio};
use std::ptr;

use anyhow::{Result, anyhow, ensure};
use libloading::Library;
use margay_node::Installation;
use rustix::fs::{MemfdFlags, memfd_create};

use super::report::Report;

const LEN: usize = 1 << 20;

/// Has `run` run the child, and reports what that said.
pub fn check(
    report: &mut Report,
    installation: &Installation,
    run: impl FnOnce(&mut Command) -> Result<ExitStatus>,
) {
    let attempt = || {
        let mut output = File::from(memfd_create(c"trial", MemfdFlags::CLOEXEC)?);
        let mut command = Command::new(installation.program());
        command.arg("trial").stdin(Stdio::null());
        command.stdout(output.try_clone()?);
        let status = run(command.stderr(output.try_clone()?))?;
        output.rewind()?;
        anyhow::Ok((status, io::read_to_string(output)?))
    };
    let mut link = report.on("round trip");
    match attempt() {
        Ok((status, said)) if status.success() => {
            for line in said.lines() {
                match line.strip_prefix("margay: ") {
                    Some(warning) => link.warning(warning),
                    None => link.ok(line),
                }
            }
        }
        // The library's own line comes first, and has the cure.
        Ok((status, said)) => match said.lines().find_map(|line| line.strip_prefix("margay: ")) {
            Some(reason) => link.fault(reason),
            None => link.fault(format_args!("it ended with {status}: see the host's log")),
        },
        Err(error) => link.fault(error),
    }
}

/// Calls a function of the driver API, whose parameters have these types.
macro_rules! call {
    ($library:expr, $name:ident($($argument:expr => $type:ty),*)) => {{
        let name = stringify!($name);
        let function = $library.get::<unsafe extern "C" fn($($type),*) -> c_int>(name.as_bytes())?;
        let status = function($($argument),*);
        ensure!(status == 0, "{name} returned CUDA error {status}: see the host's log");
    }};
}

/// `margay trial`, the child.
pub fn run() -> Result<ExitCode> {
    let path = Installation::current()?.libraries().join("libcuda.so.1");
    let sent: Vec<u8> = (0..=250).cycle().take(LEN).collect();
    // SAFETY: it is Margay's own library, these are the types that `cuda.h` declares, and each
    // buffer is as long as its call is told.
    unsafe {
        let cuda = Library::new(&path)
            .map_err(|error| anyhow!("cannot load {path:?} ({error}): install Margay again"))?;
        // Its threads outlive this function.
        let cuda = std::mem::ManuallyDrop::new(cuda);
        let mut count = 0;
        call!(cuda, cuInit(0 => c_uint));
        call!(cuda, cuDeviceGetCount(&raw mut count => *mut c_int));
        for device in 0..count {
            let (mut name, mut context, mut memory) = ([0; 256], ptr::null_mut(), 0);
            let mut back = vec![0; LEN];
            call!(cuda, cuDeviceGetName(name.as_mut_ptr() => *mut c_char, 255 => c_int, device => c_int));
            call!(cuda, cuDevicePrimaryCtxRetain(&raw mut context => *mut *mut c_void, device => c_int));
            call!(cuda, cuCtxSetCurrent(context => *mut c_void));
            call!(cuda, cuMemAlloc_v2(&raw mut memory => *mut u64, LEN => usize));
            call!(cuda, cuMemcpyHtoD_v2(memory => u64, sent.as_ptr() => *const u8, LEN => usize));
            call!(cuda, cuMemcpyDtoH_v2(back.as_mut_ptr() => *mut u8, memory => u64, LEN => usize));
            let name = CStr::from_ptr(name.as_ptr()).to_string_lossy();
            ensure!(
                back == sent,
                "GPU {device} ({name}) changed a buffer: do not use it"
            );
            println!("1 MiB went to GPU {device} ({name}) and came back");
        }
    }
    Ok(ExitCode::SUCCESS)
}
