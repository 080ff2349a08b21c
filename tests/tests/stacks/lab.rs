//! The machine on which a test runs its hypervisor and backend: this one, or a guest in which the
//! test is root, and so can have KVM and huge pages without changing anything here.

use std::cell::RefCell;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use margay_tests::soft_roce::{Host, KVM_MODULES, copy_modules};
use margay_tests::{Dist, Error, Job, OnFile, Place, Result, Runner, cache, quote, repository};
use tempfile::TempDir;

/// Only a hang should reach this, even in a guest within an emulated guest.
const PATIENCE: Duration = Duration::from_secs(900);

pub struct Lab {
    guest: Option<Host>,
    children: RefCell<Vec<Child>>,
    folder: TempDir,
}

impl Lab {
    pub fn here() -> Result<Self> {
        Ok(Self {
            guest: None,
            children: RefCell::default(),
            folder: TempDir::with_prefix("margay-lab.").on_file(std::env::temp_dir())?,
        })
    }

    /// A guest, to which these words for QEMU must give RAM.
    pub fn guest(arguments: Vec<String>) -> Result<Self> {
        Self::boot(None, arguments)
    }

    fn boot(qemu: Option<PathBuf>, arguments: Vec<String>) -> Result<Self> {
        let mut lab = Self::here()?;
        lab.guest = Some(Host::alone(lab.folder(), 2, qemu, arguments)?);
        lab.sh("busybox ip link set lo up")?;
        Ok(lab)
    }

    /// A guest that has KVM. In that which QEMU 7.2 emulates, cloud-hypervisor's guests hang.
    pub fn nested() -> Result<Self> {
        let lab = Self::boot(Some(qemu_10()?), vec!["-m".into(), "6G".into()])?;
        let load = copy_modules(KVM_MODULES, lab.folder())?;
        let intel = copy_modules("kvm-intel", lab.folder())?;
        let script = format!("({load}) || ({intel}); test -e /dev/kvm");
        match lab.sh(&script) {
            Ok(_) => Ok(lab),
            Err(_) => Err(Error::Skipped("this machine's KVM does not nest".into())),
        }
    }

    /// Where scripts start: a folder that the lab and the test both see.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// A place for a socket or a pipe, which a shared folder cannot hold.
    pub fn special(&self, name: &str) -> String {
        let folder = (self.guest.as_ref()).map_or(self.folder(), |_| Path::new("/run"));
        folder.join(name).display().to_string()
    }

    /// Runs a script, which must succeed, and returns its output. `margay` is on its path.
    pub fn sh(&self, script: &str) -> Result<String> {
        let job = Job::new("sh").args(["-ec"]).timeout(PATIENCE);
        let outcome = match &self.guest {
            Some(guest) => guest.run(&job.args([script])),
            None => Runner::new(Place::Native, 0)?.run(&job.args([self.preface()? + script])),
        };
        Ok(outcome?.passed()?.stdout)
    }

    /// What makes a script on this machine start as one in a guest does.
    fn preface(&self) -> Result<String> {
        let (folder, bin) = (
            spell(self.folder()),
            spell(Dist::find()?.root().join("bin")),
        );
        Ok(format!(
            "cd {folder}; export PATH={bin}:$PATH XDG_CONFIG_HOME={folder}
             unset LD_LIBRARY_PATH MARGAY_ETCD MARGAY_NODE MARGAY_GPUS MARGAY_KEYS RCUDA_DEVICE_COUNT RCUDAPROTO
            "
        ))
    }

    /// Starts a command that lasts no longer than the lab. Its output goes to `NAME.log`, its id to
    /// `NAME.pid`, and what is written to the [`special`](Self::special) file `NAME` is its input.
    pub fn spawn(&self, name: &str, command: &str) -> Result<()> {
        let input = self.special(name);
        self.sh(&format!("rm -f {input}; mkfifo {input}; : >{name}.log"))?;
        let script =
            format!("echo $$ >{name}.pid; exec <>{input} >>{name}.log 2>&1; exec {command}");
        if self.guest.is_some() {
            // QEMU ends without a word after a signal and after its guest's triple fault alike.
            let report = format!("echo It ended with status $?. >>{name}.log");
            let script = quote(&format!("sh -c {}; {report}", quote(&script)));
            return self
                .sh(&format!("setsid sh -c {script} >/dev/null 2>&1 &"))
                .map(drop);
        }
        let mut shell = Command::new("sh");
        shell
            .args(["-c", &(self.preface()? + &script)])
            .env("TMPDIR", self.folder());
        let child = shell.stdin(Stdio::null()).spawn().on_file("sh")?;
        self.children.borrow_mut().push(child);
        Ok(())
    }

