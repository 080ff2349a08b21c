//! What the checks find, printed as they find it.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use margay_node::inert;

#[derive(Debug, Default)]
pub struct Report {
    faults: usize,
    warnings: usize,
}

/// One link of the chain. Every message about a fault gives its cause, a colon, and its cure.
pub struct Link<'a> {
    report: &'a mut Report,
    name: &'static str,
}

impl Report {
    pub fn on(&mut self, name: &'static str) -> Link<'_> {
        Link { report: self, name }
    }

    pub fn faults(&self) -> usize {
        self.faults
    }

    pub fn finish(self) -> ExitCode {
        let count = |number: usize, noun: &str| match number {
            0 => format!("no {noun}"),
            1 => format!("1 {noun}"),
            _ => format!("{number} {noun}s"),
        };
        let (faults, warnings) = (count(self.faults, "fault"), count(self.warnings, "warning"));
        let _ = writeln!(io::stdout(), "\nFound {faults} and {warnings}.");
        ExitCode::from(u8::from(self.faults > 0))
    }
}

impl Link<'_> {
    pub fn ok(&mut self, text: impl Display) {
        self.print("ok", &text);
    }

    /// Something that may be as it is meant to be.
    pub fn warning(&mut self, text: impl Display) {
        self.report.warnings += 1;
        self.print("warning", &text);
    }

    pub fn fault(&mut self, text: impl Display) {
        self.report.faults += 1;
        self.print("FAULT", &text);
    }

    /// A fault if it is `certain` to matter, and otherwise a warning.
    pub fn trouble(&mut self, certain: bool, text: impl Display) {
        match certain {
            true => self.fault(text),
            false => self.warning(text),
        }
    }

    fn print(&self, verdict: &str, text: &dyn Display) {
        // Names come from files and nodes. A reader that has gone changes no verdict.
        let text = inert(&format!("{text:#}"));
        let _ = writeln!(io::stdout(), "{verdict:8}{:11}{text}", self.name);
    }
}
