//! A real relay and a real node, joined by TCP on loopback, under a raw client.

pub mod access;
pub mod faults;
pub mod traffic;

use std::fs::File;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::process::{Command, Stdio};

use margay_abi::Stream;
use margay_control::{Control, Extent, Socket};
use margay_fabric::{RelayOptions, TenantId};
use margay_node::Worker;
use margay_tests::{Dist, RemoteNode, Result};
use margay_wire::calls;
use margay_wire::messages::LinearCopy;
use margay_wire::queue::Position;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::raw::{RawClient, arguments, window};

/// How much a [`Copier`] has on each side: several default rings, so that a copy takes a while.
const LEN: usize = 12 << 20;

fn node(flags: &[&str]) -> Result<RemoteNode> {
    RemoteNode::alone(&[&["--gpu", "cpu"], flags].concat())
}

/// The options of a new tenant's relay, which reaches `node` at `address`.
fn options(node: &RemoteNode, address: SocketAddr) -> RelayOptions {
    RelayOptions {
        node: format!("tcp://{address}").parse().unwrap(),
        keys: node.keys(),
        tenant: TenantId::random(),
        devices: Vec::new(),
        tuning: None,
    }
}

fn relay(options: &RelayOptions) -> (Worker, Control) {
    relay_with_log(options, Stdio::null())
}

fn relay_with_log(options: &RelayOptions, log: Stdio) -> (Worker, Control) {
    let mut command = Command::new(Dist::find().unwrap().margay());
    command
        .args(options.arguments())
        .env_remove("MARGAY_LOG")
        .stderr(log);
    let (ours, theirs) = Socket::pair().unwrap();
    (Worker::spawn(command, theirs).unwrap(), Control::new(ours))
}

/// Bytes in which no two pages are alike.
fn pattern(seed: u8) -> Vec<u8> {
    let mut bytes = b"a marker to look for on the wire".repeat(LEN / 32);
    for (page, number) in bytes.chunks_mut(4096).zip(0_u32..) {
        page[..4].copy_from_slice(&(number << 8 | u32::from(seed)).to_le_bytes());
    }
    bytes
}

/// A client with [`LEN`] bytes of its own, in two regions, and as many on the device.
struct Copier {
    client: RawClient,
    pages: File,
    host: u64,
    device: u64,
}

impl Copier {
    fn new(options: &RelayOptions) -> Self {
        let (worker, control) = relay(options);
        let mut client = RawClient::of(worker, control);
        let pages = File::from(memfd_create(c"pages", MemfdFlags::CLOEXEC).unwrap());
        pages.set_len(LEN as u64).unwrap();
        let (host, seam) = (window().host().start + (1 << 30), 5 * 4096);
        for (offset, len) in [(0, seam), (seam, LEN as u64 - seam)] {
            let extents = [Extent { offset, len }];
            client
                .control
                .map(host + offset, pages.as_fd(), &extents)
                .unwrap();
        }
        let device = client.ask(calls::cuMemAlloc_v2, arguments![1_u8, LEN]);
        Self {
            client,
            pages,
            host,
            device: device.unwrap(),
        }
    }

    fn start_copy(&mut self, destination: u64, source: u64, len: usize) -> Position {
        let copy = LinearCopy {
            destination,
            source,
            len,
            blocking: 1,
            ..LinearCopy::default()
        };
        let call = calls::margayCarry.number;
        self.client.send(call, arguments![copy, Stream::LEGACY])
    }

    /// Whether the copy succeeded.
    fn copy(&mut self, destination: u64, source: u64, len: usize) -> bool {
        let position = self.start_copy(destination, source, len);
        let reply = self.client.receive(position);
        reply.is_some_and(|(reply, _)| reply.status.ok().is_ok())
    }

    fn contents(&self) -> Vec<u8> {
        let mut bytes = vec![0; LEN];
        self.pages.read_exact_at(&mut bytes, 0).unwrap();
        bytes
    }

    /// Checks that all but the first and last bytes go to the device and come back, and no others.
    fn round_trip(&mut self) {
        let (sent, mut expected) = (pattern(1), vec![0xff; LEN]);
        self.pages.write_all_at(&sent, 0).unwrap();
        assert!(self.copy(self.device, self.host + 1, LEN - 2));
        self.pages.write_all_at(&expected, 0).unwrap();
        assert!(self.copy(self.host + 1, self.device, LEN - 2));
        expected[1..LEN - 1].copy_from_slice(&sent[1..LEN - 1]);
        assert!(self.contents() == expected, "other bytes came back");
    }
}
