//! The pool as one claimant sees it.
//!
//! A node's record says what it has granted, which is enough to rank it. The claims on it are the
//! truth in etcd, and are read only for the nodes that are about to be chosen.

use std::collections::BTreeMap;

use margay_node::{Booking, ClaimId, Policy, Rejection, Size, inert};

use crate::choice::{self, MAX_NODES, Offer, Plan, Vacancy};
use crate::etcd::{Entry, Revision};
use crate::record::{self, ClaimRecord};
use crate::route::Vantage;
use crate::{GpuGroup, NodeRecord, Pool, PoolError, Request, Route};

/// How many kinds of GPU, and how many refusals, a message lists.
const MAX_LISTED: usize = 8;

#[derive(Debug)]
pub struct Site {
    pub name: String,
    pub record: NodeRecord,
    pub route: Option<Route>,
    /// The claims on it, if they have been read, and when.
    pub claims: Option<(Revision, Vec<(ClaimId, ClaimRecord)>)>,
    /// What it has told this claimant.
    pub rejections: Vec<Rejection>,
}

/// Which GPUs count.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum When {
    /// Those on which the claim fits.
    Now,
    /// Those on which it would if they were idle.
    Ever,
}

impl Site {
    /// Each GPU's index and group, and who has what of it.
    pub fn gpus(&self) -> impl Iterator<Item = (usize, &GpuGroup, Booking)> {
        self.record.gpus.iter().flat_map(move |group| {
            group.indices.iter().map(move |index| {
                let claimed = self.claims.as_ref().map_or(group.claimed, |(_, claims)| {
                    let on_it = claims.iter().filter(|(_, it)| it.gpus.contains(index));
                    on_it.fold(Booking::default(), |sum, (_, it)| sum.and(it.booking))
                });
                (*index, group, claimed.and(group.unclaimed))
            })
        })
    }

    fn offer(&self, node: usize, request: &Request, when: When) -> Option<Offer> {
        let is_named = request.node.as_ref().is_none_or(|name| *name == self.name);
        if !is_named || (self.record.draining && when == When::Now) {
            return None;
        }
        let mut offer = Offer {
            node,
            reach: self.route.as_ref()?.reach(),
            #[allow(clippy::cast_possible_truncation, reason = "it saturates")]
            load: (self.record.load * 100.0) as u32,
            size: 0,
            holders: 0,
            gpus: Vec::new(),
        };
        for (index, group, booking) in self.gpus() {
            offer.size += 1;
            offer.holders = offer.holders.saturating_add(booking.holders);
            let is_refused = self.rejections.iter().any(|rejection| {
                rejection.gpu.is_none_or(|gpu| gpu == index)
                    && (rejection.lasting || when == When::Now)
            });
            let fits = when == When::Ever || booking.and(request.booking()).fits(group.memory);
            if fits && !is_refused && request.suits(&group.model, group.memory) {
                offer.gpus.push(Vacancy {
                    index,
                    holders: booking.holders,
                    free: group.memory.saturating_sub(booking.memory),
                });
            }
        }
        (!offer.gpus.is_empty()).then_some(offer)
    }
}

#[derive(Debug)]
pub struct View {
    pub sites: Vec<Site>,
    /// When the last claims were read.
    revision: Revision,
    unreadable: usize,
}

impl View {
    /// Reads every node's record.
    pub fn read(
        pool: &Pool,
        route: impl Fn(&NodeRecord) -> Option<Route>,
    ) -> Result<Self, PoolError> {
        let prefix = &pool.layout.nodes;
        let (revision, entries) = pool.etcd.read(std::slice::from_ref(prefix))?;
        let site = |entry| {
            let (name, record) = record::of_node(prefix, entry)?;
            Some(Site {
                name,
                route: route(&record),
                record,
                claims: None,
                rejections: Vec::new(),
            })
        };
        let sites: Vec<_> = entries[0].iter().filter_map(site).collect();
        Ok(Self {
            unreadable: entries[0].len() - sites.len(),
            sites,
            revision,
        })
    }

    /// The same, with the routes that a request allows.
    pub fn for_request(pool: &Pool, from: &Vantage, request: &Request) -> Result<Self, PoolError> {
        Self::read(pool, |node| from.route(node, request.reach))
    }

