//! The products of matrices with matrices and vectors.

use std::ffi::CStr;

use margay_abi::{DevicePtr, HostPtr};
use margay_cpu_maths::Format;

use super::handle::HANDLES;
use super::product::{Batch, Operand, Operation, Product, scale_format};
use super::{C, D, H, S, Z, code};
use crate::error::{Result, require, size};
use crate::format;

const SINGLE: Batch = Batch::Strided(0);

/// A matrix as a call names it: its address, format, leading dimension and place in a batch.
struct Matrix(DevicePtr, Format, i32, Batch);

impl Matrix {
    /// The operand that has this shape after `operation`.
    fn operand(self, shape: [usize; 2], operation: Operation) -> Result<Operand> {
        let Self(start, format, leading, batch) = self;
        let [rows, columns] = operation.apply(shape);
        require(size(leading)? >= rows.max(1))?;
        Operand::new(
            start,
            format,
            [(rows, 1), (columns, leading.into())],
            operation,
            batch,
        )
    }
}

fn gemm(
    name: &'static CStr,
    handle: usize,
    [operation_a, operation_b]: [u32; 2],
    [m, n, k, count]: [i32; 4],
    (scale, alpha, beta): (Format, HostPtr, HostPtr),
    [a, b, c]: [Matrix; 3],
) -> Result {
    let settings = HANDLES.get(handle)?;
    let (m, n, k) = (size(m)?, size(n)?, size(k)?);
    let scale = if c.1.is_complex() {
        scale.complex()
    } else {
        scale
    };
    let c = c.operand([m, n], Operation::Plain)?;
    let product = Product {
        sizes: [m, n, k],
        count: size(count)?,
        alpha: settings.scalar(alpha, scale)?,
        a: a.operand([m, k], Operation::new(operation_a.into())?)?,
        b: b.operand([k, n], Operation::new(operation_b.into())?)?,
        beta: settings.scalar(beta, scale)?,
        c: c.clone(),
        bias: None,
        activation: None,
        d: c,
    };
    product.submit(name, settings.stream)
}

fn gemv(
    name: &'static CStr,
    handle: usize,
    operation: u32,
    [rows, columns]: [i32; 2],
    [alpha, beta]: [HostPtr; 2],
    a: Matrix,
    [(x, x_step), (y, y_step)]: [(DevicePtr, i32); 2],
) -> Result {
    let (settings, format) = (HANDLES.get(handle)?, a.1);
    let operation = Operation::new(operation.into())?;
    let [m, k] = operation.apply([size(rows)?, size(columns)?]);
    require(x_step != 0 && y_step != 0)?;
    let y = Operand::column(y, format, m, y_step.into(), SINGLE)?;
    let product = Product {
        sizes: [m, 1, k],
        // Unlike gemm, BLAS leaves y alone if the matrix is empty.
        count: usize::from(k > 0),
        alpha: settings.scalar(alpha, format)?,
        a: a.operand([m, k], operation)?,
        b: Operand::column(x, format, k, x_step.into(), SINGLE)?,
        beta: settings.scalar(beta, format)?,
        c: y.clone(),
        bias: None,
        activation: None,
        d: y,
    };
    product.submit(name, settings.stream)
}

macro_rules! products_of_one_format {
    ($($format:ident: $gemm:ident $batched:ident $strided:ident $($gemv:ident)?;)*) => {$(
        exports! { code, NAME;
            fn $gemm(
                handle: usize, op_a: u32, op_b: u32, m: i32, n: i32, k: i32, alpha: HostPtr,
                a: DevicePtr, lda: i32, b: DevicePtr, ldb: i32, beta: HostPtr, c: DevicePtr, ldc: i32,
            ) {
                let matrices = [(a, lda), (b, ldb), (c, ldc)]
                    .map(|(start, leading)| Matrix(start, $format, leading, SINGLE));
                gemm(NAME, handle, [op_a, op_b], [m, n, k, 1], ($format, alpha, beta), matrices)
            }
            fn $batched(
                handle: usize, op_a: u32, op_b: u32, m: i32, n: i32, k: i32, alpha: HostPtr,
                a: DevicePtr, lda: i32, b: DevicePtr, ldb: i32, beta: HostPtr, c: DevicePtr, ldc: i32,
                count: i32,
            ) {
                let matrices = [(a, lda), (b, ldb), (c, ldc)]
                    .map(|(start, leading)| Matrix(start, $format, leading, Batch::Listed));
                gemm(NAME, handle, [op_a, op_b], [m, n, k, count], ($format, alpha, beta), matrices)
            }
            fn $strided(
                handle: usize, op_a: u32, op_b: u32, m: i32, n: i32, k: i32, alpha: HostPtr,
                a: DevicePtr, lda: i32, stride_a: i64, b: DevicePtr, ldb: i32, stride_b: i64,
                beta: HostPtr, c: DevicePtr, ldc: i32, stride_c: i64, count: i32,
            ) {
                let matrices = [(a, lda, stride_a), (b, ldb, stride_b), (c, ldc, stride_c)]
                    .map(|(start, leading, stride)| Matrix(start, $format, leading, Batch::Strided(stride)));
                gemm(NAME, handle, [op_a, op_b], [m, n, k, count], ($format, alpha, beta), matrices)
            }
            $(fn $gemv(
                handle: usize, operation: u32, m: i32, n: i32, alpha: HostPtr, a: DevicePtr, lda: i32,
                x: DevicePtr, incx: i32, beta: HostPtr, y: DevicePtr, incy: i32,
            ) {
                let a = Matrix(a, $format, lda, SINGLE);
                gemv(NAME, handle, operation, [m, n], [alpha, beta], a, [(x, incx), (y, incy)])
            })?
        }
    )*};
}

