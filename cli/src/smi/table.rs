//! The table that `nvidia-smi` prints without options. Scripts cut it by column, so the columns
//! are where they expect them.

use std::fmt::Write;

use anyhow::Result;

use super::fields::{self, Card};

const WIDTHS: [usize; 3] = [41, 24, 22];
const WIDTH: usize = WIDTHS[0] + WIDTHS[1] + WIDTHS[2] + 2;

const HEADINGS: &str = "\
| GPU  Name                 Persistence-M | Bus-Id          Disp.A | Volatile Uncorr. ECC |
| Fan  Temp   Perf          Pwr:Usage/Cap |           Memory-Usage | GPU-Util  Compute M. |
|                                         |                        |               MIG M. |";

const PROCESS_HEADINGS: &str = "\
| Processes:                                                                              |
|  GPU   GI   CI              PID   Type   Process name                        GPU Memory |
|        ID   ID                                                               Usage      |";

pub fn draw(cards: &[Card]) -> Result<String> {
    let rule = |stroke: &str| WIDTHS.map(|width| stroke.repeat(width)).join("+");
    let (thin, edge) = (rule("-"), "-".repeat(WIDTH));
    let mut text = fields::now(c"%a %b %e %H:%M:%S %Y").0;
    writeln!(text, "\n+{edge}+")?;
    if let Some(card) = cards.first() {
        let (driver, cuda) = (card.show("driver_version")?, card.cuda_version()?);
        let own = env!("CARGO_PKG_VERSION");
        writeln!(
            text,
            "| MARGAY-SMI {own:<22} Driver Version: {driver:<14.14} CUDA Version: {cuda:<8} |"
        )?;
    }
    writeln!(text, "+{thin}+\n{HEADINGS}\n|{}|", rule("="))?;
    for card in cards {
        writeln!(text, "{}\n+{thin}+", describe(card)?)?;
    }

    writeln!(
        text,
        "\n+{edge}+\n{PROCESS_HEADINGS}\n|{}|",
        "=".repeat(WIDTH)
    )?;
    let without_processes = text.len();
    for card in cards {
        for process in card.processes()? {
            let name = fields::available(card.name_of(&process))?.unwrap_or_default();
            let (index, pid, name) = (card.index, process.pid, ending(&name, 35));
            let memory = fields::mebibytes(process.bytes);
            writeln!(
                text,
                "| {index:>4}   N/A  N/A {pid:>15}      C   {name:<35} {memory:>7}MiB |"
            )?;
        }
    }
    if text.len() == without_processes {
        writeln!(text, "|{:<WIDTH$}|", "  No running processes found")?;
    }
    writeln!(text, "+{edge}+")?;
    Ok(text)
}

fn describe(card: &Card) -> Result<String> {
    let shown = |name, form: &dyn Fn(&str) -> String| {
        anyhow::Ok(
            card.read(name)?
                .map_or("N/A".to_owned(), |value| form(&value)),
        )
    };
    let whole = |name, unit| {
        shown(name, &|value| {
            value.split('.').take(1).chain([unit]).collect()
        })
    };
    let switch = |name| {
        shown(name, &|value| {
            if value == "Enabled" { "On" } else { "Off" }.to_owned()
        })
    };
    let mode = shown("compute_mode", &|mode| mode.replace("Exclusive_", "E. "))?;
    Ok(format!(
        "| {:>3}  {:<30.30} {:>3} |   {:<16} {:>3} | {:>20} |\n\
         | {:>3} {:>5} {:>5} {:>15} / {:>5} | {:>10} / {:>9} | {:>7} {mode:>12} |\n\
         |{:41}|{:24}| {:>20} |",
        card.index,
        card.show("name")?,
        switch("persistence_mode")?,
        card.show("pci.bus_id")?,
        switch("display_active")?,
        card.show("ecc.errors.uncorrected.volatile.total")?,
        whole("fan.speed", "%")?,
        whole("temperature.gpu", "C")?,
        card.show("pstate")?,
        whole("power.draw", "W")?,
        whole("enforced.power.limit", "W")?,
        whole("memory.used", "MiB")?,
        whole("memory.total", "MiB")?,
        whole("utilization.gpu", "%")?,
        "",
        "",
        card.show("mig.mode.current")?,
    ))
}

/// The end of a text, in at most `width` characters.
fn ending(text: &str, width: usize) -> String {
    match text.chars().count() {
        len if len <= width => text.to_owned(),
        len => "..."
            .chars()
            .chain(text.chars().skip(len + 3 - width))
            .collect(),
    }
}
