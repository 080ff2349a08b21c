//! A real backend and real workers under the mock VMM, which is far quicker than a guest.

#[expect(dead_code, reason = "the backend's own tests use the rest")]
#[path = "../../../vhost-backend/tests/mock/vmm.rs"]
mod vmm;

use std::thread::sleep;
use std::time::Duration;

use margay_device_abi::virtio::{VERSION, status};
use margay_tests::stress::length;
use margay_wire::queue::QUEUE_LEN;
use margay_wire::window::Window;
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

use crate::rig::{self, Host};
use vmm::{FREE, Vmm};

fn eventually<T>(mut check: impl FnMut() -> Option<T>) -> T {
    let mut found = None;
    rig::poll(Duration::from_micros(200), || {
        found = check();
        found.is_some()
    });
    found.unwrap()
}

fn boot(host: &Host) -> Vmm {
    let mut vmm = Vmm::connect(&host.socket());
    vmm.share_memory();
    vmm.boot(1, VERSION);
    vmm
}

/// Opens a client with one queue, and returns whether every step worked.
fn set_up(vmm: &mut Vmm, client: u32) -> bool {
    let window = Window::candidates().next().unwrap().all().start;
    let hello = [&b"MRGY\x01\0\0\0"[..], &window.to_le_bytes(), &[0; 9]].concat();
    let answer = vmm.open(client, &hello);
    assert!(!answer.text.is_empty(), "neither a greeting nor a reason");
    answer.status == status::OK
        && answer.text.starts_with("\0\0\0\0")
        && vmm.map(client, window, &[(FREE, QUEUE_LEN as u64)]) == status::OK
        && vmm.open_queue(client, 0, window) == status::OK
}

fn open_and_close(vmm: &mut Vmm) {
    assert!(set_up(vmm, 1));
    assert_eq!(vmm.close(1), status::OK);
}

#[test]
fn clients_come_and_go_and_leave_nothing() {
    let host = Host::new();
    let mut vmm = boot(&host);
    open_and_close(&mut vmm);
    let idle = host.at_rest();
    (0..length(30, 10_000)).for_each(|_| open_and_close(&mut vmm));
    host.assert_back_at(idle);
}

/// With one more descriptor each time, each step from admission to a queue is the one to fail.
#[test]
fn a_failure_at_any_step_of_setting_up_is_undone() {
    let host = Host::new();
    let mut vmm = boot(&host);
    open_and_close(&mut vmm);
    let idle = host.at_rest();
    let maximum = getrlimit(Resource::Nofile).maximum;
    let allow = |current| {
        let backend = Some(Pid::from_child(&host.backend));
        prlimit(backend, Resource::Nofile, Rlimit { current, maximum }).unwrap();
    };
    let failures = (3..200).position(|limit| {
        vmm.stop();
        vmm.boot(limit, VERSION);
        allow(Some(limit));
        let works = set_up(&mut vmm, 1);
        assert_eq!(vmm.close(1), status::OK);
        allow(maximum);
        works
    });
    assert!(failures > Some(10), "{failures:?}");
    open_and_close(&mut vmm);
    host.assert_back_at(idle);
}

#[test]
fn an_idle_worker_never_wakes_and_a_paused_one_dies_with_its_backend() {
    let mut host = Host::new();
    let mut vmm = boot(&host);
    assert!(set_up(&mut vmm, 1));
    let worker = format!("/proc/{}", host.workers()[0]);
    let switches = || {
        let threads = std::fs::read_dir(format!("{worker}/task"))
            .unwrap()
            .flatten();
        let status =
            threads.flat_map(|thread| std::fs::read_to_string(thread.path().join("status")));
        let counts = |status: String| status.split_once("voluntary_ctxt").unwrap().1.to_owned();
        status.map(counts).collect::<String>()
    };
    rig::eventually(|| {
        let before = switches();
        sleep(Duration::from_millis(300));
        before == switches()
    });
    vmm.stop();
    host.kill_backend();
    rig::eventually(|| std::fs::read_link(format!("{worker}/exe")).is_err());
}
