//! A backend process and a guest, each of which a test can do things to.

use std::ffi::OsString;
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::thread;
use std::time::{Duration, Instant};

use margay_tests::{Dist, Program, repository, stress};
use margay_vm::{Accel, Guest, Image, Job, Machine, Streams};
use tempfile::TempDir;

/// Only a hang should reach this.
const PATIENCE: Duration = Duration::from_secs(120);
/// What a process's allocator may keep of the memory that its threads have freed.
const SLACK_KIB: u64 = 16 << 10;
const DISK_TEXT: &str = "a real disk";

#[track_caller]
pub fn eventually(is_so: impl FnMut() -> bool) {
    poll(Duration::from_millis(20), is_so);
}

#[track_caller]
pub fn poll(interval: Duration, mut is_so: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !is_so() {
        assert!(Instant::now() < deadline, "it never happened");
        thread::sleep(interval);
    }
}

pub fn send(signal: &str, pid: impl Display) {
    let script = format!("kill -{signal} {pid}");
    assert!(
        Command::new("sh")
            .args(["-c", &script])
            .status()
            .unwrap()
            .success()
    );
}

pub fn margay() -> Command {
    Command::new(Dist::find().unwrap().margay())
}

pub fn program(source: &str) -> PathBuf {
    let program = Program::new(source).flags(["-cudart", "none"]);
    program.build().unwrap_or_else(|error| panic!("{error}"))
}

/// What a process holds while it has no client.
#[derive(Debug)]
pub struct Rest {
    holdings: [usize; 4],
    memory_kib: u64,
}

/// A folder with a running `margay backend` or `margay node`, its socket and its log.
pub struct Host {
    arguments: Vec<OsString>,
    pub backend: Child,
    pub folder: TempDir,
}

impl Host {
    pub fn new() -> Self {
        Self::start(["backend", "--gpu=cpu", "--socket-path=socket"])
    }

    pub fn node() -> Self {
        Self::start(["node", "--gpu=cpu", "--socket=socket"])
    }

    /// A backend whose workers come from `node`.
    pub fn on(node: &Self) -> Self {
        let node = format!("--node={}", node.socket().display());
        Self::start(["backend", &node, "--socket-path=socket"])
    }

    fn start(arguments: [&str; 3]) -> Self {
        let folder = TempDir::with_prefix("margay guest, ").unwrap();
        let arguments = Vec::from(arguments.map(OsString::from));
        Self {
            backend: start_backend(&folder, &arguments),
            arguments,
            folder,
        }
    }

    pub fn socket(&self) -> PathBuf {
        self.folder.path().join("socket")
    }

    pub fn kill_backend(&mut self) {
        self.backend.kill().unwrap();
        self.backend.wait().unwrap();
    }

    pub fn restart_backend(&mut self) {
        self.backend = start_backend(&self.folder, &self.arguments);
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap()
    }

