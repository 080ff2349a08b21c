//! The parts of `margay bench` that use a GPU of this host.

use std::ffi::OsStr;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use margay_abi::visible_devices;
use margay_bench::{
    Plan, Sides, compare_calls, compare_copies, compare_counts, compare_under_load, compare_upkeep,
    count_in_guest,
};
use margay_node::{GpuSpec, Installation, Node};

use super::through_margay;

/// A guest may pin three quarters of its RAM, and is given this much beyond a margin for that.
const GUEST_SPARE_BYTES: usize = 1 << 30;

/// A driver and its first device, which both sides use.
struct Ground {
    installation: Installation,
    gpu: GpuSpec,
    node: Node,
}

impl Ground {
    fn new(gpu: &GpuSpec) -> Result<Self> {
        Ok(Self {
            installation: Installation::current()?,
            gpu: gpu.clone(),
            node: Node::new(std::slice::from_ref(gpu))?,
        })
    }

    fn counting() -> Result<Self> {
        Self::new(&GpuSpec::Driver(Installation::current()?.counting_driver()))
    }

    fn is_cpu_device(&self) -> bool {
        self.node.driver() == self.installation.cpu_driver()
    }

    fn announce(&self, subject: &str) {
        let driver = self.node.driver();
        if self.is_cpu_device() {
            println!("\n{subject}, on the CPU device, which is not a GPU");
        } else if driver == self.installation.counting_driver() {
            println!("\n{subject}, on a driver that only counts launches");
        } else {
            println!("\n{subject}, on {}", driver.display());
        }
    }

    fn bench(&self, option: &str) -> Command {
        let mut command = Command::new(self.installation.program());
        command.args(["bench", option]);
        command
    }

    fn through_margay(&self, options: &[&str]) -> Command {
        let gpu = format!("--gpu={}", self.gpu);
        let options = options.iter().copied().chain([gpu.as_str()]);
        let options: Vec<_> = options.map(OsStr::new).collect();
        through_margay(self.installation.program(), &options)
    }

    fn compare<T>(
        &self,
        plan: Plan,
        subject: &str,
        comparison: impl FnOnce(Plan, Sides<'_>) -> Result<T, margay_bench::Error>,
    ) -> Result<T> {
        let size = format!("--largest-copy={}", plan.largest_copy);
        let native = &|| {
            let (mut command, first) = (self.bench("--serve"), self.node.devices().first());
            command.arg(self.node.driver()).arg(&size);
            command.envs(first.map(|uuid| (visible_devices::VARIABLE, uuid.to_string())));
            command
        };
        let margay = &|| {
            let mut command = self.through_margay(&[]);
            command.arg(&size);
            command
        };
        self.announce(subject);
        Ok(comparison(plan, Sides { native, margay })?)
    }
}

pub fn calls(plan: Plan, gpu: &GpuSpec) -> Result<()> {
    // The CPU device's kernels would compete with the two ends for the cores.
    let real = Some(Ground::new(gpu)?).filter(|ground| !ground.is_cpu_device());
    for ground in [Ground::counting()?].into_iter().chain(real) {
        ground.compare(plan, "Calls", |plan, sides| {
            compare_calls(plan, sides, || ground.bench("--echo"))
        })?;
    }
    Ok(())
}

pub fn copies(plan: Plan, gpu: &GpuSpec, picture: Option<&Path>) -> Result<()> {
    let plot = Ground::new(gpu)?.compare(plan, "Copies", compare_copies)?;
    picture.map_or(Ok(()), |path| {
        fs::write(path, plot.to_string()).with_context(|| format!("cannot write {path:?}"))
    })
}

pub fn load(plan: Plan) -> Result<()> {
    Ground::counting()?.compare(plan, "Too few cores", compare_under_load)
}

pub fn upkeep(plan: Plan, gpu: &GpuSpec) -> Result<()> {
    Ground::new(gpu)?.compare(plan, "Starting and idling", compare_upkeep)?;
    Ground::counting()?.compare(plan, "Many of a thing", compare_counts)
}

pub fn guest(plan: Plan, gpu: &GpuSpec) -> Result<()> {
    let real = Some(Ground::new(gpu)?).filter(|ground| !ground.is_cpu_device());
    let ground = real.map_or_else(Ground::counting, Ok)?;
    ground.announce("In a guest");
    let memory = format!(
        "--memory={}M",
        (plan.largest_pin * 3 / 2 + GUEST_SPARE_BYTES) >> 20
    );
    Ok(count_in_guest(plan, |largest_copy| {
        let mut command = ground.through_margay(&["--vm", &memory]);
        command.arg(format!("--largest-copy={largest_copy}"));
        command
    })?)
}
