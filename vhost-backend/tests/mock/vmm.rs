//! A VMM and its guest's driver in one, free to do what no real one would.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::atomic::Ordering;

use margay_device_abi::virtio::{
    self, Events, Header, MAGIC, Reply, Run, VQ_COUNT, VQ_DOORBELL, VQ_EVENT, VQ_REQUEST, op,
    status,
};
use rustix::fs::{MemfdFlags, memfd_create};
use vhost::vhost_user::message::VhostUserHeaderFlag;
use vhost::vhost_user::{Frontend, VhostUserFrontend};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use virtio_queue::desc::split::Descriptor;
use vm_memory::{
    Bytes, FileOffset, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestRegionMmap,
};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

use super::eventually;

/// Guest RAM is two adjacent regions of this size, each in a file of its own.
pub const REGION: u64 = 8 << 20;
/// Memory from here on is not used for virtqueues.
pub const FREE: u64 = 4 << 20;
pub const NEXT: u16 = 1;
pub const WRITE: u16 = 2;
pub const INDIRECT: u16 = 4;

pub const QUEUE_SIZE: u16 = 64;
/// Each queue has a mebibyte: its rings, then a buffer for each descriptor.
pub const AVAILABLE: u64 = 0x1000;
pub const USED: u64 = 0x2000;
pub const BUFFERS: u64 = 0x4000;
const BUFFER_SIZE: u32 = 0x2000;

#[derive(Debug)]
pub struct Response {
    pub status: u32,
    pub value: u64,
    pub text: String,
}

struct Queue {
    base: u64,
    next_descriptor: u16,
    offered: u16,
    collected: u16,
    /// Where the backend said that it stopped.
    resume_at: u16,
    kick: EventFd,
    call: EventFd,
}

pub struct Vmm {
    pub frontend: Frontend,
    pub memory: GuestMemoryMmap,
    pub epoch: u64,
    /// Whether it starts fresh queues at their available index, as cloud-hypervisor does.
    pub skips_offered: bool,
    queues: [Queue; VQ_COUNT],
}

impl Vmm {
    /// Negotiates, but shares no memory and starts no queue.
    pub fn connect(socket: &Path) -> Self {
        let mut frontend = Frontend::connect(socket, VQ_COUNT as u64).unwrap();
        frontend.set_owner().unwrap();
        let features = frontend.get_features().unwrap();
        let protocol = frontend.get_protocol_features().unwrap();
        frontend.set_protocol_features(protocol).unwrap();
        frontend.set_hdr_flags(VhostUserHeaderFlag::NEED_REPLY);
        frontend.set_features(features).unwrap();

        let regions = [0, REGION].map(|start| {
            let file = File::from(memfd_create("guest", MemfdFlags::CLOEXEC).unwrap());
            // An offset in the file that differs from the address in the guest.
            file.set_len(REGION + 0x3000).unwrap();
            let size = usize::try_from(REGION).unwrap();
            (
                GuestAddress(start),
                size,
                Some(FileOffset::new(file, 0x3000)),
            )
        });
        let memory = GuestMemoryMmap::from_ranges_with_files(regions).unwrap();
        Self {
            frontend,
            memory,
            epoch: 1,
            skips_offered: false,
            queues: fresh_queues(),
        }
    }

    pub fn share_memory(&mut self) {
        for region in self.memory.iter() {
            self.frontend.add_mem_region(&describe(region)).unwrap();
        }
    }

    /// Does what the module does when it probes, on queues that must be stopped.
    pub fn boot(&mut self, epoch: u64, version: u64) {
        self.memory
            .write_slice(&vec![0; VQ_COUNT << 20], GuestAddress(0))
            .unwrap();
        (self.queues, self.epoch) = (fresh_queues(), epoch);
        self.post(
            Header {
                value: version,
                ..self.header(op::START, 0)
            },
            &[],
        );
        self.listen();
        for queue in self.queues.iter_mut().filter(|_| self.skips_offered) {
            queue.resume_at = queue.offered;
        }
        self.start().unwrap();
        assert_eq!(self.response().status, status::OK);
    }

