//! Dense matrices, stored by columns.

use std::f64::consts::FRAC_2_PI;

use crate::{Number, zeros};

/// The product of an `m` by `k` and a `k` by `n` matrix, if there is memory for it. Unless
/// `is_complex`, imaginary parts are taken to be zero.
///
/// # Panics
/// If a matrix has another size.
pub fn product(
    [m, n, k]: [usize; 3],
    a: &[Number],
    b: &[Number],
    is_complex: bool,
) -> Option<Vec<Number>> {
    assert!(m.checked_mul(k) == Some(a.len()) && k.checked_mul(n) == Some(b.len()));
    let mut c = zeros(m.checked_mul(n)?)?;
    if c.is_empty() || k == 0 {
        return Some(c);
    }
    // The part of `a`, of `b` and of `c` in each real product, and its sign.
    let terms = [(0, 0, 0, 1.), (1, 1, 0, -1.), (0, 1, 1, 1.), (1, 0, 1, 1.)];
    let column = |rows: usize| 2 * rows.cast_signed();
    for (of_a, of_b, of_c, sign) in terms.into_iter().take(if is_complex { 4 } else { 1 }) {
        // SAFETY: a `Number` is two doubles, the sizes are checked above, and `c` overlaps nothing.
        unsafe {
            let (a, b) = (a.as_ptr().cast::<f64>(), b.as_ptr().cast::<f64>());
            let (a, b, c) = (
                a.add(of_a),
                b.add(of_b),
                c.as_mut_ptr().cast::<f64>().add(of_c),
            );
            matrixmultiply::dgemm(
                m,
                k,
                n,
                sign,
                a,
                2,
                column(m),
                b,
                2,
                column(k),
                1.,
                c,
                2,
                column(m),
            );
        }
    }
    Some(c)
}

/// Multiplies so that an infinite real value gains no imaginary NaN.
fn times(factor: Number, value: Number) -> Number {
    if factor.im == 0.0 {
        value * factor.re
    } else {
        value * factor
    }
}

/// Makes `x` into `alpha * x + beta * y`. Without a `y`, that term is left out.
pub fn scale_and_add(alpha: Number, x: &mut [Number], beta: Number, y: Option<&[Number]>) {
    x.iter_mut().for_each(|x| *x = times(alpha, *x));
    for (x, &y) in x.iter_mut().zip(y.unwrap_or_default()) {
        *x += times(beta, y);
    }
}

/// Adds `column` to each column of a matrix.
pub fn add_to_columns(matrix: &mut [Number], column: &[Number]) {
    for (value, addend) in matrix.iter_mut().zip(column.iter().cycle()) {
        *value += addend;
    }
}

/// Negates the imaginary parts.
pub fn conjugate(values: &mut [Number]) {
    values.iter_mut().for_each(|value| *value = value.conj());
}

/// The Euclidean norm, which overflows only if the result does.
pub fn norm(values: &[Number]) -> f64 {
    (values.iter()).fold(0.0, |norm, value| norm.hypot(value.norm()))
}

/// A function of real values that follows a product.
#[derive(Clone, Copy, Debug)]
pub enum Activation {
    /// Negative values become zero.
    Relu,
    /// The Gaussian error linear unit, in its approximation by tanh.
    Gelu,
}

impl Activation {
    /// Applies it to each value.
    pub fn apply(self, values: &mut [Number]) {
        for Number { re: x, .. } in values {
            *x = match self {
                Self::Relu if *x < 0.0 => 0.0,
                Self::Relu => *x,
                Self::Gelu => {
                    0.5 * *x * (1.0 + (FRAC_2_PI.sqrt() * (*x + 0.044_715 * x.powi(3))).tanh())
                }
            };
        }
    }
}
