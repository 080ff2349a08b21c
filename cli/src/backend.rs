//! `margay backend`: the vhost-user device for one VM, by QEMU's conventions for such programs.

use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Result;
use margay_hub::Placement;
use margay_node::{Origin, Size};
use margay_vhost_backend::Backend;

use crate::placement::PlacementArgs;
use crate::signals;
use crate::socket::SocketArgs;

/// QEMU's list of types has no compute device, and it is as a block device that ours is attached.
const CAPABILITIES: &str = r#"{"type": "block", "features": []}"#;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    socket: SocketArgs,
    /// Print the backend's type and features as JSON, and exit
    #[arg(long)]
    print_capabilities: bool,
    #[command(flatten)]
    gpus: PlacementArgs,
    /// The most memory that the guest may pin, such as 8G [default: all its RAM]
    #[arg(long, value_name = "SIZE")]
    pin_limit: Option<Size>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    if args.print_capabilities {
        println!("{CAPABILITIES}");
        return Ok(ExitCode::SUCCESS);
    }
    let (listener, _name) = args.socket.listen(|path| UnixListener::bind(path))?;
    // Until then a signal must end a wait for the pool.
    let placement = args.gpus.open(Origin::Vm)?;
    let stop = signals::catch(&[libc::SIGTERM, libc::SIGINT])?;
    new(placement, args.pin_limit)?.serve(&listener, stop.as_fd())?;
    Ok(ExitCode::SUCCESS)
}

/// A backend for a VM with these GPUs.
pub fn new(placement: Placement, pin_limit: Option<Size>) -> Result<Backend> {
    // Each command queue takes two descriptors.
    crate::node::allow_all_descriptors()?;
    Ok(Backend {
        host: Arc::new(placement),
        pin_limit: pin_limit.map(Size::bytes),
    })
}
