//! `margay relay`, which stands for a worker on another host, and is started as a worker is.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use margay_fabric::{Loan, NodeAddress, RelayOptions, TenantId, Tuning};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The node
    node: NodeAddress,
    /// The folder of the client's credential
    #[arg(long)]
    keys: PathBuf,
    /// The same for all the clients that may share memory
    #[arg(long)]
    tenant: TenantId,
    /// A device that the client may use
    #[arg(long = "device")]
    devices: Vec<Loan>,
    /// The link's numbers
    #[arg(long)]
    tuning: Option<Tuning>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (control, supervision) = crate::worker::take_sockets()?;
    let options = RelayOptions {
        node: args.node,
        keys: args.keys,
        tenant: args.tenant,
        devices: args.devices,
        tuning: args.tuning,
    };
    margay_fabric::serve_relay(&options, control.into(), supervision.into())
}
