//! The links towards a host's guests: the VMM, each backend's socket, and each VM's RAM.

use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::report::{Link, Report};
use crate::vmm::{CLOUD_HYPERVISOR, QEMU};

const SOCKETS: &str = "/run/margay";
/// As whom libvirt runs QEMU, in Debian's family and in Fedora's.
const LIBVIRT_USERS: [&str; 2] = ["libvirt-qemu", "qemu"];
/// Smaller blocks of a guest's memory are taken for video memory and firmware.
const LEAST_RAM_KIB: u64 = 128 << 10;
const LARGEST_PAGE_KIB: u64 = 2 << 10;

#[derive(Debug, clap::Args)]
#[group(id = "vms")]
#[command(next_help_heading = "A host's VMs")]
pub struct Args {
    /// A backend's socket [default: /run/margay/*.sock]
    #[arg(long = "socket-path", value_name = "PATH")]
    sockets: Vec<PathBuf>,
    /// Who must be able to connect to it [default: libvirt's user]
    #[arg(long, value_name = "USER")]
    vmm_user: Option<String>,
    /// A running VMM [default: those whose command lines name a socket]
    #[arg(long = "vmm-pid", value_name = "PID")]
    vmms: Vec<u32>,
}

impl Args {
    pub fn is_given(&self) -> bool {
        !self.sockets.is_empty() || !self.vmms.is_empty()
    }
}

/// With `looks_around`, the sockets are those in the usual place.
pub fn check(report: &mut Report, args: &Args, looks_around: bool) {
    check_versions(report.on("VMM"));
    let mut sockets = args.sockets.clone();
    if looks_around {
        let files = fs::read_dir(SOCKETS).into_iter().flatten().flatten();
        let files = files.map(|file| file.path());
        sockets.extend(files.filter(|path| path.extension().is_some_and(|end| end == "sock")));
        sockets.sort();
        if sockets.is_empty() {
            report.on("socket").warning(format_args!(
                "{SOCKETS} has no NAME.sock: for each VM, {}",
                start_backend(Path::new("/run/margay/NAME.sock"))
            ));
        }
    }
    let user = match &args.vmm_user {
        Some(name) => match User::find(name) {
            None => {
                return (report.on("socket")).fault(format_args!(
                    "there is no user {name:?}: correct --vmm-user"
                ));
            }
            user => user,
        },
        None => LIBVIRT_USERS.into_iter().find_map(User::find),
    };
    let mut vmms = args.vmms.clone();
    for socket in &sockets {
        let running = vmms_of(socket);
        // libvirt's user is only a guess, which a VMM that is already there overrules.
        let is_named = args.vmm_user.is_some();
        let user = user.as_ref().filter(|_| is_named || running.is_empty());
        check_socket(report.on("socket"), socket, user, is_named);
        vmms.extend(running.into_iter().filter(|pid| !args.vmms.contains(pid)));
    }
    for pid in vmms {
        check_ram(report.on("shared RAM"), pid);
    }
}

fn check_versions(mut link: Link<'_>) {
    let installed = [QEMU, CLOUD_HYPERVISOR].map(|vmm| Some((vmm, vmm.installed()?)));
    for (vmm, version) in installed.iter().flatten() {
        let (name, oldest) = (vmm.name, vmm.oldest);
        if *version >= oldest {
            link.ok(format_args!("{name} {version}"));
        } else if name == QEMU.name {
            link.fault(format_args!(
                "{name} {version} is too old: install {oldest} or later"
            ));
        } else {
            link.warning(format_args!(
                "{name} {version} is untested: install {oldest} or later, or try `margay attach \
                 cloud-hypervisor --route disk`"
            ));
        }
    }
    if installed.iter().all(Option::is_none) {
        link.warning("there is none: to run VMs here, install QEMU or cloud-hypervisor");
    }
}

fn start_backend(socket: &Path) -> String {
    let by_hand = format!("`margay backend --socket-path {}`", socket.display());
    match socket
        .file_stem()
        .filter(|_| socket.parent() == Some(Path::new(SOCKETS)))
    {
        Some(name) => format!(
            "run `systemctl enable --now margay-backend@{}.socket`, or {by_hand}",
            name.display()
        ),
        None => format!("run {by_hand}"),
    }
}

fn check_socket(mut link: Link<'_>, socket: &Path, user: Option<&User>, is_certain: bool) {
    let listens = fs::metadata(socket).and_then(|file| match file.file_type().is_socket() {
        true => UnixStream::connect(socket).map(|_| file),
        false => Err(ErrorKind::InvalidInput.into()),
    });
    let file = match listens {
        Ok(file) => file,
        Err(error) => return link.fault(explain(socket, &error)),
    };
    if let Some((user, path)) = user.and_then(|user| Some((user, user.obstacle_to(socket)?))) {
        link.trouble(
            is_certain,
            format_args!(
                "{} cannot connect to {socket:?}: give one of that user's groups {} {path:?}",
                user.name,
                if path.is_dir() {
                    "leave to enter"
                } else {
                    "leave to write"
                }
            ),
        );
    } else if User::ANYONE.obstacle_to(socket).is_none() {
        link.warning(format_args!(
            "any user can take the GPUs at {socket:?} (mode {:o}): `chmod o-w` it",
            file.mode() & 0o777
        ));
    } else {
        link.ok(format_args!("a backend listens at {socket:?}"));
    }
}

