//! The commonest checks of arguments.

use margay_abi::{Result, Status};

/// `INVALID_VALUE` unless `condition` holds.
pub fn valid(condition: bool) -> Result {
    ensure(condition, Status::INVALID_VALUE)
}

/// `error` unless `condition` holds.
pub fn ensure(condition: bool, error: Status) -> Result {
    if condition { Ok(()) } else { Err(error) }
}

/// The value, or `INVALID_VALUE` for a null pointer, an overflow or a failed search.
pub fn given<T>(value: Option<T>) -> Result<T> {
    value.ok_or(Status::INVALID_VALUE)
}

/// `INVALID_VALUE` if `flags` has a bit that `known` lacks.
pub fn known_flags(flags: u32, known: u32) -> Result {
    valid(flags & !known == 0)
}

/// The number as another type, or `INVALID_VALUE` if it does not fit.
pub fn convert<T>(number: impl TryInto<T>) -> Result<T> {
    given(number.try_into().ok())
}
