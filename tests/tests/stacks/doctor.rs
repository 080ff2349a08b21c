//! Each fault and warning that `margay doctor` knows, provoked. Pages of 1 GiB are in `qemu`.

use margay_tests::{Compiler, Dist, Program, Result, Trial, trial};

use crate::lab::{Lab, assert_has, spell};

pub fn trials() -> Vec<Trial> {
    vec![
        trial("doctor::vmms_and_sockets", vmms_and_sockets),
        trial("doctor::shared_ram", shared_ram),
        trial("doctor::drivers_nodes_and_keys", drivers_nodes_and_keys),
        trial("doctor::libraries", libraries),
        trial("doctor::programs", programs),
        trial("doctor::programs_from_nvcc", programs_from_nvcc),
        trial("doctor::in_a_guest", in_a_guest),
    ]
}

/// Runs each script, which ends with a doctor. That must print a line that starts with the verdict
/// and the link and holds the text, and must fail if and only if that is a fault.
fn diagnose(lab: &Lab, preface: &str, cases: &[(&str, &str, &str)]) -> Result<()> {
    for (script, start, text) in cases {
        let said = lab.sh(&format!(
            "{preface}\n{script} 2>&1 && echo passed || echo failed"
        ))?;
        let mut lines = said
            .lines()
            .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "));
        let is_said = lines.any(|line| line.starts_with(start) && line.contains(text));
        let ending = if start.starts_with("FAULT") {
            "failed\n"
        } else {
            "passed\n"
        };
        assert!(
            is_said && said.ends_with(ending),
            "{script}\nwanted {start} ... {text}:\n{said}"
        );
    }
    Ok(())
}

/// Sets `$lib`, to the folder of our libraries.
fn lib() -> Result<String> {
    Ok(format!("lib={}", spell(Dist::find()?.libraries())))
}

#[rustfmt::skip]
fn vmms_and_sockets() -> Result<()> {
    let lab = Lab::here()?;
    lab.backend("--gpu cpu")?;
    let preface = r#"fake() { printf '#!/bin/sh\necho %s\n' "$2" >$1; chmod +x $1; }
        margay=$(command -v margay); doctor="$margay doctor --gpu cpu --socket-path"; me=$(id -un)"#;
    diagnose(&lab, preface, &[
        ("$doctor guest.sock --vmm-user $me", "ok socket", "a backend listens"),
        ("$doctor guest.sock", "ok VMM", "QEMU"),
        ("fake old 'QEMU emulator version 6.2.0'; MARGAY_QEMU=./old $doctor guest.sock", "FAULT VMM", "install 7.2 or later"),
        ("fake cloud-hypervisor 'cloud-hypervisor v41.0.0'; PATH=.:$PATH $doctor guest.sock", "warning VMM", "--route disk"),
        ("PATH=/none MARGAY_QEMU=/none $doctor guest.sock", "warning VMM", "install QEMU"),
        ("$doctor none.sock", "FAULT socket", "run `margay backend --socket-path none.sock`"),
        ("$doctor old", "FAULT socket", "remove it"),
        ("$doctor guest.sock --vmm-user no-such-user", "FAULT socket", "correct --vmm-user"),
        ("chmod 700 guest.sock; $doctor guest.sock --vmm-user nobody", "FAULT socket", "leave to write"),
        ("chmod 777 guest.sock; chmod 700 .; $doctor guest.sock --vmm-user nobody", "FAULT socket", "leave to enter"),
        ("kill -KILL $(cat backend.pid); while [ -e /proc/$(cat backend.pid)/exe ]; do sleep 0.1; done
          $doctor guest.sock", "FAULT socket", "no backend listens"),
    ])
}

fn shared_ram() -> Result<()> {
    for (change, start, text) in [
        ("", "ok shared RAM", "shares 1024 MiB"),
        ("s/share=on/share=off/", "FAULT shared RAM", "shares 0 MiB"),
        (
            "/ram1/s/share=on/share=off/",
            "FAULT shared RAM",
            "shares 512 MiB",
        ),
    ] {
        let lab = Lab::here()?;
        let socket = lab.backend("--gpu cpu")?;
        let attach = format!("margay attach qemu --socket-path {socket} --memory 1G --numa 2");
        let options = lab.sh(&format!("{attach} | sed '{change}'"))?;
        let qemu = "qemu-system-x86_64 -S -nodefaults -display none -monitor stdio";
        lab.spawn("vm", &format!("{qemu} {options}"))?;
        lab.sh("echo info status >vm")?;
        lab.await_log("vm", 0, "VM status")?;
        let cases = [
            ("$doctor --socket-path guest.sock", start, text),
            ("$doctor --vmm-pid $(cat vm.pid)", start, text),
            (
                "$doctor --vmm-pid 0",
                "warning shared RAM",
                "name a running VMM",
            ),
        ];
        diagnose(&lab, "doctor='margay doctor --gpu cpu'", &cases)?;
    }
    Ok(())
}

/// Makes `fake/bin/margay`, whose library is ours but for the function in `$1`.
const FAKE_INSTALLATION: &str = r#"fake() {
    mkdir -p fake/bin fake/lib/margay; [ -e fake/bin/margay ] || cp $(command -v margay) fake/bin
    ln -sfn $lib/cpu fake/lib/margay/cpu
    sed 's/libcuda\.so\.1/libours.so.1/' $lib/libcuda.so.1 >fake/libours.so.1
    echo "$1" | cc -shared -xc - -xnone -o fake/lib/margay/libcuda.so.1 \
        -Wl,--no-as-needed,-rpath,$PWD/fake fake/libours.so.1
}"#;

