//! `margay run --vm`, `margay backend` and `margay attach`, as a user meets them.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::rig::{Host, margay, send};

#[track_caller]
fn assert_fails(command: &mut Command, message: &str) {
    let output = command.output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && said.contains(message), "{said}");
}

#[test]
fn run_passes_on_streams_arguments_environment_files_and_status() {
    let folder = TempDir::with_prefix("margay 'run', ").unwrap();
    let path = |name| folder.path().join(name);
    let input: Vec<u8> = (0..1_000_000_u32)
        .map(|i| (i * 31 + i / 256).to_le_bytes()[0])
        .collect();
    fs::write(path("input"), &input).unwrap();
    fs::write(path("disk"), [b'.'; 512]).unwrap();
    let script = r#"cat; printf '%s|' "$1" "$WORD" >&2; test "$(id -u)" != 0 || exit
        pwd >made; printf written >/dev/vda; touch /tmp/scratch && ! touch /etc/x 2>&- && exit 7"#;

    let output = margay()
        .args([
            "run",
            "--vm",
            "--gpu=cpu",
            "--memory=512M",
            "--disk=disk",
            "--",
        ])
        .args(["sh", "-c", script, "sh", "a \"b\"\n$c"])
        .env("WORD", "x=y z")
        .current_dir(&folder)
        .stdin(File::open(path("input")).unwrap())
        .output()
        .unwrap();
    assert_eq!(
        String::from_utf8_lossy(&output.stderr),
        "a \"b\"\n$c|x=y z|"
    );
    assert_eq!(output.status.code(), Some(7));
    assert!(output.stdout == input);
    assert_eq!(
        fs::read_to_string(path("made")).unwrap().trim_end(),
        folder.path().as_os_str()
    );
    assert!(fs::read(path("disk")).unwrap().starts_with(b"written."));
}

#[test]
fn run_passes_on_a_closed_pipe_and_ctrl_c() {
    let script = "yes; echo broken >&2; exec sleep 600";
    let mut run = margay()
        .args([
            "run",
            "--vm",
            "--gpu=cpu",
            "--memory=512M",
            "--",
            "sh",
            "-c",
            script,
        ])
        .stdin(File::open("/dev/zero").unwrap())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let first_line = |stream: OwnedFd| BufReader::new(File::from(stream)).lines().next();
    assert_eq!(
        first_line(run.stdout.take().unwrap().into())
            .unwrap()
            .unwrap(),
        "y"
    );
    assert_eq!(
        first_line(run.stderr.take().unwrap().into())
            .unwrap()
            .unwrap(),
        "broken"
    );
    send("INT", run.id());
    assert_eq!(run.wait().unwrap().code(), Some(130));
}

#[test]
fn run_names_what_is_missing() {
    let run = |option| {
        let mut command = margay();
        command.args(["run", "--vm", "--gpu=cpu", option, "--", "true"]);
        command
    };
    assert_fails(&mut run("--kernel=2.4"), "no guest kernel");
    assert_fails(&mut run("--disk=/no/such/disk"), "/no/such/disk");
    assert_fails(
        run("--accel=tcg").env("MARGAY_QEMU", "/no/qemu"),
        "install qemu-system-x86",
    );
}

#[test]
fn the_backend_keeps_qemus_conventions() {
    let backend = |arguments: &[&str]| {
        let mut command = margay();
        command.args(["backend", "--gpu=cpu"]).args(arguments);
        command
    };
    let output = backend(&["--print-capabilities", "--socket-path=/no/such/x"])
        .output()
        .unwrap();
    assert!(output.status.success() && output.stdout.starts_with(br#"{"type": "block""#));
    assert_fails(&mut backend(&[]), "either --socket-path or --fd");
    assert_fails(
        &mut backend(&["--socket-path=x", "--fd=0"]),
        "either --socket-path or --fd",
    );
    assert_fails(
        &mut backend(&["--socket-path=/no/such/x"]),
        "cannot listen on",
    );
    assert_fails(&mut backend(&["--fd=99"]), "not a listening socket");

    let mut host = Host::new();
    assert_fails(
        backend(&["--socket-path"]).arg(host.socket()),
        "already listens",
    );
    assert_fails(
        backend(&["--socket-path"]).arg(host.folder.path().join("log")),
        "not a socket",
    );
    let _vmm = UnixStream::connect(host.socket()).unwrap();
    send("TERM", host.backend.id());
    assert!(host.backend.wait().unwrap().success());
    assert!(!host.socket().exists());

    let listener = OwnedFd::from(UnixListener::bind(host.socket()).unwrap());
    let mut inheriting = backend(&["--fd=0"]);
    inheriting
        .env("MARGAY_LOG", "info")
        .stdin(listener)
        .stderr(Stdio::piped());
    host.backend = inheriting.spawn().unwrap();
    let _vmm = UnixStream::connect(host.socket()).unwrap();
    let mut log = BufReader::new(host.backend.stderr.take().unwrap()).lines();
    assert!(log.any(|line| line.unwrap().contains("a VMM has connected")));
}

#[test]
fn attach_spells_options_for_the_qemu_at_hand() {
    let attach = |version| {
        let mut command = margay();
        command.args(["attach", "qemu", "--qemu-version", version]);
        command
    };
    let printed = |version| String::from_utf8(attach(version).output().unwrap().stdout).unwrap();
    assert!(printed("9.1").contains(",reconnect=1 "));
    assert!(printed("10.0.2").contains(",reconnect-ms=1000 "));
    assert_fails(&mut attach("6.2"), "QEMU 7.2 or later");
}
