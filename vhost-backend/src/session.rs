//! The clients of a VM, from one epoch to the next. Knows nothing of virtqueues.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use margay_device_abi::PAGE_SIZE;
use margay_device_abi::virtio::{self, EVENT_GONE, Event, Reply};
use rangemap::RangeSet;
use vm_memory::GuestMemoryMmap;

use crate::chain::{Message, Room};
use crate::client::{Client, Pending, Undo};
use crate::complaints::Complaints;
use crate::errand::{self, Done, Errand, Report};
use crate::host::{Failure, Tenant};
use crate::reactor::{Mailbox, Serial};
use crate::request::{Answer, Refusal, Request};
use crate::{limits, memory};

/// One run of the guest's driver, between two resets.
pub struct Epoch {
    pub number: u64,
    /// The virtqueues have stopped, and we have yet to see whether for a pause or for a reset.
    pub is_in_doubt: bool,
    pub replies: VecDeque<(Room, Result<Answer, Refusal>)>,
    /// A set, so that it stays small however long the guest leaves it unread.
    pub events: BTreeSet<Event>,
    version: u64,
    tenant: Arc<dyn Tenant>,
    serials: HashMap<u32, Serial>,
    /// `None` while the export is under way.
    descriptors: HashMap<u32, Option<Arc<OwnedFd>>>,
}

impl Epoch {
    pub fn new(number: u64, version: u64, tenant: Arc<dyn Tenant>) -> Self {
        Self {
            number,
            is_in_doubt: false,
            replies: VecDeque::new(),
            events: BTreeSet::new(),
            version,
            tenant,
            serials: HashMap::new(),
            descriptors: HashMap::new(),
        }
    }
}

/// How a request that was not refused goes on.
enum Plan {
    Answer,
    Run(Serial, Errand, Undo),
    Close(Serial),
}

pub struct Session {
    pub epoch: Option<Epoch>,
    pub mailbox: Mailbox,
    pub complaints: Complaints,
    /// Those of earlier epochs stay, and count against the limits, until their workers are dead.
    clients: HashMap<Serial, Client>,
    last_serial: Serial,
    pin_limit: Option<u64>,
    /// The largest page behind the guest's RAM.
    granule: u64,
}

impl Session {
    pub fn new(mailbox: Mailbox, pin_limit: Option<u64>) -> Self {
        Self {
            epoch: None,
            mailbox,
            complaints: Complaints::default(),
            clients: HashMap::new(),
            last_serial: 0,
            pin_limit,
            granule: PAGE_SIZE,
        }
    }

    /// Notes the size of the guest's pages, which clients learn as they open.
    pub fn set_granule(&mut self, granule: u64) {
        if granule > limits::GRANULE && granule != self.granule {
            self.complaints.make(Refusal::GiantPages(granule));
        }
        self.granule = granule;
    }

    /// Ends every client, unanswered, since their buffers belong to a driver that is gone.
    pub fn start(&mut self, epoch: Epoch) {
        if epoch.version != virtio::VERSION {
            self.complaints.make(Refusal::Version(epoch.version));
        }
        self.clients.retain(|_, client| {
            client.id = None;
            client.kill();
            !client.is_over()
        });
        self.epoch = Some(epoch);
    }

    /// Brings every worker to rest, or to its end.
    pub fn pause(&mut self) {
        let Some(epoch) = self.epoch.as_mut().filter(|epoch| !epoch.is_in_doubt) else {
            return;
        };
        epoch.is_in_doubt = true;
        let deadline = Instant::now() + limits::PAUSE;
        // Side by side, or one busy worker would use up the time of all.
        thread::scope(|scope| {
            for client in self.clients.values_mut() {
                let _ = thread::Builder::new().spawn_scoped(scope, move || client.pause(deadline));
            }
        });
        // Those for which there was no thread.
        for client in self.clients.values_mut() {
            client.pause(deadline);
        }
    }

    /// Ends the clients that have any of this guest memory mapped, and waits until they are dead.
    pub fn withdraw(&mut self, lost: &RangeSet<u64>) {
        let clients = self.clients.iter_mut();
        let mut users: Vec<_> = clients
            .filter(|(_, client)| client.maps_any(lost))
            .collect();
        for (serial, client) in &mut users {
            client.kill();
            self.complaints.make(format_args!(
                "ended client {serial}, since the VMM took away memory that it had pinned"
            ));
        }
        users.iter().for_each(|(_, client)| client.await_death());
    }

    /// Whether a message of epoch `number` is ours. One that is proves that there was no reset.
    pub fn recognize(&mut self, number: u64) -> bool {
        let Some(epoch) = self.epoch.as_mut().filter(|epoch| epoch.number == number) else {
            return false;
        };
        if std::mem::take(&mut epoch.is_in_doubt) {
            self.clients.values_mut().for_each(Client::resume);
        }
        true
    }

