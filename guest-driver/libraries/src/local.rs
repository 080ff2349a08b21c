//! The functions that the guest serves itself.

use std::collections::BTreeSet;
use std::ffi::CString;

use margay_abi::{CopySide2D, HostPtr, Memcpy2D, MemoryType, Stream};
use margay_library_table::{Element, Table, Trouble};
use parking_lot::Mutex;

use crate::{Function, Outcome, channel, in_place};

/// Runs the routine that an entry names.
pub fn call(routine: &str, function: Function, words: &[u64]) -> Outcome {
    let arguments = function.entry.parameters.iter().zip(words);
    let words: Vec<_> = arguments
        .map(|(parameter, &word)| parameter.extend(word))
        .collect();
    let table = function.library.table();
    match (routine, &words[..]) {
        ("status_name", &[status]) => Ok(lasting(status_name(table, status))),
        ("status_text", &[status]) => {
            let name = status_name(table, status).trim_start_matches(&table.status_prefix);
            Ok(lasting(&name.to_lowercase().replace('_', " ")))
        }
        ("in_place", words) => in_place::initialize(function, words),
        // A vector is a matrix of one row.
        ("copy_vector", &[count, size, from, from_step, to, to_step, ref stream @ ..]) => copy(
            [1, count, size, from_step, to_step],
            from,
            to,
            stream.first(),
        ),
        (
            "copy_matrix",
            &[
                rows,
                columns,
                size,
                from,
                from_step,
                to,
                to_step,
                ref stream @ ..,
            ],
        ) => copy(
            [rows, columns, size, from_step, to_step],
            from,
            to,
            stream.first(),
        ),
        _ => Err(Trouble::Unsupported.because("it has no routine in the guest")),
    }
}

fn status_name(table: &Table, status: u64) -> &str {
    let status = u32::try_from(Element::Unsigned(4).extend(status)).ok();
    status
        .and_then(|status| table.status_name(status))
        .unwrap_or("unknown status")
}

/// The address of a C string that lasts as long as the process.
fn lasting(text: &str) -> u64 {
    static TEXTS: Mutex<BTreeSet<CString>> = Mutex::new(BTreeSet::new());
    let (mut texts, text) = (TEXTS.lock(), CString::new(text).unwrap_or_default());
    texts.insert(text.clone());
    texts
        .get(&text)
        .map_or(0, |text| HostPtr::new(text.as_ptr()).address())
}

/// Copies a column-major matrix, by the driver's functions.
fn copy(sizes: [u64; 5], from: u64, to: u64, stream: Option<&u64>) -> Outcome {
    let invalid =
        || Trouble::Invalid.because("a size is negative or overflows, or a step is too short");
    let [
        Ok(rows),
        Ok(columns),
        Ok(size @ 1..),
        Ok(from_step @ 1..),
        Ok(to_step @ 1..),
    ] = sizes.map(|size| usize::try_from(size.cast_signed()))
    else {
        return Err(invalid());
    };
    if rows == 0 || columns == 0 {
        return Ok(0);
    }
    let longest = from_step
        .max(to_step)
        .checked_mul(size)
        .and_then(|pitch| pitch.checked_mul(columns));
    let len = longest
        .filter(|_| rows <= from_step.min(to_step))
        .ok_or_else(invalid)?;
    let channel = channel::open()?;
    channel.ensure_context()?;
    let side = |address, step: usize| CopySide2D {
        memory: MemoryType::UNIFIED,
        device: address,
        pitch: step * size,
        ..CopySide2D::default()
    };
    let shaped = Memcpy2D {
        source: side(from, from_step),
        destination: side(to, to_step),
        width: rows * size,
        height: columns,
    };
    let (driver, is_packed) = (&channel.driver, rows == from_step && rows == to_step);
    // SAFETY: see the crate's comment.
    let outcome = unsafe {
        match stream.map(|&stream| Stream(stream)) {
            None if is_packed => driver.cuMemcpy(to, from, len),
            None => driver.cuMemcpy2DUnaligned_v2(&shaped),
            Some(stream) if is_packed => driver.cuMemcpyAsync(to, from, len, stream),
            Some(stream) => driver.cuMemcpy2DAsync_v2(&shaped, stream),
        }
    };
    outcome.map(|()| 0).map_err(channel::failure)
}
