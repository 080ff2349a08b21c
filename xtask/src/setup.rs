//! `cargo xtask setup`: installs what a Debian 12 machine lacks, and says what.
//!
//! Debian's packages are installed on the system. All else goes to `$MARGAY_CACHE`.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use margay_tests::{cache, debian, glibc, repository};
use tempfile::TempDir;

use crate::process::{Run, cargo, exists};

/// What building the distribution and programs for it needs, and booting a guest.
const BASE_PACKAGES: &[&str] = &[
    "busybox-static",
    "clang-22",
    "cpio",
    "g++",
    "gcc-12",
    "libelf1",
    "make",
    "python3-pip",
    "qemu-system-x86",
    "unzip",
    "xz-utils",
    "zstd",
];

/// What building rdma-sys and etcd-client needs. `.cargo/config.toml` says why it is this libclang.
pub const VERBS_PACKAGES: &[&str] = &[
    "libclang-common-15-dev",
    "libclang1-15",
    "libibverbs-dev",
    "libprotobuf-dev",
    "librdmacm-dev",
    "pkgconf",
    "protobuf-compiler",
];

/// What the guests that run RDMA in software need. They see this machine's files.
pub const SOFT_ROCE_PACKAGES: &[&str] = &["ibverbs-providers", "iproute2", "librdmacm1"];

/// The servers that the pool's tests start for themselves.
pub const POOL_PACKAGES: &[&str] = &["etcd-client", "etcd-server", "slurm-wlm"];

/// What cudaOpenMP needs besides.
const OPENMP_PACKAGES: &[&str] = &["libomp-22-dev"];

/// The large packages that two of the slow samples need: interval and simpleMPI.
const SLOW_SAMPLE_PACKAGES: &[&str] = &["libboost-dev", "libmpich-dev", "mpich"];

const LINTER_PACKAGES: &[&str] = &["python3-pip", "shellcheck"];

/// The headers and libdevice that clang compiles against. It includes one of cuRAND's unasked.
const SDK_WHEELS: &[&str] = &[
    "nvidia-cuda-cccl-cu12==12.9.27",
    "nvidia-cuda-nvcc-cu12==12.9.86",
    "nvidia-cuda-profiler-api-cu12==12.9.79",
    "nvidia-cuda-runtime-cu12==12.9.79",
    "nvidia-curand-cu12==10.3.10.19",
];

const NVCC_13_WHEELS: &[&str] = &[
    "nvidia-cuda-cccl==13.0.85",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-cuda-nvcc==13.0.88",
    "nvidia-cuda-profiler-api==13.0.85",
    "nvidia-cuda-runtime==13.0.96",
    "nvidia-nvvm==13.0.88",
];

/// From conda-forge, because the wheels of CUDA 12 hold no nvcc.
const NVCC_12_PACKAGES: &[&str] = &[
    "cuda-version=12.9",
    "cuda-cudart-dev",
    "cuda-cudart-static",
    "cuda-driver-dev",
    "cuda-nvcc-impl",
    "cuda-profiler-api",
];

/// The maths libraries' headers for CUDA 12 and 13. conda-forge has them apart from the libraries,
/// which come to gigabytes.
#[rustfmt::skip]
const LIBRARY_HEADERS: [(u32, &[&str]); 2] = [
    (12, &["libcublas-dev=12.9.1.4", "libcudnn-dev=9.10.2.21", "libcufft-dev=11.4.1.4", "libcurand-dev=10.3.10.19", "libcusolver-dev=11.7.5.82", "libcusparse-dev=12.5.10.65"]),
    (13, &["libcublas-dev=13.3.0.5", "libcudnn-dev=9.20.0.48", "libcufft-dev=12.2.0.37", "libcurand-dev=10.4.2.51", "libcusolver-dev=12.1.0.51", "libcusparse-dev=12.7.9.17"]),
];

const PYTHON_BINDINGS: &[&str] = &["cuda-bindings==13.0.3"];

/// cudarc's tests compile their kernels to PTX with NVRTC.
const NVRTC_WHEELS: &[&str] = &["nvidia-cuda-nvrtc==13.0.88"];

/// The stock wheel, which is for CUDA 13 and brings some gigabytes of NVIDIA's libraries.
const PYTORCH: &[&str] = &["torch==2.16.0", "numpy<3"];

