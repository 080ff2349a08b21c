//! The backend between a mock VMM and fake workers.

mod fuzz;
mod host;
mod hostile;
mod lifecycle;
mod regions;
mod requests;
mod vmm;

use std::io::{self, PipeWriter};
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use margay_device_abi::virtio::{VERSION, status};
use margay_vhost_backend::Backend;

use host::FakeHost;
use vmm::{FREE, Vmm};

const PAGE: u64 = margay_device_abi::PAGE_SIZE;
/// Where tests map memory in workers.
const AT: u64 = 0x7000_0000_0000;
const PIN_LIMIT: u64 = 1 << 20;

/// Polls `check` until it has a value.
#[track_caller]
fn eventually<T>(mut check: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(Instant::now() < deadline, "it never happened");
        thread::sleep(Duration::from_micros(200));
    }
}

/// A backend on a thread of its own, which must stop cleanly when this is dropped.
struct Rig {
    host: FakeHost,
    socket: PathBuf,
    running: Option<(PipeWriter, JoinHandle<()>)>,
    _directory: tempfile::TempDir,
}

impl Rig {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let socket = directory.path().join("socket");
        let listener = UnixListener::bind(&socket).unwrap();
        let host = FakeHost::default();
        let backend = Backend {
            host: Arc::new(host.clone()),
            pin_limit: Some(PIN_LIMIT),
        };
        let (stop, stopper) = io::pipe().unwrap();
        let thread = thread::spawn(move || backend.serve(&listener, stop.as_fd()).unwrap());
        Self {
            host,
            socket,
            running: Some((stopper, thread)),
            _directory: directory,
        }
    }

    fn boot(&self) -> Vmm {
        let mut vmm = Vmm::connect(&self.socket);
        vmm.share_memory();
        vmm.boot(1, VERSION);
        vmm
    }

    /// A guest with client 1, which has a page at `AT` and queue 0 in it.
    fn boot_with_client(&self) -> Vmm {
        let mut vmm = self.boot();
        assert_eq!(vmm.open(1, b"").status, status::OK);
        assert_eq!(vmm.map(1, AT, &[(FREE, PAGE)]), status::OK);
        assert_eq!(vmm.open_queue(1, 0, AT), status::OK);
        vmm
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        let (stopper, backend) = self.running.take().unwrap();
        drop(stopper);
        assert!(backend.join().is_ok() || thread::panicking());
    }
}
