//! The gateway's half of bulk data: moves, as one-sided reads and writes striped across lanes.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use margay_verbs::{Access, Buffer, Completion, Connection, Depths, Operation, Region, Remote};
use margay_wire::codec::Malformed;
use margay_wire::patience::Patience;
use rustix::event::{PollFd, PollFlags};

use super::rails::Rails;
use crate::Tuning;
use crate::link::{Carrier, Grant, Job, LinkError, Moves, SILENCE_LIMIT, sleep_on};

/// A move is cut into a stripe for each rail, but none shorter than this.
const SHORTEST_STRIPE: usize = 64 << 10;
/// No pipeline has more stripes on one lane, and completion queues have limits.
const DEEPEST_LANE: usize = 256;
/// The work requests of a delivery, which is the most that a stripe takes.
const REQUESTS_PER_STRIPE: usize = 2;
/// How often lanes that have work are looked at, in case one has stalled.
const WATCH: Duration = Duration::from_millis(500);

/// A part of a move that one operation carries.
#[derive(Clone, Copy)]
struct Stripe {
    job: u64,
    is_delivery: bool,
    grant: Grant,
    /// How far into the client's region it starts.
    skip: u64,
    ring: usize,
    /// How far into the ring.
    offset: usize,
    len: u32,
}

struct Lane {
    connection: Connection,
    rail: usize,
    /// They complete in this order.
    stripes: VecDeque<Stripe>,
    bytes_in_flight: u64,
    /// When it last finished a stripe, or got one while it had none.
    moved: Instant,
}

/// Carries out one worker's moves.
pub struct OneSided {
    // Dropped first, which stops all work.
    lanes: Vec<Lane>,
    /// The rings that have been used, each registered in every domain. Moving straight to a GPU's
    /// memory would take only another kind of region here.
    rings: HashMap<usize, Vec<Region>>,
    /// For each domain, a place for bytes that nobody wants.
    scratch: Vec<Buffer>,
    rails: Rails,
    stripes_per_lane: usize,
    longest_stripe: u32,
    /// The lane that is first in line among equals.
    turn: usize,
    /// The unfinished jobs by number, and how many of their stripes are unfinished.
    jobs: HashMap<u64, (Job, usize)>,
    jobs_taken: u64,
    /// Stripes for which no lane has had room.
    waiting: VecDeque<Stripe>,
    completions: Vec<Completion>,
    /// For each rail, the bytes fetched and delivered.
    carried: Vec<[u64; 2]>,
    client: IpAddr,
}

impl OneSided {
    /// What a lane must hold.
    pub fn depths(tuning: Tuning) -> Depths {
        let send = tuning
            .capacity()
            .min(DEEPEST_LANE)
            .try_into()
            .unwrap_or(u16::MAX);
        Depths { send, receive: 0 }
    }

    /// Uses connections of those depths, each with its rail.
    pub fn new(
        rails: Rails,
        lanes: Vec<(usize, Connection)>,
        depths: Depths,
        client: IpAddr,
    ) -> Result<Self, LinkError> {
        let lane = |(rail, connection)| Lane {
            connection,
            rail,
            stripes: VecDeque::new(),
            bytes_in_flight: 0,
            moved: Instant::now(),
        };
        let scratch = rails
            .domains()
            .iter()
            .map(|domain| Buffer::new(domain, 1, Access::Local));
        let limits = (0..rails.count()).map(|rail| rails.port(rail).longest_message());
        Ok(Self {
            lanes: lanes.into_iter().map(lane).collect(),
            rings: HashMap::new(),
            scratch: scratch.collect::<Result<_, _>>()?,
            stripes_per_lane: usize::from(depths.send) / REQUESTS_PER_STRIPE,
            longest_stripe: limits.min().unwrap_or(0).max(1),
            turn: 0,
            jobs: HashMap::new(),
            jobs_taken: 0,
            waiting: VecDeque::new(),
            completions: Vec::new(),
            carried: vec![[0; 2]; rails.count()],
            rails,
            client,
        })
    }