    pub fn ring(&mut self, id: u32, queue: u32) {
        let serial = self.epoch.as_ref().and_then(|epoch| epoch.serials.get(&id));
        if let Some(client) = serial.and_then(|serial| self.clients.get_mut(serial)) {
            client.ring(queue);
        }
    }

    pub fn wake(&mut self, serial: Serial, queue: u32) {
        if let Some(client) = self.clients.get_mut(&serial) {
            client.wakeups += 1;
            if let (Some(epoch), Some(client)) = (&mut self.epoch, client.id) {
                epoch.events.insert(Event { client, queue });
            }
        }
    }

    /// Takes a request of the current epoch. Its reply appears there, now or later.
    pub fn serve(&mut self, message: Message, ram: &GuestMemoryMmap) {
        let Message {
            header,
            payload,
            room,
        } = message;
        let plan = match &self.epoch {
            Some(epoch) if epoch.version != virtio::VERSION && header.op != virtio::op::CLOSE => {
                Err(Refusal::Version(epoch.version))
            }
            _ if room.len() < size_of::<Reply>() => Err(Refusal::Invalid("no room for a reply")),
            _ => Request::decode(&header, payload, ram)
                .and_then(|request| self.plan(header.client, request, ram)),
        };
        match plan {
            Ok(Plan::Answer) => self.reply(room, Ok(Answer::default())),
            Ok(Plan::Run(serial, errand, undo)) => {
                if let Some(client) = self.clients.get_mut(&serial) {
                    client.begin(errand, Pending { room, undo });
                }
            }
            Ok(Plan::Close(serial)) => {
                if let Some(client) = self.clients.get_mut(&serial) {
                    client.closing = Some(room);
                    client.kill();
                }
                self.settle(serial);
            }
            Err(refusal) => {
                if matches!(refusal, Refusal::Invalid(_) | Refusal::Limit(..)) {
                    self.complaints
                        .make(format_args!("refused a request: {refusal}"));
                }
                self.reply(room, Err(refusal));
            }
        }
    }

    fn reply(&mut self, room: Room, outcome: Result<Answer, Refusal>) {
        if let Some(epoch) = &mut self.epoch {
            epoch.replies.push_back((room, outcome));
        }
    }

    fn plan(&mut self, id: u32, request: Request, ram: &GuestMemoryMmap) -> Result<Plan, Refusal> {
        let epoch = self.epoch.as_mut().ok_or(Refusal::Gone)?;
        let known = epoch.serials.get(&id).copied();
        match (request, known) {
            (Request::Open { greeting }, None) => self.open(id, greeting),
            (Request::Forget { number }, _) => {
                epoch.descriptors.remove(&number);
                Ok(Plan::Answer)
            }
            // The guest closes a client whether or not it could open it.
            (Request::Close, None) => Ok(Plan::Answer),
            (_, None) => Err(Refusal::Invalid("there is no such client")),
            (request, Some(serial)) => self.plan_for_client(serial, request, ram),
        }
    }

    fn open(&mut self, id: u32, greeting: Vec<u8>) -> Result<Plan, Refusal> {
        let epoch = self.epoch.as_mut().ok_or(Refusal::Gone)?;
        Refusal::unless_below(self.clients.len(), limits::CLIENTS, "clients")?;
        if self.granule > limits::GRANULE {
            return Err(Refusal::GiantPages(self.granule));
        }
        self.last_serial += 1;
        let serial = self.last_serial;
        let errands = errand::spawn(serial, epoch.tenant.clone(), self.mailbox.clone())
            .map_err(|error| Failure::Refused(format!("cannot start a thread: {error}")))?;
        self.clients.insert(
            serial,
            Client::new(serial, id, errands, self.mailbox.clone()),
        );
        epoch.serials.insert(id, serial);
        Ok(Plan::Run(serial, Errand::Hello(greeting), Undo::Open))
    }

