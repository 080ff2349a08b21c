//! One forwarded call, from its first argument to its last result.

use std::ffi::CStr;
use std::sync::atomic::{AtomicU64, Ordering};

use margay_abi::{Context, Handle, Result, Status};
use margay_wire::calls::{self, Call, Order};
use margay_wire::codec::{Reader, Writer};
use margay_wire::command::{Header, MAX_MESSAGE_LEN, ReplyHeader, Scope};
use margay_wire::handles::Mint;
use margay_wire::messages::Output;
use margay_wire::sites::Site;
use rustc_hash::FxHashMap;

use crate::marshal::Results;
use crate::route::Route;
use crate::session::{Session, session};
use crate::{forward, report, thread};

/// The most calls that a thread remembers. Past that it starts afresh.
const MAX_REMEMBERED: usize = 4096;
/// A buffer that grew past this for one long message is given back.
const KEPT_CAPACITY: usize = 1 << 20;

/// Changes whenever something ends on which an earlier success may have rested.
static EPOCH: AtomicU64 = AtomicU64::new(0);

/// Whether a call waits for its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// It does.
    Yes,
    /// It does not, because the client knows that it will succeed.
    No,
    /// It is deferred if the same call has succeeded before.
    UnlessRepeated,
    /// It is not even sent if the same call has succeeded before.
    UnlessRemembered,
}

impl Wait {
    /// Defers a call that is known to be valid.
    pub(crate) fn unless(is_valid: bool) -> Self {
        if is_valid { Self::No } else { Self::Yes }
    }
}

/// An id for a new object of the current context's.
pub fn mint<H: Handle>() -> H {
    static MINT: Mint = Mint::client();
    born_at(thread::site(), MINT.next())
}

/// The id of a new object, given the site that has created it.
pub fn born_at<H: Handle>(site: Site, id: H) -> H {
    H::from_bits(site.mark(id.bits()))
}

/// Makes every thread forget which calls have succeeded.
pub fn forget_repeats() {
    EPOCH.fetch_add(1, Ordering::Release);
}

/// A call's arguments, as they are encoded.
#[derive(Default)]
pub struct Request {
    pub bytes: Vec<u8>,
    pub scope: Scope,
    /// The first handle among the arguments. Memory that results point at is kept under it.
    pub subject: u64,
    pub route: Route,
}

impl Request {
    /// Notes whether a pointer is null, and passes it through.
    pub fn present<T>(&mut self, pointer: Option<T>) -> Option<T> {
        self.bytes.put_flag(pointer.is_some());
        pointer
    }

    pub fn string(&mut self, text: Option<&CStr>) {
        if let Some(text) = self.present(text) {
            self.bytes.put_list(text.to_bytes());
        }
    }
}

type ResultsByArguments = FxHashMap<Vec<u8>, Vec<u8>>;

/// What a thread keeps from one call to the next.
#[derive(Default)]
pub struct Buffers {
    request: Request,
    results: Vec<u8>,
    /// The results of calls that succeeded in `epoch`, by call, site and context, then by arguments.
    remembered: FxHashMap<(u16, Site, Context), ResultsByArguments>,
    remembered_count: usize,
    epoch: u64,
}

impl Buffers {
    fn recall(&mut self, site: Site, header: &Header) -> bool {
        let epoch = EPOCH.load(Ordering::Acquire);
        if self.epoch != epoch || self.remembered_count >= MAX_REMEMBERED {
            self.remembered.clear();
            (self.epoch, self.remembered_count) = (epoch, 0);
        }
        let results = self
            .remembered
            .get(&(header.call, site, header.context))
            .and_then(|calls| calls.get(&self.request.bytes));
        results
            .map(|results| self.results.clone_from(results))
            .is_some()
    }

    fn remember(&mut self, site: Site, header: &Header) {
        let calls = self
            .remembered
            .entry((header.call, site, header.context))
            .or_default();
        calls.insert(self.request.bytes.clone(), self.results.clone());
        self.remembered_count += 1;
    }
}

/// A call that has not been sent yet.
pub struct Pending {
    session: &'static Session,
    call: Call,
    buffers: Option<Box<Buffers>>,
}

