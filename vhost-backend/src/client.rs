//! What the backend knows of one guest process.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use margay_control::{Bell, QueueBells};
use margay_device_abi::virtio::Run;
use rangemap::RangeSet;
use rustix::event::{PollFd, PollFlags, poll};

use crate::chain::Room;
use crate::errand::Errand;
use crate::host::Worker;
use crate::limits;
use crate::reactor::{Mailbox, Serial, Source};
use crate::request::Refusal;

/// How long a killed worker may take to die before the VMM is let go all the same.
const DEATH_LIMIT: Duration = Duration::from_secs(10);

/// What to take back if the errand under way fails.
#[derive(Debug)]
pub enum Undo {
    Nothing,
    /// The client itself.
    Open,
    Mapping(u64),
    Descriptor(u32),
}

/// The request that the client's thread is working on.
#[derive(Debug)]
pub struct Pending {
    pub room: Room,
    pub undo: Undo,
}

struct Mapping {
    end: u64,
    /// Where it is in the guest.
    runs: Vec<Run>,
    extents: usize,
}

struct Queue {
    address: u64,
    doorbell: Bell,
}

pub struct Client {
    serial: Serial,
    /// The guest's name for it. `None` once its epoch is over, and nobody is there to answer.
    pub id: Option<u32>,
    pub pending: Option<Pending>,
    /// The CLOSE that is answered when the worker is dead.
    pub closing: Option<Room>,
    pub doorbells: u64,
    pub wakeups: u64,
    worker: Option<Box<dyn Worker>>,
    is_paused: bool,
    is_doomed: bool,
    errands: mpsc::Sender<Errand>,
    mailbox: Mailbox,
    mappings: BTreeMap<u64, Mapping>,
    mapped_bytes: u64,
    mapped_extents: usize,
    queues: HashMap<u32, Queue>,
}

impl Client {
    pub fn new(serial: Serial, id: u32, errands: mpsc::Sender<Errand>, mailbox: Mailbox) -> Self {
        Self {
            serial,
            id: Some(id),
            pending: None,
            closing: None,
            doorbells: 0,
            wakeups: 0,
            worker: None,
            is_paused: false,
            is_doomed: false,
            errands,
            mailbox,
            mappings: BTreeMap::new(),
            mapped_bytes: 0,
            mapped_extents: 0,
            queues: HashMap::new(),
        }
    }

    /// One errand at a time, which bounds what a guest can queue here.
    pub fn check_idle(&self) -> Result<(), Refusal> {
        match self.pending {
            _ if self.is_doomed => Err(Refusal::Gone),
            Some(_) => Err(Refusal::Invalid("the client has a request under way")),
            None => Ok(()),
        }
    }

    pub fn begin(&mut self, errand: Errand, pending: Pending) {
        self.pending = Some(pending);
        // The thread ends only when the sender does.
        let _ = self.errands.send(errand);
    }

    pub fn adopt(&mut self, worker: Box<dyn Worker>) {
        match worker.pidfd().try_clone_to_owned() {
            Ok(pidfd) => {
                self.mailbox.watch(Source::Death(self.serial), pidfd);
                self.worker = Some(worker);
            }
            Err(error) => log::error!("cannot watch a worker, so it was ended: {error}"),
        }
        if self.is_doomed || self.worker.is_none() {
            self.kill();
        }
    }

    /// Does not wait: `Source::Death` follows.
    pub fn kill(&mut self) {
        self.is_doomed = true;
        if let Some(worker) = &self.worker {
            worker.kill();
        }
    }

    /// Lets go of all that a dead worker had. Says how it died, if that is a surprise.
    pub fn bury(&mut self) -> Option<String> {
        self.mailbox.unwatch(Source::Death(self.serial));
        let reason = self.worker.take().and_then(|worker| worker.end_reason());
        self.close_queues(&(0..u64::MAX));
        self.mappings.clear();
        (self.mapped_bytes, self.mapped_extents) = (0, 0);
        let cause = |reason| format!("was ended by the node: {reason}");
        let is_surprise = !std::mem::replace(&mut self.is_doomed, true);
        is_surprise.then(|| reason.map_or_else(|| "ended by itself".to_owned(), cause))
    }

    /// Whether its worker is dead, or never lived, and its thread has nothing more to say.
    pub fn is_over(&self) -> bool {
        self.is_doomed && self.worker.is_none() && self.pending.is_none()
    }

