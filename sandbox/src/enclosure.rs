//! The namespaces that one tenant's workers share, and nobody else.

use std::env;
use std::ffi::CStr;
use std::fs::File;
use std::io::{self, PipeReader, Write};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use rustix::io::{Errno, FdFlags, fcntl_setfd, retry_on_intr};
use rustix::mount::{MountFlags, mount};
use rustix::process::{self, Pid, Signal, WaitOptions};

use crate::identity::{self, Identity};
use crate::plan::{NAMESPACES, Plan};
use crate::policy::{Policy, Profile};
use crate::{Error, Step, checked};

/// Where NVIDIA's driver keeps what processes share. Each tenant has an empty one of its own.
pub const SHARED_FOLDER: &str = "/dev/shm";
const SHARED_FOLDER_OPTIONS: &CStr = c"size=512m,nr_inodes=65536,mode=1777";
/// The part of that folder that the driver's cache of compiled PTX may fill.
const JIT_CACHE_BYTES: u32 = 256 << 20;

/// A tenant's user, mount, IPC, network and host name namespaces. They last until this is dropped
/// and its workers have ended; no process is needed to hold them.
#[derive(Debug)]
pub struct Enclosure {
    policy: Arc<Policy>,
    namespaces: Vec<File>,
}

impl Enclosure {
    /// Makes fresh namespaces.
    pub fn new(policy: Arc<Policy>) -> Result<Self, Error> {
        let (gate, mut opener) = io::pipe().step("make a pipe")?;
        let founder = Founder::start(&gate, policy.profile).step("make namespaces")?;
        identity::map_ids(founder.0).step("map users into its namespace")?;
        let open = |name| File::open(format!("/proc/{}/ns/{name}", founder.0));
        let namespaces: io::Result<_> = NAMESPACES.into_iter().map(open).collect();
        let namespaces = namespaces.step("open its namespaces")?;
        opener.write_all(&[0]).step("write to a pipe")?;
        founder.finish().step("furnish its namespaces")?;
        Ok(Self { policy, namespaces })
    }

    /// Arranges that `command`, which must call [`enter`](crate::enter), is confined here. Keep
    /// this value until it has been spawned.
    ///
    /// It gets the GPUs with these UUIDs, or all if there are none. It inherits no descriptor but
    /// the standard three and those that a later `pre_exec` lets through.
    ///
    /// It may write in `folder` and read in its parent, which holds the folders of the
    /// tenant's other workers. Both may be given to `nobody`, so keep them inside a private folder.
    pub fn prepare(&self, command: &mut Command, gpus: &[String], folder: Option<&Path>) {
        for (name, _) in env::vars_os() {
            if !self.policy.passes(&name) && command.get_envs().all(|(set, _)| set != name) {
                command.env_remove(name);
            }
        }
        if self.policy.profile == Profile::Nvidia {
            command
                .env("CUDA_CACHE_PATH", format!("{SHARED_FOLDER}/jit"))
                .env("CUDA_CACHE_MAXSIZE", JIT_CACHE_BYTES.to_string());
        }
        let namespaces = std::array::from_fn(|index| self.namespaces[index].as_raw_fd());
        let grants = self.policy.grants(gpus);
        let plan = Plan {
            profile: self.policy.profile,
            identity: Identity::choose(&grants),
            namespaces,
            grants,
            folder: folder.and_then(|folder| std::path::absolute(folder).ok()),
        };
        plan.send(command);
        // SAFETY: the closure only makes system calls.
        unsafe { command.pre_exec(move || inherit_only(&namespaces)) };
    }
}

/// A descriptor that the node itself inherited, of a folder say, would lead out of the sandbox.
fn inherit_only(kept: &[RawFd]) -> io::Result<()> {
    // SAFETY: setting a flag closes nothing, and on a number that is not open it only fails.
    let set = |fd, flags| fcntl_setfd(unsafe { BorrowedFd::borrow_raw(fd) }, flags);
    // SAFETY: likewise.
    let marked = unsafe { libc::syscall(libc::SYS_close_range, 3, !0, libc::CLOSE_RANGE_CLOEXEC) };
    if marked != 0 {
        // Before Linux 5.11. Shells and service managers pass on only low numbers.
        (3..1024).for_each(|fd| _ = set(fd, FdFlags::CLOEXEC));
    }
    Ok(kept.iter().try_for_each(|&fd| set(fd, FdFlags::empty()))?)
}

/// A child that is born in new namespaces, and lives just long enough for them to be opened. A
/// process with several threads cannot make a user namespace in any other way.
struct Founder(Pid);

impl Founder {
    fn start(gate: &PipeReader, profile: Profile) -> io::Result<Self> {
        let flags = libc::CLONE_NEWUSER
            | libc::CLONE_NEWNS
            | libc::CLONE_NEWIPC
            | libc::CLONE_NEWNET
            | libc::CLONE_NEWUTS
            | libc::SIGCHLD;
        // SAFETY: without a stack this is `fork`. The child only makes system calls, and exits.
        let pid = checked(unsafe { libc::syscall(libc::SYS_clone, flags, 0, 0, 0, 0) })?;
        if let Some(pid) = i32::try_from(pid).ok().and_then(Pid::from_raw) {
            return Ok(Self(pid));
        }
        let status = Self::furnish(gate, profile).map_or_else(Errno::raw_os_error, |()| 0);
        // SAFETY: `_exit` may be called at any time.
        unsafe { libc::_exit(status) }
    }

    /// Runs in the child, once its ids are mapped.
    fn furnish(gate: &PipeReader, profile: Profile) -> Result<(), Errno> {
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        retry_on_intr(|| rustix::io::read(gate, &mut [0]))?;
        rustix::system::sethostname(b"margay")?;
        if profile == Profile::Nvidia {
            let flags = MountFlags::NOSUID | MountFlags::NODEV;
            mount(
                c"tmpfs",
                SHARED_FOLDER,
                c"tmpfs",
                flags,
                SHARED_FOLDER_OPTIONS,
            )?;
        }
        Ok(())
    }

    fn wait(&self) -> io::Result<Option<i32>> {
        let ended = retry_on_intr(|| process::waitpid(Some(self.0), WaitOptions::empty()))?;
        Ok(ended.and_then(|(_, status)| status.exit_status()))
    }

    fn finish(self) -> io::Result<()> {
        match std::mem::ManuallyDrop::new(self).wait()? {
            Some(0) => Ok(()),
            Some(errno) => Err(io::Error::from_raw_os_error(errno)),
            None => Err(io::Error::other("its helper process was killed")),
        }
    }
}

impl Drop for Founder {
    fn drop(&mut self) {
        // Neither can fail for a child that has not been waited for.
        let _ = process::kill_process(self.0, Signal::KILL);
        let _ = self.wait();
    }
}
