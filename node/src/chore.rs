//! A thread that does something for a node now and then, and sleeps while there is nothing to do.

use std::sync::{Arc, OnceLock, Weak};
use std::thread::{self, Thread};
use std::time::Duration;

use crate::authority::Authority;

/// It is started at its first use, and ends with its node.
#[derive(Debug, Default)]
pub struct Chore(OnceLock<Option<Thread>>);

impl Chore {
    /// Has the work done soon. It returns when to do it again, if it knows.
    pub fn rouse(
        &self,
        name: &str,
        authority: &Arc<Authority>,
        mut work: impl FnMut(&Authority) -> Option<Duration> + Send + 'static,
    ) {
        let authority: Weak<_> = Arc::downgrade(authority);
        let repeat = move || {
            while let Some(period) = authority.upgrade().map(|authority| work(&authority)) {
                period.map_or_else(thread::park, thread::park_timeout);
            }
        };
        let start = || match thread::Builder::new().name(name.to_owned()).spawn(repeat) {
            Ok(handle) => Some(handle.thread().clone()),
            Err(error) => {
                log::error!(
                    "cannot start the node's {name}: {error}; raise the limit on processes, and restart"
                );
                None
            }
        };
        self.0.get_or_init(start).iter().for_each(Thread::unpark);
    }
}

impl Drop for Chore {
    fn drop(&mut self) {
        self.0.get().into_iter().flatten().for_each(Thread::unpark);
    }
}
