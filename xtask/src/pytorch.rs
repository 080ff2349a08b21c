//! `cargo xtask pytorch`: checks PyTorch's stock wheel on the CPU device.

use std::process::Command;

use anyhow::Result;
use margay_tests::{Dist, programs_dir};

use crate::process::Run;
use crate::{dist, gpu_kit, setup};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Run in a guest
    #[arg(long)]
    vm: bool,
    /// Run only these cases, and do not rehearse the GPU kit's workloads
    #[arg(value_name = "CASE")]
    cases: Vec<String>,
}

pub fn run(args: &Args) -> Result<()> {
    setup::base()?;
    let (pytorch, monitors) = (setup::pytorch()?, setup::monitors()?);
    dist::refresh()?;
    let mut check = Command::new(Dist::find()?.margay());
    check.args(["run", "--gpu=cpu", "--gpu=cpu"]);
    check.args(args.vm.then_some("--vm")).args(["--", "env"]);
    check.arg(format!(
        "PYTHONPATH={}:{}",
        pytorch.display(),
        monitors.display()
    ));
    check
        .arg("python3")
        .arg(programs_dir().join("python/stock_pytorch.py"));
    check.args(&args.cases).run()?;
    if args.cases.is_empty() && !args.vm {
        gpu_kit::rehearse_pytorch(&pytorch)?;
    }
    Ok(())
}
