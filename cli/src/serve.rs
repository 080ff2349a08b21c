//! `margay serve`: one tenant's GPUs, for whoever names its socket in `MARGAY_SOCKET`.

use std::os::fd::AsFd;
use std::process::ExitCode;

use anyhow::Result;
use margay_control::Listener;
use margay_node::Origin;

use crate::clients::Clients;
use crate::placement::PlacementArgs;
use crate::signals;
use crate::socket::SocketArgs;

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
    let placement = args.gpus.open(Origin::Run)?;
    let tenant = placement.admit()?;
    let stop = signals::catch(&[libc::SIGTERM, libc::SIGINT])?;
    Clients::new(&tenant, &listener).serve_until([stop.as_fd()])?;
    Ok(ExitCode::SUCCESS)
}