const MONITORS: &[&str] = &["nvidia-ml-py==13.615.71", "nvitop==1.7.2"];

const NVML_WHEELS: &[&str] = &["nvidia-nvml-dev==13.0.87"];

const CUDARC: &str = r#"cudarc = { version = "=0.19.10", default-features = false, features = ["cuda-13000", "driver", "dynamic-loading", "nvrtc", "std"] }"#;

const SAMPLES_PACKAGE: &str = "nvidia-cuda-samples";

/// What drives other hypervisors than QEMU. None of these brings a service.
const HYPERVISOR_PACKAGES: &[&str] = &["curl", "libvirt-clients", "libvirt-daemon"];

/// From bookworm-backports.
const QEMU_10_PACKAGES: &[&str] = &["qemu-system-common", "qemu-system-data", "qemu-system-x86"];

const QEMU_10_SCRIPT: &str = r#"#!/bin/sh
usr=$(dirname "$0")/usr
QEMU_MODULE_DIR=$usr/lib/x86_64-linux-gnu/qemu exec "$usr/bin/qemu-system-x86_64" \
    -L "$usr/share/qemu" -L /usr/share/seabios "$@"
"#;

/// Unpacked, since installing them would change how this machine boots.
#[rustfmt::skip]
const XEN_PACKAGES: &[&str] = &[
    "libxencall1", "libxendevicemodel1", "libxenevtchn1", "libxenforeignmemory1", "libxengnttab1",
    "libxenhypfs1", "libxenmisc4.17", "libxenstore4", "libxentoolcore1", "libxentoollog1",
    "xen-hypervisor-4.17-amd64", "xen-utils-4.17", "xenstore-utils",
];

/// Installs what the demonstration needs.
pub fn base() -> Result<()> {
    install_packages(&[BASE_PACKAGES, VERBS_PACKAGES].concat())?;
    provide("CUDA 12.9's headers", &cache::sdk_dir(), SDK_WHEELS, sdk)?;
    provide(
        "NVIDIA's CUDA samples",
        &cache::samples_dir(),
        &[SAMPLES_PACKAGE],
        unpack_samples,
    )
}

/// Installs what the quick samples need, and with `slow` what any does.
pub fn samples(slow: bool) -> Result<()> {
    let more = if slow { SLOW_SAMPLE_PACKAGES } else { &[] };
    install_packages(&[BASE_PACKAGES, OPENMP_PACKAGES, more].concat())?;
    library_headers()?;
    base()
}

/// Installs the maths libraries' headers, where that is possible.
fn library_headers() -> Result<()> {
    for (major, packages) in LIBRARY_HEADERS {
        let folder = cache::library_headers_dir(major);
        let what = format!("the headers of CUDA {major}'s maths libraries");
        if exists("micromamba") {
            provide(&what, &folder, packages, |folder| {
                merge_headers(packages, folder)
            })?;
        } else if !folder.exists() {
            eprintln!("What needs {what} will be skipped. Install micromamba to get them.");
        }
    }
    Ok(())
}

fn merge_headers(packages: &[&str], folder: &Path) -> Result<()> {
    let work = TempDir::new_in(cache::cache_dir())?;
    let prefix = work.path().join("prefix");
    micromamba(&prefix).arg("--no-deps").args(packages).read()?;
    for part in ["include", "targets/x86_64-linux/include"] {
        Command::new("cp")
            .arg("-rLT")
            .arg(prefix.join(part))
            .arg(folder)
            .run()?;
    }
    Ok(())
}

/// Installs the glibc that the distribution is linked against, where that is possible.
pub fn old_glibc() -> Result<()> {
    let (floor, folder) = (glibc::FLOOR, glibc::folder());
    if !exists("micromamba") {
        if !folder.exists() {
            eprintln!("This build needs this machine's glibc. For {floor}, install micromamba.");
        }
        return Ok(());
    }
    let sysroot = format!("sysroot_linux-64={floor}");
    let packages = [&sysroot, "kernel-headers_linux-64=4.18.0", "libgcc=14.2.0"];
    provide(&format!("glibc {floor}"), &folder, &packages, |folder| {
        let mut create = micromamba(folder);
        create.arg("--no-deps").args(packages).read().map(drop)
    })
}

/// Installs what the linters need.
pub fn linters() -> Result<()> {
    install_packages(&[LINTER_PACKAGES, VERBS_PACKAGES].concat())
}

