//! The library's state of a virtqueue, with a kick that may turn out to be empty.

use std::fs::File;
use std::io;
use std::sync::MutexGuard;

use vhost_user_backend::{VringMutex, VringState, VringStateGuard, VringStateMutGuard, VringT};
use virtio_queue::Error;
use vm_memory::{GuestMemoryAtomic, GuestMemoryMmap};

type Memory = GuestMemoryAtomic<GuestMemoryMmap>;

/// A VMM can stop a virtqueue and start it with a new eventfd after the library's thread has been
/// woken by the old one. That thread then finds nothing to read, and with a plain `VringMutex`
/// ends without a word, after which the guest is heard only at heartbeats.
#[derive(Clone)]
pub struct Vring(VringMutex);

impl<'a> VringStateGuard<'a, Memory> for Vring {
    type G = MutexGuard<'a, VringState>;
}

impl<'a> VringStateMutGuard<'a, Memory> for Vring {
    type G = MutexGuard<'a, VringState>;
}

macro_rules! passed_on {
    ($(fn $name:ident($($param:ident: $type:ty),*) $(-> $result:ty)?;)*) => {$(
        fn $name(&self, $($param: $type),*) $(-> $result)? {
            self.0.$name($($param),*)
        }
    )*};
}

impl VringT<Memory> for Vring {
    fn new(memory: Memory, max_queue_size: u16) -> Result<Self, Error> {
        VringMutex::new(memory, max_queue_size).map(Self)
    }

    fn read_kick(&self) -> io::Result<bool> {
        match self.0.read_kick() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                Ok(self.get_ref().is_enabled())
            }
            outcome => outcome,
        }
    }

    passed_on! {
        fn get_ref() -> MutexGuard<'_, VringState>;
        fn get_mut() -> MutexGuard<'_, VringState>;
        fn add_used(head: u16, len: u32) -> Result<(), Error>;
        fn signal_used_queue() -> io::Result<()>;
        fn enable_notification() -> Result<bool, Error>;
        fn disable_notification() -> Result<(), Error>;
        fn needs_notification() -> Result<bool, Error>;
        fn set_enabled(is_enabled: bool);
        fn set_queue_info(descriptors: u64, available: u64, used: u64) -> Result<(), Error>;
        fn queue_next_avail() -> u16;
        fn set_queue_next_avail(index: u16);
        fn set_queue_next_used(index: u16);
        fn queue_used_idx() -> Result<u16, Error>;
        fn set_queue_size(size: u16);
        fn set_queue_event_idx(is_enabled: bool);
        fn set_queue_ready(is_ready: bool);
        fn set_kick(file: Option<File>);
        fn set_call(file: Option<File>);
        fn set_err(file: Option<File>);
    }
}