    /// Does all that can be done at once, and returns whether there was anything.
    fn step(&mut self, moves: &Moves) -> Result<bool, LinkError> {
        let jobs_before = self.jobs_taken;
        let now = Instant::now();
        let has_completed = self.reap(moves)?;
        self.check_lanes(now)?;
        self.dispatch()?;
        while let Some(job) = moves.try_next()? {
            self.cut(job, moves)?;
            self.dispatch()?;
        }
        Ok(has_completed || self.jobs_taken > jobs_before)
    }

    /// Heartbeats cross only the first rail, and not every adapter gives up on a dead one in time.
    fn check_lanes(&self, now: Instant) -> Result<(), LinkError> {
        let mut busy = self.lanes.iter().filter(|lane| !lane.stripes.is_empty());
        match busy.find(|lane| now.saturating_duration_since(lane.moved) >= SILENCE_LIMIT) {
            Some(lane) => Err(LinkError::Failed(format!(
                "the rail from the node's {} has stalled: check its cable, or leave it out of MARGAY_RAILS",
                self.rails.port(lane.rail)
            ))),
            None => Ok(()),
        }
    }

    /// Queues a job's stripes.
    fn cut(&mut self, job: Job, moves: &Moves) -> Result<(), LinkError> {
        let (buffers, ring_len) = (moves.buffers(), moves.shape().ring_len());
        let share = job
            .bounce()
            .len()
            .div_ceil(self.rails.count())
            .next_multiple_of(SHORTEST_STRIPE);
        let stripe_len = u32::try_from(share)
            .unwrap_or(u32::MAX)
            .min(self.longest_stripe);
        let waiting_before = self.waiting.len();
        self.jobs_taken += 1;
        for piece in job.pieces() {
            let start = piece.bounce.start().addr().get() - buffers.start().addr().get();
            self.register(start / ring_len, moves)?;
            for done in (0..piece.bounce.len()).step_by(stripe_len as usize) {
                let left = u32::try_from(piece.bounce.len() - done).unwrap_or(u32::MAX);
                self.waiting.push_back(Stripe {
                    job: self.jobs_taken,
                    is_delivery: job.is_delivery(),
                    grant: piece.grant,
                    skip: piece.skip + done as u64,
                    ring: start / ring_len,
                    offset: start % ring_len + done,
                    len: left.min(stripe_len),
                });
            }
        }
        self.jobs
            .insert(self.jobs_taken, (job, self.waiting.len() - waiting_before));
        Ok(())
    }

    /// Registers a ring when it is first used, since most clients use few and registering pins it.
    fn register(&mut self, ring: usize, moves: &Moves) -> Result<(), LinkError> {
        if self.rings.contains_key(&ring) {
            return Ok(());
        }
        let len = moves.shape().ring_len();
        let span = moves
            .buffers()
            .part(ring * len, len)
            .ok_or(Malformed::Impossible("ring"))?;
        let regions = self.rails.domains().iter().map(|domain| {
            // SAFETY: the worker may change it at any time, and `run` drops the region while it
            // still borrows `moves`.
            unsafe { Region::new(domain, span.start(), len, Access::Local) }
        });
        self.rings.insert(ring, regions.collect::<Result<_, _>>()?);
        Ok(())
    }

    /// Gives each waiting stripe to the lane with the least to do, so a slower rail gets less.
    fn dispatch(&mut self) -> Result<(), LinkError> {
        while let Some(&stripe) = self.waiting.front() {
            let in_turn = (self.turn..self.lanes.len()).chain(0..self.turn);
            let with_room =
                in_turn.filter(|&lane| self.lanes[lane].stripes.len() < self.stripes_per_lane);
            let Some(lane) = with_room.min_by_key(|&lane| self.lanes[lane].bytes_in_flight) else {
                break;
            };
            self.post(stripe, lane)?;
            self.waiting.pop_front();
            self.turn = (lane + 1) % self.lanes.len();
        }
        Ok(())
    }

