//! The page's section on the maths libraries, which comes from their tables alone.

use std::collections::BTreeMap;

use margay_library_table::{Entry, LIBRARIES, Library, Service};

const INTRODUCTION: &str = "\
## Maths libraries

[Libraries](libraries.md) says how these are forwarded and tested. A name with a mark (*) also has a `_64` form, which
is counted apart.

| Library | Sonames | Forwarded | In the guest | Unsupported |
|---|---|--:|--:|--:|
";

pub fn section() -> String {
    let totals: String = LIBRARIES.iter().map(totals).collect();
    let lists: String = LIBRARIES.iter().map(lists).collect();
    format!("{INTRODUCTION}{totals}{lists}")
}

fn totals(library: &Library) -> String {
    let mut counts = [0; 3];
    for entry in &library.table().entries {
        counts[service(entry).0] += 1;
    }
    let sonames: Vec<_> = library
        .releases()
        .iter()
        .rev()
        .map(|(_, soname)| format!("`{soname}`"))
        .collect();
    let counts = counts.map(|count: u32| count.to_string()).join(" | ");
    format!("| {} | {} | {counts} |\n", library.name, sonames.join(", "))
}

/// The column in which an entry is counted, and the row in which it is listed.
fn service(entry: &Entry) -> (usize, String) {
    match &entry.service {
        Service::Forwarded => (0, "Forwarded".to_owned()),
        Service::Local(_) => (1, "In the guest".to_owned()),
        Service::Missing(reason) => (2, format!("Unsupported: {reason}")),
    }
}

fn lists(library: &Library) -> String {
    let table = library.table();
    let exists = |name: &str| table.find(margay_library_table::key(name)).is_some();
    let mut rows = BTreeMap::<_, Vec<String>>::new();
    for entry in &table.entries {
        if !entry.name.strip_suffix("_64").is_some_and(exists) {
            let mark = if exists(&format!("{}_64", entry.name)) {
                "\\*"
            } else {
                ""
            };
            rows.entry(service(entry))
                .or_default()
                .push(format!("`{}`{mark}", entry.name));
        }
    }
    let row = |((_, served), mut names): ((usize, String), Vec<String>)| {
        names.sort();
        format!("| {served} | {} |\n", names.join(", "))
    };
    let rows: String = rows.into_iter().map(row).collect();
    format!(
        "\n### {}\n\n| Served | Functions |\n|---|---|\n{rows}",
        library.name
    )
}
