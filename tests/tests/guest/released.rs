//! The released module, driver library and test programs, built from history, on today's host.

use std::path::{Path, PathBuf};
use std::process::Command;

use margay_tests::{Error, Program, Result, cache, repository};

use crate::rig::{Host, Vm};

const RELEASE: &str = "cb0a7f5";
const PROGRAMS: [&str; 7] = [
    "guest/module.c",
    "driver/copies.cpp",
    "driver/graph_nodes.cpp",
    "driver/host_memory.cpp",
    "driver/launches.cpp",
    "driver/sharing.cpp",
    "driver/streams.cpp",
];

const BUILD: &str = r#"
    git -C "$1" archive "$2" | tar x
    cargo build --quiet --locked --package margay-cuda --target-dir target
    mkdir -p lib && cp target/debug/libmargay_cuda.so lib/libcuda.so.1
    vm/image/build 6.1 guest
    rm -r target && touch built"#;

/// A folder with the release's source, its library in `lib`, and its guest image in `guest`.
fn build() -> Result<PathBuf> {
    let succeeds = |command: &mut Command| command.status().unwrap().success();
    let mut git = Command::new("git");
    if !succeeds(
        git.current_dir(repository())
            .args(["cat-file", "-e", RELEASE]),
    ) {
        let reason = format!("commit {RELEASE} is not in this checkout: fetch its whole history");
        return Err(Error::Skipped(reason));
    }
    let folder = cache::cache_dir().join(format!("release-{RELEASE}"));
    let _lock = cache::lock(&folder)?;
    if !folder.join("built").exists() {
        std::fs::create_dir_all(&folder).unwrap();
        let mut shell = Command::new("sh");
        shell.current_dir(&folder).args(["-ec", BUILD, "sh"]);
        assert!(succeeds(shell.arg(repository()).arg(RELEASE)));
    }
    Ok(folder)
}

#[test]
#[ignore = "it builds the release"]
fn its_guests_work() -> Result<()> {
    let release = build()?;
    let host = Host::new();
    let image = release.join("guest");
    let mut vm = Vm::boot(&host, image.to_str().unwrap(), host.attach_options());
    let quoted = |path: &Path| format!("'{}'", path.display());
    let libraries = format!("export LD_LIBRARY_PATH={}", quoted(&release.join("lib")));
    for source in PROGRAMS {
        let program = Program::new(release.join("tests/programs").join(source));
        let program = quoted(&program.flags(["-cudart", "none"]).build()?);
        let said = vm.run(&format!("{libraries}; ldd {program}; {program}"));
        assert!(
            said.contains(&format!("{RELEASE}/lib/libcuda.so.1")),
            "{said}"
        );
    }
    vm.disturb(&format!("{libraries}; $STRESS churns"), |monitor| {
        monitor.run("stop");
        monitor.run("cont");
    });
    Ok(())
}
