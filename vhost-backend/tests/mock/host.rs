//! Workers that are real processes, so that they can be killed, but do only what a test can see.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use margay_control::{Bell, Extent, QueueBells};
use margay_vhost_backend::host::{Control, Failure, Host, Started, Tenant, Worker};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

/// A greeting that is not answered until the test opens the gate.
pub const SLOW: &[u8] = b"slow";
/// The greeting of a worker that will not pause.
pub const RESTLESS: &[u8] = b"restless";
/// A greeting that is refused.
pub const RUDE: &[u8] = b"rude";
/// The address at which workers refuse to map anything.
pub const FORBIDDEN: u64 = 0xdead_0000;

/// What one worker has been asked to do.
#[derive(Default)]
pub struct Record {
    pub greeting: Vec<u8>,
    /// The address, length and first byte of each extent.
    pub mapped: Vec<(u64, u64, u8)>,
    pub bells: Vec<QueueBells>,
    pub is_paused: bool,
    pub is_gate_open: bool,
    pub is_reaped: bool,
}

pub struct FakeWorker {
    record: Mutex<Record>,
    pidfd: OwnedFd,
}

impl FakeWorker {
    pub fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock().unwrap()
    }

    pub fn kill(&self) {
        pidfd_send_signal(&self.pidfd, Signal::KILL).unwrap();
    }

    pub fn dies_within(&self, limit: Duration) -> bool {
        let limit = limit.try_into().unwrap();
        poll(&mut [PollFd::new(&self.pidfd, PollFlags::IN)], Some(&limit)).unwrap() == 1
    }
}

#[derive(Clone, Default)]
pub struct FakeHost(Arc<Mutex<Vec<Arc<FakeWorker>>>>);

impl FakeHost {
    /// In the order in which they were started.
    pub fn worker(&self, index: usize) -> Arc<FakeWorker> {
        super::eventually(|| self.0.lock().unwrap().get(index).cloned())
    }

    /// Closes their descriptors, and counts from zero again.
    pub fn forget_workers(&self) {
        self.0.lock().unwrap().clear();
    }

    pub fn started(&self) -> usize {
        self.0.lock().unwrap().len()
    }
}

impl Host for FakeHost {
    fn admit(&self) -> Arc<dyn Tenant> {
        Arc::new(self.clone())
    }
}

impl Tenant for FakeHost {
    fn start_worker(&self) -> Result<Started, Failure> {
        let process = Process::start();
        let worker = process.worker.clone();
        self.0.lock().unwrap().push(worker.clone());
        Ok((Box::new(process), Box::new(Remote(worker))))
    }
}

struct Process {
    child: Child,
    worker: Arc<FakeWorker>,
}

impl Process {
    fn start() -> Self {
        // It lasts as long as the test, however long that is.
        let child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let pidfd = pidfd_open(Pid::from_child(&child), PidfdFlags::empty()).unwrap();
        Self {
            child,
            worker: Arc::new(FakeWorker {
                record: Mutex::default(),
                pidfd,
            }),
        }
    }
}

impl Worker for Process {
    fn pidfd(&self) -> BorrowedFd<'_> {
        self.worker.pidfd.as_fd()
    }

    fn kill(&self) {
        // It fails only if the worker is already dead.
        let _ = pidfd_send_signal(self.pidfd(), Signal::KILL);
    }

    fn processes(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.pidfd()]
    }

    fn end_reason(&self) -> Option<String> {
        None
    }

    fn pause(&mut self, _deadline: Instant) -> Result<(), Failure> {
        let mut record = self.worker.record();
        record.is_paused = record.greeting != RESTLESS;
        if record.is_paused {
            Ok(())
        } else {
            Err(Failure::Broken("still running".into()))
        }
    }

    fn resume(&mut self) -> Result<(), Failure> {
        self.worker.record().is_paused = false;
        Ok(())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
        self.worker.record().is_reaped = true;
    }
}

struct Remote(Arc<FakeWorker>);

impl Control for Remote {
    /// Answers with the greeting reversed.
    fn hello(&mut self, greeting: &[u8]) -> Result<Vec<u8>, Failure> {
        self.0.record().greeting = greeting.to_vec();
        while greeting == SLOW && !self.0.record().is_gate_open {
            if self.0.dies_within(Duration::from_millis(2)) {
                return Err(Failure::Broken("dead".into()));
            }
        }
        if greeting == RUDE {
            return Err(Failure::Refused("no driver here".into()));
        }
        Ok(greeting.iter().rev().copied().collect())
    }

    fn map(
        &mut self,
        mut at: u64,
        file: BorrowedFd<'_>,
        extents: &[Extent],
    ) -> Result<(), Failure> {
        if at == FORBIDDEN {
            return Err(Failure::Refused("not there".into()));
        }
        let file = File::from(file.try_clone_to_owned().unwrap());
        for extent in extents {
            let mut first = [0];
            file.read_exact_at(&mut first, extent.offset).unwrap();
            self.0.record().mapped.push((at, extent.len, first[0]));
            at += extent.len;
        }
        Ok(())
    }

    fn unmap(&mut self, address: u64, len: u64) -> Result<(), Failure> {
        self.0
            .record()
            .mapped
            .retain(|(at, ..)| !(address..address + len).contains(at));
        Ok(())
    }

    fn open_queue(&mut self, _address: u64) -> Result<QueueBells, Failure> {
        let copy = |bell: &Bell| Bell::from(bell.as_fd().try_clone_to_owned().unwrap());
        let (doorbell, wakeup) = (Bell::new().unwrap(), Bell::new().unwrap());
        let theirs = QueueBells {
            doorbell: copy(&doorbell),
            wakeup: copy(&wakeup),
        };
        self.0.record().bells.push(QueueBells { doorbell, wakeup });
        Ok(theirs)
    }

    /// A file as long as the ticket, which `import` measures.
    fn export(&mut self, ticket: u64) -> Result<OwnedFd, Failure> {
        let file = tempfile::tempfile().unwrap();
        file.set_len(ticket)
            .map_err(|error| Failure::Refused(error.to_string()))?;
        Ok(file.into())
    }

    fn import(&mut self, descriptor: BorrowedFd<'_>) -> Result<u64, Failure> {
        Ok(rustix::fs::fstat(descriptor)
            .unwrap()
            .st_size
            .cast_unsigned())
    }
}
