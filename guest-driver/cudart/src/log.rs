//! What the runtime prints: a line when something is wrong, and the trace that `MARGAY_LOG` asks for.

use std::collections::BTreeSet;
use std::fmt::{self, Debug};
use std::io::{self, Write};
use std::sync::{LazyLock, Mutex};
use std::time::Instant;

use margay_abi::{Result, Status};

use crate::{errors, lock};

static TRACING: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os("MARGAY_LOG").is_some_and(|level| level == "trace"));

fn print(message: &str) {
    // One write keeps the lines of several threads apart. A failure has nowhere to be reported.
    let _ = io::stderr().write_all(format!("margay: {message}\n").as_bytes());
}

/// Prints a message, unless it has been printed before.
#[cold]
pub fn once(message: String) {
    static PRINTED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if lock(&PRINTED).insert(message.clone()) {
        print(&message);
    }
}

/// Says that something is not supported, and returns the error for it.
pub fn unsupported(what: &str, reason: &str) -> Status {
    once(format!("{what} is not supported, because {reason}"));
    Status::NOT_SUPPORTED
}

/// The time, if calls are being traced.
#[inline]
pub fn start() -> Option<Instant> {
    TRACING.then(Instant::now)
}

/// Traces a call that has returned.
#[cold]
pub fn call(name: &str, args: &[(&str, &dyn Debug)], result: Result, started: Instant) {
    let elapsed = started.elapsed();
    let show = |(name, value): &(&str, &dyn Debug)| format!("{name}: {value:?}");
    let args = args.iter().map(show).collect::<Vec<_>>().join(", ");
    let outcome = errors::name(result.into()).to_string_lossy();
    print(&format!("{name}({args}) = {outcome} in {elapsed:.1?}"));
}

/// What a pointer argument points at, or `_` if it is null or the call left it alone.
pub struct Given<T>(pub Option<T>);

impl<T: Debug> Debug for Given<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Some(value) => value.fmt(f),
            None => f.write_str("_"),
        }
    }
}
