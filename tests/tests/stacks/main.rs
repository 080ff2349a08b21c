//! Margay on the stacks that people run, and `margay doctor` on those that are set up wrongly.
//!
//! They need `cargo xtask dist`, and the ignored ones `cargo xtask setup`.

mod cloud_hypervisor;
mod definitions;
mod doctor;
mod inner;
mod lab;
mod libvirt;
mod network;
mod qemu;
mod xen;

use std::process::ExitCode;

use margay_tests::{Result, Trial, run_trials, trial};

/// A test that only `cargo xtask test --full` runs, since it boots guests in guests or the like.
fn slow(name: impl Into<String>, test: impl FnOnce() -> Result<()> + Send + 'static) -> Trial {
    trial(name, test).with_ignored_flag(true)
}

fn main() -> ExitCode {
    let all = [
        cloud_hypervisor::trials(),
        definitions::trials(),
        doctor::trials(),
        libvirt::trials(),
        network::trials(),
        qemu::trials(),
        xen::trials(),
    ];
    run_trials(all.into_iter().flatten().collect())
}
