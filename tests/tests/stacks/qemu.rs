//! Both of Debian's QEMUs, with what `margay attach` prints and with the files of `qemu-configs`.

use margay_tests::{Result, Trial, quote, trial};
use margay_vm::KERNEL_ARGUMENTS;

use crate::inner::{self, Inner};
use crate::lab::{Lab, assert_has, qemu_10, spell};
use crate::slow;

/// The files that these tests boot.
pub const FILES: [&str; 6] = [
    "margay.cfg",
    "margay-numa.cfg",
    "margay-huge-pages.cfg",
    "margay-hotplug.cfg",
    "margay-hotplug.monitor",
    "proxmox.conf",
];

type Test = fn(Qemu) -> Result<()>;

pub fn trials() -> Vec<Trial> {
    let tests: [(&str, Test); 9] = [
        ("attach_at_start", attach_at_start),
        ("attach_hot_plugged_with_numa", attach_hot_plugged_with_numa),
        ("attach_hot_plugged_on_i440fx", attach_hot_plugged_on_i440fx),
        ("attach_with_huge_pages", attach_with_huge_pages),
        ("files_at_start", files_at_start),
        ("files_hot_plugged", files_hot_plugged),
        (
            "file_with_huge_pages_and_a_remote_gpu",
            file_with_huge_pages,
        ),
        ("proxmoxs_args", proxmoxs_args),
        ("giant_pages_are_refused", giant_pages_are_refused),
    ];
    let mut trials = Vec::new();
    for version in ["7.2", "10.0"] {
        for (name, test) in tests {
            let run = move || test(Qemu::find(version)?);
            let title = format!("qemu::{version}::{name}");
            trials.push(match (version, name) {
                ("7.2", "attach_hot_plugged_with_numa") => trial(title, run),
                _ => slow(title, run),
            });
        }
    }
    trials
}

struct Qemu {
    program: String,
    /// What runs the guest's instructions.
    accel: &'static str,
}

impl Qemu {
    fn find(version: &str) -> Result<Self> {
        let program = match version {
            "7.2" => "qemu-system-x86_64".to_owned(),
            _ => spell(qemu_10()?),
        };
        let said = Lab::here()?.sh(&format!("{program} --version"))?;
        assert_has(&said, &format!("version {version}."));
        Ok(Self {
            program,
            accel: "tcg",
        })
    }

    /// A lab with `count` huge pages of `kib`, and this QEMU as it runs there.
    fn with_pages(self, count: u32, kib: u32) -> Result<(Lab, Self)> {
        let lab = Lab::nested()?;
        let pool = format!("/sys/kernel/mm/hugepages/hugepages-{kib}kB/nr_hugepages");
        lab.sh(&format!("echo {count} >{pool}; grep -x {count} {pool}"))?;
        let accel = "kvm";
        Ok((lab, Self { accel, ..self }))
    }

    fn attach(&self, lab: &Lab, socket: &str, options: &str) -> Result<String> {
        let program = &self.program;
        lab.sh(&format!(
            "MARGAY_QEMU={program} margay attach qemu --socket-path {socket} {options}"
        ))
    }

    fn boot<'a>(&self, lab: &'a Lab, options: &str) -> Result<Inner<'a>> {
        let Self { program, accel } = self;
        inner::pack(lab, "")?;
        let machine = if options.contains("-M pc") {
            ""
        } else {
            "-M q35"
        };
        let monitor = lab.special("monitor");
        lab.sh(&format!("rm -f {monitor}.*; mkfifo {monitor}.in; ln -s $PWD/monitor.log {monitor}.out; : >monitor.log"))?;
        let command = format!(
            "{program} {machine} -accel {accel} -cpu max -smp 1,maxcpus=2 -nodefaults -display none \
             -no-reboot -serial stdio -monitor pipe:{monitor} -kernel kernel -initrd initramfs \
             -append '{KERNEL_ARGUMENTS}' {options}"
        );
        Inner::boot(lab, &command)
    }
}

/// The guest has no device, until QEMU's monitor has been given `commands`.
fn plug(lab: &Lab, vm: &Inner<'_>, commands: &str) -> Result<()> {
    vm.run("! ./client works")?;
    let (commands, monitor) = (quote(commands), lab.special("monitor"));
    lab.sh(&format!(
        "printf '%sinfo status\\n' {commands} >{monitor}.in"
    ))?;
    let said = lab.await_log("monitor", 0, "VM status")?;
    assert!(!said.contains("Error"), "{said}");
    vm.works()
}

fn attach_at_start(qemu: Qemu) -> Result<()> {
    let lab = Lab::here()?;
    let socket = lab.backend("--gpu cpu")?;
    let vm = qemu.boot(&lab, &qemu.attach(&lab, &socket, "")?)?;
    assert!(!lab.log("vm").contains("deprecated"), "{}", lab.log("vm"));
    vm.samples()
}

