//! Where a node meets remote clients: it authenticates them, admits them, and gives each a gateway.

use std::collections::{BTreeMap, HashMap};
use std::error::Error;
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::str::FromStr;
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{io, thread};

use margay_control::Control;
use margay_node::{Applicant, Choice, Node, Origin, Tenant, Throttle, Wish, Worker};
use margay_wire::codec::Message;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags};

use crate::far::Host;
use crate::far::ferry::Berth;
use crate::gateway::{self, Exports};
use crate::keys::{Name, NodeKeys};
use crate::link::{self, LinkError, TcpTerms};
use crate::opening::{Channel, Offer, Opening, RemoteDevice, TenantId};
use crate::setup::Setup;
use crate::spec::host_and_port;
use crate::{DEFAULT_PORT, Transport};

/// The most connections that have yet to authenticate. One more ends the oldest, so that those who
/// connect and say nothing can neither use the node's threads up nor keep its clients out.
const MAX_STRANGERS: usize = 256;
/// How long to wait for descriptors or threads to come free.
const BACK_OFF: Duration = Duration::from_millis(100);
/// How long a client's farewell waits for its worker to die.
const DEATH_LIMIT: Duration = Duration::from_secs(1);

/// Where to listen: `HOST[:PORT]`, or `:PORT` for loopback. Port 0 is any that is free.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListenAddress(String, u16);

/// Why a node cannot listen.
#[derive(Debug, thiserror::Error)]
pub enum ListenError {
    /// The text is no [`ListenAddress`].
    #[error(
        "{0:?} is no address to listen at: write HOST[:PORT], [IPV6][:PORT], or :PORT for loopback"
    )]
    Address(String),
    /// The system refused.
    #[error(
        "cannot listen at {0}, port {1}: {2}; give --listen an address of this host's, and a free port"
    )]
    Bind(String, u16, io::Error),
}

impl Default for ListenAddress {
    fn default() -> Self {
        Self(Ipv4Addr::LOCALHOST.to_string(), DEFAULT_PORT)
    }
}

impl FromStr for ListenAddress {
    type Err = ListenError;

    fn from_str(text: &str) -> Result<Self, ListenError> {
        let address = match text.strip_prefix(':').unwrap_or(text).parse() {
            Ok(port) => Some((Self::default().0, port)),
            Err(_) => host_and_port(text),
        };
        let (host, port) = address.ok_or_else(|| ListenError::Address(text.to_owned()))?;
        Ok(Self(host, port))
    }
}

/// Serves remote clients on threads of their own for as long as the process lives, and returns the
/// address at which it listens.
///
/// Unless `is_encrypted`, TCP links go on in the clear once both ends have authenticated.
pub fn listen(
    node: Node,
    ListenAddress(host, port): &ListenAddress,
    keys: NodeKeys,
    is_encrypted: bool,
) -> Result<SocketAddr, ListenError> {
    let server = Arc::new(Server {
        node,
        far: Host::new(keys.clone(), is_encrypted),
        keys,
        tcp: TcpTerms::new(is_encrypted),
        strangers: Mutex::default(),
        groups: Mutex::default(),
        complaints: Mutex::default(),
    });
    let start = || {
        let socket = bind((&**host, *port))?;
        let address = socket.local_addr()?;
        let acceptor = thread::Builder::new().name("listener".to_owned());
        acceptor.spawn(move || server.accept_all(&socket))?;
        Ok(address)
    };
    start().map_err(|error| ListenError::Bind(host.clone(), *port, error))
}

fn bind(address: impl ToSocketAddrs) -> io::Result<TcpListener> {
    let socket = TcpListener::bind(address)?;
    // A job's processes all connect at once. The kernel lowers this to its own limit.
    rustix::net::listen(&socket, 4096)?;
    Ok(socket)
}

/// The remote clients that may share memory.
struct Group {
    tenant: Tenant,
    exports: Exports,
}

/// A credential's name, the id that its holder made up, and the GPUs that it asked for.
type GroupKey = (Name, TenantId, Vec<String>);

struct Server {
    node: Node,
    keys: NodeKeys,
    tcp: TcpTerms,
    far: Arc<Host>,
    /// The connections that have yet to authenticate, by age.
    strangers: Mutex<BTreeMap<u64, TcpStream>>,
    groups: Mutex<HashMap<GroupKey, Weak<Group>>>,
    complaints: Mutex<Throttle>,
}

impl Server {
    fn accept_all(self: Arc<Self>, listener: &TcpListener) {
        for number in 0.. {
            if let Err(error) = self.accept(listener, number) {
                self.strangers.lock().remove(&number);
                self.complain(format_args!("cannot accept a connection: {error}"));
                thread::sleep(BACK_OFF);
            }
        }
    }

    fn accept(self: &Arc<Self>, listener: &TcpListener, number: u64) -> io::Result<()> {
        let (socket, peer) = listener.accept()?;
        let mut strangers = self.strangers.lock();
        if strangers.len() >= MAX_STRANGERS
            && let Some((_, oldest)) = strangers.pop_first()
        {
            let _ = oldest.shutdown(Shutdown::Both);
        }
        strangers.insert(number, socket.try_clone()?);
        drop(strangers);
        let server = Arc::clone(self);
        let gateway = thread::Builder::new().name("gateway".to_owned());
        gateway.spawn(move || {
            let met = server.meet(socket);
            server.strangers.lock().remove(&number);
            if let Err(error) = met.and_then(|(setup, opening)| server.serve(setup, &opening)) {
                server.complain(format_args!("refused {peer}: {error}"));
            }
        })?;
        Ok(())
    }