impl Pending {
    #[inline]
    pub fn begin(call: Call) -> Result<Self> {
        Ok(Self {
            session: session()?,
            call,
            buffers: None,
        })
    }

    #[inline]
    fn buffers(&mut self) -> &mut Buffers {
        self.buffers.get_or_insert_with(thread::take_buffers)
    }

    #[inline]
    pub fn request(&mut self) -> &mut Request {
        &mut self.buffers().request
    }

    /// Sends the call, and has `decode` take its results if any come back. Returns where it went.
    pub fn complete(
        mut self,
        wait: Wait,
        decode: &mut dyn FnMut(&mut Results<'_>) -> Result,
    ) -> Result<Site> {
        let (session, call) = (self.session, self.call);
        let (site, context) = match session.channels.is_plain() {
            true => (Site::FIRST, thread::context()),
            false => self
                .request()
                .resolve(session, thread::take_forced_site())?,
        };
        let status = self.exchange(wait, site, context)?;
        let Buffers {
            request, results, ..
        } = self.buffers();
        if !results.is_empty() {
            decode(&mut Results {
                reader: Reader::new(results),
                subject: (request.subject, call.number),
                site,
            })?;
        }
        status.ok().map(|()| site)
    }

    fn exchange(&mut self, wait: Wait, site: Site, context: Context) -> Result<Status> {
        let (session, call) = (self.session, self.call);
        let buffers = self.buffers();
        if buffers.request.bytes.len() > MAX_MESSAGE_LEN {
            return Err(report::refuse(
                call.name,
                "its arguments are longer than 2 GiB",
            ));
        }
        let scope = if call.order == Order::Fence {
            Scope::EVERYTHING
        } else {
            buffers.request.scope
        };
        let mut header = Header {
            context,
            scope,
            call: call.number,
            ..Header::default()
        };
        let remembers =
            matches!(wait, Wait::UnlessRepeated | Wait::UnlessRemembered) && session.may_defer();
        let is_repeat = remembers && buffers.recall(site, &header);
        if is_repeat && wait == Wait::UnlessRemembered {
            return Ok(Status::SUCCESS);
        }
        let ordered = call.order != Order::Unordered;
        if is_repeat || (wait == Wait::No && session.may_defer()) {
            header.flags = Header::DEFERRED;
            thread::with_lane(session, site, |lane| {
                lane.send(header, ordered, &buffers.request.bytes)
            })?;
            return Ok(Status::SUCCESS);
        }
        thread::count_wait();
        let reply = thread::with_lane(session, site, |lane| {
            lane.send(header, ordered, &buffers.request.bytes)?;
            lane.receive(&mut buffers.results)
        })?;
        if remembers && reply.status == Status::SUCCESS {
            buffers.remember(site, &header);
        }
        if reply != ReplyHeader::default() {
            heed(session, call, reply, site, context);
        }
        Ok(reply.status)
    }
}

/// Acts on what a reply says beside its results.
#[cold]
fn heed(session: &Session, call: Call, reply: ReplyHeader, site: Site, context: Context) {
    if reply.status.is_fault() || reply.has(ReplyHeader::STICKY) {
        session.update_hazards(|registry| registry.failed.insert(context));
    }
    if reply.has(ReplyHeader::UNKNOWN_CALL) && !call.is_optional {
        report::refuse(
            call.name,
            "the host's Margay is older than the guest's; upgrade it",
        );
    }
    if reply.has(ReplyHeader::OUTPUT) && call != calls::margayReadOutput {
        let mut output = Output::default();
        // If this fails the worker is gone, which has been reported.
        let _ = thread::at_site(site, || forward::margayReadOutput(&mut output));
        report::relay(&output);
    }
}

impl Drop for Pending {
    #[inline]
    fn drop(&mut self) {
        let Some(mut buffers) = self.buffers.take() else {
            return;
        };
        let Buffers {
            request, results, ..
        } = &mut *buffers;
        (request.scope, request.subject) = Default::default();
        request.route.clear();
        for buffer in [&mut request.bytes, results] {
            buffer.clear();
            buffer.shrink_to(KEPT_CAPACITY);
        }
        thread::return_buffers(buffers);
    }
}
