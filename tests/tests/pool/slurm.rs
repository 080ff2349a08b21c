//! Jobs of a one-host SLURM, whose node has no GPU.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command, Stdio};

use margay_tests::etcd::free_port;
use margay_tests::{Dist, repository};
use rustix::process::{geteuid, getuid};
use tempfile::TempDir;

use crate::cluster::{Cluster, SHORT_LEASE};
use crate::node::{TENANT, assert_has, eventually, passed};

/// The daemons listen where the host's name leads, and all that they start dies with the namespace.
const DAEMONS: &str = "hostname localhost; /usr/sbin/slurmctld -D & /usr/sbin/slurmd -D & wait";

struct Slurm {
    processes: Vec<Child>,
    folder: TempDir,
}

impl Slurm {
    fn start(cluster: &Cluster, licenses: &str) -> Self {
        let folder = TempDir::with_prefix("margay-slurm.").unwrap();
        let (path, margay) = (folder.path().display(), Dist::find().unwrap().margay());
        for hook in ["prolog", "task-prolog", "epilog"] {
            let script = fs::read_to_string(repository().join("slurm").join(hook)).unwrap();
            let script = script.replace("/usr/bin/margay", &format!("{margay:?}"));
            let config = (hook == "prolog").then(|| format!("--config {:?}", cluster.config()));
            let flags = format!("--state {path}/jobs {}", config.unwrap_or_default());
            let file = folder.path().join(hook);
            fs::write(
                &file,
                format!("{} {flags} 2>>{path}/log\n", script.trim_end()),
            )
            .unwrap();
            fs::set_permissions(&file, Permissions::from_mode(0o755)).unwrap();
        }
        let user = passed(Command::new("id").arg("-un").output().unwrap());
        let [control_port, node_port] = [(); 2].map(|()| free_port().unwrap());
        let config = format!(
            "ClusterName=test\nSlurmctldHost=localhost\nSlurmUser={user}SlurmdUser={user}\
             SlurmctldPort={control_port}\nSlurmdPort={node_port}\nMessageTimeout=60\n\
             CommunicationParameters=NoCtldInAddrAny,NoInAddrAny\nBatchStartTimeout=120\n\
             AuthType=auth/none\nCredType=cred/none\nAuthInfo=cred_expire=5\nMailProg=/bin/true\n\
             ProctrackType=proctrack/linuxproc\nTaskPlugin=task/none\n\
             SelectType=select/cons_tres\nSelectTypeParameters=CR_CPU\n\
             SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1\n\
             SlurmdParameters=config_overrides\nStateSaveLocation={path}/state\n\
             SlurmdSpoolDir={path}/spool\nSlurmctldPidFile={path}/1.pid\nSlurmdPidFile={path}/2.pid\n\
             NodeName=localhost CPUs=16\nPartitionName=all Nodes=localhost Default=YES\n\
             Licenses={licenses}\nPrologFlags=Alloc\n\
             Prolog={path}/prolog\nTaskProlog={path}/task-prolog\nEpilog={path}/epilog\n"
        );
        fs::write(folder.path().join("slurm.conf"), config).unwrap();
        let mut slurm = Self {
            processes: Vec::new(),
            folder,
        };
        let mut daemons = slurm.command("unshare");
        if !geteuid().is_root() {
            daemons.args(["--map-current-user", "--keep-caps"]);
        }
        daemons.args(["--uts", "--pid", "--mount-proc", "--kill-child"]);
        slurm.spawn(daemons.args(["sh", "-c", DAEMONS]));
        eventually(|| {
            slurm
                .command("sinfo")
                .args(["-ho", "%t"])
                .output()
                .unwrap()
                .stdout
                == b"idle\n"
        });
        slurm
    }

    fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env("SLURM_CONF", self.folder.path().join("slurm.conf"));
        command.current_dir(&self.folder).stdin(Stdio::null());
        command
    }

    fn spawn(&mut self, daemon: &mut Command) {
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.folder.path().join("log"));
        let daemon = daemon.stdout(Stdio::null()).stderr(log.unwrap());
        self.processes.push(daemon.spawn().unwrap());
    }

    fn ask(&self, program: &str, words: &[&str]) -> String {
        passed(self.command(program).args(words).output().unwrap())
            .trim()
            .to_owned()
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.folder.path().join(name)).unwrap_or_default()
    }

    /// Submits a job that counts its GPUs, runs a kernel, and stays until it is told to finish.
    fn submit(&self, licenses: &str) -> String {
        let script = format!(
            "printf 'devices 0\\nwork 1\\n' | {:?} obey; until [ -e $SLURM_JOB_ID.end ]; do sleep 0.2; done",
            *TENANT
        );
        self.ask(
            "sbatch",
            &["--parsable", "--licenses", licenses, "--wrap", &script],
        )
    }

    fn finish(&self, job: &str) {
        File::create(self.folder.path().join(format!("{job}.end"))).unwrap();
    }

    fn await_state(&self, job: &str, state: &str) {
        let words = ["-h", "--states=all", "--format=%T %r", "--jobs", job];
        eventually(|| self.ask("squeue", &words).starts_with(state));
    }

    fn await_work(&self, job: &str, gpus: usize) {
        let right = format!("0\n{gpus}\n0\n");
        eventually(|| self.read(&format!("slurm-{job}.out")).contains(&right));
    }

    fn await_withheld(&self, licenses: &str) {
        let all = || self.ask("scontrol", &["show", "reservations"]);
        eventually(|| all().contains(&format!("Licenses={licenses} ")));
    }
}

impl Drop for Slurm {
    fn drop(&mut self) {
        for process in &mut self.processes {
            let _ = process.kill().and_then(|()| process.wait());
        }
        if std::thread::panicking() {
            let outputs = (1..10).map(|job| self.read(&format!("slurm-{job}.out")));
            eprintln!("{}\n{:?}", self.read("log"), outputs.collect::<Vec<_>>());
        }
    }
}

#[test]
fn jobs_queue_for_the_pools_gpus_and_give_them_back() {
    let kinds = "[pool.licenses]\nmargay = \"\"\nlarge = \"memory=5G\"";
    let cluster = Cluster::new(&[1, 1, 1], &format!("{SHORT_LEASE}\n{kinds}"));
    let mut slurm = Slurm::start(&cluster, "margay:3,large:1,other:1");
    let holders = || {
        let claims = cluster.claims().into_iter();
        claims
            .map(|line| line.split(' ').next().unwrap().to_owned())
            .collect::<Vec<_>>()
    };

    let first = slurm.submit("other,margay:2");
    slurm.await_work(&first, 2);
    assert_eq!(holders(), ["job-1"; 2]);
    let socket = fs::metadata(slurm.folder.path().join("jobs/1/socket")).unwrap();
    assert_eq!(
        std::os::unix::fs::MetadataExt::uid(&socket),
        getuid().as_raw()
    );
    assert_eq!(socket.permissions().mode() & 0o777, 0o600);
    let second = slurm.submit("margay:2");
    slurm.await_state(&second, "PENDING Licenses");
    slurm.ask("scancel", &[&first]);
    slurm.await_work(&second, 2);
    assert_eq!(holders(), ["job-2"; 2]);
    slurm.finish(&second);
    slurm.await_state(&second, "COMPLETED");
    eventually(|| holders().is_empty());

    // A job that asks for none gets none.
    slurm.ask("sbatch", &["--wrap", "echo \"[$MARGAY_SOCKET]\""]);
    eventually(|| slurm.read("slurm-3.out") == "[]\n");

    for (licenses, reason) in [("large", "could ever give"), ("large,margay", "keep one")] {
        let words = [
            "--parsable",
            "--no-requeue",
            "-L",
            licenses,
            "--wrap",
            "echo ran",
        ];
        let job = slurm.ask("sbatch", &words);
        slurm.await_state(&job, "FAILED");
        let output = slurm.read(&format!("slurm-{job}.out"));
        assert_has(&output, &["the job has no GPUs", reason]);
        assert!(!output.contains("ran\n"), "{output}");
    }

    // SLURM starts a job whose GPUs another tenant has, and it goes back to the queue.
    let other = cluster.client("vm", "pool:2,wait");
    let third = slurm.submit("margay:2");
    eventually(|| {
        slurm
            .ask("scontrol", &["show", "job", &third])
            .contains("Restarts=1")
    });
    assert_has(
        &slurm.read(&format!("jobs/{third}.log")),
        &["cannot give 2 exclusive GPUs"],
    );

    // Once SLURM is told of that tenant, and of a dead node, it keeps the job there.
    let mut licenses = slurm.command(Dist::find().unwrap().margay());
    slurm.spawn(
        licenses
            .args(["slurm", "licenses", "--config"])
            .arg(cluster.config()),
    );
    slurm.await_withheld("margay:2");
    slurm.await_state(&third, "PENDING Licenses");
    drop(other);
    slurm.await_work(&third, 2);
    slurm.finish(&third);
    slurm.await_state(&third, "COMPLETED");
    cluster.nodes[0].signal(rustix::process::Signal::KILL);
    slurm.await_withheld("margay:1");
    eventually(|| holders().is_empty());
}
