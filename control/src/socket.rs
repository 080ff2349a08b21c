//! Unix sockets that carry whole messages and file descriptors.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use margay_wire::codec::Malformed;
use rustix::io::retry_on_intr;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
};
use rustix::net::{
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::Error;

pub(crate) const MAX_MESSAGE_LEN: usize = 32 << 10;
const MAX_FDS: usize = 3;
type Ancillary = [MaybeUninit<u8>; rustix::cmsg_space!(ScmRights(MAX_FDS))];

fn unconnected() -> io::Result<OwnedFd> {
    Ok(net::socket_with(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC,
        None,
    )?)
}

/// One end of a connection.
#[derive(Debug)]
pub struct Socket(OwnedFd);

impl Socket {
    /// Both ends of a new connection.
    pub fn pair() -> io::Result<(Self, Self)> {
        let (a, b) = net::socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        Ok((Self(a), Self(b)))
    }

    /// Connects to a [`Listener`].
    pub fn connect(path: &Path) -> io::Result<Self> {
        let (socket, address) = (unconnected()?, SocketAddrUnix::new(path)?);
        retry_on_intr(|| net::connect(&socket, &address))?;
        Ok(Self(socket))
    }

    /// Sends one message of at most 32 KiB, with at most two descriptors.
    pub fn send(&self, message: &[u8], fds: &[BorrowedFd<'_>]) -> Result<(), Error> {
        let mut space: Ancillary = [MaybeUninit::uninit(); _];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        let fits = fds.is_empty() || ancillary.push(SendAncillaryMessage::ScmRights(fds));
        if !fits || message.len() > MAX_MESSAGE_LEN {
            return Err(Malformed::TooLong.into());
        }
        retry_on_intr(|| {
            net::sendmsg(
                &self.0,
                &[IoSlice::new(message)],
                &mut ancillary,
                SendFlags::NOSIGNAL,
            )
        })?;
        Ok(())
    }

    /// Waits for one message, and returns it with its descriptors.
    pub fn receive(&self) -> Result<(Vec<u8>, Vec<OwnedFd>), Error> {
        let mut message = vec![0; MAX_MESSAGE_LEN];
        let mut space: Ancillary = [MaybeUninit::uninit(); _];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let mut buffers = [IoSliceMut::new(&mut message)];
        let received = retry_on_intr(|| {
            net::recvmsg(
                &self.0,
                &mut buffers,
                &mut ancillary,
                RecvFlags::CMSG_CLOEXEC,
            )
        })?;
        let mut fds = Vec::new();
        for item in ancillary.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = item {
                fds.extend(rights);
            }
        }
        if received.bytes == 0 {
            return Err(Error::Closed);
        }
        if received.flags.contains(ReturnFlags::TRUNC) {
            return Err(Malformed::TooLong.into());
        }
        if received.flags.contains(ReturnFlags::CTRUNC) {
            return Err(rustix::io::Errno::MFILE.into());
        }
        message.truncate(received.bytes);
        Ok((message, fds))
    }
}

impl From<OwnedFd> for Socket {
    fn from(fd: OwnedFd) -> Self {
        Self(fd)
    }
}

impl From<Socket> for OwnedFd {
    fn from(socket: Socket) -> Self {
        socket.0
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Where clients outside a VM connect.
#[derive(Debug)]
pub struct Listener(OwnedFd);

impl Listener {
    /// Listens at `path`, which must not exist.
    pub fn bind(path: &Path) -> io::Result<Self> {
        let socket = unconnected()?;
        net::bind(&socket, &SocketAddrUnix::new(path)?)?;
        net::listen(&socket, 128)?;
        Ok(Self(socket))
    }

    /// Waits for a client.
    pub fn accept(&self) -> io::Result<Socket> {
        Ok(Socket(retry_on_intr(|| {
            net::accept_with(&self.0, SocketFlags::CLOEXEC)
        })?))
    }
}

impl From<OwnedFd> for Listener {
    fn from(listening: OwnedFd) -> Self {
        Self(listening)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
