//! `margay attach`: what to add to a VM's definition.

use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use margay_node::Size;
use margay_vm::Attachment;

type Version = (u32, u32);

/// The oldest that is tested.
const OLDEST_QEMU: Version = (7, 2);
/// The first with `reconnect-ms`.
const MODERN_QEMU: Version = (9, 2);

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Hypervisor {
    /// Options for QEMU's command line, quoted for a shell
    Qemu,
}

#[derive(Debug, clap::Args)]
pub struct Args {
    hypervisor: Hypervisor,
    /// Where `margay backend` listens for this VM
    #[arg(long, value_name = "PATH", default_value = "/run/margay/guest.sock")]
    socket_path: PathBuf,
    /// The guest's RAM, which these options define in place of your own -m
    #[arg(long, value_name = "SIZE", default_value = "4G")]
    memory: Size,
    /// The QEMU that they are for, such as 10.0 [default: the one installed here]
    #[arg(long, value_name = "VERSION", value_parser = parse_version)]
    qemu_version: Option<Version>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let Hypervisor::Qemu = args.hypervisor;
    let version = args.qemu_version.or_else(installed_version);
    let version = version.context("there is no qemu-system-x86_64 here: give --qemu-version")?;
    let (major, minor) = OLDEST_QEMU;
    ensure!(
        version >= OLDEST_QEMU,
        "Margay needs QEMU {major}.{minor} or later"
    );

    let attachment = Attachment {
        socket: &std::path::absolute(&args.socket_path)?,
        memory: &args.memory.for_qemu(),
        modern_qemu: Some(version >= MODERN_QEMU),
    };
    let mut lines = Vec::new();
    for (option, value) in attachment.qemu_options() {
        let value = value.to_str().context("the socket's path is not UTF-8")?;
        lines.push(format!("{option} {}", quote(value)));
    }
    println!("{}", lines.join(" \\\n"));
    Ok(ExitCode::SUCCESS)
}

fn parse_version(text: &str) -> Result<Version, &'static str> {
    let mut numbers = text.split('.').map(|number| number.parse().ok());
    numbers
        .next()
        .flatten()
        .zip(numbers.next().flatten())
        .ok_or("write a version like 7.2")
}

fn installed_version() -> Option<Version> {
    let output = Command::new("qemu-system-x86_64")
        .arg("--version")
        .output()
        .ok()?;
    let text = String::from_utf8(output.stdout).ok()?;
    text.split_whitespace()
        .find_map(|word| parse_version(word).ok())
}

fn quote(word: &str) -> String {
    if word
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || ",-./=_".contains(c))
    {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}
