//! The guest's first process, which runs the host's jobs one after another.

mod mounts;
mod program;
mod relay;

use std::convert::Infallible;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{io, thread};

use crate::Error;
use crate::error::Step;
use crate::frame::{Frame, PORT_NAME};
use crate::job::Launch;

/// Serves jobs until the machine is stopped.
pub fn run() -> Result<Infallible, Error> {
    if !rustix::process::getpid().is_init() {
        let error = io::Error::other("it is the first process of `margay run --vm`'s guests");
        return Err(Error::System("run the agent here", error));
    }
    mounts::mount_scratch()?;
    let port = open_port()?;
    Frame::Ready.write_to(&port).step("greet the host")?;

    let mut has_directory = false;
    loop {
        // Anything else was meant for a job that has ended.
        let Frame::Start(launch) = Frame::read_from(&port).step("read a job")? else {
            continue;
        };
        if !std::mem::replace(&mut has_directory, true) {
            mounts::mount_working_directory(Path::new(&launch.directory))?;
            mounts::hand_disks_to(launch.user)?;
        }
        let status = run_job(&port, &launch).step("run a job")?;
        // The host may pull the plug as soon as it knows.
        rustix::fs::sync();
        Frame::Exit(status)
            .write_to(&port)
            .step("report a job's end")?;
    }
}

/// Returns the job's wait status: if it cannot start, the one that a shell would give.
fn run_job(port: &File, launch: &Launch) -> io::Result<i32> {
    match program::start(launch) {
        Ok(program) => relay::relay(port, program),
        Err(error) => {
            let name = launch.job.command.first().cloned().unwrap_or_default();
            let message = format!("margay: cannot run {name:?} in the guest: {error}\n");
            Frame::Output(1, message.into()).write_to(port)?;
            Ok(if error.kind() == io::ErrorKind::NotFound {
                127 << 8
            } else {
                126 << 8
            })
        }
    }
}

fn open_port() -> Result<File, Error> {
    // Ports appear, and learn their names, some time after their driver loads.
    let path = loop {
        match find_port() {
            Some(path) => break path,
            None => thread::sleep(Duration::from_millis(5)),
        }
    };
    File::options()
        .read(true)
        .write(true)
        .open(path)
        .step("open the host's port")
}

fn find_port() -> Option<PathBuf> {
    let mut ports = fs::read_dir("/sys/class/virtio-ports").ok()?.flatten();
    let is_ours = |port: &fs::DirEntry| {
        fs::read_to_string(port.path().join("name")).is_ok_and(|name| name.trim() == PORT_NAME)
    };
    Some(Path::new("/dev").join(ports.find(is_ours)?.file_name()))
}
