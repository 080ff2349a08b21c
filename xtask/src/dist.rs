//! `cargo xtask dist`: the release, laid out as it is installed.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use margay_tests::{Dist, repository};

use crate::process::{Run, cargo};
use crate::{old_glibc, setup};

/// How a path in the distribution is made.
enum Source {
    /// It is this file from the package's release build.
    Built(&'static str),
    /// It is this file from the repository.
    Copied(&'static str),
    /// It is a symbolic link to this.
    Link(&'static str),
    /// This command from the repository writes it, given its path as the last argument. Cargo's
    /// release folder is in `$RELEASE_DIR`.
    Script(&'static [&'static str]),
    /// It is a folder, which gets the guest's maths libraries.
    Libraries,
}

use Source::{Built, Copied, Libraries, Link, Script};

/// The part that is no cargo package: kernels and initramfs images for `margay run --vm`.
const GUEST: &str = "guest";

/// Makes a library of one major version of the runtime.
const LINK_CUDART: &str = "guest-driver/cudart/link.sh";

/// Gives the CPU device's libraries one of NVIDIA's sonames.
const NAME_CPU_LIBRARY: &str = "cpu-device/libraries/name.sh";

/// Another part that is no package: the libraries that only refuse.
const REFUSING: &str = "refusing";
const LINK_REFUSING: &str = "guest-driver/refusing/link.sh";

/// Not a part, but what is made of them all: Debian's packages and the tarball.
const PACKAGES: &str = "packages";

/// The package of the `margay` command.
const COMMAND: &str = "margay";

/// Each path in the distribution, the package that it belongs to, and how it is made.
#[rustfmt::skip]
const CONTENTS: &[(&str, &str, Source)] = &[
    ("bin/margay", "margay", Built("margay")),
    ("lib/margay/bin/nvidia-smi", "margay-nvml", Link("../../../bin/margay")),
    ("include/margay_far.h", "margay-cuda", Copied("guest-driver/far/include/margay_far.h")),
    ("lib/margay/libcuda.so.1", "margay-cuda", Built("libmargay_cuda.so")),
    ("lib/margay/libcuda.so", "margay-cuda", Link("libcuda.so.1")),
    ("lib/margay/bin/margay-sample", "margay-cuda", Script(&["packaging/sample/build"])),
    ("lib/margay/counting/libcuda.so.1", "margay-counting-driver", Built("libmargay_counting_driver.so")),
    ("lib/margay/cpu/libcuda.so.1", "margay-cpu-device", Built("libmargay_cpu_device.so")),
    ("lib/margay/cpu/libcuda.so", "margay-cpu-device", Link("libcuda.so.1")),
    ("lib/margay/cpu/libnvidia-ml.so.1", "margay-cpu-device", Link("libcuda.so.1")),
    ("lib/margay/cpu/libmargay-cpu-libraries.so", "margay-cpu-libraries", Built("libmargay_cpu_libraries.so")),
    ("lib/margay/cpu/libcublas.so.12", "margay-cpu-libraries", Script(&[NAME_CPU_LIBRARY])),
    ("lib/margay/cpu/libcublas.so.13", "margay-cpu-libraries", Script(&[NAME_CPU_LIBRARY])),
    ("lib/margay/cpu/libcublasLt.so.12", "margay-cpu-libraries", Script(&[NAME_CPU_LIBRARY])),
    ("lib/margay/cpu/libcublasLt.so.13", "margay-cpu-libraries", Script(&[NAME_CPU_LIBRARY])),
    ("lib/margay/cpu/libcufft.so.11", "margay-cpu-libraries", Script(&[NAME_CPU_LIBRARY])),
    ("lib/margay/cpu/libcufft.so.12", "margay-cpu-libraries", Script(&[NAME_CPU_LIBRARY])),
    ("lib/margay/cpu/libcurand.so.10", "margay-cpu-libraries", Script(&[NAME_CPU_LIBRARY])),
    ("lib/margay/libcudart.so.12", "margay-cudart", Script(&[LINK_CUDART, "12"])),
    ("lib/margay/libcudart.so.13", "margay-cudart", Script(&[LINK_CUDART, "13"])),
    ("lib/margay/libcudart.so", "margay-cudart", Link("libcudart.so.12")),
    ("lib/margay/libcudart_static.a", "margay-cudart", Script(&[LINK_CUDART, "12"])),
    ("lib/margay/cuda13/libcudart.so", "margay-cudart", Link("../libcudart.so.13")),
    ("lib/margay/cuda13/libcudart_static.a", "margay-cudart", Script(&[LINK_CUDART, "13"])),
    ("lib/margay/libnvidia-ml.so.1", "margay-nvml", Built("libmargay_nvml.so")),
    ("lib/margay/libnvidia-ml.so", "margay-nvml", Link("libnvidia-ml.so.1")),
    ("lib/margay/libcufile.so.0", REFUSING, Script(&[LINK_REFUSING])),
    ("lib/margay/libcupti.so.12", REFUSING, Script(&[LINK_REFUSING])),
    ("lib/margay/libcupti.so.13", REFUSING, Script(&[LINK_REFUSING])),
    ("lib/margay/libcusparseLt.so.0", REFUSING, Script(&[LINK_REFUSING])),
    ("lib/margay/libnccl.so.2", REFUSING, Script(&[LINK_REFUSING])),
    ("lib/margay/libnvshmem_host.so.3", REFUSING, Script(&[LINK_REFUSING])),
    ("lib/margay/libmargay-libraries.so", "margay-libraries", Built("libmargay_libraries.so")),
    ("lib/margay", "margay-libraries", Libraries),
    ("lib/margay/libmargay-audit.so", "margay-audit", Built("libmargay_audit.so")),
    ("lib/margay/guest/6.1", GUEST, Script(&["vm/image/build", "6.1"])),
    ("lib/margay/guest/6.12", GUEST, Script(&["vm/image/build", "6.12"])),
];

/// Brings the distribution up to date, unless `$MARGAY_DIST` names another to test.
pub fn refresh() -> Result<()> {
    match env::var_os("MARGAY_DIST") {
        Some(_) => Ok(()),
        None => update(|_| true),
    }
}

/// Builds, lays out and packages everything, or does what belongs to the names in `only`.
pub fn build(only: &[String]) -> Result<()> {
    for name in only {
        let is_known = CONTENTS.iter().any(|(_, package, _)| package == name);
        ensure!(
            is_known || name == PACKAGES,
            "the distribution has nothing from a package named {name}"
        );
    }
    let is_wanted = |package: &str| only.is_empty() || only.iter().any(|name| name == package);
    update(is_wanted)?;
    if is_wanted(PACKAGES) {
        let mut script = Command::new(repository().join("packaging/build"));
        script.arg(Dist::default_root());
        script.arg(repository().join("target/packages")).run()?;
    }
    Ok(())
}

/// Makes the archive of libraries that an installed `margay` carries. It installs nothing.
pub fn bundle(archive: &Path) -> Result<()> {
    let root = tempfile::tempdir()?;
    lay_out(root.path(), |package| ![COMMAND, GUEST].contains(&package))?;
    let mut tar = Command::new("tar");
    tar.arg("-czf").arg(archive);
    tar.arg("-C").arg(root.path()).arg("lib").run()
}

fn update(is_wanted: impl Fn(&str) -> bool) -> Result<()> {
    setup::install_packages(setup::VERBS_PACKAGES)?;
    setup::old_glibc()?;
    lay_out(&Dist::default_root(), is_wanted)
}

fn lay_out(root: &Path, is_wanted: impl Fn(&str) -> bool) -> Result<()> {
    let contents = CONTENTS.iter().filter(|(_, package, _)| is_wanted(package));
    let packages = contents.clone().map(|(_, package, _)| *package);
    let mut flags: Vec<_> = (packages.filter(|package| ![GUEST, REFUSING].contains(package)))
        .flat_map(|package| ["--package", package])
        .collect();
    flags.extend(is_wanted(COMMAND).then_some("--features=margay/rdma"));
    let (profile, folder) = match env::var_os("MARGAY_UNOPTIMIZED") {
        Some(value) if value == "1" => ("dev", "debug"),
        _ => ("release", "release"),
    };
    let release = target_dir().join(folder);
    for (.., source) in contents.clone() {
        if let Built(name) = source {
            old_glibc::discard_if_too_new(&release.join(name))?;
        }
    }
    if !flags.is_empty() {
        old_glibc::target(cargo(&["build", "--profile", profile]).args(flags)).run()?;
    }

    for (path, _, source) in contents {
        let path = root.join(path);
        place(source, &release, &path).with_context(|| format!("making {}", path.display()))?;
    }
    Ok(())
}

/// Where cargo builds.
pub fn target_dir() -> PathBuf {
    repository().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

fn place(source: &Source, release: &Path, path: &Path) -> Result<()> {
    fs::create_dir_all(path.parent().context("it has no folder")?)?;
    // Files are replaced, never rewritten, since running programs may have them mapped.
    let fresh = path.with_added_extension("new");
    let _ = fs::remove_file(&fresh);
    match *source {
        Built(name) => {
            let built = release.join(name);
            let modified = |path: &Path| fs::metadata(path)?.modified();
            if modified(path).is_ok_and(|ours| modified(&built).is_ok_and(|new| ours > new)) {
                return Ok(());
            }
            fs::copy(&built, &fresh).with_context(|| format!("copying {}", built.display()))?;
        }
        Copied(name) => drop(fs::copy(repository().join(name), &fresh)?),
        Link(target) => symlink(target, &fresh)?,
        Libraries => return crate::libraries::link_all(path),
        Script(words) => {
            let mut command = Command::new(repository().join(words[0]));
            command.args(&words[1..]).arg(path);
            return old_glibc::target(command.env("RELEASE_DIR", release)).run();
        }
    }
    Ok(fs::rename(&fresh, path)?)
}