    fn plan_for_client(
        &mut self,
        serial: Serial,
        request: Request,
        ram: &GuestMemoryMmap,
    ) -> Result<Plan, Refusal> {
        let pinned: u64 = self.clients.values().map(Client::mapped_bytes).sum();
        let queues = self.clients.values().map(Client::queue_count).sum();
        let descriptors = &mut self.epoch.as_mut().ok_or(Refusal::Gone)?.descriptors;
        let client = self.clients.get_mut(&serial).ok_or(Refusal::Gone)?;
        if matches!(request, Request::Close) && client.closing.is_none() {
            return Ok(Plan::Close(serial));
        }
        client.check_idle()?;

        let (errand, undo) = match request {
            Request::Map {
                range,
                runs,
                stretches,
            } => {
                let limit = self.pin_limit.unwrap_or_else(|| memory::ram_size(ram));
                if range.end - range.start > limit.saturating_sub(pinned) {
                    return Err(Refusal::Limit(
                        limit,
                        "bytes of pinned memory (--pin-limit)",
                    ));
                }
                let extents = stretches.iter().map(|stretch| stretch.extents.len()).sum();
                client.add_mapping(&range, runs, extents)?;
                let undo = Undo::Mapping(range.start);
                (Errand::Map(range, stretches), undo)
            }
            Request::Unmap { range } => {
                client.check_mapping(&range)?;
                (Errand::Unmap(range), Undo::Nothing)
            }
            Request::OpenQueue { number, address } => {
                Refusal::unless_below(queues, limits::QUEUES, "command queues")?;
                client.check_new_queue(number, address)?;
                (Errand::OpenQueue { number, address }, Undo::Nothing)
            }
            Request::Export { number, ticket } if !descriptors.contains_key(&number) => {
                Refusal::unless_below(descriptors.len(), limits::DESCRIPTORS, "descriptors")?;
                descriptors.insert(number, None);
                (Errand::Export { number, ticket }, Undo::Descriptor(number))
            }
            Request::Import { number } => {
                let descriptor = descriptors.get(&number).cloned().flatten();
                let descriptor = descriptor.ok_or(Refusal::Invalid("no such descriptor"))?;
                (Errand::Import(descriptor), Undo::Nothing)
            }
            _ => return Err(Refusal::Invalid("that number is taken")),
        };
        Ok(Plan::Run(serial, errand, undo))
    }

    pub fn hear(&mut self, serial: Serial, report: Report) {
        let Some(client) = self.clients.get_mut(&serial) else {
            return;
        };
        match report {
            Report::Started(worker) => client.adopt(worker),
            Report::Finished(outcome) => {
                let Some(Pending { room, undo }) = client.pending.take() else {
                    return;
                };
                if client.id.is_some() {
                    let outcome = outcome.map(|done| self.commit(serial, done));
                    if let Err(failure) = &outcome {
                        self.roll_back(serial, undo, failure);
                    }
                    self.reply(room, outcome.map_err(Refusal::from));
                }
            }
        }
        self.settle(serial);
    }

    fn commit(&mut self, serial: Serial, done: Done) -> Answer {
        let mut answer = Answer::default();
        let (Some(client), Some(epoch)) = (self.clients.get_mut(&serial), &mut self.epoch) else {
            return answer;
        };
        match done {
            Done::Greeted(text) => (answer.value, answer.text) = (self.granule, text),
            Done::Mapped => {}
            Done::Unmapped(range) => client.remove_mapping(range.start),
            Done::QueueOpened {
                number,
                address,
                bells,
            } => {
                client.add_queue(number, address, bells);
            }
            Done::Exported { number, descriptor } => {
                // Unless its exporter was killed, and FORGET came first.
                if let Some(slot) = epoch.descriptors.get_mut(&number) {
                    *slot = Some(Arc::new(descriptor));
                }
            }
            Done::Imported { ticket } => answer.value = ticket,
        }
        answer
    }

    fn roll_back(&mut self, serial: Serial, undo: Undo, failure: &Failure) {
        let (Some(client), Some(epoch)) = (self.clients.get_mut(&serial), &mut self.epoch) else {
            return;
        };
        match (undo, failure) {
            (Undo::Descriptor(number), _) => _ = epoch.descriptors.remove(&number),
            (Undo::Mapping(start), Failure::Refused(_)) => {
                client.remove_mapping(start);
            }
            (Undo::Open, _) => client.kill(),
            _ => {}
        }
        if matches!(failure, Failure::Broken(_)) {
            client.kill();
        }
    }

    pub fn mourn(&mut self, serial: Serial) {
        let Some(client) = self.clients.get_mut(&serial) else {
            return;
        };
        if let Some(cause) = client.bury() {
            self.complaints
                .make(format_args!("the worker of client {serial} {cause}"));
        }
        let Client {
            doorbells, wakeups, ..
        } = client;
        log::info!("client {serial} ended after {doorbells} doorbells and {wakeups} wake-ups");
        if let (Some(epoch), Some(client)) = (&mut self.epoch, client.id) {
            epoch.events.insert(Event {
                client,
                queue: EVENT_GONE,
            });
        }
        self.settle(serial);
    }

    /// Forgets a client that is over, unless the guest has yet to close it.
    fn settle(&mut self, serial: Serial) {
        let Some(client) = self
            .clients
            .get_mut(&serial)
            .filter(|client| client.is_over())
        else {
            return;
        };
        if let (Some(epoch), Some(id)) = (&mut self.epoch, client.id) {
            let Some(room) = client.closing.take() else {
                return;
            };
            epoch.serials.remove(&id);
            epoch.events.retain(|event| event.client != id);
            epoch.replies.push_back((room, Ok(Answer::default())));
        }
        self.clients.remove(&serial);
    }
}
