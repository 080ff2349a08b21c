//! Queues of jobs that run in order, on threads that sleep when there is nothing to do.
//!
//! A queue borrows a thread for as long as it has jobs, so a job that blocks stops no other
//! queue. A job can wait only for jobs pushed before it, so waits cannot form a cycle.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::thread;

use parking_lot::{Condvar, Mutex, MutexGuard};

/// How many unfinished jobs make [`Queue::wait_for_room`] block.
const MAX_PENDING: u64 = 1024;
/// How many threads stay, asleep, when their queues run dry.
const MAX_SPARE_THREADS: usize = 16;

/// Something to do.
pub type Job = Box<dyn FnOnce() + Send>;

/// A point in a queue, reached when the jobs up to it have finished.
#[derive(Clone)]
pub struct Marker {
    queue: Arc<Queue>,
    position: u64,
}

impl Marker {
    /// Whether the point has been reached.
    pub fn is_reached(&self) -> bool {
        self.queue.finished.load(Ordering::Acquire) >= self.position
    }

    /// Whether the point lies in `queue`.
    pub fn is_in(&self, queue: &Arc<Queue>) -> bool {
        Arc::ptr_eq(&self.queue, queue)
    }

    /// Sleeps until the point is reached.
    pub fn wait(&self) {
        self.queue.wait_until(self.position);
    }
}

/// Jobs that run one after another.
#[derive(Default)]
pub struct Queue {
    state: Mutex<State>,
    progress: Condvar,
    // Both counts change only under the lock.
    pushed: AtomicU64,
    finished: AtomicU64,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<(Vec<Marker>, Job)>,
    /// The nearest position that a sleeper waits for.
    wake_at: Option<u64>,
}

impl Queue {
    /// The point after the last job, unless every job has finished.
    pub fn unfinished(self: &Arc<Self>) -> Option<Marker> {
        let position = self.pushed.load(Ordering::Acquire);
        (self.finished.load(Ordering::Acquire) < position).then(|| self.marker(position))
    }

    /// Blocks while the queue is full.
    pub fn wait_for_room(&self) {
        self.wait_until((self.pushed.load(Ordering::Acquire) + 1).saturating_sub(MAX_PENDING));
    }

    /// Adds a job that starts once `after` are reached, and returns the point after it.
    pub fn push(self: &Arc<Self>, after: Vec<Marker>, job: Job) -> Marker {
        let mut state = self.state.lock();
        let was_idle = self.is_idle(&state);
        state.waiting.push_back((after, job));
        let position = self.pushed.fetch_add(1, Ordering::AcqRel) + 1;
        drop(state);
        if was_idle {
            lend_thread(self.clone());
        }
        self.marker(position)
    }

    /// Runs a job on this thread if nothing is ahead of it, and otherwise gives it back.
    pub fn try_run_here<F: FnOnce()>(self: &Arc<Self>, job: F) -> Result<(), F> {
        let state = self.state.lock();
        if !self.is_idle(&state) {
            return Err(job);
        }
        self.pushed.fetch_add(1, Ordering::AcqRel);
        drop(state);
        job();
        if !self.finish_job().waiting.is_empty() {
            lend_thread(self.clone());
        }
        Ok(())
    }

    fn marker(self: &Arc<Self>, position: u64) -> Marker {
        Marker {
            queue: self.clone(),
            position,
        }
    }

    /// A queue that is not idle has exactly one thread that will run its jobs.
    fn is_idle(&self, _locked: &State) -> bool {
        self.finished.load(Ordering::Relaxed) == self.pushed.load(Ordering::Relaxed)
    }

    fn wait_until(&self, position: u64) {
        let is_reached = || self.finished.load(Ordering::Acquire) >= position;
        if is_reached() {
            return;
        }
        let mut state = self.state.lock();
        while !is_reached() {
            state.wake_at = Some(state.wake_at.map_or(position, |other| other.min(position)));
            self.progress.wait(&mut state);
        }
    }

