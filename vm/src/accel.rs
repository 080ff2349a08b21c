//! Choosing between KVM and emulation.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs};

use crate::Image;
use crate::qemu::Process;

/// A kernel with no root gives up in about a second under a KVM that works. Under some nested
/// ones it takes minutes, far longer than in emulation.
const PROBE_LIMIT: Duration = Duration::from_secs(4);

/// How QEMU runs the guest's instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Accel {
    /// On the processor.
    Kvm,
    /// In software.
    Tcg,
}

impl Accel {
    /// KVM if it boots `image`'s kernel at speed. The answer is kept until the host reboots.
    pub fn detect(image: &Image) -> Self {
        if fs::File::options()
            .read(true)
            .write(true)
            .open("/dev/kvm")
            .is_err()
        {
            return Self::Tcg;
        }
        let Some(record) = record_path() else {
            return probe(image);
        };
        match fs::read_to_string(&record).as_deref() {
            Ok("kvm") => Self::Kvm,
            Ok("tcg") => Self::Tcg,
            _ => {
                let accel = probe(image);
                // Without a record the next run only probes again.
                let _ = record.parent().map(fs::create_dir_all);
                let _ = fs::write(record, accel.arguments()[1]);
                accel
            }
        }
    }

    pub(crate) fn arguments(self) -> [&'static str; 4] {
        match self {
            Self::Kvm => ["-accel", "kvm", "-cpu", "host"],
            Self::Tcg => ["-accel", "tcg", "-cpu", "max"],
        }
    }
}

fn record_path() -> Option<PathBuf> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let cache = env::var_os("MARGAY_CACHE").map(PathBuf::from);
    let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache/margay")))?;
    Some(cache.join(format!("accel-{}", boot.trim())))
}

fn probe(image: &Image) -> Accel {
    // So that reading a cold QEMU, or unpacking a bundled one, does not count against KVM.
    let _ = Command::new(&image.qemu).arg("--version").output();
    let mut command = Command::new(&image.qemu);
    command
        .args(Accel::Kvm.arguments())
        .args([
            "-machine",
            "q35",
            "-m",
            "256M",
            "-nodefaults",
            "-display",
            "none",
            "-no-reboot",
        ])
        .args(["-append", "panic=-1", "-kernel"])
        .arg(&image.kernel)
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    let status = Process::spawn(command)
        .ok()
        .and_then(|mut qemu| qemu.wait(PROBE_LIMIT));
    if status.is_some_and(|status| status.success()) {
        Accel::Kvm
    } else {
        log::info!("KVM did not boot a kernel in {PROBE_LIMIT:?}, so guests are emulated");
        Accel::Tcg
    }
}