products_of_one_format! {
    H: cublasHgemm cublasHgemmBatched cublasHgemmStridedBatched;
    S: cublasSgemm_v2 cublasSgemmBatched cublasSgemmStridedBatched cublasSgemv_v2;
    D: cublasDgemm_v2 cublasDgemmBatched cublasDgemmStridedBatched cublasDgemv_v2;
    C: cublasCgemm_v2 cublasCgemmBatched cublasCgemmStridedBatched cublasCgemv_v2;
    Z: cublasZgemm_v2 cublasZgemmBatched cublasZgemmStridedBatched cublasZgemv_v2;
}

/// The matrices of a call that names their types.
fn typed([a, b, c]: [(DevicePtr, u32, i32, Batch); 3]) -> Result<[Matrix; 3]> {
    let matrix = |(start, data_type, leading, batch): (_, u32, _, _)| {
        format(data_type.into()).map(|format| Matrix(start, format, leading, batch))
    };
    Ok([matrix(a)?, matrix(b)?, matrix(c)?])
}

exports! { code, NAME;
    fn cublasSgemmEx(
        handle: usize, op_a: u32, op_b: u32, m: i32, n: i32, k: i32, alpha: HostPtr,
        a: DevicePtr, a_type: u32, lda: i32, b: DevicePtr, b_type: u32, ldb: i32,
        beta: HostPtr, c: DevicePtr, c_type: u32, ldc: i32,
    ) {
        let matrices = typed([(a, a_type, lda, SINGLE), (b, b_type, ldb, SINGLE), (c, c_type, ldc, SINGLE)])?;
        require(!matrices[2].1.is_complex())?;
        gemm(NAME, handle, [op_a, op_b], [m, n, k, 1], (S, alpha, beta), matrices)
    }
    fn cublasGemmEx(
        handle: usize, op_a: u32, op_b: u32, m: i32, n: i32, k: i32, alpha: HostPtr,
        a: DevicePtr, a_type: u32, lda: i32, b: DevicePtr, b_type: u32, ldb: i32,
        beta: HostPtr, c: DevicePtr, c_type: u32, ldc: i32, compute_type: u32, _algorithm: i32,
    ) {
        let matrices = typed([(a, a_type, lda, SINGLE), (b, b_type, ldb, SINGLE), (c, c_type, ldc, SINGLE)])?;
        let scales = (scale_format(compute_type.into())?, alpha, beta);
        gemm(NAME, handle, [op_a, op_b], [m, n, k, 1], scales, matrices)
    }
    fn cublasGemmBatchedEx(
        handle: usize, op_a: u32, op_b: u32, m: i32, n: i32, k: i32, alpha: HostPtr,
        a: DevicePtr, a_type: u32, lda: i32, b: DevicePtr, b_type: u32, ldb: i32,
        beta: HostPtr, c: DevicePtr, c_type: u32, ldc: i32, count: i32, compute_type: u32, _algorithm: i32,
    ) {
        let list = Batch::Listed;
        let matrices = typed([(a, a_type, lda, list), (b, b_type, ldb, list), (c, c_type, ldc, list)])?;
        let scales = (scale_format(compute_type.into())?, alpha, beta);
        gemm(NAME, handle, [op_a, op_b], [m, n, k, count], scales, matrices)
    }
    fn cublasGemmStridedBatchedEx(
        handle: usize, op_a: u32, op_b: u32, m: i32, n: i32, k: i32, alpha: HostPtr,
        a: DevicePtr, a_type: u32, lda: i32, stride_a: i64, b: DevicePtr, b_type: u32, ldb: i32, stride_b: i64,
        beta: HostPtr, c: DevicePtr, c_type: u32, ldc: i32, stride_c: i64,
        count: i32, compute_type: u32, _algorithm: i32,
    ) {
        let matrices = typed([
            (a, a_type, lda, Batch::Strided(stride_a)),
            (b, b_type, ldb, Batch::Strided(stride_b)),
            (c, c_type, ldc, Batch::Strided(stride_c)),
        ])?;
        let scales = (scale_format(compute_type.into())?, alpha, beta);
        gemm(NAME, handle, [op_a, op_b], [m, n, k, count], scales, matrices)
    }
}
