//! `margay cc`.

use std::process::ExitCode;

/// nvcc's command line follows rules of its own, so the compiler parses it.
#[derive(Debug, clap::Args)]
#[command(disable_help_flag = true)]
pub struct Args {
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    arguments: Vec<String>,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    margay_cc::run(&args.arguments)?;
    Ok(ExitCode::SUCCESS)
}
