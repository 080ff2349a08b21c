//! QEMU's options, for its command line, its monitor, and Proxmox.

use anyhow::{Context, Result, ensure};
use margay_vm::{Attachment, QemuOption};

use super::{VmArgs, quote};
use crate::vmm::{QEMU, Version};

/// The first with `reconnect-ms`.
const MODERN: Version = Version(9, 2);
/// The port that `--prepare` adds, since q35's own bus takes no device while it runs.
const SLOT: &str = "margay-slot";

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    version: VersionArgs,
    /// Print the shared RAM and an empty PCIe port only, for a later --hotplug
    #[arg(long)]
    prepare: bool,
    /// Where --hotplug puts the device: a free PCIe port on q35, or pci.0 on i440fx [default: the
    /// port that --prepare adds]
    #[arg(long, value_name = "ID", value_parser = parse_id)]
    bus: Option<String>,
}

#[derive(Debug, clap::Args)]
pub struct VersionArgs {
    /// The QEMU that this is for, such as 10.0 [default: the one installed here]
    #[arg(long, value_name = "VERSION")]
    qemu_version: Option<Version>,
}

fn parse_id(text: &str) -> Result<String, &'static str> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    (!text.is_empty() && text.chars().all(is_allowed))
        .then(|| text.to_owned())
        .ok_or("an id has only letters, digits and -._")
}

impl VersionArgs {
    fn device(&self, vm: &VmArgs) -> Result<[QemuOption; 2]> {
        let version = self.qemu_version.or_else(|| QEMU.installed());
        let version =
            version.context("there is no qemu-system-x86_64 here: give --qemu-version")?;
        let oldest = QEMU.oldest;
        ensure!(version >= oldest, "Margay needs QEMU {oldest} or later");
        let socket = vm.socket(None)?;
        let attachment = Attachment {
            socket: socket.as_ref(),
            modern_qemu: Some(version >= MODERN),
        };
        Ok(attachment.qemu_options())
    }
}

pub(super) fn definition(args: &Args, vm: &VmArgs) -> Result<String> {
    ensure!(
        !(args.prepare && vm.hotplug),
        "give --prepare for the VM's start, and --hotplug afterwards"
    );
    ensure!(args.bus.is_none() || vm.hotplug, "--bus needs --hotplug");
    if vm.hotplug {
        let [chardev, device] = (args.version.device(vm)?).map(|(_, value)| value);
        let (chardev, device) = (chardev.display(), device.display());
        let bus = args.bus.as_deref().unwrap_or(SLOT);
        let chardev = for_monitor(&chardev.to_string());
        return Ok(format!(
            "chardev-add {chardev}\ndevice_add {device},bus={bus}"
        ));
    }
    let mut options = vm.ram()?.qemu_options();
    if args.prepare {
        let port = format!("pcie-root-port,id={SLOT},chassis=63");
        options.push(("-device", port.into()));
    } else {
        options.extend(args.version.device(vm)?);
    }
    Ok(for_shell(&options, " \\\n"))
}

pub(super) fn for_proxmox(version: &VersionArgs, vm: &VmArgs) -> Result<String> {
    ensure!(
        !vm.hotplug,
        "Proxmox reads its args only at a VM's start: leave out --hotplug"
    );
    let ram = vm.ram()?;
    ensure!(
        ram.nodes == 1 || ram.huge_pages,
        "Proxmox shares the RAM of NUMA nodes only if it is huge pages: add --huge-pages"
    );
    let (settings, mut options) = match ram.huge_pages {
        true => (
            format!("hugepages: 2\nnuma: 1\nsockets: {}", ram.nodes),
            vec![],
        ),
        // Proxmox gives -m itself.
        false => ("numa: 0".to_owned(), ram.qemu_options().split_off(1)),
    };
    options.extend(version.device(vm)?);
    let (args, mib) = (for_shell(&options, " "), ram.mib());
    Ok(format!("args: {args}\nmemory: {mib}\n{settings}"))
}

fn for_shell(options: &[QemuOption], separator: &str) -> String {
    let spell = |(name, value): &QemuOption| format!("{name} {}", quote(&value.to_string_lossy()));
    let options: Vec<_> = options.iter().map(spell).collect();
    options.join(separator)
}

/// The monitor ends a word at a space, unless it is in double quotes.
fn for_monitor(word: &str) -> String {
    match word.contains(char::is_whitespace) {
        true => format!(r#""{}""#, word.replace('\\', r"\\").replace('"', r#"\""#)),
        false => word.to_owned(),
    }
}
