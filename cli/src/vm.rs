//! `margay run --vm`: a program in a fresh guest, with a backend for it in this process.

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{ExitCode, ExitStatus};
use std::{env, io, panic, thread};

use anyhow::{Context, Result};
use margay_control::SOCKET_VARIABLE;
use margay_control::route::{GPUS_VARIABLE, RCUDA_VARIABLE};
use margay_hub::Placement;
use margay_node::{Installation, Size};
use margay_vm::{Accel, Attachment, Error, Guest, Image, Job, Machine, Ram, Streams};

use crate::{backend, signals};

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum AccelChoice {
    Kvm,
    Tcg,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Guest options")]
pub struct GuestArgs {
    /// Run the program in a fresh QEMU guest that sees this machine's files
    #[arg(long)]
    pub vm: bool,
    /// The guest's RAM
    #[arg(long, requires = "vm", value_name = "SIZE", default_value = "4G")]
    memory: Size,
    /// The guest's processors [default: half of this machine's, from 1 to 4]
    #[arg(long, requires = "vm", value_name = "N", value_parser = clap::value_parser!(u32).range(1..=255))]
    cpus: Option<u32>,
    /// 6.1, 6.12, or a folder that holds `kernel` and `initramfs`
    #[arg(long, requires = "vm", value_name = "NAME", default_value = "6.1")]
    kernel: PathBuf,
    /// Attach a raw image as a virtio disk
    #[arg(long = "disk", requires = "vm", value_name = "FILE")]
    disks: Vec<PathBuf>,
    /// How to run the guest [default: KVM if a probe shows that it works]
    #[arg(long, requires = "vm")]
    accel: Option<AccelChoice>,
}

impl GuestArgs {
    fn machine(&self, socket: &Path) -> Result<Machine> {
        let installation = Installation::current()?;
        let image = Image::find(&installation.libraries().join("guest"), &self.kernel)?;
        let attachment = Attachment {
            socket,
            modern_qemu: None,
        };
        let ram = Ram::plain(self.memory.mib()).qemu_options();
        let options = ram.into_iter().chain(attachment.qemu_options());
        let half = thread::available_parallelism().map_or(1, |cores| cores.get() / 2);
        Ok(Machine {
            accel: match self.accel {
                Some(AccelChoice::Kvm) => Accel::Kvm,
                Some(AccelChoice::Tcg) => Accel::Tcg,
                None => Accel::detect(&image),
            },
            image,
            cpus: self.cpus.unwrap_or(half.clamp(1, 4).try_into()?),
            agent: installation.program().to_owned(),
            directory: env::current_dir().context("cannot find the working directory")?,
            disks: self.disks.clone(),
            may_reboot: false,
            arguments: options
                .flat_map(|(option, value)| [option.into(), value])
                .collect(),
        })
    }
}

/// Runs `command` with our environment, in which `overrides` are set.
pub fn run(
    args: &GuestArgs,
    placement: Placement,
    command: &[OsString],
    overrides: impl IntoIterator<Item = (OsString, OsString)>,
) -> Result<ExitStatus> {
    // With these, the library would look for a socket of the host's, or for a network.
    let routes = [SOCKET_VARIABLE, GPUS_VARIABLE, RCUDA_VARIABLE];
    let inherited = env::vars_os().filter(|(name, _)| routes.iter().all(|route| name != route));
    let environment = inherited.chain(overrides).collect();
    let job = Job {
        command: command.to_vec(),
        environment,
        as_root: false,
    };

    let signals = signals::catch(&[libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM])?;
    let folder = margay_node::private_folder(&env::temp_dir())?;
    let socket = folder.path().join("backend");
    let listener =
        UnixListener::bind(&socket).with_context(|| format!("cannot bind {socket:?}"))?;
    let machine = args.machine(&socket)?;
    let backend = backend::new(placement, None)?;

    let (stop, stopper) = io::pipe()?;
    let outcome = thread::scope(|scope| {
        // The listener goes with the thread, so that QEMU never waits for a backend that failed.
        let serving = scope.spawn(move || backend.serve(&listener, stop.as_fd()));
        let (stdin, stdout, stderr) = (io::stdin(), io::stdout(), io::stderr());
        let streams = Streams {
            stdin: stdin.as_fd(),
            outputs: [stdout.as_fd(), stderr.as_fd()],
            signals: Some(signals.as_fd()),
        };
        let outcome =
            Guest::boot(&machine, streams.signals).and_then(|mut guest| guest.run(&job, streams));
        drop(stopper);
        serving
            .join()
            .unwrap_or_else(|panic| panic::resume_unwind(panic))
            .map(|()| outcome)
    })?;
    match outcome {
        Err(Error::Interrupted(signal)) => Ok(ExitStatus::from_raw(signal)),
        outcome => Ok(outcome?),
    }
}

/// The first process of such a guest.
pub fn agent() -> Result<ExitCode> {
    match margay_vm::agent::run()? {}
}
