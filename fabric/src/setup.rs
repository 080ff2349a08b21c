//! A connection while it is being set up: mutual TLS, then whole messages, each with a deadline.

use std::io::{self, Read};
use std::net::{Shutdown, SocketAddr, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use margay_wire::codec::{Malformed, Reader, Writer};
use rustix::event::{PollFd, PollFlags};
use rustix::net::sockopt;
use rustls::pki_types::ServerName;
use rustls::{ClientConnection, Connection, ServerConnection};

use crate::keys::{Keys, NODE_DOMAIN, Name, NodeKeys};
use crate::line::HEARTBEAT;
use crate::link::{LinkError, SILENCE_LIMIT, Wire, sleep_on};

/// The longest message.
const MAX_MESSAGE_LEN: usize = 64 << 10;
/// How long a last word is given to arrive, before closing could make the other end discard it.
const LINGER: Duration = Duration::from_secs(1);

/// A connection whose ends have authenticated each other. Its methods block.
#[derive(Debug)]
pub struct Setup {
    socket: TcpStream,
    tls: Connection,
    local: SocketAddr,
    peer: SocketAddr,
}

impl Setup {
    /// Connects to the first of the addresses that answers.
    pub fn connect(node: impl ToSocketAddrs, keys: &Keys) -> Result<Self, LinkError> {
        let addresses: Vec<_> = node.to_socket_addrs().map_err(LinkError::Io)?.collect();
        let share = SILENCE_LIMIT / u32::try_from(addresses.len().max(1)).unwrap_or(u32::MAX);
        let mut socket = Err(io::ErrorKind::AddrNotAvailable.into());
        for address in &addresses {
            socket = socket.or_else(|_| TcpStream::connect_timeout(address, share));
        }
        let name = ServerName::try_from(NODE_DOMAIN).expect("the name is valid");
        let tls = ClientConnection::new(keys.config(), name)?;
        Self::shake_hands(socket.map_err(LinkError::Io)?, tls.into())
    }

    /// Takes a connection that a listener has accepted.
    pub fn accept(socket: TcpStream, keys: &NodeKeys) -> Result<Self, LinkError> {
        Self::shake_hands(socket, ServerConnection::new(keys.config())?.into())
    }

    fn shake_hands(socket: TcpStream, tls: Connection) -> Result<Self, LinkError> {
        socket.set_nonblocking(true)?;
        socket.set_nodelay(true)?;
        // Heartbeats stop while a client is paused, and then only the kernel can find a cut.
        sockopt::set_socket_keepalive(&socket, true)?;
        sockopt::set_tcp_keepidle(&socket, HEARTBEAT)?;
        sockopt::set_tcp_keepintvl(&socket, HEARTBEAT)?;
        let limit = u32::try_from(SILENCE_LIMIT.as_millis()).unwrap_or(u32::MAX);
        sockopt::set_tcp_user_timeout(&socket, limit)?;
        let mut setup = Self {
            local: socket.local_addr()?,
            peer: socket.peer_addr()?,
            socket,
            tls,
        };
        let deadline = setup.deadline();
        setup.flush(deadline)?;
        while setup.tls.is_handshaking() {
            setup.read_record(deadline)?;
            setup.flush(deadline)?;
        }
        Ok(setup)
    }

    /// When a step that starts now must be over.
    pub fn deadline(&self) -> Instant {
        Instant::now() + SILENCE_LIMIT
    }

    /// This end's address.
    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }

    /// The other end's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.peer
    }

    /// The socket underneath.
    pub(crate) fn socket(&self) -> &TcpStream {
        &self.socket
    }

    /// The name in the other end's credential, if that is a client's.
    pub fn client_name(&self) -> Option<Name> {
        Name::of_client(self.tls.peer_certificates()?.first()?)
    }

    /// Sends a message.
    pub fn send(&mut self, message: &[u8]) -> Result<(), LinkError> {
        self.send_marked(true, message)
    }

    /// Passes an outcome through. If it is an error, the other end's [`receive`](Self::receive)
    /// fails with its text, and the connection is over.
    pub fn or_refuse<T>(&mut self, outcome: Result<T, impl ToString>) -> Result<T, LinkError> {
        outcome.map_err(|error| {
            let reason = error.to_string();
            // If it cannot be said, the other end has gone, or learns from the hang-up.
            let _ = self.send_marked(false, reason.as_bytes());
            self.hang_up();
            LinkError::Failed(reason)
        })
    }

    fn send_marked(&mut self, is_accepted: bool, message: &[u8]) -> Result<(), LinkError> {
        if message.len() > MAX_MESSAGE_LEN {
            return Err(Malformed::TooLong.into());
        }
        let mut bytes = Vec::new();
        bytes.put_flag(is_accepted);
        bytes.put_list(message);
        let (mut rest, deadline) = (&bytes[..], self.deadline());
        while !rest.is_empty() {
            rest = &rest[io::Write::write(&mut self.tls.writer(), rest)?..];
            self.flush(deadline)?;
        }
        Ok(())
    }

    /// Waits for a message.
    pub fn receive(&mut self) -> Result<Vec<u8>, LinkError> {
        let (mut head, deadline) = ([0; 1 + size_of::<usize>()], self.deadline());
        self.read_plaintext(&mut head, deadline)?;
        let mut head = Reader::new(&head);
        let (is_accepted, len) = (head.flag()?, head.get()?);
        if len > MAX_MESSAGE_LEN {
            return Err(Malformed::TooLong.into());
        }
        let mut message = vec![0; len];
        self.read_plaintext(&mut message, deadline)?;
        match is_accepted {
            true => Ok(message),
            false => Err(LinkError::Failed(String::from_utf8_lossy(&message).into())),
        }
    }

    /// Ends the setting up. Both ends must agree on whether the rest is encrypted, and the message
    /// that either sent last must have been the last that the other waits for.
    pub fn into_wire(self, is_encrypted: bool) -> Wire {
        Wire::new(self.socket, is_encrypted.then_some(self.tls))
    }

    /// Ends the setting up, for a link that keeps the connection only to see it fail.
    pub(crate) fn into_socket(self) -> TcpStream {
        self.socket
    }

    fn read_plaintext(&mut self, mut rest: &mut [u8], deadline: Instant) -> Result<(), LinkError> {
        while !rest.is_empty() {
            match self.tls.reader().read(rest) {
                Ok(0) => return Err(LinkError::Closed),
                Ok(len) => rest = &mut rest[len..],
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.read_record(deadline)?;
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// Reads one record and no further, since what follows the last one may not be TLS.
    fn read_record(&mut self, deadline: Instant) -> Result<(), LinkError> {
        // RFC 8446, 5.1: a content type, a version, and a length.
        let mut head = [0; 5];
        self.read_exact(&mut head, deadline)?;
        let [20..=23, _, _, high, low] = head else {
            return Err(Malformed::Impossible("TLS record").into());
        };
        let mut record = head.to_vec();
        record.resize(head.len() + usize::from(u16::from_be_bytes([high, low])), 0);
        self.read_exact(&mut record[head.len()..], deadline)?;
        let mut rest = &record[..];
        while !rest.is_empty() {
            if self.tls.read_tls(&mut rest)? == 0 {
                return Err(LinkError::Closed);
            }
            if let Err(error) = self.tls.process_new_packets() {
                // The alert tells the other end what was wrong with it.
                let _ = self.flush(deadline);
                self.hang_up();
                return Err(error.into());
            }
        }
        Ok(())
    }

    fn read_exact(&mut self, mut rest: &mut [u8], deadline: Instant) -> Result<(), LinkError> {
        while !rest.is_empty() {
            self.wait(PollFlags::IN, deadline)?;
            match self.socket.read(rest) {
                Ok(0) => return Err(LinkError::Closed),
                Ok(len) => rest = &mut rest[len..],
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    fn flush(&mut self, deadline: Instant) -> Result<(), LinkError> {
        while self.tls.wants_write() {
            match self.tls.write_tls(&mut self.socket) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.wait(PollFlags::OUT, deadline)?;
                }
                outcome => drop(outcome?),
            }
        }
        Ok(())
    }

    fn wait(&self, flags: PollFlags, deadline: Instant) -> Result<(), LinkError> {
        let left = deadline.checked_duration_since(Instant::now());
        let left = left.ok_or(LinkError::Silent)?;
        Ok(sleep_on(
            &mut [PollFd::new(&self.socket, flags)],
            Some(left),
        )?)
    }

    fn hang_up(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Write);
        let deadline = Instant::now() + LINGER;
        while self.read_exact(&mut [0; 1024], deadline).is_ok() {}
    }
}
