//! The device as a VMM sees it, and the traffic on its virtqueues.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Zeroable;
use margay_device_abi::virtio::{self, Events, VQ_COUNT, op};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};
use vhost::vhost_user::{VhostUserProtocolFeatures, VhostUserVirtioFeatures};
use vhost_user_backend::VhostUserBackendMut;
use virtio_bindings::virtio_blk::{VIRTIO_BLK_F_BLK_SIZE, VIRTIO_BLK_F_MQ, virtio_blk_config};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use vm_memory::{GuestAddressSpace, GuestMemoryAtomic, GuestMemoryMmap};
use vmm_sys_util::epoll::EventSet;
use vmm_sys_util::event::{self, EventConsumer, EventFlag, EventNotifier};

use crate::chain::{Message, Room};
use crate::host::Host;
use crate::memory::Backing;
use crate::reactor::{Mailbox, News, Source};
use crate::request::{self, Answer};
use crate::ring::{self, Progress, Ring, RingError, Taken};
use crate::session::{Epoch, Session};
use crate::vring::Vring;

pub const UNSHARED_RAM: &str = "the guest's RAM is not shared with the backend: give QEMU \
    `-object memory-backend-memfd,id=ram,size=SIZE,share=on -machine memory-backend=ram`, or \
    cloud-hypervisor `--memory size=SIZE,shared=on`";

/// The guest gives us up for dead after four of these without a word.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// A driver fills the event virtqueue before it starts. If that stays empty for this many
/// heartbeats, we are not looking at the memory that the guest writes to.
const BEATS_UNTIL_UNSHARED: u32 = 2;
/// Chains taken from one virtqueue before the others, and the VMM, get their turn.
const TURN: usize = 256;

/// A timer for `Source::Heartbeat`.
pub fn heartbeat() -> io::Result<OwnedFd> {
    let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
    let period = HEARTBEAT.try_into().map_err(io::Error::other)?;
    let schedule = Itimerspec {
        it_interval: period,
        it_value: period,
    };
    rustix::time::timerfd_settime(&timer, TimerfdTimerFlags::empty(), &schedule)?;
    Ok(timer)
}

pub struct Device {
    host: Arc<dyn Host>,
    memory: GuestMemoryAtomic<GuestMemoryMmap>,
    backing: Backing,
    /// Empty until the library first shows them to us.
    vrings: Arc<[Vring]>,
    /// Where each was left.
    progress: [Progress; VQ_COUNT],
    session: Session,
    instance: u64,
    owes_heartbeat: bool,
    /// Heartbeats owed on running virtqueues; `None` once anything has come from the guest.
    beats_unheard: Option<u32>,
    was_started: bool,
}

impl Device {
    pub fn new(
        host: Arc<dyn Host>,
        memory: GuestMemoryAtomic<GuestMemoryMmap>,
        mailbox: Mailbox,
        pin_limit: Option<u64>,
    ) -> io::Result<Self> {
        let mut instance = [0; 8];
        rustix::rand::getrandom(&mut instance, rustix::rand::GetRandomFlags::empty())?;
        Ok(Self {
            host,
            memory,
            backing: Backing::default(),
            vrings: Arc::default(),
            progress: Default::default(),
            session: Session::new(mailbox, pin_limit),
            instance: u64::from_ne_bytes(instance) | 1,
            owes_heartbeat: true,
            beats_unheard: Some(0),
            was_started: false,
        })
    }

    /// Whether the VMM began to start the device, yet had no memory to give us.
    pub fn lacks_memory(&self) -> bool {
        self.was_started && crate::memory::ram_size(&self.memory.memory()) == 0
    }

    pub fn hear(&mut self, news: Vec<News>) {
        for item in news {
            match item {
                News::Ready(Source::Wakeup(client, queue)) => self.session.wake(client, queue),
                News::Ready(Source::Death(client)) => self.session.mourn(client),
                News::Ready(Source::Heartbeat) if self.is_running() => self.beat(),
                News::Ready(_) => {}
                News::Report(client, report) => self.session.hear(client, report),
            }
        }
        self.run_queues();
    }

    /// Guest memory is touched only while all three virtqueues run.
    fn is_running(&self) -> bool {
        !self.vrings.is_empty() && self.vrings.iter().all(ring::is_live)
    }

