//! The messages between `margay node` and the backends and runs of its host.
//!
//! Each is one JSON value in one packet. A connection is one tenant, and each of its workers has a
//! socket of its own, the leash, whose closing ends it.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use margay_control::{Error, Socket};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Applicant, Gpu, Petition, Refusal};

/// A node outlives upgrades of the backends' program, and they outlive its restarts.
pub const VERSION: u32 = 1;

/// What a tenant says first. It is answered with [`Admitted`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Application<A = Applicant> {
    pub version: u32,
    pub applicant: A,
    /// With this it only holds a claim, and is answered with a [`Verdict`](crate::Verdict).
    #[serde(default)]
    pub petition: Option<Petition>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Welcome {
    pub gpus: Vec<Gpu>,
    pub driver: std::path::PathBuf,
}

pub type Admitted = Result<Welcome, Refusal>;

/// What a tenant asks afterwards.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Comes with a control socket, and is answered with [`Started`].
    StartWorker,
}

/// The worker's process id. Its pidfd and its leash come with it.
pub type Started = Result<u32, Refusal>;

/// What the holder of a leash asks.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    Pause { deadline: Duration },
    Resume,
}

/// What comes back along a leash.
#[derive(Debug, Serialize, Deserialize)]
pub enum Tug {
    Done,
    Failed(String),
    /// The worker is gone. Nothing follows.
    Ended(Ending),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Ending {
    /// Its exit status, unless a signal ended it.
    pub code: Option<i32>,
    /// Why the node ended it, if it did.
    pub reason: Option<String>,
}

pub fn send(
    socket: &Socket,
    message: &impl Serialize,
    fds: &[BorrowedFd<'_>],
) -> Result<(), Error> {
    socket.send(
        &serde_json::to_vec(message).map_err(std::io::Error::from)?,
        fds,
    )
}

pub fn receive<T: DeserializeOwned>(socket: &Socket) -> Result<(T, Vec<OwnedFd>), Error> {
    let (message, fds) = socket.receive()?;
    Ok((
        serde_json::from_slice(&message).map_err(std::io::Error::from)?,
        fds,
    ))
}

/// A UUID as NVIDIA's tools print it.
pub mod uuid {
    use margay_abi::Uuid;

    pub fn serialize<S: serde::Serializer>(uuid: &Uuid, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(uuid)
    }

    pub fn deserialize<'de, D: serde::Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Uuid, D::Error> {
        crate::amount::as_in_flags(deserializer)
    }
}
