//! `margay bench`: each figure beside the same work on the driver alone, from one run.

use std::ffi::CString;
use std::process::{Command, ExitCode};

use anyhow::Result;
use margay_abi::visible_devices;
use margay_bench::{Plan, Sides, compare_calls, compare_copies};
use margay_node::{GpuSpec, Installation, Node};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The GPU for the copies: auto, cpu, nvidia:INDEX, nvidia:GPU-UUID or driver:PATH
    #[arg(long, value_name = "SPEC", default_value = "auto")]
    gpu: GpuSpec,
    /// Take few samples and skip the largest copies, to check that it all works
    #[arg(long)]
    quick: bool,
    /// Measure how two busy tenants with weights 1 and 3 divide the GPU
    #[arg(long)]
    shares: bool,
    /// Be one of those tenants, on this driver
    #[arg(long, hide = true)]
    contend: Option<CString>,
    /// Be one side of a comparison, on this driver
    #[arg(long, hide = true)]
    serve: Option<String>,
    /// Be the far side of the ping-pong
    #[arg(long, hide = true)]
    echo: bool,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    match &args.serve {
        // SAFETY: the user chose this library as the driver.
        Some(driver) => unsafe { margay_bench::serve(&CString::new(driver.as_str())?) }?,
        // SAFETY: likewise.
        None if let Some(driver) = &args.contend => unsafe { margay_bench::contend(driver) }?,
        None if args.shares => crate::bench_shares::compare(&args.gpu, args.quick)?,
        None if args.echo => margay_bench::echo()?,
        None => compare(args)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn compare(args: &Args) -> Result<()> {
    let installation = Installation::current()?;
    let margay = |arguments: &[&str]| {
        let mut command = Command::new(installation.program());
        command.args(arguments);
        command
    };
    let sides = |gpu: &GpuSpec| -> Result<(Node, Sides)> {
        let node = Node::new(std::slice::from_ref(gpu))?;
        let mut native = margay(&["bench", "--serve"]);
        native.arg(node.driver()).envs(
            node.devices()
                .first()
                .map(|uuid| (visible_devices::VARIABLE, uuid.to_string())),
        );
        let mut through = margay(&["run", "--gpu", &gpu.to_string(), "--"]);
        through
            .arg(installation.program())
            .args(["bench", "--serve", "libcuda.so.1"])
            .env_remove(visible_devices::VARIABLE);
        Ok((
            node,
            Sides {
                native,
                margay: through,
            },
        ))
    };
    let plan = match args.quick {
        true => Plan {
            turns: 1,
            largest_copy: 1 << 20,
        },
        false => Plan {
            turns: 15,
            largest_copy: usize::MAX,
        },
    };
    let echoer = || margay(&["bench", "--echo"]);

    println!("Calls, on a driver that only counts launches");
    compare_calls(
        plan,
        sides(&GpuSpec::Driver(installation.counting_driver()))?.1,
        echoer,
    )?;
    let (node, on_gpu) = sides(&args.gpu)?;
    if node.driver() == installation.cpu_driver() {
        // Its kernels would compete with the two ends for the cores, so its calls are not timed.
        println!("\nCopies, on the CPU device, which is not a GPU");
    } else {
        println!("\nCalls, on {}", node.driver().display());
        compare_calls(plan, sides(&args.gpu)?.1, echoer)?;
        println!("\nCopies, on {}", node.driver().display());
    }
    Ok(compare_copies(plan, on_gpu)?)
}
