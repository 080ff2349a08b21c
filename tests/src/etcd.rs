//! An etcd of the test's own, on loopback, with the TLS of a new cluster.

use std::fs::{self, File};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::{Dist, Error, OnFile, Result};

/// Only a hang reaches this.
const PATIENCE: Duration = Duration::from_secs(120);
const HOST: &str = "127.0.0.1";

/// A port of loopback that nothing has now, for a server that must keep one across a restart.
///
/// It is below those that the system hands to connections, and no other call here returns it.
pub fn free_port() -> Result<u16> {
    use std::sync::atomic::{AtomicU32, Ordering};
    static TRIED: AtomicU32 = AtomicU32::new(0);
    let next = |_| {
        let count = std::process::id().wrapping_mul(101) + TRIED.fetch_add(1, Ordering::Relaxed);
        let port = u16::try_from(20_000 + count % 12_000).ok()?;
        TcpListener::bind((HOST, port)).is_ok().then_some(port)
    };
    ((0..1000).find_map(next)).ok_or_else(|| Error::Failed("no port is free".into()))
}

/// Makes a cluster's keys in `keys`, and returns the flags of an etcd at `host` that uses them.
pub fn make_keys(keys: &Path, host: &str, port: u16) -> Result<Vec<String>> {
    let mut make = Command::new(Dist::find()?.margay());
    succeed(make.arg("keys").arg(keys).args(["--etcd", host]))?;
    let file = |name| keys.join("etcd").join(host).join(name);
    Ok(vec![
        format!("--listen-client-urls=https://{host}:{port}"),
        format!("--advertise-client-urls=https://{host}:{port}"),
        "--client-cert-auth".to_owned(),
        format!("--trusted-ca-file={}", file("ca.pem").display()),
        format!("--cert-file={}", file("certificate.pem").display()),
        format!("--key-file={}", file("key.pem").display()),
    ])
}

fn succeed(command: &mut Command) -> Result<String> {
    let output = command.output().on_file(command.get_program())?;
    let [stdout, stderr] = [output.stdout, output.stderr].map(String::from_utf8);
    match output.status.success() {
        true => Ok(stdout.unwrap_or_default()),
        false => Err(Error::Failed(stderr.unwrap_or_default())),
    }
}

/// The server, which is killed on drop.
#[derive(Debug)]
pub struct Etcd {
    process: Option<Child>,
    flags: Vec<String>,
    port: u16,
    folder: TempDir,
}

impl Etcd {
    /// Returns once it answers.
    pub fn start() -> Result<Self> {
        let folder = TempDir::with_prefix("margay-etcd.").on_file(std::env::temp_dir())?;
        let port = free_port()?;
        let mut flags = make_keys(&folder.path().join("keys"), HOST, port)?;
        flags.push(format!("--listen-peer-urls=http://{HOST}:{}", free_port()?));
        let mut etcd = Self {
            process: None,
            flags,
            port,
            folder,
        };
        etcd.restart()?;
        Ok(etcd)
    }

    /// Where clients reach it.
    pub fn url(&self) -> String {
        format!("https://{HOST}:{}", self.port)
    }

    /// The cluster's folder, for `--keys`.
    pub fn keys(&self) -> PathBuf {
        self.folder.path().join("keys")
    }

    /// Kills it.
    pub fn stop(&mut self) {
        if let Some(mut process) = self.process.take() {
            // Both fail only if it has ended already.
            let _ = process.kill().and_then(|()| process.wait());
        }
    }

    /// Starts it again with nothing stored, as if every lease had run out.
    pub fn restart(&mut self) -> Result<()> {
        self.stop();
        let (data, log) = (
            self.folder.path().join("data"),
            self.folder.path().join("log"),
        );
        let _ = fs::remove_dir_all(&data);
        let mut etcd = Command::new("etcd");
        etcd.args(&self.flags).arg("--data-dir").arg(data);
        etcd.stdout(Stdio::null())
            .stderr(File::create(&log).on_file(&log)?);
        self.process = Some(
            etcd.spawn()
                .on_file("etcd, which `cargo xtask setup` installs")?,
        );
        let start = Instant::now();
        while TcpStream::connect((HOST, self.port)).is_err() || self.control(&["get", "a"]).is_err()
        {
            if start.elapsed() > PATIENCE {
                return Err(Error::Failed(fs::read_to_string(&log).on_file(&log)?));
            }
            thread::sleep(Duration::from_millis(50));
        }
        Ok(())
    }

    /// Runs `etcdctl` as a client of the cluster, and returns what it printed.
    pub fn control(&self, words: &[&str]) -> Result<String> {
        let mut etcdctl = Command::new("etcdctl");
        etcdctl
            .current_dir(self.keys())
            .args(["--endpoints", &self.url()]);
        etcdctl.args([
            "--cert=client.pem",
            "--key=client.pem",
            "--command-timeout=60s",
        ]);
        succeed(
            etcdctl
                .arg(format!("--cacert=etcd/{HOST}/ca.pem"))
                .args(words),
        )
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        self.stop();
    }
}