    fn run_queues(&mut self) {
        if !self.is_running() {
            return;
        }
        let (memory, vrings) = (self.memory.memory(), self.vrings.clone());
        let rings @ [requests, doorbells, events] =
            [virtio::VQ_REQUEST, virtio::VQ_DOORBELL, virtio::VQ_EVENT].map(|index| Ring {
                vring: &vrings[index],
                memory: &memory,
            });
        for (ring, left) in rings.into_iter().zip(self.progress) {
            ring.rewind_if_fresh(left);
        }
        // Requests before events, so that a new epoch is known when its first buffer is seen.
        let outcomes = [
            self.drain(doorbells, Self::on_doorbell),
            self.drain(requests, Self::on_request),
            self.send_events(events),
            self.send_replies(requests),
        ];
        self.progress = rings.map(Ring::progress);
        for error in outcomes.into_iter().filter_map(Result::err) {
            self.session.complaints.make(error);
        }
    }

    fn beat(&mut self) {
        self.owes_heartbeat = true;
        self.beats_unheard = self.beats_unheard.map(|beats| beats.saturating_add(1));
        if self.beats_unheard == Some(BEATS_UNTIL_UNSHARED) {
            log::error!("{UNSHARED_RAM}");
        }
    }

    /// Feeds a turn's worth of chains to `handle`, and comes back later for any more.
    fn drain(
        &mut self,
        ring: Ring<'_>,
        handle: fn(&mut Self, Ring<'_>, Message) -> Result<(), RingError>,
    ) -> Result<(), RingError> {
        for _ in 0..TURN {
            let Some(taken) = ring.take()? else {
                return Ok(());
            };
            if let Some(message) = self.accept(ring, taken)? {
                handle(self, ring, message)?;
            }
        }
        self.session.mailbox.ring();
        Ok(())
    }

    fn accept(&mut self, ring: Ring<'_>, taken: Taken) -> Result<Option<Message>, RingError> {
        self.beats_unheard = None;
        match taken {
            Ok(message) => Ok(Some(message)),
            Err((room, fault)) => {
                self.session
                    .complaints
                    .make(format_args!("refused a descriptor chain: {fault}"));
                self.reject(ring, &room).map(|()| None)
            }
        }
    }

    /// Gives a chain back empty, if we are sure whose it is. After a backend's death the VMM
    /// offers its successor chains that were already used, whose buffers the guest has freed.
    fn reject(&self, ring: Ring<'_>, room: &Room) -> Result<(), RingError> {
        match &self.session.epoch {
            Some(epoch) if !epoch.is_in_doubt => ring.give_back(room, &[]),
            _ => Ok(()),
        }
    }

    fn on_doorbell(&mut self, ring: Ring<'_>, message: Message) -> Result<(), RingError> {
        let Message { header, room, .. } = message;
        if !self.session.recognize(header.epoch) {
            return Ok(());
        }
        if header.op == op::RING {
            self.session.ring(header.client, header.object);
        }
        ring.give_back_quietly(&room)
    }

    fn on_request(&mut self, ring: Ring<'_>, message: Message) -> Result<(), RingError> {
        let header = message.header;
        if header.op == op::START {
            let mut epoch = Epoch::new(header.epoch, header.value, self.host.admit());
            epoch
                .replies
                .push_back((message.room, Ok(Answer::default())));
            self.session.start(epoch);
        } else if self.session.recognize(header.epoch) {
            self.session.serve(message, ring.memory);
        }
        self.send_replies(ring)
    }

    fn send_replies(&mut self, ring: Ring<'_>) -> Result<(), RingError> {
        let Some(epoch) = self
            .session
            .epoch
            .as_mut()
            .filter(|epoch| !epoch.is_in_doubt)
        else {
            return Ok(());
        };
        while let Some((room, outcome)) = epoch.replies.pop_front() {
            ring.give_back(&room, &request::encode(outcome, room.len()))?;
        }
        Ok(())
    }

    fn send_events(&mut self, ring: Ring<'_>) -> Result<(), RingError> {
        for _ in 0..TURN {
            let epoch = self.session.epoch.as_ref();
            let has_events =
                epoch.is_some_and(|epoch| !epoch.is_in_doubt && !epoch.events.is_empty());
            if !has_events && !self.owes_heartbeat {
                return Ok(());
            }
            let Some(taken) = ring.take()? else {
                return Ok(());
            };
            let Some(Message { header, room, .. }) = self.accept(ring, taken)? else {
                continue;
            };
            if header.op == op::LISTEN && room.len() >= size_of::<Events>() {
                let batch = self.next_batch(header.epoch);
                ring.give_back(&room, bytemuck::bytes_of(&batch))?;
            } else {
                self.reject(ring, &room)?;
            }
        }
        self.session.mailbox.ring();
        Ok(())
    }

    /// For a stranger's epoch the instance is 0, which makes its driver start afresh.
    fn next_batch(&mut self, epoch: u64) -> Events {
        self.owes_heartbeat = false;
        let mut batch = Events::zeroed();
        if self.session.recognize(epoch)
            && let Some(epoch) = &mut self.session.epoch
        {
            batch.instance = self.instance;
            for slot in &mut batch.events {
                let Some(event) = epoch.events.pop_first() else {
                    break;
                };
                *slot = event;
                batch.count += 1;
            }
        }
        batch
    }
}

impl VhostUserBackendMut for Device {
    type Bitmap = ();
    type Vring = Vring;

