//! The steps by which a worker confines itself.

use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::os::unix::fs::chown;

use rustix::process::{self, Resource, Rlimit, setrlimit};
use rustix::thread::move_into_link_name_space;

use crate::enclosure::SHARED_FOLDER;
use crate::identity::{Identity, NOBODY};
use crate::plan::{NAMESPACES, Plan};
use crate::policy::{Access, Grants, Profile, grant};
use crate::root::Layout;
use crate::{Error, Step, calls, denial, files};

/// Confines this process as [`Enclosure::prepare`](crate::Enclosure::prepare) arranged, or does
/// nothing if it was started without that. Call it once, before starting any thread.
///
/// After an error the process is half confined, and must exit.
pub fn enter() -> Result<(), Error> {
    let Some(plan) = Plan::receive().transpose().step("read its plan")? else {
        return Ok(());
    };
    // A change of user forgets it.
    let death_signal = process::parent_process_death_signal().step("read its settings")?;
    for (fd, name) in plan.namespaces.into_iter().zip(NAMESPACES) {
        // SAFETY: the node passed this descriptor for this use alone.
        let namespace = unsafe { OwnedFd::from_raw_fd(fd) };
        move_into_link_name_space(namespace.as_fd(), None)
            .step(format_args!("join the tenant's {name} namespace"))?;
    }
    if let (Some(folder), Identity::Nobody) = (&plan.folder, plan.identity) {
        for folder in folder.ancestors().take(2) {
            chown(folder, Some(NOBODY), Some(NOBODY)).step("hand over the worker's folder")?;
        }
    }
    let layout = Layout::of(&grants(&plan))?;
    layout.become_root()?;
    plan.identity.assume().step("drop its privileges")?;
    process::set_parent_process_death_signal(death_signal).step("restore its settings")?;
    // A core file would hold the guest's memory.
    let nothing = Rlimit {
        current: Some(0),
        maximum: Some(0),
    };
    setrlimit(Resource::Core, nothing).step("turn core files off")?;
    files::restrict(layout.mounts()).step("apply Landlock")?;
    denial::report().step("catch denied system calls")?;
    calls::restrict(plan.profile).step("apply seccomp")
}

/// The policy's grants, and those that depend on the worker or its tenant.
fn grants(plan: &Plan) -> Grants {
    let mut grants = plan.grants.clone();
    let mut allow = |path: &std::path::Path, access| grant(&mut grants, path.into(), access);
    match plan.profile {
        Profile::Cpu => allow("/proc/self".as_ref(), Access::Read),
        Profile::Nvidia => {
            // The driver names its threads by writing there, and fails to start if it cannot.
            allow("/proc/self".as_ref(), Access::Operate);
            allow(SHARED_FOLDER.as_ref(), Access::Write);
        }
    }
    if let Some(folder) = &plan.folder {
        allow(folder, Access::Write);
        allow(folder.parent().unwrap_or(folder), Access::Read);
    }
    grants
}
