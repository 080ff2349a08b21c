//! The subject's copies, and its pinned memory.

use std::time::Instant;

use margay_abi::*;

use super::{Subject, time};
use crate::Error;
use crate::side::Turn;
use crate::work::Memory;

/// A source, a destination, and the device memory between them.
pub struct Buffers {
    source: &'static mut [u64],
    destination: &'static mut [u64],
    device: DevicePtr,
}

impl Subject {
    /// Allocates pinned memory, and checks that the device reads both its ends.
    pub(super) fn time_pin(&self, len: usize) -> Result<Turn, Error> {
        let (start, mut memory) = (Instant::now(), HostPtr::NULL);
        // SAFETY: the pointer is to a local.
        unsafe { self.driver.cuMemAllocHost_v2(&mut memory, len) }?;
        let turn = Turn::once(start);
        for end in [0, len as u64 - 8].map(|offset| memory.address() + offset) {
            // SAFETY: the word lies in the allocation.
            unsafe {
                HostPtr::at(end).write(end)?;
                self.driver
                    .cuMemcpyHtoD_v2(self.counter, HostPtr::at(end), 8)?;
            }
            if self.count()? != end {
                return Err(Error::Wrong("the device does not see pinned memory"));
            }
        }
        // SAFETY: nothing uses the allocation any more, and the source is a word.
        unsafe {
            self.driver.cuMemFreeHost(memory)?;
            self.driver
                .cuMemcpyHtoD_v2(self.counter, HostPtr::new(&self.launched), 8)?;
        }
        Ok(turn)
    }

    fn allocate_buffers(&self, memory: Memory) -> Result<Buffers> {
        let len = memory.largest_copy(self.largest_copy);
        let host = || -> Result<&'static mut [u64]> {
            if memory != Memory::Pinned {
                let words = vec![0; len / 8].leak();
                if memory == Memory::Registered {
                    let start = HostPtr::new(words.as_mut_ptr());
                    // SAFETY: the memory is never freed.
                    unsafe { self.driver.cuMemHostRegister_v2(start, len, 0) }?;
                }
                return Ok(words);
            }
            let mut start = HostPtr::NULL;
            // SAFETY: the driver returns `len` aligned bytes, which are never freed.
            unsafe {
                self.driver.cuMemAllocHost_v2(&mut start, len)?;
                Ok(std::slice::from_raw_parts_mut(start.cast(), len / 8))
            }
        };
        let mut buffers = Buffers {
            source: host()?,
            destination: host()?,
            device: 0,
        };
        // SAFETY: the pointer is to a local.
        unsafe { self.driver.cuMemAlloc_v2(&mut buffers.device, len) }?;
        for (word, index) in buffers.source.iter_mut().zip(1_u64..) {
            *word = index.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        }
        Ok(buffers)
    }

    /// Copies fresh data there and back, one way of which is timed, and compares.
    pub(super) fn time_copy(
        &mut self,
        memory: Memory,
        upward: bool,
        len: usize,
    ) -> Result<Turn, Error> {
        if len > memory.largest_copy(self.largest_copy) {
            return Err(Error::Wrong("a copy is larger than its buffers"));
        }
        let slot = memory as usize;
        let buffers = self.buffers[slot]
            .take()
            .map_or_else(|| self.allocate_buffers(memory), Ok)?;
        let Buffers {
            source,
            destination,
            device,
        } = self.buffers[slot].insert(buffers);
        let (source, destination) = (&mut source[..len / 8], &mut destination[..len / 8]);
        source
            .iter_mut()
            .step_by(512)
            .for_each(|word| *word = word.wrapping_add(1));
        let (from, to) = (
            HostPtr::new(source.as_ptr()),
            HostPtr::new(destination.as_mut_ptr()),
        );
        // SAFETY: all three buffers are at least `len` long.
        let up = || unsafe { self.driver.cuMemcpyHtoD_v2(*device, from, len) };
        // SAFETY: likewise.
        let down = || unsafe { self.driver.cuMemcpyDtoH_v2(to, *device, len) };
        let mut turn = match upward {
            true => time(1, up).and_then(|turn| down().map(|()| turn)),
            false => up().and_then(|()| time(1, down)),
        }?;
        // The copy the other way.
        turn.operations += 1.0;
        if source == destination {
            Ok(turn)
        } else {
            Err(Error::Wrong("a copy changed its data"))
        }
    }
}
