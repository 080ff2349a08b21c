//! A TCP proxy on loopback that stands for a long or a bad link, in benchmarks and tests.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const PIECE_LEN: usize = 64 << 10;
/// The pieces that can be on their way in one direction of one connection.
const PIECES: usize = 256;

type Tap = dyn Fn(usize, &mut [u8]) + Send + Sync;

/// Passes connections on to one address. Dropping it closes them all.
#[derive(Debug)]
pub struct Proxy {
    address: SocketAddr,
    listener: TcpListener,
    sockets: Arc<Mutex<Vec<TcpStream>>>,
}

impl Proxy {
    /// A proxy that holds every byte for `delay`, in each direction.
    pub fn start(target: SocketAddr, delay: Duration) -> io::Result<Self> {
        Self::tapped(target, delay, |_, _| {})
    }

    /// Likewise, and `tap` sees each piece first, with its connection's number, from 0. It may
    /// change the piece, or block to stall that direction of that connection.
    pub fn tapped(
        target: SocketAddr,
        delay: Duration,
        tap: impl Fn(usize, &mut [u8]) + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let proxy = Self {
            address: listener.local_addr()?,
            listener: listener.try_clone()?,
            sockets: Arc::default(),
        };
        let (sockets, tap): (_, Arc<Tap>) = (Arc::clone(&proxy.sockets), Arc::new(tap));
        thread::spawn(move || -> io::Result<()> {
            for (number, near) in listener.incoming().enumerate() {
                let (near, far) = (near?, TcpStream::connect(target)?);
                for (from, to) in [(&near, &far), (&far, &near)] {
                    to.set_nodelay(true)?;
                    let tap = Arc::clone(&tap);
                    let tap = move |piece: &mut [u8]| tap(number, piece);
                    pass_on(from.try_clone()?, to.try_clone()?, delay, tap);
                }
                sockets.lock().extend([near, far]);
            }
            Ok(())
        });
        Ok(proxy)
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

fn pass_on(
    mut from: TcpStream,
    mut to: TcpStream,
    delay: Duration,
    tap: impl Fn(&mut [u8]) + Send + 'static,
) {
    let (sender, pieces) = mpsc::sync_channel(PIECES);
    thread::spawn(move || {
        let mut buffer = vec![0; PIECE_LEN];
        loop {
            // The end of the stream is an empty piece, so that it too can be held up.
            let len = from.read(&mut buffer).unwrap_or(0);
            tap(&mut buffer[..len]);
            let piece = (Instant::now() + delay, buffer[..len].to_vec());
            if len == 0 || sender.send(piece).is_err() {
                return;
            }
        }
    });
    thread::spawn(move || {
        for (due, piece) in pieces {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            if to.write_all(&piece).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Write);
    });
}

impl Drop for Proxy {
    fn drop(&mut self) {
        // Each fails only if it has nothing left to do.
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
        for socket in self.sockets.lock().drain(..) {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}
