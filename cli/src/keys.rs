//! `margay keys`: a cluster's credentials.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use margay_fabric::keys::{Authority, KeysError, Name, Role};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The cluster's folder, which is made if it holds no keys yet
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// Add a client's credential, in DIR/clients/NAME. Nodes know its holder by this name
    #[arg(long = "client", value_name = "NAME")]
    clients: Vec<Name>,
    /// Add a node's credential, in DIR/nodes/NAME
    #[arg(long = "node", value_name = "NAME")]
    nodes: Vec<Name>,
    /// Add the files for an etcd server at this name or IP address, in DIR/etcd/HOST
    #[arg(long = "etcd", value_name = "HOST")]
    etcd_hosts: Vec<String>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let clients = args.clients.iter().map(|name| (Role::Client, name));
    let nodes = args.nodes.iter().map(|name| (Role::Node, name));
    let additions: Vec<_> = clients.chain(nodes).collect();
    let folder = &args.folder;
    let authority = match Authority::open(folder) {
        Ok(authority) if !additions.is_empty() || !args.etcd_hosts.is_empty() => authority,
        Ok(_) | Err(KeysError::Missing(_)) => {
            let authority = Authority::create(folder)?;
            println!(
                "Made a cluster's keys in {folder:?}. Copy node.pem to each GPU host and client.pem to \
                 each host that uses them, and give its folder to --keys there. Keep authority.pem \
                 to yourself: it makes more."
            );
            authority
        }
        Err(error) => return Err(error.into()),
    };
    for (role, name) in additions {
        let made = authority.issue(role, name)?.join(role.file_name());
        println!("Made {made:?}.");
    }
    for host in &args.etcd_hosts {
        println!("Made {:?}.", authority.issue_for_etcd(host)?);
    }
    Ok(ExitCode::SUCCESS)
}
