//! cloud-hypervisor's options, and `ch-remote`'s.

use anyhow::{Result, ensure};
use margay_vm::Ram;

use super::{VmArgs, quote};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// What kind of device it is to cloud-hypervisor
    #[arg(long, value_enum, default_value_t = Route::Generic)]
    route: Route,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Route {
    /// A generic vhost-user device, from v53 on
    Generic,
    /// A vhost-user disk, which needs a VM that boots with three processors or more
    Disk,
}

pub(super) fn definition(args: &Args, vm: &VmArgs) -> Result<String> {
    let socket = vm.socket(None)?;
    ensure!(
        !socket.contains([',', '"', '[', ']']),
        "cloud-hypervisor would take {socket:?} apart: give a --socket-path without commas, quotes or brackets"
    );
    let (kind, settings) = match args.route {
        Route::Generic => (
            "generic-vhost-user",
            "device_type=63,queue_sizes=[256,256,256]",
        ),
        Route::Disk => ("disk", "vhost_user=on,num_queues=3,queue_size=256"),
    };
    let device = quote(&format!("id=margay,socket={socket},{settings}"));
    Ok(match vm.hotplug {
        true => format!("add-{kind} {device}"),
        false => [memory(vm.ram()?), vec![format!("--{kind} {device}")]]
            .concat()
            .join(" \\\n"),
    })
}

fn memory(ram: Ram) -> Vec<String> {
    let pages = match ram.huge_pages {
        true => ",hugepages=on,hugepage_size=2M",
        false => "",
    };
    let shared = format!("size={}M,shared=on{pages}", ram.node_mib);
    if ram.nodes == 1 {
        return vec![format!("--memory {shared}")];
    }
    let mut options = vec!["--memory size=0".to_owned()];
    for node in 0..ram.nodes {
        options.push(format!("--memory-zone id=ram{node},{shared}"));
        options.push(format!(
            "--numa guest_numa_id={node},memory_zones=ram{node}"
        ));
    }
    options
}
