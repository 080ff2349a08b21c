//! Discrete Fourier transforms of batches of dense arrays, with no normalization.

pub use rustfft::FftDirection as Direction;
use rustfft::FftPlannerScalar;

use crate::{Number, zeros};

/// How many strided lines are gathered at once, so that whole cache lines are used.
const LINES_AT_ONCE: usize = 16;

/// Transforms along one axis, which has `len` values that lie `stride` apart.
pub fn transform(
    values: &mut [Number],
    len: usize,
    stride: usize,
    direction: Direction,
) -> Option<()> {
    let fft = FftPlannerScalar::new().plan_fft(len, direction);
    let mut scratch = zeros(fft.get_inplace_scratch_len())?;
    if stride == 1 {
        fft.process_with_scratch(values, &mut scratch);
        return Some(());
    }
    let mut gathered = zeros(len * LINES_AT_ONCE.min(stride))?;
    for slab in values.chunks_exact_mut(len * stride) {
        for first in (0..stride).step_by(LINES_AT_ONCE) {
            let count = LINES_AT_ONCE.min(stride - first);
            let lines = &mut gathered[..count * len];
            let places = || {
                let row = move |at| {
                    (0..count).map(move |line| (line * len + at, at * stride + first + line))
                };
                (0..len).flat_map(row)
            };
            places().for_each(|(dense, strided)| lines[dense] = slab[strided]);
            fft.process_with_scratch(lines, &mut scratch);
            places().for_each(|(dense, strided)| slab[strided] = lines[dense]);
        }
    }
    Some(())
}

/// Keeps the first `len / 2 + 1` of each `len` values: all that a real signal's spectrum needs.
pub fn halve_spectrum(values: &mut Vec<Number>, len: usize) {
    let (half, lines) = (len / 2 + 1, values.len() / len);
    for line in 1..lines {
        values.copy_within(line * len..line * len + half, line * half);
    }
    values.truncate(lines * half);
}

/// Undoes [`halve_spectrum`], by the spectrum's symmetry.
pub fn complete_spectrum(halves: &[Number], len: usize) -> Option<Vec<Number>> {
    let half = len / 2 + 1;
    let mut values = zeros((halves.len() / half).checked_mul(len)?)?;
    for (line, known) in values.chunks_exact_mut(len).zip(halves.chunks_exact(half)) {
        line[..half].copy_from_slice(known);
        (half..len).for_each(|at| line[at] = known[len - at].conj());
    }
    Some(values)
}
