//! A TOML file that a person writes, as any editor saves it.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use toml::Spanned;

use super::error::{ConfigError, cure};

/// The longest file, which has room for many times the tenants that a node admits.
const MAX_FILE_LEN: u64 = 16 << 20;
/// How much of a line an error quotes.
const MAX_QUOTE_LEN: usize = 120;

/// A kind of file.
#[derive(Debug)]
pub struct Format {
    /// The version that this release reads.
    pub version: i64,
    /// Whether it has the tables of a node's configuration.
    pub has_headings: bool,
}

/// A file's text, kept to name its lines.
#[derive(Clone, Debug, Default)]
pub struct Source {
    path: PathBuf,
    text: Arc<str>,
}

impl Source {
    /// Reads a file, in UTF-8 or with a byte-order mark.
    pub fn read(path: &Path) -> Result<Self, ConfigError> {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_LEN + 1).read_to_end(&mut bytes))
            .map_err(|error| ConfigError::of_file(path, format!("cannot read it: {error}")))?;
        if bytes.len() as u64 > MAX_FILE_LEN {
            return Err(ConfigError::of_file(
                path,
                "it is longer than the limit of 16 MiB",
            ));
        }
        Self::decode(path, &bytes)
    }

    /// The same, from the file's bytes.
    pub fn decode(path: &Path, bytes: &[u8]) -> Result<Self, ConfigError> {
        let (text, _, is_garbled) = encoding_rs::UTF_8.decode(bytes);
        let source = Self {
            path: path.to_owned(),
            text: text.as_ref().into(),
        };
        match text.find('\u{fffd}').filter(|_| is_garbled) {
            Some(at) => Err(source.error(at, "this is not UTF-8: save the file as UTF-8")),
            None => Ok(source),
        }
    }

    /// The folder from which its relative paths start.
    pub fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    /// Its settings, unless its `version` is another than the format's.
    pub fn parse<T: DeserializeOwned>(&self, format: &Format) -> Result<T, ConfigError> {
        #[derive(Deserialize)]
        struct Versioned {
            version: Option<Spanned<i64>>,
        }
        let (known, explain) = (format.version, |error| self.explain(&error, format));
        // A write that failed leaves such a file, and a reload must not take it for "no limits".
        if self.text.trim().is_empty() {
            let cure =
                format!("it is empty: write version = {known} if it is meant to set nothing");
            return Err(ConfigError::of_file(&self.path, cure));
        }
        // First, since a newer file's keys are no mistakes.
        let Versioned { version } = toml::from_str(&self.text).map_err(explain)?;
        if let Some(version) = version.filter(|version| *version.get_ref() != known) {
            let cure = format!(
                "this release reads version {known}: upgrade Margay, or write version = {known}"
            );
            return Err(self.error(version.span().start, cure));
        }
        toml::from_str(&self.text).map_err(explain)
    }

    fn line_at(&self, offset: usize) -> (usize, &str) {
        let before = &self.text[..self.text.floor_char_boundary(offset)];
        let start = before.rfind('\n').map_or(0, |end| end + 1);
        let line = self.text[start..].lines().next().unwrap_or_default().trim();
        let line = &line[..line.floor_char_boundary(MAX_QUOTE_LEN)];
        (before.matches('\n').count() + 1, line)
    }

    /// An error at a byte of the text.
    pub fn error(&self, offset: usize, message: impl Display) -> ConfigError {
        let (number, text) = self.line_at(offset);
        ConfigError::of_file(&self.path, message).at_line(number, text)
    }

    /// The parser's error, with a cure if one suggests itself.
    fn explain(&self, error: &toml::de::Error, format: &Format) -> ConfigError {
        let (offset, message) = (error.span().map_or(0, |span| span.start), error.message());
        match cure(self.line_at(offset).1, message, format.has_headings) {
            Some(cure) => self.error(offset, format!("{message}; {cure}")),
            None => self.error(offset, message),
        }
    }
}