    /// Leaves the worker at rest or dead. Does nothing more until after `resume`.
    pub fn pause(&mut self, deadline: Instant) {
        let Some(worker) = self.worker.as_mut().filter(|_| !self.is_paused) else {
            return;
        };
        self.is_paused = true;
        if !self.is_doomed
            && let Err(failure) = worker.pause(deadline)
        {
            let cause = match Instant::now() < deadline {
                true => failure.to_string(),
                false => format!("it was still busy after {:?}", limits::PAUSE),
            };
            log::warn!(
                "ended client {}, which did not come to rest for its VM's stop: {cause}",
                self.serial
            );
            self.kill();
        }
        if self.is_doomed {
            self.await_death();
        }
    }

    pub fn await_death(&self) {
        let Some(worker) = &self.worker else { return };
        let limit = DEATH_LIMIT.try_into().ok();
        for process in worker.processes() {
            let mut death = [PollFd::from_borrowed_fd(process, PollFlags::IN)];
            if rustix::io::retry_on_intr(|| poll(&mut death, limit.as_ref())) != Ok(1) {
                log::error!(
                    "a killed worker will not die; its GPU may still write to guest memory"
                );
            }
        }
    }

    pub fn resume(&mut self) {
        let was_paused = std::mem::take(&mut self.is_paused) && !self.is_doomed;
        if was_paused
            && self
                .worker
                .as_mut()
                .is_some_and(|worker| worker.resume().is_err())
        {
            self.kill();
        }
    }

    pub fn mapped_bytes(&self) -> u64 {
        self.mapped_bytes
    }

    pub fn add_mapping(
        &mut self,
        range: &Range<u64>,
        runs: Vec<Run>,
        extents: usize,
    ) -> Result<(), Refusal> {
        if self.overlaps(range) {
            return Err(Refusal::Invalid("the range overlaps one that is mapped"));
        }
        if self.mapped_extents + extents > limits::EXTENTS_PER_CLIENT {
            return Err(Refusal::Limit(
                limits::EXTENTS_PER_CLIENT as u64,
                "runs for each client",
            ));
        }
        self.mappings.insert(
            range.start,
            Mapping {
                end: range.end,
                runs,
                extents,
            },
        );
        self.mapped_bytes += range.end - range.start;
        self.mapped_extents += extents;
        Ok(())
    }

    /// Whether its worker may be using any of these guest-physical addresses.
    pub fn maps_any(&self, addresses: &RangeSet<u64>) -> bool {
        let mut runs = self.mappings.values().flat_map(|mapping| &mapping.runs);
        runs.any(|run| addresses.overlaps(&(run.address..run.address + run.len)))
    }

    fn overlaps(&self, range: &Range<u64>) -> bool {
        let nearest = self.mappings.range(..range.end).next_back();
        nearest.is_some_and(|(_, mapping)| mapping.end > range.start)
    }

    pub fn check_mapping(&self, range: &Range<u64>) -> Result<(), Refusal> {
        match self.mappings.get(&range.start) {
            Some(mapping) if mapping.end == range.end => Ok(()),
            _ => Err(Refusal::Invalid("the range is not that of one map")),
        }
    }

    pub fn remove_mapping(&mut self, start: u64) {
        if let Some(Mapping { end, extents, .. }) = self.mappings.remove(&start) {
            self.mapped_bytes -= end - start;
            self.mapped_extents -= extents;
            self.close_queues(&(start..end));
        }
    }

    pub fn queue_count(&self) -> usize {
        self.queues.len()
    }

    pub fn check_new_queue(&self, number: u32, address: u64) -> Result<(), Refusal> {
        if self.queues.contains_key(&number) {
            Err(Refusal::Invalid("the queue's number is taken"))
        } else if !self.overlaps(&(address..address.saturating_add(1))) {
            Err(Refusal::Invalid("the queue is not in the client's memory"))
        } else {
            Ok(())
        }
    }

    pub fn add_queue(&mut self, number: u32, address: u64, bells: QueueBells) {
        if self.worker.is_some() {
            self.mailbox
                .watch(Source::Wakeup(self.serial, number), bells.wakeup);
            self.queues.insert(
                number,
                Queue {
                    address,
                    doorbell: bells.doorbell,
                },
            );
        }
    }

    fn close_queues(&mut self, range: &Range<u64>) {
        for (number, _) in self
            .queues
            .extract_if(|_, queue| range.contains(&queue.address))
        {
            self.mailbox.unwatch(Source::Wakeup(self.serial, number));
        }
    }

    /// A doorbell may trail its queue's end, so an unknown number is no fault.
    pub fn ring(&mut self, number: u32) {
        if let Some(queue) = self.queues.get(&number) {
            self.doorbells += 1;
            queue.doorbell.ring();
        }
    }
}
