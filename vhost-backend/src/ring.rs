//! One of the device's virtqueues.

use std::io;

use vhost_user_backend::VringT;
use virtio_queue::{QueueOwnedT, QueueT};
use vm_memory::{GuestMemoryError, GuestMemoryMmap};

use crate::chain::{Malformed, Message, Room};
use crate::vring::Vring;

/// Why a virtqueue cannot be used. Only a reset by the guest is likely to mend it.
#[derive(Debug, thiserror::Error)]
pub enum RingError {
    #[error("the guest broke a virtqueue: {0}")]
    Queue(#[from] virtio_queue::Error),
    #[error("the guest's memory lost a buffer: {0}")]
    Memory(#[from] GuestMemoryError),
    #[error("cannot interrupt the guest: {0}")]
    Interrupt(#[from] io::Error),
}

/// A message, or the chain that should have been one.
pub type Taken = Result<Message, (Room, Malformed)>;

/// Whether the VMM has both started and enabled `vring`.
pub fn is_live(vring: &Vring) -> bool {
    let state = vring.get_ref();
    state.is_enabled() && state.get_queue().ready()
}

#[derive(Clone, Copy)]
pub struct Ring<'a> {
    pub vring: &'a Vring,
    pub memory: &'a GuestMemoryMmap,
}

/// How many chains have been taken from a virtqueue, and how many given back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    taken: u16,
    returned: u16,
}

impl Ring<'_> {
    pub fn progress(self) -> Progress {
        let state = self.vring.get_ref();
        Progress {
            taken: state.get_queue().next_avail(),
            returned: state.get_queue().next_used(),
        }
    }

    /// cloud-hypervisor starts a fresh virtqueue after the chains that the driver has already put
    /// in it. This goes back for them, unless the virtqueue is just where we `left` it.
    pub fn rewind_if_fresh(self, left: Progress) {
        let now = self.progress();
        if now != left && now.returned == 0 {
            self.vring.get_mut().get_queue_mut().set_next_avail(0);
        }
    }

    /// The next chain. If there is none, the guest will kick when it adds one; until then it
    /// need not.
    pub fn take(self) -> Result<Option<Taken>, RingError> {
        let mut state = self.vring.get_mut();
        let queue = state.get_queue_mut();
        if !queue.ready() {
            return Ok(None);
        }
        let mut next = queue.iter(self.memory)?.next();
        if next.is_none() && queue.enable_notification(self.memory)? {
            next = queue.iter(self.memory)?.next();
        }
        let Some(chain) = next else { return Ok(None) };
        queue.disable_notification(self.memory)?;

        let head = chain.head_index();
        if head >= queue.size() {
            return Err(virtio_queue::Error::InvalidDescriptorIndex.into());
        }
        let message = Message::read(self.memory, head, chain, queue.size());
        Ok(Some(message.map_err(|fault| (Room::none(head), fault))))
    }

    /// Gives a chain back with `bytes` in it, and interrupts the guest if it wants that.
    pub fn give_back(self, room: &Room, bytes: &[u8]) -> Result<(), RingError> {
        let written = room.write(self.memory, bytes)?;
        let mut state = self.vring.get_mut();
        state.add_used(room.head, u32::try_from(written).unwrap_or(u32::MAX))?;
        if state.needs_notification()? {
            state.signal_used_queue()?;
        }
        Ok(())
    }

    /// Gives back a chain that nobody waits for.
    pub fn give_back_quietly(self, room: &Room) -> Result<(), RingError> {
        Ok(self.vring.add_used(room.head, 0)?)
    }
}
