//! `margay slurm`: GPUs of the pool's for the jobs that ask for them as licenses.

mod control;
mod hooks;
mod licenses;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use margay_node::Config;
use margay_pool::{Request, Wait};

/// The license that stands for any GPU, unless the configuration names others.
const DEFAULT_LICENSE: &str = "margay";

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Claim a job's GPUs: call this from SLURM's Prolog
    Prolog {
        #[command(flatten)]
        config: ConfigFile,
        #[command(flatten)]
        state: hooks::StateArgs,
    },
    /// Point a job's tasks at its GPUs: call this from TaskProlog
    TaskProlog(hooks::StateArgs),
    /// Give a job's GPUs back: call this from Epilog
    Epilog(hooks::StateArgs),
    /// Keep jobs queued while the pool has no GPU for them, by reserving licenses
    Licenses(ConfigFile),
    #[command(hide = true)]
    Hold(Box<hooks::HoldArgs>),
}

#[derive(Debug, clap::Args)]
pub struct ConfigFile {
    /// The TOML file that names the pool, the keys and the licenses
    #[arg(long, value_name = "FILE", default_value = "/etc/margay/margay.toml")]
    config: PathBuf,
}

pub fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Prolog { config, state } => hooks::prolog(&config.config, &state),
        Command::TaskProlog(state) => return hooks::task_prolog(&state),
        Command::Epilog(state) => hooks::epilog(&state),
        Command::Licenses(config) => licenses::run(&Config::load(&config.config)?),
        Command::Hold(args) => hooks::hold(&args),
    }?;
    Ok(ExitCode::SUCCESS)
}

/// What one of a license stands for: a whole GPU, since SLURM counts them.
#[derive(Debug)]
struct License {
    /// What follows `pool:N`.
    options: String,
    each: Request,
}

/// The licenses that are Margay's, by name.
fn licenses(config: &Config) -> Result<BTreeMap<String, License>> {
    let mut table = config.pool.licenses.clone();
    if table.is_empty() {
        table.insert(DEFAULT_LICENSE.to_owned(), String::new());
    }
    let license = |(name, constraints): (String, String)| {
        let options = format!(",exclusive,{constraints}");
        let options = options.trim_end_matches(',').to_owned();
        let each: Request = format!("pool:1{options}").parse().with_context(|| {
            format!("the license {name:?} stands for an exclusive GPU, and has wrong constraints")
        })?;
        ensure!(
            each.wait == Wait::No,
            "the license {name:?} cannot have `wait`: SLURM does the waiting"
        );
        Ok((name, License { options, each }))
    };
    table.into_iter().map(license).collect()
}
