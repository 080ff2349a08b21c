//! The workloads, and their right answers.

/// The kernels, which are both CUDA and OpenCL C.
pub const SOURCE: &str = include_str!("../kernels/kernels.h");

const THREADS: u32 = 256;
const TILE: u32 = 16;

pub struct Workload {
    pub kernel: &'static str,
    pub unit: &'static str,
    /// One run's work, in the unit's numerator.
    pub work: f64,
    pub grid: [u32; 2],
    pub block: [u32; 2],
    pub n: u32,
    /// The length of each input.
    elements: usize,
    reference: fn(&[f32], &[f32], usize) -> Vec<f32>,
}

pub fn all() -> [Workload; 5] {
    let linear = |kernel, unit, n: u32, work_per_element: f64, reference| Workload {
        kernel,
        unit,
        work: f64::from(n) * work_per_element,
        grid: [n / THREADS, 1],
        block: [THREADS, 1],
        n,
        elements: n as usize,
        reference,
    };
    let side = 512;
    let product = Workload {
        kernel: "matrix_product",
        unit: "GFLOP/s",
        work: 2e-9 * f64::from(side).powi(3),
        grid: [side / TILE; 2],
        block: [TILE; 2],
        n: side,
        elements: (side * side) as usize,
        reference: multiply,
    };
    let picture = Workload {
        kernel: "mandelbrot",
        unit: "Melem/s",
        work: 1e-6 * f64::from(side * side),
        reference: draw,
        ..product
    };
    [
        linear("vector_add", "GB/s", 1 << 24, 12e-9, |a, b, _| {
            a.iter().zip(b).map(|(a, b)| a + b).collect()
        }),
        product,
        linear("reduction", "Gelem/s", 1 << 23, 1e-9, |a, _, _| {
            a.chunks(THREADS as usize)
                .map(|part| part.iter().sum())
                .collect()
        }),
        picture,
        linear("collatz", "Melem/s", 1 << 19, 1e-6, |_, _, n| {
            (1..).take(n).map(steps).collect()
        }),
    ]
}

fn multiply(a: &[f32], b: &[f32], n: usize) -> Vec<f32> {
    let mut product = vec![0.0; n * n];
    for (sums, a) in product.chunks_mut(n).zip(a.chunks(n)) {
        for (a, b) in a.iter().zip(b.chunks(n)) {
            sums.iter_mut().zip(b).for_each(|(sum, b)| *sum += a * b);
        }
    }
    product
}

/// With `n` a power of two, every point's coordinates are exact.
fn draw(_: &[f32], _: &[f32], n: usize) -> Vec<f32> {
    let escape = |pixel: usize| {
        let scale = 2.5 / n as f32;
        let (re, im) = (
            (pixel % n) as f32 * scale - 2.0,
            (pixel / n) as f32 * scale - 1.25,
        );
        let next = |&(x, y): &(f32, f32)| {
            Some((x.mul_add(x, (-y).mul_add(y, re)), (x + x).mul_add(y, im)))
        };
        let orbit = std::iter::successors(Some((0.0, 0.0)), next).take(256);
        orbit
            .take_while(|&(x, y)| x.mul_add(x, y * y) <= 4.0)
            .count() as f32
    };
    (0..n * n).map(escape).collect()
}

fn steps(start: u32) -> f32 {
    let next = |&x: &u32| {
        Some(if x % 2 == 1 {
            x.wrapping_mul(3).wrapping_add(1)
        } else {
            x / 2
        })
    };
    std::iter::successors(Some(start), next)
        .take(1000)
        .take_while(|&x| x != 1)
        .count() as f32
}

impl Workload {
    /// The inputs `a` and `b`, and the output. All are small whole numbers, so every sum is exact
    /// in any order.
    pub fn data(&self) -> [Vec<f32>; 3] {
        let [a, b]: [Vec<_>; 2] =
            [13, 7].map(|period| (0..self.elements).map(|i| (i % period) as f32).collect());
        let output = (self.reference)(&a, &b, self.n as usize);
        [a, b, output]
    }
}
