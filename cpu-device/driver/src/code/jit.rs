//! Turns images into programs, and says why not in the caller's log.
//!
//! The linker's output is its inputs, each behind a comment line that names it. Loading splits
//! them again, so that each keeps its own private symbols and line numbers.

use std::sync::Arc;
use std::time::Instant;

use margay_abi::image::Format;
use margay_abi::{self as abi, HostPtr, JitOption, OutSlice, Result, Status, write_text};
use margay_ptx_machine::{LoadError, LoadErrorKind, Program, Source};
use parking_lot::Mutex;

use crate::check::{given, valid};
use crate::registry::Registry;
use crate::{caller, output};

/// Starts the line before each of the linker's inputs. The number is the format's version.
const UNIT: &[u8] = b"// margay linked unit 1: ";

/// Every link in progress.
pub static LINKS: Registry<abi::LinkState, Mutex<Link>> = Registry::new(Status::INVALID_HANDLE);

/// A caller's buffer for a log.
#[derive(Clone, Copy, Default)]
struct LogBuffer {
    start: HostPtr,
    capacity: usize,
    /// The option's value, which receives the length of the text.
    len: HostPtr,
}

impl LogBuffer {
    /// Replaces the text, and says whether the caller has room for any.
    fn write(self, text: &str) -> bool {
        let buffer = caller::results(self.start, self.capacity).unwrap_or_default();
        let _ = caller::write(self.len, write_text(buffer, text.as_bytes()));
        !buffer.is_empty()
    }
}

/// The options through which a caller gets results. The others tune machine code, of which
/// there is none.
#[derive(Clone, Copy, Default)]
pub struct Options {
    info: LogBuffer,
    errors: LogBuffer,
    wall_time: HostPtr,
}

impl Options {
    /// Checks a caller's options. A linker's caller keeps `values` for the life of the link.
    pub fn new(options: Option<&[JitOption]>, values: OutSlice<'_, HostPtr>) -> Result<Self> {
        let (options, values) = (given(options)?, values.unwrap_or_default());
        valid(options.len() == values.len())?;
        let mut parsed = Self::default();
        for (&option, value) in options.iter().zip(values) {
            let place = HostPtr::new(value.as_ptr());
            // Sizes are 32 bits wide, in a slot of 64.
            let size = value.get().0 & u32::MAX as usize;
            match option {
                JitOption::WALL_TIME => parsed.wall_time = place,
                JitOption::INFO_LOG_BUFFER => parsed.info.start = value.get(),
                JitOption::ERROR_LOG_BUFFER => parsed.errors.start = value.get(),
                JitOption::INFO_LOG_BUFFER_SIZE_BYTES => {
                    (parsed.info.capacity, parsed.info.len) = (size, place)
                }
                JitOption::ERROR_LOG_BUFFER_SIZE_BYTES => {
                    (parsed.errors.capacity, parsed.errors.len) = (size, place)
                }
                JitOption::GLOBAL_SYMBOL_COUNT if size > 0 => {
                    let reason = "kernels cannot reach pageable memory";
                    return Err(output::unsupported(
                        "binding symbols to host addresses",
                        reason,
                    ));
                }
                _ => valid(option.name().is_some())?,
            }
        }
        Ok(parsed)
    }

    /// Runs one step of loading, and tells the caller how it went.
    fn report<T>(&self, step: impl FnOnce() -> Result<T, Refusal>) -> Result<T> {
        let start = Instant::now();
        let outcome = step();
        let _ = caller::write(self.wall_time, start.elapsed().as_secs_f32() * 1e3);
        self.info.write("");
        let message = outcome
            .as_ref()
            .err()
            .map_or("", |refusal| &refusal.message);
        // A program that keeps no log would otherwise have only a code to go by.
        if !self.errors.write(message) && outcome.is_err() {
            output::report(message);
        }
        outcome.map_err(|refusal| refusal.status)
    }
}

struct Refusal {
    status: Status,
    message: String,
}

