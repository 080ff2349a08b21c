//! What the packages and the tarball hold, without installing them.

use std::fs;
use std::path::Path;
use std::process::Command;

use margay_tests::{OnFile, Result};

use crate::{build_packages, find, output, runs_its_sample};

/// Each package, some of what it has, and what it must not have.
#[rustfmt::skip]
const PACKAGES: [(&str, &[&str], &[&str]); 3] = [
    (
        "margay-host",
        &["usr/bin/margay", "usr/lib/margay/cpu/libcuda.so.1", "usr/lib/systemd/system/margay-container@.service.d/10-tenant.conf", "usr/share/man/man1/margay-node.1.gz", "usr/share/zsh/vendor-completions/_margay"],
        // NVIDIA's libcuda must stay the one that a host's workers find.
        &["etc/ld.so.conf.d", "etc/profile.d", "usr/lib/margay/guest", "usr/share/man/man1/margay-worker.1.gz"],
    ),
    (
        "margay-guest",
        &["usr/bin/margay-sample", "usr/lib/margay/libcublas.so", "usr/lib/margay/bin/nvidia-smi", "etc/ld.so.conf.d/00-margay.conf", "usr/share/doc/margay-guest/docs/installing.md"],
        &["usr/lib/margay/cpu", "usr/lib/systemd"],
    ),
    ("margay-guest-dkms", &["usr/lib/udev/rules.d/60-margay.rules"], &["usr/bin"]),
];

pub fn check() -> Result<()> {
    let work = tempfile::tempdir().unwrap();
    let work = work.path();
    build_packages(work)?;
    for (name, present, absent) in PACKAGES {
        let (package, root) = (find(work, &format!("{name}_"), ".deb")?, work.join(name));
        output(Command::new("dpkg-deb").arg("-R").args([&package, &root]))?;
        for path in present {
            assert!(root.join(path).exists(), "{name} lacks {path}");
        }
        for path in absent {
            assert!(!root.join(path).exists(), "{name} has {path}");
        }
    }
    let (host, guest) = (work.join("margay-host"), work.join("margay-guest"));
    mounts_exist(&host, "usr/share/margay/cdi.json.in")?;
    mounts_exist(&guest, "etc/cdi/margay.json")?;
    commands_complete(&host)?;

    let tarball = find(work, "margay-", ".tar.gz")?;
    let unpacked = work.join("a folder");
    fs::create_dir(&unpacked).unwrap();
    let mut tar = Command::new("tar");
    tar.args(["--strip-components=1", "-xf"]).arg(tarball);
    output(tar.current_dir(&unpacked))?;
    runs_its_sample(&mut Command::new(unpacked.join("bin/margay")))
}

/// A container does not start if its CDI spec mounts what is not there.
fn mounts_exist(root: &Path, spec: &str) -> Result<()> {
    let text = fs::read_to_string(root.join(spec)).on_file(spec)?;
    let spec: serde_json::Value = serde_json::from_str(&text).unwrap();
    for mount in spec["containerEdits"]["mounts"].as_array().unwrap() {
        let path = mount["hostPath"].as_str().unwrap();
        assert!(root.join(&path[1..]).exists(), "{path}");
    }
    Ok(())
}

fn commands_complete(root: &Path) -> Result<()> {
    let script = r#". usr/share/bash-completion/completions/margay
        COMP_WORDS=(margay "") COMP_CWORD=1; _margay margay "" margay; echo " ${COMPREPLY[*]} ""#;
    let offered = output(Command::new("bash").args(["-c", script]).current_dir(root))?;
    let is_right = offered.contains(" backend ") && !offered.contains(" worker ");
    assert!(is_right, "{offered}");
    Ok(())
}
