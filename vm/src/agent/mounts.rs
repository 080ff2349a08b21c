//! Making a read-only view of the host into a machine that programs can work in.

use std::ffi::{CStr, CString};
use std::fs;
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::Path;

use rustix::mount::{MountFlags, mount};

use crate::Error;
use crate::error::Step;
use crate::job::User;

const WORKING_DIRECTORY: &CStr = c"trans=virtio,version=9p2000.L,msize=512000,cache=mmap";

pub fn mount_scratch() -> Result<(), Error> {
    for (kind, path, options) in [
        ("devpts", "/dev/pts", c"ptmxmode=666"),
        ("tmpfs", "/dev/shm", c"mode=1777"),
    ] {
        fs::create_dir(path).step("make a mount point")?;
        mount(kind, path, kind, MountFlags::NOSUID, options).step("mount under /dev")?;
    }
    for (name, target) in [
        ("fd", ""),
        ("stdin", "/0"),
        ("stdout", "/1"),
        ("stderr", "/2"),
    ] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}")).step("link in /dev")?;
    }
    for (number, path) in ["/tmp", "/var/tmp"].into_iter().enumerate() {
        if Path::new(path).is_dir() {
            make_writable(path, &format!("/run/margay/scratch{number}"))?;
        }
    }
    Ok(())
}

/// With an overlay, since an empty file system there would hide the programs that live in `path`.
fn make_writable(path: &str, scratch: &str) -> Result<(), Error> {
    let (upper, work) = (format!("{scratch}/upper"), format!("{scratch}/work"));
    fs::create_dir_all(&work).step("make scratch space")?;
    fs::create_dir(&upper).step("make scratch space")?;
    fs::set_permissions(&upper, fs::Permissions::from_mode(0o1777)).step("open scratch space")?;
    let options = CString::new(format!("lowerdir={path},upperdir={upper},workdir={work}"));
    let options = options.step("name scratch space")?;
    mount("overlay", path, "overlay", MountFlags::NOSUID, &*options).step("mount scratch space")
}

pub fn mount_working_directory(path: &Path) -> Result<(), Error> {
    // It is missing if it lies under one of the guest's own file systems, such as /run.
    fs::create_dir_all(path).step("make the working directory")?;
    mount("cwd", path, "9p", MountFlags::NOSUID, WORKING_DIRECTORY)
        .step("mount the working directory")
}

pub fn hand_disks_to(user: User) -> Result<(), Error> {
    for entry in fs::read_dir("/dev").step("list /dev")?.flatten() {
        if entry.file_name().as_encoded_bytes().starts_with(b"vd") {
            chown(entry.path(), Some(user.uid), Some(user.gid)).step("hand over a disk")?;
        }
    }
    Ok(())
}
