//! The relay's end of a data connection: bytes go straight between it and the client's pages.

use std::convert::Infallible;
use std::sync::Arc;
use std::{io, thread};

use bytemuck::Zeroable;
use margay_wire::codec::Malformed;

use super::Order;
use crate::link::{Exposure, Grant, LinkError, Wire};
use crate::memory::Span;
use crate::relay::ClientMemory;

/// Porters look each range up for themselves, so there is nothing to register.
pub struct AlreadyExposed;

impl Exposure for AlreadyExposed {
    fn expose(&mut self, _: Span) -> Result<Grant, LinkError> {
        Ok(Grant::default())
    }

    fn withdraw(&mut self, _: Span) -> Result<(), LinkError> {
        Ok(())
    }
}

/// Serves a data connection until it fails. The gateway then ends the link.
pub fn spawn(mut wire: Wire, memory: Arc<ClientMemory>) -> io::Result<()> {
    let porter = thread::Builder::new().name("porter".to_owned());
    porter.spawn(move || match serve(&mut wire, &memory) {
        Err(LinkError::Closed | LinkError::Silent) => {}
        Err(error) => log::error!("a data connection to the node failed: {error}"),
    })?;
    Ok(())
}

fn serve(wire: &mut Wire, memory: &ClientMemory) -> Result<Infallible, LinkError> {
    loop {
        let mut order = Order::zeroed();
        wire.receive_all(bytemuck::bytes_of_mut(&mut order))?;
        let span = memory.span(order.address, order.len.into());
        let span = span.ok_or(Malformed::Impossible("range of the client's memory"))?;
        // SAFETY: what was once mapped stays accessible while `memory` lives; it is only copied.
        let bytes = unsafe { span.bytes() };
        if order.is_delivery != 0 {
            wire.receive_all(bytes)?;
            wire.send_all(&[0])?;
        } else {
            wire.send_all(bytes)?;
        }
    }
}
