//! `cargo xtask bench-pool`: `margay bench --pool` on an etcd of its own, with TLS on loopback.

use std::process::Command;

use anyhow::Result;
use margay_tests::Dist;
use margay_tests::etcd::Etcd;

use crate::process::Run;
use crate::{dist, setup};

pub fn run() -> Result<()> {
    setup::install_packages(setup::POOL_PACKAGES)?;
    dist::refresh()?;
    let etcd = Etcd::start()?;
    let mut bench = Command::new(Dist::find()?.margay());
    bench.args(["bench", "--pool", &etcd.url(), "--keys"]);
    bench.arg(etcd.keys()).run()
}
