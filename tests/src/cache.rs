//! The folders in `$MARGAY_CACHE`, which several checkouts may use at once.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

pub use margay_cc::{cache_dir, sdk_dir};

use crate::{OnFile, Result};

/// NVIDIA's toolkit of a major version, with `bin/nvcc`.
pub fn toolkit_dir(major: u32) -> PathBuf {
    cache_dir().join(format!("cuda-{major}"))
}

/// The folder of NVIDIA's headers for CUDA 12 or 13.
pub fn include_dir(major: u32) -> PathBuf {
    if major == 12 {
        sdk_dir()
    } else {
        toolkit_dir(major)
    }
    .join("include")
}

/// The headers of NVIDIA's maths libraries for CUDA 12 or 13.
pub fn library_headers_dir(major: u32) -> PathBuf {
    cache_dir().join(format!("library-headers-{major}"))
}

/// NVIDIA's samples as Debian ships them, with `Samples` and `Common`.
pub fn samples_dir() -> PathBuf {
    cache_dir().join("samples")
}

/// NVIDIA's compiler library, in `lib`.
pub fn nvrtc_dir() -> PathBuf {
    cache_dir().join("nvrtc")
}

/// NVML's header, in `include`.
pub fn nvml_dir() -> PathBuf {
    cache_dir().join("nvml")
}

/// The unit tests of the cudarc crate, as the program `tests`.
pub fn cudarc_dir() -> PathBuf {
    cache_dir().join("cudarc")
}

/// Debian's QEMU 10.0, unpacked, with the script `qemu-system-x86_64` to run it.
pub fn qemu_10_dir() -> PathBuf {
    cache_dir().join("qemu-10")
}

/// Debian's Xen and its tools, unpacked.
pub fn xen_dir() -> PathBuf {
    cache_dir().join("xen")
}

/// Waits until no other thread or process is working on `folder`, and keeps them out until the
/// result is dropped.
pub fn lock(folder: &Path) -> Result<File> {
    let path = folder.with_added_extension("lock");
    fs::create_dir_all(folder.parent().unwrap_or(folder)).on_file(folder)?;
    let file = File::create(&path).on_file(&path)?;
    file.lock().on_file(&path)?;
    Ok(file)
}