    fn complain(&self, line: std::fmt::Arguments<'_>) {
        if let Some(line) = self.complaints.lock().pass(line) {
            log::warn!("{line}");
        }
    }

    fn meet(&self, socket: TcpStream) -> Result<(Setup, Vec<u8>), LinkError> {
        let mut setup = Setup::accept(socket, &self.keys)?;
        let opening = setup.receive()?;
        Ok((setup, opening))
    }

    fn serve(&self, mut setup: Setup, opening: &[u8]) -> Result<(), LinkError> {
        let (name, opening) = (setup.client_name(), Opening::parse(opening));
        if let Ok(Opening::Visit(calling)) = &opening {
            return self.far.receive(setup, name, calling);
        }
        let name = name.ok_or("that credential is a node's: give a client's");
        let name = setup.or_refuse(name)?;
        match setup.or_refuse(opening)? {
            Opening::Survey => {
                let applicant = self.applicant(&name, Transport::Tcp, setup.peer_addr());
                let gpus = setup.or_refuse(self.node.offer(&applicant))?;
                let devices = gpus.into_iter().map(|gpu| RemoteDevice {
                    uuid: gpu.uuid,
                    name: gpu.name,
                });
                setup.send(&Offer(devices.collect()).to_bytes())
            }
            Opening::Open(channel) => self.open(setup, &name, &channel),
            Opening::Join(token) => self.tcp.join(name, token, setup),
            Opening::Hold(petition) => crate::hold::serve(&self.node, setup, &name, petition),
            Opening::Lease(terms) => self.far.lease(setup, (&self.node, name), &terms),
            Opening::Visit(_) => unreachable!("a visit needs no client's credential"),
        }
    }

    fn applicant(&self, name: &Name, transport: Transport, peer: SocketAddr) -> Applicant {
        let transport = match transport {
            Transport::Tcp if self.tcp.is_encrypted() => "tcp+tls".to_owned(),
            other => other.to_string(),
        };
        Applicant::new(name.as_str(), Origin::Remote { transport, peer })
    }

    fn open(&self, mut setup: Setup, name: &Name, channel: &Channel) -> Result<(), LinkError> {
        let applicant = self.applicant(name, channel.transport, setup.peer_addr());
        let who = format!("{name} ({})", applicant.origin);
        let (group, worker, control) = setup.or_refuse(self.admit(applicant, name, channel))?;
        setup.send(&[])?;
        let berth = Berth {
            host: Arc::clone(&self.far),
            client: name.clone(),
            arrival: (setup.local_addr(), channel.transport),
        };
        let (mut line, carrier) = link::accept(setup, channel, name, &self.tcp)?;
        log::info!(
            "worker {} serves {who}, with {}",
            worker.id(),
            channel.tuning
        );
        let Err(error) = gateway::serve(
            (&mut line, carrier),
            (&worker, &control),
            channel.tuning.bounce(),
            (&group.exports, berth),
        );
        // A dying worker's sockets close before the node can say why it ended it.
        let mut death = [PollFd::new(&worker, PollFlags::IN)];
        let _ = link::sleep_on(&mut death, Some(DEATH_LIMIT));
        let reason = worker
            .end_reason()
            .map_or_else(|| error.to_string(), str::to_owned);
        match error {
            LinkError::Closed => log::info!("{who} has left worker {}", worker.id()),
            _ => self.complain(format_args!(
                "worker {} of {who} is over: {reason}",
                worker.id()
            )),
        }
        line.bid_farewell(&reason);
        Ok(())
    }

    fn admit(
        &self,
        mut applicant: Applicant,
        name: &Name,
        channel: &Channel,
    ) -> Result<(Arc<Group>, Worker, Control), Box<dyn Error>> {
        let loans = channel.devices.iter();
        let key = (
            name.clone(),
            channel.tenant,
            loans.clone().map(ToString::to_string).collect(),
        );
        applicant.claim = loans.clone().find_map(|loan| loan.claim);
        applicant.wishes.extend(loans.map(|loan| Wish {
            gpus: Choice::Named(loan.uuid.to_string()),
            share: loan.share,
        }));
        let mut groups = self.groups.lock();
        groups.retain(|_, group| group.strong_count() > 0);
        let group = match groups.get(&key).and_then(Weak::upgrade) {
            Some(group) => group,
            None => Arc::new(Group {
                tenant: self.node.admit(applicant)?,
                exports: Exports::default(),
            }),
        };
        groups.insert(key, Arc::downgrade(&group));
        drop(groups);
        let (worker, control) = group.tenant.start_worker()?;
        Ok((group, worker, control))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_without_a_host_is_loopback() {
        let parse = |text: &str| text.parse().map(|ListenAddress(host, port)| (host, port));
        for (text, host, port) in [
            (":0", "127.0.0.1", 0),
            ("9000", "127.0.0.1", 9000),
            ("0.0.0.0", "0.0.0.0", DEFAULT_PORT),
            ("[::]:1", "::", 1),
        ] {
            assert_eq!(parse(text).unwrap(), (host.to_owned(), port));
        }
        for text in ["", ":", ":99999", "99999", "tcp://a", "a:b"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
