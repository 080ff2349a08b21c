//! Serves the control sockets: the client's, which sets its channel up, and the node's.

use std::collections::BTreeMap;
use std::error::Error;
use std::os::fd::AsFd;
use std::{env, thread};

use margay_abi::{Context, Status, visible_devices};
use margay_control::{Incoming, Reply, Request, Socket};
use margay_ledger::Terms;
use margay_wire::codec::Message;
use margay_wire::handshake::{Answer, Hello};
use margay_wire::sites::Seat;
use rustix::event::{PollFd, PollFlags, poll};

use crate::account::{self, Account};
use crate::client::Client;
use crate::lane::{self, LaneHandle};
use crate::remote::{Carrier, Ferry, Shelf};
use crate::{Config, abandon, driver, exit, output, space};

/// The most threads with which a client may call CUDA at once.
const MAX_QUEUES: usize = 1024;

/// Serves one client until it or the node hangs up. Call it before starting any thread.
pub fn serve(config: &Config, control: Socket, supervision: Socket) -> ! {
    let terms = or_end(Terms::receive(&supervision));
    // SAFETY: this is still the process's only thread.
    unsafe { account::offer_books(&terms) };
    let (control, supervision) = (Incoming::new(control), Incoming::new(supervision));
    let client = await_hello(config, &terms, &control, &supervision);
    let supervisor = thread::Builder::new()
        .name("supervision".to_owned())
        .spawn(move || {
            loop {
                supervise(Some(client), &supervision);
            }
        });
    if let Err(error) = supervisor {
        abandon(error);
    }
    let mut lanes = BTreeMap::new();
    loop {
        let outcome = carry_out(client, &mut lanes, or_end(control.next()));
        or_end(control.answer(outcome.map_err(|error| error.to_string())));
    }
}

fn or_end<T>(outcome: Result<T, margay_control::Error>) -> T {
    match outcome {
        Ok(value) => value,
        Err(margay_control::Error::Closed) => exit(0),
        Err(error) => abandon(error),
    }
}

fn await_hello(
    config: &Config,
    terms: &Terms,
    control: &Incoming,
    supervision: &Incoming,
) -> &'static Client {
    loop {
        let mut sockets = [
            PollFd::new(control, PollFlags::IN),
            PollFd::new(supervision, PollFlags::IN),
        ];
        or_end(rustix::io::retry_on_intr(|| poll(&mut sockets, None)).map_err(Into::into));
        if !sockets[0].revents().is_empty() {
            break;
        }
        supervise(None, supervision);
    }
    let Request::Hello(hello) = or_end(control.next()) else {
        abandon("it did not begin with a hello");
    };
    let is_offered_ferry = Hello::parse(&hello).is_ok_and(|it| it.features & Hello::FERRY != 0);
    let answer = |answer: Answer| {
        or_end(control.answer(Ok(Reply {
            bytes: [answer.to_bytes(), vec![1; is_offered_ferry.into()]].concat(),
            fds: Vec::new(),
        })))
    };
    match admit(config, terms, &hello) {
        Ok(client) => {
            answer(Answer::Welcome);
            Box::leak(Box::new(client))
        }
        Err((status, reason)) => {
            answer(Answer::Refused { status, reason });
            exit(0)
        }
    }
}

fn admit(config: &Config, terms: &Terms, hello: &[u8]) -> Result<Client, (Status, String)> {
    let hello =
        Hello::parse(hello).map_err(|error| (Status::SYSTEM_DRIVER_MISMATCH, error.to_string()))?;
    let visible = visible_devices::select(hello.visible_devices.as_deref(), &config.devices);
    let account = Account::new(terms, visible.iter().map(|&index| config.devices[index]));
    account.introduce(hello.process);
    let visible: Vec<_> = visible
        .iter()
        .map(|&index| config.devices[index].to_string())
        .collect();
    // SAFETY: this is still the process's only thread.
    unsafe { env::set_var(visible_devices::VARIABLE, visible.join(",")) };
    let failed = |step, error| {
        (
            Status::OPERATING_SYSTEM,
            format!("the worker cannot {step}: {error}"),
        )
    };
    output::capture().map_err(|error| failed("capture the driver's output", error))?;
    let seat = hello.seat.unwrap_or(Seat::ALONE);
    space::confine_to(hello.window, seat)
        .map_err(|error| failed("reserve its addresses; lift the host's `ulimit -v`", error))?;
    let driver = driver::load(config.driver.as_deref())
        .map_err(|error| (Status::NO_DEVICE, format!("on the host, {error}")))?;
    let shelf = terms.shelf.as_ref().and_then(|file| file.try_clone().ok());
    Ok(Client::new(
        driver,
        hello.window,
        seat.site(),
        config,
        account,
        shelf.map(|file| Shelf::new(file.into())),
    ))
}

fn carry_out(
    client: &'static Client,
    lanes: &mut BTreeMap<u64, LaneHandle>,
    request: Request,
) -> Result<Reply, Box<dyn Error>> {
    let mut reply = Reply::default();
    match request {
        Request::Map {
            address,
            file,
            extents,
        } => {
            if client.carrier.get().is_some() {
                client.loans.take(&client.account, address, &extents)?;
            }
            client.memory.map(address, file.as_fd(), &extents)?;
        }
        Request::Unmap { address, len } => {
            // Closed first, so that no queue reads the blank pages as commands.
            lanes.retain(|&start, _| !margay_wire::queue::overlaps(start, address, len));
            let range = client.memory.unmap(address, len)?;
            client.replicas.remove(&range);
            client.loans.give_back(&range);
        }
        Request::OpenQueue { address } => {
            if lanes.len() >= MAX_QUEUES || lanes.contains_key(&address) {
                return Err(format!("at most {MAX_QUEUES} threads of a process can use CUDA at once, each with its own queue").into());
            }
            let (lane, bells) = lane::open(client, address)?;
            lanes.insert(address, lane);
            reply.fds = bells.into();
        }
        Request::Export { ticket } => reply.fds.push(client.tickets.take(ticket)?),
        Request::Import(fd) => reply.bytes = client.tickets.leave(fd)?.to_le_bytes().into(),
        Request::OpenMover {
            bounce,
            file,
            mover,
        } if client.carrier.get().is_none() => {
            let carrier = Carrier::new(bounce, &file, mover)?;
            client.carrier.get_or_init(|| carrier);
        }
        Request::OpenFerry(socket) => _ = client.ferry.get_or_init(|| Ferry::new(socket)),
        Request::Hello(_) | Request::OpenMover { .. } | Request::Quiesce | Request::Resume => {
            abandon("it made a request that is not its to make")
        }
    }
    Ok(reply)
}

/// Serves one request of the node's.
fn supervise(client: Option<&Client>, supervision: &Incoming) {
    match (or_end(supervision.next()), client) {
        (Request::Quiesce, Some(client)) => {
            client.pause.begin();
            client
                .objects
                .contexts()
                .into_iter()
                .for_each(|context| drain(client, context));
        }
        (Request::Resume, Some(client)) => client.pause.end(),
        _ => {}
    }
    or_end(supervision.answer(Ok(Reply::default())));
}

fn drain(client: &Client, context: Context) {
    // A context that fails to synchronize has faulted or is inactive, and runs nothing.
    // SAFETY: the handle is the driver's, and no call can destroy it during a pause.
    let _ = unsafe {
        client
            .driver
            .cuCtxSetCurrent(context)
            .and_then(|()| client.driver.cuCtxSynchronize())
    };
}