fn explain(socket: &Path, error: &io::Error) -> String {
    let start = start_backend(socket);
    match error.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
            format!("no backend listens at {socket:?}: {start}")
        }
        ErrorKind::PermissionDenied => {
            format!("you may not connect to {socket:?}: check as root, or as the VMM's user")
        }
        _ => format!("{socket:?} is no usable socket ({error}): remove it, and {start}"),
    }
}

#[derive(Debug)]
struct User {
    name: String,
    id: u32,
    groups: Vec<u32>,
}

impl User {
    const ANYONE: Self = Self {
        name: String::new(),
        id: u32::MAX,
        groups: Vec::new(),
    };

    fn find(name: &str) -> Option<Self> {
        let ask = |option| -> Option<Vec<u32>> {
            let output = Command::new("id")
                .args([option, "--", name])
                .output()
                .ok()?;
            let text = String::from_utf8(output.stdout).ok()?;
            text.split_whitespace().map(|id| id.parse().ok()).collect()
        };
        Some(Self {
            name: name.to_owned(),
            id: *ask("-u")?.first()?,
            groups: ask("-G")?,
        })
    }

    /// The socket or the folder whose mode keeps this user out. Access lists are not read.
    fn obstacle_to(&self, socket: &Path) -> Option<PathBuf> {
        let socket = socket.canonicalize().ok()?;
        let is_closed = |path: &&Path| {
            let needed = if *path == socket { 0o2 } else { 0o1 };
            fs::metadata(path).is_ok_and(|file| self.rights(&file) & needed == 0)
        };
        socket.ancestors().find(is_closed).map(Path::to_owned)
    }

    fn rights(&self, file: &Metadata) -> u32 {
        match self.id {
            0 => 0o7,
            id if id == file.uid() => file.mode() >> 6,
            _ if self.groups.contains(&file.gid()) => file.mode() >> 3,
            _ => file.mode(),
        }
    }
}

/// The processes that have the socket in an option of QEMU's or cloud-hypervisor's.
fn vmms_of(socket: &Path) -> Vec<u32> {
    let socket = std::path::absolute(socket).unwrap_or_default();
    let socket = socket.to_string_lossy().replace(',', ",,");
    let settings = [format!(",path={socket},"), format!(",socket={socket},")];
    let is_vmm = |pid: &u32| {
        let command = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        let command = String::from_utf8_lossy(&command);
        let program = command.split('\0').next().unwrap_or_default();
        let options = command.replace('\0', ",");
        ["qemu", "kvm", "cloud-hypervisor"]
            .iter()
            .any(|name| program.contains(name))
            && settings.iter().any(|setting| options.contains(setting))
    };
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = processes.filter_map(|process| process.file_name().to_str()?.parse().ok());
    pids.filter(is_vmm).collect()
}

/// A VMM's guest RAM in KiB, by how it is mapped.
#[derive(Debug, Default)]
struct Ram {
    shared: u64,
    private: u64,
    largest_page: u64,
}

impl Ram {
    /// Reads `/proc/PID/smaps`, where each mapping ends with its flags.
    fn of(smaps: &str) -> Self {
        let (mut ram, mut size, mut page) = (Self::default(), 0, 0);
        for (name, value) in smaps.lines().filter_map(|line| line.split_once(':')) {
            let kib = || value.trim().trim_end_matches(" kB").parse().unwrap_or(0);
            let has = |flag| value.split(' ').any(|each| each == flag);
            match name {
                "Size" => size = kib(),
                "KernelPageSize" => page = kib(),
                "VmFlags" if size >= LEAST_RAM_KIB && has("wr") && has("sh") => {
                    ram.shared += size;
                    ram.largest_page = ram.largest_page.max(page);
                }
                // QEMU keeps its guest's RAM, and nothing else, from its children.
                "VmFlags" if size >= LEAST_RAM_KIB && has("wr") && has("dc") => ram.private += size,
                _ => {}
            }
        }
        ram
    }
}

fn check_ram(mut link: Link<'_>, pid: u32) {
    let ram = match fs::read(format!("/proc/{pid}/smaps")) {
        Ok(smaps) => Ram::of(&String::from_utf8_lossy(&smaps)),
        Err(error) => {
            return link.warning(format_args!(
                "cannot look at process {pid} ({error}): name a running VMM, and check as root"
            ));
        }
    };
    let shared = ram.shared >> 10;
    if ram.shared == 0 || ram.private > 0 {
        link.fault(format_args!(
            "VMM {pid} shares {shared} MiB of its guest's RAM, which is not all: define that as \
             `margay attach` shows, and start the VM again"
        ));
    } else if ram.largest_page > LARGEST_PAGE_KIB {
        link.fault(format_args!(
            "VMM {pid} has pages of {} MiB: use those of 2 MiB, as `margay attach --huge-pages` does",
            ram.largest_page >> 10
        ));
    } else {
        link.ok(format_args!("VMM {pid} shares {shared} MiB"));
    }
}
