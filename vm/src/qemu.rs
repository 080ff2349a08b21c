//! QEMU's command line, and its process.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::FdFlags;
use rustix::process::{Pid, PidfdFlags, Signal};
use rustix::thread::UnshareFlags;

use crate::attach::property;
use crate::error::Step;
use crate::frame::PORT_NAME;
use crate::job::User;
use crate::{Accel, Error, Image};

/// A crash ends QEMU. The rest skips work that a guest with one user and one job has no use for,
/// and keeps the clock cheap to read when the host is busy.
pub const KERNEL_ARGUMENTS: &str = "console=ttyS0 quiet panic=-1 oops=panic mitigations=off \
    cryptomgr.notests no_timer_check tsc=reliable rcupdate.rcu_expedited=1 init_on_alloc=0 \
    rodata=off noreplace-smp";

/// Who the host's root is in the guest.
const STAND_IN_FOR_ROOT: u32 = 1000;

/// A guest to boot.
#[derive(Clone, Debug)]
pub struct Machine {
    /// What it boots.
    pub image: Image,
    /// How it runs.
    pub accel: Accel,
    /// Its processors.
    pub cpus: u32,
    /// The program that is run, with the argument `guest-agent`, to call [`crate::agent::run`].
    pub agent: PathBuf,
    /// Where jobs start: the one directory whose changes reach the host.
    pub directory: PathBuf,
    /// Raw images to attach as virtio disks.
    pub disks: Vec<PathBuf>,
    /// Whether it may reboot; otherwise a reboot, like a crash, ends it.
    pub may_reboot: bool,
    /// More for QEMU, which must give the guest its RAM: usually those of an `Attachment`.
    pub arguments: Vec<OsString>,
}

impl Machine {
    /// Starts QEMU with the agent's port on `port`, and tells who can use the host's files there.
    pub(crate) fn start(&self, port: BorrowedFd<'_>, log: &File) -> Result<(Process, User), Error> {
        let spawn = |command| {
            Process::spawn(command).map_err(|error| Error::NoQemu(self.image.qemu.clone(), error))
        };
        let mut user = User {
            uid: rustix::process::geteuid().as_raw(),
            gid: rustix::process::getegid().as_raw(),
            overrides_permissions: false,
        };
        if user.uid == 0 {
            (user.uid, user.gid) = (STAND_IN_FOR_ROOT, STAND_IN_FOR_ROOT);
            let mut command = self.command(port, log)?;
            disguise_root(&mut command);
            if let Ok(process) = spawn(command) {
                return Ok((process, user));
            }
            user.overrides_permissions = true;
        }
        Ok((spawn(self.command(port, log)?)?, user))
    }

    fn command(&self, port: BorrowedFd<'_>, log: &File) -> Result<Command, Error> {
        const SHARE: &str = "local,security_model=none,multidevs=remap";
        // In hexadecimal, since the kernel's command line has no way to quote every path.
        let agent = self.agent.as_os_str().as_bytes();
        let agent: String = agent.iter().map(|byte| format!("{byte:02x}")).collect();
        let port = port.as_raw_fd();

        let mut command = Command::new(&self.image.qemu);
        command
            .args(self.accel.arguments())
            .args(["-machine", "q35,sata=off,smbus=off,i8042=off"])
            // An emulated machine with room for one processor only drops the guest's fences and the
            // atomicity of its atomics, though the worker shares its memory.
            .arg("-smp")
            .arg(format!("{},maxcpus={}", self.cpus, self.cpus.max(2)))
            .args([
                "-nodefaults",
                "-no-user-config",
                "-display",
                "none",
                "-serial",
                "stdio",
            ])
            .args((!self.may_reboot).then_some("-no-reboot"))
            .arg("-kernel")
            .arg(&self.image.kernel)
            .arg("-initrd")
            .arg(&self.image.initramfs)
            .args([
                "-append",
                &format!("{KERNEL_ARGUMENTS} margay_agent={agent}"),
            ])
            .args([
                "-virtfs",
                &format!("{SHARE},mount_tag=root,readonly=on,path=/"),
            ])
            .args(["-device", "virtio-9p-pci,fsdev=cwd,mount_tag=cwd", "-fsdev"])
            .arg(property(&format!("{SHARE},id=cwd,path="), &self.directory))
            .args(["-chardev", &format!("socket,id=agent,fd={port}")])
            .args(["-device", "virtio-serial-pci,max_ports=2"])
            .args([
                "-device",
                &format!("virtserialport,chardev=agent,name={PORT_NAME}"),
            ]);
        for disk in &self.disks {
            command.arg("-drive").arg(drive(disk));
        }
        command
            .args(&self.arguments)
            .stdout(log.try_clone().step("share QEMU's log")?)
            .stderr(log.try_clone().step("share QEMU's log")?);
        // SAFETY: the closure makes one system call. The caller keeps `port` open over the spawn.
        unsafe {
            command.pre_exec(move || {
                Ok(rustix::io::fcntl_setfd(
                    BorrowedFd::borrow_raw(port),
                    FdFlags::empty(),
                )?)
            });
        }
        Ok(command)
    }
}

fn drive(disk: &Path) -> OsString {
    property("if=virtio,format=raw,file.driver=file,file.filename=", disk)
}

/// Gives QEMU a user namespace in which root's files belong to an ordinary user. That is how the
/// guest then sees them, and so its user needs no privilege to use them.
fn disguise_root(command: &mut Command) {
    let uid_map = format!("{STAND_IN_FOR_ROOT} 0 1");
    let gid_map = format!(
        "{STAND_IN_FOR_ROOT} {} 1",
        rustix::process::getegid().as_raw()
    );
    let enter = move || {
        // SAFETY: a user namespace changes nothing that Rust relies on.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWUSER) }?;
        for (path, text) in [
            (c"/proc/self/setgroups", "deny"),
            (c"/proc/self/uid_map", &uid_map),
            (c"/proc/self/gid_map", &gid_map),
        ] {
            let file = rustix::fs::open(path, OFlags::WRONLY, Mode::empty())?;
            rustix::io::write(file, text.as_bytes())?;
        }
        Ok(())
    };
    // SAFETY: the closure only makes system calls, and allocates nothing.
    unsafe { command.pre_exec(enter) };
}

/// A QEMU, which is killed when this is dropped or the thread that started it ends.
#[derive(Debug)]
pub(crate) struct Process {
    child: Child,
    pidfd: OwnedFd,
}

impl Process {
    pub fn spawn(mut command: Command) -> io::Result<Self> {
        // In a group of its own, so that Ctrl-C goes to the program and not to its machine.
        command.stdin(Stdio::null()).process_group(0);
        // SAFETY: the closure makes one system call.
        unsafe {
            command.pre_exec(|| {
                Ok(rustix::process::set_parent_process_death_signal(Some(
                    Signal::KILL,
                ))?)
            });
        }
        let mut child = command.spawn()?;
        match rustix::process::pidfd_open(Pid::from_child(&child), PidfdFlags::empty()) {
            Ok(pidfd) => Ok(Self { child, pidfd }),
            Err(error) => {
                child.kill()?;
                child.wait()?;
                Err(error.into())
            }
        }
    }

    /// Its status, if it exits within `limit`.
    pub fn wait(&mut self, limit: Duration) -> Option<ExitStatus> {
        let limit = limit.try_into().ok();
        poll(
            &mut [PollFd::new(&self.pidfd, PollFlags::IN)],
            limit.as_ref(),
        )
        .ok()?;
        self.child.try_wait().ok()?
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // These fail only if it has already been reaped.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
