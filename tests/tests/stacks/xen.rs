//! A paravirtual guest domain of Xen, which reaches a node in dom0 over the network.

use margay_tests::soft_roce::copy_modules;
use margay_tests::{Dist, Result, Trial, cache};
use margay_vm::KERNEL_ARGUMENTS;

use crate::inner::{self, Inner};
use crate::lab::{Lab, assert_has, installed, spell};
use crate::slow;

const DOM0_MODULES: &str = "xen-evtchn xen-gntdev xen-privcmd xenfs xen-netback";
/// What Xen's tools run for the guest's network interface.
const VIF_SCRIPT: &str = r#"#!/bin/sh
[ "$1" = online ] || exit 0
ip address add 192.0.2.1/24 dev "$vif" && ip link set "$vif" up
xenstore-write "$XENBUS_PATH/hotplug-status" connected
"#;

pub fn trials() -> Vec<Trial> {
    vec![slow("xen::a_guest_domain_runs_samples", samples)]
}

/// The usual guest, with Xen booted before its kernel.
fn dom0() -> Result<Lab> {
    let (xen, dist) = (spell(installed(cache::xen_dir())?), Dist::find()?);
    let files = Lab::here()?;
    let guest = spell(dist.libraries().join("guest/6.1"));
    files.sh(&format!(
        "zcat {xen}/boot/xen-*-amd64.gz >xen; cp {guest}/* ."
    ))?;
    let agent = dist.margay().into_os_string().into_encoded_bytes();
    let agent: String = agent.iter().map(|byte| format!("{byte:02x}")).collect();
    let folder = files.folder().display();
    let arguments = [
        ["-m", "3G"],
        // With the SMAP that QEMU emulates, a paravirtual kernel faults as it starts.
        ["-cpu", "Nehalem"],
        ["-kernel", &format!("{folder}/xen")],
        [
            "-append",
            "console=com1 dom0_mem=2G,max:2G loglvl=warning xpti=0 spec-ctrl=0",
        ],
        [
            "-initrd",
            &format!(
                "{folder}/kernel {KERNEL_ARGUMENTS} console=hvc0 margay_agent={agent},{folder}/initramfs"
            ),
        ],
    ];
    let lab = Lab::guest(
        arguments
            .as_flattened()
            .iter()
            .map(|&word| word.into())
            .collect(),
    )?;
    lab.write("vif", VIF_SCRIPT)?;
    let load = copy_modules(DOM0_MODULES, lab.folder())?;
    lab.sh(&format!(
        "{load}; chmod +x vif
         mount -t xenfs xenfs /proc/xen
         mount -t overlay -o nosuid,lowerdir={xen}/usr:/usr xen /usr
         mount -t tmpfs var /var; ln -s /run /var/run
         mkdir -p /var/lib/xen /var/lib/xenstored /var/log/xen /var/lock /run/xen /run/xenstored
         cd /usr/lib/xen-4.17/bin; exec </dev/null
         ./xenstored; ./xen-init-dom0; ./xenconsoled"
    ))?;
    Ok(lab)
}

fn samples() -> Result<()> {
    let lab = dom0()?;
    lab.node("0.0.0.0")?;
    let (margay, folder) = (spell(Dist::find()?.margay()), spell(lab.folder()));
    let load = copy_modules("xen-netfront", lab.folder())?;
    inner::pack(
        &lab,
        &format!(
            "strip -o usr/bin/margay {margay}; cp {folder}/xen-netfront.ko work
             mkdir -p etc/margay/keys; cp -p {folder}/keys/client.pem etc/margay/keys"
        ),
    )?;
    let folder = lab.folder().display();
    let domain = format!(
        "name = 'guest'\ntype = 'pv'\nmemory = 768\nvif = ['script={folder}/vif']
         kernel = '{folder}/kernel'\nramdisk = '{folder}/initramfs'\nextra = '{KERNEL_ARGUMENTS} console=hvc0'\n"
    );
    lab.write("guest.cfg", &domain)?;
    lab.sh("/usr/lib/xen-4.17/bin/xl create -e guest.cfg")?;
    let vm = Inner::boot(&lab, "/usr/lib/xen-4.17/bin/xenconsole 1 --interactive")?;
    assert_has(
        &vm.run("cat /sys/hypervisor/type; ! test -e /dev/margay0")?,
        "xen",
    );
    vm.run(&format!(
        "{load}; until ip link set eth0 up; do sleep 1; done; ip address add 192.0.2.2/24 dev eth0"
    ))?;

    let rcuda = "RCUDA_DEVICE_COUNT=2 RCUDA_DEVICE_0=192.0.2.1:1 RCUDA_DEVICE_1=192.0.2.1";
    assert_has(&vm.sample(rcuda, "deviceQuery")?, "Detected 2 ");
    vm.run(r#"printf 'version = 1\ngpus = ["tcp://192.0.2.1/0"]\n' >/etc/margay/guest.toml"#)?;
    vm.sample("", "vectorAdd").map(drop)
}
