//! Keeps SLURM from handing out more licenses than the pool has GPUs for.
//!
//! SLURM counts only its own jobs. The GPUs that VMs hold, and those of dead or draining nodes, are
//! taken out of its count by a reservation of licenses.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use margay_node::Config;
use margay_pool::Pool;

use super::License;
use super::control::{control, field};
use crate::{pool, signals};

pub fn run(config: &Config) -> Result<()> {
    let pool = pool::open_to_read(config, None)?.context(pool::NO_ETCD)?;
    let licenses = super::licenses(config)?;
    let stop = signals::catch(&[libc::SIGTERM, libc::SIGINT])?;
    let mut told = BTreeSet::new();
    loop {
        let outcomes = licenses.iter().map(|(name, it)| adjust(&pool, name, it));
        let errors = outcomes.filter_map(|outcome| Some(format!("{:#}", outcome.err()?)));
        let errors: BTreeSet<_> = errors.collect();
        errors
            .difference(&told)
            .for_each(|new| log::error!("{new}"));
        told = errors;
        if signals::arrives(&stop, pool.period())? {
            // Nobody would keep them right.
            return licenses.keys().try_for_each(|name| withhold(name, 0));
        }
    }
}

fn adjust(pool: &Pool, name: &str, license: &License) -> Result<()> {
    let all = control(&["--oneliner", "show", "licenses"])?;
    let line = all
        .lines()
        .find(|line| field(line, "LicenseName") == Some(name));
    let total = line.and_then(|line| field(line, "Total")?.parse::<usize>().ok());
    let total = total.with_context(|| {
        format!("SLURM has no license {name:?}: add Licenses={name}:COUNT to slurm.conf")
    })?;
    // Without etcd no job can be placed, so all wait.
    let supply = pool.supply(name, &license.each);
    withhold(name, total.saturating_sub(*supply.as_ref().unwrap_or(&0)))?;
    Ok(supply.map(drop)?)
}

/// Has the license's reservation hold this many.
fn withhold(license: &str, count: usize) -> Result<()> {
    let name = format!("pool-{license}");
    let all = control(&["--oneliner", "show", "reservations"])?;
    let line = all
        .lines()
        .find(|line| field(line, "ReservationName") == Some(&name));
    let wanted = format!("{license}:{count}");
    let (name, licenses) = (
        format!("ReservationName={name}"),
        format!("Licenses={wanted}"),
    );
    let terms = [
        "Users=root",
        "StartTime=now",
        "Duration=infinite",
        "Flags=LICENSE_ONLY",
    ];
    match (line.map(|line| field(line, "Licenses")), count) {
        (None, 0) => return Ok(()),
        (Some(_), 0) => control(&["delete", &name]),
        (Some(held), _) if held == Some(&wanted) => return Ok(()),
        (Some(_), _) => control(&["update", &name, &licenses]),
        (None, _) => control(&[&["create", "reservation", &name, &licenses], &terms[..]].concat()),
    }?;
    log::info!("{count} of the license {license} are withheld");
    Ok(())
}
