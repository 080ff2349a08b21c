//! Workers from the nodes that have the VM's GPUs.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use margay_control::{Error, Extent, QueueBells};
use margay_hub::{Crew, Placement, Tenancy};

use crate::host::{Control, Failure, Host, Started, Tenant, Worker};

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Refused(reason) => Self::Refused(reason),
            other => Self::Broken(other.to_string()),
        }
    }
}

impl Host for Placement {
    fn admit(&self) -> Arc<dyn Tenant> {
        Arc::new(Self::admit(self))
    }
}

/// A VM that was not admitted learns why when it opens a client.
impl Tenant for io::Result<Tenancy> {
    fn start_worker(&self) -> Result<Started, Failure> {
        let refuse =
            |error: &_| Failure::Refused(format!("the host cannot start a worker: {error}"));
        let tenant = self.as_ref().map_err(refuse)?;
        let (worker, control) = tenant.start().map_err(|error| refuse(&error))?;
        Ok((Box::new(worker), Box::new(control)))
    }
}

impl Worker for Crew {
    fn pidfd(&self) -> BorrowedFd<'_> {
        self.as_fd()
    }

    fn kill(&self) {
        Self::kill(self);
    }

    fn processes(&self) -> Vec<BorrowedFd<'_>> {
        Self::processes(self).collect()
    }

    fn end_reason(&self) -> Option<String> {
        Self::end_reason(self).map(str::to_owned)
    }

    fn pause(&mut self, deadline: Instant) -> Result<(), Failure> {
        Ok(Self::pause(self, deadline)?)
    }

    fn resume(&mut self) -> Result<(), Failure> {
        Ok(Self::resume(self)?)
    }
}

impl Control for margay_control::Control {
    fn hello(&mut self, greeting: &[u8]) -> Result<Vec<u8>, Failure> {
        Ok(Self::hello(self, greeting)?)
    }

    fn map(
        &mut self,
        address: u64,
        file: BorrowedFd<'_>,
        extents: &[Extent],
    ) -> Result<(), Failure> {
        Ok(Self::map(self, address, file, extents)?)
    }

    fn unmap(&mut self, address: u64, len: u64) -> Result<(), Failure> {
        Ok(Self::unmap(self, address, len)?)
    }

    fn open_queue(&mut self, address: u64) -> Result<QueueBells, Failure> {
        Ok(Self::open_queue(self, address)?)
    }

    fn export(&mut self, ticket: u64) -> Result<OwnedFd, Failure> {
        Ok(Self::export(self, ticket)?)
    }

    fn import(&mut self, descriptor: BorrowedFd<'_>) -> Result<u64, Failure> {
        Ok(Self::import(self, descriptor)?)
    }
}
