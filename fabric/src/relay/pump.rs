//! The relay's hot thread: commands go from the client's queues to the link, and replies come back.

use std::collections::BTreeMap;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use margay_control::Bell;
use margay_wire::codec::Malformed;
use margay_wire::command::Header;
use margay_wire::queue::{ReadAhead, Rest};
use rustix::event::{PollFd, PollFlags};

use crate::frame::{self, Ask, Asker, Frame, QueueId};
use crate::line::{Line, Pump};
use crate::link::LinkError;
use crate::mailbox::Mailbox;

/// After a deferred command more are likely, and are not urgent. As a worker does, the relay naps
/// between looks for a while, which spares the client a doorbell.
const NAP: Duration = Duration::from_micros(50);
const NAPS: u32 = 100;

/// What a request returned, or the reason for its refusal.
pub type Outcome = Result<Vec<u8>, String>;

/// What the relay's other threads have this one do.
pub enum Errand {
    /// Pass a request on, and its answer back.
    Ask(Ask, mpsc::Sender<Outcome>),
    /// Serve a queue, whose client is woken by this bell.
    Open(QueueId, ReadAhead, Bell),
    Close(QueueId),
}

struct Queue {
    commands: ReadAhead,
    wakeup: Bell,
    naps_left: u32,
}

pub struct RelayPump {
    line: Line,
    mailbox: Mailbox<Errand>,
    /// One for all the queues, since one thread serves them.
    doorbell: Bell,
    queues: BTreeMap<QueueId, Queue>,
    /// The queues that have unread commands. Kept only for its capacity.
    busy: Vec<QueueId>,
    /// Each asker's request that is out.
    asked: [Option<(Ask, mpsc::Sender<Outcome>)>; 2],
}

impl RelayPump {
    pub fn new(line: Line, mailbox: Mailbox<Errand>, doorbell: Bell) -> Self {
        Self {
            line,
            mailbox,
            doorbell,
            queues: BTreeMap::new(),
            busy: Vec::new(),
            asked: [None, None],
        }
    }

    fn run_errand(&mut self, errand: Errand) {
        match errand {
            Errand::Ask(ask, answer) => {
                if ask == Ask::Resume {
                    self.line.set_paused(false);
                }
                Frame::Request(ask.clone()).encode(self.line.outbox());
                let asker = ask.asker();
                self.asked[asker as usize] = Some((ask, answer));
            }
            Errand::Open(id, commands, wakeup) => {
                let queue = Queue {
                    commands,
                    wakeup,
                    naps_left: 0,
                };
                self.queues.insert(id, queue);
            }
            Errand::Close(id) => drop(self.queues.remove(&id)),
        }
    }

    /// Copies unread commands to the link, so that one that was published before another began is
    /// sent before it.
    ///
    /// Queues cannot all be looked at in one instant, so they are looked at twice. The first look
    /// gives the highest sequence number to send. Whatever was published before a number up to
    /// that was taken, the second look finds.
    fn forward(&mut self) -> Result<(), Malformed> {
        let mut highest = None;
        for queue in self.queues.values_mut() {
            if queue.commands.look()? {
                highest = highest.max(queue.commands.sequences().max());
            }
        }
        let Some(highest) = highest else {
            return Ok(());
        };
        self.busy.clear();
        for (&id, queue) in &mut self.queues {
            if queue.commands.look()? {
                self.busy.push(id);
            }
        }
        while !self.line.is_congested() {
            let head = |&id| Some((self.queues[&id].commands.sequences().next()?, id));
            let oldest = self.busy.iter().filter_map(head).min();
            let Some((id, queue)) = oldest
                .filter(|&(sequence, _)| sequence <= highest)
                .and_then(|(_, id)| Some((id, self.queues.get_mut(&id)?)))
            else {
                break;
            };
            let header =
                frame::put_command(self.line.outbox(), id, |bytes| queue.commands.read(bytes))?;
            let expects_more = header.has(Header::DEFERRED | Header::MORE);
            queue.naps_left = if expects_more { NAPS } else { 0 };
        }
        Ok(())
    }

    fn receive(&mut self, now: Instant) -> Result<bool, LinkError> {
        let mut answers = Vec::new();
        let outcome = self.line.receive(now, |frame| match frame {
            Frame::Finished { queue, end, reply } => {
                // The gateway may not yet know that the queue is closed.
                if let Some(queue) = self.queues.get_mut(&queue) {
                    queue.commands.stir();
                    if queue.commands.finish(end, reply)? {
                        queue.wakeup.ring();
                    }
                }
                Ok(())
            }
            Frame::Answer(asker, outcome) => {
                let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
                answers.push((asker, outcome.map(Vec::from).map_err(text)));
                Ok(())
            }
            Frame::Farewell(reason) => Err(LinkError::Failed(format!(
                "the node ended this client: {}",
                String::from_utf8_lossy(reason)
            ))),
            _ => Err(Malformed::Impossible("frame for a relay").into()),
        });
        // An answer that came with a farewell, as a refused hello's does, is still owed.
        for (asker, answer) in answers {
            self.pass_back(asker, answer)?;
        }
        outcome
    }

    fn pass_back(&mut self, asker: Asker, outcome: Outcome) -> Result<(), Malformed> {
        let asked = self.asked[asker as usize].take();
        let (ask, answer) = asked.ok_or(Malformed::Impossible("answer to no request"))?;
        if ask == Ask::Quiesce && outcome.is_ok() {
            self.line.set_paused(true);
        }
        // The thread that asked waits for nothing else.
        let _ = answer.send(outcome);
        Ok(())
    }
}

impl Pump for RelayPump {
    fn step(&mut self) -> Result<bool, LinkError> {
        let now = Instant::now();
        while let Some(errand) = self.mailbox.take() {
            self.run_errand(errand);
        }
        self.forward().map_err(client_at_fault)?;
        Ok(self.line.flush(now)? | self.receive(now)?)
    }

    fn rest(&mut self) -> Result<(), LinkError> {
        let mut nap = None;
        // A congested link wakes this thread when it has room, and no doorbell would help.
        if !self.line.is_congested() {
            for queue in self.queues.values_mut() {
                let rest = match queue.naps_left.checked_sub(1) {
                    Some(left) => {
                        (queue.naps_left, nap) = (left, Some(NAP));
                        Rest::Doze
                    }
                    None => Rest::Sleep,
                };
                if !queue.commands.announce(rest).map_err(client_at_fault)? {
                    return Ok(());
                }
            }
        }
        let doorbell = PollFd::new(&self.doorbell, PollFlags::IN);
        let watched = [doorbell, self.mailbox.watch()];
        self.line.sleep(watched, nap, |index| match index {
            0 => drop(self.doorbell.clear()),
            _ => self.mailbox.hush(),
        })
    }
}

fn client_at_fault(malformed: Malformed) -> LinkError {
    LinkError::Failed(format!("the client broke the protocol: {malformed}"))
}
