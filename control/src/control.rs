//! The asking end of a control socket.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, PoisonError};

use margay_wire::codec::{Malformed, Reader, Writer};

use crate::request::code;
use crate::socket::MAX_MESSAGE_LEN;
use crate::{Bounce, Error, Extent, Mover, QueueBells, Reply, Socket};

const EXTENTS_PER_MESSAGE: usize = MAX_MESSAGE_LEN / size_of::<Extent>() - 2;

/// Steers one worker. Each method waits for the worker's answer; threads take turns.
///
/// Dropping it ends the worker. Its descriptor hangs up when the worker has ended.
#[derive(Debug)]
pub struct Control {
    socket: Socket,
    turn: Mutex<()>,
}

impl Control {
    /// Steers the worker at the other end of `socket`.
    pub fn new(socket: Socket) -> Self {
        Self {
            socket,
            turn: Mutex::new(()),
        }
    }

    /// Passes on a client's hello, and returns the worker's answer. It comes before all else.
    pub fn hello(&self, hello: &[u8]) -> Result<Vec<u8>, Error> {
        Ok(self
            .ask(code::HELLO, &[], |message| message.put_list(hello))?
            .bytes)
    }

    /// Maps extents of `file` back to back from `address`, in the host part of the client's window.
    ///
    /// After a refusal some may be mapped: [`unmap`](Self::unmap) the whole range.
    pub fn map(
        &self,
        mut address: u64,
        file: BorrowedFd<'_>,
        extents: &[Extent],
    ) -> Result<(), Error> {
        for batch in extents.chunks(EXTENTS_PER_MESSAGE) {
            self.ask(code::MAP, &[file], |message| {
                message.put(address);
                message.put_list(batch);
            })?;
            address = batch
                .iter()
                .fold(address, |end, extent| end.saturating_add(extent.len));
        }
        Ok(())
    }

    /// Returns once the worker and its driver have let go of whatever is mapped in a range. A
    /// queue there is closed.
    ///
    /// It is refused while the driver has the memory registered. The memory is then safe to reuse
    /// only once the worker has been ended.
    pub fn unmap(&self, address: u64, len: u64) -> Result<(), Error> {
        self.ask(code::UNMAP, &[], |message| message.put([address, len]))
            .map(drop)
    }

    /// Starts serving the command queue that is mapped at `address`.
    pub fn open_queue(&self, address: u64) -> Result<QueueBells, Error> {
        let [doorbell, wakeup] =
            fds(self.ask(code::OPEN_QUEUE, &[], |message| message.put(address))?)?;
        Ok(QueueBells {
            doorbell: doorbell.into(),
            wakeup: wakeup.into(),
        })
    }

    /// Takes the driver's shareable descriptor that a call left under `ticket`.
    pub fn export(&self, ticket: u64) -> Result<OwnedFd, Error> {
        let [fd] = fds(self.ask(code::EXPORT, &[], |message| message.put(ticket))?)?;
        Ok(fd)
    }

    /// Hands over a shareable descriptor, and returns the ticket by which one call can name it.
    pub fn import(&self, fd: BorrowedFd<'_>) -> Result<u64, Error> {
        Ok(Reader::new(&self.ask(code::IMPORT, &[fd], |_| {})?.bytes).get()?)
    }

    /// Tells the worker that its client is on another host, and gives it bounce buffers in `file`.
    /// It comes straight after the hello. Returns the gateway's end of the socket for moves.
    pub fn open_mover(&self, bounce: Bounce, file: BorrowedFd<'_>) -> Result<Mover, Error> {
        let (ours, theirs) = Socket::pair()?;
        self.ask(code::OPEN_MOVER, &[file, theirs.as_fd()], |message| {
            bounce.encode(message)
        })?;
        Ok(Mover::new(ours))
    }

    /// Hands over one end of the socket between a worker and the ferry that reaches other nodes for it.
    pub fn open_ferry(&self, end: &Socket) -> Result<(), Error> {
        self.ask(code::OPEN_FERRY, &[end.as_fd()], |_| {}).map(drop)
    }

    /// Returns once the worker has stopped starting commands, and its devices are idle.
    pub fn quiesce(&self) -> Result<(), Error> {
        self.ask(code::QUIESCE, &[], |_| {}).map(drop)
    }

    /// Undoes [`quiesce`](Self::quiesce).
    pub fn resume(&self) -> Result<(), Error> {
        self.ask(code::RESUME, &[], |_| {}).map(drop)
    }

    fn ask(
        &self,
        code: u32,
        fds: &[BorrowedFd<'_>],
        arguments: impl FnOnce(&mut Vec<u8>),
    ) -> Result<Reply, Error> {
        let mut message = Vec::new();
        message.put(code);
        arguments(&mut message);
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        self.socket.send(&message, fds)?;
        let (answer, fds) = self.socket.receive()?;
        let mut reader = Reader::new(&answer);
        match reader.flag()? {
            true => Ok(Reply {
                bytes: reader.list()?,
                fds,
            }),
            false => Err(Error::Refused(reader.text()?)),
        }
    }
}

fn fds<const COUNT: usize>(reply: Reply) -> Result<[OwnedFd; COUNT], Malformed> {
    reply
        .fds
        .try_into()
        .map_err(|_| Malformed::Impossible("count of descriptors"))
}

impl AsFd for Control {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;
    use crate::{Bell, Incoming, Request};

    #[test]
    fn a_long_list_of_extents_is_mapped_back_to_back() {
        let (ours, theirs) = Socket::pair().unwrap();
        let worker = thread::spawn(move || {
            let (incoming, mut end) = (Incoming::new(theirs), 0x1000);
            while let Ok(Request::Map {
                address, extents, ..
            }) = incoming.next()
            {
                assert_eq!(address, end);
                end += extents.iter().map(|extent| extent.len).sum::<u64>();
                incoming.answer(Ok(Reply::default())).unwrap();
            }
            incoming.answer(Err("no".to_owned())).unwrap();
            end
        });
        let control = Control::new(ours);
        let extents = vec![
            Extent {
                offset: 0,
                len: 4096
            };
            5000
        ];
        control
            .map(0x1000, Bell::new().unwrap().as_fd(), &extents)
            .unwrap();
        assert!(matches!(control.resume(), Err(Error::Refused(reason)) if reason == "no"));
        assert_eq!(worker.join().unwrap(), 0x1000 + 5000 * 4096);
        assert!(matches!(control.resume(), Err(Error::Closed)));
    }
}