    fn finish_job(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        let finished = self.finished.fetch_add(1, Ordering::AcqRel) + 1;
        if state
            .wake_at
            .take_if(|position| *position <= finished)
            .is_some()
        {
            self.progress.notify_all();
        }
        state
    }

    fn drain(&self) {
        let mut next = self.state.lock().waiting.pop_front();
        while let Some((after, job)) = next {
            after.into_iter().for_each(|marker| marker.wait());
            job();
            next = self.finish_job().waiting.pop_front();
        }
    }
}

/// Has a spare thread, or a new one, drain a queue.
fn lend_thread(queue: Arc<Queue>) {
    static SPARE: Mutex<Vec<SyncSender<Arc<Queue>>>> = Mutex::new(Vec::new());
    let spare = SPARE.lock().pop();
    let thread = spare.unwrap_or_else(|| {
        let (sender, queues) = mpsc::sync_channel::<Arc<Queue>>(1);
        let itself = sender.clone();
        spawn_thread("cpu-stream", move || {
            for queue in queues {
                queue.drain();
                let mut spare = SPARE.lock();
                if spare.len() == MAX_SPARE_THREADS {
                    break;
                }
                spare.push(itself.clone());
            }
        });
        sender
    });
    // A thread that offered itself is waiting for this.
    let _ = thread.send(queue);
}

/// Starts one of the driver's threads. Accepted work cannot be refused, so failure is fatal.
pub fn spawn_thread(name: &str, body: impl FnOnce() + Send + 'static) {
    // Host functions expect the stack that C gives a thread.
    let builder = thread::Builder::new().name(name.into()).stack_size(8 << 20);
    let body = || {
        reset_floating_point();
        body();
    };
    if let Err(error) = builder.spawn(body) {
        crate::output::report(format_args!(
            "cannot start a thread: {error}; raise the limit on processes or on memory"
        ));
        std::process::abort();
    }
}

/// A new thread inherits its maker's rounding and flushing modes, which must not reach kernels.
fn reset_floating_point() {
    unsafe extern "C" {
        fn fesetenv(environment: *const std::ffi::c_void) -> std::ffi::c_int;
    }
    // SAFETY: the C libraries of Linux define `FE_DFL_ENV` as this value, and Rust assumes it.
    unsafe { fesetenv(std::ptr::without_provenance(usize::MAX)) };
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gate(queue: &Arc<Queue>) -> (mpsc::Sender<()>, Marker) {
        let (open, opened) = mpsc::channel();
        (
            open,
            queue.push(vec![], Box::new(move || opened.recv().unwrap())),
        )
    }

    #[test]
    fn a_blocked_queue_stops_only_the_jobs_that_wait_for_it() {
        let [blocked, dependent, free] = [(); 3].map(|()| Arc::new(Queue::default()));
        let (open, opened) = gate(&blocked);
        let last = dependent.push(vec![opened], Box::new(|| ()));
        free.push(vec![], Box::new(|| ())).wait();
        assert!(!last.is_reached() && blocked.try_run_here(|| ()).is_err());
        open.send(()).unwrap();
        last.wait();
        assert!(blocked.unfinished().is_none() && blocked.try_run_here(|| ()).is_ok());
    }

    #[test]
    fn jobs_from_many_threads_run_alone_and_in_order() {
        const JOBS: usize = 3000;
        let queue = Arc::new(Queue::default());
        let done = Arc::new(Mutex::new([0; 3]));
        thread::scope(|scope| {
            for thread in 0..3 {
                let (queue, done) = (&queue, &done);
                scope.spawn(move || {
                    for index in 0..JOBS {
                        let done = done.clone();
                        let job = move || {
                            let mut done = done.try_lock().expect("jobs do not overlap");
                            done[thread] += usize::from(done[thread] == index);
                        };
                        queue.wait_for_room();
                        if let Err(job) = queue.try_run_here(job) {
                            queue.push(vec![], Box::new(job));
                        }
                    }
                });
            }
        });
        queue.unfinished().inspect(|last| last.wait());
        assert_eq!(*done.lock(), [JOBS; 3]);
    }
}
