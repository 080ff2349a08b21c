//! Code that nvcc accepts and clang does not, and that no flag or header can excuse.
//!
//! clang's own errors say where it is. clang is then given a copy of the file in which the same
//! thing is spelled in its way, on the same lines. The user's file stays as it is.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

/// Text to insert at a byte of a file.
type Insertion = (usize, &'static str);

/// The new text of each file in which `errors`, as clang prints them, show something to respell.
pub fn respell(errors: &str) -> Vec<(String, Vec<u8>)> {
    let errors = without_colours(errors);
    let mut files = BTreeMap::<_, Vec<_>>::new();
    for (file, position, message) in errors.lines().filter_map(parse_error) {
        files.entry(file).or_default().push((position, message));
    }
    let respell_file = |(file, errors): (&str, Vec<_>)| {
        let mut text = fs::read(file).ok()?;
        let cure = |&(position, message)| cure(&text, offset(&text, position)?, message);
        let insertions: BTreeSet<_> = errors.iter().filter_map(cure).collect();
        for &(at, insertion) in insertions.iter().rev() {
            text.splice(at..at, insertion.bytes());
        }
        (!insertions.is_empty()).then(|| (file.to_owned(), text))
    };
    files.into_iter().filter_map(respell_file).collect()
}

fn without_colours(text: &str) -> String {
    let mut parts = text.split('\x1b');
    let first = parts.next();
    let rest = parts.filter_map(|part| Some(part.split_once('m')?.1));
    first.into_iter().chain(rest).collect()
}

/// The parts of `FILE:LINE:COLUMN: error: MESSAGE`.
fn parse_error(line: &str) -> Option<(&str, [usize; 2], &str)> {
    let (place, message) = line.split_once(": error: ")?;
    let (rest, column) = place.rsplit_once(':')?;
    let (file, line) = rest.rsplit_once(':')?;
    Some((file, [line.parse().ok()?, column.parse().ok()?], message))
}

fn offset(text: &[u8], [line, column]: [usize; 2]) -> Option<usize> {
    let lines = text.split_inclusive(|&byte| byte == b'\n');
    let start: usize = lines.take(line.checked_sub(1)?).map(<[u8]>::len).sum();
    Some(start + column.checked_sub(1)?).filter(|&offset| offset < text.len())
}

fn find_last(text: &[u8], word: &str) -> Option<usize> {
    text.windows(word.len())
        .rposition(|part| part == word.as_bytes())
}

fn cure(text: &[u8], at: usize, message: &str) -> Option<Insertion> {
    let before = &text[..at];
    match message {
        // A class with a destructor, such as `cuda::barrier`. nvcc never runs that.
        "initialization is not supported for __shared__ variables" => {
            let start = before.iter().rposition(|byte| b";{}".contains(byte));
            let start = start.map_or(0, |end| end + 1);
            let keyword = start + find_last(&before[start..], "__shared__")?;
            let line = before[..keyword].rsplit(|&byte| byte == b'\n').next()?;
            let declaration = &before[start.max(keyword - line.len())..];
            Some(match find_last(declaration, "static ") {
                Some(_) => (keyword, "__attribute__((loader_uninitialized)) "),
                None => (keyword, "static __attribute__((loader_uninitialized)) "),
            })
        }
        // Two operands of inline assembly with no comma between them.
        "expected ')'" if text[at] == b'"' && before.trim_ascii_end().ends_with(b")") => {
            let operands = &before[find_last(before, "asm")?..];
            let mut outside_strings = operands.split(|&byte| byte == b'"').step_by(2);
            let is_same_statement = outside_strings.all(|code| !code.contains(&b';'));
            is_same_statement.then_some((at, ","))
        }
        _ => None,
    }
}
