//! One job's GPUs on one of its nodes.
//!
//! The prolog starts a holder, which claims them and serves the job's user at a socket until the
//! epilog calls. So the cluster's credential stays root's, and a job cannot take more than it asked for.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, chown};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::str::FromStr;
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use margay_control::{Listener, SOCKET_VARIABLE};
use margay_node::{Config, Installation, Origin, inert};
use rustix::fs::Mode;

use super::control::{Job, control};
use crate::clients::Clients;
use crate::placement::PlacementArgs;
use crate::{pool, signals};

/// How long a prolog waits for GPUs that the last job is still giving back.
const WAIT_SECONDS: u32 = 5;
/// How long an epilog waits for the holder to end.
const END_LIMIT: Duration = Duration::from_secs(30);
/// How often a holder checks that its job has not ended without an epilog.
const WATCH_PERIOD: Duration = Duration::from_secs(120);
/// How long a prolog gives SLURM's controller before it asks again.
const CONTROLLER_PAUSE: Duration = Duration::from_secs(5);
/// What a holder says once it serves.
const READY: &str = "ready\n";

#[derive(Debug, clap::Args)]
pub struct StateArgs {
    /// Where the jobs' sockets and logs are
    #[arg(long, value_name = "DIR", default_value = "/run/margay-slurm")]
    state: PathBuf,
}

#[derive(Debug, clap::Args)]
pub struct HoldArgs {
    #[command(flatten)]
    state: StateArgs,
    #[command(flatten)]
    gpus: PlacementArgs,
}

/// The files of the job that the environment names.
struct Files {
    id: u32,
    folder: PathBuf,
    /// For the job's programs.
    socket: PathBuf,
    /// Whoever connects ends the holder, and is cut off once the GPUs are back.
    end: PathBuf,
    /// Why the job has no GPUs.
    failure: PathBuf,
    /// The holder's, which stays if it is not empty.
    log: PathBuf,
}

fn variable<T: FromStr>(name: &str) -> Result<T> {
    let value = env::var(name).ok().and_then(|text| text.parse().ok());
    value.with_context(|| format!("{name} is not set: only SLURM runs this, as a prolog or epilog"))
}

impl Files {
    fn new(StateArgs { state }: &StateArgs) -> Result<Self> {
        let id: u32 = variable("SLURM_JOB_ID")?;
        let folder = std::path::absolute(state)?.join(id.to_string());
        Ok(Self {
            id,
            socket: folder.join("socket"),
            end: folder.join("end"),
            failure: folder.join("failure"),
            log: folder.with_extension("log"),
            folder,
        })
    }
}

/// Fails, and so has SLURM drain this node, only if the node is set up wrongly.
pub fn prolog(config_file: &Path, state: &StateArgs) -> Result<()> {
    let (files, config) = (Files::new(state)?, Config::load(config_file)?);
    let licenses = super::licenses(&config)?;
    // A controller that is busy or restarting must not cost the cluster a node.
    let again = |_| {
        thread::sleep(CONTROLLER_PAUSE);
        Job::find(files.id)
    };
    let Some(job) = Job::find(files.id).or_else(again).or_else(again)? else {
        return Ok(());
    };
    let mut asked = job.licenses.clone();
    asked.retain(|(name, count)| licenses.contains_key(name) && *count > 0);
    let Some((name, _)) = asked.first() else {
        return Ok(());
    };
    pool::open(&config, None)?.context(pool::NO_ETCD)?;
    // A job that was requeued may have been here before.
    epilog(state)?;
    rustix::process::umask(Mode::from_raw_mode(0o022));
    let made = DirBuilder::new()
        .recursive(true)
        .mode(0o755)
        .create(&files.folder);
    made.with_context(|| format!("cannot make {:?}", files.folder))?;

    let total = asked.iter().map(|(_, count)| count).sum();
    let count = job.part_of(&variable::<String>("SLURMD_NODENAME")?, total)?;
    let gpu = format!("pool:{count},wait={WAIT_SECONDS}{}", licenses[name].options);
    if asked.iter().any(|(other, _)| other != name) {
        let reason = "it asks for more than one of Margay's licenses: keep one";
        return Ok(fs::write(&files.failure, reason)?);
    }
    if count == 0 {
        return Ok(());
    }
    if let Err(reason) = gpu.parse::<margay_pool::Request>() {
        return Ok(fs::write(&files.failure, reason.to_string())?);
    }
    let mut holder = Command::new(Installation::current()?.program());
    holder
        .args(["slurm", "hold", "--gpu", &gpu, "--license", name])
        .args(["--name", &format!("job-{}", files.id), "--config"])
        .args([config_file, Path::new("--state"), &state.state]);
    if let Some(reason) = start(&mut holder, &files)? {
        fs::write(&files.failure, reason)?;
        // Only a batch job can be. The tasks of any other fail with the reason.
        let _ = control(&["requeue", &files.id.to_string()]);
    }
    Ok(())
}

