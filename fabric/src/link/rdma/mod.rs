//! The link over InfiniBand or RoCE.
//!
//! Frames have a queue pair to themselves, so that no call waits behind a copy. Bulk data moves on
//! `lanes` more for each rail, by one-sided operations that the gateway starts. So the client's
//! host copies nothing, and a link gives none of the node's memory a remote key.
//!
//! Every client has protection domains of its own at both ends. Over the authenticated connection
//! the node offers its ports, and the client picks rails and deals two tokens for each queue pair,
//! one for each end to show as it connects.

mod carrier;
mod direct;
mod exposure;
mod rails;
mod stream;

use std::time::Instant;

use bytemuck::{Pod, Zeroable};
use margay_verbs::{Connection, Depths, Endpoint, Listener, Port, Token};
use margay_wire::codec::{Malformed, Reader, Writer};
use rustix::rand::{GetRandomFlags, getrandom};

use self::carrier::OneSided;
pub(crate) use self::direct::{Door, Doors, Pins, Reach};
use self::exposure::Registrations;
use self::rails::{Offer, Rails};
use self::stream::Messages;
use super::{GatewayEnd, LinkError, RelayEnd, SILENCE_LIMIT};
use crate::{Setup, Tuning};

impl From<margay_verbs::Error> for LinkError {
    fn from(error: margay_verbs::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

/// What binds one queue pair to the authenticated connection. Each token is good once.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Tokens {
    call: Token,
    answer: Token,
}

impl Tokens {
    fn deal() -> Result<Self, LinkError> {
        let mut tokens = Self::zeroed();
        // A request this small is never cut short.
        getrandom(bytemuck::bytes_of_mut(&mut tokens), GetRandomFlags::empty())?;
        Ok(tokens)
    }

    fn call(&self, connection: &Connection) -> Result<(), LinkError> {
        match connection.connect(&self.call, deadline())? == self.answer {
            true => Ok(()),
            false => Err(LinkError::Failed(
                "another host than the authenticated node answered over RDMA: look for two ports with one IP address".into(),
            )),
        }
    }
}

/// When a step that starts now must be over.
fn deadline() -> Instant {
    Instant::now() + SILENCE_LIMIT
}

/// The rail of each lane, in the order of connecting. Neighbours are on different rails.
fn lane_rails(rails: usize, tuning: Tuning) -> impl Iterator<Item = usize> {
    (0..rails).cycle().take(rails * tuning.lanes())
}

/// Says why this host can make no link, if it cannot.
pub(crate) fn check() -> Result<(), LinkError> {
    rails::ports().map(drop)
}

/// Makes the client's end.
pub fn connect(setup: &mut Setup, tuning: Tuning) -> Result<RelayEnd, LinkError> {
    let ports = rails::ports()?;
    let message = setup.receive()?;
    let mut reader = Reader::new(&message);
    let offers: Vec<Offer> = reader.list()?;
    reader.finish()?;
    let (ports, chosen) = rails::choose(ports, &offers, [setup.local_addr(), setup.peer_addr()])?;
    // The gateway posts all the work on the lanes.
    let depths = Depths {
        send: 1,
        receive: 0,
    };
    let rails = Rails::new(ports, tuning, depths)?;
    let resolve = |rail: usize| {
        Endpoint::resolve(rails.port(rail), offers[chosen[rail]].address(), deadline())
    };
    let stream = Messages::new(rails.port(0), resolve(0)?, tuning)?;

    let lanes = lane_rails(rails.count(), tuning).map(|rail| Ok((rail, Tokens::deal()?)));
    let (first, lanes) = (
        Tokens::deal()?,
        lanes.collect::<Result<Vec<_>, LinkError>>()?,
    );
    let mut plan = Vec::new();
    plan.put_list(&chosen);
    plan.put(first);
    lanes.iter().for_each(|&(_, tokens)| plan.put(tokens));
    setup.send(&plan)?;

    first.call(stream.connection())?;
    let mut connections = Vec::new();
    for (rail, tokens) in lanes {
        let connection = Connection::new(resolve(rail)?, rails.domain(rail), depths)?;
        tokens.call(&connection)?;
        connections.push(connection);
    }
    log::info!("RDMA to {} runs on {rails}", setup.peer_addr().ip());
    Ok(RelayEnd {
        stream: Box::new(stream),
        exposure: Box::new(Registrations::new(rails, connections)),
    })
}

/// Listens on each of the node's ports, and tells the other end where.
fn offer_ports(setup: &mut Setup) -> Result<(Vec<Port>, Vec<Listener>), LinkError> {
    let ports = rails::ports()?;
    if setup.local_addr().ip().to_canonical().is_loopback() {
        // A node that was told only of loopback must not listen on its adapters.
        return Err(LinkError::Failed(
            "RDMA does not run on loopback: give the node's --listen and the client an address of the node's network".into(),
        ));
    }
    let listeners = ports
        .iter()
        .map(Listener::new)
        .collect::<Result<Vec<_>, _>>()?;
    let mut message = Vec::new();
    message.put_list(&Offer::all(&ports, &listeners));
    setup.send(&message)?;
    Ok((ports, listeners))
}

/// Makes the node's end.
pub fn accept(setup: &mut Setup, tuning: Tuning) -> Result<GatewayEnd, LinkError> {
    let (ports, listeners) = offer_ports(setup)?;
    let plan = setup.receive()?;
    let mut plan = Reader::new(&plan);
    let chosen: Vec<usize> = plan.list()?;
    if !(1..=rails::MAX_RAILS).contains(&chosen.len())
        || chosen.iter().any(|&offer| offer >= ports.len())
    {
        return Err(Malformed::Impossible("choice of rails").into());
    }
    let depths = OneSided::depths(tuning);
    let rails = Rails::new(
        chosen.iter().map(|&offer| ports[offer].clone()).collect(),
        tuning,
        depths,
    )?;
    let mut next_caller = |rail: usize| -> Result<_, LinkError> {
        let tokens: Tokens = plan.get()?;
        Ok((
            listeners[chosen[rail]].await_caller(&tokens.call, deadline())?,
            tokens.answer,
        ))
    };

    let (endpoint, answer) = next_caller(0)?;
    let stream = Messages::new(rails.port(0), endpoint, tuning)?;
    stream.connection().accept(&answer, deadline())?;
    let mut lanes = Vec::new();
    for rail in lane_rails(rails.count(), tuning) {
        let (endpoint, answer) = next_caller(rail)?;
        let connection = Connection::new(endpoint, rails.domain(rail), depths)?;
        connection.accept(&answer, deadline())?;
        lanes.push((rail, connection));
    }
    plan.finish()?;
    Ok(GatewayEnd {
        stream: Box::new(stream),
        carrier: Box::new(OneSided::new(rails, lanes, depths, setup.peer_addr().ip())?),
    })
}
