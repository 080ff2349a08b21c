//! What one tenant's workers share, and nobody else: a folder, and their sandbox's namespaces.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::{env, fs, io};

use margay_sandbox::{Enclosure, Policy};
use tempfile::TempDir;

use crate::{Gpu, private_folder};

#[derive(Debug)]
pub struct Quarters {
    /// Keeps other users away from the exchange, which may come to belong to `nobody`.
    private: TempDir,
    enclosure: Option<Enclosure>,
}

impl Quarters {
    /// Without a policy, its workers are not confined.
    pub fn new(policy: Option<&Arc<Policy>>) -> io::Result<Self> {
        let enclosure = policy.cloned().map(Enclosure::new).transpose();
        let quarters = Self {
            enclosure: enclosure.map_err(io::Error::other)?,
            private: private_folder(&env::temp_dir())?,
        };
        fs::create_dir(quarters.exchange())?;
        Ok(quarters)
    }

    /// The folder that holds all of it.
    pub fn folder(&self) -> &Path {
        self.private.path()
    }

    fn exchange(&self) -> PathBuf {
        self.private.path().join("exchange")
    }

    /// A folder in which one worker leaves IPC handles for the others.
    pub fn new_folder(&self) -> io::Result<TempDir> {
        private_folder(&self.exchange())
    }

    /// Gives a worker its folder and its GPUs, and nothing else.
    pub fn house(&self, worker: &mut Command, folder: &Path, gpus: &[Gpu]) {
        let gpus: Vec<_> = gpus.iter().map(|gpu| gpu.uuid.to_string()).collect();
        worker.arg("--exchange").arg(folder);
        worker.args(gpus.iter().flat_map(|uuid| ["--device", uuid]));
        if let Some(enclosure) = &self.enclosure {
            enclosure.prepare(worker, &gpus, Some(folder));
        }
    }
}
