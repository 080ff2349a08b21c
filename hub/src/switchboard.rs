//! Passes a client's control requests on to the members of its crew.

use std::fmt::Display;
use std::os::fd::AsFd;

use margay_abi::{Status, Uuid, visible_devices};
use margay_control::{Control, Error, Incoming, Reply, Request, Socket};
use margay_wire::codec::{Malformed, Message, Reader};
use margay_wire::handshake::{Answer, Hello};
use margay_wire::sites::{Distance, Roster, Seat, Site};
use margay_wire::window::{Window, holds};
use rustix::event::{PollFd, PollFlags, poll};

/// A worker, a relay or a steward.
pub struct Member {
    pub control: Control,
    pub distance: Distance,
}

/// Serves a client until it or a member hangs up. Returning ends them all.
pub fn serve(client: Socket, members: &[Member], devices: &[(usize, Uuid)]) {
    let client = Incoming::new(client);
    let run = || {
        let Request::Hello(hello) = next(&client, members)? else {
            return Err(Malformed::Impossible("first request").into());
        };
        match Switchboard::open(&hello, members, devices) {
            Ok((switchboard, roster)) => {
                client.answer(Ok(bytes(
                    [Answer::Welcome.to_bytes(), roster.to_bytes()].concat(),
                )))?;
                switchboard.run(&client, members)
            }
            Err(refusal) => client.answer(Ok(bytes(refusal.to_bytes()))),
        }
    };
    match run() {
        Ok(()) | Err(Error::Closed) => {}
        Err(error) => log::error!("ending a client: {error}"),
    }
}

fn refusal(status: Status, reason: impl Display) -> Answer {
    let reason = reason.to_string();
    Answer::Refused { status, reason }
}

fn bytes(bytes: Vec<u8>) -> Reply {
    let fds = Vec::new();
    Reply { bytes, fds }
}

fn next(client: &Incoming, members: &[Member]) -> Result<Request, Error> {
    // A hang-up is reported whatever is asked for.
    let mut watched: Vec<_> = (members.iter())
        .map(|member| PollFd::new(&member.control, PollFlags::empty()))
        .chain([PollFd::new(client, PollFlags::IN)])
        .collect();
    rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
    match watched[..members.len()]
        .iter()
        .all(|fd| fd.revents().is_empty())
    {
        true => client.next(),
        false => Err(Error::Closed),
    }
}

/// The members that have a GPU which the client wants to see.
struct Switchboard<'a> {
    window: Window,
    sites: Vec<(Seat, &'a Member)>,
}

impl<'a> Switchboard<'a> {
    /// Greets the members, each with its seat and its share of `CUDA_VISIBLE_DEVICES`.
    fn open(
        hello: &[u8],
        members: &'a [Member],
        devices: &[(usize, Uuid)],
    ) -> Result<(Self, Roster), Answer> {
        let mismatch = |reason: &dyn Display| refusal(Status::SYSTEM_DRIVER_MISMATCH, reason);
        let hello = Hello::parse(hello).map_err(|error| mismatch(&error))?;
        hello.seat.ok_or_else(|| {
            mismatch(&"these libraries are too old to use remote GPUs: install the host's release of Margay")
        })?;
        let uuids: Vec<_> = devices.iter().map(|&(_, uuid)| uuid).collect();
        let visible = visible_devices::select(hello.visible_devices.as_deref(), &uuids);
        let owners = || visible.iter().map(|&device| devices[device].0);
        // With nothing visible, the first member's driver gives the native error.
        let is_wanted = |&member: &usize| {
            let is_steward = members[member].distance == Distance::STEWARD;
            owners().any(|owner| owner == member)
                || (visible.is_empty() && member == 0)
                || (is_steward && hello.features & Hello::STEWARD != 0)
        };
        let wanted: Vec<_> = (0..members.len()).filter(is_wanted).collect();
        let seated: Vec<_> = Seat::all(wanted.len()).zip(wanted).collect();

        let mut ferry = None;
        for &(seat, member) in &seated {
            let is_own = |&device: &usize| devices[device].0 == member;
            let own_ordinal = |device| (0..device).filter(is_own).count().to_string();
            let own: Vec<_> = visible
                .iter()
                .copied()
                .filter(is_own)
                .map(own_ordinal)
                .collect();
            let Member { control, distance } = &members[member];
            let is_local = *distance == Distance::LOCAL;
            let takes_ferry = members[member].greet(&Hello {
                visible_devices: Some(own.join(",")),
                seat: Some(seat),
                features: if is_local { Hello::FERRY } else { 0 },
                ..hello.clone()
            })?;
            match (*distance, ferry) {
                (Distance::LOCAL, _) if takes_ferry => ferry = Some(control),
                (Distance::STEWARD, Some(worker)) => join(worker, control).map_err(unanswered)?,
                _ => {}
            }
        }
        let site_of = |owner| seated.iter().find(|&&(_, member)| member == owner);
        let roster = Roster {
            sites: seated
                .iter()
                .map(|&(_, member)| members[member].distance)
                .collect(),
            devices: owners()
                .filter_map(site_of)
                .map(|(seat, _)| seat.site())
                .collect(),
        };
        let sites = seated
            .into_iter()
            .map(|(seat, member)| (seat, &members[member]));
        let (window, sites) = (hello.window, sites.collect());
        Ok((Self { window, sites }, roster))
    }

