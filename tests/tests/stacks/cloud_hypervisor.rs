//! cloud-hypervisor, by both routes. Debian has none, so `MARGAY_TEST_CLOUD_HYPERVISOR` names it.

use std::env;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::Duration;

use margay_tests::{Dist, Error, OnFile, Result, Trial, quote};
use margay_vm::{Accel, Image, KERNEL_ARGUMENTS};

use crate::inner::{self, Inner};
use crate::lab::{Lab, spell};
use crate::{qemu, slow};

const VARIABLE: &str = "MARGAY_TEST_CLOUD_HYPERVISOR";
/// The files that these tests boot, by the generic route and by the disk's.
pub const FILES: [&str; 2] = ["cloud-hypervisor.args", "cloud-hypervisor-disk.args"];

pub fn trials() -> Vec<Trial> {
    let name = |route: &str, test: &str| format!("cloud_hypervisor::{route}::{test}");
    let mut trials = vec![slow(
        name("generic", "numa_and_huge_pages"),
        numa_and_huge_pages,
    )];
    for (route, file, cpus) in [("generic", FILES[0], 1), ("disk", FILES[1], 3)] {
        trials.extend([
            slow(name(route, "samples_pause_and_reboot"), move || {
                life(file, cpus)
            }),
            slow(name(route, "hot_plugged"), move || hot_plugged(route, cpus)),
        ]);
    }
    trials
}

fn program() -> Result<PathBuf> {
    let path = env::var_os(VARIABLE)
        .ok_or_else(|| Error::Skipped(format!("{VARIABLE} names no cloud-hypervisor")))?;
    std::fs::canonicalize(&path).on_file(path)
}

/// This machine if its KVM runs guests at speed, and otherwise a guest of QEMU's.
fn lab_with_kvm() -> Result<Lab> {
    let image = Image::find(&Dist::find()?.libraries().join("guest"), "6.1".as_ref());
    match image.map(|image| Accel::detect(&image)) {
        Ok(Accel::Kvm) => Lab::here(),
        _ => Lab::nested(),
    }
}

fn boot<'a>(lab: &'a Lab, cpus: u32, options: &str) -> Result<Inner<'a>> {
    inner::pack(lab, "")?;
    let (program, api) = (spell(program()?), lab.special("api"));
    let command = format!(
        "{program} --api-socket {api} --cpus boot={cpus} --serial tty --console off --kernel kernel \
         --initramfs initramfs --cmdline '{KERNEL_ARGUMENTS}' {options}"
    );
    // It takes input only from a terminal.
    Inner::boot(lab, &format!("script -qfc {} /dev/null", quote(&command)))
}

fn ask(lab: &Lab, action: &str) -> Result<()> {
    let curl = format!(
        "curl --noproxy '*' -sSf -X PUT --unix-socket {}",
        lab.special("api")
    );
    lab.sh(&format!("{curl} http://localhost/api/v1/vm.{action}"))
        .map(drop)
}

fn workers(lab: &Lab) -> Result<usize> {
    let script = "for child in $(cat /proc/$(cat backend.pid)/task/*/children); do
        tr '\\0' ' ' </proc/$child/cmdline; done; true";
    Ok(lab.sh(script)?.matches(" worker ").count())
}

fn life(file: &str, cpus: u32) -> Result<()> {
    program()?;
    let lab = lab_with_kvm()?;
    let options = lab.config(file, &lab.backend("--gpu cpu")?)?;
    let vm = boot(&lab, cpus, &options.replace('\n', " "))?;
    vm.samples()?;

    // The second pause is longer than the guest waits for a silent backend.
    vm.start_client()?;
    vm.run("echo 20 >/sys/module/margay/parameters/timeout")?;
    for seconds in [0, 25] {
        ask(&lab, "pause")?;
        sleep(Duration::from_secs(seconds));
        ask(&lab, "resume")?;
    }
    vm.finish_client()?;

    let reboots: [&dyn Fn() -> Result<()>; 2] = [&|| ask(&lab, "reboot"), &|| vm.say("reboot -f")];
    for reboot in reboots {
        vm.run("(./client idles &) | head -n 1")?;
        assert_eq!(workers(&lab)?, 1);
        reboot()?;
        vm.await_boot()?;
        vm.works()?;
        assert_eq!(workers(&lab)?, 0);
    }
    Ok(())
}

fn hot_plugged(route: &str, cpus: u32) -> Result<()> {
    let remote = program()?.with_file_name("ch-remote");
    if !remote.exists() {
        return Err(Error::Skipped(format!("there is no {remote:?}")));
    }
    let lab = lab_with_kvm()?;
    let socket = lab.backend("--gpu cpu")?;
    let vm = boot(&lab, cpus, "--memory size=1G,shared=on")?;
    vm.run("! ./client works")?;
    let attach = format!("margay attach cloud-hypervisor --socket-path {socket} --route {route}");
    let (remote, api) = (spell(remote), lab.special("api"));
    lab.sh(&format!(
        "{attach} --hotplug | xargs {remote} --api-socket {api}"
    ))?;
    vm.works()
}

fn numa_and_huge_pages() -> Result<()> {
    program()?;
    let lab = Lab::nested()?;
    lab.sh("echo 512 >/proc/sys/vm/nr_hugepages")?;
    let socket = lab.backend("--gpu cpu")?;
    let attach = format!("margay attach cloud-hypervisor --socket-path {socket}");
    let vm = boot(
        &lab,
        2,
        &lab.sh(&format!("{attach} --memory 1G --numa 2 --huge-pages"))?,
    )?;
    vm.assert_nodes(2)?;
    vm.works()?;
    qemu::uses_huge_pages(&lab, &vm)
}