/// Installs what the tests need, and with `slow` what the full tests do.
pub fn tests(slow: bool) -> Result<()> {
    samples(slow)?;
    install_packages(&[SOFT_ROCE_PACKAGES, POOL_PACKAGES].concat())?;
    outside_clients(slow)?;
    if slow {
        debian_images()?;
        hypervisors()?;
    }
    provide(
        "nvcc 13.0",
        &cache::toolkit_dir(13),
        NVCC_13_WHEELS,
        nvcc_13,
    )?;
    if exists("micromamba") {
        provide(
            "nvcc 12.9",
            &cache::toolkit_dir(12),
            NVCC_12_PACKAGES,
            nvcc_12,
        )?;
    } else if !cache::toolkit_dir(12).exists() {
        eprintln!("The tests that need nvcc 12.9 will be skipped. Install micromamba to get it.");
    }
    Ok(())
}

/// Makes the machines on which the packages are tried.
fn debian_images() -> Result<()> {
    install_packages(&["e2fsprogs", "mmdebstrap", "qemu-utils"])?;
    for image in [debian::GUEST, debian::HOST] {
        let packages = image.packages();
        provide("Debian 12", &image.folder(), &packages, |folder| {
            let mut script = as_root()?;
            script.arg(repository().join("tests/debian/image"));
            script.arg(folder).args(&packages).run()
        })?;
    }
    Ok(())
}

/// Installs the hypervisors of the slow tests, but for cloud-hypervisor, which Debian lacks.
fn hypervisors() -> Result<()> {
    install_packages(HYPERVISOR_PACKAGES)?;
    provide(
        "QEMU 10.0",
        &cache::qemu_10_dir(),
        QEMU_10_PACKAGES,
        |folder| {
            unpack_debian("bookworm-backports", "main", QEMU_10_PACKAGES, folder)?;
            let script = folder.join("qemu-system-x86_64");
            fs::write(&script, QEMU_10_SCRIPT)?;
            Ok(fs::set_permissions(
                script,
                fs::Permissions::from_mode(0o755),
            )?)
        },
    )?;
    provide("Xen 4.17", &cache::xen_dir(), XEN_PACKAGES, |folder| {
        unpack_debian("bookworm", "main", XEN_PACKAGES, folder)
    })
}

/// Installs PyTorch, and returns the folder to put on `PYTHONPATH`.
pub fn pytorch() -> Result<PathBuf> {
    python_packages("pytorch", PYTORCH)
}

/// Installs pynvml and nvitop, and returns the folder to put on `PYTHONPATH`.
pub fn monitors() -> Result<PathBuf> {
    python_packages("monitors", MONITORS)
}

/// Installs other projects' clients of the driver API.
fn outside_clients(slow: bool) -> Result<()> {
    python_packages("cuda-bindings", PYTHON_BINDINGS)?;
    monitors()?;
    provide("NVML's header", &cache::nvml_dir(), NVML_WHEELS, |folder| {
        merge_wheels(NVML_WHEELS, folder)
    })?;
    if !slow {
        return Ok(());
    }
    let (nvrtc, cudarc) = (cache::nvrtc_dir(), cache::cudarc_dir());
    provide("NVRTC", &nvrtc, NVRTC_WHEELS, |folder| {
        merge_wheels(NVRTC_WHEELS, folder)
    })?;
    provide("cudarc's tests", &cudarc, &[CUDARC], build_cudarc_tests)
}

