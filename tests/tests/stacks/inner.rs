//! A guest that any hypervisor can boot: all its files are in its initramfs, and it takes commands
//! on its console.

use std::cell::Cell;
use std::path::PathBuf;
use std::time::Duration;

use margay_tests::samples;
use margay_tests::{Compiler, Dist, Ending, Error, Outcome, Program, Result, quote, repository};

use crate::lab::{Lab, assert_has, spell};

const SAMPLES: [&str; 4] = ["deviceQuery", "vectorAdd", "vectorAddDrv", "simpleZeroCopy"];
const PROGRAMS: [&str; 2] = ["guest/client.c", "guest/huge_pages.c"];

/// Puts `kernel` and `initramfs` in the lab's folder. `more` is a script that adds to the guest's
/// files, in whose root it starts.
pub fn pack(lab: &Lab, more: &str) -> Result<()> {
    let mut files: Vec<PathBuf> = Vec::new();
    for name in SAMPLES {
        files.push(samples::find(name)?.build(Compiler::Margay)?.join("."));
    }
    for source in PROGRAMS {
        files.push(Program::new(source).flags(["-cudart", "none"]).build()?);
    }
    let files = files.iter().map(spell).collect::<Vec<_>>().join(" ");
    let (libraries, folder) = (spell(Dist::find()?.libraries()), spell(lab.folder()));
    let init = spell(repository().join("tests/tests/stacks/init"));
    let script = format!(
        "mkdir -p work usr/bin usr/lib/margay
         cp {init} init; cp -rL {files} work
         cp {libraries}/libcuda.so.1 {libraries}/libcudart.so.12 usr/lib/margay
         {more}
         strip usr/lib/margay/*
         needed=$(LD_LIBRARY_PATH=$PWD/usr/lib/margay ldd work/* usr/*/* usr/lib/*/* 2>/dev/null || true)
         cp -L --parents $(echo \"$needed\" | grep -o '[[:space:]]/[^ ]*' | grep -v $PWD | sort -u) .
         cp {libraries}/guest/6.1/* {folder}
         find . | cpio --quiet -o -H newc -R 0:0 >>{folder}/initramfs"
    );
    Lab::here()?.sh(&script).map(drop)
}

/// The console of such a guest: what was spawned in the lab as `vm`.
pub struct Inner<'a> {
    lab: &'a Lab,
    /// How much of its log has been read.
    heard: Cell<usize>,
}

impl<'a> Inner<'a> {
    /// Runs `command`, whose input and output must be the guest's console, and waits for the boot.
    pub fn boot(lab: &'a Lab, command: &str) -> Result<Self> {
        lab.spawn("vm", command)?;
        let inner = Self {
            lab,
            heard: Cell::new(0),
        };
        inner.await_boot()?;
        Ok(inner)
    }

    pub fn await_boot(&self) -> Result<()> {
        self.hear("== booted").map(drop)
    }

    fn hear(&self, text: &str) -> Result<String> {
        let said = self.lab.await_log("vm", self.heard.get(), text)?;
        self.heard.set(self.heard.get() + said.len());
        Ok(said.replace('\r', ""))
    }

    /// Types a line, and does not wait.
    pub fn say(&self, line: &str) -> Result<()> {
        let (line, console) = (quote(line), self.lab.special("vm"));
        self.lab
            .sh(&format!("printf '%s\\n' {line} >{console}"))
            .map(drop)
    }

    /// Runs a line, which must succeed, and returns what it printed.
    pub fn run(&self, line: &str) -> Result<String> {
        self.say(line)?;
        let said = self.hear("== status ")?;
        match said.strip_suffix("== status 0\n") {
            Some(output) => Ok(output.to_owned()),
            None => {
                let log = self.lab.log("backend");
                Err(Error::Failed(format!(
                    "{line}\n{said}\nThe backend's log:\n{log}"
                )))
            }
        }
    }

    /// Runs a sample, after the words of `prefix`, and judges it.
    pub fn sample(&self, prefix: &str, name: &str) -> Result<String> {
        let sample = samples::find(name)?;
        let command = format!("{prefix} ./{name} {}", sample.options);
        let outcome = Outcome {
            stdout: self.run(&command)?,
            command,
            ending: Ending::Status(0),
            stderr: String::new(),
            time: Duration::ZERO,
        };
        sample.accept(&outcome)?;
        Ok(outcome.stdout)
    }

    pub fn samples(&self) -> Result<()> {
        SAMPLES
            .iter()
            .try_for_each(|name| self.sample("", name).map(drop))
    }

    /// A sample runs, once the device has appeared, and the kernel has not complained.
    pub fn works(&self) -> Result<()> {
        self.run("timeout 300 sh -c 'until [ -e /dev/margay0 ]; do sleep 0.1; done'")?;
        self.sample("", "vectorAdd")?;
        self.run("! dmesg | grep -B20 -A20 'Call Trace'").map(drop)
    }

    pub fn assert_nodes(&self, count: usize) -> Result<()> {
        let nodes = self.run("cat /sys/devices/system/node/node*/meminfo | grep MemTotal")?;
        assert_eq!(nodes.matches("MemTotal").count(), count, "{nodes}");
        Ok(())
    }

    /// Starts a client that launches kernels until [`finish_client`](Self::finish_client).
    pub fn start_client(&self) -> Result<()> {
        self.run(
            "rm -f end; (until [ -e end ]; do sleep 1; done | ./client loses_nothing; echo over) >said 2>&1 & \
             until grep -q 'ready\\|over' said; do sleep 1; done; grep ready said || ! cat said",
        )
        .map(drop)
    }

    /// That client has lost no launch and no byte.
    pub fn finish_client(&self) -> Result<()> {
        let said = self.run("touch end; until grep -q over said; do sleep 1; done; cat said")?;
        assert_has(&said, "ok loses_nothing");
        Ok(())
    }
}
