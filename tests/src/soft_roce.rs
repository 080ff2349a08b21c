//! Two QEMU guests, wired to each other by two rails of Soft-RoCE.
//!
//! Soft-RoCE is Linux's RDMA adapter in software. It runs the same verbs as hardware, and says
//! nothing of hardware's speed.

use std::ffi::OsString;
use std::fs::File;
use std::io::{Read, Seek};
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, PoisonError, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use margay_vm::{Accel, Guest, Image, Machine, Streams};
use tempfile::TempDir;

use crate::{Dist, Ending, Error, Job, OnFile, Outcome, RemoteNode, Result, cache};

/// The address of the node's guest on the first rail.
pub const NODE: &str = "192.0.2.1";
/// The first three bytes of each rail's addresses. The interfaces are `eth0` and `eth1`, and the
/// adapters `rxe0` and `rxe1`.
const SUBNETS: [&str; 2] = ["192.0.2", "198.51.100"];
const KERNEL: &str = "6.1";
/// In the order of their dependencies.
const MODULES: &str = "failover net_failover virtio_net sch_netem crc32_generic configfs udp_tunnel \
    ip6_udp_tunnel ib_core ib_uverbs ib_cm iw_cm rdma_cm rdma_ucm rdma_rxe";

/// Those that give an emulated guest a KVM of its own.
pub const KVM_MODULES: &str = "irqbypass kvm ccp kvm-amd";

/// The two guests. Dropping this pulls their plugs.
#[derive(Debug)]
pub struct Pair {
    /// The one for the node, at [`NODE`].
    pub node: Host,
    /// The one for its clients.
    pub client: Host,
    folder: TempDir,
}

impl Pair {
    /// Boots both, with `cpus` processors each.
    pub fn boot(cpus: u32) -> Result<Self> {
        let folder = TempDir::with_prefix("margay-roce.").on_file(std::env::temp_dir())?;
        let path = folder.path();
        let modules = copy_modules(MODULES, path)?;
        let (node, client) = thread::scope(|scope| {
            let node = scope.spawn(|| Host::boot(path, 1, cpus, &modules));
            // QEMU makes one attempt to connect.
            while !cable(path, SUBNETS.len() - 1).exists() && !node.is_finished() {
                thread::sleep(Duration::from_millis(10));
            }
            let client = Host::boot(path, 2, cpus, &modules);
            (
                node.join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
                client,
            )
        });
        Ok(Self {
            node: node?,
            client: client?,
            folder,
        })
    }

    /// Where jobs start: a folder that both guests and this machine can write to.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Makes a cluster's credentials in a folder of that name.
    pub fn make_keys(&self, name: &str) -> Result<()> {
        RemoteNode::make_keys(&self.folder().join(name))
    }

    /// Runs a script in both guests.
    pub fn on_both(&self, script: &str) -> Result<()> {
        thread::scope(|scope| {
            let node = scope.spawn(|| self.node.sh(script));
            self.client.sh(script)?;
            node.join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                .map(drop)
        })
    }

    /// Lets the client's guest run guests of its own with KVM, and returns whether it can. QEMU
    /// emulates AMD's extensions, which is many times quicker than an emulator in an emulator.
    pub fn allow_nesting(&self) -> Result<bool> {
        let load = copy_modules(KVM_MODULES, self.folder())?;
        Ok(self.client.sh(&format!("{load}; test -e /dev/kvm")).is_ok())
    }
}

/// The socket that joins the two ends of a rail.
fn cable(folder: &Path, rail: usize) -> PathBuf {
    folder.join(format!("rail{rail}"))
}

/// Puts kernel modules in `folder`, and returns the script that loads them from there.
pub fn copy_modules(names: &str, folder: &Path) -> Result<String> {
    let tree = cache::cache_dir()
        .join("kernels")
        .join(KERNEL)
        .join("tree/lib/modules");
    let listing = Command::new("find")
        .arg(&tree)
        .args(["-name", "*.ko"])
        .output()
        .on_file("find")?;
    let listing = String::from_utf8_lossy(&listing.stdout);
    for name in names.split_whitespace().map(|name| format!("{name}.ko")) {
        let module = listing
            .lines()
            .find(|path| Path::new(path).ends_with(&name));
        let module = module.ok_or_else(|| Error::NoDist(tree.join(&name)))?;
        // An emulated guest is slow to check its type information and its signature, which go.
        let mut strip = Command::new("objcopy");
        strip
            .args(["--remove-section", ".BTF", module])
            .arg(folder.join(&name));
        if !strip.status().on_file("objcopy")?.success() {
            return Err(Error::Failed(format!("cannot copy {module}")));
        }
    }
    Ok(format!(
        "for module in {names}; do busybox insmod $module.ko; done"
    ))
}

/// One guest, which runs jobs as root, one at a time.
#[derive(Debug)]
pub struct Host {
    guest: Mutex<Guest>,
    environment: Vec<(OsString, OsString)>,
    /// QEMU lives as long as the thread that started it, which waits for this to be dropped.
    _lifeline: mpsc::Sender<()>,
}