    pub fn start(&mut self) -> vhost::Result<()> {
        for (index, queue) in self.queues.iter().enumerate() {
            let addresses = VringConfigData {
                queue_max_size: QUEUE_SIZE,
                queue_size: QUEUE_SIZE,
                desc_table_addr: queue.base,
                avail_ring_addr: queue.base + AVAILABLE,
                used_ring_addr: queue.base + USED,
                ..Default::default()
            };
            self.frontend.set_vring_num(index, QUEUE_SIZE)?;
            self.frontend.set_vring_base(index, queue.resume_at)?;
            self.frontend.set_vring_addr(index, &addresses)?;
            self.frontend.set_vring_call(index, &queue.call)?;
            self.frontend.set_vring_kick(index, &queue.kick)?;
            self.frontend.set_vring_enable(index, true)?;
        }
        Ok(())
    }

    pub fn stop(&mut self) {
        for (index, queue) in self.queues.iter_mut().enumerate() {
            queue.resume_at = self
                .frontend
                .get_vring_base(index)
                .unwrap()
                .try_into()
                .unwrap();
        }
    }

    /// Moves to the backend at `socket` as QEMU does when one has died: from the used index.
    pub fn reconnect(&mut self, socket: &Path) {
        self.frontend = Self::connect(socket).frontend;
        self.share_memory();
        for index in 0..VQ_COUNT {
            self.queues[index].resume_at = self.used_index(index);
        }
        self.start().unwrap();
    }

    pub fn header(&self, op: u32, client: u32) -> Header {
        Header {
            magic: MAGIC,
            op,
            epoch: self.epoch,
            client,
            ..Default::default()
        }
    }

    /// Offers descriptors, made by `build` from their first index and the addresses of as many
    /// free buffers.
    pub fn offer<const N: usize>(
        &mut self,
        index: usize,
        bytes: &[u8],
        build: impl FnOnce(u16, [u64; N]) -> [Descriptor; N],
    ) {
        let queue = &mut self.queues[index];
        let head = queue.next_descriptor;
        queue.next_descriptor = (head + 4) % QUEUE_SIZE;
        let buffers = std::array::from_fn(|i| buffer(queue.base, u64::from(head) + i as u64));
        self.memory
            .write_slice(bytes, GuestAddress(buffers[0]))
            .unwrap();
        for (slot, descriptor) in (u64::from(head)..).zip(build(head, buffers)) {
            self.memory
                .write_obj(descriptor, GuestAddress(queue.base + 16 * slot))
                .unwrap();
        }
        let entry = queue.base + AVAILABLE + 4 + 2 * u64::from(queue.offered % QUEUE_SIZE);
        self.memory.write_obj(head, GuestAddress(entry)).unwrap();
        self.advance(index, 1);
    }

    /// Moves the available index, and kicks.
    pub fn advance(&mut self, index: usize, by: u16) {
        let queue = &mut self.queues[index];
        queue.offered = queue.offered.wrapping_add(by);
        let address = GuestAddress(queue.base + AVAILABLE + 2);
        self.memory
            .store(queue.offered, address, Ordering::Release)
            .unwrap();
        queue.kick.write(1).unwrap();
    }

    pub fn exchange(&mut self, index: usize, header: Header, payload: &[u8]) {
        let bytes = [bytemuck::bytes_of(&header), payload].concat();
        let len = bytes.len().try_into().unwrap();
        self.offer(index, &bytes, |head, [out, room]| {
            [
                Descriptor::new(out, len, NEXT, head + 1),
                Descriptor::new(room, BUFFER_SIZE, WRITE, 0),
            ]
        });
    }

    pub fn used_index(&self, index: usize) -> u16 {
        let address = GuestAddress(self.queues[index].base + USED + 2);
        self.memory.load(address, Ordering::Acquire).unwrap()
    }

    /// How many chains the backend has yet to give back.
    pub fn unused(&self, index: usize) -> u16 {
        (self.queues[index].offered).wrapping_sub(self.used_index(index))
    }

    /// Waits for the next used chain, and returns what was written to its second buffer.
    pub fn collect(&mut self, index: usize) -> Vec<u8> {
        eventually(|| (self.used_index(index) != self.queues[index].collected).then_some(()));
        let queue = &mut self.queues[index];
        let entry = queue.base + USED + 4 + 8 * u64::from(queue.collected % QUEUE_SIZE);
        queue.collected = queue.collected.wrapping_add(1);
        let [head, len]: [u32; 2] = self.memory.read_obj(GuestAddress(entry)).unwrap();
        let mut bytes = vec![0; len as usize];
        let room = GuestAddress(buffer(queue.base, u64::from(head) + 1));
        self.memory.read_slice(&mut bytes, room).unwrap();
        bytes
    }

    pub fn post(&mut self, header: Header, payload: &[u8]) {
        self.exchange(VQ_REQUEST, header, payload);
    }

