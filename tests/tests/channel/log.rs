//! What the nodes inside this test log, which includes all that their workers say.

use std::sync::{Mutex, Once};

use log::{LevelFilter, Log, Metadata, Record};
use margay_node::Worker;

use crate::raw::await_end;

static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Keeper;

impl Log for Keeper {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        LINES.lock().unwrap().push(record.args().to_string());
    }

    fn flush(&self) {}
}

pub fn capture() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| log::set_logger(&Keeper).unwrap());
    log::set_max_level(LevelFilter::Warn);
}

/// Ends a worker, and returns what was logged of it. A crash or a denied call shows there.
pub fn end(worker: &Worker) -> Vec<String> {
    let mark = format!("worker {}: ", worker.id());
    worker.kill();
    await_end(worker);
    // This waits for the node to have read all.
    worker.end_reason();
    let mut lines = LINES.lock().unwrap();
    let own = lines.extract_if(.., |line| line.contains(&mark));
    own.map(|line| line.split_once(&mark).unwrap().1.to_owned())
        .collect()
}

/// Likewise, for a worker that must end by itself.
pub fn last_words(worker: &Worker) -> Vec<String> {
    await_end(worker);
    end(worker)
}

/// Whether a worker said only that its client broke the protocol.
pub fn is_dismissal(words: &[String]) -> bool {
    matches!(words, [line] if line.starts_with("ending a client"))
}