/// Cargo builds the unit tests of any dependency, so a package that only depends on cudarc serves.
fn build_cudarc_tests(folder: &Path) -> Result<()> {
    let work = TempDir::new_in(cache::cache_dir())?;
    let package =
        "[workspace]\n[package]\nname = \"holder\"\nedition = \"2024\"\n[lib]\npath = \"lib.rs\"";
    fs::write(
        work.path().join("Cargo.toml"),
        format!("{package}\n[dependencies]\n{CUDARC}\n"),
    )?;
    fs::write(work.path().join("lib.rs"), "")?;
    let mut build = cargo(&[
        "test",
        "--package=cudarc",
        "--lib",
        "--no-run",
        "--target-dir=target",
    ]);
    build.arg("--message-format=json").current_dir(&work);
    let messages = build.read()?;
    let (_, rest) = messages
        .split_once(r#""executable":""#)
        .context("cargo built no tests")?;
    fs::create_dir_all(folder)?;
    let built = rest.split('"').next().unwrap_or_default();
    Ok(fs::rename(built, folder.join("tests"))?)
}

/// Installs Python packages into a folder of the cache, to be put on `PYTHONPATH`.
pub fn python_packages(name: &str, packages: &[&str]) -> Result<PathBuf> {
    let folder = cache::cache_dir().join(name);
    provide(&packages.join(" and "), &folder, packages, |folder| {
        pip("install")
            .args(["--no-compile", "--target"])
            .arg(folder)
            .args(packages)
            .run()
    })?;
    Ok(folder)
}

/// Unpacks the native libraries of Python packages into a folder of the cache. pip leaves them out
/// when it installs into a folder.
pub fn wheel_libraries(name: &str, wheels: &[&str]) -> Result<PathBuf> {
    let folder = cache::cache_dir().join(name);
    provide(&wheels.join(" and "), &folder, wheels, |folder| {
        let work = TempDir::new_in(cache::cache_dir())?;
        pip("download")
            .args(["--no-deps", "--dest"])
            .arg(work.path())
            .args(wheels)
            .run()?;
        for wheel in fs::read_dir(&work)? {
            let mut unzip = Command::new("unzip");
            unzip
                .arg("-qoj")
                .arg(wheel?.path())
                .args(["*.data/data/lib/*", "-d"])
                .arg(folder)
                .run()?;
        }
        Ok(())
    })?;
    Ok(folder)
}

/// Fills `folder` with `fill`, unless it was filled from the same `packages` before.
fn provide(
    what: &str,
    folder: &Path,
    packages: &[&str],
    fill: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    let _lock = cache::lock(folder)?;
    let (receipt, wanted) = (folder.join(".packages"), packages.join("\n"));
    if fs::read_to_string(&receipt).is_ok_and(|installed| installed == wanted) {
        return Ok(());
    }
    eprintln!("Installing {what} into {}", folder.display());
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    fill(folder).with_context(|| format!("installing {what}"))?;
    Ok(fs::write(receipt, wanted)?)
}

/// Installs those of Debian's packages that are missing.
pub fn install_packages(packages: &[&str]) -> Result<()> {
    let mut query = Command::new("dpkg-query");
    query.args(["--show", "--showformat", "${db:Status-Status} ${Package}\n"]);
    let known = query.read().with_context(|| {
        format!(
            "this needs Debian 12; elsewhere install {} by hand",
            packages.join(", ")
        )
    })?;
    let installed: Vec<_> = known
        .lines()
        .filter_map(|line| line.strip_prefix("installed "))
        .collect();
    let missing: Vec<_> = packages
        .iter()
        .copied()
        .filter(|name| !installed.contains(name))
        .collect();
    if missing.is_empty() {
        return Ok(());
    }
    eprintln!("Installing Debian's {}", missing.join(", "));
    // One unreachable source fails the update, though the packages may all be in the others.
    if let Err(error) = apt_as_root()?.arg("update").run() {
        eprintln!("{error}");
    }
    let install = ["install", "--yes", "--no-install-recommends"];
    apt_as_root()?.args(install).args(missing).read().map(drop)
}

/// The command that runs its arguments as root.
fn as_root() -> Result<Command> {
    let is_root = fs::metadata("/proc/self")?.uid() == 0;
    if !is_root && !exists("sudo") {
        bail!("installing packages needs root, and there is no sudo; install them as root");
    }
    Ok(Command::new(if is_root { "env" } else { "sudo" }))
}

fn apt_as_root() -> Result<Command> {
    let mut command = as_root()?;
    command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]);
    command.args(["-o", "DPkg::Lock::Timeout=300"]);
    Ok(command)
}

fn pip(verb: &str) -> Command {
    let mut command = Command::new("python3");
    command.args(["-m", "pip", verb, "--quiet", "--only-binary=:all:"]);
    command.env("PIP_ROOT_USER_ACTION", "ignore");
    command
}