    fn post(&mut self, stripe: Stripe, index: usize) -> Result<(), LinkError> {
        let (lane, id) = (&mut self.lanes[index], Some(index as u64));
        let domain = self.rails.domain_index(lane.rail);
        let near = self.rings[&stripe.ring][domain].span(stripe.offset, stripe.len);
        let key = stripe.grant.0[lane.rail]
            .try_into()
            .map_err(|_| Malformed::Impossible("remote key"))?;
        let far = Remote {
            offset: stripe.skip,
            key,
        };
        if stripe.is_delivery {
            // An acknowledged write may still be crossing the client's bus when a reply overtakes it
            // on another rail. A read behind it cannot complete until it has landed.
            let last = Remote {
                offset: far.offset + u64::from(stripe.len) - 1,
                key,
            };
            let flush = Operation::Read(self.scratch[domain].region().span(0, 1), last);
            lane.connection
                .post([(Operation::Write(near, far), None), (flush, id)])?;
        } else {
            lane.connection.post([(Operation::Read(near, far), id)])?;
        }
        if lane.stripes.is_empty() {
            lane.moved = Instant::now();
        }
        lane.bytes_in_flight += u64::from(stripe.len);
        lane.stripes.push_back(stripe);
        Ok(())
    }

    /// Finishes the jobs whose last stripes have completed, and returns whether any stripe has.
    fn reap(&mut self, moves: &Moves) -> Result<bool, LinkError> {
        const UNASKED: Malformed = Malformed::Impossible("RDMA completion");
        for domain in self.rails.domains() {
            domain.poll(&mut self.completions)?;
        }
        let has_completed = !self.completions.is_empty();
        for completion in self.completions.drain(..) {
            let lane = match completion {
                Completion::Done(id) => usize::try_from(id)
                    .ok()
                    .and_then(|id| self.lanes.get_mut(id)),
                Completion::Received { .. } => None,
            };
            let lane = lane.ok_or(UNASKED)?;
            let stripe = lane.stripes.pop_front().ok_or(UNASKED)?;
            lane.moved = Instant::now();
            lane.bytes_in_flight -= u64::from(stripe.len);
            self.carried[lane.rail][usize::from(stripe.is_delivery)] += u64::from(stripe.len);
            let (_, unfinished) = self.jobs.get_mut(&stripe.job).ok_or(UNASKED)?;
            *unfinished -= 1;
            if *unfinished == 0
                && let Some((job, _)) = self.jobs.remove(&stripe.job)
            {
                moves.finish(job)?;
            }
        }
        Ok(has_completed)
    }

    /// Sleeps until there is a move or a completion.
    fn sleep(&mut self, moves: &Moves) -> Result<(), LinkError> {
        if !self.jobs.is_empty() {
            self.rails
                .domains()
                .iter()
                .try_for_each(|domain| domain.arm())?;
            if self.step(moves)? {
                return Ok(());
            }
        }
        let domains = self.rails.domains();
        let sources = domains.iter().map(AsFd::as_fd).chain([moves.as_fd()]);
        let mut sources: Vec<_> = sources
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
            .collect();
        sleep_on(&mut sources, (!self.jobs.is_empty()).then_some(WATCH))?;
        for (domain, source) in domains.iter().zip(&sources) {
            if !source.revents().is_empty() {
                domain.clear();
            }
        }
        Ok(())
    }
}

impl Carrier for OneSided {
    fn run(mut self: Box<Self>, moves: &Moves) -> LinkError {
        let mut patience = Patience::default();
        loop {
            let mut outcome = self.step(moves);
            // Only the queues are polled, which takes no system call.
            if matches!(outcome, Ok(false)) && !self.jobs.is_empty() {
                patience.poll(|| {
                    outcome = self.reap(moves);
                    !matches!(outcome, Ok(false))
                });
            }
            let outcome =
                outcome.and_then(|is_busy| if is_busy { Ok(()) } else { self.sleep(moves) });
            if let Err(error) = outcome {
                return error;
            }
        }
    }
}

impl Drop for OneSided {
    fn drop(&mut self) {
        for (rail, [fetched, delivered]) in self.carried.iter().enumerate() {
            let (port, client) = (self.rails.port(rail), self.client);
            log::info!(
                "rail {port} carried {fetched} bytes from {client} and {delivered} bytes to it"
            );
        }
    }
}
