//! Device `printf`. The format is parsed here; the C library only ever sees one conversion that
//! was rebuilt from checked parts.

use std::ffi::CString;

use crate::exec::{Context, Violation};
use crate::types::{Space, Type, low};

/// The most bytes that one call reads from a string, pads a field to, or prints.
const MAX_TEXT: usize = 1 << 20;

/// The string at a generic address, without its NUL and at most `longest` bytes long.
pub fn read_string(
    cx: &mut Context<'_>,
    lane: usize,
    address: u64,
    longest: usize,
) -> Result<Vec<u8>, Violation> {
    if address == 0 {
        return Ok(b"(null)".to_vec());
    }
    let mut text = Vec::new();
    while text.len() < longest.min(MAX_TEXT) {
        match cx.memory.read(
            lane,
            (Space::Generic, address.wrapping_add(text.len() as u64)),
        )? {
            0u8 => break,
            byte => text.push(byte),
        }
    }
    Ok(text)
}

struct Printer<'a, 'b> {
    cx: &'a mut Context<'b>,
    lane: usize,
    /// What is left of the format.
    format: &'a [u8],
    /// The address of the next argument, before alignment.
    next: u64,
    arguments: u64,
    text: Vec<u8>,
}

/// Prints one lane's text, and returns the number of arguments, or -1 for a null format.
pub fn print(
    cx: &mut Context<'_>,
    lane: usize,
    format: u64,
    arguments: u64,
) -> Result<u64, Violation> {
    if format == 0 {
        return Ok(u64::MAX);
    }
    let format = read_string(cx, lane, format, MAX_TEXT)?;
    let mut printer = Printer {
        cx,
        lane,
        format: &format,
        next: arguments,
        arguments: 0,
        text: Vec::new(),
    };
    while !printer.format.is_empty() && printer.text.len() < MAX_TEXT {
        let plain = printer.take_while(|byte| byte != b'%');
        printer.text.extend(plain);
        if !printer.format.is_empty() {
            printer.convert()?;
        }
    }
    printer.cx.memory.grid.environment.print(&printer.text);
    Ok(printer.arguments)
}

impl<'a> Printer<'a, '_> {
    fn take_while(&mut self, wanted: impl Fn(u8) -> bool) -> &'a [u8] {
        let count = self.format.iter().take_while(|&&byte| wanted(byte)).count();
        self.format.split_off(..count).unwrap_or_default()
    }

    fn accept(&mut self, byte: u8) -> bool {
        self.format.first() == Some(&byte) && self.format.split_off_first().is_some()
    }

    fn argument<T: bytemuck::Pod>(&mut self) -> Result<T, Violation> {
        let size = size_of::<T>() as u64;
        let address = self.next.wrapping_add(size - 1) & !(size - 1);
        (self.next, self.arguments) = (address.wrapping_add(size), self.arguments + 1);
        self.cx.memory.read(self.lane, (Space::Generic, address))
    }

    /// A width or a precision.
    fn number(&mut self) -> Result<i32, Violation> {
        let limit = low(MAX_TEXT as u64).cast_signed();
        if self.accept(b'*') {
            return Ok(self.argument::<i32>()?.clamp(-limit, limit));
        }
        let digits = self.take_while(|byte| byte.is_ascii_digit()).iter();
        Ok(digits.fold(0, |number, digit| {
            (10 * number + i32::from(digit - b'0')).min(limit)
        }))
    }

    /// Prints the conversion with which the format goes on. An unknown one is printed as it is.
    fn convert(&mut self) -> Result<(), Violation> {
        let start = self.format;
        self.accept(b'%');
        let flags = self.take_while(|byte| b"-+ #0".contains(&byte));
        let width = self.number()?;
        let precision = if self.accept(b'.') {
            self.number()?
        } else {
            -1
        };
        let integer = match self.take_while(|byte| b"hlLjzt".contains(&byte)) {
            b"" => [Type::U32, Type::S32],
            b"h" => [Type::U16, Type::S16],
            b"hh" => [Type::U8, Type::S8],
            _ => [Type::U64, Type::S64],
        };
        let conversion = self.format.split_off_first().copied().unwrap_or(0);
        let value = match conversion {
            b'd' | b'i' | b'o' | b'u' | b'x' | b'X' => {
                let ty = integer[usize::from(matches!(conversion, b'd' | b'i'))];
                let bits = if ty.bits() == 64 {
                    self.argument()?
                } else {
                    self.argument::<u32>()?.into()
                };
                Value::Integer(ty.extend(bits))
            }
            b'e' | b'E' | b'f' | b'F' | b'g' | b'G' | b'a' | b'A' => Value::Float(self.argument()?),
            b'c' => Value::Text(vec![self.argument::<u32>()?.to_le_bytes()[0]]),
            b'p' => Value::Text(match self.argument::<u64>()? {
                0 => b"(nil)".to_vec(),
                address => format!("{address:#x}").into_bytes(),
            }),
            b's' => {
                let (address, longest) =
                    (self.argument()?, precision.try_into().unwrap_or(MAX_TEXT));
                Value::Text(read_string(self.cx, self.lane, address, longest)?)
            }
            b'%' => Value::Text(b"%".to_vec()),
            _ => Value::Text(start[..start.len() - self.format.len()].to_vec()),
        };
        self.text
            .extend(value.format(flags, (width, precision), conversion));
        Ok(())
    }
}

enum Value {
    Integer(u64),
    Float(f64),
    Text(Vec<u8>),
}

impl Value {
    /// `conversion` must be one of C's for this kind of value, and `flags` must be C's flags.
    fn format(self, flags: &[u8], (width, precision): (i32, i32), conversion: u8) -> Vec<u8> {
        /// Room for the digits of the largest double, and for a sign, a point and an exponent.
        const LONGEST_NUMBER: usize = 400;
        let columns = width.unsigned_abs() as usize;
        if let Self::Text(text) = self {
            let padding = vec![b' '; columns.saturating_sub(text.len())];
            let to_the_left = width < 0 || flags.contains(&b'-');
            return if to_the_left {
                [text, padding]
            } else {
                [padding, text]
            }
            .concat();
        }
        let length: &[u8] = if matches!(self, Self::Integer(_)) {
            b"ll"
        } else {
            b""
        };
        let format = CString::new([b"%", flags, b"*.*", length, &[conversion]].concat());
        let format = format.unwrap_or_default();
        let mut text = vec![0u8; columns + precision.unsigned_abs() as usize + LONGEST_NUMBER];
        let (buffer, room, format) = (text.as_mut_ptr().cast(), text.len(), format.as_ptr());
        // SAFETY: the format takes two `int`s and then one value of the type that is passed.
        let written = unsafe {
            match self {
                Self::Integer(value) => {
                    libc::snprintf(buffer, room, format, width, precision, value)
                }
                Self::Float(value) => libc::snprintf(buffer, room, format, width, precision, value),
                Self::Text(_) => 0,
            }
        };
        text.truncate(written.try_into().unwrap_or(0));
        text
    }
}
