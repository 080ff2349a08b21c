//! Counts one thread's calls for the node, in batches, so that threads share no cache line.

use std::mem;

use margay_abi::{Context, Status};
use margay_ledger::Figure;
use margay_wire::command::Header;

use crate::account::Gpu;
use crate::client::Client;

const BATCH: u64 = 32;

#[derive(Default)]
pub struct Tally {
    /// The id of the context of the counted calls, and its device.
    place: Option<(Context, Option<Gpu>)>,
    calls: u64,
    waits: u64,
    errors: u64,
}

impl Tally {
    /// Counts a call that this thread has just made.
    #[inline]
    pub fn count(&mut self, client: &Client, header: &Header, status: Status) {
        if self.calls >= BATCH
            || self
                .place
                .is_none_or(|(context, _)| context != header.context)
        {
            self.flush();
            let first = || client.account.gpus().first().copied();
            let gpu = client.account.current_gpu(&client.driver).or_else(first);
            self.place = Some((header.context, gpu));
        }
        self.calls += 1;
        self.waits += u64::from(!header.has(Header::DEFERRED));
        self.errors += u64::from(!matches!(status, Status::SUCCESS | Status::NOT_READY));
    }

    #[cold]
    pub fn flush(&mut self) {
        if let Some((_, Some(gpu))) = self.place {
            gpu.usage.add(Figure::Calls, self.calls);
            gpu.usage.add(Figure::Waits, mem::take(&mut self.waits));
            gpu.usage.add(Figure::Errors, mem::take(&mut self.errors));
        }
        self.calls = 0;
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        self.flush();
    }
}
