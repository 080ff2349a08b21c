//! The flags with which `margay node` serves other hosts.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use margay_fabric::ListenAddress;
use margay_fabric::keys::NodeKeys;
use margay_node::{Node, Settings};

#[derive(Debug, clap::Args)]
pub struct ListenArgs {
    /// Serve other hosts, over TCP and RDMA, at HOST[:PORT] [default: 127.0.0.1:7451]
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<Option<ListenAddress>>,
    /// The folder that holds node.pem, from `margay keys`
    #[arg(long, value_name = "DIR")]
    pub keys: Option<PathBuf>,
    /// Do not encrypt TCP links once both ends have authenticated
    #[arg(long)]
    plaintext: bool,
}

impl ListenArgs {
    /// Starts listening, if the flags or the configuration give an address or keys, and says where.
    pub fn start(&self, node: &Node, settings: &Settings) -> Result<Option<SocketAddr>> {
        let keys = self.keys.as_ref().or(settings.keys.as_ref());
        if self.listen.is_none() && settings.listen.is_none() && keys.is_none() {
            ensure!(!self.plaintext, "--plaintext needs --listen and --keys");
            return Ok(None);
        }
        let keys = NodeKeys::load(keys.context(
            "a node serves nobody without credentials: make them with `margay keys DIR`, and give --keys DIR",
        )?)?;
        let address = match (&self.listen, &settings.listen) {
            (Some(Some(address)), _) => address.clone(),
            (_, Some(text)) => text.parse()?,
            _ => ListenAddress::default(),
        };
        let address = margay_fabric::listen(node.clone(), &address, keys, !self.plaintext)?;
        eprintln!("margay: the node listens at {address}");
        if self.plaintext {
            log::warn!(
                "TCP links are not encrypted: whoever is on the path can read and change them"
            );
        }
        Ok(Some(address))
    }
}