    fn run(&self, client: &Incoming, members: &[Member]) -> Result<(), Error> {
        loop {
            client.answer(match self.pass_on(next(client, members)?) {
                Ok(reply) => Ok(reply),
                Err(Error::Refused(reason)) => Err(reason),
                Err(error) => return Err(error),
            })?;
        }
    }

    /// The members that map the memory at an address: one if it is private, and otherwise all.
    fn mapping(&self, address: u64) -> impl Iterator<Item = &Control> {
        let maps = move |(seat, _): &&(Seat, _)| {
            let areas = [self.window.common(*seat), self.window.private(*seat)];
            areas.iter().any(|area| holds(area, address, 1))
        };
        self.sites
            .iter()
            .filter(maps)
            .map(|(_, member)| &member.control)
    }

    fn pass_on(&self, request: Request) -> Result<Reply, Error> {
        let refuse = |reason: &str| Error::Refused(reason.to_owned());
        let mut reply = Reply::default();
        match request {
            Request::Map { address, .. } | Request::Unmap { address, .. }
                if self.mapping(address).next().is_none() =>
            {
                return Err(refuse("the range is not in the window's host part"));
            }
            Request::Map {
                address,
                file,
                extents,
            } => (self.mapping(address))
                .try_for_each(|member| member.map(address, file.as_fd(), &extents))?,
            Request::Unmap { address, len } => {
                (self.mapping(address)).try_for_each(|member| member.unmap(address, len))?
            }
            Request::OpenQueue { address } => {
                let [member] = self.mapping(address).collect::<Vec<_>>()[..] else {
                    return Err(refuse("a queue must lie in one site's private memory"));
                };
                let bells = member.open_queue(address)?;
                reply.fds = vec![bells.doorbell.into(), bells.wakeup.into()];
            }
            Request::Export { ticket } => {
                let site = self.sites.get(Site::of(ticket).index());
                let (_, member) = site.ok_or_else(|| refuse("the ticket is of no site"))?;
                reply
                    .fds
                    .push(member.control.export(Site::FIRST.mark(ticket))?);
            }
            Request::Import(fd) => {
                // A relay knows its own descriptors, while a worker takes any and leaves it to its driver.
                let mut sites = self.sites.clone();
                sites.sort_by_key(|(_, member)| member.distance == Distance::LOCAL);
                let offer = |(seat, member): &(Seat, &Member)| {
                    Some(seat.site().mark(member.control.import(fd.as_fd()).ok()?))
                };
                let ticket = sites.iter().find_map(offer);
                let ticket = ticket.ok_or_else(|| refuse("no node knows the descriptor"))?;
                reply.bytes = ticket.to_le_bytes().into();
            }
            _ => return Err(Malformed::Impossible("request").into()),
        }
        Ok(reply)
    }
}

impl Member {
    /// Returns whether it can take the ferry that the hello offers.
    fn greet(&self, hello: &Hello) -> Result<bool, Answer> {
        let answer = self.control.hello(&hello.to_bytes()).map_err(unanswered)?;
        let mut reader = Reader::new(&answer);
        match Answer::decode(&mut reader).map_err(unanswered)? {
            Answer::Welcome => Ok(reader.remaining() > 0),
            refusal => Err(refusal),
        }
    }
}

fn unanswered(error: impl Display) -> Answer {
    refusal(
        Status::SYSTEM_NOT_READY,
        format_args!("a node did not answer ({error}): see Margay's log on the host"),
    )
}

/// Makes a steward the ferry of the worker on this host.
fn join(worker: &Control, steward: &Control) -> Result<(), Error> {
    let (near, far) = Socket::pair()?;
    worker.open_ferry(&near)?;
    steward.open_ferry(&far)
}
