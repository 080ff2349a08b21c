//! Chooses a driver and its devices, and checks at start that they work.

use std::io;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;

use margay_abi::{Uuid, visible_devices};
use margay_wire::codec::{Message, Reader};
use margay_wire::messages::Machine;

use crate::{GpuSpec, Installation, Tenant};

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
    #[error(
        "nvidia:{wanted} is not one GPU of this host, which has {}",
        list(present)
    )]
    NoSuchGpu {
        /// The spec's index or UUID.
        wanted: String,
        /// The GPUs that are there.
        present: Vec<Uuid>,
    },
    /// A worker could not be started.
    #[error("cannot start a worker: {0}")]
    Spawn(#[from] io::Error),
}

fn list(devices: &[Uuid]) -> String {
    let named = devices
        .iter()
        .enumerate()
        .map(|(index, uuid)| format!("{index} ({uuid})"));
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
    pub(crate) devices: Vec<Uuid>,
}

impl Launcher {
    /// `margay worker`, with its driver chosen.
    pub(crate) fn command(&self) -> Command {
        let mut command = Command::new(self.installation.program());
        // With the audit library, the worker's driver would be our own guest library.
        command.arg("worker").env_remove("LD_AUDIT");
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

    /// Has a worker load the driver and say which devices it has.
    fn probe(&self) -> Result<Vec<Uuid>, NodeError> {
        let output = self
            .command()
            .arg("--probe")
            .stdin(Stdio::null())
            .output()?;
        match Machine::decode(&mut Reader::new(&output.stdout)) {
            Ok(machine) if output.status.success() => {
                Ok(machine.devices.iter().map(|device| device.uuid).collect())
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

/// The authority over some of a host's GPUs.
#[derive(Clone, Debug)]
pub struct Node(Arc<Launcher>);

impl Node {
    /// A node of the running `margay` program. No specs mean [`GpuSpec::Auto`].
    pub fn new(specs: &[GpuSpec]) -> Result<Self, NodeError> {
        Self::with_installation(Installation::current()?, specs)
    }

    /// A node whose workers come from `installation`.
    pub fn with_installation(
        installation: Installation,
        specs: &[GpuSpec],
    ) -> Result<Self, NodeError> {
        let mut launcher = Launcher {
            installation,
            driver: DriverChoice::new(specs)?,
            devices: Vec::new(),
        };
        let present = launcher.probe()?;
        for spec in specs {
            if let GpuSpec::Nvidia(wanted) = spec {
                let missing = || NodeError::NoSuchGpu {
                    wanted: wanted.clone(),
                    present: present.clone(),
                };
                let uuid = present[visible_devices::find(wanted, &present).ok_or_else(missing)?];
                if !launcher.devices.contains(&uuid) {
                    launcher.devices.push(uuid);
                }
            }
        }
        if launcher.devices.is_empty() {
            launcher.devices = present;
        }
        Ok(Self(Arc::new(launcher)))
    }

    /// The library that its workers load, by path or by a name for the dynamic loader.
    pub fn driver(&self) -> PathBuf {
        match &self.0.driver {
            DriverChoice::Nvidia => "libcuda.so.1".into(),
            DriverChoice::Cpu { .. } => self.0.installation.cpu_driver(),
            DriverChoice::Library(path) => path.clone(),
        }
    }

    /// The devices that its clients get.
    pub fn devices(&self) -> &[Uuid] {
        &self.0.devices
    }

    /// Admits a group of clients that may share memory: one boot of a VM, or one `margay run`.
    pub fn admit_tenant(&self) -> io::Result<Tenant> {
        Tenant::new(Arc::clone(&self.0))
    }
}