impl From<LoadError> for Refusal {
    fn from(error: LoadError) -> Self {
        let status = match error.kind {
            LoadErrorKind::Target => Status::NO_BINARY_FOR_GPU,
            _ => Status::INVALID_PTX,
        };
        Self {
            status,
            message: error.to_string(),
        }
    }
}

/// The PTX text of an image, without what follows a NUL.
fn text_of(image: &[u8]) -> Result<&[u8], Refusal> {
    let refuse = |status, what| Refusal {
        status,
        message: format!(
            "the image is {what}, and this device runs only PTX text; build the program with `margay cc`"
        ),
    };
    let text = image.split(|&byte| byte == 0).next().unwrap_or_default();
    match Format::of(image) {
        Format::Fatbin | Format::Wrapper => Err(refuse(Status::NO_BINARY_FOR_GPU, "a fatbin")),
        Format::Cubin => Err(refuse(Status::NO_BINARY_FOR_GPU, "a cubin")),
        Format::Text if text.windows(8).any(|word| word == b".version") => Ok(text),
        Format::Text => Err(refuse(Status::INVALID_IMAGE, "of no known format")),
    }
}

/// The texts in a linker's output, or else the one text.
fn units<'a>(name: &'a str, text: &'a [u8]) -> Vec<Source<'a>> {
    if !text.starts_with(UNIT) {
        return vec![Source { name, text }];
    }
    let mut units = Vec::new();
    let (mut start, mut end) = (0, 0);
    for line in text.split_inclusive(|&byte| byte == b'\n') {
        end += line.len();
        if let Some(name) = line.strip_prefix(UNIT) {
            units.push(Source {
                name: str::from_utf8(name).unwrap_or_default().trim_end(),
                text: &[],
            });
            start = end;
        } else if let Some(unit) = units.last_mut() {
            unit.text = &text[start..end];
        }
    }
    units
}

/// Checks an image and links it.
pub fn compile(name: &str, image: &[u8], options: &Options) -> Result<Arc<Program>> {
    options.report(|| Ok(Arc::new(Program::link(&units(name, text_of(image)?))?)))
}

/// A link in progress.
pub struct Link {
    options: Options,
    inputs: Vec<u8>,
    /// Each stays valid until the link is destroyed.
    outputs: Vec<Box<[u8]>>,
}

impl Link {
    /// A link without inputs.
    pub fn new(options: Options) -> Self {
        Self {
            options,
            inputs: Vec::new(),
            outputs: Vec::new(),
        }
    }

    /// Checks an input and adds it.
    pub fn add(&mut self, name: &str, image: &[u8]) -> Result {
        let units = self.options.report(|| {
            let units = units(name, text_of(image)?);
            match Program::link(&units) {
                // Another input may yet define the symbols that this one lacks.
                Err(error) if error.kind != LoadErrorKind::Link => Err(error.into()),
                _ => Ok(units),
            }
        })?;
        for unit in units {
            let name = unit.name.replace(char::is_control, "?");
            self.inputs
                .extend([UNIT, name.as_bytes(), b"\n", unit.text, b"\n"].concat());
        }
        Ok(())
    }

    /// Checks that the inputs link, and returns an image of them.
    pub fn complete(&mut self) -> Result<&[u8]> {
        valid(!self.inputs.is_empty())?;
        compile("", &self.inputs, &self.options)?;
        Ok(self
            .outputs
            .push_mut([&self.inputs[..], &[0]].concat().into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn linked_text_splits_into_its_named_inputs() {
        let linked = [UNIT, b"a.ptx\none\ntwo\n", UNIT, b"b\nthree"].concat();
        let found: Vec<_> = units("x", &linked)
            .iter()
            .map(|unit| (unit.name, unit.text))
            .collect();
        assert_eq!(found, [("a.ptx", &b"one\ntwo\n"[..]), ("b", b"three")]);
        assert_eq!(units("x", b"one\n")[0].name, "x");
    }
}
