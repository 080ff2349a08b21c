//! Holds commands back while the client's VM is paused.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

#[derive(Default)]
pub struct Pause {
    paused: AtomicBool,
    /// Whether each queue's thread is inside a call.
    busy: Mutex<Vec<Weak<AtomicBool>>>,
    resumed: Condvar,
}

/// One thread's way past the pause.
pub struct Pass {
    pause: &'static Pause,
    busy: Arc<AtomicBool>,
}

impl Pause {
    pub fn pass(&'static self) -> Pass {
        let busy = Arc::default();
        let mut all = self.busy.lock();
        all.retain(|busy| busy.strong_count() > 0);
        all.push(Arc::downgrade(&busy));
        Pass { pause: self, busy }
    }

    /// Returns once no call is running and none can start.
    pub fn begin(&self) {
        self.paused.store(true, Ordering::SeqCst);
        // Polled, so that a call pays nothing to end. The node's deadline bounds it.
        while self
            .busy
            .lock()
            .iter()
            .filter_map(Weak::upgrade)
            .any(|busy| busy.load(Ordering::SeqCst))
        {
            thread::sleep(Duration::from_millis(1));
        }
    }

    pub fn is_pending(&self) -> bool {
        self.paused.load(Ordering::SeqCst)
    }

    pub fn end(&self) {
        let _lock = self.busy.lock();
        self.paused.store(false, Ordering::SeqCst);
        self.resumed.notify_all();
    }
}

impl Pass {
    /// Waits out any pause, and holds the next one off until [`leave`](Self::leave).
    #[inline]
    pub fn enter(&self) {
        loop {
            self.busy.store(true, Ordering::SeqCst);
            if !self.pause.paused.load(Ordering::SeqCst) {
                return;
            }
            self.leave();
            self.pause
                .resumed
                .wait_while(&mut self.pause.busy.lock(), |_| {
                    self.pause.paused.load(Ordering::SeqCst)
                });
        }
    }

    #[inline]
    pub fn leave(&self) {
        self.busy.store(false, Ordering::Release);
    }
}
