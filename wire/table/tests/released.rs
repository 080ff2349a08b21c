//! Guest images outlive hosts, so a released call keeps its number and its parameters.
//!
//! `released.txt` records them. At a release, `MARGAY_BLESS=1` writes it anew.

use std::path::Path;
use std::{env, fs};

use margay_table::{Entry, Length, Param, entries};

/// What the encoding depends on. Parameters may be renamed, so lengths are given by position.
fn signature(entry: &Entry) -> Option<String> {
    let position = |name: &String| entry.params.iter().position(|param| param.name == *name);
    let describe = |param: &Param| {
        let len = match &param.len {
            Some(Length::Value(count)) if position(count).is_none() => format!("[{count}]"),
            Some(Length::Value(name)) => format!("[#{}]", position(name).unwrap()),
            Some(Length::Pointee(name)) => format!("[*#{}]", position(name).unwrap()),
            None => String::new(),
        };
        format!("{:?} {}{len}", param.mode, param.type_name)
    };
    let params: Vec<_> = entry.params.iter().map(describe).collect();
    let (number, name) = (entry.number()?, &entry.name);
    Some(format!("{number} {name}({})", params.join(", ")))
}

#[test]
fn released_calls_keep_their_numbers_and_parameters() {
    let record = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released.txt");
    let mut entries = entries();
    entries.sort_by_key(Entry::number);
    let current: Vec<_> = entries.iter().filter_map(signature).collect();
    if env::var_os("MARGAY_BLESS").is_some() {
        fs::write(&record, current.join("\n") + "\n").unwrap();
    }
    let released = fs::read_to_string(record).unwrap();
    let is_gone = |line: &&str| !current.iter().any(|call| call == line);
    let broken: Vec<_> = released.lines().filter(is_gone).collect();
    assert!(!released.is_empty());
    assert!(
        broken.is_empty(),
        "older guests still make these calls; give each new form a new number:\n{}",
        broken.join("\n")
    );
}
