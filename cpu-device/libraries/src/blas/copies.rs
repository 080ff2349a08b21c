//! Copies of vectors and matrices between the host and the device.

use margay_abi::{CopySide2D, HostPtr, Memcpy2D, MemoryType, Stream};

use super::code;
use crate::device;
use crate::error::{Error, Result, require, size};

const MAPPING_ERROR: Error = Error::Code(11);

/// Each side is an address and a leading dimension. Without a stream, the copy blocks.
fn copy(
    [rows, columns, value_size]: [i32; 3],
    sides: [(HostPtr, i32); 2],
    stream: Option<Stream>,
) -> Result {
    require(value_size > 0 && sides.iter().all(|&(_, leading)| leading >= rows.max(1)))?;
    let bytes = |count| Ok::<_, Error>(size(count)? * size(value_size)?);
    let side = |(start, leading): (HostPtr, _)| {
        bytes(leading).map(|pitch| CopySide2D {
            memory: MemoryType::UNIFIED,
            device: start.address(),
            pitch,
            ..CopySide2D::default()
        })
    };
    let copy = Memcpy2D {
        source: side(sides[0])?,
        destination: side(sides[1])?,
        width: bytes(rows)?,
        height: size(columns)?,
    };
    let driver = &device::current()?.driver;
    // SAFETY: the C caller vouches for its host memory.
    let outcome = unsafe {
        match stream {
            Some(stream) => driver.cuMemcpy2DAsync_v2(&copy, stream),
            None => driver.cuMemcpy2D_v2(&copy),
        }
    };
    outcome.map_err(|_| MAPPING_ERROR)
}

macro_rules! copies {
    ($($vector:ident $vector_async:ident $matrix:ident $matrix_async:ident;)*) => {$(
        exports! { code, NAME;
            fn $vector(n: i32, size: i32, x: HostPtr, incx: i32, y: HostPtr, incy: i32) {
                copy([1, n, size], [(x, incx), (y, incy)], None)
            }
            fn $vector_async(n: i32, size: i32, x: HostPtr, incx: i32, y: HostPtr, incy: i32, stream: Stream) {
                copy([1, n, size], [(x, incx), (y, incy)], Some(stream))
            }
            fn $matrix(rows: i32, columns: i32, size: i32, a: HostPtr, lda: i32, b: HostPtr, ldb: i32) {
                copy([rows, columns, size], [(a, lda), (b, ldb)], None)
            }
            fn $matrix_async(
                rows: i32, columns: i32, size: i32, a: HostPtr, lda: i32, b: HostPtr, ldb: i32, stream: Stream,
            ) {
                copy([rows, columns, size], [(a, lda), (b, ldb)], Some(stream))
            }
        }
    )*};
}

// The addresses tell the driver the direction.
copies! {
    cublasSetVector cublasSetVectorAsync cublasSetMatrix cublasSetMatrixAsync;
    cublasGetVector cublasGetVectorAsync cublasGetMatrix cublasGetMatrixAsync;
}
