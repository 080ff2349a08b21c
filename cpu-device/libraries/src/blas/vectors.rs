//! The routines on vectors.

use std::ffi::CStr;
use std::sync::{Arc, OnceLock};

use margay_abi::{DevicePtr, HostPtr};
use margay_cpu_maths::{self as maths, Format, Number};

use super::handle::{HANDLES, Settings};
use super::{C, D, S, Z, code};
use crate::device::{self, Array, Memory, Outcome, allocated};
use crate::error::{Error, Result};
use crate::{caller, format};

/// A checked vector. As in BLAS, a negative length is none.
fn vector(start: DevicePtr, format: Format, len: i32, step: i32, writes: bool) -> Result<Array> {
    let array = Array::new(start, format, &[(len.try_into().unwrap_or(0), step.into())])?;
    array.check(device::current()?, writes).map(|()| array)
}

/// `x` times `alpha` or one, stored in `y` or, if `adds`, added to it.
fn update(
    name: &'static CStr,
    handle: usize,
    alpha: Option<HostPtr>,
    [x, y]: [Array; 2],
    adds: bool,
) -> Result {
    let settings = HANDLES.get(handle)?;
    let alpha = alpha
        .map(|alpha| settings.scalar(alpha, y.layout.format()))
        .transpose()?;
    device::current()?.submit(name, settings.stream, move |memory| {
        let alpha = alpha
            .as_ref()
            .map_or(Ok(Number::ONE), |alpha| alpha.value(memory))?;
        if adds && alpha == Number::ZERO {
            return Ok(());
        }
        let mut values = x.load(memory)?;
        let old = adds.then(|| y.load(memory)).transpose()?;
        maths::scale_and_add(alpha, &mut values, Number::ONE, old.as_deref());
        y.store(memory, &values)
    })
}

/// Computes one number. The call waits for it only if it goes to host memory.
fn reduce(
    name: &'static CStr,
    settings: Settings,
    (result, format): (HostPtr, Format),
    compute: impl Fn(&mut Memory) -> Outcome<Number> + Send + Sync + 'static,
) -> Result {
    let device = device::current()?;
    if settings.scalars_on_device {
        let place = vector(result.address(), format, 1, 1, true)?;
        return device.submit(name, settings.stream, move |memory| {
            compute(memory).and_then(|value| place.store(memory, &[value]))
        });
    }
    let place = caller::bytes_mut(result, format.size())?;
    let answer = Arc::new(OnceLock::new());
    let theirs = Arc::clone(&answer);
    device.submit(name, settings.stream, move |memory| {
        compute(memory).map(|value| _ = theirs.set(value))
    })?;
    device.synchronize(settings.stream)?;
    format.store(*answer.get().ok_or(Error::Execution)?, place);
    Ok(())
}

fn dot(
    name: &'static CStr,
    handle: usize,
    [x, y]: [Array; 2],
    conjugates: bool,
    result: (HostPtr, Format),
) -> Result {
    reduce(name, HANDLES.get(handle)?, result, move |memory| {
        let (mut row, column) = (x.load(memory)?, y.load(memory)?);
        if conjugates {
            maths::conjugate(&mut row);
        }
        Ok(allocated(maths::product(
            [1, 1, row.len()],
            &row,
            &column,
            result.1.is_complex(),
        ))?[0])
    })
}

macro_rules! routines_of_one_format {
    ($($format:ident: $axpy:ident $copy:ident $scal:ident $nrm2:ident $($dot:ident = $conjugates:literal)*;)*) => {$(
        exports! { code, NAME;
            fn $axpy(handle: usize, n: i32, alpha: HostPtr, x: DevicePtr, incx: i32, y: DevicePtr, incy: i32) {
                let vectors = [vector(x, $format, n, incx, false)?, vector(y, $format, n, incy, true)?];
                update(NAME, handle, Some(alpha), vectors, true)
            }
            fn $copy(handle: usize, n: i32, x: DevicePtr, incx: i32, y: DevicePtr, incy: i32) {
                let vectors = [vector(x, $format, n, incx, false)?, vector(y, $format, n, incy, true)?];
                update(NAME, handle, None, vectors, false)
            }
            fn $scal(handle: usize, n: i32, alpha: HostPtr, x: DevicePtr, incx: i32) {
                let x = vector(x, $format, if incx > 0 { n } else { 0 }, incx, true)?;
                update(NAME, handle, Some(alpha), [x.clone(), x], false)
            }
            fn $nrm2(handle: usize, n: i32, x: DevicePtr, incx: i32, result: HostPtr) {
                let x = vector(x, $format, if incx > 0 { n } else { 0 }, incx, false)?;
                reduce(NAME, HANDLES.get(handle)?, (result, $format.real()), move |memory| {
                    Ok(maths::norm(&x.load(memory)?).into())
                })
            }
            $(fn $dot(handle: usize, n: i32, x: DevicePtr, incx: i32, y: DevicePtr, incy: i32, result: HostPtr) {
                let vectors = [vector(x, $format, n, incx, false)?, vector(y, $format, n, incy, false)?];
                dot(NAME, handle, vectors, $conjugates, (result, $format))
            })*
        }
    )*};
}

routines_of_one_format! {
    S: cublasSaxpy_v2 cublasScopy_v2 cublasSscal_v2 cublasSnrm2_v2 cublasSdot_v2 = false;
    D: cublasDaxpy_v2 cublasDcopy_v2 cublasDscal_v2 cublasDnrm2_v2 cublasDdot_v2 = false;
    C: cublasCaxpy_v2 cublasCcopy_v2 cublasCscal_v2 cublasScnrm2_v2 cublasCdotu_v2 = false cublasCdotc_v2 = true;
    Z: cublasZaxpy_v2 cublasZcopy_v2 cublasZscal_v2 cublasDznrm2_v2 cublasZdotu_v2 = false cublasZdotc_v2 = true;
}

exports! { code, NAME;
    fn cublasDotEx(
        handle: usize, n: i32, x: DevicePtr, x_type: u32, incx: i32, y: DevicePtr, y_type: u32, incy: i32,
        result: HostPtr, result_type: u32, _execution_type: u32,
    ) {
        let x = vector(x, format(x_type.into())?, n, incx, false)?;
        let y = vector(y, format(y_type.into())?, n, incy, false)?;
        dot(NAME, handle, [x, y], false, (result, format(result_type.into())?))
    }
}