/// Unpacks NVIDIA's wheels, each of which holds `nvidia/NAME/`, and merges those folders.
fn merge_wheels(wheels: &[&str], folder: &Path) -> Result<()> {
    let work = TempDir::new_in(cache::cache_dir())?;
    pip("download")
        .arg("--no-deps")
        .arg("--dest")
        .arg(work.path())
        .args(wheels)
        .run()?;
    for wheel in fs::read_dir(&work)?.collect::<Result<Vec<_>, _>>()? {
        let mut unzip = Command::new("unzip");
        unzip
            .arg("-qo")
            .arg(wheel.path())
            .current_dir(&work)
            .run()?;
    }
    fs::create_dir_all(folder)?;
    for part in fs::read_dir(work.path().join("nvidia"))? {
        let part = part?.path();
        if part.is_dir() {
            Command::new("cp")
                .arg("-rlfT")
                .arg(part)
                .arg(folder)
                .run()?;
        }
    }
    Ok(())
}

fn sdk(folder: &Path) -> Result<()> {
    merge_wheels(SDK_WHEELS, folder)?;
    // Programs are to link against Margay's libraries. clang only wants to see these folders.
    for (unused, empty) in [("lib", "lib64"), ("bin", "bin")] {
        fs::remove_dir_all(folder.join(unused))?;
        fs::create_dir(folder.join(empty))?;
    }
    Ok(())
}

fn nvcc_13(folder: &Path) -> Result<()> {
    merge_wheels(NVCC_13_WHEELS, folder)?;
    Ok(symlink("libcudart.so.13", folder.join("lib/libcudart.so"))?)
}

fn nvcc_12(folder: &Path) -> Result<()> {
    micromamba(folder).args(NVCC_12_PACKAGES).read().map(drop)
}

/// The command that installs its further arguments from conda-forge into `folder`.
fn micromamba(folder: &Path) -> Command {
    let mut create = Command::new("micromamba");
    create.args([
        "create",
        "--quiet",
        "--yes",
        "--channel",
        "conda-forge",
        "--prefix",
    ]);
    create.arg(folder);
    create
}

fn unpack_samples(folder: &Path) -> Result<()> {
    let root = TempDir::new_in(cache::cache_dir())?;
    unpack_debian("bookworm", "contrib", &[SAMPLES_PACKAGE], root.path())?;
    let examples = "usr/share/doc/nvidia-cuda-toolkit/examples";
    Ok(fs::rename(root.path().join(examples), folder)?)
}

/// Unpacks packages from a part of Debian that this machine may not list. apt is given sources and
/// a state of its own for them, on the mirror that the machine uses for `main`.
fn unpack_debian(suite: &str, component: &str, packages: &[&str], root: &Path) -> Result<()> {
    let mut mirrors = Command::new("apt-get");
    mirrors.args([
        "indextargets",
        "--no-release-info",
        "--format",
        "$(REPO_URI)",
    ]);
    let mirrors = mirrors
        .args(["Release: bookworm", "Component: main"])
        .read()?;
    let mirror = mirrors
        .lines()
        .next()
        .context("apt has no source for Debian 12 (bookworm)")?;

    let work = TempDir::new_in(cache::cache_dir())?;
    let within = |name: &str| work.path().join(name);
    let keys = "/usr/share/keyrings/debian-archive-keyring.gpg";
    let source = format!("deb [signed-by={keys}] {mirror} {suite} {component}\n");
    fs::write(within("sources.list"), source)?;
    fs::create_dir_all(within("lists/partial"))?;
    fs::create_dir(within("none"))?;
    fs::write(within("status"), "")?;
    for verb in [&["update"][..], &[&["download"], packages].concat()] {
        let mut apt = Command::new("apt-get");
        for (option, name) in [
            ("Dir::Etc::SourceList", "sources.list"),
            ("Dir::Etc::SourceParts", "none"),
            ("Dir::State::Lists", "lists"),
            ("Dir::State::status", "status"),
            ("Dir::Cache", "none"),
        ] {
            apt.arg(format!("-o{option}={}", within(name).display()));
        }
        // apt's own user cannot reach a folder in the cache.
        apt.args(["-qq", "-oAPT::Sandbox::User=root"]);
        apt.args(verb).current_dir(&work).run()?;
    }
    let files = fs::read_dir(&work)?.flatten().map(|entry| entry.path());
    let mut packages = files.filter(|path| path.extension().is_some_and(|kind| kind == "deb"));
    packages.try_for_each(|package| Command::new("dpkg").arg("-x").arg(package).arg(root).run())
}
