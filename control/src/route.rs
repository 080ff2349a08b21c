//! Which way a program reaches its GPUs. The libraries and `margay` must agree on it.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use margay_device_abi::ioctl::DEVICE_PATH;

use crate::SOCKET_VARIABLE;

/// The variable that lists GPUs for a guest without the module.
pub const GPUS_VARIABLE: &str = "MARGAY_GPUS";
/// The variable that counts them for rCUDA.
pub const RCUDA_VARIABLE: &str = "RCUDA_DEVICE_COUNT";

/// The ways, from the one that wins.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Route {
    /// The socket of a `margay run`.
    Socket(PathBuf),
    /// The network, to the GPUs that a variable or a file names. The device wins over the file.
    Network,
    /// The kernel module's device, whether or not it is there.
    Device,
}

impl Route {
    /// The one that this process's surroundings choose.
    pub fn current() -> Self {
        if let Some(path) = env::var_os(SOCKET_VARIABLE) {
            return Self::Socket(path.into());
        }
        let is_set = |name| variable(name).is_some();
        if is_set(GPUS_VARIABLE)
            || is_set(RCUDA_VARIABLE)
            || (!Path::new(DEVICE_PATH).exists() && guest_file().is_some())
        {
            return Self::Network;
        }
        Self::Device
    }
}

/// A variable's value, unless it is empty.
pub fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

/// The user's folder of Margay's settings, and then the system's.
pub fn settings_folders() -> impl Iterator<Item = PathBuf> {
    let home = || Some(Path::new(&variable("HOME")?).join(".config"));
    let own = variable("XDG_CONFIG_HOME").map(PathBuf::from).or_else(home);
    (own.into_iter().chain(["/etc".into()])).map(|folder| folder.join("margay"))
}

/// The file that names the GPUs of a guest without the module, if there is one.
pub fn guest_file() -> Option<PathBuf> {
    settings_folders()
        .map(|folder| folder.join("guest.toml"))
        .find(|file| file.exists())
}
