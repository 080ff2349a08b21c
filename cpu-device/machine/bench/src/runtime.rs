//! The things that are timed: the PTX machine, and OpenCL.

use std::ptr::null_mut;

use margay_ptx_machine::{Geometry, Module, Program, Source, Standalone};
use opencl3::command_queue::CommandQueue;
use opencl3::context::Context;
use opencl3::device::{CL_DEVICE_TYPE_CPU, Device, get_all_devices};
use opencl3::kernel::{ExecuteKernel, Kernel};
use opencl3::memory::{Buffer, CL_MEM_READ_WRITE};
use opencl3::types::CL_BLOCKING;

use crate::Result;
use crate::workload::{SOURCE, Workload};

/// Calls a function that runs a kernel to its end, as often as it likes.
pub type Timer<'a> = &'a mut dyn FnMut(&mut dyn FnMut() -> Result) -> Result;

pub trait Runtime {
    /// Sets up the buffers `a`, `b` and `out`, hands the kernel to the timer, and returns `out`.
    fn run(&self, workload: &Workload, buffers: [&[f32]; 3], timer: Timer<'_>) -> Result<Vec<f32>>;
}

pub struct Machine {
    device: Standalone,
    module: Module,
}

impl Machine {
    pub fn new() -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let [source, ptx] = ["kernels.cu", "kernels.ptx"]
            .map(|name| folder.path().join(name).display().to_string());
        std::fs::write(&source, SOURCE)?;
        margay_cc::run(&["-O3", "-ptx", &source, "-o", &ptx].map(String::from))?;
        let program = Program::link(&[Source {
            name: "kernels.ptx",
            text: &std::fs::read(ptx)?,
        }])?;
        let device = Standalone::default();
        Ok(Self {
            module: device.load(program),
            device,
        })
    }
}

impl Runtime for Machine {
    fn run(&self, workload: &Workload, buffers: [&[f32]; 3], timer: Timer<'_>) -> Result<Vec<f32>> {
        let [a, b, out] = buffers.map(|values| self.device.upload(values));
        let [grid, block] = [workload.grid, workload.block].map(|[x, y]| [x, y, 1]);
        let (geometry, arguments) = (Geometry::new(grid, block), [a, b, out, workload.n.into()]);
        timer(&mut || {
            Ok(self
                .device
                .run(&self.module, workload.kernel, geometry, &arguments)?)
        })?;
        Ok(self.device.read(out, buffers[2].len()))
    }
}

/// The first CPU device that the OpenCL loader finds.
pub struct OpenCl {
    context: Context,
    queue: CommandQueue,
    program: opencl3::program::Program,
}

impl OpenCl {
    pub fn new() -> Result<Self> {
        let device = *get_all_devices(CL_DEVICE_TYPE_CPU)?
            .first()
            .ok_or("no OpenCL CPU device")?;
        let context = Context::from_device(&Device::new(device))?;
        let queue = CommandQueue::create_default(&context, 0)?;
        let program =
            opencl3::program::Program::create_and_build_from_source(&context, SOURCE, "")?;
        Ok(Self {
            context,
            queue,
            program,
        })
    }

    fn upload(&self, values: &[f32]) -> Result<Buffer<f32>> {
        // SAFETY: there is no host pointer, and the write is done when the call returns.
        unsafe {
            let mut buffer =
                Buffer::create(&self.context, CL_MEM_READ_WRITE, values.len(), null_mut())?;
            self.queue
                .enqueue_write_buffer(&mut buffer, CL_BLOCKING, 0, values, &[])?;
            Ok(buffer)
        }
    }
}

impl Runtime for OpenCl {
    fn run(&self, workload: &Workload, buffers: [&[f32]; 3], timer: Timer<'_>) -> Result<Vec<f32>> {
        let [a, b, out] = buffers.map(|values| self.upload(values));
        let (a, b, out, kernel) = (
            a?,
            b?,
            out?,
            Kernel::create(&self.program, workload.kernel)?,
        );
        let block = workload.block.map(|threads| threads as usize);
        let total = [0, 1].map(|axis| workload.grid[axis] as usize * block[axis]);
        timer(&mut || {
            let mut launch = ExecuteKernel::new(&kernel);
            // SAFETY: these are the kernel's parameters, and the workload sized the buffers for it.
            unsafe {
                launch
                    .set_arg(&a)
                    .set_arg(&b)
                    .set_arg(&out)
                    .set_arg(&workload.n);
                launch
                    .set_global_work_sizes(&total)
                    .set_local_work_sizes(&block);
                launch.enqueue_nd_range(&self.queue)?;
            }
            Ok(self.queue.finish()?)
        })?;
        let mut output = buffers[2].to_vec();
        // SAFETY: the buffer has this length, and the read is done when the call returns.
        unsafe {
            self.queue
                .enqueue_read_buffer(&out, CL_BLOCKING, 0, &mut output, &[])?
        };
        Ok(output)
    }
}
