//! A process that runs [`serve`](crate::serve), and times work when asked.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::counts::Counts;
use crate::{Error, Work};

/// What one turn at some work came to.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Turn {
    /// The median time of one operation.
    pub seconds: f64,
    /// How many were done.
    pub operations: f64,
    /// What all of them cost besides time.
    pub counts: Counts,
}

impl Turn {
    /// One operation, which began at `start` and has just ended.
    pub fn once(start: Instant) -> Self {
        Self {
            seconds: start.elapsed().as_secs_f64(),
            operations: 1.0,
            ..Self::default()
        }
    }
}

pub struct Side {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Side {
    pub fn start(mut command: Command) -> Result<Self, Error> {
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let answers = BufReader::new(child.stdout.take().ok_or(Error::Ended)?);
        Ok(Self { child, answers })
    }

    /// The process that the command became.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Has it take a turn after those that it was asked for before.
    pub fn ask(&mut self, work: Work) -> Result<(), Error> {
        let requests = self.child.stdin.as_mut().ok_or(Error::Ended)?;
        let line = serde_json::to_string(&work)? + "\n";
        (requests.write_all(line.as_bytes())).map_err(|_| Error::Ended)
    }

    /// Waits for the end of the next turn that it was asked for.
    pub fn answer(&mut self) -> Result<Turn, Error> {
        let mut answer = String::new();
        self.answers.read_line(&mut answer)?;
        serde_json::from_str(&answer).map_err(|_| Error::Ended)
    }

    pub fn take_turn(&mut self, work: Work) -> Result<Turn, Error> {
        self.ask(work)?;
        self.answer()
    }

    /// The seconds that `work` takes, over one turn.
    pub fn time(&mut self, work: Work) -> Result<f64, Error> {
        Ok(self.take_turn(work)?.seconds)
    }
}

impl Drop for Side {
    fn drop(&mut self) {
        // Waiting closes its input, which ends it. A failure has already shown as a missing answer.
        let _ = self.child.wait();
    }
}