    /// The process ids of the backend's children.
    pub fn workers(&self) -> Vec<String> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.backend.id())).unwrap();
        let children = threads
            .flatten()
            .map(|thread| thread.path().join("children"));
        let children: String = children.flat_map(fs::read_to_string).collect();
        let is_worker = |child: &&str| {
            let command = fs::read_to_string(format!("/proc/{child}/cmdline"));
            !command.is_ok_and(|command| command.contains("\0monitor\0"))
        };
        let workers = children.split_whitespace().filter(is_worker);
        workers.map(str::to_owned).collect()
    }

    pub fn workers_by_age(&self) -> Vec<String> {
        let mut workers = self.workers();
        workers.sort_by_key(|worker| {
            let stat = fs::read_to_string(format!("/proc/{worker}/stat")).unwrap();
            stat.split(' ').nth(21).unwrap().parse::<u64>().unwrap()
        });
        workers
    }

    fn memory_kib(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.backend.id())).unwrap();
        let (_, rest) = status.split_once("RssAnon:").unwrap();
        rest.split_whitespace().next().unwrap().parse().unwrap()
    }

    /// Waits until the last client has been cleared away.
    pub fn at_rest(&self) -> Rest {
        eventually(|| {
            let before = self.holdings();
            thread::sleep(Duration::from_millis(200));
            self.workers().is_empty() && self.holdings() == before
        });
        Rest {
            holdings: self.holdings(),
            memory_kib: self.memory_kib(),
        }
    }

    /// It holds no more than before, and neither it nor a worker has panicked or been denied a call.
    #[track_caller]
    pub fn assert_back_at(&self, before: Rest) {
        let is_back = |now: &Rest| (0..4).all(|kind| now.holdings[kind] <= before.holdings[kind]);
        let mut tries = (0..100).map(|_| self.at_rest());
        let now = tries.find(is_back).unwrap_or_else(|| self.at_rest());
        println!("before: {before:?}; after: {now:?}");
        assert!(is_back(&now) && now.memory_kib <= before.memory_kib + SLACK_KIB);
        let log = self.log();
        assert!(!log.contains("panicked") && !log.contains("sandbox denied"));
    }

    /// How many descriptors, threads, mappings of guest RAM and temporary folders it has.
    pub fn holdings(&self) -> [usize; 4] {
        let process = format!("/proc/{}", self.backend.id());
        let count = |name| fs::read_dir(format!("{process}/{name}")).unwrap().count();
        let maps = fs::read_to_string(format!("{process}/maps")).unwrap();
        let files = fs::read_dir(&self.folder).unwrap().flatten();
        let folders = files.filter(|file| file.path().is_dir()).count();
        [
            count("fd"),
            count("task"),
            maps.matches("memfd:").count(),
            folders,
        ]
    }

    /// What `margay attach qemu` prints, as a shell reads it.
    pub fn attach_options(&self) -> Vec<OsString> {
        let attach = ["attach", "qemu", "--memory=2G", "--socket-path"];
        let printed = margay()
            .args(attach)
            .arg(self.socket())
            .output()
            .unwrap()
            .stdout;
        let script = format!("printf '%s\\n' {}", String::from_utf8(printed).unwrap());
        let words = Command::new("sh")
            .args(["-c", &script])
            .output()
            .unwrap()
            .stdout;
        String::from_utf8(words)
            .unwrap()
            .lines()
            .map(OsString::from)
            .collect()
    }

    /// The options to read a file of `qemu-configs`, with our socket in it and after `edit`.
    pub fn config_options(&self, name: &str, edit: impl Fn(String) -> String) -> Vec<OsString> {
        let text = fs::read_to_string(repository().join("qemu-configs").join(name)).unwrap();
        let text = text.replace("/run/margay/guest.sock", self.socket().to_str().unwrap());
        let path = self.folder.path().join(name);
        fs::write(&path, edit(text)).unwrap();
        vec!["-readconfig".into(), path.into()]
    }
}

fn start_backend(folder: &TempDir, arguments: &[OsString]) -> Child {
    let log = folder.path().join("log");
    let backend = margay()
        .args(arguments)
        .env("MARGAY_LOG", "info")
        .env("TMPDIR", folder.path())
        .current_dir(folder)
        .stderr(File::create(&log).unwrap())
        .spawn()
        .unwrap();
    eventually(|| {
        let log = fs::read_to_string(&log).unwrap();
        log.contains("waiting for a VMM") || log.contains("the node's socket is")
    });
    backend
}

impl Drop for Host {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("The backend's log:\n{}", self.log());
        }
        self.kill_backend();
    }
}

/// A guest with a real disk and a monitor. Its jobs find the test programs in `$CLIENT`,
/// `$MODULE` and `$STRESS`.
pub struct Vm {
    pub guest: Guest,
    pub monitor: Monitor,
    environment: Vec<(OsString, OsString)>,
}

impl Vm {
    pub fn boot(host: &Host, kernel: &str, mut arguments: Vec<OsString>) -> Self {
        let dist = Dist::find().unwrap();
        let environment = [
            ("PATH", "/usr/sbin:/usr/bin:/sbin:/bin:/run/margay".into()),
            ("LD_LIBRARY_PATH", dist.libraries()),
            ("CLIENT", program("guest/client.c")),
            ("MODULE", program("guest/module.c")),
            ("STRESS", program("guest/stress.c")),
        ];

        let folder = host.folder.path();
        let (disk, monitor) = (folder.join("disk"), folder.join("monitor"));
        fs::write(&disk, format!("{DISK_TEXT:4096}")).unwrap();
        let escaped = monitor.to_str().unwrap().replace(',', ",,");
        let chardev = format!("socket,id=monitor,path={escaped},server=on,wait=off");
        arguments
            .extend(["-chardev", &chardev, "-mon", "monitor,mode=control"].map(OsString::from));

        let image = Image::find(&dist.libraries().join("guest"), kernel.as_ref()).unwrap();
        let machine = Machine {
            accel: Accel::detect(&image),
            image,
            cpus: if kernel == "6.1" { 1 } else { 2 },
            agent: dist.margay(),
            directory: folder.to_owned(),
            disks: vec![disk],
            may_reboot: true,
            arguments,
        };
        Self {
            guest: Guest::boot(&machine, None).unwrap_or_else(|error| panic!("{error}")),
            monitor: Monitor::connect(UnixStream::connect(monitor).unwrap()),
            environment: environment
                .map(|(name, value)| (name.into(), value.into()))
                .into(),
        }
    }

