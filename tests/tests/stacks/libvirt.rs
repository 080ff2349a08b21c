//! libvirt, as a session daemon of the test's own.

use margay_tests::{Result, Trial};
use margay_vm::KERNEL_ARGUMENTS;

use crate::inner::{self, Inner};
use crate::lab::{Lab, installed};
use crate::slow;

/// The file that these tests boot.
pub const FILE: &str = "libvirt.xml";
/// To libvirt, root would mean the system's users and folders.
const DAEMON: &str = "env HOME=$PWD XDG_RUNTIME_DIR=$PWD unshare --map-user=1000 --map-group=1000 /usr/sbin/libvirtd";
const VIRSH: &str = "virsh --connect qemu+unix:///session?socket=$PWD/libvirt/libvirt-sock";

pub fn trials() -> Vec<Trial> {
    vec![
        slow("libvirt::the_file", the_file),
        slow("libvirt::a_domain_is_edited_and_plugged", edited),
    ]
}

/// A lab with a domain, which is destroyed with it.
struct Domain(Lab);

impl Drop for Domain {
    fn drop(&mut self) {
        let _ = self.0.sh(&format!("{VIRSH} destroy guest"));
    }
}

/// Defines the file's domain, after `edit`, with emulation, our kernel and a console in pipes.
fn define(edit: impl Fn(String) -> String) -> Result<(Domain, String)> {
    installed("/usr/bin/virsh".into())?;
    let lab = Lab::here()?;
    let socket = lab.backend("--gpu cpu")?;
    inner::pack(&lab, "")?;
    let folder = lab.folder().display();
    let boot = format!(
        "<kernel>{folder}/kernel</kernel><initrd>{folder}/initramfs</initrd>
         <cmdline>{KERNEL_ARGUMENTS}</cmdline></os>"
    );
    let serial = format!("<serial type='pipe'><source path='{folder}/serial'/></serial>");
    let text = (lab.config(FILE, &socket)?)
        .replace("'kvm'", "'qemu'")
        .replace("/var/lib/libvirt/images", &folder.to_string())
        .replace("</os>", &boot)
        .replace("<serial type='pty'/>", &serial);
    lab.write(FILE, &edit(text))?;
    lab.sh("truncate -s 1M guest.img; mkfifo serial.in serial.out; mkdir libvirt")?;
    lab.write("libvirt/qemu.conf", "stdio_handler = \"file\"\n")?;
    lab.spawn("libvirtd", DAEMON)?;
    lab.sh(&format!(
        "until [ -S libvirt/libvirt-sock ]; do sleep 0.1; done; {VIRSH} define {FILE}"
    ))?;
    Ok((Domain(lab), socket))
}

fn start(lab: &Lab) -> Result<Inner<'_>> {
    lab.sh(&format!("{VIRSH} start guest"))?;
    lab.spawn(
        "keyboard",
        "sh -c 'until [ -p vm ]; do sleep 0.1; done; exec cat <>vm >serial.in'",
    )?;
    Inner::boot(lab, "cat serial.out")
}

fn the_file() -> Result<()> {
    let (Domain(lab), _) = &define(|text| text)?;
    let vm = start(lab)?;
    vm.samples()?;
    vm.run("test -b /dev/vda; ! test -e /dev/vdb").map(drop)
}

/// The text without the element that starts with `start` and ends with `end`.
pub fn without(text: &str, start: &str, end: &str) -> String {
    let (before, rest) = text.split_once(start).unwrap();
    before.trim_end().to_owned() + rest.split_once(end).unwrap().1
}

fn edited() -> Result<()> {
    let cell =
        |id| format!("<cell id='{id}' cpus='{id}' memory='1' unit='GiB' memAccess='private'/>");
    let cpu = format!(
        "<cpu mode='maximum'><numa>{}{}</numa></cpu>",
        cell(0),
        cell(1)
    );
    let (Domain(lab), socket) = &define(|text| {
        let text = without(&text, "<memoryBacking>", "</memoryBacking>");
        without(&text, "<disk type='vhostuser'", "</disk>").replace("<cpu mode='maximum'/>", &cpu)
    })?;
    let attach = format!(
        "{VIRSH} dumpxml --inactive --security-info guest |
         margay attach libvirt --socket-path {socket} --domain -"
    );
    // The second time, libvirt has rewritten what the first added.
    for _ in 0..2 {
        lab.sh(&format!("{attach} >edited.xml; {VIRSH} define edited.xml"))?;
    }
    let vm = start(lab)?;
    vm.assert_nodes(2)?;
    vm.works()?;

    lab.sh(&format!(
        "{VIRSH} detach-device-alias guest ua-margay --live
         while {VIRSH} dumpxml guest | grep -q ua-margay; do sleep 1; done"
    ))?;
    vm.run("! test -e /dev/margay0")?;
    lab.sh(&format!(
        "{attach} --hotplug >disk.xml; {VIRSH} attach-device guest disk.xml --live"
    ))?;
    vm.works()
}
