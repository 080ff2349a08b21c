//! `margay serve`: one tenant's GPUs, for whoever names its socket in `MARGAY_SOCKET`.

use std::os::fd::AsFd;
use std::process::ExitCode;

use anyhow::{Error, Result};
use margay_control::Listener;
use margay_node::Origin;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::clients::Clients;
use crate::placement::PlacementArgs;
use crate::signals;
use crate::socket::SocketArgs;

/// How many clients one failure to start answers. Any others get a new try.
const MOST_TURNED_AWAY: usize = 128;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    socket: SocketArgs,
    #[command(flatten)]
    gpus: PlacementArgs,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let (listener, _name) = args.socket.listen(Listener::bind)?;
    crate::node::allow_all_descriptors()?;
    let turn_away = |cause| turn_away(&listener, cause);
    let placement = args.gpus.open(Origin::Run).map_err(turn_away)?;
    let tenant = placement.admit().map_err(|cause| turn_away(cause.into()))?;
    let stop = signals::catch(&[libc::SIGTERM, libc::SIGINT])?;
    Clients::new(&tenant, &listener).serve_until([stop.as_fd()])?;
    Ok(ExitCode::SUCCESS)
}

/// Tells the clients that are waiting why there is no service, and returns the cause. A socket that
/// systemd holds would otherwise keep them for as long as the service fails to start.
fn turn_away(listener: &Listener, cause: Error) -> Error {
    let is_anyone_waiting = |_: &usize| {
        let mut watched = [PollFd::new(listener, PollFlags::IN)];
        poll(&mut watched, Some(&Timespec::default())) == Ok(1)
    };
    for _ in (0..MOST_TURNED_AWAY).take_while(is_anyone_waiting) {
        if let Ok(client) = listener.accept() {
            // The client may have gone.
            let _ = margay_node::refuse(client, &format_args!("{cause:#}"));
        }
    }
    cause
}