    /// Runs a script as the unprivileged user. It must succeed; this returns all that it printed.
    #[track_caller]
    pub fn run(&mut self, script: &str) -> String {
        self.execute(script, false, None)
    }

    #[track_caller]
    pub fn run_as_root(&mut self, script: &str) -> String {
        self.execute(script, true, None)
    }

    /// Like `run`, but once the script says "ready" this calls `meanwhile`, then ends its input.
    #[track_caller]
    pub fn disturb(
        &mut self,
        script: &str,
        mut meanwhile: impl FnMut(&mut Monitor) + Send,
    ) -> String {
        self.execute(script, false, Some(&mut meanwhile))
    }

    #[track_caller]
    pub fn disturb_as_root(
        &mut self,
        script: &str,
        mut meanwhile: impl FnMut(&mut Monitor) + Send,
    ) -> String {
        self.execute(script, true, Some(&mut meanwhile))
    }

    #[track_caller]
    fn execute(
        &mut self,
        script: &str,
        as_root: bool,
        meanwhile: Option<&mut (dyn FnMut(&mut Monitor) + Send)>,
    ) -> String {
        let limit = (3 * PATIENCE.as_secs() + u64::from(stress::length(0, 7200))).to_string();
        let command = ["timeout", "-sKILL", &limit, "sh", "-ec", script]
            .map(OsString::from)
            .into();
        let job = Job {
            command,
            environment: self.environment.clone(),
            as_root,
        };
        let ((stdin, input), (printed, output)) = (io::pipe().unwrap(), io::pipe().unwrap());
        let (status, text) = thread::scope(|scope| {
            let reader = scope.spawn(|| {
                let (mut printed, mut text) = (BufReader::new(printed), String::new());
                if let Some(meanwhile) = meanwhile {
                    while !text.ends_with("ready\n") && printed.read_line(&mut text).unwrap() > 0 {}
                    assert!(text.ends_with("ready\n"), "{script}: {text}");
                    meanwhile(&mut self.monitor);
                }
                drop(input);
                printed.read_to_string(&mut text).unwrap();
                text
            });
            let streams = Streams {
                stdin: stdin.as_fd(),
                outputs: [output.as_fd(); 2],
                signals: None,
            };
            let status = self
                .guest
                .run(&job, streams)
                .unwrap_or_else(|error| panic!("{error}"));
            drop(output);
            (status, reader.join().unwrap())
        });
        assert!(
            status.success(),
            "{script}: {status}\n{text}\n{}",
            self.guest.last_words()
        );
        text
    }

    /// A client and the real disk work, nothing stays pinned, and the kernel has not complained.
    #[track_caller]
    pub fn assert_healthy(&mut self) {
        self.run("$CLIENT works");
        let state = self.run_as_root(
            "until grep -qx 0 /sys/class/misc/margay0/pinned_bytes; do sleep 0.1; done
             dd if=/dev/vda iflag=direct bs=4096 status=none; dmesg",
        );
        assert!(state.starts_with(DISK_TEXT), "{state}");
        assert!(!state.contains("Call Trace"), "{state}");
    }
}

/// QEMU's machine protocol.
pub struct Monitor(BufReader<UnixStream>);

impl Monitor {
    fn connect(socket: UnixStream) -> Self {
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut monitor = Self(BufReader::new(socket));
        monitor.ask(r#"{"execute": "qmp_capabilities"}"#);
        monitor
    }

    /// Runs a command of the human monitor, which must have nothing to say.
    pub fn run(&mut self, command: &str) {
        assert_eq!(self.hear(command), r#"{"return": ""}"#);
    }

    /// Runs a command of the human monitor, and returns its answer as JSON.
    pub fn hear(&mut self, command: &str) -> String {
        let arguments = format!(r#"{{"command-line": "{command}"}}"#);
        let request =
            format!(r#"{{"execute": "human-monitor-command", "arguments": {arguments}}}"#);
        self.ask(&request)
    }

    fn ask(&mut self, request: &str) -> String {
        writeln!(self.0.get_mut(), "{request}").unwrap();
        let mut lines = self.0.by_ref().lines().map(Result::unwrap);
        lines
            .find(|line| line.starts_with(r#"{"return""#) || line.starts_with(r#"{"error""#))
            .unwrap()
    }
}
