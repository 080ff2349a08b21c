//! A process that runs [`serve`](crate::serve), and times work when asked.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use crate::{Error, Work};

/// What one turn at some work came to.
#[derive(Clone, Copy, Debug)]
pub struct Turn {
    /// The median time of one operation.
    pub seconds: f64,
    /// How many were done.
    pub operations: f64,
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

    pub fn take_turn(&mut self, work: Work) -> Result<Turn, Error> {
        let requests = self.child.stdin.as_mut().ok_or(Error::Ended)?;
        requests
            .write_all(format!("{work}\n").as_bytes())
            .map_err(|_| Error::Ended)?;
        let mut answer = String::new();
        self.answers.read_line(&mut answer)?;
        let mut numbers = answer.split_whitespace().map(str::parse);
        match (numbers.next(), numbers.next()) {
            (Some(Ok(seconds)), Some(Ok(operations))) => Ok(Turn {
                seconds,
                operations,
            }),
            _ => Err(Error::Ended),
        }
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
