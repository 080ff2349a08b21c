//! `.ptx` files: a module, with launches and their arguments in lines that start with `//!`.

use crate::value::{Expected, Kind, expand};
use crate::{Argument, Case, Check, Launch, Result, syntax};

pub fn parse(text: &str) -> Result<Vec<Case>> {
    let mut directives: Vec<String> = Vec::new();
    for line in text.lines().filter_map(|line| line.strip_prefix("//! ")) {
        match directives.last_mut() {
            Some(last) if line.starts_with(' ') => last.push_str(line),
            _ => directives.push(line.into()),
        }
    }
    let mut cases: Vec<Case> = Vec::new();
    for directive in &directives {
        let (verb, rest) = directive.split_once(' ').ok_or_else(|| syntax(directive))?;
        if verb == "launch" {
            let (name, ptx, launch) = (rest.into(), text.into(), launch(rest)?);
            cases.push(Case {
                name,
                ptx,
                launch,
                arguments: Vec::new(),
                checks: Vec::new(),
            });
        } else {
            argument(
                cases.last_mut().ok_or_else(|| syntax(directive))?,
                verb,
                rest,
            )?;
        }
    }
    Ok(cases)
}

fn launch(text: &str) -> Result<Launch> {
    let mut words = text.split_whitespace();
    let kernel = words.next().unwrap_or_default().into();
    let mut launch = Launch {
        kernel,
        grid: [1; 3],
        block: [1; 3],
        ..Launch::default()
    };
    for word in words {
        let (key, numbers) = word.split_once('=').unwrap_or((word, "1"));
        let mut extent = [1; 3];
        for (size, number) in extent.iter_mut().zip(numbers.split(',')) {
            *size = number.parse().map_err(|_| syntax(word))?;
        }
        match key {
            "grid" => launch.grid = extent,
            "block" => launch.block = extent,
            "shared" => launch.shared_bytes = extent[0],
            "cooperative" => launch.cooperative = true,
            _ => return Err(syntax(word)),
        }
    }
    Ok(launch)
}

fn argument(case: &mut Case, verb: &str, text: &str) -> Result {
    let (kind, values) = text.split_once(' ').ok_or_else(|| syntax(text))?;
    let kind = Kind::parse(kind)?;
    let (before, after) = match (verb, values.split_once("->")) {
        ("value", None) => {
            case.arguments.push(Argument::Value(kind.bits(values)?));
            return Ok(());
        }
        ("in", None) => (expand(values)?, Vec::new()),
        ("out", None) => (vec!["0".into(); expand(values)?.len()], expand(values)?),
        ("inout", Some((before, after))) => (expand(before)?, expand(after)?),
        _ => return Err(syntax(verb)),
    };
    if verb != "in" && before.len() != after.len() {
        return Err(syntax(values));
    }
    let (argument, mut bytes) = (case.arguments.len(), Vec::new());
    for value in before {
        bytes.extend(&kind.bits(&value)?.to_le_bytes()[..kind.bytes()]);
    }
    let expect = |(position, value): (usize, &String)| {
        Ok((
            kind,
            Expected::parse(kind, value)?,
            format!("argument {argument}[{position}]"),
        ))
    };
    let elements = after
        .iter()
        .enumerate()
        .map(expect)
        .collect::<Result<_>>()?;
    case.checks.push(Check {
        argument,
        stride: kind.bytes(),
        elements,
    });
    case.arguments.push(Argument::Buffer(bytes));
    Ok(())
}
