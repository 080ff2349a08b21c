//! `margay bench --shares`: two busy tenants of one node.

use std::env;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use margay_abi::visible_devices;
use margay_node::{GpuSpec, Installation, Node, Service, private_folder};

pub fn compare(gpu: &GpuSpec, is_quick: bool) -> Result<()> {
    let (installation, node) = (
        Installation::current()?,
        Node::new(std::slice::from_ref(gpu))?,
    );
    let folder = private_folder(&env::temp_dir())?;
    let socket = folder.path().join("node");
    let _service = Service::start(
        &node,
        &socket,
        Arc::new(|| Err("it has no file".to_owned())),
    )?;
    let tenant = |weight| {
        let mut command = Command::new(installation.program());
        command
            .args(["run", &format!("--gpu=auto,weight={weight}"), "--node"])
            .arg(&socket);
        command
            .arg(installation.program())
            .args(["bench", "--contend", "libcuda.so.1"]);
        command.env_remove(visible_devices::VARIABLE);
        command
    };
    match node.driver() == installation.cpu_driver() {
        true => println!("Two busy tenants, on the CPU device, which is not a GPU"),
        false => println!("Two busy tenants, on {}", node.driver().display()),
    }
    let time = Duration::from_secs(if is_quick { 1 } else { 20 });
    Ok(margay_bench::compare_shares([1, 3].map(tenant), time)?)
}