    pub fn response(&mut self) -> Response {
        let bytes = self.collect(VQ_REQUEST);
        let (reply, text) = bytes.split_at(size_of::<Reply>());
        let Reply {
            status,
            text_len,
            value,
        } = bytemuck::pod_read_unaligned(reply);
        assert_eq!(text_len as usize, text.len());
        Response {
            status,
            value,
            text: String::from_utf8_lossy(text).into(),
        }
    }

    pub fn call(&mut self, header: Header, payload: &[u8]) -> Response {
        self.post(header, payload);
        self.response()
    }

    pub fn open(&mut self, client: u32, greeting: &[u8]) -> Response {
        self.call(self.header(op::OPEN, client), greeting)
    }

    pub fn close(&mut self, client: u32) -> u32 {
        self.call(self.header(op::CLOSE, client), &[]).status
    }

    pub fn map(&mut self, client: u32, address: u64, runs: &[(u64, u64)]) -> u32 {
        let runs: Vec<_> = runs
            .iter()
            .map(|&(address, len)| Run { address, len })
            .collect();
        let header = Header {
            address,
            ..self.header(op::MAP, client)
        };
        self.call(header, bytemuck::cast_slice(&runs)).status
    }

    pub fn unmap(&mut self, client: u32, address: u64, value: u64) -> u32 {
        self.call(
            Header {
                address,
                value,
                ..self.header(op::UNMAP, client)
            },
            &[],
        )
        .status
    }

    pub fn open_queue(&mut self, client: u32, object: u32, address: u64) -> u32 {
        self.call(
            Header {
                object,
                address,
                ..self.header(op::OPEN_QUEUE, client)
            },
            &[],
        )
        .status
    }

    /// Returns once the backend has dealt with it.
    pub fn ring(&mut self, client: u32, object: u32) {
        self.exchange(
            VQ_DOORBELL,
            Header {
                object,
                ..self.header(op::RING, client)
            },
            &[],
        );
        self.collect(VQ_DOORBELL);
    }

    /// From the next start, a kick wakes the backend for every queue, and all but one find it gone.
    pub fn share_one_kick(&mut self) {
        let kick = EventFd::new(EFD_NONBLOCK).unwrap();
        for queue in &mut self.queues {
            queue.kick = kick.try_clone().unwrap();
        }
    }

    /// Heartbeats serve the queues too, so only this shows that the backend still hears kicks.
    pub fn are_kicks_read(&self) -> bool {
        self.queues.iter().all(|queue| {
            let info = format!("/proc/self/fdinfo/{}", queue.kick.as_raw_fd());
            let info = std::fs::read_to_string(info).unwrap();
            let count = info
                .lines()
                .find_map(|line| line.strip_prefix("eventfd-count:"));
            count.unwrap().trim() == "0"
        })
    }

    pub fn listen(&mut self) {
        self.exchange(VQ_EVENT, self.header(op::LISTEN, 0), &[]);
    }

    /// The next batch, which may be a mere heartbeat.
    pub fn batch(&mut self) -> Events {
        let batch = bytemuck::pod_read_unaligned(&self.collect(VQ_EVENT));
        self.listen();
        batch
    }

    /// The clients and queues of the next batch that has any.
    pub fn events(&mut self) -> Vec<(u32, u32)> {
        eventually(|| Some(self.batch_events()).filter(|events| !events.is_empty()))
    }

    pub fn batch_events(&mut self) -> Vec<(u32, u32)> {
        let batch = self.batch();
        let events: &[virtio::Event] = &batch.events[..batch.count as usize];
        events
            .iter()
            .map(|event| (event.client, event.queue))
            .collect()
    }
}

pub fn describe(region: &GuestRegionMmap) -> VhostUserMemoryRegionInfo {
    let mut info = VhostUserMemoryRegionInfo::from_guest_region(region).unwrap();
    info.userspace_addr = info.guest_phys_addr;
    info
}

fn buffer(base: u64, descriptor: u64) -> u64 {
    base + BUFFERS + descriptor * u64::from(BUFFER_SIZE)
}

fn fresh_queues() -> [Queue; VQ_COUNT] {
    std::array::from_fn(|index| Queue {
        base: (index as u64) << 20,
        next_descriptor: 0,
        offered: 0,
        collected: 0,
        resume_at: 0,
        kick: EventFd::new(EFD_NONBLOCK).unwrap(),
        call: EventFd::new(EFD_NONBLOCK).unwrap(),
    })
}