#[rustfmt::skip]
fn drivers_nodes_and_keys() -> Result<()> {
    let lab = Lab::here()?;
    let node = lab.node(":0")?;
    let preface = format!("{}; gpu=tcp://{node}; remote=\"margay doctor --gpu $gpu/0\"; {FAKE_INSTALLATION}", lib()?);
    diagnose(&lab, &preface, &[
        ("margay doctor --gpu cpu --gpu cpu", "ok round trip", "GPU 1"),
        ("margay doctor --gpu driver:/none.so", "FAULT driver", "/none.so"),
        ("fake 'int cuMemcpyDtoH_v2(void) { return 0; }'; fake/bin/margay doctor --gpu cpu", "FAULT round trip", "changed a buffer"),
        ("fake 'int cuMemAlloc_v2(void) { return 2; }'; fake/bin/margay doctor --gpu cpu", "FAULT round trip", "CUDA error 2"),
        ("fake 'int cuInit(void) { __builtin_trap(); }'; ulimit -c 0; fake/bin/margay doctor --gpu cpu", "FAULT round trip", "SIGILL"),
        (": >fake/lib/margay/libcuda.so.1; fake/bin/margay doctor --gpu cpu", "FAULT round trip", "install Margay again"),
        ("margay doctor --node node.socket", "ok node", "it answers"),
        ("margay doctor --node none.socket", "FAULT node", "margay node"),
        ("echo nonsense >bad.toml; margay doctor --config bad.toml", "FAULT node", "bad.toml"),
        (r#"printf 'version = 1\n[node]\nlisten = ":0"\nkeys = "none"\n' >node.toml; margay doctor --config node.toml"#, "FAULT keys", "node.pem"),
        ("$remote --keys keys", "ok round trip", "GPU 0"),
        ("$remote", "FAULT keys", "give --keys"),
        ("$remote --keys none", "FAULT keys", "margay keys"),
        ("mkdir torn; head -c 99 keys/client.pem >torn/client.pem; $remote --keys torn", "FAULT keys", "copy it again"),
        ("margay keys others; $remote --keys others", "FAULT node", "the same `margay keys` folder"),
        ("margay doctor --gpu $gpu/7 --keys keys", "FAULT node", "not one of the GPUs"),
        ("LD_LIBRARY_PATH=$lib MARGAY_GPUS=$gpu/1 MARGAY_KEYS=keys margay doctor", "ok round trip", "GPU 0"),
        ("RCUDA_DEVICE_COUNT=x margay doctor", "FAULT route", "give a number"),
        ("kill -KILL $(cat node.pid); while [ -e /proc/$(cat node.pid)/exe ]; do sleep 0.1; done
          $remote --keys keys", "FAULT node", "nothing listens there"),
        ("margay doctor --gpu pool:1 --etcd http://${gpu#tcp://}", "FAULT pool", "etcd"),
    ])
}

/// `stub SONAME [FUNCTION]` makes a library in `stubs`, and `user FILE FLAG...` a program that links it.
const STUBS: &str = r#"mkdir -p stubs
    stub() { echo "void ${2:-cuInit}(void) {}" | cc -shared -xc - -Wl,-soname,$1 -o stubs/$1; }
    user() { file=$1; shift; echo "void ${F:-cuInit}(void); int main(void) { ${F:-cuInit}(); }" |
        cc -xc - -xnone -Wl,--no-as-needed -o $file "$@"; }"#;

#[rustfmt::skip]
fn libraries() -> Result<()> {
    let preface = format!("{}; {STUBS}; run='margay run --gpu cpu -- env'", lib()?);
    diagnose(&Lab::here()?, &preface, &[
        ("$run margay doctor", "ok libraries", "of Margay's"),
        ("$run -u LD_AUDIT margay doctor", "warning libraries", "export LD_AUDIT="),
        ("stub libcublas.so.12; $run LD_LIBRARY_PATH=stubs:$lib margay doctor", "ok libraries", "of Margay's"),
        ("$run -u LD_AUDIT LD_LIBRARY_PATH=stubs:$lib margay doctor", "FAULT libraries", "libcublas.so.12\" is found before"),
    ])
}

#[rustfmt::skip]
fn programs() -> Result<()> {
    let lab = Lab::here()?;
    let preface = format!("{}; {STUBS}; host='margay doctor --host'; guest='margay doctor --guest'", lib()?);
    diagnose(&lab, &preface, &[
        ("user plain $lib/libcuda.so.1; $host plain", "ok program", "with libcuda.so.1"),
        ("LD_LIBRARY_PATH=$lib $guest plain", "ok program", "it will load here"),
        ("strip -o stripped plain; $host stripped", "warning program", "-cudart shared"),
        ("F=abort user other -w; $host other", "warning program", "no CUDA library"),
        ("F=cudaFree user static $lib/libcudart_static.a; $host static", "ok program", "Margay's static runtime"),
        ("stub libcuda.so.1 cuFuture; F=cuFuture user new stubs/libcuda.so.1; $host new", "FAULT program", "lacks (cuFuture)"),
        ("stub libcudart.so.11.0; user old stubs/libcudart.so.11.0; $host old", "FAULT program", "build it with CUDA 12 or 13"),
        ("stub libnppc.so.12; user npp stubs/libnppc.so.12; $host npp", "FAULT program", "build without it"),
        ("user nccl $lib/libcuda.so.1 $lib/libnccl.so.2; $host nccl", "warning program", "refuses every call"),
        ("stub libown.so; user own stubs/libown.so; $host own", "FAULT program", "does not find libown.so"),
        ("mkdir torn; : >torn/libown.so; LD_LIBRARY_PATH=torn $host own", "FAULT program", "install it again"),
        ("user stubs/libown.so -shared stubs/libcudart.so.11.0 -Wl,-soname,libown.so
          LD_LIBRARY_PATH=stubs $host own", "FAULT program", "it needs libcudart.so.11.0"),
        ("stub libcudart-d0da41ae.so.12.0 cudaFree
          F=cudaFree user wheel stubs/libcudart-* '-Wl,--disable-new-dtags,-rpath,$ORIGIN/stubs'
          LD_LIBRARY_PATH=$lib $guest wheel", "FAULT program", "is found before Margay's"),
        ("LD_AUDIT=$lib/libmargay-audit.so $guest wheel", "ok program", "with libcudart.so.12"),
    ])?;
    for (script, cure) in [
        ("echo '#!/bin/sh' >file", "for a script"),
        ("head -c 999 plain >file", "damaged"),
        ("cp plain file; printf '\\267' | dd of=file bs=1 seek=18 conv=notrunc status=none", "not for x86-64"),
        ("rm file; mkfifo file", "not a file"),
    ] {
        assert_has(&lab.sh(&format!("{script}; ! margay doctor file 2>&1"))?, cure);
    }
    Ok(())
}

/// What the doctor says of them is what then happens.
fn programs_from_nvcc() -> Result<()> {
    let lab = Lab::here()?;
    for major in [13, 12] {
        for (runtime, start, text, prefix) in [
            ("static", "FAULT program", "nvcc -cudart shared", "!"),
            ("shared", "ok program", "it will load", ""),
        ] {
            let program = Program::new("nvcc/count_devices.cu").compiler(Compiler::Nvcc(major));
            let program = spell(program.flags(["-cudart", runtime]).build()?);
            diagnose(
                &lab,
                "",
                &[(&format!("margay doctor --host {program}"), start, text)],
            )?;
            lab.sh(&format!("{prefix} margay run --gpu cpu -- {program}"))?;
        }
    }
    Ok(())
}

/// As the guest's root, who can break and fake all that the doctor reads. The guest plays host too.
#[rustfmt::skip]
fn in_a_guest() -> Result<()> {
    let host = Lab::here()?;
    let socket = host.backend("--gpu cpu")?;
    let options = host.sh(&format!("margay attach qemu --memory 2G --socket-path {socket} | tr -d '\\\\'"))?;
    let lab = Lab::guest(options.split_whitespace().map(str::to_owned).collect())?;
    // A user may not be able to reach the checkout.
    let root = spell(Dist::find()?.root());
    lab.sh(&format!(
        "mkdir /run/dist; mount --bind {root} /run/dist; margay keys /run/keys
         mkdir -p /run/usr/lib/modules/$(uname -r); echo 60 >/sys/module/margay/parameters/timeout"
    ))?;
    let preface = "lib=/run/dist/lib/margay; export LD_LIBRARY_PATH=$lib
        user='setpriv --reuid 65534 --regid 65534 --clear-groups /run/dist/bin/margay'
        pci=$(cat /run/pci 2>/dev/null || true); bus=/sys/bus/pci/drivers/virtio-pci";
    diagnose(&lab, preface, &[
        ("$user doctor", "ok round trip", "GPU 0"),
        ("LD_LIBRARY_PATH= margay doctor", "FAULT libraries", "libcuda.so.1"),
        ("chmod 600 /dev/margay0; $user doctor", "FAULT module", "join its group"),
        ("mv /dev/margay0 /dev/away; margay doctor", "FAULT module", "CDI"),
    ])?;
    host.sh("kill $(cat backend.pid)")?;
    diagnose(&lab, preface, &[
        ("mv /dev/away /dev/margay0; echo 1 >/sys/module/margay/parameters/timeout
          margay doctor", "FAULT round trip", "the backend does not answer"),
        ("basename $(readlink -f /sys/class/misc/margay0/device/..) | tee /run/pci >$bus/unbind
          margay doctor", "FAULT device", "margay attach"),
        ("busybox rmmod margay; echo $pci >$bus/bind; margay doctor --guest", "FAULT module", "dkms autoinstall"),
        ("echo updates/margay.ko: >/run/usr/lib/modules/$(uname -r)/modules.dep
          mount -t overlay -o nosuid,lowerdir=/run/usr:/usr usr /usr; margay doctor --guest", "FAULT module", "run `modprobe margay`"),
        ("echo 1 >/sys/module/module/parameters/sig_enforce; margay doctor --guest", "FAULT module", "mokutil --import"),
    ])?;

    let socket = lab.backend("--gpu cpu")?;
    let said = lab.sh(
        "mount -t tmpfs fake /sys/module; mkdir -p /sys/module/nvidia_uvm/parameters
         echo N >/sys/module/nvidia_uvm/parameters/uvm_disable_hmm; margay doctor",
    )?;
    for cure in ["margay-backend@NAME.socket", "load NVIDIA's driver", "uvm_disable_hmm=1"] {
        assert_has(&said, cure);
    }
    let said = lab.sh(&format!(
        "{preface}; chmod 700 {socket}; ulimit -l 64
         ! $user doctor --socket-path {socket} --gpu rdma://127.0.0.1/0"
    ))?;
    for cure in ["check as root", "has no RDMA adapter", "may lock 64 KiB"] {
        assert!(said.lines().any(|line| line.starts_with("FAULT") && line.contains(cure)), "{cure}: {said}");
    }
    let script = format!("chmod 777 {socket}; ln -s {socket} /run/margay; margay doctor");
    diagnose(&lab, "", &[(&script, "warning socket", "chmod o-w")])
}
