//! What a confined process can and cannot do, to files, sockets and processes of this test's own.
//!
//! The test runs itself as the worker: with a case's name, it confines itself and runs that case.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::{env, thread};

use margay_sandbox::{Enclosure, Policy};
use rustix::io::{Errno, FdFlags};
use rustix::process::{Pid, geteuid};
use tempfile::TempDir;

const CASE: &str = "MARGAY_TEST_CASE";

/// A host in small: libraries, a secret, and a folder for each tenant.
struct Host(TempDir);

impl Host {
    fn new() -> Self {
        let host = Self(TempDir::new().unwrap());
        for folder in ["lib: é", "elsewhere", "a/1", "a/2", "b/1"] {
            fs::create_dir_all(host.path(folder)).unwrap();
        }
        for file in ["lib: é/driver.so", "elsewhere/real.so", "elsewhere/secret"] {
            fs::write(host.path(file), file).unwrap();
        }
        for (path, mode) in [("", 0o700), ("lib: é", 0o755), ("elsewhere/real.so", 0o644)] {
            fs::set_permissions(host.path(path), fs::Permissions::from_mode(mode)).unwrap();
        }
        symlink("../elsewhere/real.so", host.path("lib: é/linked.so.1")).unwrap();
        symlink("lib: é", host.path("lib")).unwrap();
        host
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn cpu(&self) -> Enclosure {
        Enclosure::new(Policy::cpu(&self.path("lib/driver.so")).into()).unwrap()
    }

    fn nvidia(&self) -> Enclosure {
        let mut policy = Policy::nvidia();
        policy.libraries(&self.path("lib"));
        Enclosure::new(policy.into()).unwrap()
    }

    fn start(&self, tenant: &Enclosure, folder: &str, case: &str, argument: &str) -> Child {
        let mut command = Command::new(env::current_exe().unwrap());
        command.env(CASE, case).arg(self.0.path()).arg(argument);
        command.stdin(Stdio::piped());
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        tenant.prepare(&mut command, &[], Some(&self.path(folder)));
        command.spawn().unwrap()
    }

    /// Runs a case under both policies, and returns what was logged under each.
    fn run(&self, case: &str, argument: &str) -> [String; 2] {
        [self.cpu(), self.nvidia()].map(|tenant| finish(self.start(&tenant, "a/1", case, argument)))
    }
}

fn finish(child: Child) -> String {
    let output = child.wait_with_output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{}: {log}", output.status);
    log
}

fn assert_denied(logs: &[String], calls: &[&str]) {
    for log in logs {
        let named = |line: &'_ str| line.split(' ').nth(4).map(str::to_owned);
        assert_eq!(log.lines().flat_map(named).collect::<Vec<_>>(), calls);
    }
}

fn it_sees_only_what_was_granted() {
    let host = Host::new();
    // As a shell or a service manager might leave it open.
    let stray = File::open(host.path("elsewhere")).unwrap();
    let stray = rustix::io::fcntl_dupfd_cloexec(stray, 100).unwrap();
    rustix::io::fcntl_setfd(&stray, FdFlags::empty()).unwrap();
    assert_denied(&host.run("files", &stray.as_raw_fd().to_string()), &[]);
    assert_eq!(fs::read(host.path("a/1/mine")).unwrap(), b"mine");
}

fn files(host: &Path, stray: &str) {
    let read = |name| fs::read_to_string(host.join(name));
    assert_eq!(read("lib/driver.so").unwrap(), "lib: é/driver.so");
    assert_eq!(read("lib/linked.so.1").unwrap(), "elsewhere/real.so");
    assert!(read("elsewhere/secret").is_err() && !host.join("b").exists());
    assert!(fs::read(format!("/proc/self/fd/{stray}/secret")).is_err());
    for name in ["lib/driver.so", "lib/new", "a/2/theirs", "a/new", "new"] {
        assert!(fs::write(host.join(name), "").is_err(), "{name}");
    }
    fs::write(host.join("a/1/mine"), "mine").unwrap();
    let processes = fs::read_dir("/proc").unwrap().flatten();
    let processes = processes.flat_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok());
    assert_eq!(processes.collect::<Vec<_>>(), [std::process::id()]);
    assert!(env::var_os("PATH").is_none());
}

fn it_has_no_privilege() {
    assert_denied(&Host::new().run("privileges", ""), &["unshare", "chroot"]);
}

fn privileges() {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    for set in ["Inh", "Prm", "Eff", "Bnd", "Amb"] {
        assert!(status.contains(&format!("Cap{set}:\t0000000000000000")));
    }
    assert!(status.contains("NoNewPrivs:\t1") && status.contains("Seccomp:\t2"));
    // Root is kept only where it is the one user that exists.
    let users = fs::read_to_string("/proc/self/uid_map").unwrap();
    assert!(!geteuid().is_root() || users.trim().ends_with(" 1"));
    // SAFETY: these calls touch no memory.
    assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWUSER) }, -1);
    assert_eq!(rustix::process::chroot("/usr"), Err(Errno::PERM));
}

fn it_reaches_no_other_process_and_each_denial_is_logged_once() {
    let logs = Host::new().run("processes", &std::process::id().to_string());
    let calls = ["kill", "pidfd_open", "prlimit64", "fcntl", "ioctl", "clone"];
    assert_denied(&logs, &[&calls[..], &["execve"]].concat());
}

