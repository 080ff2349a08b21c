//! A root that holds nothing but what was granted, under the names that it has on the host.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::symlink;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{FileType, Mode, OFlags, StatVfsMountFlags};
use rustix::io::Errno;
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::process::{chdir, chroot, pivot_root, umask};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::policy::{Access, Grants, grant};
use crate::{Error, Step};

/// Where the root is put together. Any folder that always exists would do.
const SCAFFOLD: &str = "/dev";
/// Linux's own limit on the links in one path.
const MAX_LINKS: usize = 40;

/// What to mount, by paths without links, and the links that lead there.
#[derive(Debug, Default)]
pub struct Layout {
    mounts: Grants,
    links: BTreeMap<PathBuf, PathBuf>,
}

impl Layout {
    /// Leaves out what does not exist, what this user cannot reach, and what a folder above covers.
    pub fn of(grants: &Grants) -> Result<Self, Error> {
        use io::ErrorKind::{NotADirectory, NotFound, PermissionDenied};
        let (mut layout, mut real) = (Self::default(), Grants::new());
        for (path, &access) in grants {
            match layout.resolve(path, &mut 0) {
                Err(error)
                    if matches!(error.kind(), NotFound | NotADirectory | PermissionDenied) => {}
                outcome => grant(
                    &mut real,
                    outcome.step(format_args!("find {path:?}"))?,
                    access,
                ),
            }
        }
        // In order, so a folder comes before what is in it.
        for (path, access) in real {
            let covers = |above: &Path| layout.mounts.get(above) >= Some(&access);
            if !path.ancestors().any(covers) {
                layout.mounts.insert(path, access);
            }
        }
        Ok(layout)
    }

    /// Like `canonicalize`, but notes each link on the way.
    fn resolve(&mut self, path: &Path, followed: &mut usize) -> io::Result<PathBuf> {
        let mut real = PathBuf::new();
        for component in path.components() {
            if component == Component::ParentDir {
                real.pop();
                continue;
            }
            let next = real.join(component);
            real = match fs::read_link(&next) {
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => next,
                _ if *followed == MAX_LINKS => return Err(Errno::LOOP.into()),
                target => {
                    let target = target?;
                    *followed += 1;
                    let resolved = self.resolve(&real.join(&target), followed)?;
                    self.links.insert(next, target);
                    resolved
                }
            };
        }
        Ok(real)
    }

    pub fn mounts(&self) -> &Grants {
        &self.mounts
    }

    /// Builds it in a mount namespace of this process's own, and leaves all else behind.
    pub fn become_root(&self) -> Result<(), Error> {
        // SAFETY: a mount namespace changes nothing that Rust relies on.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.step("make a mount namespace")?;
        let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
        mount::mount_change("/", private).step("make its mounts private")?;
        // Opened first, since the scaffold hides some of them.
        let mut sources = Vec::new();
        for path in self.mounts.keys() {
            let source = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
            sources.push(source.step(format_args!("open {path:?}"))?);
        }
        let inert = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        mount::mount("tmpfs", SCAFFOLD, "tmpfs", inert, c"mode=755").step("mount its root")?;
        umask(Mode::from_raw_mode(0o022));
        self.sketch(&sources).step("make its mount points")?;
        for ((path, &access), source) in self.mounts.iter().zip(&sources) {
            bind(source, &inside(path), access).step(format_args!("mount {path:?}"))?;
        }
        switch_root().step("change its root")?;
        make_read_only(Path::new("/")).step("make its root read-only")
    }

    /// Makes the mount points and links. Nothing is mounted yet, so none can land on the host.
    fn sketch(&self, sources: &[OwnedFd]) -> io::Result<()> {
        let place = |path: &Path| {
            let place = inside(path);
            fs::create_dir_all(place.parent().unwrap_or(&place)).map(|()| place)
        };
        for (path, source) in self.mounts.keys().zip(sources) {
            match FileType::from_raw_mode(rustix::fs::fstat(source)?.st_mode) {
                FileType::Directory => fs::create_dir_all(inside(path))?,
                _ => drop(File::create(place(path)?)?),
            }
        }
        for (path, target) in &self.links {
            symlink(target, place(path)?)?;
        }
        Ok(())
    }
}

fn inside(path: &Path) -> PathBuf {
    Path::new(SCAFFOLD).join(path.strip_prefix("/").unwrap_or(path))
}

fn bind(source: &OwnedFd, place: &Path, access: Access) -> io::Result<()> {
    mount::mount_bind_recursive(format!("/proc/self/fd/{}", source.as_raw_fd()), place)?;
    match access {
        Access::Read => make_read_only(place),
        Access::Operate | Access::Write => Ok(()),
    }
}

fn make_read_only(place: &Path) -> io::Result<()> {
    // A user namespace may not clear the flags that a mount came with.
    let old = rustix::fs::statvfs(place)?.f_flag;
    let mut flags = MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID;
    flags.set(MountFlags::NODEV, old.contains(StatVfsMountFlags::NODEV));
    flags.set(MountFlags::NOEXEC, old.contains(StatVfsMountFlags::NOEXEC));
    Ok(mount::mount_remount(place, flags, "")?)
}

fn switch_root() -> Result<(), Errno> {
    chdir(SCAFFOLD)?;
    match pivot_root(".", ".") {
        Ok(()) => mount::unmount(".", UnmountFlags::DETACH)?,
        // A host that runs from its initramfs has no root that could be unmounted.
        Err(Errno::INVAL) => mount::mount_move(".", "/").and_then(|()| chroot("."))?,
        Err(errno) => return Err(errno),
    }
    chdir("/")
}
