//! What two devices can do together. On different nodes they are not peers.

use margay_abi::*;
use margay_wire::sites::Site;

use super::cuEventSynchronize;
use crate::session::session;
use crate::{forward, thread};

pub fn cuDeviceCanAccessPeer(can: Out<'_, i32>, device: Device, peer: Device) -> Result {
    match session()?.channels.are_apart(device, peer) {
        true => can.set(0),
        false => forward::cuDeviceCanAccessPeer(can, device, peer),
    }
}

pub fn cuDeviceGetP2PAttribute(
    value: Out<'_, i32>,
    attribute: PeerAttribute,
    source: Device,
    destination: Device,
) -> Result {
    match session()?.channels.are_apart(source, destination) {
        true => super::require(attribute.name().is_some()).and_then(|()| value.set(0)),
        false => forward::cuDeviceGetP2PAttribute(value, attribute, source, destination),
    }
}

pub fn cuDeviceGetP2PAtomicCapabilities(
    capabilities: OutSlice<'_, u32>,
    operations: Option<&[AtomicOperation]>,
    count: u32,
    source: Device,
    destination: Device,
) -> Result {
    if session()?.channels.are_apart(source, destination) {
        super::given(capabilities)?
            .iter()
            .for_each(|place| place.set(0));
        return Ok(());
    }
    forward::cuDeviceGetP2PAtomicCapabilities(capabilities, operations, count, source, destination)
}

/// Whether a context exists, on another node than the current one.
fn is_far(peer: Context) -> Result<bool> {
    let registry = session()?.registry.read();
    let exists = |context| registry.contexts.contains_key(&context);
    Ok(exists(peer) && exists(thread::context()) && Site::of(peer.0) != thread::site())
}

pub fn cuCtxEnablePeerAccess(peer: Context, flags: u32) -> Result {
    match is_far(peer)? {
        true => Err(Status::PEER_ACCESS_UNSUPPORTED),
        false => forward::cuCtxEnablePeerAccess(peer, flags),
    }
}

pub fn cuCtxDisablePeerAccess(peer: Context) -> Result {
    match is_far(peer)? {
        true => Err(Status::PEER_ACCESS_NOT_ENABLED),
        false => forward::cuCtxDisablePeerAccess(peer),
    }
}

/// Whether an event is at another site than `site`. No driver there can wait for it.
pub(super) fn is_foreign(event: Event, site: Site) -> Result<bool> {
    let home = Site::of(event.0);
    Ok(home != site && !event.is_null() && session()?.channels.exists(home))
}

pub fn cuCtxWaitEvent(target: Context, event: Event) -> Result {
    let site = if target.is_null() {
        thread::site()
    } else {
        Site::of(target.0)
    };
    if is_foreign(event, site)? {
        session()?.registry.read().context(target)?;
        // All of the context's streams must wait, so this thread does, before it queues any more.
        return cuEventSynchronize(event);
    }
    forward::cuCtxWaitEvent(target, event)
}

/// Two nodes can have GPUs at the same address, and then the first is found.
pub fn cuDeviceGetByPCIBusId(device: Out<'_, Device>, id: Option<&std::ffi::CStr>) -> Result {
    let channels = &session()?.channels;
    let mut outcome = Err(Status::INVALID_DEVICE);
    for site in channels.sites() {
        outcome = thread::at_site(site, || forward::cuDeviceGetByPCIBusId(device, id));
        if outcome.is_ok() {
            return device.set(channels.ordinal(site, device.get()?));
        }
    }
    outcome
}
