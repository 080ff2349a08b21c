//! What a worker may use.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsStr;
use std::path::{self, Path, PathBuf};

use crate::{libraries, nvidia};

/// Whether the environment has `MARGAY_SANDBOX=off`.
pub fn is_turned_off() -> bool {
    env::var_os("MARGAY_SANDBOX").is_some_and(|value| value == "off")
}

/// The paths in a variable that separates them with colons.
fn paths_in(variable: &str) -> Vec<PathBuf> {
    let list = env::var_os(variable).unwrap_or_default();
    let paths = env::split_paths(&list);
    paths.filter(|path| !path.as_os_str().is_empty()).collect()
}

/// Which system calls a driver needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Profile {
    Cpu,
    Nvidia,
}

/// What may be done with a file, or with all under a folder. Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    Read,
    /// Write to what exists, and control devices.
    Operate,
    /// Make and remove files too.
    Write,
}

/// Absolute paths, and what may be done with each. One that does not exist is left out later.
pub type Grants = BTreeMap<PathBuf, Access>;

pub fn grant(grants: &mut Grants, path: PathBuf, access: Access) {
    let granted = grants.entry(path).or_insert(access);
    *granted = access.max(*granted);
}

/// The files, system calls and environment variables that a node's workers get.
///
/// Each includes the system's libraries, and the paths that the operator lists in
/// `MARGAY_SANDBOX_READ` and `MARGAY_SANDBOX_WRITE`.
#[derive(Clone, Debug)]
pub struct Policy {
    pub(crate) profile: Profile,
    grants: Grants,
    keeps_environment: bool,
}

impl Policy {
    fn new(profile: Profile) -> Self {
        let mut policy = Self {
            profile,
            grants: Grants::new(),
            keeps_environment: false,
        };
        policy.allow(["/dev/null"], Access::Operate);
        policy.allow(["/sys/devices/system/cpu"], Access::Read);
        policy.allow(libraries::system(), Access::Read);
        for folder in paths_in("LD_LIBRARY_PATH") {
            // A relative one would lay open whatever folder the node was started in.
            if folder.is_absolute() {
                policy.libraries(&folder);
            }
        }
        for path in paths_in("MARGAY_SANDBOX_READ") {
            policy.libraries(&path);
        }
        policy.allow(paths_in("MARGAY_SANDBOX_WRITE"), Access::Write);
        policy
    }

    /// For the CPU device at this path: no devices, no sockets, and no shared files.
    pub fn cpu(driver: &Path) -> Self {
        let mut policy = Self::new(Profile::Cpu);
        policy.libraries(driver.parent().unwrap_or(driver));
        policy
    }

    /// For NVIDIA's driver.
    pub fn nvidia() -> Self {
        let mut policy = Self::new(Profile::Nvidia);
        policy.allow(nvidia::READ, Access::Read);
        policy
    }

    /// For the operator's own driver: as for NVIDIA's, with its folder, the libraries that it
    /// links, and the whole environment.
    pub fn library(driver: &Path) -> Self {
        let mut policy = Self::nvidia();
        policy.libraries(driver.parent().unwrap_or(driver));
        policy.allow(libraries::linked_by(driver), Access::Read);
        policy.keeps_environment = true;
        policy
    }

    /// Lets workers load the libraries in a folder, also those that are links to elsewhere.
    pub fn libraries(&mut self, folder: &Path) {
        self.allow([folder], Access::Read);
        // NVIDIA's wheels are `nvidia/NAME/lib`, and load each other from there.
        let wheels = folder.ancestors().nth(2);
        self.allow(wheels.filter(|all| all.ends_with("nvidia")), Access::Read);
        self.allow(libraries::links_in(folder), Access::Read);
    }

    /// The grants of a worker that has the GPUs with these UUIDs (`GPU-...`). None means all.
    pub(crate) fn grants(&self, gpus: &[String]) -> Grants {
        let mut policy = self.clone();
        if self.profile == Profile::Nvidia {
            policy.allow(nvidia::devices(Path::new("/"), gpus), Access::Operate);
        }
        policy.grants
    }

    fn allow(&mut self, paths: impl IntoIterator<Item = impl AsRef<Path>>, access: Access) {
        for path in paths.into_iter().flat_map(path::absolute) {
            grant(&mut self.grants, path, access);
        }
    }

    /// Whether a variable of the node's reaches its workers. Others may hold its secrets.
    pub(crate) fn passes(&self, name: &OsStr) -> bool {
        const PREFIXES: [&str; 12] = [
            "MARGAY_",
            "CUDA_",
            "CUBLAS",
            "CUDNN_",
            "CUFFT_",
            "CURAND_",
            "CUSOLVER",
            "CUSPARSE",
            "NVIDIA_",
            "__NV",
            "LD_LIBRARY_PATH",
            "RUST_BACKTRACE",
        ];
        let name = name.as_encoded_bytes();
        let is_listed = |prefix: &&str| name.starts_with(prefix.as_bytes());
        self.keeps_environment || PREFIXES.iter().any(is_listed)
    }
}
