//! The worker's way to other nodes: a ferry outside the sandbox, which moves chunks between a
//! second set of rings and far memory, or the rings of another of the client's workers.

use std::io;
use std::sync::OnceLock;

use margay_abi::{Context, Result, Status};
use margay_control::{Bounce, Error, Mover, Socket};
use margay_wire::codec::{Malformed, Message};
use margay_wire::far::{Errand, Place};
use parking_lot::Mutex;

use super::Carrier;
use crate::client::Client;
use crate::output;

pub struct Ferry {
    /// Carries one errand at a time. The ferry's first message on it brings the rings.
    errands: Mutex<Socket>,
    carrier: OnceLock<Carrier>,
}

impl Ferry {
    pub fn new(errands: Socket) -> Self {
        Self {
            errands: Mutex::new(errands),
            carrier: OnceLock::new(),
        }
    }

    /// What queues copies. Most clients make none, so it is set up by the first errand.
    pub fn carrier(&self) -> Result<&Carrier> {
        self.carrier.get().ok_or(Status::INVALID_VALUE)
    }

    /// Passes an errand on, and returns its outcome.
    pub fn ask(&'static self, client: &'static Client, errand: &[u8]) -> Result<Vec<u8>, Error> {
        let socket = self.errands.lock();
        if self.carrier.get().is_none() {
            let fds = socket.receive()?.1.try_into();
            let [file, mover] = fds.map_err(|_| Malformed::Impossible("count of descriptors"))?;
            let carrier = Carrier::new(Bounce::FERRY, &file, Mover::new(mover.into()));
            // The rings have been taken, so no later errand may wait for them.
            let hang_up =
                |_: &io::Error| _ = rustix::net::shutdown(&*socket, rustix::net::Shutdown::Both);
            let carrier = carrier.inspect_err(hang_up)?;
            (self.carrier.get_or_init(|| carrier)).on_failure(|context| fail(client, context));
        }
        socket.send(errand, &[])?;
        Ok(socket.receive()?.0)
    }

    /// Gives up the copies of a context that has ended, so that no other worker waits for them.
    pub fn forget(&self, context: Context) {
        let Some(carrier) = self.carrier.get() else {
            return;
        };
        if carrier.has_queued(context, &Place::MEETINGS) {
            let socket = self.errands.lock();
            // It fails only if the ferry has gone, which ends this process.
            let _ = (socket.send(&Errand::Sever.to_bytes(), &[])).and_then(|()| socket.receive());
        }
        carrier.forget(context);
    }
}

/// The stream goes on past a chunk that never came, so nothing after it may seem to succeed.
fn fail(client: &Client, context: Context) {
    if client.failures.record(context, Status::DEVICE_UNAVAILABLE) {
        output::tell(
            "a queued copy lost the node at its other end: see Margay's log on this GPU's host. \
             Its context keeps that error until it is reset",
        );
    }
}
