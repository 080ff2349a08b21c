//! A TCP connection after its setting up, with or without TLS.

use std::io::{self, BufReader, Read, Write};
use std::net::TcpStream;

use rustix::event::{PollFd, PollFlags};
use rustls::Connection;

use super::{LinkError, Stream, sleep_on};

/// How much ciphertext goes through one system call. rustls alone would read 4 KiB at a time.
const BATCH_LEN: usize = 128 << 10;

/// A non-blocking TCP connection, with or without TLS.
#[derive(Debug)]
pub struct Wire {
    socket: BufReader<TcpStream>,
    tls: Option<Connection>,
}

/// `None` if the socket is not ready.
fn unless_blocked(outcome: io::Result<usize>) -> Result<Option<usize>, LinkError> {
    use io::ErrorKind::{Interrupted, WouldBlock};
    match outcome {
        Ok(0) => Err(LinkError::Closed),
        Ok(len) => Ok(Some(len)),
        Err(error) if matches!(error.kind(), WouldBlock | Interrupted) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// Sends what has been encrypted, and returns whether that was all of it.
fn flush(tls: &mut Connection, socket: &mut TcpStream) -> Result<bool, LinkError> {
    while tls.wants_write() && unless_blocked(tls.write_tls(socket))?.is_some() {}
    Ok(!tls.wants_write())
}

impl Wire {
    pub(crate) fn new(socket: TcpStream, mut tls: Option<Connection>) -> Self {
        if let Some(tls) = &mut tls {
            tls.set_buffer_limit(Some(BATCH_LEN));
        }
        let capacity = if tls.is_some() { BATCH_LEN } else { 0 };
        Self {
            socket: BufReader::with_capacity(capacity, socket),
            tls,
        }
    }

    /// The socket underneath.
    pub fn socket(&self) -> &TcpStream {
        self.socket.get_ref()
    }

    /// Blocks until the kernel has taken all of the bytes.
    pub fn send_all(&mut self, mut rest: &[u8]) -> Result<(), LinkError> {
        loop {
            let len = self.send(rest)?;
            rest = &rest[len..];
            if rest.is_empty() && !self.tls.as_ref().is_some_and(|tls| tls.wants_write()) {
                return Ok(());
            }
            if len == 0 {
                sleep_on(&mut [PollFd::new(self.socket(), PollFlags::OUT)], None)?;
            }
        }
    }

    /// Blocks until `buffer` is full.
    pub fn receive_all(&mut self, mut buffer: &mut [u8]) -> Result<(), LinkError> {
        while !buffer.is_empty() {
            let len = self.receive(buffer)?;
            buffer = &mut buffer[len..];
            if len == 0
                && let Some(socket) = self.arm(false)?
            {
                sleep_on(&mut [socket], None)?;
            }
        }
        Ok(())
    }
}

impl Stream for Wire {
    fn send(&mut self, bytes: &[u8]) -> Result<usize, LinkError> {
        let socket = self.socket.get_mut();
        match &mut self.tls {
            None if bytes.is_empty() => Ok(0),
            None => Ok(unless_blocked(socket.write(bytes))?.unwrap_or(0)),
            Some(tls) => {
                if !flush(tls, socket)? {
                    return Ok(0);
                }
                let len = tls.writer().write(bytes)?;
                flush(tls, socket)?;
                Ok(len)
            }
        }
    }

    fn receive(&mut self, buffer: &mut [u8]) -> Result<usize, LinkError> {
        let Some(tls) = &mut self.tls else {
            return Ok(unless_blocked(self.socket.get_mut().read(buffer))?.unwrap_or(0));
        };
        loop {
            if let Some(len) = unless_blocked(tls.reader().read(buffer))? {
                return Ok(len);
            }
            if unless_blocked(tls.read_tls(&mut self.socket))?.is_none() {
                flush(tls, self.socket.get_mut())?;
                return Ok(0);
            }
            tls.process_new_packets()?;
        }
    }

    fn arm(&mut self, mut wants_room: bool) -> Result<Option<PollFd<'_>>, LinkError> {
        if let Some(tls) = &mut self.tls {
            if !tls.wants_read() || !self.socket.buffer().is_empty() {
                return Ok(None);
            }
            wants_room |= !flush(tls, self.socket.get_mut())?;
        }
        let mut flags = PollFlags::IN;
        flags.set(PollFlags::OUT, wants_room);
        Ok(Some(PollFd::new(self.socket(), flags)))
    }
}
