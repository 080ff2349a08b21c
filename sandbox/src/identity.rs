//! Who a worker is.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Once;
use std::{fs, io};

use rustix::process::{DumpableBehavior, Gid, Pid, Uid, getegid, geteuid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::policy::{Access, Grants};

/// The user and group that Linux itself uses for one who owns nothing.
pub const NOBODY: u32 = 65_534;

/// The user that a worker ends up as. Neither has any capability.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Identity {
    /// The node's own.
    Same,
    /// `nobody`, in place of root.
    Nobody,
}

impl Identity {
    /// `nobody`, if this process is root, may become that user, and could then use the grants.
    pub fn choose(grants: &Grants) -> Self {
        let is_known = |file| own_ids(file).is_ok_and(|ids| ids.iter().any(has_nobody));
        if !may_map_others() || !is_known("uid_map") || !is_known("gid_map") {
            return Self::Same;
        }
        let is_closed = |&(path, &access): &(&std::path::PathBuf, _)| !is_open(path, access);
        let Some((closed, _)) = grants.iter().find(is_closed) else {
            return Self::Nobody;
        };
        static WARNED: Once = Once::new();
        WARNED.call_once(|| {
            log::warn!(
                "workers run as root without capabilities, not as nobody, because other users may \
                 not use {closed:?}: open it to them, or run Margay as an ordinary user"
            );
        });
        Self::Same
    }

    /// Becomes this user, and gives up every capability for good.
    pub fn assume(self) -> io::Result<()> {
        for number in 0.. {
            let capability = CapabilitySet::from_bits_retain(1 << number);
            match thread::remove_capability_from_bounding_set(capability) {
                Err(rustix::io::Errno::INVAL) => break,
                outcome => outcome?,
            }
        }
        if self == Self::Nobody {
            let (uid, gid) = (Uid::from_raw(NOBODY), Gid::from_raw(NOBODY));
            thread::set_thread_groups(&[])?;
            thread::set_thread_res_gid(gid, gid, gid)?;
            thread::set_thread_res_uid(uid, uid, uid)?;
            // The change of user gave /proc/self to root, and drivers read it.
            rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
        }
        let none = CapabilitySet::empty();
        let sets = CapabilitySets {
            effective: none,
            permitted: none,
            inheritable: none,
        };
        thread::set_capabilities(None, sets)?;
        Ok(thread::set_no_new_privs(true)?)
    }
}

fn has_nobody(&(first, count): &(u32, u32)) -> bool {
    NOBODY.checked_sub(first).is_some_and(|index| index < count)
}

/// Whether a user who owns nothing may use a path in this way, or it does not exist.
fn is_open(path: &Path, access: Access) -> bool {
    fs::metadata(path).map_or(true, |metadata| {
        let write = if access == Access::Read { 0 } else { 0o2 };
        let needed = 0o4 | write | u32::from(metadata.is_dir());
        metadata.permissions().mode() & needed == needed
    })
}

fn may_map_others() -> bool {
    let needed = CapabilitySet::SETUID | CapabilitySet::SETGID;
    geteuid().is_root()
        && thread::capabilities(None).is_ok_and(|has| has.effective.contains(needed))
}

/// The ids that exist in this process's user namespace, as first and count.
fn own_ids(file: &str) -> io::Result<Vec<(u32, u32)>> {
    let range = |line: &str| {
        let mut numbers = line.split_whitespace().flat_map(str::parse);
        Some((numbers.next()?, numbers.nth(1)?))
    };
    let map = fs::read_to_string(format!("/proc/self/{file}"))?;
    Ok(map.lines().filter_map(range).collect())
}

/// Gives the new user namespace of a child the same ids as ours: all of them for root, which
/// reaches the files to mount by privilege, and otherwise the only two that may be mapped.
pub fn map_ids(child: Pid) -> io::Result<()> {
    let write = |file, text: &str| fs::write(format!("/proc/{child}/{file}"), text);
    let maps_all = may_map_others();
    if !maps_all {
        write("setgroups", "deny")?;
    }
    for (file, own) in [
        ("uid_map", geteuid().as_raw()),
        ("gid_map", getegid().as_raw()),
    ] {
        let ids = match maps_all {
            true => own_ids(file)?,
            false => vec![(own, 1)],
        };
        let line = |(first, count)| format!("{first} {first} {count}\n");
        write(file, &ids.into_iter().map(line).collect::<String>())?;
    }
    Ok(())
}
