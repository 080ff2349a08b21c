//! This worker's copies of a remote client's memory, each with its twin.

use std::collections::BTreeMap;
use std::ops::Range;

use margay_abi::{HostPtr, Result, Status};
use margay_wire::changes::{self, BATCH_LEN, CHUNK_LEN};
use parking_lot::Mutex;

use crate::memory::SharedMemory;

/// The twins, by the address of what they stand for. They do not overlap, and lie in shared memory,
/// which the pinned quota bounds.
#[derive(Default)]
pub struct Replicas(Mutex<Twins>);

#[derive(Default)]
struct Twins(BTreeMap<u64, Vec<u8>>);

impl Twins {
    fn part(&mut self, address: u64, len: usize) -> Result<&mut [u8]> {
        let part = self.0.range_mut(..=address).next_back();
        part.and_then(|(start, twin)| twin.get_mut(HostPtr::at(address - start).0..))
            .and_then(|rest| rest.get_mut(..len))
            .ok_or(Status::INVALID_VALUE)
    }

    fn overlapping(&self, range: &Range<u64>) -> Option<u64> {
        let (&start, twin) = self.0.range(..range.end).next_back()?;
        (start + twin.len() as u64 > range.start).then_some(start)
    }
}

impl Replicas {
    /// Starts a replica, all zeros, in shared memory.
    pub fn create(&self, memory: &SharedMemory, address: u64, len: usize) -> Result {
        let start = memory.pointer(address, len)?;
        let mut twins = self.0.lock();
        if len == 0
            || twins
                .overlapping(&(address..address + len as u64))
                .is_some()
        {
            return Err(Status::INVALID_VALUE);
        }
        let twin = bytemuck::allocation::try_zeroed_vec(len).map_err(|()| Status::OUT_OF_MEMORY)?;
        // SAFETY: the range is shared memory, which stays accessible.
        unsafe { start.cast::<u8>().write_bytes(0, len) };
        twins.0.insert(address, twin);
        Ok(())
    }

    /// Whether a replica holds the byte at `address`.
    pub fn holds(&self, address: u64) -> bool {
        self.0.lock().part(address, 1).is_ok()
    }

    /// Ends the replicas in memory that is no longer shared.
    pub fn remove(&self, range: &Range<u64>) {
        let mut twins = self.0.lock();
        while let Some(start) = twins.overlapping(range) {
            twins.0.remove(&start);
        }
    }

    /// Takes in what the program has changed.
    pub fn apply(&self, runs: &[u8]) -> Result {
        let mut twins = self.0.lock();
        for run in changes::runs(runs) {
            let (address, bytes) = run.map_err(|_| Status::INVALID_VALUE)?;
            let twin = twins.part(address, bytes.len())?;
            // SAFETY: a twin stands for shared memory, which stays accessible.
            unsafe { changes::write_changes(bytes, twin, HostPtr::at(address)) };
            twin.copy_from_slice(bytes);
        }
        Ok(())
    }

    /// Appends to `runs` what the device has changed in `ranges`, each a start and an end.
    ///
    /// It stops once there is a batch, and returns how many bytes of the ranges it has compared.
    pub fn collect(&self, ranges: &[[u64; 2]], runs: &mut Vec<u8>) -> Result<u64> {
        let mut twins = self.0.lock();
        let len = |&[start, end]: &[u64; 2]| HostPtr::at(end.wrapping_sub(start)).0;
        // Checked first, since a twin that has moved on must be reported.
        (ranges.iter()).try_for_each(|range| twins.part(range[0], len(range)).map(drop))?;
        let (mut buffer, mut compared) = ([0; CHUNK_LEN], 0);
        for range in ranges {
            let chunks = twins.part(range[0], len(range))?.chunks_mut(CHUNK_LEN);
            for (address, twin) in (range[0]..).step_by(CHUNK_LEN).zip(chunks) {
                if runs.len() >= BATCH_LEN {
                    return Ok(compared);
                }
                let (source, now) = (HostPtr::at(address), &mut buffer[..twin.len()]);
                // SAFETY: as in `apply`. A kernel may be writing it, so it is read just once.
                unsafe { (now.as_mut_ptr()).copy_from_nonoverlapping(source.cast(), now.len()) };
                changes::record(runs, address, now, twin);
                compared += now.len() as u64;
            }
        }
        Ok(compared)
    }
}
