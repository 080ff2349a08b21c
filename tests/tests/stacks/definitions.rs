//! What `margay attach` prints, and the files that say the same.

use std::fs;

use margay_tests::{OnFile, Result, Trial, repository, trial};

use crate::lab::{Lab, assert_has, config};
use crate::libvirt::without;
use crate::{cloud_hypervisor, libvirt, qemu};

pub fn trials() -> Vec<Trial> {
    vec![
        trial("definitions::every_file_has_a_test", every_file_has_a_test),
        trial(
            "definitions::attach_prints_the_files",
            attach_prints_the_files,
        ),
        trial(
            "definitions::a_domain_keeps_its_own",
            a_domain_keeps_its_own,
        ),
        trial("definitions::mistakes_get_a_cure", mistakes_get_a_cure),
    ]
}

fn every_file_has_a_test() -> Result<()> {
    let booted = [&qemu::FILES[..], &cloud_hypervisor::FILES, &[libvirt::FILE]].concat();
    let folder = repository().join("qemu-configs");
    for file in fs::read_dir(&folder).on_file(&folder)?.flatten() {
        let name = file.file_name();
        assert!(
            booted.iter().any(|&known| name == known),
            "no test boots {name:?}"
        );
    }
    Ok(())
}

fn attach_prints_the_files() -> Result<()> {
    let lab = Lab::here()?;
    let domain = without(
        &config(libvirt::FILE)?,
        "<memoryBacking>",
        "</memoryBacking>",
    );
    lab.write(
        "bare.xml",
        &without(&domain, "<disk type='vhostuser'", "</disk>"),
    )?;
    lab.write("whole.xml", &config(libvirt::FILE)?)?;
    for (file, options) in [
        ("cloud-hypervisor.args", "cloud-hypervisor --memory 2G"),
        (
            "cloud-hypervisor-disk.args",
            "cloud-hypervisor --memory 2G --route disk",
        ),
        ("libvirt.xml", "libvirt --domain bare.xml"),
        ("libvirt.xml", "libvirt --domain - <whole.xml"),
        (
            "margay-hotplug.monitor",
            "qemu --hotplug --qemu-version 7.2",
        ),
        ("proxmox.conf", "proxmox --memory 2G --qemu-version 7.2"),
    ] {
        let printed = lab.sh(&format!("margay attach {options}"))?;
        assert_eq!(printed.replace(" \\\n", "\n"), config(file)?, "{options}");
    }
    Ok(())
}

fn a_domain_keeps_its_own() -> Result<()> {
    let lab = Lab::here()?;
    lab.write(
        "domain.xml",
        "<domain type='kvm'><name>it's&amp;mine</name><!-- é -->
         <memoryBacking><locked/><source type='file'/><access mode='private'/></memoryBacking>
         <devices><disk><target dev='vdz'/></disk><memory model='dimm' access=\"private\"/></devices>
         </domain>",
    )?;
    let printed = lab.sh("margay attach libvirt --domain domain.xml --huge-pages")?;
    for part in [
        "<!-- é -->",
        "<locked/>",
        "<source type='file'/>",
        "<page size='2' unit='MiB'/>",
        "<memory model='dimm' access='shared'/>",
        "path='/run/margay/it&apos;s&amp;mine.sock'",
        "<target dev='vdy' bus='virtio'/>",
    ] {
        assert_has(&printed, part);
    }
    assert!(
        !printed.contains("private") && !printed.contains("memfd"),
        "{printed}"
    );
    Ok(())
}

fn mistakes_get_a_cure() -> Result<()> {
    let lab = Lab::here()?;
    lab.write(
        "xen.xml",
        "<domain type='xen'><devices><disk/></devices></domain>",
    )?;
    lab.write("network.xml", "<network/>")?;
    for (options, cure) in [
        ("qemu --memory 1025M --huge-pages", "a multiple of 2M"),
        ("qemu --numa 3", "a multiple of 3M"),
        ("qemu --hotplug --memory 1G", "leave out --memory"),
        ("qemu --hotplug --prepare", "--hotplug afterwards"),
        ("qemu --bus pci.0", "needs --hotplug"),
        ("qemu --hotplug --bus a,b=c", "only letters"),
        (
            "qemu --socket-path /$(printf %0200d 0)",
            "a shorter --socket-path",
        ),
        (
            "proxmox --socket-path \"$(printf 'a\\nb')\" --qemu-version 9.2",
            "not printable",
        ),
        ("proxmox --numa 2", "add --huge-pages"),
        ("proxmox --hotplug", "leave out --hotplug"),
        ("cloud-hypervisor --socket-path /a,b", "without commas"),
        ("libvirt --memory 1G", "leave out --memory"),
        ("libvirt --domain - </dev/null", "virsh dumpxml"),
        ("libvirt --domain network.xml", "virsh dumpxml"),
        ("libvirt --domain xen.xml", "MARGAY_GPUS"),
    ] {
        assert_has(&lab.sh(&format!("! margay attach {options} 2>&1"))?, cure);
    }
    Ok(())
}
