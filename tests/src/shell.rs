//! A shell, here or in a guest, that runs one script after another.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use crate::{Error, OnFile, Result};

/// How much longer than its script a shell may take to answer: time for a slow guest to boot.
const PATIENCE: Duration = Duration::from_secs(200);
/// How long a shell whose input has ended is given to clean up after itself.
const FAREWELL: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub struct Shell {
    process: Child,
    lines: Receiver<String>,
    stderr: File,
}

impl Shell {
    /// Starts `sh` in `folder`, behind the command `launcher`, and waits until it answers.
    pub fn start(launcher: &[String], folder: &Path) -> Result<Self> {
        let words: Vec<&str> = launcher.iter().map(String::as_str).chain(["sh"]).collect();
        let stderr = tempfile::tempfile().on_file(std::env::temp_dir())?;
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).current_dir(folder);
        // cargo points it at its own build folder, whose libraries are not the ones under test.
        command.env_remove("LD_LIBRARY_PATH");
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        command.stderr(stderr.try_clone().on_file(words[0])?);
        let mut process = command.spawn().on_file(words[0])?;

        let (sender, lines) = mpsc::channel();
        let stdout = process.stdout.take().map(BufReader::new);
        thread::spawn(move || {
            let mut lines = stdout
                .into_iter()
                .flat_map(BufRead::lines)
                .map_while(|line| line.ok());
            lines.try_for_each(|line| sender.send(line))
        });
        let mut shell = Self {
            process,
            lines,
            stderr,
        };
        shell.run("true", Duration::ZERO)?;
        Ok(shell)
    }

    /// Runs a script that prints nothing and ends within `limit`, and returns its status.
    pub fn run(&mut self, script: &str, limit: Duration) -> Result<i32> {
        if let Some(stdin) = &mut self.process.stdin {
            // If the shell has gone, the missing answer says so.
            let _ = stdin.write_all(format!("({script}); echo $?\n").as_bytes());
        }
        let answer = self.lines.recv_timeout(limit + PATIENCE);
        answer
            .ok()
            .and_then(|line| line.parse().ok())
            .ok_or_else(|| {
                let mut said = String::new();
                let _ = self
                    .stderr
                    .rewind()
                    .and_then(|()| self.stderr.read_to_string(&mut said));
                Error::Failed(format!("the guest or shell stopped answering\n{said}"))
            })
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        drop(self.process.stdin.take());
        let deadline = Instant::now() + FAREWELL;
        while matches!(self.process.try_wait(), Ok(None)) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(2));
        }
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// Spells a word so that a shell takes it as it is.
pub fn quote(word: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "+,-./:=_".contains(c);
    if !word.is_empty() && word.chars().all(is_plain) {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quoted_words_reach_a_command_unchanged() {
        let mut shell = Shell::start(&[], Path::new("/")).unwrap();
        for word in ["", "a b", "it's", "$(exit 1)", "*", "two\nlines"] {
            let script = format!("set -- {}; exit $(($# * 100 + ${{#1}}))", quote(word));
            let status = shell.run(&script, Duration::ZERO).unwrap();
            assert_eq!(usize::try_from(status), Ok(100 + word.len()), "{word:?}");
        }
    }
}