fn attach_hot_plugged_with_numa(qemu: Qemu) -> Result<()> {
    let lab = Lab::here()?;
    let socket = lab.backend("--gpu cpu")?;
    let awkward = quote(&lab.special("a \"b\", c"));
    lab.sh(&format!("ln -s {socket} {awkward}"))?;
    let vm = qemu.boot(
        &lab,
        &qemu.attach(&lab, &socket, "--prepare --numa 2 --memory 1G")?,
    )?;
    vm.assert_nodes(2)?;
    plug(&lab, &vm, &qemu.attach(&lab, &awkward, "--hotplug")?)
}

fn attach_hot_plugged_on_i440fx(qemu: Qemu) -> Result<()> {
    let lab = Lab::here()?;
    let socket = lab.backend("--gpu cpu")?;
    let options = qemu.attach(&lab, &socket, "--prepare")?;
    let vm = qemu.boot(&lab, &format!("-M pc {options}"))?;
    plug(
        &lab,
        &vm,
        &qemu.attach(&lab, &socket, "--hotplug --bus pci.0")?,
    )
}

fn attach_with_huge_pages(qemu: Qemu) -> Result<()> {
    let (lab, qemu) = qemu.with_pages(512, 2048)?;
    let socket = lab.backend("--gpu cpu")?;
    let options = qemu.attach(&lab, &socket, "--prepare --huge-pages --numa 2 --memory 1G")?;
    let vm = qemu.boot(&lab, &options)?;
    vm.assert_nodes(2)?;
    plug(&lab, &vm, &qemu.attach(&lab, &socket, "--hotplug")?)?;
    uses_huge_pages(&lab, &vm)
}

fn file_with_huge_pages(qemu: Qemu) -> Result<()> {
    let (lab, qemu) = qemu.with_pages(1024, 2048)?;
    let node = lab.node(":0")?;
    let socket = lab.backend(&format!("--keys keys --gpu tcp://{node}/0"))?;
    lab.config("margay-huge-pages.cfg", &socket)?;
    let vm = qemu.boot(&lab, "-readconfig margay-huge-pages.cfg")?;
    vm.works()?;
    uses_huge_pages(&lab, &vm)
}

/// The lab's huge pages are in use, and every kind of host memory works on them.
pub fn uses_huge_pages(lab: &Lab, vm: &Inner<'_>) -> Result<()> {
    lab.sh(
        "cd /sys/kernel/mm/hugepages/*-2048kB; [ $(cat free_hugepages) -lt $(cat nr_hugepages) ]",
    )?;
    vm.run("./huge_pages")?;
    let log = lab.log("backend");
    assert!(!log.contains("refused"), "{log}");
    Ok(())
}

fn giant_pages_are_refused(qemu: Qemu) -> Result<()> {
    let (lab, qemu) = qemu.with_pages(1, 1 << 20)?;
    let socket = lab.backend("--gpu cpu")?;
    let options = qemu.attach(&lab, &socket, "--huge-pages --memory 1G")?;
    let vm = qemu.boot(&lab, &options.replace("hugetlbsize=2M", "hugetlbsize=1G"))?;
    let doctor = format!("! margay doctor --gpu cpu --socket-path {socket}");
    for said in [
        vm.run("! ./client works")?,
        lab.log("backend"),
        lab.sh(&doctor)?,
    ] {
        assert_has(&said, "pages of 1024 MiB");
    }
    Ok(())
}

fn files_at_start(qemu: Qemu) -> Result<()> {
    for (file, nodes) in [("margay.cfg", 1), ("margay-numa.cfg", 2)] {
        let lab = Lab::here()?;
        lab.config(file, &lab.backend("--gpu cpu")?)?;
        let vm = qemu.boot(&lab, &format!("-readconfig {file}"))?;
        vm.assert_nodes(nodes)?;
        vm.works()?;
    }
    Ok(())
}

fn files_hot_plugged(qemu: Qemu) -> Result<()> {
    let lab = Lab::here()?;
    let socket = lab.backend("--gpu cpu")?;
    lab.config("margay-hotplug.cfg", &socket)?;
    let vm = qemu.boot(&lab, "-readconfig margay-hotplug.cfg")?;
    plug(&lab, &vm, &lab.config("margay-hotplug.monitor", &socket)?)
}

/// This is not Proxmox: it only adds the line as Proxmox is said to, to its default machine.
fn proxmoxs_args(qemu: Qemu) -> Result<()> {
    let lab = Lab::here()?;
    let file = lab.config("proxmox.conf", &lab.backend("--gpu cpu")?)?;
    let value = |key| {
        file.lines()
            .find_map(|line| line.strip_prefix(key))
            .unwrap()
    };
    let options = format!("-M pc -m {} {}", value("memory: "), value("args: "));
    qemu.boot(&lab, &options)?.works()
}