    /// Starts a backend with these options, and returns its socket.
    pub fn backend(&self, options: &str) -> Result<String> {
        let socket = self.special("guest.sock");
        let command =
            format!("env MARGAY_LOG=info margay backend --socket-path {socket} {options}");
        self.spawn("backend", &command)?;
        self.await_log("backend", 0, "waiting for a VMM")?;
        Ok(socket)
    }

    /// Starts the only node of a cluster whose credentials are in `keys`, and returns its address.
    pub fn node(&self, listen: &str) -> Result<String> {
        let socket = self.special("node.socket");
        self.sh("margay keys keys")?;
        let options =
            format!("--gpu cpu --gpu cpu --keys keys --listen {listen} --socket {socket}");
        self.spawn("node", &format!("margay node {options}"))?;
        let said = self.await_log("node", 0, "the node listens at ")?;
        Ok(said
            .split_whitespace()
            .last()
            .unwrap_or_default()
            .to_owned())
    }

    /// Waits for a whole line with `text` after byte `start` of a log. Returns all up to its end.
    pub fn await_log(&self, name: &str, start: usize, text: &str) -> Result<String> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let has_ended = self.has_ended(name);
            let log = self.log(name);
            let log = log.get(start..).unwrap_or_default();
            if let Some(end) = log
                .find(text)
                .and_then(|at| Some(at + log[at..].find('\n')?))
            {
                return Ok(log[..=end].to_owned());
            }
            if has_ended || log.contains("Kernel panic") || Instant::now() > deadline {
                let (backend, kernel) = (self.log("backend"), self.kernel_log());
                return Err(Error::Failed(format!(
                    "{name} never said {text:?}:\n{log}\nThe backend's log:\n{backend}{kernel}"
                )));
            }
            thread::sleep(Duration::from_millis(100));
        }
    }

    /// Whether something that was spawned has exited. A guest is asked only now and then.
    fn has_ended(&self, name: &str) -> bool {
        let pid = fs::read_to_string(self.folder().join(name).with_extension("pid"));
        let Some(pid) = pid.ok().and_then(|pid| pid.trim().parse::<u32>().ok()) else {
            return false;
        };
        match &self.guest {
            Some(_) => {
                fastrand::u8(..100) == 0 && self.sh(&format!("test -e /proc/{pid}/exe")).is_err()
            }
            None => !Path::new(&format!("/proc/{pid}/exe")).exists(),
        }
    }

    pub fn log(&self, name: &str) -> String {
        let bytes = fs::read(self.folder().join(name).with_extension("log"));
        String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned()
    }

    /// The last words of the lab's kernel, for a failure's report, if the lab is a guest.
    fn kernel_log(&self) -> String {
        let said = (self.guest.as_ref()).map(|guest| guest.sh("busybox dmesg | tail -n 30"));
        match said {
            Some(Ok(said)) => format!("\nThe lab's kernel:\n{said}"),
            Some(Err(error)) => format!("\nThe lab does not answer: {error}"),
            None => String::new(),
        }
    }

    /// Copies a file of `qemu-configs` here, with `socket` in it and without its comments.
    pub fn config(&self, name: &str, socket: &str) -> Result<String> {
        let text = config(name)?.replace("/run/margay/guest.sock", socket);
        self.write(name, &text)?;
        Ok(text)
    }

    pub fn write(&self, name: &str, text: &str) -> Result<()> {
        fs::write(self.folder().join(name), text).on_file(name)
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        for mut child in self.children.take() {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

/// A file of `qemu-configs`, without its lines of comment.
pub fn config(name: &str) -> Result<String> {
    let path = repository().join("qemu-configs").join(name);
    let text = fs::read_to_string(&path).on_file(path)?;
    let lines = text.split_inclusive('\n');
    Ok(lines.filter(|line| !line.starts_with('#')).collect())
}

/// A path, for a shell.
pub fn spell(path: impl AsRef<Path>) -> String {
    quote(&path.as_ref().to_string_lossy())
}

pub fn qemu_10() -> Result<PathBuf> {
    installed(cache::qemu_10_dir().join("qemu-system-x86_64"))
}

/// Something that `cargo xtask setup` installs. Without it the test is skipped.
pub fn installed(path: PathBuf) -> Result<PathBuf> {
    match path.exists() {
        true => Ok(path),
        false => Err(Error::Skipped(format!(
            "no {path:?}: `cargo xtask setup` installs it"
        ))),
    }
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "there is no {part:?} in:\n{text}");
}
