//! The packages on real Debian machines, in QEMU, by the scripts in `tests/debian/disk`.
//!
//! The guest first boots alone, to install. Then a host boots, and runs that guest under libvirt.
//! Last, the guest boots with a backend on this machine, for all that needs no packaged host.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use margay_tests::debian::{GUEST, HOST, Image};
use margay_tests::{Compiler, Dist, Error, OnFile, Result, repository, samples};

use crate::{Server, build_packages, output};

/// Only a hang should reach this, even in emulation on a busy machine.
const LIMIT: &str = "1h";

/// With AMD's virtualization, so that the host has KVM whatever this machine has.
const CPU: &str = "qemu64,+svm,+npt,+cx16,+popcnt,+ssse3,+sse4.1,+sse4.2";

/// Emulated machines are slow enough to miss systemd's deadlines, and need none of podman's services.
const KERNEL_ARGUMENTS: &str = "root=/dev/vda rw console=ttyS0 quiet panic=-1 mitigations=off \
    cryptomgr.notests no_timer_check tsc=reliable systemd.default_timeout_start_sec=900 \
    systemd.mask=podman.service systemd.mask=podman-auto-update.service \
    systemd.mask=podman-restart.service";

pub fn check() -> Result<()> {
    if ![GUEST, HOST]
        .iter()
        .all(|it| it.folder().join("disk").exists())
    {
        let reason = "no Debian images: `cargo xtask setup` makes them";
        return Err(Error::Skipped(reason.into()));
    }
    // It is kept, for the sake of the logs.
    let work = Path::new(env!("CARGO_TARGET_TMPDIR")).join("debian");
    let _ = fs::remove_dir_all(&work);
    let test = make_test_disk(&work)?;
    let (guest, host) = (work.join("guest.qcow2"), work.join("host.qcow2"));
    for (image, overlay) in [(GUEST, &guest), (HOST, &host)] {
        let mut create = Command::new("qemu-img");
        create.args(["create", "-f", "qcow2", "-F", "raw", "-b"]);
        output(create.arg(image.folder().join("disk")).arg(overlay))?;
    }
    boot(
        GUEST,
        "guest-install",
        &[&guest, &test],
        "-m 4G -smp 2",
        &work,
    )?;
    // With two emulated processors, the host's kernel can lock up once its own guest runs.
    boot(HOST, "host", &[&host, &test, &guest], "-m 4G -smp 1", &work)?;

    let (_backend, socket) = Server::start("backend")?;
    let mut attach = Command::new(Dist::find()?.margay());
    let device = output(attach.args(["attach", "qemu", "--socket-path"]).arg(socket))?;
    let options = format!("-smp 2 {device}");
    boot(GUEST, "guest-use", &[&guest, &test], &options, &work)
}

/// The disk with the scripts and all that they use.
fn make_test_disk(work: &Path) -> Result<PathBuf> {
    let (files, disk) = (work.join("files"), work.join("test.raw"));
    build_packages(&files)?;
    let sources = repository().join("tests/debian");
    let sample = samples::find("vectorAdd")?.build(Compiler::Margay)?;
    let mut copy = Command::new("cp");
    copy.arg("-R").arg(sources.join("disk/."));
    copy.args(["kernel", "initrd"].map(|name| GUEST.folder().join(name)));
    output(copy.arg(sample.join("vectorAdd")).arg(&files))?;

    // The stand-in for NVIDIA's driver needs the CPU device by its path, since they share a name.
    let link = |name: &str, soname: &str, inputs: &[&OsStr]| {
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "-Wall", "-Werror", "-Wl,--no-as-needed"]);
        cc.arg(format!("-Wl,-soname,{soname}")).args(inputs);
        output(cc.args(["-o", name]).current_dir(&files))
    };
    let (empty, source) = (
        ["-xc", "/dev/null"].map(OsStr::new),
        sources.join("nvidia.c"),
    );
    link("cpu.so", "/usr/lib/margay/cpu/libcuda.so.1", &empty)?;
    link(
        "nvidia.so",
        "libcuda.so.1",
        &[source.as_ref(), "cpu.so".as_ref()],
    )?;

    let mut format = Command::new("/sbin/mke2fs");
    format.args(["-t", "ext2", "-L", "test", "-d"]);
    output(format.args([&files, &disk]).arg("512M"))?;
    Ok(disk)
}

/// Boots a machine, which runs the script `stage` and powers off.
fn boot(image: Image, stage: &str, disks: &[&Path], options: &str, work: &Path) -> Result<()> {
    let mut qemu = Command::new("timeout");
    qemu.args(["--foreground", LIMIT, "qemu-system-x86_64"]);
    qemu.args(["-accel", "tcg", "-cpu", CPU]);
    qemu.args(["-machine", "q35", "-nodefaults"]);
    qemu.args(options.split_whitespace().filter(|word| *word != "\\"));
    qemu.args(["-display", "none", "-no-reboot"]);
    qemu.arg("-kernel").arg(image.folder().join("kernel"));
    qemu.arg("-initrd").arg(image.folder().join("initrd"));
    qemu.args([
        "-append",
        &format!("{KERNEL_ARGUMENTS} margay_stage={stage}"),
    ]);
    for log in ["console", "log"] {
        qemu.args(["-serial", &format!("file:{stage}.{log}")]);
    }
    for disk in disks {
        let text = |part: Option<&OsStr>| part.unwrap().to_string_lossy().into_owned();
        let (name, format) = (text(disk.file_name()), text(disk.extension()));
        let is_shared = if format == "raw" { "on" } else { "off" };
        let drive = format!("file={name},format={format},readonly={is_shared}");
        qemu.args(["-drive", &format!("{drive},if=virtio,cache=unsafe")]);
    }
    let ended = output(qemu.current_dir(work));
    let log = work.join(format!("{stage}.log"));
    let said = String::from_utf8_lossy(&fs::read(&log).on_file(&log)?).into_owned();
    match said.lines().any(|line| line == format!("{stage} passed")) {
        true => ended.map(drop),
        false => Err(Error::Failed(format!("{said}\n{ended:?}; see {work:?}"))),
    }
}
