//! `margay attach`: what to add to a VM's definition.

mod cloud_hypervisor;
mod libvirt;
mod qemu;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use margay_node::Size;
use margay_vm::Ram;

/// The most that a Unix socket's address holds.
const MAX_SOCKET_PATH: usize = 107;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    hypervisor: Stack,
    #[command(flatten)]
    vm: VmArgs,
}

#[derive(Debug, clap::Subcommand)]
enum Stack {
    /// Options for QEMU's command line, quoted for a shell
    Qemu(qemu::Args),
    /// Elements for a domain's XML, or with --domain the whole of it
    Libvirt(libvirt::Args),
    /// Lines for /etc/pve/qemu-server/ID.conf (untested on Proxmox itself)
    Proxmox(qemu::VersionArgs),
    /// Options for cloud-hypervisor's command line, quoted for a shell
    CloudHypervisor(cloud_hypervisor::Args),
}

/// What is the same for every hypervisor.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "The VM")]
struct VmArgs {
    /// Where `margay backend` listens for this VM [default: /run/margay/NAME.sock, where NAME is
    /// the libvirt domain's, or else "guest"]
    #[arg(long, global = true, value_name = "PATH")]
    socket_path: Option<PathBuf>,
    /// The guest's RAM, which the output defines in place of your own [default: 4G]
    #[arg(long, global = true, value_name = "SIZE")]
    memory: Option<Size>,
    /// Divide the RAM among this many NUMA nodes
    #[arg(long, global = true, value_name = "NODES", value_parser = clap::value_parser!(u64).range(1..=128))]
    numa: Option<u64>,
    /// Take the RAM from the host's pool of 2 MiB pages
    #[arg(long, global = true)]
    huge_pages: bool,
    /// Print what plugs the device into a running VM, whose RAM is already shared
    #[arg(long, global = true)]
    hotplug: bool,
}

impl VmArgs {
    /// The socket's absolute path, for a VM of this name.
    fn socket(&self, name: Option<&str>) -> Result<String> {
        let usual = || format!("/run/margay/{}.sock", name.unwrap_or("guest")).into();
        let path = std::path::absolute(self.socket_path.clone().unwrap_or_else(usual))?;
        let text = (path.to_str())
            .filter(|text| !text.contains(char::is_control))
            .with_context(|| format!("{path:?} is not printable: give another --socket-path"))?;
        ensure!(
            text.len() <= MAX_SOCKET_PATH,
            "{path:?} is longer than a socket's {MAX_SOCKET_PATH} bytes: give a shorter --socket-path"
        );
        Ok(text.to_owned())
    }

    fn ram(&self) -> Result<Ram> {
        let mib = self.memory.map_or(4096, Size::mib);
        let nodes = self.numa.unwrap_or(1);
        let step = nodes * if self.huge_pages { 2 } else { 1 };
        ensure!(
            mib > 0 && mib.is_multiple_of(step),
            "{mib} MiB do not divide into whole pages for each node: make --memory a multiple of {step}M"
        );
        Ok(Ram {
            node_mib: mib / nodes,
            nodes,
            huge_pages: self.huge_pages,
        })
    }
}

pub fn run(Args { hypervisor, vm }: &Args) -> Result<ExitCode> {
    ensure!(
        !vm.hotplug || (vm.memory.is_none() && vm.numa.is_none() && !vm.huge_pages),
        "a running VM keeps its RAM: with --hotplug, leave out --memory, --numa and --huge-pages"
    );
    let text = match hypervisor {
        Stack::Qemu(args) => qemu::definition(args, vm),
        Stack::Libvirt(args) => libvirt::definition(args, vm),
        Stack::Proxmox(args) => qemu::for_proxmox(args, vm),
        Stack::CloudHypervisor(args) => cloud_hypervisor::definition(args, vm),
    }?;
    println!("{}", text.trim_end());
    Ok(ExitCode::SUCCESS)
}

/// Spells a word so that a shell takes it as it is.
fn quote(word: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || ",-./=_".contains(c);
    match word.chars().all(is_plain) {
        true => word.to_owned(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}