    /// Reads the claims on the nodes at these positions.
    pub fn read_claims(&mut self, pool: &Pool, positions: &[usize]) -> Result<(), PoolError> {
        let prefix = |&at: &usize| pool.layout.claims_on(&self.sites[at].name);
        let prefixes: Vec<_> = positions.iter().map(prefix).collect();
        let (revision, entries) = pool.etcd.read(&prefixes)?;
        self.take_claims(pool, positions.iter().copied(), revision, &entries.concat());
        Ok(())
    }

    pub fn read_all_claims(&mut self, pool: &Pool) -> Result<(), PoolError> {
        let (revision, entries) = pool.etcd.read(std::slice::from_ref(&pool.layout.claims))?;
        self.take_claims(pool, 0..self.sites.len(), revision, &entries[0]);
        Ok(())
    }

    fn take_claims(
        &mut self,
        pool: &Pool,
        positions: impl Iterator<Item = usize>,
        revision: Revision,
        entries: &[Entry],
    ) {
        let mut by_node: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (node, id, claim) in entries.iter().filter_map(|entry| pool.layout.claim(entry)) {
            by_node.entry(node).or_default().push((id, claim));
        }
        for at in positions {
            let site = &mut self.sites[at];
            site.claims = Some((revision, by_node.remove(&*site.name).unwrap_or_default()));
        }
        self.revision = revision;
    }

    /// The moment after which the end of a claim is worth a new look. There is none if a node has
    /// refused, since claimants that are refused would wake each other by withdrawing.
    pub fn quiet_since(&self) -> Option<Revision> {
        let is_quiet = self.sites.iter().all(|site| site.rejections.is_empty());
        is_quiet.then_some(self.revision)
    }

    pub fn offers(&self, request: &Request, when: When) -> impl Iterator<Item = Offer> {
        let sites = self.sites.iter().enumerate();
        sites.filter_map(move |(at, site)| site.offer(at, request, when))
    }

    pub fn choose(&self, request: &Request, policy: Policy, when: When) -> Option<Plan> {
        let offers = self.offers(request, when).collect();
        choice::choose(offers, request.count, request.booking(), policy)
    }

    /// What the pool has, in sentences.
    pub fn stock(&self, request: &Request) -> String {
        let mut kinds: BTreeMap<_, (usize, usize)> = BTreeMap::new();
        for site in &self.sites {
            for (_, group, booking) in site.gpus() {
                let (all, free) = kinds.entry((&group.model, group.memory)).or_default();
                *all += 1;
                *free += usize::from(booking.is_empty() && !site.record.draining);
            }
        }
        let kind = |((model, memory), (all, free)): (&(&String, u64), &(usize, usize))| {
            format!("{all} of {model:?} with {} ({free} free)", size(*memory))
        };
        let mut sentences = vec![match self.sites.len() {
            0 => "The pool has no nodes: start `margay node` with this etcd".to_owned(),
            1 => format!(
                "The pool's 1 node has {}",
                list(kinds.iter().map(kind), ", ")
            ),
            n => format!(
                "The pool's {n} nodes have {}",
                list(kinds.iter().map(kind), ", ")
            ),
        }];
        let count = |is: fn(&Site) -> bool| self.sites.iter().filter(|site| is(site)).count();
        let notes = [
            (
                count(|site| site.route.is_none()),
                "Nodes out of this host's reach, for want of --keys, the transport, or a --listen beyond loopback",
            ),
            (
                count(|site| site.record.draining),
                "Nodes that are draining",
            ),
            (
                self.unreadable,
                "Records that are damaged, or of a later release",
            ),
        ];
        let notes = notes.into_iter().filter(|&(count, _)| count > 0);
        sentences.extend(notes.map(|(count, what)| format!("{what}: {count}")));
        if request.count > MAX_NODES {
            sentences.push(format!("One claim can span at most {MAX_NODES} nodes"));
        }
        let mut refusals = self
            .sites
            .iter()
            .filter_map(|site| {
                let reason: String = site.rejections.last()?.reason.chars().take(512).collect();
                Some(format!("Node {}: {}", site.name, inert(&reason)))
            })
            .peekable();
        if refusals.peek().is_some() {
            sentences.push(list(refusals, ". "));
        }
        sentences.join(". ")
    }
}

/// A size as `memory=` takes it.
pub fn size(bytes: u64) -> String {
    let text = format!("{}MiB", bytes >> 20);
    text.parse().map_or(text, |size: Size| size.to_string())
}

fn list(mut items: impl Iterator<Item = String>, between: &str) -> String {
    let first: Vec<_> = items.by_ref().take(MAX_LISTED).collect();
    match items.count() {
        0 => first.join(between),
        more => format!("{}, and {more} more", first.join(between)),
    }
}
