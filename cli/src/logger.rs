//! The log: lines on standard error, at the level that `MARGAY_LOG` names.

use std::io::{self, Write};

use log::{LevelFilter, Log, Metadata, Record};

struct Logger;

impl Log for Logger {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        // A guest's text must not forge a line or steer a terminal.
        let text = margay_node::inert(&record.args().to_string());
        // One write, so that the lines of several processes do not mix. A closed log is no failure.
        let _ = io::stderr().write_all(format!("margay: {text}\n").as_bytes());
    }

    fn flush(&self) {}
}

pub fn install() {
    let level = std::env::var("MARGAY_LOG")
        .ok()
        .and_then(|level| level.parse().ok());
    if log::set_logger(&Logger).is_ok() {
        log::set_max_level(level.unwrap_or(LevelFilter::Warn));
    }
}
