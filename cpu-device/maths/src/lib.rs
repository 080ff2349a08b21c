//! The arithmetic of the CPU device's libraries.
//!
//! Values of every format are loaded as complex doubles, and rounded once when they are stored. So
//! one product and one transform serve all formats. Nothing public is generic, which lets this
//! crate be optimized alone in a debug build.

mod fourier;
mod layout;
mod matrix;
pub mod random;

pub use fourier::{Direction, complete_spectrum, halve_spectrum, transform};
pub use layout::{Axis, Format, Layout};
pub use matrix::{Activation, add_to_columns, conjugate, norm, product, scale_and_add};

/// A value of any format.
pub type Number = rustfft::num_complex::Complex64;

/// `len` zeros, if there is memory for them.
pub fn zeros(len: usize) -> Option<Vec<Number>> {
    let mut values = Vec::new();
    values.try_reserve_exact(len).ok()?;
    values.resize(len, Number::ZERO);
    Some(values)
}
