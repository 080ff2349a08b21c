//! Chooses a driver and its devices, and checks at start that they work.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;

use margay_abi::{Uuid, visible_devices};
use margay_sandbox::{Enclosure, Policy};
use margay_wire::codec::{Message, Reader};
use margay_wire::messages::Machine;

use serde::{Deserialize, Serialize};

use crate::{ConfigError, GpuSpec, Installation, Refusal, Settings};

/// Exists while NVIDIA's kernel driver is loaded, or its devices are lent to a container.
const NVIDIA_CONTROL_DEVICE: &str = "/dev/nvidiactl";

/// Why a node cannot start.
#[derive(Debug, thiserror::Error)]
pub enum NodeError {
    /// The specs need more than one driver.
    #[error(
        "the --gpu options need different drivers: give only cpu, only nvidia:..., one driver:PATH, or auto alone"
    )]
    MixedDrivers,
    /// The driver does not work; a worker said why.
    #[error("{0}")]
    Driver(String),
    /// A spec names a GPU that is not there.
    #[error("nvidia:{wanted} is not one GPU of this host, which has {present}")]
    NoSuchGpu {
        /// The spec's index or UUID.
        wanted: String,
        /// The GPUs that are there.
        present: String,
    },
    /// The configuration names what is not there.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The node will not have the tenant.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The sandbox cannot be set up.
    #[error(transparent)]
    Sandbox(#[from] margay_sandbox::Error),
    /// The driver works, but not confined; a worker said why.
    #[error(
        "the driver works only outside the workers' sandbox. If it needs more files, list them in \
         MARGAY_SANDBOX_READ or MARGAY_SANDBOX_WRITE; --no-sandbox lifts all limits. Inside: {0}"
    )]
    Confined(String),
    /// A worker could not be started.
    #[error("cannot start a worker: {0}")]
    Spawn(#[from] io::Error),
}

/// One of a node's devices.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    /// Its ordinal in the host's driver.
    pub index: usize,
    /// Its identity.
    #[serde(with = "crate::protocol::uuid")]
    pub uuid: Uuid,
    /// Its product's name.
    pub name: String,
    /// Its PCI address.
    pub bus_id: String,
    /// All its memory, in bytes.
    pub memory: u64,
}

/// The position of the one GPU that an index, or the start of a UUID, names.
pub(crate) fn find(name: &str, gpus: &[Gpu]) -> Option<usize> {
    match name.parse::<usize>() {
        Ok(index) => gpus.iter().position(|gpu| gpu.index == index),
        Err(_) => visible_devices::find(name, &gpus.iter().map(|gpu| gpu.uuid).collect::<Vec<_>>()),
    }
}

pub(crate) fn list(gpus: &[Gpu]) -> String {
    let named = gpus
        .iter()
        .map(|gpu| format!("{} ({})", gpu.index, gpu.uuid));
    named.collect::<Vec<_>>().join(", ")
}

#[derive(Debug)]
enum DriverChoice {
    Nvidia,
    Cpu { devices: usize },
    Library(PathBuf),
}

impl DriverChoice {
    fn new(specs: &[GpuSpec]) -> Result<Self, NodeError> {
        match specs {
            [] | [GpuSpec::Auto] if std::fs::exists(NVIDIA_CONTROL_DEVICE)? => Ok(Self::Nvidia),
            [] | [GpuSpec::Auto] => {
                log::warn!("this host has no NVIDIA GPU, so kernels run on the CPU device");
                Ok(Self::Cpu { devices: 1 })
            }
            [GpuSpec::None] => Ok(Self::Cpu { devices: 0 }),
            [GpuSpec::Driver(path)] => Ok(Self::Library(std::path::absolute(path)?)),
            _ if specs.iter().all(|spec| *spec == GpuSpec::Cpu) => Ok(Self::Cpu {
                devices: specs.len(),
            }),
            _ if specs.iter().all(|spec| matches!(spec, GpuSpec::Nvidia(_))) => Ok(Self::Nvidia),
            _ => Err(NodeError::MixedDrivers),
        }
    }
}

/// All that is needed to start a worker.
#[derive(Debug)]
pub(crate) struct Launcher {
    installation: Installation,
    driver: DriverChoice,
    pub gpus: Vec<Gpu>,
    /// What confines workers, unless the operator turned that off.
    pub policy: Option<Arc<Policy>>,
}

