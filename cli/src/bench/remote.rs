//! The parts of `margay bench` that cross a link, and the peer for its raw figures.

use std::io::{self, BufRead, BufReader};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, bail};
use margay_bench::{
    LARGEST_COPY, Loopback, Plan, Raw, compare_delay, compare_remote_calls, compare_remote_copies,
    report_cpu_cost, serve_raw,
};
use margay_fabric::keys::{Authority, NodeKeys};
use margay_fabric::{Keys, Proxy, RemoteSpec, TUNING_VARIABLE, Transport, Tuning};
use margay_node::{GpuSpec, Installation, private_folder};

/// What is added to each direction of the delayed link.
const DELAY: Duration = Duration::from_millis(1);
/// perftest takes seconds to start, each time.
const MOST_PERFTEST_TURNS: usize = 5;

/// The command for a side on a remote GPU. Without a tuning it uses the node's profile.
pub fn side(
    program: &Path,
    keys: &Path,
    gpu: &RemoteSpec,
    tuning: Option<Tuning>,
    largest_copy: usize,
) -> Command {
    let gpu = format!("--gpu={gpu}");
    let options = [gpu.as_ref(), "--keys".as_ref(), keys.as_os_str()];
    let mut command = super::through_margay(program, &options);
    command.arg(format!("--largest-copy={largest_copy}"));
    command.envs(tuning.map(|tuning| (TUNING_VARIABLE, tuning.to_string())));
    command
}

/// Measures the link to a GPU whose host also runs [`be_peer`] on `peer_port`.
pub fn measure_link(mut plan: Plan, gpu: &RemoteSpec, keys: &Path, peer_port: u16) -> Result<()> {
    let (installation, node) = (Installation::current()?, gpu.node());
    let mut raw = Raw::connect((&*node.host, peer_port), &Keys::load(keys)?, node.transport).with_context(|| {
        format!("cannot reach a peer for the raw figures: on {}, run `margay bench --peer ADDRESS:{peer_port} --keys DIR`", node.host)
    })?;
    if node.transport == Transport::Rdma {
        plan.turns = plan.turns.min(MOST_PERFTEST_TURNS);
    }
    let side = |largest_copy| side(installation.program(), keys, gpu, None, largest_copy);
    println!("{gpu}");
    compare_remote_calls(plan, side(0), &mut raw)?;
    Ok(compare_remote_copies(plan, side, &mut raw)?)
}

/// Serves the raw side of `measure_link`, to one authenticated caller at a time.
pub fn be_peer(address: SocketAddr, keys: &Path, is_encrypted: bool) -> Result<()> {
    let keys = NodeKeys::load(keys)?;
    let listener =
        TcpListener::bind(address).with_context(|| format!("cannot listen at {address}"))?;
    eprintln!("margay: the peer listens at {}", listener.local_addr()?);
    loop {
        if let Err(error) = serve_raw(listener.accept()?.0, &keys, is_encrypted) {
            log::error!("{error}");
        }
    }
}

/// Measures TCP with and without TLS, to nodes that it starts on this host's loopback.
pub fn measure_loopback(plan: Plan, gpu: &GpuSpec) -> Result<()> {
    let installation = Installation::current()?;
    let folder = private_folder(&env::temp_dir())?;
    let (program, keys) = (installation.program(), folder.path());
    Authority::create(keys)?;
    for is_encrypted in [false, true] {
        let start = |name, gpu: &GpuSpec| OwnNode::start(program, keys, name, gpu, is_encrypted);
        let counting = start("counting", &GpuSpec::Driver(installation.counting_driver()))?;
        let copying = start("copying", gpu)?;
        let side_at = |address: SocketAddr| -> Result<_> {
            let gpu = format!("tcp://{address}/0").parse()?;
            Ok(move |tuning, largest_copy| side(program, keys, &gpu, Some(tuning), largest_copy))
        };
        let (calls, copies) = (side_at(counting.address)?, side_at(copying.address)?);
        let (mut raw, usual) = (own_peer(keys, is_encrypted)?, Tuning::default());

        println!(
            "\n{} on loopback: calls on the driver that only counts, copies on --gpu {gpu}",
            raw.name()
        );
        compare_remote_calls(plan, calls(usual, 0), &mut raw)?;
        compare_remote_copies(plan, |largest_copy| copies(usual, largest_copy), &mut raw)?;
        let largest_copy = plan.largest_copy.min(LARGEST_COPY / 16);
        report_cpu_cost(
            Plan {
                largest_copy,
                ..plan
            },
            &Loopback {
                node: counting.process.id(),
                side: &|tuning| calls(tuning, 0),
            },
            &Loopback {
                node: copying.process.id(),
                side: &|tuning| copies(tuning, largest_copy),
            },
            !is_encrypted,
        )?;
        if is_encrypted {
            println!("\nThe same link, with {DELAY:?} of delay added in each direction");
            let proxy = Proxy::start(counting.address, DELAY)?;
            compare_delay(plan, calls(usual, 0), side_at(proxy.address())?(usual, 0))?;
        }
    }
    Ok(())
}

/// A raw link to a thread of this process, which ends with the link.
fn own_peer(keys: &Path, is_encrypted: bool) -> Result<Raw> {
    let (listener, node_keys) = (
        TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?,
        NodeKeys::load(keys)?,
    );
    let address = listener.local_addr()?;
    thread::spawn(move || serve_raw(listener.accept()?.0, &node_keys, is_encrypted));
    Ok(Raw::connect(address, &Keys::load(keys)?, Transport::Tcp)?)
}

/// A `margay node` on loopback, which ends when this is dropped.
struct OwnNode {
    process: Child,
    address: SocketAddr,
}

impl OwnNode {
    /// Its socket is `name` in the folder of the keys.
    fn start(
        program: &Path,
        keys: &Path,
        name: &str,
        gpu: &GpuSpec,
        is_encrypted: bool,
    ) -> Result<Self> {
        let mut command = Command::new(program);
        command
            .args(["node", "--listen=:0", &format!("--gpu={gpu}")])
            .args((!is_encrypted).then_some("--plaintext"));
        command
            .arg("--keys")
            .arg(keys)
            .arg("--socket")
            .arg(keys.join(format!("{name}-{is_encrypted}")));
        let mut process = command
            .stdin(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()?;
        let mut log = BufReader::new(process.stderr.take().context("the node has no log")?);
        let mut said = String::new();
        while log.read_line(&mut said)? > 0 {
            let last_word = said
                .rsplit_once("the node listens at ")
                .and_then(|(_, rest)| rest.split([' ', ',', '\n']).next());
            if let Some(Ok(address)) = last_word.map(str::parse) {
                thread::spawn(move || io::copy(&mut log, &mut io::stderr()));
                return Ok(Self { process, address });
            }
        }
        bail!("a node on loopback ended with {}:\n{said}", process.wait()?)
    }
}

impl Drop for OwnNode {
    fn drop(&mut self) {
        // Asked, so that it removes its files. These fail only if it has already ended.
        let _ = rustix::process::kill_process(
            rustix::process::Pid::from_child(&self.process),
            rustix::process::Signal::TERM,
        );
        let _ = self.process.wait();
    }
}
