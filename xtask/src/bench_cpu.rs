//! `cargo xtask bench-cpu`: times the CPU device's interpreter beside two OpenCL runtimes.

use anyhow::Result;

use crate::process::{Run, cargo};
use crate::setup;

const POCL_PACKAGES: &[&str] = &["ocl-icd-libopencl1", "pocl-opencl-icd"];
const INTEL_WHEELS: &[&str] = &[
    "intel-cmplr-lib-rt==2026.2.1",
    "intel-opencl-rt==2026.2.1",
    "tbb==2023.2.0",
];

pub fn run() -> Result<()> {
    setup::base()?;
    setup::install_packages(POCL_PACKAGES)?;
    let mut bench = cargo(&["run", "--release", "--package", "margay-ptx-bench", "--"]);
    bench.arg("PoCL=libpocl.so.2");
    if cfg!(target_arch = "x86_64") {
        let intel = setup::wheel_libraries("intel-opencl", INTEL_WHEELS)?;
        bench.arg(format!("Intel={}", intel.join("libintelocl.so").display()));
    }
    bench.run()
}