/// Returns why the holder has no GPUs, if it has none.
fn start(holder: &mut Command, files: &Files) -> Result<Option<String>> {
    let log = File::options().create(true).append(true).open(&files.log)?;
    let holder = holder.stdin(Stdio::null()).stdout(Stdio::piped());
    let mut holder = holder.stderr(log).spawn()?;
    let mut answer = String::new();
    BufReader::new(holder.stdout.take().context("it has no pipe")?).read_line(&mut answer)?;
    if answer == READY {
        return Ok(None);
    }
    holder.wait()?;
    let log = fs::read_to_string(&files.log)?;
    let last = log.lines().last().unwrap_or("the holder died");
    Ok(Some(last.trim_start_matches("margay: ").to_owned()))
}

pub fn hold(args: &HoldArgs) -> Result<()> {
    // SLURM kills what a prolog leaves in its process group.
    rustix::process::setsid()?;
    rustix::process::umask(Mode::from_raw_mode(0o077));
    crate::node::allow_all_descriptors()?;
    let files = Files::new(&args.state)?;
    // Before the placement, so that it closes after the GPUs are back.
    let end = UnixListener::bind(&files.end)?;
    let placement = args.gpus.open(Origin::Run)?;
    let tenant = placement.admit()?;
    let listener = Listener::bind(&files.socket)?;
    fs::set_permissions(&files.socket, Permissions::from_mode(0o600))?;
    chown(&files.socket, Some(variable("SLURM_JOB_UID")?), None)?;

    let stop = signals::catch(&[libc::SIGTERM, libc::SIGINT])?;
    let (is_over, alive) = io::pipe()?;
    thread::Builder::new().spawn(move || {
        let _alive = alive;
        while !matches!(Job::find(files.id), Ok(None)) {
            thread::sleep(WATCH_PERIOD);
        }
    })?;
    io::stdout().write_all(READY.as_bytes())?;
    Clients::new(&tenant, &listener).serve_until([end.as_fd(), stop.as_fd(), is_over.as_fd()])?;
    Ok(())
}

/// Prints what SLURM is to add to a task's environment, or to its output.
pub fn task_prolog(state: &StateArgs) -> Result<ExitCode> {
    let (files, mut stdout) = (Files::new(state)?, io::stdout().lock());
    if let Ok(reason) = fs::read_to_string(&files.failure) {
        let reason = inert(&reason);
        writeln!(stdout, "print margay: the job has no GPUs: {reason}")?;
        return Ok(ExitCode::FAILURE);
    }
    if !files.socket.exists() {
        return Ok(ExitCode::SUCCESS);
    }
    let socket = (SOCKET_VARIABLE.into(), files.socket.into());
    for (name, value) in crate::run::library_variables()?.into_iter().chain([socket]) {
        let value = value.as_bytes();
        ensure!(!value.contains(&b'\n'), "{name:?} has a line break in it");
        stdout.write_all(&[b"export ", name.as_bytes(), b"=", value, b"\n"].concat())?;
    }
    Ok(ExitCode::SUCCESS)
}

pub fn epilog(state: &StateArgs) -> Result<()> {
    let files = Files::new(state)?;
    if let Ok(mut holder) = UnixStream::connect(&files.end) {
        holder.set_read_timeout(Some(END_LIMIT))?;
        let outcome = holder.read(&mut [0]).map_err(|error| error.kind());
        if outcome == Err(io::ErrorKind::WouldBlock) {
            log::warn!(
                "job {}'s GPUs are not back yet: see {:?}",
                files.id,
                files.log
            );
        }
    }
    if fs::metadata(&files.log).is_ok_and(|log| log.len() == 0) {
        fs::remove_file(&files.log)?;
    }
    match fs::remove_dir_all(&files.folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome.with_context(|| format!("cannot remove {:?}", files.folder)),
    }
}
