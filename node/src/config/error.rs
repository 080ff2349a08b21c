//! Mistakes in the file, each with its line and the likely cure.

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

use crate::inert;

/// Why a configuration file cannot be used.
#[derive(Debug, thiserror::Error)]
pub struct ConfigError {
    path: PathBuf,
    /// The number and text of the line at fault.
    line: Option<(usize, String)>,
    message: String,
}

impl ConfigError {
    pub(super) fn of_file(path: &Path, message: impl Display) -> Self {
        Self {
            path: path.to_owned(),
            line: None,
            message: inert(&message.to_string()),
        }
    }

    pub(super) fn at_line(self, number: usize, text: &str) -> Self {
        let line = Some((number, inert(text)));
        Self { line, ..self }
    }
}

impl Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", inert(&self.path.to_string_lossy()))?;
        if let Some((number, text)) = &self.line {
            write!(f, ", line {number} (`{text}`)")?;
        }
        write!(f, ": {}", self.message)
    }
}

/// What is likely to mend the line of which the parser says this.
pub(super) fn cure(line: &str, message: &str, has_headings: bool) -> Option<String> {
    if message.starts_with("unknown field") {
        // The names come in backquotes: first the unknown one, then those that are known there.
        let mut names = message.split('`').skip(1).step_by(2);
        let unknown = names.next()?.to_lowercase();
        let likeness = |name: &&str| strsim::normalized_damerau_levenshtein(&unknown, name);
        let best = names.max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
        return Some(match best.filter(|name| likeness(name) > 0.5) {
            Some(name) => format!("did you mean `{name}`?"),
            None if !has_headings => "remove it".to_owned(),
            None => "check that it is under the right heading: [node], [pool], [defaults] or [tenant.NAME]"
                .to_owned(),
        });
    }
    if message.starts_with("duplicate key") {
        return Some("keep only one of the two".to_owned());
    }
    if line.contains('\r') {
        return Some("save the file with LF or CRLF line ends".to_owned());
    }
    if line.contains(['“', '”', '‘', '’']) {
        return Some("use straight quotes".to_owned());
    }
    if line.contains('\u{a0}') {
        return Some("replace the no-break space with a plain one".to_owned());
    }
    if has_headings && line.starts_with('[') {
        return Some(
            "write a heading like [node], [defaults], [tenant.alice] or [tenant.\"any name\"]"
                .to_owned(),
        );
    }
    let Some((key, value)) = line.split_once('=') else {
        return Some("write key = value, or begin a comment with #".to_owned());
    };
    let (key, value) = (key.trim(), value.split('#').next()?.trim());
    let unquoted = value.trim_matches(['"', '\'']);
    if message.contains("expected a sequence") {
        Some(format!("write {key} = [{value}]"))
    } else if message.starts_with("invalid type: string") && unquoted.parse::<u32>().is_ok() {
        Some(format!("write {key} = {unquoted}"))
    } else if message.contains("expected a boolean")
        || ["yes", "no", "on", "off", "true", "false"].contains(&value.to_lowercase().as_str())
    {
        Some("write true or false".to_owned())
    } else if message.contains("expected struct") {
        Some("put a tenant's limits under a heading like [tenant.alice]".to_owned())
    } else if !value.is_empty()
        && format!("key = {value}").parse::<toml::Table>().is_err()
        && !value.contains(['"', '\'', '[', '{'])
    {
        Some(format!("write {key} = \"{value}\""))
    } else {
        None
    }
}
