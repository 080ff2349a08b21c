//! IPC handles, which open memory to any process on the host that learns them.
//!
//! A client gets a random token in place of the driver's handle. The handle lies under that name
//! in a folder that only its tenant's workers look in, so it cannot cross to another VM, and no
//! bytes of a client's reach the driver as one.

use std::fs;
use std::path::PathBuf;

use margay_abi::{Result, Status};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::rand::{GetRandomFlags, getrandom};

/// The most different handles that a client may publish in its life.
const MAX_PUBLISHED: usize = 1 << 16;

/// Every kind of IPC handle is this many opaque bytes.
pub type Opaque = [u8; 64];

pub struct Exchange {
    folder: PathBuf,
    tokens: Mutex<FxHashMap<Opaque, Opaque>>,
}

fn file_name(kind: &str, token: &Opaque) -> String {
    token
        .iter()
        .fold(kind.to_owned(), |name, byte| format!("{name}{byte:02x}"))
}

impl Exchange {
    pub fn new(folder: PathBuf) -> Self {
        Self {
            folder,
            tokens: Mutex::default(),
        }
    }

    /// The token for one of the driver's handles.
    pub fn publish(&self, kind: &str, handle: Opaque) -> Result<Opaque> {
        let mut tokens = self.tokens.lock();
        if let Some(&token) = tokens.get(&handle) {
            return Ok(token);
        }
        if tokens.len() >= MAX_PUBLISHED {
            return Err(Status::OUT_OF_MEMORY);
        }
        let mut token = [0; 64];
        getrandom(&mut token, GetRandomFlags::empty()).map_err(|_| Status::OPERATING_SYSTEM)?;
        fs::write(self.folder.join(file_name(kind, &token)), handle)
            .map_err(|_| Status::OPERATING_SYSTEM)?;
        tokens.insert(handle, token);
        Ok(token)
    }

    /// The driver's handle, if a living worker of this tenant published it.
    pub fn look_up(&self, kind: &str, token: &Opaque) -> Result<Opaque> {
        let name = file_name(kind, token);
        let workers = self
            .folder
            .parent()
            .and_then(|tenant| fs::read_dir(tenant).ok());
        let mut found = workers
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|worker| fs::read(worker.path().join(&name)).ok());
        found
            .find_map(|bytes| bytes.try_into().ok())
            .ok_or(Status::INVALID_HANDLE)
    }
}
