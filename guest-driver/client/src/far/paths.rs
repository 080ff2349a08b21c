//! Which of the client's nodes can exchange bytes directly. Each pair is tried at its first copy.

use std::sync::atomic::{AtomicU64, Ordering};

use margay_abi::{Result, Status};
use margay_wire::far::{CHUNK_LEN, Denial, Errand, Peer};
use margay_wire::sites::Site;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::{Far, ask, ask_steward, report};
use crate::report::say_once;
use crate::session::Session;
use crate::thread;

#[derive(Clone, Copy)]
enum Path {
    /// A ferry has dialled the other end. Unless `is_fresh`, it may have been given up since.
    Open {
        dialler: Site,
        is_fresh: bool,
    },
    Closed,
}

#[derive(Default)]
pub struct Paths {
    /// By their ends: a site and a later peer, or the memory nodes of a destination and a source.
    known: Mutex<FxHashMap<[Peer; 2], Path>>,
    /// Held while a path is being tried, so that no two sites dial each other.
    trying: Mutex<()>,
    next_key: AtomicU64,
}

/// Says that copies take the long way, and why.
fn warn_of_detour(ends: &str, reason: &str) {
    say_once(format!(
        "copies between {ends} pass through this program and block it, for want of a direct path: {reason}"
    ));
}

impl Paths {
    /// Whether a site's ferry reaches the node of some far memory.
    pub fn reaches(&self, session: &Session, site: Site, far: &Far) -> Result<bool> {
        let peer = far.place.peer();
        let name = || format!("{} and {}", name(session, site), far.allocation.node);
        self.find([site.into(), peer], &[site], name, |_| {
            connect(site, peer, ask_steward(session, &Errand::Introduce(peer))?)
        })
    }

    /// Whether the ferry of one of two sites reaches the other's.
    pub fn joins(&self, session: &Session, mut sites: [Site; 2]) -> Result<bool> {
        sites.sort_by_key(|site| site.index());
        let [a, b] = sites;
        // Nothing on the client's own host listens.
        let is_remote = |site| session.channels.get(site).is_remote;
        let diallers = [(a, b), (b, a)].into_iter();
        let diallers: Vec<_> = diallers
            .filter_map(|(one, other)| is_remote(other).then_some(one))
            .collect();
        let name = || format!("{} and {}", name(session, a), name(session, b));
        self.find(sites.map(Peer::from), &diallers, name, |dialler| {
            let other = if dialler == a { b } else { a };
            connect(
                dialler,
                other.into(),
                ask(other, &Errand::Introduce(other.into()))?,
            )
        })
    }

    /// Whether the node of some far memory is known not to reach that of some other.
    pub fn is_closed(&self, ends: [&Far; 2]) -> bool {
        (self.known.lock()).contains_key(&ends.map(|end| end.place.peer()))
    }

    /// Notes that it does not, and says so.
    pub fn close(&self, ends: [&Far; 2], reason: &str) {
        let [to, from] = ends.map(|end| &end.allocation.node);
        warn_of_detour(&format!("{to} and {from}"), reason);
        (self.known.lock()).insert(ends.map(|end| end.place.peer()), Path::Closed);
    }

    fn find(
        &self,
        ends: [Peer; 2],
        diallers: &[Site],
        name: impl Fn() -> String,
        dial: impl Fn(Site) -> Result<(), Denial>,
    ) -> Result<bool> {
        let known = || self.known.lock().get(&ends).copied();
        if let Some(Path::Open { is_fresh: true, .. }) = known() {
            return Ok(true);
        }
        let _turn = self.trying.lock();
        let diallers = match known() {
            Some(Path::Closed) => return Ok(false),
            Some(Path::Open { dialler, .. }) => &[dialler],
            None => diallers,
        };
        let mut reasons = Vec::new();
        for &dialler in diallers {
            match dial(dialler) {
                Ok(()) => {
                    let is_fresh = true;
                    (self.known.lock()).insert(ends, Path::Open { dialler, is_fresh });
                    return Ok(true);
                }
                Err(denial) if denial.status == Status::NOT_SUPPORTED => {
                    reasons.push(denial.reason)
                }
                Err(denial) => return Err(report(denial)),
            }
        }
        reasons.dedup();
        warn_of_detour(&name(), &reasons.join("; "));
        self.known.lock().insert(ends, Path::Closed);
        Ok(false)
    }

    /// Has each path checked before its next use: a context has ended, perhaps for a failed copy.
    pub fn doubt(&self) {
        for path in self.known.lock().values_mut() {
            if let Path::Open { is_fresh, .. } = path {
                *is_fresh = false;
            }
        }
    }

    /// Fails whatever waits for chunks to or from a site, because work there has failed.
    pub fn sever(&self, session: &'static Session, site: Site) {
        let is_used = |(ends, path): (&[Peer; 2], &Path)| {
            ends[1].is_site() && ends.contains(&site.into()) && matches!(path, Path::Open { .. })
        };
        if self.known.lock().iter().any(is_used) {
            // It fails only if the site is lost, and with it all the others.
            let _ = thread::aside(session, site, || Ok(ask(site, &Errand::Sever)));
        }
    }

    /// The first of the keys by which two workers' chunks of one copy find each other.
    pub fn keys_for(&self, len: usize) -> u64 {
        /// Keys start again here, which leaves room for a whole copy after any.
        const WRAP: u64 = margay_wire::far::Place::OFFSETS / 2;
        let len = len.next_multiple_of(CHUNK_LEN) as u64;
        self.next_key.fetch_add(len, Ordering::Relaxed) % WRAP
    }
}

fn connect(site: Site, peer: Peer, introduction: Vec<u8>) -> Result<(), Denial> {
    let errand = Errand::Connect {
        peer,
        own: site.into(),
        introduction,
    };
    ask(site, &errand).map(drop)
}

/// A site, as the program knows it.
fn name(session: &Session, site: Site) -> String {
    format!("device {}", session.channels.ordinal(site, 0))
}
