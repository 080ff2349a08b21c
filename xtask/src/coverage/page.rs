//! The text of the page.

use std::collections::BTreeMap;

use margay_table::{Gap, Service};

use super::functions::Function;
use super::reach::Reach;

const INTRODUCTION: &str = "\
# API coverage

`cargo xtask coverage` writes this page, and `cargo xtask test` checks that it is current. It lists the functions of the
driver and runtime APIs of CUDA 12.9 and 13.0. A function's versions (`_v2`) and per-thread twins (`_ptsz`) count as one.

The **Tested** column comes from traces of the programs in `tests/programs`, run through Margay on two CPU devices.

| Tested | Meaning |
|---|---|
| yes | A call succeeded in a program that checks its results and passes. A hint has no effect to check beyond leaving them right |
| errors only | Only its refusals are tested, since the CPU device lacks the feature |
| no | No test calls it on the CPU device |

## Totals
";

const COUNTING: &str = "\
Every symbol is exported. An unsupported one returns CUDA's \"not supported\" and prints its name and the reason. So do the
driver's forms with 32-bit addresses, from before CUDA 3.2; they are not listed, since their newer versions are.
";

pub fn render(driver: &[Function], runtime: &[Function]) -> String {
    let sections = [
        INTRODUCTION.to_owned(),
        totals(driver, runtime),
        COUNTING.to_owned(),
        api("Driver API", driver),
        api("Runtime API", runtime),
        super::libraries::section(),
    ];
    sections.join("\n")
}

#[derive(Default)]
struct Counts {
    tested: usize,
    untested: usize,
    missing: usize,
    obsolete: usize,
    excluded: usize,
}

impl Counts {
    fn of<'a>(functions: impl IntoIterator<Item = &'a Function>) -> Self {
        let mut counts = Self::default();
        for function in functions {
            *match function.service {
                Service::Unsupported(Gap::Missing, _) => &mut counts.missing,
                Service::Unsupported(Gap::Obsolete, _) => &mut counts.obsolete,
                Service::Unsupported(Gap::Excluded, _) => &mut counts.excluded,
                _ if function.reach == Reach::Succeeds => &mut counts.tested,
                _ => &mut counts.untested,
            } += 1;
        }
        counts
    }

    fn current(&self) -> usize {
        self.tested + self.untested + self.missing
    }

    /// Rounded down, so that a target is never met by rounding.
    fn share_of(&self, total: usize) -> String {
        let permille = 1000 * self.tested / total;
        format!("{}.{}% of {total}", permille / 10, permille % 10)
    }
}

fn totals(driver: &[Function], runtime: &[Function]) -> String {
    let columns = [
        Counts::of(driver),
        Counts::of(runtime),
        Counts::of(driver.iter().chain(runtime)),
    ];
    let row = |label: &str, cell: fn(&Counts) -> String| {
        format!(
            "| {label} | {} |\n",
            columns.each_ref().map(cell).join(" | ")
        )
    };
    [
        "| Functions | Driver | Runtime | Both |\n|---|--:|--:|--:|\n".to_owned(),
        row("Supported and tested", |counts| counts.tested.to_string()),
        row("Supported, with no test that succeeds", |counts| {
            counts.untested.to_string()
        }),
        row("Missing", |counts| counts.missing.to_string()),
        row(
            "Obsolete: deprecated by NVIDIA, and unsupported",
            |counts| counts.obsolete.to_string(),
        ),
        row("Out of scope, and in neither share", |counts| {
            counts.excluded.to_string()
        }),
        row("Supported and tested, of all but the obsolete", |counts| {
            counts.share_of(counts.current())
        }),
        row(
            "Supported and tested, counting the obsolete too",
            |counts| counts.share_of(counts.current() + counts.obsolete),
        ),
    ]
    .concat()
}

fn api(title: &str, functions: &[Function]) -> String {
    let mut topics = BTreeMap::<_, String>::new();
    let mut gaps = BTreeMap::<_, Vec<String>>::new();
    for function in functions {
        let name = format!("`{}`", function.name);
        let served = match &function.service {
            Service::Unsupported(gap, reason) => {
                gaps.entry((gap_name(*gap), reason)).or_default().push(name);
                continue;
            }
            Service::Forwarded(_) | Service::Alias(_) => "forwarded",
            Service::Composed => "forwarded as other calls",
            Service::Local => "in the guest",
        };
        let tested = match function.reach {
            Reach::Succeeds => "yes",
            Reach::ErrorsOnly => "errors only",
            Reach::Never => "no",
        };
        *topics.entry(function.topic).or_default() +=
            &format!("| {name} | {served} | {tested} |\n");
    }

    let mut text =
        format!("## {title}\n\n### Unsupported\n\n| Kind | Because | Functions |\n|---|---|---|\n");
    for ((kind, reason), names) in gaps {
        text += &format!("| {kind} | {reason} | {} |\n", names.join(", "));
    }
    for (topic, rows) in topics {
        let heading = topic[..1].to_uppercase() + &topic[1..];
        text +=
            &format!("\n### {heading}\n\n| Function | Served | Tested |\n|---|---|---|\n{rows}");
    }
    text
}

fn gap_name(gap: Gap) -> &'static str {
    match gap {
        Gap::Missing => "missing",
        Gap::Obsolete => "obsolete",
        Gap::Excluded => "out of scope",
    }
}
