//! The links inside a guest: its device, module and libraries, or its way over the network.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;

use margay_control::route::{GPUS_VARIABLE, Route};
use margay_device_abi::ioctl::DEVICE_PATH;
use margay_node::{Config, Installation};

use super::loader::{self, Loader};
use super::report::{Link, Report};
use super::{gpus, trial};
use crate::network::Choice;

const MODULE: &str = "/sys/module/margay";
/// Virtio's device ids, as sysfs spells them.
const OUR_ID: &str = "0x003f";
const BLOCK_ID: &str = "0x0002";

/// Whether this machine looks like a guest.
pub fn is_one(installation: &Installation) -> bool {
    Route::current() != Route::Device
        || [MODULE, DEVICE_PATH]
            .iter()
            .any(|path| Path::new(path).exists())
        || (installation.libraries().exists() && !installation.cpu_driver().exists())
}

pub fn check(report: &mut Report, installation: &Installation) {
    match Route::current() {
        Route::Socket(_) => report.on("route").ok("the `margay run` that started this"),
        Route::Network => match Choice::current() {
            Ok(choice) => {
                (report.on("route")).ok(format_args!("the network, to {}", choice.gpus.join(" ")));
                gpus::check_remote(report, &choice, Config::default());
            }
            Err(error) => report.on("route").fault(error),
        },
        Route::Device => check_device(report),
    }
    let is_reachable = report.faults() == 0;
    check_libraries(report.on("libraries"), installation);
    if is_reachable {
        trial::check(report, installation, |command| Ok(command.status()?));
    }
}

fn check_device(report: &mut Report) {
    let is_loaded = Path::new(MODULE).exists();
    let is_ours = |device: &fs::DirEntry| {
        let id = fs::read_to_string(device.path().join("device")).unwrap_or_default();
        // Until the module has claimed it, ours is a disk that the block driver would not have.
        let is_refused_disk = id.trim() == BLOCK_ID && !device.path().join("driver").exists();
        id.trim() == OUR_ID || (is_refused_disk && !is_loaded)
    };
    let mut devices = fs::read_dir("/sys/bus/virtio/devices")
        .into_iter()
        .flatten()
        .flatten();
    let device = devices.find(is_ours);
    match &device {
        Some(device) => report.on("device").ok(device.file_name().display()),
        None => report.on("device").fault(format_args!(
            "this VM has no Margay device: on its host, add what `margay attach` prints; or, to use \
             the network instead, set {GPUS_VARIABLE}"
        )),
    }

    let mut link = report.on("module");
    if !is_loaded {
        return link.fault(why_not_loaded());
    }
    match File::options().read(true).write(true).open(DEVICE_PATH) {
        Ok(_) => link.ok(format_args!("loaded, and this user can open {DEVICE_PATH}")),
        Err(_) if device.is_none() => link.ok("loaded"),
        Err(error) if error.kind() == ErrorKind::NotFound => link.fault(format_args!(
            "it is loaded, but there is no {DEVICE_PATH}: in a container, ask for the device by its \
             CDI name; otherwise `dmesg` says why"
        )),
        Err(error) => link.fault(format_args!(
            "this user cannot open {DEVICE_PATH} ({error}): join its group, or change its udev rule"
        )),
    }
}

fn why_not_loaded() -> String {
    let release = rustix::system::uname()
        .release()
        .to_string_lossy()
        .into_owned();
    let says = |path: &str, text| fs::read_to_string(path).is_ok_and(|all| all.contains(text));
    if !says(&format!("/lib/modules/{release}/modules.dep"), "/margay.ko") {
        format!(
            "it is not built for Linux {release}: install margay-guest-dkms and \
             linux-headers-{release}, then run `dkms autoinstall` and `modprobe margay`"
        )
    } else if says("/sys/module/module/parameters/sig_enforce", "Y") {
        "it is not loaded, and this kernel takes only signed modules: enrol DKMS's key with \
         `mokutil --import /var/lib/dkms/mok.pub`, and reboot"
            .to_owned()
    } else {
        "it is not loaded: run `modprobe margay`".to_owned()
    }
}

fn check_libraries(mut link: Link<'_>, installation: &Installation) {
    let (folder, loader) = (installation.libraries(), Loader::current());
    let (mut found, mut are_ours) = (0, true);
    for name in loader::sonames_in(folder) {
        match loader.find(&name, &[], &[]) {
            Some(path) if loader::is_ours(&path) => found += 1,
            Some(path) => {
                are_ours = false;
                link.fault(loader::shadowing(&path, folder));
            }
            None => {}
        }
    }
    if loader.find("libcuda.so.1", &[], &[]).is_none() {
        link.fault(loader::unfound("libcuda.so.1", folder));
    } else if are_ours && !loader.is_audited() {
        link.warning(format_args!(
            "a program that bundles NVIDIA's, as PyTorch does, will load those: {}",
            loader::auditing(folder)
        ));
    } else if are_ours {
        link.ok(format_args!("the loader finds {found} of Margay's"));
    }
}
