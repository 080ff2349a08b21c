//! `margay ps`, `top`, `evict`, `drain` and `reload`: the operator's commands to a running node.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use margay_node::{Config, Operator, Survey, Target};
use margay_pool::Pool;

use crate::node::default_socket;
use crate::node_args::socket_from_environment;
use crate::pool::{self, EtcdArgs};
use crate::{pool_tables, signals, tables};

const POLL_PERIOD: Duration = Duration::from_millis(100);
/// How long a killed worker may take to die.
const DEATH_LIMIT: Duration = Duration::from_secs(30);

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// List a node's GPUs, tenants and clients, or a pool's nodes and claims
    Ps {
        /// Print every figure, as JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        scope: Scope,
    },
    /// Watch what the tenants of a node or a pool use
    Top {
        /// The time between updates
        #[arg(long, short = 'd', value_name = "SECONDS", default_value = "1", value_parser = seconds)]
        interval: Duration,
        /// Stop after this many updates
        #[arg(long, short = 'n', value_name = "N")]
        count: Option<u64>,
        #[command(flatten)]
        scope: Scope,
    },
    /// End one client of a node, or all those of a tenant
    #[command(group = clap::ArgGroup::new("whom").required(true))]
    Evict {
        /// A client's id or a tenant's name, as `margay ps` shows them
        #[arg(group = "whom", value_name = "CLIENT|TENANT")]
        target: Option<String>,
        /// A tenant, even if its name is a number
        #[arg(long, group = "whom", value_name = "NAME")]
        tenant: Option<String>,
        #[command(flatten)]
        node: Address,
    },
    /// Have a node refuse new clients, and wait until it has none
    Drain {
        /// Evict the clients that are left after this long
        #[arg(long, value_name = "SECONDS", value_parser = seconds)]
        evict_after: Option<Duration>,
        /// Do not wait
        #[arg(long, conflicts_with = "evict_after")]
        no_wait: bool,
        /// Take new clients again
        #[arg(long, conflicts_with_all = ["evict_after", "no_wait"])]
        undo: bool,
        #[command(flatten)]
        node: Address,
    },
    /// Have a node read its configuration file again
    Reload {
        #[command(flatten)]
        node: Address,
    },
}

#[derive(Debug, clap::Args)]
pub struct Address {
    /// The node's socket [default: as for `margay node`]
    #[arg(long, visible_alias = "socket", value_name = "SOCKET")]
    node: Option<PathBuf>,
    /// Take the socket from the node's configuration file
    #[arg(long, value_name = "FILE", conflicts_with = "node")]
    config: Option<PathBuf>,
}

impl Address {
    fn operator(&self) -> Result<Operator> {
        let configured = self.config.as_deref().map(Config::load).transpose()?;
        let socket = self.node.clone().or_else(socket_from_environment);
        let socket = socket.or(configured.and_then(|config| config.node.socket));
        Ok(Operator::of(&socket.unwrap_or_else(default_socket)))
    }
}

/// One node, or else the whole pool.
#[derive(Debug, clap::Args)]
pub struct Scope {
    #[command(flatten)]
    node: Address,
    #[command(flatten)]
    etcd: EtcdArgs,
    /// The folder that holds client.pem or node.pem, for etcd
    #[arg(long, value_name = "DIR")]
    keys: Option<PathBuf>,
}

