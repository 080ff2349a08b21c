//! libvirt's XML. To libvirt the device is a vhost-user disk, which it places and plugs itself.

use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use roxmltree::{Document, Node};

use super::VmArgs;

/// By this the device is known again.
const ALIAS: &str = "ua-margay";
const MAX_DOMAIN: u64 = 16 << 20;
const HUGE_PAGES: &str = "<hugepages><page size='2' unit='MiB'/></hugepages>";

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Print this definition, from `virsh dumpxml`, with the device and shared RAM; - is stdin
    #[arg(long, value_name = "FILE")]
    domain: Option<PathBuf>,
}

pub(super) fn definition(args: &Args, vm: &VmArgs) -> Result<String> {
    ensure!(
        vm.memory.is_none() && vm.numa.is_none(),
        "libvirt shares the RAM and the nodes that the domain has: leave out --memory and --numa"
    );
    let Some(path) = &args.domain else {
        let disk = disk(&vm.socket(None)?, 'z');
        return Ok(match vm.hotplug {
            true => disk,
            false => {
                let (backing, disk) = (backing(&[], vm.huge_pages), indent(&disk, 2));
                format!("{backing}\n<devices>\n  {disk}\n</devices>")
            }
        });
    };
    let text = read(path).with_context(|| format!("cannot read {path:?}"))?;
    attach(&text, vm).with_context(|| format!("cannot add the device to {path:?}"))
}

fn read(path: &Path) -> io::Result<String> {
    match path == Path::new("-") {
        true => io::read_to_string(io::stdin().take(MAX_DOMAIN)),
        false => io::read_to_string(std::fs::File::open(path)?.take(MAX_DOMAIN)),
    }
}

/// Changes only what it must, so that the rest keeps its bytes. Doing it twice changes no more.
fn attach(text: &str, vm: &VmArgs) -> Result<String> {
    const CURE: &str = "give what `virsh dumpxml --inactive --security-info NAME` prints";
    let document = Document::parse(text).with_context(|| format!("it is not XML; {CURE}"))?;
    let domain = document.root_element();
    let devices = child(domain, "devices").filter(|_| domain.has_tag_name("domain"));
    let last_device = devices.and_then(|devices| devices.last_element_child());
    let (devices, last_device) = (devices.zip(last_device))
        .with_context(|| format!("it is no domain with devices; {CURE}"))?;
    ensure!(
        matches!(domain.attribute("type"), Some("kvm" | "qemu")),
        "only QEMU's domains can have the device; others reach a node by network, with MARGAY_GPUS"
    );

    let (ours, others): (Vec<_>, Vec<_>) = (devices.children())
        .filter(|device| device.has_tag_name("disk"))
        .partition(|&disk| setting(disk, "alias", "name") == Some(ALIAS));
    let is_free = |letter: &char| {
        let name = format!("vd{letter}");
        (others.iter()).all(|&disk| setting(disk, "target", "dev") != Some(&name))
    };
    let letter = ('a'..='z').rfind(is_free);
    let letter = letter.context("its disks have every name from vda to vdz")?;
    let name = child(domain, "name").and_then(|name| name.text());
    let disk = disk(&vm.socket(name)?, letter);
    if vm.hotplug {
        return Ok(disk);
    }

    let mut edits = share_ram(text, domain, devices, vm.huge_pages);
    let end = last_device.range().end;
    edits.push(match ours.first() {
        Some(old) => (old.range(), indent(&disk, 4)),
        None => (end..end, indent(&format!("\n{disk}"), 4)),
    });
    edits.sort_by_key(|(range, _)| range.start);
    let mut text = text.to_owned();
    for (range, new) in edits.into_iter().rev() {
        text.replace_range(range, &new);
    }
    Ok(text)
}

/// The parts of `text` to replace, with what, so that no RAM is private.
fn share_ram(
    text: &str,
    domain: Node<'_, '_>,
    devices: Node<'_, '_>,
    huge_pages: bool,
) -> Vec<(Range<usize>, String)> {
    let old = child(domain, "memoryBacking");
    let is_kept = |part: &Node<'_, '_>| match part.tag_name().name() {
        "" | "access" => false,
        "source" => part.attribute("type") == Some("file"),
        "hugepages" => !huge_pages,
        _ => true,
    };
    let kept = old.iter().flat_map(Node::children).filter(is_kept);
    let kept: Vec<_> = kept.map(|part| &text[part.range()]).collect();
    let new = indent(&backing(&kept, huge_pages), 2);
    let start = devices.range().start;
    let mut edits = vec![match old {
        Some(old) => (old.range(), new),
        None => (start..start, format!("{new}\n  ")),
    }];
    // A NUMA cell or a DIMM can overrule the domain.
    for part in domain.descendants() {
        let access = match part.tag_name().name() {
            "cell" => part.attribute_node("memAccess"),
            "memory" => part.attribute_node("access"),
            _ => None,
        };
        edits.extend(access.map(|access| (access.range(), format!("{}='shared'", access.name()))));
    }
    edits
}

fn backing(kept: &[&str], huge_pages: bool) -> String {
    let has_source = kept.iter().any(|part| part.starts_with("<source"));
    let parts = (huge_pages.then_some(HUGE_PAGES).into_iter())
        .chain(kept.iter().copied())
        .chain((!has_source).then_some("<source type='memfd'/>"))
        .chain(["<access mode='shared'/>"]);
    let parts: Vec<_> = parts.map(|part| part.replace("\n  ", "\n")).collect();
    format!(
        "<memoryBacking>\n  {}\n</memoryBacking>",
        parts.join("\n  ")
    )
}

fn disk(socket: &str, letter: char) -> String {
    let socket = (socket.replace('&', "&amp;").replace('<', "&lt;")).replace('\'', "&apos;");
    format!(
        "<disk type='vhostuser' device='disk' model='virtio-non-transitional' snapshot='no'>
  <driver name='qemu' type='raw' queues='3' queue_size='256'/>
  <source type='unix' path='{socket}'>
    <reconnect enabled='yes' timeout='1'/>
  </source>
  <target dev='vd{letter}' bus='virtio'/>
  <alias name='{ALIAS}'/>
</disk>"
    )
}

/// Indents every line but the first.
fn indent(text: &str, width: usize) -> String {
    text.replace('\n', &format!("\n{:width$}", ""))
}

fn child<'a, 'b>(parent: Node<'a, 'b>, name: &str) -> Option<Node<'a, 'b>> {
    parent.children().find(|node| node.has_tag_name(name))
}

fn setting<'a>(parent: Node<'a, '_>, element: &str, attribute: &str) -> Option<&'a str> {
    child(parent, element)?.attribute(attribute)
}
