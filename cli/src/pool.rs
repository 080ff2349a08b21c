//! The pool, as the commands reach it.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use margay_fabric::keys::Role;
use margay_node::{Config, Node, PoolSettings};
use margay_pool::{Address, Member, Pool};

/// What to say when a command needs a pool, and has none.
pub const NO_ETCD: &str =
    "no pool is named: give --etcd URL, set MARGAY_ETCD, or set `etcd` under [pool] in --config";

/// The flag that names the pool.
#[derive(Clone, Debug, clap::Args)]
pub struct EtcdArgs {
    /// The pool's etcd, as https://HOST:2379, with commas between its members [default: $MARGAY_ETCD]
    #[arg(long, value_name = "URL")]
    etcd: Option<String>,
}

impl EtcdArgs {
    /// Puts the flag, or else the environment, over the file.
    pub fn apply(&self, config: &mut Config) {
        let inherited = std::env::var("MARGAY_ETCD").ok();
        let given = (self.etcd.clone()).or(inherited.filter(|urls| !urls.is_empty()));
        config.pool.etcd = given.or(config.pool.etcd.take());
    }
}

/// The pool that the configuration names, with a client's credential from `keys` or its own folder.
pub fn open(config: &Config, keys: Option<&Path>) -> Result<Option<Pool>> {
    open_as(Role::Client, config, keys)
}

/// The same for one who only looks, and may be on a host that has only a node's credential.
pub fn open_to_read(config: &Config, keys: Option<&Path>) -> Result<Option<Pool>> {
    let folder = keys.or(config.node.keys.as_deref());
    let has = |role: Role| folder.is_some_and(|folder| folder.join(role.file_name()).exists());
    match has(Role::Node) && !has(Role::Client) {
        true => open_as(Role::Node, config, keys),
        false => open(config, keys),
    }
}

fn open_as(role: Role, config: &Config, keys: Option<&Path>) -> Result<Option<Pool>> {
    let keys = keys.or(config.node.keys.as_deref());
    let open = |_| Pool::new(&config.pool, keys, role);
    Ok(config.pool.etcd.as_ref().map(open).transpose()?)
}

/// The flags with which `margay node` joins a pool.
#[derive(Debug, clap::Args)]
pub struct MemberArgs {
    /// The node's name in the pool [default: its host's, with the port unless that is 7451]
    #[arg(long)]
    name: Option<String>,
    /// Where the pool tells other hosts to reach the node [default: that of --listen, or the host's name]
    #[arg(long, value_name = "HOST[:PORT]")]
    advertise: Option<String>,
}

impl MemberArgs {
    /// Checks the pool's settings, if there is a pool.
    pub fn prepare(&self, config: &Config, keys: Option<&Path>) -> Result<Option<Candidate>> {
        let pool = open_as(Role::Node, config, keys)?;
        ensure!(
            pool.is_some() || (self.name.is_none() && self.advertise.is_none()),
            "--name and --advertise are for a pool, but {NO_ETCD}"
        );
        let mut settings = config.pool.clone();
        settings.node = self.name.clone().or(settings.node);
        settings.advertise = self.advertise.clone().or(settings.advertise);
        Ok(pool.map(|pool| Candidate { pool, settings }))
    }
}

/// A node that is to join a pool once it listens.
pub struct Candidate {
    pool: Pool,
    settings: PoolSettings,
}

impl Candidate {
    /// Publishes the node, which serves its host at `socket` and others at `bound`.
    pub fn join(self, node: &Node, socket: &Path, bound: Option<SocketAddr>) -> Result<Member> {
        let membership = node.membership().context("the node is another process")?;
        let address = Address::new(&self.settings, socket.to_owned(), bound)?;
        let joined = |name: &str| eprintln!("margay: the node is in the pool as {name}");
        Ok(self.pool.join(membership, address, joined)?)
    }
}
