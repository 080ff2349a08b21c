//! The channel's housekeeping.

use margay_abi::Result;
use margay_wire::calls;
use margay_wire::messages::{Callback, Machine, Output};

use crate::frame::Frame;
use crate::{callbacks, driver, output};

pub fn margayKnownCalls(_: &mut Frame<'_>, bitmap: &mut [u8], _: usize) -> Result {
    for (index, bit) in calls::ALL.iter().map(|call| call.bit()) {
        if let Some(byte) = bitmap.get_mut(index) {
            *byte |= bit;
        }
    }
    Ok(())
}

pub fn margayInit(frame: &mut Frame<'_>, flags: u32, machine: &mut Machine) -> Result {
    *machine = driver::start(frame.driver(), flags)?;
    for device in &mut machine.devices {
        let quota = frame
            .client
            .account
            .quota(device.uuid)
            .and_then(|quota| quota.try_into().ok());
        device.memory = device.memory.min(quota.unwrap_or(usize::MAX));
    }
    Ok(())
}

/// The queue's thread does the work, by ending.
pub fn margayEndThread(_: &mut Frame<'_>) -> Result {
    Ok(())
}

pub fn margayReadOutput(_: &mut Frame<'_>, unread: &mut Output) -> Result {
    *unread = output::take();
    Ok(())
}

pub fn margayNextCallback(_: &mut Frame<'_>, callback: &mut Callback) -> Result {
    *callback = callbacks::next();
    Ok(())
}
