//! Making a claim: choose, write the choice in a transaction, and ask the nodes.

use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use margay_node::{ClaimId, Gpu, Hold, Petition, Policy, Rejection};

use crate::choice::Plan;
use crate::etcd::{Entry, Guard, Lease};
use crate::keeper::{self, Keeper};
use crate::record::{Record, VERSION};
use crate::route::{Vantage, host_name};
use crate::view::{Site, View, When};
use crate::{ClaimRecord, Pool, PoolError, Request, Route, Wait};

/// How often a claimant that waits looks again, if no claim ends before.
const LOOK_PERIOD: Duration = Duration::from_secs(2);
/// The most that it hesitates when one does, so that many do not all read the pool at once.
const STAGGER: Duration = Duration::from_millis(200);
/// The most that it hesitates after it has lost a race, for each that it has lost.
const BACK_OFF: Duration = Duration::from_millis(5);

/// Who makes a claim.
#[derive(Clone, Debug, Default)]
pub struct Claimant {
    /// The name of the VM, run or job. A node of this host also finds its limits by that.
    pub name: String,
    /// The SLURM license under which it claims.
    pub license: Option<String>,
    /// Where it would find a node of this host.
    pub sockets: Vec<PathBuf>,
}

/// What a claim has of one node.
#[derive(Clone, Debug)]
pub struct Part {
    /// The node's name in the pool.
    pub node: String,
    /// Where it is.
    pub route: Route,
    /// The GPUs.
    pub gpus: Vec<Gpu>,
}

/// GPUs of the pool's, which are given back on drop.
///
/// Until then its threads renew its lease, and restore it in etcd and at a node that lost it.
#[derive(Debug)]
pub struct Claim {
    id: ClaimId,
    parts: Vec<Part>,
    // The nodes first, so that whoever sees the claim leave etcd finds them ready.
    _holds: Vec<Keeper>,
    _lease: Keeper,
}

impl Claim {
    /// What its tenants show the nodes.
    pub fn id(&self) -> ClaimId {
        self.id
    }

    /// Its GPUs by node, nearest first.
    pub fn parts(&self) -> &[Part] {
        &self.parts
    }
}

impl Pool {
    /// Claims GPUs, and waits for them if the request says so.
    pub fn claim(&self, request: &Request, claimant: &Claimant) -> Result<Claim, PoolError> {
        let mut search = Search {
            pool: self,
            request,
            claimant,
            policy: request.policy.unwrap_or(self.policy),
            vantage: self.vantage(&claimant.sockets),
            // Twelve digits are enough to tell a pool's claims apart, and few enough to read.
            id: ClaimId(fastrand::u64(..1 << 48)),
            lease: None,
        };
        let deadline = match request.wait {
            Wait::No => Some(Instant::now()),
            Wait::For(limit) => Some(Instant::now() + limit),
            Wait::Forever => None,
        };
        for round in 0_u64.. {
            let outcome = search.run();
            search.give_up_lease();
            let (error, revision) = match outcome {
                Ok(Ok(claim)) => return Ok(claim),
                Ok(Err(view)) => (search.shortage(&view), view.quiet_since()),
                Err(error) => (error, None),
            };
            let left = deadline.map(|end| end.saturating_duration_since(Instant::now()));
            // Once it waits, it also waits for etcd or a node to come back.
            let is_hopeless = round == 0 && !matches!(error, PoolError::Busy { .. });
            if is_hopeless || left == Some(Duration::ZERO) {
                return Err(error);
            }
            if round == 0 {
                log::warn!("waiting for {request} of the pool's");
            }
            log::debug!("{error}");
            let limit = left.unwrap_or(LOOK_PERIOD).min(LOOK_PERIOD);
            match revision {
                Some(then) => self.etcd.await_removal(&self.layout.claims, then, limit),
                None => thread::sleep(limit),
            }
            thread::sleep(STAGGER.mul_f32(fastrand::f32()));
        }
        unreachable!("no claimant lives for that many rounds")
    }
}

struct Search<'a> {
    pool: &'a Pool,
    request: &'a Request,
    claimant: &'a Claimant,
    policy: Policy,
    vantage: Vantage,
    id: ClaimId,
    /// Whatever it has written lives by this, which was granted then.
    lease: Option<(Lease, Instant)>,
}

