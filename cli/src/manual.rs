//! Man pages and shells' completions, made from the command line's definition.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Command, CommandFactory};
use clap_complete::Shell;

use crate::Cli;

#[derive(Debug, clap::Args)]
pub struct CompletionsArgs {
    /// The shell that will read them
    shell: Shell,
}

#[derive(Debug, clap::Args)]
pub struct PagesArgs {
    folder: PathBuf,
}

pub fn completions(args: &CompletionsArgs) -> Result<ExitCode> {
    // The generator panics on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut public_command(), "margay", &mut script);
    io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}

/// `margay manual`, with which packages get a page for each command.
pub fn pages(args: &PagesArgs) -> Result<ExitCode> {
    // The compiler reads its own flags, so clap knows none of them.
    let command = public_command().mut_subcommand("cc", |cc| cc.after_help(margay_cc::help()));
    clap_mangen::generate_to(command, &args.folder)
        .with_context(|| format!("cannot write pages in {:?}", args.folder))?;
    Ok(ExitCode::SUCCESS)
}

/// Without the commands that only Margay starts, which completions would offer though hidden.
fn public_command() -> Command {
    let all = Cli::command();
    let public = all.get_subcommands().filter(|each| !each.is_hide_set());
    Command::new("margay")
        .version(env!("CARGO_PKG_VERSION"))
        .about(env!("CARGO_PKG_DESCRIPTION"))
        .subcommand_required(true)
        .subcommands(public.cloned())
}