impl Host {
    /// Boots the guest whose addresses end in `number`. The first listens for the second.
    fn boot(folder: &Path, number: u8, cpus: u32, load_modules: &str) -> Result<Self> {
        let mut arguments = vec!["-m".to_owned(), "2G".to_owned()];
        let mut script = format!("{load_modules}\nbusybox ip link set lo up");
        for (rail, subnet) in SUBNETS.iter().enumerate() {
            let server = if number == 1 { "on" } else { "off" };
            let path = cable(folder, rail).to_string_lossy().replace(',', ",,");
            arguments.extend([
                "-netdev".to_owned(),
                format!("stream,id=rail{rail},server={server},addr.type=unix,addr.path={path}"),
                "-device".to_owned(),
                format!(
                    "virtio-net-pci,netdev=rail{rail},romfile=,mac=02:00:00:00:0{rail}:0{number}"
                ),
            ]);
            script += &format!(
                "\nbusybox ip link set eth{rail} mtu 9000 up
                 busybox ip address add {subnet}.{number}/24 dev eth{rail}
                 rdma link add rxe{rail} type rxe netdev eth{rail}"
            );
        }
        let host = Self::alone(folder, cpus, None, arguments)?;
        host.sh(&script)?;
        Ok(host)
    }

    /// Boots a guest with no rails, whose jobs start in `folder`. QEMU's `arguments` give its RAM.
    pub fn alone(
        folder: &Path,
        cpus: u32,
        qemu: Option<PathBuf>,
        arguments: Vec<String>,
    ) -> Result<Self> {
        let dist = Dist::find()?;
        let failed = |error: margay_vm::Error| Error::Failed(error.to_string());
        let image =
            Image::find(&dist.libraries().join("guest"), KERNEL.as_ref()).map_err(failed)?;
        let image = qemu.into_iter().fold(image, Image::with_qemu);
        let machine = Machine {
            accel: Accel::detect(&image),
            image,
            cpus,
            agent: dist.margay(),
            directory: folder.to_owned(),
            disks: Vec::new(),
            may_reboot: false,
            arguments: arguments.into_iter().map(OsString::from).collect(),
        };

        let ((lifeline, released), (booted, guest)) = (mpsc::channel(), mpsc::channel());
        thread::spawn(move || {
            let _ = booted.send(Guest::boot(&machine, None));
            released.recv()
        });
        let guest = guest
            .recv()
            .map_err(|_| Error::Failed("the guest's thread failed".into()))?;
        let mut path = OsString::from("/run/margay:");
        path.push(dist.root().join("bin"));
        path.push(":/usr/bin:/usr/sbin");
        Ok(Self {
            guest: Mutex::new(guest.map_err(failed)?),
            environment: vec![("PATH".into(), path), ("HOME".into(), "/run".into())],
            _lifeline: lifeline,
        })
    }

    /// Runs a script, which must succeed, and returns what it printed. `margay` is on its path,
    /// and what it starts with `setsid` keeps running.
    pub fn sh(&self, script: &str) -> Result<String> {
        Ok(self
            .run(&Job::new("sh").args(["-ec", script]))?
            .passed()?
            .stdout)
    }

    /// Runs a job to its end or its time limit.
    pub fn run(&self, job: &Job) -> Result<Outcome> {
        const IN_A_COPY: &str = r#"rm -rf /run/job; cp -r "$0" /run/job; cd /run/job; exec "$@""#;
        let mut command: Vec<OsString> = Vec::new();
        if let Some(files) = &job.files {
            command.extend(["sh".into(), "-ec".into(), IN_A_COPY.into(), files.into()]);
        }
        command.extend(["timeout", "-k5", &job.timeout.as_secs().to_string()].map(OsString::from));
        command.extend(job.command.iter().map(OsString::from));
        let settings = job
            .environment
            .iter()
            .filter_map(|setting| setting.split_once('='));
        let settings = settings.map(|(name, value)| (name.into(), value.into()));
        let environment = self.environment.iter().cloned().chain(settings).collect();

        let stdin = File::open("/dev/null").on_file("/dev/null")?;
        let scratch = || tempfile::tempfile().on_file(std::env::temp_dir());
        let outputs = [scratch()?, scratch()?];
        let streams = Streams {
            stdin: stdin.as_fd(),
            outputs: outputs.each_ref().map(AsFd::as_fd),
            signals: None,
        };
        let mut guest = self.guest.lock().unwrap_or_else(PoisonError::into_inner);
        let start = Instant::now();
        let status = guest.run(
            &margay_vm::Job {
                command,
                environment,
                as_root: true,
            },
            streams,
        );
        let status = status.map_err(|error| Error::Failed(error.to_string()))?;
        let time = start.elapsed();
        let [stdout, stderr] = outputs.map(|mut file| {
            let mut bytes = Vec::new();
            let _ = file.rewind().and_then(|()| file.read_to_end(&mut bytes));
            String::from_utf8_lossy(&bytes).into_owned()
        });
        let status = status.code().unwrap_or(128 + status.signal().unwrap_or(0));
        Ok(Outcome {
            command: job.command.join(" "),
            ending: Ending::of(status, time, job.timeout),
            stdout,
            stderr,
            time,
        })
    }
}