impl Launcher {
    /// Chooses the driver, and has a worker check it.
    pub fn new(installation: Installation, settings: &Settings) -> Result<Self, NodeError> {
        let specs: Vec<_> = settings.gpus.iter().map(|gpu| gpu.spec.clone()).collect();
        let mut launcher = Self {
            installation,
            driver: DriverChoice::new(&specs)?,
            gpus: Vec::new(),
            policy: None,
        };
        if specs == [GpuSpec::None] {
            return Ok(launcher);
        }
        launcher.policy = launcher.choose_policy(settings).map(Arc::new);
        let present = launcher.try_driver(settings)?;
        for spec in specs {
            if let GpuSpec::Nvidia(wanted) = spec {
                let Some(position) = find(&wanted, &present) else {
                    let present = list(&present);
                    return Err(NodeError::NoSuchGpu { wanted, present });
                };
                if !launcher.gpus.contains(&present[position]) {
                    launcher.gpus.push(present[position].clone());
                }
            }
        }
        if launcher.gpus.is_empty() {
            launcher.gpus = present;
        }
        launcher.gpus.truncate(margay_ledger::MAX_GPUS);
        Ok(launcher)
    }

    /// The library that workers load, by path or by a name for the dynamic loader.
    pub fn driver(&self) -> PathBuf {
        match &self.driver {
            DriverChoice::Nvidia => "libcuda.so.1".into(),
            DriverChoice::Cpu { .. } => self.installation.cpu_driver(),
            DriverChoice::Library(path) => path.clone(),
        }
    }

    /// `margay worker`, with its driver chosen.
    pub fn command(&self, settings: &Settings) -> Command {
        let mut command = self.with_driver("worker");
        for (major, folder) in &settings.libraries {
            let mut option = OsString::from(format!("--libraries={major}="));
            option.push(folder);
            command.arg(option);
        }
        command
    }

    /// `margay monitor`, for the node's GPUs.
    pub fn monitor(&self) -> Command {
        let mut command = self.with_driver("monitor");
        command.args(self.gpus.iter().map(|gpu| gpu.uuid.to_string()));
        command
    }

    pub fn is_nvidia(&self) -> bool {
        matches!(self.driver, DriverChoice::Nvidia)
    }

    fn with_driver(&self, subcommand: &str) -> Command {
        let mut command = Command::new(self.installation.program());
        // With the audit library, the worker's driver would be our own guest library.
        command.arg(subcommand).env_remove("LD_AUDIT");
        match &self.driver {
            DriverChoice::Nvidia => &mut command,
            DriverChoice::Library(path) => command.arg("--driver").arg(path),
            DriverChoice::Cpu { devices } => command
                .arg("--driver")
                .arg(self.installation.cpu_driver())
                .env("MARGAY_CPU_DEVICES", devices.to_string()),
        };
        command.env_remove(visible_devices::VARIABLE);
        command
    }

    fn choose_policy(&self, settings: &Settings) -> Option<Policy> {
        if !settings.sandbox || margay_sandbox::is_turned_off() {
            return None;
        }
        let mut policy = match &self.driver {
            DriverChoice::Nvidia => Policy::nvidia(),
            DriverChoice::Cpu { .. } => Policy::cpu(&self.driver()),
            DriverChoice::Library(path) => Policy::library(path),
        };
        for folder in settings.libraries.values() {
            policy.libraries(folder);
        }
        Some(policy)
    }

    /// Starts the driver as a client's worker would, and tells its faults from the sandbox's.
    fn try_driver(&self, settings: &Settings) -> Result<Vec<Gpu>, NodeError> {
        let unconfined = || self.probe(&mut self.command(settings));
        let Some(policy) = &self.policy else {
            return unconfined();
        };
        let enclosure = Enclosure::new(Arc::clone(policy))?;
        let confined = || {
            let mut command = self.command(settings);
            enclosure.prepare(&mut command, &[], None);
            self.probe(&mut command)
        };
        confined().or_else(|_| {
            // This also has NVIDIA's driver make its device nodes, if it has not been used yet.
            unconfined()?;
            confined().map_err(|error| NodeError::Confined(error.to_string()))
        })
    }

    /// Has a worker load the driver and say which devices it has.
    fn probe(&self, worker: &mut Command) -> Result<Vec<Gpu>, NodeError> {
        let output = worker.arg("--probe").stdin(Stdio::null()).output()?;
        match Machine::decode(&mut Reader::new(&output.stdout)) {
            Ok(machine) if output.status.success() => {
                let devices = machine.devices.into_iter().enumerate();
                let gpus = devices.map(|(index, device)| Gpu {
                    index,
                    uuid: device.uuid,
                    name: device.name,
                    bus_id: device.bus_id,
                    memory: device.memory as u64,
                });
                Ok(gpus.collect())
            }
            _ if output.stderr.is_empty() => Err(NodeError::Driver(format!(
                "loading the driver ended with {}",
                output.status
            ))),
            _ => Err(NodeError::Driver(
                String::from_utf8_lossy(&output.stderr).trim().to_owned(),
            )),
        }
    }
}