impl Search<'_> {
    /// Returns a claim, or else the view in which there is no room.
    fn run(&mut self) -> Result<Result<Claim, View>, PoolError> {
        let pool = self.pool;
        let mut view = View::for_request(pool, &self.vantage, self.request)?;
        let (mut is_complete, mut races_lost) = (false, 0);
        loop {
            let Some(plan) = view.choose(self.request, self.policy, When::Now) else {
                if is_complete {
                    return Ok(Err(view));
                }
                // A node's record lags behind a claim that has just ended.
                view.read_all_claims(pool)?;
                is_complete = true;
                continue;
            };
            let positions: Vec<_> = plan.iter().map(|&(at, _)| at).collect();
            let guard = |&at: &usize| {
                let Site { name, claims, .. } = &view.sites[at];
                let &(then, _) = claims.as_ref()?;
                Some(Guard::Untouched(pool.layout.claims_on(name), then))
            };
            let Some(guards) = positions.iter().map(guard).collect::<Option<Vec<_>>>() else {
                view.read_claims(pool, &positions)?;
                continue;
            };
            let entries = self.entries(&view, &plan);
            let lease = self.lease()?;
            if !pool.etcd.write(&guards, &entries, lease)? {
                races_lost += 1;
                thread::sleep((BACK_OFF * races_lost.min(50)).mul_f32(fastrand::f32()));
                self.recover(&mut view, &positions)?;
                is_complete = false;
                continue;
            }
            match self.ask_nodes(&view, &plan) {
                Ok(held) => return self.keep(held, lease, entries).map(Ok),
                Err((at, rejection)) => {
                    log::info!("node {} refuses: {rejection}", view.sites[at].name);
                    view.sites[at].rejections.push(rejection);
                    self.give_up_lease();
                }
            }
        }
    }

    /// Catches up after another's transaction has come first.
    fn recover(&mut self, view: &mut View, positions: &[usize]) -> Result<(), PoolError> {
        view.read_claims(self.pool, positions)?;
        let claims = positions.iter().flat_map(|&at| &view.sites[at].claims);
        // It may be our own, sent again after its answer was lost.
        if claims
            .flat_map(|(_, all)| all)
            .any(|(id, _)| *id == self.id)
        {
            self.give_up_lease();
            view.read_claims(self.pool, positions)?;
        }
        // So that the racers do not all run to the same node next.
        fastrand::shuffle(&mut view.sites);
        Ok(())
    }

    fn lease(&mut self) -> Result<Lease, PoolError> {
        // A search does not renew its lease, so it takes a new one when that is due.
        let fresh = self
            .lease
            .filter(|(_, at)| at.elapsed() < self.pool.period());
        let (lease, _) = *self.lease.insert(match fresh {
            Some(fresh) => fresh,
            None => (self.pool.etcd.grant(self.pool.lease)?, Instant::now()),
        });
        Ok(lease)
    }

    fn give_up_lease(&mut self) {
        if let Some((lease, _)) = self.lease.take() {
            self.pool.etcd.revoke(lease);
        }
    }

    fn entries(&self, view: &View, plan: &Plan) -> Vec<Entry> {
        let entry = |(at, gpus): &(usize, Vec<usize>)| {
            let site = &view.sites[*at];
            let record = ClaimRecord {
                version: VERSION,
                holder: self.claimant.name.clone(),
                from: host_name(),
                transport: site.route.iter().map(|it| it.reach().name()).collect(),
                license: self.claimant.license.clone(),
                gpus: gpus.clone(),
                booking: self.request.booking(),
            };
            let prefix = self.pool.layout.claims_on(&site.name);
            (format!("{prefix}{}", self.id), record.to_bytes())
        };
        plan.iter().map(entry).collect()
    }

    /// Returns all the holds, or else the position of a node that refuses, and why.
    fn ask_nodes(&self, view: &View, plan: &Plan) -> Result<Vec<Held>, (usize, Rejection)> {
        let ask = |site: &Site, wanted: &Vec<usize>| {
            let route = site.route.clone().expect("only a node in reach is chosen");
            let petition = Petition {
                id: self.id,
                node: site.name.clone(),
                gpus: wanted.clone(),
                exclusive: self.request.exclusive,
                share: self.request.share,
            };
            let answer = self.vantage.hold(&route, &self.claimant.name, &petition);
            // It must rule out something that was asked, or the search would never end.
            let (hold, gpus) = answer.map_err(|rejection| Rejection {
                gpu: rejection.gpu.filter(|gpu| wanted.contains(gpu)),
                ..rejection
            })?;
            let node = site.name.clone();
            Ok((Part { node, route, gpus }, petition, hold))
        };
        let each = plan.iter();
        each.map(|(at, gpus)| ask(&view.sites[*at], gpus).map_err(|why| (*at, why)))
            .collect()
    }

    fn keep(
        &mut self,
        held: Vec<Held>,
        lease: Lease,
        entries: Vec<Entry>,
    ) -> Result<Claim, PoolError> {
        let parts = held.iter().map(|(part, ..)| part.clone()).collect();
        let keep = |(part, petition, hold)| {
            let (vantage, tenant) = (self.vantage.clone(), self.claimant.name.clone());
            keeper::keep_hold(hold, part, petition, vantage, tenant)
        };
        let claim = Claim {
            id: self.id,
            parts,
            _holds: held.into_iter().map(keep).collect::<Result<_, _>>()?,
            _lease: keeper::keep_lease(self.pool.clone(), self.id, lease, entries)?,
        };
        self.lease = None;
        Ok(claim)
    }

    fn shortage(&self, view: &View) -> PoolError {
        let (wanted, stock) = (self.request.to_string(), view.stock(self.request));
        if view.choose(self.request, self.policy, When::Ever).is_none() {
            return PoolError::Impossible { wanted, stock };
        }
        let cure = match self.request.wait {
            Wait::No => "add ,wait to wait for that",
            _ => "wait for longer, or see who has them with `margay ps`",
        };
        PoolError::Busy {
            wanted,
            cure,
            stock,
        }
    }
}

type Held = (Part, Petition, Hold);
