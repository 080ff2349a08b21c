//! The processor time that a remote GPU's work costs each process, and what follows for fast links.

use std::io::{self, Write};
use std::process::Command;
use std::{fs, iter};

use margay_fabric::Tuning;

use crate::comparison::medians;
use crate::processes::{family, of_threads};
use crate::side::Side;
use crate::work::size;
use crate::{Error, Plan, Work};

/// The subcommands whose time counts. The gateway is the node's threads.
const ROLES: [&str; 3] = ["relay", "node", "worker"];
/// So small that a chunk's cost is all overhead.
const TINY_CHUNK: usize = 4096;
/// Four-lane InfiniBand links, and their data rates in bytes a second.
const LINKS: [(&str, f64); 3] = [("EDR", 12.5e9), ("HDR", 25e9), ("NDR", 50e9)];

/// A node on this host.
pub struct Loopback<'a> {
    /// Its process.
    pub node: u32,
    /// Makes the command for a side that uses it with this tuning.
    pub side: &'a dyn Fn(Tuning) -> Command,
}

/// Adds the seconds that `root` and its descendants have run to their roles.
fn tally(root: u32, seconds: &mut [f64; ROLES.len()]) {
    for process in family(root) {
        let command = fs::read_to_string(format!("/proc/{process}/cmdline")).unwrap_or_default();
        let subcommand = command.split('\0').nth(1);
        if let Some(role) = ROLES.iter().position(|&role| subcommand == Some(role)) {
            let nanoseconds = of_threads(process, "schedstat")
                .filter_map(|text| text.split(' ').next()?.parse::<f64>().ok());
            seconds[role] += nanoseconds.sum::<f64>() / 1e9;
        }
    }
}

impl Loopback<'_> {
    /// The median seconds that each role spends on one operation.
    fn cost(&self, plan: Plan, tuning: Tuning, work: Work) -> Result<[f64; ROLES.len()], Error> {
        let mut side = Side::start((self.side)(tuning))?;
        let roots = [side.id(), self.node];
        let spent = || {
            let mut seconds = [0.0; ROLES.len()];
            roots.into_iter().for_each(|root| tally(root, &mut seconds));
            seconds
        };
        medians(plan, || {
            let (before, turn, after) = (spent(), side.take_turn(work)?, spent());
            Ok(std::array::from_fn(|role| {
                (after[role] - before[role]) / turn.operations
            }))
        })
    }
}

/// Prints what calls cost on one node and copies on another. With `is_modelled`, it works out what
/// they would allow on InfiniBand.
pub fn report_cpu_cost(
    plan: Plan,
    calls: &Loopback<'_>,
    copies: &Loopback<'_>,
    is_modelled: bool,
) -> Result<(), Error> {
    let (usual, len) = (Tuning::default(), plan.largest_copy);
    let mut out = io::stdout();
    writeln!(
        out,
        "{:<36}{:>10}{:>10}{:>11}",
        "CPU time", "relay", "gateway", "worker"
    )?;
    let mut row = |name: &str, seconds: [f64; ROLES.len()], scale: f64| {
        let [relay, gateway, worker] = seconds.map(|seconds| seconds * scale);
        writeln!(out, "{name:<36}{relay:>10.2}{gateway:>10.2}{worker:>11.2}")
    };
    for work in [Work::WaitingCall, Work::DeferredLaunch] {
        row(
            &format!("µs for {work}"),
            calls.cost(plan, usual, work)?,
            1e6,
        )?;
    }
    let per_copy = copies.cost(plan, usual, Work::pinned_copy(true, len))?;
    row("ns for a byte", per_copy, 1e9 / len as f64)?;
    if !is_modelled {
        return Ok(());
    }
    let tiny =
        Tuning::new(TINY_CHUNK, usual.depth(), usual.capacity(), usual.lanes()).unwrap_or(usual);
    let chunks = 256;
    let per_chunk = copies.cost(plan, tiny, Work::pinned_copy(true, chunks * TINY_CHUNK))?;
    let per_chunk = per_chunk.map(|seconds| seconds / chunks as f64);
    row(
        &format!("µs for a chunk of {}", size(TINY_CHUNK)),
        per_chunk,
        1e6,
    )?;
    Ok(print_model(per_chunk, usual.chunk_len())?)
}

/// Over RDMA the adapter and the GPU move the bytes, which leaves the cost of each chunk. That of
/// the gateway or of the worker, whichever is more, is taken to fall on one core.
fn print_model([_, gateway, worker]: [f64; ROLES.len()], usual_chunk: usize) -> io::Result<()> {
    let (mut out, chunks) = (
        io::stdout(),
        [usual_chunk / 4, usual_chunk, usual_chunk * 4],
    );
    write!(out, "{:<36}", "A model, not measured: GB/s")?;
    iter::once("link".to_owned())
        .chain(chunks.map(size))
        .try_for_each(|name| write!(out, "{name:>10}"))?;
    for (name, rate) in LINKS {
        write!(
            out,
            "\n{:<36}{:>10.1}",
            format!("{name}, by the size of a chunk"),
            rate / 1e9
        )?;
        for chunk in chunks {
            write!(
                out,
                "{:>10.1}",
                rate.min(chunk as f64 / gateway.max(worker)) / 1e9
            )?;
        }
    }
    writeln!(out)
}
