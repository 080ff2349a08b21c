//! Helper threads, one for each core but the launcher's.
//!
//! Help is only ever an extra: a launcher does its whole job if no helper is free, so a kernel that
//! never ends cannot hold up another.

use std::sync::{Condvar, Mutex, MutexGuard, Once, PoisonError};

use crate::limits;

type Work<'a> = &'a (dyn Fn() + Sync);

struct Job {
    id: u64,
    /// `None` once there is nothing left to join.
    work: Option<Work<'static>>,
    helpers: usize,
}

struct Board {
    jobs: Vec<Job>,
    next_id: u64,
}

static BOARD: Mutex<Board> = Mutex::new(Board {
    jobs: Vec::new(),
    next_id: 0,
});
static POSTED: Condvar = Condvar::new();
static LEFT: Condvar = Condvar::new();

fn board() -> MutexGuard<'static, Board> {
    BOARD.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Board {
    /// Closes a job to further helpers.
    fn close(&mut self, id: u64) -> &mut Job {
        let job = self.jobs.iter_mut().find(|job| job.id == id);
        let job = job.expect("a job stays posted until its helpers have left");
        job.work = None;
        job
    }
}

/// The means to ask for help with some work.
pub struct Invitation<'a> {
    work: Work<'a>,
    job: Option<u64>,
}

/// Runs `body`, which may invite helpers to call `work`, and then waits for those that came.
pub fn scope(work: Work<'_>, body: impl FnOnce(&mut Invitation<'_>)) {
    body(&mut Invitation { work, job: None });
}

impl Invitation<'_> {
    pub fn is_sent(&self) -> bool {
        self.job.is_some()
    }

    pub fn send(&mut self) {
        static START: Once = Once::new();
        if self.is_sent() {
            return;
        }
        START.call_once(|| {
            for _ in 1..limits::multiprocessors() {
                // Without the thread, kernels only run on fewer cores.
                let _ = std::thread::Builder::new()
                    .name("ptx-helper".into())
                    .spawn(help);
            }
        });
        // SAFETY: helpers call `work` only while counted in the job, and dropping the invitation
        // waits for that count to reach 0. `scope` owns the invitation, so it is always dropped.
        let work = unsafe { std::mem::transmute::<Work<'_>, Work<'static>>(self.work) };
        let mut board = board();
        let id = board.next_id;
        board.next_id += 1;
        board.jobs.push(Job {
            id,
            work: Some(work),
            helpers: 0,
        });
        self.job = Some(id);
        drop(board);
        POSTED.notify_all();
    }
}

impl Drop for Invitation<'_> {
    fn drop(&mut self) {
        let Some(id) = self.job else { return };
        let waited = LEFT.wait_while(board(), |board| board.close(id).helpers > 0);
        waited
            .unwrap_or_else(PoisonError::into_inner)
            .jobs
            .retain(|job| job.id != id);
    }
}

/// Counts a helper out of its job, even if the work panics.
struct Visit(u64);

impl Drop for Visit {
    fn drop(&mut self) {
        board().close(self.0).helpers -= 1;
        LEFT.notify_all();
    }
}

fn help() {
    loop {
        let mut board = board();
        let (work, _visit) = loop {
            let open = board
                .jobs
                .iter_mut()
                .filter_map(|job| Some((job.work?, job)));
            if let Some((work, job)) = open.min_by_key(|(_, job)| job.helpers) {
                job.helpers += 1;
                break (work, Visit(job.id));
            }
            board = POSTED.wait(board).unwrap_or_else(PoisonError::into_inner);
        };
        drop(board);
        work();
    }
}