impl Scope {
    fn pool(&self) -> Result<Option<Pool>> {
        if self.node.node.is_some() {
            return Ok(None);
        }
        let config = self.node.config.as_deref().map(Config::load).transpose()?;
        let mut config = config.unwrap_or_default();
        self.etcd.apply(&mut config);
        pool::open_to_read(&config, self.keys.as_deref())
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.strip_suffix('s').unwrap_or(text).parse().ok();
    let seconds = seconds.filter(|seconds| (0.0..=1e6).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or("write a number of seconds up to a million, like 2 or 0.5")
}

pub fn run(command: Command) -> Result<ExitCode> {
    let outcome = match command {
        Command::Ps { json, scope } => ps(&scope, json),
        Command::Top {
            interval,
            count,
            scope,
        } => top(&scope, interval, count),
        Command::Evict {
            target,
            tenant,
            node,
        } => {
            let client = target.as_ref().and_then(|target| target.parse().ok());
            let name = target.or(tenant).unwrap_or_default();
            evict(
                &node.operator()?,
                client.map_or(Target::Tenant(name), Target::Client),
            )
        }
        Command::Drain {
            undo,
            no_wait,
            node,
            ..
        } if undo || no_wait => Ok(node.operator()?.set_draining(!undo)?),
        Command::Drain {
            evict_after, node, ..
        } => drain(&node.operator()?, evict_after),
        Command::Reload { node } => reload(&node.operator()?),
    };
    // Whoever reads the output may stop early, as `head` does.
    let is_unread = |error: &anyhow::Error| {
        error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe)
    };
    outcome.or_else(|error| {
        if is_unread(&error) {
            Ok(())
        } else {
            Err(error)
        }
    })?;
    Ok(ExitCode::SUCCESS)
}

fn ps(scope: &Scope, as_json: bool) -> Result<()> {
    let survey = || anyhow::Ok(scope.node.operator()?.survey()?);
    let text = match (scope.pool()?, as_json) {
        (Some(pool), true) => serde_json::to_string_pretty(&pool.census()?)? + "\n",
        (Some(pool), false) => pool_tables::ps(&pool.census()?),
        (None, true) => serde_json::to_string_pretty(&survey()?)? + "\n",
        (None, false) => tables::ps(&survey()?),
    };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

fn top(scope: &Scope, interval: Duration, count: Option<u64>) -> Result<()> {
    if let Some(pool) = scope.pool()? {
        return repeat(interval, count, || Ok(pool_tables::top(&pool.census()?)));
    }
    let node = scope.node.operator()?;
    let mut last = (node.survey()?, Instant::now());
    repeat(interval, count, || {
        let (before, then) = std::mem::replace(&mut last, (node.survey()?, Instant::now()));
        Ok(tables::top(&before, &last.0, last.1 - then))
    })
}

/// Draws one screen after another, until a signal comes.
fn repeat(
    interval: Duration,
    count: Option<u64>,
    mut screen: impl FnMut() -> Result<String>,
) -> Result<()> {
    let stop = signals::catch(&[libc::SIGINT, libc::SIGTERM])?;
    // The first rates need not keep the user waiting for a long interval.
    let mut wait = interval.min(5 * POLL_PERIOD);
    for _ in 0..count.unwrap_or(u64::MAX) {
        if signals::arrives(&stop, wait.max(POLL_PERIOD))? {
            break;
        }
        draw(&screen()?)?;
        wait = interval;
    }
    Ok(())
}

/// Replaces what a terminal shows, as far as it fits, and otherwise appends.
fn draw(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    if !stdout.is_terminal() {
        return writeln!(stdout, "{text}");
    }
    let size = rustix::termios::tcgetwinsize(&stdout)?;
    let [rows, columns] =
        [size.ws_row, size.ws_col].map(|len| if len == 0 { usize::MAX } else { len.into() });
    let line = |line: &str| line.chars().take(columns - 1).collect::<String>() + "\x1b[K\n";
    let screen: String = text.lines().take(rows - 1).map(line).collect();
    write!(stdout, "\x1b[H{screen}\x1b[J")?;
    stdout.flush()
}

/// Returns whether the condition came to hold in time.
fn wait(
    node: &Operator,
    limit: Option<Duration>,
    condition: impl Fn(&Survey) -> bool,
) -> Result<bool> {
    let start = Instant::now();
    while !condition(&node.survey()?) {
        if limit.is_some_and(|limit| start.elapsed() >= limit) {
            return Ok(false);
        }
        thread::sleep(POLL_PERIOD);
    }
    Ok(true)
}

fn evict(node: &Operator, target: Target) -> Result<()> {
    let ids = node.evict(target)?;
    let are_gone = |survey: &Survey| {
        let mut clients = survey.tenants.iter().flat_map(|tenant| &tenant.clients);
        clients.all(|client| !ids.contains(&client.id))
    };
    if !wait(node, Some(DEATH_LIMIT), are_gone)? {
        bail!(
            "a killed worker will not die: the GPU's driver may be stuck, so see the kernel's log"
        );
    }
    Ok(writeln!(
        io::stdout(),
        "Evicted {}.",
        tables::count(ids.len(), "client")
    )?)
}

fn drain(node: &Operator, evict_after: Option<Duration>) -> Result<()> {
    node.set_draining(true)?;
    let left = node.survey()?.client_count();
    if left > 0 {
        eprintln!("margay: waiting for {}", tables::count(left, "client"));
    }
    wait(node, evict_after, |survey| {
        (survey.client_count() == 0 && survey.far.is_empty()) || !survey.draining
    })?;
    match node.survey()? {
        Survey {
            draining: false, ..
        } => bail!("the drain was undone"),
        survey if survey.client_count() > 0 => evict(node, Target::All)?,
        _ => {}
    }
    if !node.survey()?.far.is_empty() {
        bail!(
            "programs still hold far memory here: wait for them, or stop the node to take it back"
        );
    }
    Ok(writeln!(
        io::stdout(),
        "The node is empty, and refuses new clients until `margay drain --undo`."
    )?)
}

fn reload(node: &Operator) -> Result<()> {
    for key in node.reload()? {
        eprintln!("margay: the new `{key}` takes effect only when the node is restarted");
    }
    Ok(())
}
