//! Which site a call goes to.
//!
//! A stream or a device among its arguments decides; otherwise its first handle or device address;
//! otherwise the current context. A worker refuses the handles of other sites, as unknown.

use bytemuck::pod_read_unaligned;
use margay_abi::{Context, Device, DevicePtr, Handle, HandleKind, Result, Stream};
use margay_wire::codec::Writer;
use margay_wire::handles::is_kind;
use margay_wire::sites::Site;

use crate::call::Request;
use crate::report::refuse;
use crate::session::{Session, session};
use crate::{memory, thread};

const ID_LEN: usize = size_of::<u64>();

/// What a call's arguments have said about its site.
#[derive(Default)]
pub struct Route {
    site: Option<Site>,
    /// Where the id of the object that the call creates is, among the arguments.
    newborn: Option<usize>,
    /// Where the ids of libraries and kernels are. Every site has its own for each.
    everywhere: Vec<usize>,
    /// Addresses at which the call may have a device touch the program's memory.
    named: Vec<u64>,
}

impl Route {
    #[inline]
    pub fn clear(&mut self) {
        (self.site, self.newborn) = (None, None);
        self.everywhere.clear();
        self.forget_named();
    }

    /// Leaves the memory that the arguments have named as it is.
    #[inline]
    pub fn forget_named(&mut self) {
        self.named.clear();
    }
}

/// The site of a stream, which for a default one is that of the current context.
#[inline]
pub fn site_of_stream(stream: Stream) -> Site {
    match stream.is_builtin() {
        true => thread::site(),
        false => Site::of(stream.0),
    }
}

impl Request {
    /// Notes the handle that is about to be encoded, `offset` bytes from now.
    #[inline]
    pub fn note_handle(&mut self, id: u64, offset: usize) {
        if is_kind(id, HandleKind::Library) || is_kind(id, HandleKind::Kernel) {
            self.route.everywhere.push(self.bytes.len() + offset);
        } else if id != 0 {
            self.route.site.get_or_insert(Site::of(id));
        }
    }

    #[inline]
    pub fn note_stream(&mut self, stream: Stream) {
        self.route.site = Some(site_of_stream(stream));
    }

    /// Encodes the id of the object that the call creates.
    pub fn newborn<H: Handle>(&mut self, id: H) {
        self.route.newborn = Some(self.bytes.len());
        self.bytes.put(id);
    }

    /// Fails unless the call can go to `site`.
    pub fn require_site(&mut self, site: Site) -> Result {
        let is_elsewhere =
            |other| other != site && session().is_ok_and(|it| it.channels.exists(other));
        match self.route.site.replace(site) {
            Some(other) if is_elsewhere(other) => Err(refuse(
                "a call that joins GPUs on different nodes",
                "only copies and waits for events can cross between nodes",
            )),
            _ => Ok(()),
        }
    }

    /// A device's ordinal at its site.
    pub fn ordinal(&mut self, device: Device) -> Result<Device> {
        let channels = &session()?.channels;
        match channels.place(device).filter(|_| channels.are_several()) {
            Some((site, own)) => self.require_site(site).map(|()| own),
            // No site has more devices than the client, so an invalid ordinal is invalid at any.
            None => Ok(device),
        }
    }

    /// Encodes a device.
    pub fn device(&mut self, device: Device) -> Result {
        let own = self.ordinal(device)?;
        self.bytes.put(own);
        Ok(())
    }

    /// Notes an address at which the call may have a device touch memory.
    pub fn note_address(&mut self, address: DevicePtr) -> Result {
        let session = session()?;
        if !session.channels.is_plain() {
            self.route.site = self.route.site.or(session.site_of_address(address));
            self.note_words(session, &address.to_le_bytes());
        }
        Ok(())
    }

    /// Encodes an address of device memory that is all that the call needs to reach.
    pub fn device_address(&mut self, address: DevicePtr) -> Result {
        let session = session()?;
        if session.channels.are_several() {
            self.route.site = self.route.site.or(session.site_of_address(address));
        }
        self.bytes.put(address);
        Ok(())
    }

    /// Encodes any address that a device can reach.
    pub fn address(&mut self, address: DevicePtr) -> Result {
        self.bytes.put(address);
        self.note_address(address)
    }

    /// Notes a kernel's arguments, any word of which may be a pointer.
    pub fn note_words(&mut self, session: &Session, arguments: &[u8]) {
        self.route
            .named
            .extend(memory::host_addresses(session, arguments));
    }

    /// Chooses the site, and makes the arguments its own. Returns it, and the context to use there.
    pub fn resolve(
        &mut self,
        session: &'static Session,
        forced: Option<Site>,
    ) -> Result<(Site, Context)> {
        let Self { bytes, route, .. } = self;
        let site = (forced.or(route.site)).filter(|&site| session.channels.exists(site));
        let steward = forced.filter(|_| forced == session.channels.steward());
        let site = steward.or(site).unwrap_or_else(thread::site);
        let id_at = |bytes: &[u8], offset| pod_read_unaligned(&bytes[offset..][..ID_LEN]);
        let set = |bytes: &mut [u8], offset, id: u64| {
            bytes[offset..][..ID_LEN].copy_from_slice(&id.to_le_bytes());
        };
        if let Some(offset) = route.newborn {
            let id = site.mark(id_at(bytes, offset));
            set(bytes, offset, id);
        }
        for &offset in route
            .everywhere
            .iter()
            .filter(|_| session.channels.are_several())
        {
            let (id, namesakes) = (id_at(bytes, offset), &session.registry.read().namesakes);
            if forced.is_none() {
                namesakes.require_at(site, id)?;
            }
            set(bytes, offset, namesakes.at(site, id));
        }
        memory::name(session, site, route.named.iter().copied())?;
        // Some calls about another context's objects need a current context, and any will do.
        let context = match thread::context() {
            current if current.is_null() || Site::of(current.0) == site => current,
            _ => session.registry.read().context_on(site).unwrap_or_default(),
        };
        Ok((site, context))
    }
}
