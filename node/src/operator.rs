//! The control socket, which answers only root and the node's own user.
//!
//! A connection carries one line of JSON each way.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::net::sockopt::socket_peercred;
use rustix::process::geteuid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Survey;
use crate::authority::Authority;
use crate::service::{Reloader, control_path};

const VERSION: u32 = 1;
const MAX_REQUEST_LEN: u64 = 64 << 10;
const PATIENCE: Duration = Duration::from_secs(30);

/// Whom to evict.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    /// The client with this id.
    Client(u32),
    /// All the clients of the tenant with this name.
    Tenant(String),
    /// Every client.
    All,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Command {
    Survey,
    Evict(Target),
    Drain(bool),
    Reload,
}

#[derive(Serialize, Deserialize)]
struct Request<C> {
    version: u32,
    command: C,
}

/// Why the node did not do what its operator asked.
#[derive(Debug, thiserror::Error)]
pub enum OperatorError {
    /// It was not reached.
    #[error(
        "cannot reach a node at {0:?} ({1}): check that `margay node` is running, name its socket with --node, and be root or the node's user"
    )]
    Unreachable(PathBuf, io::Error),
    /// It said why.
    #[error("{0}")]
    Refused(String),
}

/// The operator's way to a running `margay node`.
#[derive(Debug)]
pub struct Operator(PathBuf);

impl Operator {
    /// For the node whose tenants connect at `socket`.
    pub fn of(socket: &Path) -> Self {
        Self(control_path(socket))
    }

    /// Who uses what.
    pub fn survey(&self) -> Result<Survey, OperatorError> {
        self.ask(Command::Survey)
    }

    /// Kills clients' workers, and returns their ids.
    pub fn evict(&self, target: Target) -> Result<Vec<u32>, OperatorError> {
        self.ask(Command::Evict(target))
    }

    /// Has the node refuse new clients, or take them again.
    pub fn set_draining(&self, is_draining: bool) -> Result<(), OperatorError> {
        self.ask(Command::Drain(is_draining))
    }

    /// Has the node read its configuration again, and returns the keys that need a restart.
    pub fn reload(&self) -> Result<Vec<String>, OperatorError> {
        self.ask(Command::Reload)
    }

    fn ask<T: DeserializeOwned>(&self, command: Command) -> Result<T, OperatorError> {
        let exchange = || -> io::Result<Result<T, String>> {
            let stream = UnixStream::connect(&self.0)?;
            stream.set_read_timeout(Some(PATIENCE))?;
            send(
                &stream,
                &Request {
                    version: VERSION,
                    command,
                },
            )?;
            receive(&stream)
        };
        let answer =
            exchange().map_err(|error| OperatorError::Unreachable(self.0.clone(), error))?;
        answer.map_err(OperatorError::Refused)
    }
}

fn send(mut stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all((serde_json::to_string(message)? + "\n").as_bytes())
}

fn receive<T: DeserializeOwned>(stream: impl Read) -> io::Result<T> {
    let mut line = String::new();
    BufReader::new(stream).read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

/// The node's end.
pub(crate) fn serve(
    authority: &Authority,
    reloader: &Reloader,
    stream: &UnixStream,
) -> io::Result<()> {
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.set_write_timeout(Some(PATIENCE))?;
    let user = socket_peercred(stream)?.uid;
    let request: Request<Value> = receive(stream.take(MAX_REQUEST_LEN))?;
    // The socket's mode says the same, but a mode can be changed by mistake.
    let answer = if !user.is_root() && user != geteuid() {
        Err("only root and the node's own user may operate it".to_owned())
    } else {
        match serde_json::from_value(request.command) {
            Ok(command) if request.version == VERSION => carry_out(authority, reloader, command),
            _ => Err("the node is of another release, and does not know that command: use its own `margay`".to_owned()),
        }
    };
    send(stream, &answer)
}

fn carry_out(
    authority: &Authority,
    reloader: &Reloader,
    command: Command,
) -> Result<Value, String> {
    Ok(match command {
        Command::Survey => json!(Survey::of(authority)),
        Command::Evict(target) => json!(evict(authority, &target)?),
        Command::Drain(is_draining) => {
            let mut state = authority.state.lock();
            state.is_draining = is_draining;
            state.announce();
            Value::Null
        }
        Command::Reload => json!(reloader.reload(authority)?),
    })
}

fn evict(authority: &Authority, target: &Target) -> Result<Vec<u32>, String> {
    let mut state = authority.state.lock();
    let mut evicted = Vec::new();
    for (name, account) in &mut state.accounts {
        let is_meant = |&(_, id): &(usize, u32)| match target {
            Target::Client(wanted) => id == *wanted,
            Target::Tenant(wanted) => name == wanted || account.tenant == *wanted,
            Target::All => true,
        };
        let clients = account
            .members
            .iter()
            .map(|(&slot, member)| (slot, member.pid));
        for (slot, id) in clients.filter(is_meant).collect::<Vec<_>>() {
            account.end(slot, "the node's operator evicted it");
            evicted.push((name.clone(), id));
        }
    }
    let unknown = match target {
        Target::Client(id) if evicted.is_empty() => Some(format!("client {id}")),
        Target::Tenant(name) if evicted.is_empty() && !state.accounts.contains_key(name) => {
            Some(format!("tenant {name:?}"))
        }
        _ => None,
    };
    drop(state);
    evicted
        .iter()
        .for_each(|(name, id)| log::warn!("{name}: worker {id} was evicted"));
    match unknown {
        Some(unknown) => Err(format!(
            "the node has no {unknown}: `margay ps` lists those that it has"
        )),
        None => Ok(evicted.into_iter().map(|(_, id)| id).collect()),
    }
}
