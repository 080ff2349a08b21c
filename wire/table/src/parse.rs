//! Reads the table's files.

use crate::{Entry, Gap, Length, Mode, Param, Service, Trait};

/// A line of the table that makes no sense.
#[derive(Debug, thiserror::Error)]
#[error("calls/{topic}.calls:{line}: {problem}")]
pub struct ParseError {
    topic: &'static str,
    line: usize,
    problem: String,
}

type Parsed<T> = Result<T, String>;

/// Parses files, given as topic and text.
pub fn parse(sources: &[(&'static str, &str)]) -> Result<Vec<Entry>, ParseError> {
    let mut entries = Vec::new();
    for &(topic, text) in sources {
        let mut reason = "";
        for (index, line) in text.lines().enumerate() {
            if let Some(text) = line.strip_prefix("because ") {
                reason = text;
            } else if !line.is_empty() && !line.starts_with('#') {
                let checked =
                    entry(topic, line, reason, &entries).and_then(|new| check(new, &entries));
                entries.push(checked.map_err(|problem| ParseError {
                    topic,
                    line: index + 1,
                    problem,
                })?);
            }
        }
    }
    Ok(entries)
}

fn entry(topic: &'static str, line: &str, reason: &str, earlier: &[Entry]) -> Parsed<Entry> {
    let (service, rest) = line
        .split_once(' ')
        .ok_or("expected a service and a name")?;
    let (name, rest) = rest.split_at(rest.find(['(', ' ']).unwrap_or(rest.len()));
    let unsupported = |gap| Service::Unsupported(gap, reason.to_owned());
    let service = match service {
        "alias" => return alias(name, rest, earlier),
        "composed" => Service::Composed,
        "local" => Service::Local,
        "excluded" => unsupported(Gap::Excluded),
        "obsolete" => unsupported(Gap::Obsolete),
        "missing" => unsupported(Gap::Missing),
        number => Service::Forwarded(
            number
                .parse()
                .map_err(|_| format!("unknown service {number}"))?,
        ),
    };
    let signature = rest.strip_prefix('(').and_then(|rest| rest.split_once(')'));
    let (params, rest) = signature.unwrap_or(("", rest));
    let mut entry = Entry {
        topic,
        name: name.to_owned(),
        service,
        params: params
            .split_terminator(", ")
            .map(param)
            .collect::<Parsed<_>>()?,
        since: 0,
        twin: None,
        destroys: None,
        traits: Vec::new(),
    };
    attributes(&mut entry, rest.split_whitespace())?;
    Ok(entry)
}

fn alias(name: &str, rest: &str, earlier: &[Entry]) -> Parsed<Entry> {
    let mut words = rest.split_whitespace().skip(1).peekable();
    let target = words.next().ok_or("expected = and a target")?;
    let mut entry = earlier
        .iter()
        .find(|entry| entry.name == target)
        .ok_or("unknown target")?
        .clone();
    entry.name = name.to_owned();
    entry.service = Service::Alias(target.to_owned());
    if words.next_if_eq(&"without").is_some() {
        while let Some(omitted) = words.next_if(|&word| word != "since") {
            let param = entry.params.iter_mut().find(|param| param.name == omitted);
            param
                .ok_or_else(|| format!("{target} has no parameter {omitted}"))?
                .omitted = true;
        }
    }
    attributes(&mut entry, words)?;
    Ok(entry)
}

fn attributes<'a>(entry: &mut Entry, mut words: impl Iterator<Item = &'a str>) -> Parsed<()> {
    while let Some(word) = words.next() {
        match word {
            "since" => {
                entry.since = words
                    .next()
                    .and_then(|word| word.parse().ok())
                    .ok_or("expected a version")?
            }
            "destroys" => {
                entry.destroys = Some(words.next().ok_or("expected a parameter")?.to_owned())
            }
            "ptsz" => entry.twin = Some("_ptsz"),
            "ptds" => entry.twin = Some("_ptds"),
            "guest" => entry.traits.push(Trait::Guest),
            "host" => entry.traits.push(Trait::Host),
            "defer" => entry.traits.push(Trait::Defer),
            "repeat" => entry.traits.push(Trait::Repeat),
            "fixed" => entry.traits.push(Trait::Fixed),
            "fence" => entry.traits.push(Trait::Fence),
            "unordered" => entry.traits.push(Trait::Unordered),
            "always" => entry.traits.push(Trait::Always),
            "submits" => entry.traits.push(Trait::Submits),
            "prepared" => entry.traits.push(Trait::Prepared),
            "optional" => entry.traits.push(Trait::Optional),
            _ => return Err(format!("unknown attribute {word}")),
        }
    }
    Ok(())
}

fn param(text: &str) -> Parsed<Param> {
    let (name, rest) = text
        .split_once(": ")
        .ok_or_else(|| format!("{text} has no type"))?;
    let (rest, owners) = rest.split_once(" of ").unwrap_or((rest, ""));
    let (mode, type_name) = match rest.split_once(' ') {
        None if rest == "str" => (Mode::Str, rest),
        None => (Mode::Value, rest),
        Some(("in", type_name)) => (Mode::In, type_name),
        Some(("out", type_name)) => (Mode::Out, type_name),
        Some(("inout", type_name)) => (Mode::InOut, type_name),
        Some(("new", type_name)) => (Mode::New, type_name),
        Some((mode, _)) => return Err(format!("unknown mode {mode}")),
    };
    let array = type_name
        .strip_prefix('[')
        .and_then(|inner| inner.strip_suffix(']')?.split_once("; "));
    let len = array.map(|(_, len)| match len.strip_prefix('*') {
        Some(pointer) => Length::Pointee(pointer.to_owned()),
        None => Length::Value(len.to_owned()),
    });
    Ok(Param {
        name: name.to_owned(),
        mode,
        type_name: array.map_or(type_name, |(element, _)| element).to_owned(),
        len,
        owners: owners.split_whitespace().map(str::to_owned).collect(),
        omitted: false,
    })
}

fn check(entry: Entry, earlier: &[Entry]) -> Parsed<Entry> {
    let clash = |other: &&Entry| {
        other.name == entry.name || entry.number().is_some_and(|n| other.number() == Some(n))
    };
    if let Some(other) = earlier.iter().find(clash) {
        return Err(format!("{} has the same name or number", other.name));
    }
    let lengths = entry.params.iter().flat_map(|param| &param.len);
    let lengths = lengths
        .map(|(Length::Value(name) | Length::Pointee(name))| name)
        .filter(|name| name.parse::<u8>().is_err());
    let owners = entry
        .params
        .iter()
        .flat_map(|param| &param.owners)
        .filter(|name| *name != "context");
    for name in lengths.chain(owners).chain(&entry.destroys) {
        if !entry.params.iter().any(|param| param.name == *name) {
            return Err(format!("no parameter is called {name}"));
        }
    }
    let has_results = entry
        .params
        .iter()
        .any(|param| matches!(param.mode, Mode::Out | Mode::InOut));
    if has_results && (entry.is(Trait::Defer) || entry.is(Trait::Repeat)) {
        return Err("a call with results cannot be deferred".to_owned());
    }
    Ok(entry)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_alias_takes_its_targets_parameters() {
        let text = "7 cuA_v2(nodes: out [Node; *n] of n, n: inout usize) ptsz since 2\nalias cuA = cuA_v2 without nodes since 1";
        let entries = parse(&[("t", text)]).unwrap();
        assert_eq!(
            entries[0].params[0].len,
            Some(Length::Pointee("n".to_owned()))
        );
        assert_eq!(
            entries[1].symbols().collect::<Vec<_>>(),
            ["cuA", "cuA_ptsz"]
        );
        assert_eq!((entries[1].c_params().count(), entries[1].since), (1, 1));
    }

    #[test]
    fn mistakes_name_their_line() {
        for (text, expected) in [
            (
                "1 cuA()\n1 cuB()",
                "calls/t.calls:2: cuA has the same name or number",
            ),
            (
                "1 cuA(a: in [u8; n])",
                "calls/t.calls:1: no parameter is called n",
            ),
            (
                "1 cuA(a: out u8) defer",
                "calls/t.calls:1: a call with results cannot be deferred",
            ),
            ("1 cuA() fast", "calls/t.calls:1: unknown attribute fast"),
        ] {
            assert_eq!(parse(&[("t", text)]).unwrap_err().to_string(), expected);
        }
    }
}
