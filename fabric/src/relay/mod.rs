//! The process that stands for a remote worker on its client's host.
//!
//! To whoever starts it, it is a worker: it has a control socket and a supervision socket, it can be
//! paused, and it is killed to end it.

mod memory;
pub(crate) mod pump;
mod requests;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::error::Error;
use std::ffi::OsString;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::{process, thread};

use margay_abi::Status;
use margay_control::{Bell, Incoming, Reply, Request, Socket};
use margay_wire::codec::{Message, Reader};
use margay_wire::handshake::Answer;
pub(crate) use memory::ClientMemory;
use parking_lot::Mutex;
use pump::RelayPump;
use requests::{Gateway, Requests};
use rustix::event::{PollFd, PollFlags};

use crate::dial::{Unreachable, dial};
use crate::frame::Ask;
use crate::keys::Keys;
use crate::line::Pump;
use crate::link::{self, sleep_on};
use crate::mailbox::mailbox;
use crate::opening::{Channel, Opening, TenantId};
use crate::{Loan, NodeAddress, Profile, Tuning};

/// Whom a relay connects to, and as whom.
#[derive(Clone, Debug, PartialEq)]
pub struct RelayOptions {
    /// The node.
    pub node: NodeAddress,
    /// The folder of the client's credential.
    pub keys: PathBuf,
    /// The same for all the clients that may share memory.
    pub tenant: TenantId,
    /// The node's GPUs that the client gets, in order, before its `CUDA_VISIBLE_DEVICES` selects.
    pub devices: Vec<Loan>,
    /// The link's numbers, in place of the usual ones.
    pub tuning: Option<Tuning>,
}

impl RelayOptions {
    /// The arguments with which the `margay` program is this relay. Its standard input must be the
    /// control socket, and its standard output the supervision socket.
    pub fn arguments(&self) -> Vec<OsString> {
        let mut keys = OsString::from("--keys=");
        keys.push(&self.keys);
        let devices = self.devices.iter().map(|loan| format!("--device={loan}"));
        let words = ["relay".to_owned(), self.node.to_string()]
            .into_iter()
            .chain([format!("--tenant={}", self.tenant)])
            .chain(devices)
            .chain(self.tuning.map(|tuning| format!("--tuning={tuning}")));
        words.map(OsString::from).chain([keys]).collect()
    }
}

/// Serves one client until it, its starter or the node hangs up.
pub fn serve(options: &RelayOptions, control: Socket, supervision: Socket) -> ! {
    let (control, supervision) = (Incoming::new(control), Incoming::new(supervision));
    let hello = await_hello(&control, &supervision).unwrap_or_else(|error| end(Err(error)));
    let (mut pump, mut requests) =
        connect(options).unwrap_or_else(|error| answer_and_end(&control, &refusal(error)));
    let gateway = Arc::clone(&requests.gateway);
    // Until the client has its hello's answer, a failure must reach it there and not in the log.
    let greeting = Mutex::new(());
    let lost = Mutex::new(None);
    thread::scope(|scope| {
        let spawn = |name: &str| thread::Builder::new().name(name.to_owned());
        let greeting_lock = greeting.lock();
        let started = spawn("supervision")
            .spawn_scoped(scope, || end(gateway.supervise(&supervision)))
            .and_then(|_| {
                spawn("relay").spawn_scoped(scope, || {
                    let message = format!("lost {}: {}", options.node, pump.run());
                    *lost.lock() = Some(message.clone());
                    // Whoever waits for an answer now gets a refusal.
                    drop(pump);
                    let _greeted = greeting.lock();
                    log::error!("{message}");
                    process::exit(1)
                })
            });
        let answer = match started {
            Ok(_) => gateway.ask(Ask::Hello(hello)),
            Err(error) => Err(format!("the relay cannot start a thread: {error}")),
        };
        let answer = answer.unwrap_or_else(|reason| refusal(lost.lock().take().unwrap_or(reason)));
        if Answer::decode(&mut Reader::new(&answer)) != Ok(Answer::Welcome) {
            answer_and_end(&control, &answer);
        }
        log::info!("a client uses {}", options.node);
        let greeted = answer_hello(&control, &answer);
        drop(greeting_lock);
        end(greeted.and_then(|()| requests.serve(&control)))
    })
}

/// Before the hello there is nothing to pause, so the starter is obeyed at once.
pub(crate) fn await_hello(
    control: &Incoming,
    starter: &Incoming,
) -> Result<Vec<u8>, margay_control::Error> {
    loop {
        let mut sockets = [control, starter].map(|socket| PollFd::new(socket, PollFlags::IN));
        sleep_on(&mut sockets, None)?;
        if !sockets[0].revents().is_empty() {
            return match control.next()? {
                Request::Hello(hello) => Ok(hello),
                _ => Err(margay_wire::codec::Malformed::Impossible("first request").into()),
            };
        }
        if !sockets[1].revents().is_empty() {
            starter.next()?;
            starter.answer(Ok(Reply::default()))?;
        }
    }
}

fn connect(options: &RelayOptions) -> Result<(RelayPump, Requests), Box<dyn Error>> {
    let RelayOptions { node, .. } = options;
    let keys = Keys::load(&options.keys)?;
    let memory = Arc::new(ClientMemory::new().map_err(|error| {
        format!("the relay cannot reserve its addresses; lift the host's `ulimit -v`: {error}")
    })?);
    let channel = Channel {
        transport: node.transport,
        tenant: options.tenant,
        devices: options.devices.clone(),
        tuning: options
            .tuning
            .map_or_else(|| Profile::tuning_for(node), Ok)?,
    };
    let opening = Opening::Open(channel.clone());
    let (line, exposure) = dial((&*node.host, node.port), &keys, &opening)
        .and_then(|(setup, _)| link::connect(setup, &channel, &keys, &memory))
        .map_err(|cause| Unreachable {
            node: node.clone(),
            cause,
        })?;
    let ((postbox, mailbox), doorbell) = (mailbox()?, Bell::new()?);
    let requests = Requests {
        gateway: Arc::new(Gateway(postbox)),
        memory,
        exposure,
        doorbell: doorbell.as_fd().try_clone_to_owned()?,
        queues: BTreeMap::new(),
        exports: Vec::new(),
    };
    Ok((RelayPump::new(line, mailbox, doorbell), requests))
}

pub(crate) fn refusal(reason: impl ToString) -> Vec<u8> {
    let (status, reason) = (Status::DEVICE_UNAVAILABLE, reason.to_string());
    Answer::Refused { status, reason }.to_bytes()
}

pub(crate) fn answer_hello(control: &Incoming, answer: &[u8]) -> Result<(), margay_control::Error> {
    control.answer(Ok(Reply {
        bytes: answer.to_vec(),
        fds: Vec::new(),
    }))
}

pub(crate) fn answer_and_end(control: &Incoming, answer: &[u8]) -> ! {
    end(answer_hello(control, answer).and(Err(margay_control::Error::Closed)))
}

pub(crate) fn end(Err(error): Result<Infallible, margay_control::Error>) -> ! {
    if let margay_control::Error::Closed = error {
        process::exit(0);
    }
    log::error!("ending a client: {error}");
    process::exit(1)
}