fn processes(test: &str) {
    let test: i32 = test.parse().unwrap();
    let pid = Pid::from_raw(test).unwrap();
    for _ in 0..100 {
        assert_eq!(rustix::process::test_kill_process(pid), Err(Errno::PERM));
    }
    assert!(rustix::process::pidfd_open(pid, rustix::process::PidfdFlags::empty()).is_err());
    let (null, program) = (std::ptr::null_mut(), CString::new("/missing").unwrap());
    // SAFETY: each pointer is null or to a C string. Were the fork allowed, both would fail here.
    unsafe {
        assert_eq!(libc::prlimit(test, libc::RLIMIT_NOFILE, null, null), -1);
        assert_eq!(libc::fcntl(0, libc::F_SETOWN, test), -1);
        assert_eq!(libc::ioctl(0, libc::TIOCSTI, c"x".as_ptr()), -1);
        assert_eq!(
            libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0),
            -1
        );
        libc::syscall(libc::SYS_execve, program.as_ptr(), null, null);
    }
    assert_eq!(io::Error::last_os_error().raw_os_error(), Some(libc::EPERM));
    let named = thread::Builder::new().name("threads work".to_owned());
    assert_eq!(named.spawn(|| 7).unwrap().join().unwrap(), 7);
}

fn it_reaches_no_socket_of_the_hosts() {
    let host = Host::new();
    let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = tcp.local_addr().unwrap().to_string();
    let _by_path = UnixListener::bind(host.path("elsewhere/socket")).unwrap();
    let _by_name = UnixListener::bind_addr(&abstract_name(host.0.path())).unwrap();
    assert_denied(&host.run("sockets", &address), &["socket"]);
}

fn abstract_name(host: &Path) -> SocketAddr {
    SocketAddr::from_abstract_name(host.as_os_str().as_encoded_bytes()).unwrap()
}

fn sockets(host: &Path, tcp: &str) {
    assert!(TcpStream::connect(tcp).is_err());
    assert!(UnixStream::connect(host.join("elsewhere/socket")).is_err());
    assert!(UnixStream::connect_addr(&abstract_name(host)).is_err());
}

/// By every means that NVIDIA's driver is known to use.
fn workers_share_within_a_tenant_and_never_across() {
    let host = Host::new();
    let (ours, theirs) = (host.nvidia(), host.nvidia());
    let mut offerer = host.start(&ours, "a/1", "offer", "");
    if offerer.stdout.as_mut().unwrap().read(&mut [0]).unwrap() == 1 {
        finish(host.start(&ours, "a/2", "look", "found"));
        finish(host.start(&theirs, "b/1", "look", "absent"));
    }
    assert_denied(&[finish(offerer)], &[]);
}

fn segment(flags: i32) -> bool {
    // SAFETY: the call touches no memory.
    unsafe { libc::shmget(0x4d52_4759, 4096, flags) >= 0 }
}

fn offer(host: &Path) {
    // SAFETY: the call touches no memory.
    let thread = unsafe { libc::gettid() };
    fs::write(format!("/proc/self/task/{thread}/comm"), "cuda").unwrap();
    fs::write("/dev/shm/cuda.test", "").unwrap();
    fs::write(host.join("a/1/handle"), "").unwrap();
    assert!(segment(libc::IPC_CREAT | 0o600));
    let _listener = UnixListener::bind_addr(&abstract_name(host)).unwrap();
    io::stdout().write_all(b"\n").unwrap();
    io::stdin().read_to_end(&mut Vec::new()).unwrap();
}

fn look(host: &Path, expected: &str) {
    let found = [
        File::open("/dev/shm/cuda.test").is_ok(),
        File::open(host.join("a/1/handle")).is_ok(),
        segment(0),
        UnixStream::connect_addr(&abstract_name(host)).is_ok(),
    ];
    assert_eq!(found, [expected == "found"; 4]);
}

fn a_host_without_namespaces_is_told_the_step_and_the_cure() {
    let mut command = Command::new(env::current_exe().unwrap());
    command.env(CASE, "refusal").args(["", ""]);
    let unshare = || {
        // No namespace can be made in one whose user is not mapped.
        // SAFETY: a user namespace changes nothing that Rust relies on.
        Ok(unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWUSER) }?)
    };
    // SAFETY: the closure makes one system call.
    finish(unsafe { command.pre_exec(unshare) }.spawn().unwrap());
}

fn refusal() {
    let message = Enclosure::new(Policy::nvidia().into())
        .unwrap_err()
        .to_string();
    assert!(message.contains("cannot make namespaces") && message.contains("--no-sandbox"));
}

fn be_the_worker(case: &str) {
    let arguments: Vec<_> = env::args().collect();
    let (host, argument) = (Path::new(&arguments[1]), &arguments[2]);
    margay_sandbox::enter().unwrap();
    match case {
        "files" => files(host, argument),
        "privileges" => privileges(),
        "processes" => processes(argument),
        "sockets" => sockets(host, argument),
        "offer" => offer(host),
        "look" => look(host, argument),
        "refusal" => refusal(),
        _ => panic!("there is no case {case}"),
    }
}

fn main() {
    if let Ok(case) = env::var(CASE) {
        return be_the_worker(&case);
    }
    macro_rules! run {
        ($($test:ident),* $(,)?) => { $($test(); println!("test {} ... ok", stringify!($test));)* };
    }
    run![
        it_sees_only_what_was_granted,
        it_has_no_privilege,
        it_reaches_no_other_process_and_each_denial_is_logged_once,
        it_reaches_no_socket_of_the_hosts,
        workers_share_within_a_tenant_and_never_across,
        a_host_without_namespaces_is_told_the_step_and_the_cure,
    ];
}
