//! `cargo xtask bench-remote`: `margay bench` over loopback TCP, and over Soft-RoCE between guests.

use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use margay_tests::soft_roce::{NODE, Pair};
use margay_tests::{Dist, Job};

use crate::process::Run;
use crate::{dist, setup};

/// Only a hang should reach this.
const PATIENCE: Duration = Duration::from_secs(1800);

pub fn run(quick: bool) -> Result<()> {
    setup::base()?;
    setup::install_packages(&[setup::SOFT_ROCE_PACKAGES, &["perftest"]].concat())?;
    dist::refresh()?;
    let quick = quick.then_some("--quick");
    let mut loopback = Command::new(Dist::find()?.margay());
    loopback
        .args(["bench", "--gpu=cpu", "--only=loopback"])
        .args(quick)
        .run()?;

    println!("\nSoft-RoCE between two guests, on one rail as perftest is, and on the CPU device");
    let pair = Pair::boot(1)?;
    pair.make_keys("keys")?;
    pair.node.sh(&format!(
        "setsid margay node --listen={NODE} --keys=keys --gpu=cpu 2>/run/node.log &
         setsid margay bench --peer={NODE}:7452 --keys=keys 2>/run/peer.log &
         until grep -qs 'listens at' /run/node.log && grep -qs listens /run/peer.log; do sleep 0.2; done"
    ))?;
    let bench =
        Job::new("margay").args(["bench", "--keys=keys", &format!("--remote=rdma://{NODE}/0")]);
    let bench = bench
        .args(quick)
        .env("MARGAY_RAILS", "rxe0")
        .timeout(PATIENCE);
    print!("{}", pair.client.run(&bench)?.passed()?.stdout);
    Ok(())
}
