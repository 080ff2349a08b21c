//! A process that asks NVML on the node's behalf, so that a driver which hangs or crashes takes
//! only that process with it.
//!
//! For each byte on its standard input, which is a socket, it sends back one line of JSON.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, SystemTime};

use margay_abi::Uuid;
use margay_nvml_abi::{Nvml, status};
use serde::{Deserialize, Serialize};

use crate::authority::Authority;
use crate::keeper::Doomed;

/// NVML's first answer can take seconds for each GPU.
const ANSWER_LIMIT: Duration = Duration::from_secs(30);
/// The longest time that one of NVML's samples of utilization stands for.
const LONGEST_SAMPLE: Duration = Duration::from_secs(1);

/// What NVML says of one GPU.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Measurement {
    /// All its memory in use.
    pub used: u64,
    /// What each process holds, by id.
    pub memory: BTreeMap<u32, u64>,
    /// How long each has run kernels since the last measurement.
    pub busy: BTreeMap<u32, Duration>,
}

/// A measurement of each GPU, or why there is none.
type Answer = Result<Vec<Option<Measurement>>, String>;

/// The node's end.
pub(crate) struct Monitor {
    socket: BufReader<UnixStream>,
    _process: Doomed,
}

impl Monitor {
    pub fn start(authority: &Authority) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(ANSWER_LIMIT))?;
        let mut command = authority.launcher.monitor();
        command
            .process_group(0)
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null());
        if let Some(books) = &authority.books {
            // It prints nothing, so its standard output is free to carry them.
            command
                .stdout(books.try_clone()?)
                .env(margay_cpu_books::VARIABLE, "1");
        }
        Ok(Self {
            _process: Doomed(command.spawn()?),
            socket: BufReader::new(ours),
        })
    }

    pub fn measure(&mut self) -> io::Result<Vec<Option<Measurement>>> {
        let mut line = String::new();
        self.socket.get_mut().write_all(&[0])?;
        self.socket.read_line(&mut line)?;
        serde_json::from_str::<Answer>(&line)?.map_err(io::Error::other)
    }
}

/// Is the monitor of these GPUs, until the node hangs up. No path means NVIDIA's driver.
pub fn serve_monitor(driver: Option<&Path>, gpus: &[Uuid]) -> io::Result<()> {
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let nvml = Nvml::open(driver);
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let mut sampled_to = vec![now.as_micros().try_into().unwrap_or(0); gpus.len()];
    while socket.read(&mut [0])? > 0 {
        let answer: Answer = match &nvml {
            Ok(nvml) => Ok(gpus
                .iter()
                .zip(&mut sampled_to)
                .map(|(&uuid, since)| measure(nvml, uuid, since))
                .collect()),
            Err(error) => Err(status::description(status::code(Err(*error)))
                .to_string_lossy()
                .into_owned()),
        };
        let is_blind = answer
            .as_ref()
            .is_ok_and(|all| all.iter().all(Option::is_none));
        let answer = if is_blind {
            Err("it lists no processes".to_owned())
        } else {
            answer
        };
        socket.write_all((serde_json::to_string(&answer)? + "\n").as_bytes())?;
    }
    Ok(())
}

fn measure(nvml: &Nvml, uuid: Uuid, sampled_to: &mut u64) -> Option<Measurement> {
    let gpu = nvml.device(uuid).ok()?;
    // All ones means that NVML cannot tell.
    let processes = nvml
        .processes(gpu)
        .ok()?
        .into_iter()
        .filter(|process| process.bytes != u64::MAX);
    let since = *sampled_to;
    let samples = nvml.activity(gpu, since).unwrap_or_default();
    *sampled_to = samples
        .iter()
        .map(|sample| sample.time)
        .fold(since, u64::max);
    let busy = samples.iter().map(|sample| {
        let span = Duration::from_micros(sample.time.saturating_sub(since)).min(LONGEST_SAMPLE);
        (sample.pid, span * sample.kernels.min(100) / 100)
    });
    Some(Measurement {
        used: nvml.memory(gpu).ok()?.used,
        memory: processes
            .map(|process| (process.pid, process.bytes))
            .collect(),
        busy: busy.collect(),
    })
}
