//! `margay bench --pool`: a placement among 1,000 nodes, beside a plain transaction of etcd's.

use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{env, process};

use anyhow::{Context, Result};
use margay_node::{Config, GpuSpec, Node, Service, private_folder};
use margay_pool::bench::Crowd;
use margay_pool::{Address, Claimant};

use crate::pool;

const NODES: usize = 1000;
/// The most plain transactions that a placement may be worth.
const TARGET: u32 = 20;

pub fn compare(etcd: &str, keys: Option<&Path>, is_quick: bool) -> Result<()> {
    let mut config = Config::default();
    config.pool.etcd = Some(etcd.to_owned());
    // A pool of its own, so that no tenant of a real one sees its nodes.
    config.pool.name = Some(format!("bench-{}", process::id()));
    let pool = pool::open(&config, keys)?.context(pool::NO_ETCD)?;
    let crowd = Crowd::new(&pool, NODES - 1)?;

    let folder = private_folder(&env::temp_dir())?;
    let socket = folder.path().join("node");
    let node = Node::new(&[GpuSpec::Cpu, GpuSpec::Cpu])?;
    let _service = Service::start(&node, &socket, Arc::new(|| Err("it has no file".into())))?;
    let (joined, has_joined) = mpsc::channel();
    let _member = pool::open(&config, keys)?.context(pool::NO_ETCD)?.join(
        node.membership().context("the node is another process")?,
        Address::new(&config.pool, socket.clone(), None)?,
        move |_| _ = joined.send(()),
    )?;
    (has_joined.recv_timeout(Duration::from_secs(60))).context("the node did not join")?;

    let claimant = Claimant {
        name: "bench".to_owned(),
        license: None,
        sockets: vec![socket],
    };
    println!("{}", pool.census()?);
    for request in ["pool:2,pack", "pool:2,spread", "pool:1,memory=64MiB"] {
        let timing = crowd.time(&request.parse()?, &claimant, if is_quick { 1 } else { 51 })?;
        println!(
            "{request:<20} a placement {:.2?}, a plain transaction {:.2?}: {:.1} times (the target is at most {TARGET})",
            timing.placement,
            timing.transaction,
            timing.placement.div_duration_f64(timing.transaction)
        );
    }
    Ok(())
}
