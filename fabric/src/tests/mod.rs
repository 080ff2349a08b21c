//! Tests that join several parts, and what they share.

mod fuzz;
mod line;
mod moves;
mod queues;

use std::net::{TcpListener, TcpStream};

use crate::link::Wire;

/// The start of a window.
const BASE: u64 = 0x4800_0000_0000;

/// Both ends of a plain connection on loopback.
fn wires() -> [Wire; 2] {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    [near, listener.accept().unwrap().0].map(|socket| {
        socket.set_nonblocking(true).unwrap();
        socket.set_nodelay(true).unwrap();
        Wire::new(socket, None)
    })
}

/// Marsaglia's xorshift: the same numbers in every run.
struct Dice(u64);

impl Dice {
    fn below(&mut self, limit: usize) -> usize {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        usize::try_from(self.0 >> 8).unwrap() % limit
    }
}
