//! The distribution on the oldest glibc that it is for.

use std::env;
use std::path::Path;
use std::process::Command;

use margay_tests::{Dist, Error, Result, glibc};

use crate::{Server, output};

fn dist() -> Result<Dist> {
    if !glibc::sysroot().exists() {
        let reason = "without micromamba, `cargo xtask dist` builds for this machine's glibc";
        return Err(Error::Skipped(reason.into()));
    }
    Dist::find()
}

pub fn symbols() -> Result<()> {
    let mut find = Command::new("find");
    find.arg(dist()?.root()).args(["-type", "f", "("]);
    let files = output(find.args(["-name", "*.so*", "-o", "-path", "*/bin/*", ")"]))?;
    assert!(files.contains("/libcudart.so.13\n"), "{files}");
    for file in files.lines() {
        let needed = glibc::needed_by(file.as_ref())?;
        assert!(needed <= glibc::FLOOR, "{file} needs glibc {needed}");
    }
    // This test was linked in the ordinary way, so the check must fail for it.
    assert!(glibc::needed_by(&env::current_exe().unwrap())? > glibc::FLOOR);
    Ok(())
}

/// Runs programs with that glibc's own loader and libraries, against `margay serve`.
pub fn sample() -> Result<()> {
    let dist = dist()?;
    let (_server, socket) = Server::start("serve")?;
    let (old, ours) = (glibc::sysroot().join("lib64"), dist.libraries());
    let folders = env::join_paths([&old, &glibc::folder().join("lib"), &ours]).unwrap();
    let on_old_glibc = |program: &Path| {
        let mut loader = Command::new(old.join("ld-linux-x86-64.so.2"));
        loader.arg("--inhibit-cache");
        loader.arg("--library-path").arg(&folders).arg(program);
        loader.env("LD_AUDIT", ours.join("libmargay-audit.so"));
        loader.env("MARGAY_SOCKET", &socket).env("LD_BIND_NOW", "1");
        loader
    };
    let mut sample = on_old_glibc(&ours.join("bin/margay-sample"));
    let others = "libcudart.so.12 libcudart.so.13 libcublas.so.12 libnccl.so.2";
    let preloaded = others.split(' ').map(|name| ours.join(name));
    sample.env("LD_PRELOAD", env::join_paths(preloaded).unwrap());
    assert!(output(&mut sample)?.contains("PASSED"));
    let listed = output(on_old_glibc(&dist.margay()).args(["smi", "-L"]))?;
    assert!(listed.starts_with("GPU 0: "), "{listed}");
    Ok(())
}