    fn num_queues(&self) -> usize {
        VQ_COUNT
    }

    fn max_queue_size(&self) -> usize {
        1024
    }

    fn features(&self) -> u64 {
        let ring = 1 << VIRTIO_RING_F_INDIRECT_DESC | 1 << VIRTIO_RING_F_EVENT_IDX;
        let block = 1 << VIRTIO_BLK_F_BLK_SIZE | 1 << VIRTIO_BLK_F_MQ;
        1 << VIRTIO_F_VERSION_1 | ring | block | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits()
    }

    fn acked_features(&mut self, _features: u64) {
        self.was_started = true;
    }

    fn protocol_features(&self) -> VhostUserProtocolFeatures {
        VhostUserProtocolFeatures::MQ
            | VhostUserProtocolFeatures::CONFIG
            | VhostUserProtocolFeatures::REPLY_ACK
            | VhostUserProtocolFeatures::CONFIGURE_MEM_SLOTS
    }

    /// The queues themselves keep track of this.
    fn set_event_idx(&mut self, _enabled: bool) {}

    /// That of an empty disk with an impossible block size, which no block driver accepts.
    fn get_config(&self, offset: u32, size: u32) -> Vec<u8> {
        let mut config = [0; size_of::<virtio_blk_config>()];
        config[virtio::MAGIC_OFFSET..][..4].copy_from_slice(&virtio::MAGIC.to_le_bytes());
        config[std::mem::offset_of!(virtio_blk_config, num_queues)] = VQ_COUNT.to_le_bytes()[0];
        let bytes = config.into_iter().chain(std::iter::repeat(0));
        bytes.skip(offset as usize).take(size as usize).collect()
    }

    /// The VMM gets its answer only once no worker has the memory that it took away.
    fn update_memory(&mut self, memory: GuestMemoryAtomic<GuestMemoryMmap>) -> io::Result<()> {
        self.session
            .set_granule(crate::memory::granule(&memory.memory()));
        let backing = Backing::of(&memory.memory())?;
        let lost = self.backing.lost_in(&backing);
        if !lost.is_empty() {
            self.session.withdraw(&lost);
        }
        (self.memory, self.backing) = (memory, backing);
        Ok(())
    }

    fn exit_event(&self, _thread: usize) -> Option<(EventConsumer, EventNotifier)> {
        event::new_event_consumer_and_notifier(EventFlag::NONBLOCK | EventFlag::CLOEXEC).ok()
    }

    /// A pause and a reset look the same from here. The first message after it tells which it was.
    fn stop_vring(&mut self, _queue: u32) -> io::Result<()> {
        self.session.pause();
        self.owes_heartbeat = true;
        Ok(())
    }

    /// Never fails, since the library would end this thread without a word.
    fn handle_event(
        &mut self,
        _queue: u16,
        _events: EventSet,
        vrings: &[Vring],
        _thread: usize,
    ) -> io::Result<()> {
        if self.vrings.is_empty() {
            self.vrings = vrings.into();
        }
        self.run_queues();
        Ok(())
    }
}
