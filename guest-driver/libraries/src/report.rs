//! What the libraries say: refusals always, and each call when `MARGAY_LOG=trace` asks.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::io::Write;
use std::sync::LazyLock;
use std::time::Instant;
use std::{env, io};

use margay_library_table::{Element, Entry, Form, Parameter, Refusal, Returns, Trouble};
use parking_lot::Mutex;

use crate::Function;

thread_local! {
    /// How many replies this thread has waited for.
    static WAITS: Cell<u64> = const { Cell::new(0) };
}

/// Writes a line to standard error. A closed one is no reason to fail.
fn say(line: &str) {
    let _ = io::stderr().write_all(format!("margay: {line}\n").as_bytes());
}

/// Says something that a program's loop could repeat without end.
pub fn once(line: String) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if SAID.lock().insert(line.clone()) {
        say(&line);
    }
}

pub fn refusal(entry: &Entry, Refusal { trouble, reason }: &Refusal) {
    let verdict = match trouble {
        Trouble::Unsupported => "is not supported",
        _ => "failed",
    };
    once(format!("{} {verdict}: {reason}", entry.name));
}

pub fn count_wait() {
    WAITS.set(WAITS.get() + 1);
}

/// When a traced call began, and how often its thread had waited by then.
pub struct Trace(Instant, u64);

impl Trace {
    pub fn begin() -> Option<Self> {
        static TRACING: LazyLock<bool> =
            LazyLock::new(|| env::var_os("MARGAY_LOG").is_some_and(|level| level == "trace"));
        TRACING.then(|| Self(Instant::now(), WAITS.get()))
    }

    #[cold]
    pub fn end(self, Function { library, entry, .. }: Function, words: &[u64], value: u64) {
        let (elapsed, waits) = (self.0.elapsed(), WAITS.get() - self.1);
        let arguments: Vec<_> = entry
            .parameters
            .iter()
            .zip(words)
            .map(|(it, &word)| show(it, word))
            .collect();
        let status = u32::try_from(value)
            .ok()
            .filter(|_| entry.returns == Returns::Status);
        let name = status.and_then(|status| library.table().status_name(status));
        let value = name.map_or_else(|| value.to_string(), str::to_owned);
        say(&format!(
            "{}({}) = {value} in {elapsed:.1?}, waits: {waits}",
            entry.name,
            arguments.join(", ")
        ));
    }
}

fn show(parameter: &Parameter, word: u64) -> String {
    let (name, word) = (&parameter.name, parameter.extend(word));
    match parameter.form {
        Form::Value(Element::Signed(_)) => format!("{name}: {}", word.cast_signed()),
        Form::Value(Element::Unsigned(_)) => format!("{name}: {word}"),
        Form::Value(Element::Float(4)) => format!(
            "{name}: {}",
            f32::from_bits(word.try_into().unwrap_or_default())
        ),
        Form::Value(Element::Float(_)) => format!("{name}: {}", f64::from_bits(word)),
        _ => format!("{name}: {word:#x}"),
    }
}
