//! `margay smi`: the commonest forms of `nvidia-smi`, on the guest's NVML.

mod fields;
mod table;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, anyhow, ensure};
use margay_node::Installation;
use margay_nvml_abi::{Nvml, PciInfo, SONAME, status};

use self::fields::{Card, Field, GPU_FIELDS, PROCESS_FIELDS};

#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("report"))]
pub struct Args {
    /// List the GPUs with their UUIDs
    #[arg(short = 'L', long, group = "report")]
    list_gpus: bool,
    /// Print these fields of each GPU
    #[arg(
        long,
        group = "report",
        value_name = "FIELD,...",
        value_delimiter = ','
    )]
    query_gpu: Vec<String>,
    /// Print these fields of each process
    #[arg(
        long,
        group = "report",
        value_name = "FIELD,...",
        value_delimiter = ','
    )]
    query_compute_apps: Vec<String>,
    /// List the fields of --query-gpu
    #[arg(long, group = "report")]
    help_query_gpu: bool,
    /// List the fields of --query-compute-apps
    #[arg(long, group = "report")]
    help_query_compute_apps: bool,
    /// How to print fields
    #[arg(long, value_delimiter = ',', value_parser = parse_format, value_name = "csv[,noheader][,nounits]")]
    format: Vec<Format>,
    /// Only these GPUs, by index, UUID or PCI bus id
    #[arg(short, long, value_delimiter = ',')]
    id: Vec<String>,
    /// Print again and again, this many seconds apart
    #[arg(short = 'l', long = "loop", value_name = "SECONDS", num_args = 0..=1, default_missing_value = "5")]
    seconds: Option<u32>,
    /// The same in milliseconds
    #[arg(long, value_name = "MILLISECONDS", conflicts_with = "seconds")]
    loop_ms: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Format {
    Csv,
    NoHeader,
    NoUnits,
}

fn parse_format(word: &str) -> Result<Format, &'static str> {
    match word.trim() {
        "csv" => Ok(Format::Csv),
        "noheader" => Ok(Format::NoHeader),
        "nounits" => Ok(Format::NoUnits),
        _ => Err("write csv, noheader or nounits"),
    }
}

/// The program's arguments, as those of `margay smi` if it was started as `nvidia-smi`.
pub fn arguments() -> Vec<OsString> {
    let mut words: Vec<_> = env::args_os().collect();
    if (words.first()).is_some_and(|program| Path::new(program).ends_with("nvidia-smi")) {
        words.splice(..1, ["margay".into(), "smi".into()]);
        // NVIDIA's short name for it is no single letter.
        (words.iter_mut().filter(|word| *word == "-lms"))
            .for_each(|word| *word = "--loop-ms".into());
    }
    words
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let outcome = match (args.help_query_gpu, args.help_query_compute_apps) {
        (true, _) => print(&fields::list(GPU_FIELDS)),
        (_, true) => print(&fields::list(PROCESS_FIELDS)),
        _ => report(args),
    };
    let is_unread = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    match outcome {
        Err(error) if !error.downcast_ref().is_some_and(is_unread) => Err(error),
        _ => Ok(ExitCode::SUCCESS),
    }
}

fn print(text: &str) -> Result<()> {
    Ok(io::stdout().write_all(text.as_bytes())?)
}

fn report(args: &Args) -> Result<()> {
    let of_gpus = fields::select(GPU_FIELDS, &args.query_gpu, "gpu")?;
    let of_processes = fields::select(PROCESS_FIELDS, &args.query_compute_apps, "compute-apps")?;
    // A copy of this program that has no libraries beside it finds NVML as other programs do.
    let beside = Installation::current()?.libraries().join(SONAME);
    let nvml = Nvml::open(beside.exists().then_some(&*beside))
        .map_err(|status| anyhow!("cannot start NVML: {}", status::describe(status)))?;
    let cards = choose(Card::all(&nvml)?, &args.id)?;

    let units = !args.format.contains(&Format::NoUnits);
    if !args.format.contains(&Format::NoHeader) {
        print(&(header(&of_gpus) + &header(&of_processes)))?;
    }
    let interval = (args
        .seconds
        .map(|seconds| Duration::from_secs(seconds.into())))
    .or(args
        .loop_ms
        .map(|milliseconds| Duration::from_millis(milliseconds.into())));
    loop {
        let mut text = String::new();
        for card in &cards {
            if args.list_gpus {
                text += &format!(
                    "GPU {}: {} (UUID: {})\n",
                    card.index,
                    card.show("name")?,
                    card.show("uuid")?
                );
            } else if !of_gpus.is_empty() {
                text += &row(&of_gpus, |read| read(card), units)?;
            } else if !of_processes.is_empty() {
                for process in card.processes()? {
                    text += &row(&of_processes, |read| read(card, &process), units)?;
                }
            }
        }
        if !args.list_gpus && of_gpus.is_empty() && of_processes.is_empty() {
            text = table::draw(&cards)?;
        }
        print(&text)?;
        let Some(interval) = interval else {
            return Ok(());
        };
        thread::sleep(interval);
    }
}

fn choose<'a>(all: Vec<Card<'a>>, ids: &[String]) -> Result<Vec<Card<'a>>> {
    ensure!(!all.is_empty(), "no GPU is lent to this machine");
    let find = |id: &String| {
        let is_named = |card: &&Card| {
            let place = card
                .show("pci.bus_id")
                .ok()
                .and_then(|own| PciInfo::parse(&own));
            id.parse() == Ok(card.index)
                || card
                    .show("uuid")
                    .is_ok_and(|uuid| uuid.eq_ignore_ascii_case(id))
                || (place.is_some() && place == PciInfo::parse(id))
        };
        (all.iter().find(is_named).copied())
            .with_context(|| format!("there is no GPU {id:?}: -L lists them"))
    };
    match ids {
        [] => Ok(all.clone()),
        ids => ids.iter().map(find).collect(),
    }
}

fn line(cells: Vec<String>) -> String {
    if cells.is_empty() {
        String::new()
    } else {
        cells.join(", ") + "\n"
    }
}

fn header<R>(fields: &[&Field<R>]) -> String {
    let title = |field: &&Field<R>| match field.unit {
        "" => field.names[0].to_owned(),
        unit => format!("{} [{unit}]", field.names[0]),
    };
    line(fields.iter().map(title).collect())
}

fn row<R>(
    fields: &[&Field<R>],
    read: impl Fn(&R) -> fields::Reading,
    units: bool,
) -> Result<String> {
    let cell = |field: &&Field<R>| {
        Ok(match fields::available(read(&field.read))? {
            None => "[N/A]".to_owned(),
            Some(value) if units && !field.unit.is_empty() => format!("{value} {}", field.unit),
            Some(value) => value,
        })
    };
    fields.iter().map(cell).collect::<Result<_>>().map(line)
}
