//! cuBLASLt: `cublasLtMatmul` with a bias and an activation, by one algorithm.

mod descriptors;

use bytemuck::{Pod, Zeroable};
use margay_abi::{DevicePtr, HostPtr, Stream};
use margay_cpu_maths::{Activation, Format};

use self::descriptors::{LAYOUT, MATMUL, PREFERENCE, SAME_TYPE, layout, matmul};
use crate::blas::product::{Batch, Operand, Operation, Product, Scalar, scale_format};
use crate::blas::{VERSION, VERSION_NUMBER, code};
use crate::error::{Error, Result, require, size};
use crate::{caller, device, format, version_part};

/// A handle holds nothing, and one of cuBLAS's may stand in for it. So any but null is taken.
fn check_handle(handle: usize) -> Result {
    (handle != 0).then_some(()).ok_or(Error::Handle)
}

/// A `cublasLtMatmulHeuristicResult_t`. All zeros is the one algorithm, which needs no workspace.
#[repr(transparent)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Choice([u64; 12]);

/// What a layout descriptor says.
struct Shape {
    format: Format,
    axes: [(usize, i64); 2],
    count: usize,
    batch: Batch,
    operation: Operation,
}

impl Shape {
    fn new(descriptor: HostPtr, operation: Operation) -> Result<Self> {
        let descriptor = LAYOUT.open(descriptor)?;
        let value = |attribute| descriptor.value(attribute);
        let (rows, columns) = (size(value(layout::ROWS)?)?, size(value(layout::COLS)?)?);
        let leading = value(layout::LD)?.cast_signed();
        let (axes, contiguous) = match value(layout::ORDER)? {
            0 => ([(rows, 1), (columns, leading)], rows),
            1 => ([(rows, leading), (columns, 1)], columns),
            _ => return Err(Error::Unsupported("tiled orders")),
        };
        require(size(leading)? >= contiguous)?;
        let count = i32::try_from(value(layout::BATCH_COUNT)?).map_err(|_| Error::Invalid)?;
        Ok(Self {
            format: format(value(layout::TYPE)?)?,
            axes,
            count: size(count)?,
            batch: Batch::Strided(value(layout::STRIDED_BATCH_OFFSET)?.cast_signed()),
            operation,
        })
    }

    fn sizes(&self) -> [usize; 2] {
        self.operation.apply(self.axes.map(|(len, _)| len))
    }

    fn at(&self, start: DevicePtr) -> Result<Operand> {
        Operand::new(start, self.format, self.axes, self.operation, self.batch)
    }
}

/// All that the descriptors say of a product, checked.
struct Problem {
    shapes: [Shape; 4],
    sizes: [usize; 3],
    scale: Format,
    scalars_on_device: bool,
    bias: Option<Operand>,
    activation: Option<Activation>,
}

impl Problem {
    fn new(operation: HostPtr, [a, b, c, d]: [HostPtr; 4]) -> Result<Self> {
        let operation = MATMUL.open(operation)?;
        let value = |attribute| operation.value(attribute);
        scale_format(value(matmul::COMPUTE_TYPE)?)?;
        let a = Shape::new(a, Operation::new(value(matmul::TRANSA)?)?)?;
        let b = Shape::new(b, Operation::new(value(matmul::TRANSB)?)?)?;
        let (c, d) = (
            Shape::new(c, Operation::Plain)?,
            Shape::new(d, Operation::Plain)?,
        );
        let ([m, k], [_, n]) = (a.sizes(), b.sizes());
        require(b.sizes() == [k, n] && c.sizes() == [m, n] && d.sizes() == [m, n])?;
        require([&a, &b, &c].iter().all(|each| each.count == d.count))?;

        const BIAS: u64 = 4;
        let epilogue = value(matmul::EPILOGUE)?;
        let activation = match epilogue {
            1 => None,
            _ if d.format.is_complex() => return Err(Error::Unsupported("complex epilogues")),
            BIAS => None,
            _ if epilogue & !BIAS == 2 => Some(Activation::Relu),
            _ if epilogue & !BIAS == 32 => Some(Activation::Gelu),
            _ => return Err(Error::Unsupported("epilogues but a bias, ReLU and GELU")),
        };
        let bias = || {
            let format = match value(matmul::BIAS_DATA_TYPE)? {
                SAME_TYPE => d.format,
                data_type => format(data_type)?,
            };
            let batch = Batch::Strided(value(matmul::BIAS_BATCH_STRIDE)?.cast_signed());
            Operand::column(value(matmul::BIAS_POINTER)?, format, m, 1, batch)
        };
        Ok(Self {
            sizes: [m, n, k],
            scale: format(value(matmul::SCALE_TYPE)?)?,
            scalars_on_device: match value(matmul::POINTER_MODE)? {
                mode @ (0 | 1) => mode == 1,
                _ => return Err(Error::Unsupported("vectors of factors")),
            },
            bias: (epilogue & BIAS != 0).then(bias).transpose()?,
            activation,
            shapes: [a, b, c, d],
        })
    }
}

fn layout_values(data_type: u32, rows: u64, columns: u64, leading: i64) -> [(u32, u64); 4] {
    [
        (layout::TYPE, data_type.into()),
        (layout::ROWS, rows),
        (layout::COLS, columns),
        (layout::LD, leading.cast_unsigned()),
    ]
}

fn matmul_values(compute_type: u32, scale_type: u32) -> [(u32, u64); 2] {
    [
        (matmul::COMPUTE_TYPE, compute_type.into()),
        (matmul::SCALE_TYPE, scale_type.into()),
    ]
}

macro_rules! descriptor_functions {
    ($($kind:ident($($param:ident: $type:ty),*) = $values:expr => $create:ident $init:ident $destroy:ident $set:ident $get:ident;)*) => {$(
        exports! { code, NAME;
            fn $create(descriptor: HostPtr, $($param: $type),*) {
                $kind.create(descriptor, &$values)
            }
            fn $init(place: HostPtr, room: usize, $($param: $type),*) {
                $kind.initialize(place, room, &$values)
            }
            fn $destroy(descriptor: HostPtr) {
                $kind.destroy(descriptor)
            }
            fn $set(descriptor: HostPtr, attribute: u32, buffer: HostPtr, len: usize) {
                $kind.open(descriptor)?.set(attribute, buffer, len)
            }
            fn $get(descriptor: HostPtr, attribute: u32, buffer: HostPtr, len: usize, written: HostPtr) {
                $kind.open(descriptor)?.get(attribute, buffer, len, written)
            }
        }
    )*};
}

descriptor_functions! {
    LAYOUT(data_type: u32, rows: u64, columns: u64, leading: i64) = layout_values(data_type, rows, columns, leading)
        => cublasLtMatrixLayoutCreate cublasLtMatrixLayoutInit_internal cublasLtMatrixLayoutDestroy
        cublasLtMatrixLayoutSetAttribute cublasLtMatrixLayoutGetAttribute;
    MATMUL(compute_type: u32, scale_type: u32) = matmul_values(compute_type, scale_type)
        => cublasLtMatmulDescCreate cublasLtMatmulDescInit_internal cublasLtMatmulDescDestroy
        cublasLtMatmulDescSetAttribute cublasLtMatmulDescGetAttribute;
    PREFERENCE() = []
        => cublasLtMatmulPreferenceCreate cublasLtMatmulPreferenceInit_internal cublasLtMatmulPreferenceDestroy
        cublasLtMatmulPreferenceSetAttribute cublasLtMatmulPreferenceGetAttribute;
}

exports! { code, NAME;
    fn cublasLtCreate(handle: HostPtr) {
        device::current()?;
        caller::write(handle, HostPtr::new(NAME.as_ptr()))
    }
    fn cublasLtDestroy(handle: usize) {
        check_handle(handle)
    }
    fn cublasLtGetProperty(part: u32, value: HostPtr) {
        version_part(VERSION, part, value)
    }
    fn cublasLtMatmulAlgoGetHeuristic(
        handle: usize, operation: HostPtr, a: HostPtr, b: HostPtr, c: HostPtr, d: HostPtr,
        preference: HostPtr, room: i32, choices: HostPtr, count: HostPtr,
    ) {
        check_handle(handle)?;
        PREFERENCE.open(preference)?;
        require(room > 0)?;
        Problem::new(operation, [a, b, c, d])?;
        caller::write(choices, Choice::zeroed())?;
        caller::write(count, 1_i32)
    }
    fn cublasLtMatmulAlgoCheck(
        handle: usize, operation: HostPtr, a: HostPtr, b: HostPtr, c: HostPtr, d: HostPtr,
        _algorithm: HostPtr, choice: HostPtr,
    ) {
        check_handle(handle)?;
        Problem::new(operation, [a, b, c, d])?;
        caller::write(choice, Choice::zeroed())
    }
    fn cublasLtMatmul(
        handle: usize, operation: HostPtr, alpha: HostPtr, a: DevicePtr, a_layout: HostPtr,
        b: DevicePtr, b_layout: HostPtr, beta: HostPtr, c: DevicePtr, c_layout: HostPtr,
        d: DevicePtr, d_layout: HostPtr, _algorithm: HostPtr, _workspace: DevicePtr, _workspace_len: usize,
        stream: Stream,
    ) {
        check_handle(handle)?;
        let problem = Problem::new(operation, [a_layout, b_layout, c_layout, d_layout])?;
        let [a_shape, b_shape, c_shape, d_shape] = &problem.shapes;
        let scalar = |pointer| Scalar::new(pointer, problem.scale, problem.scalars_on_device);
        let product = Product {
            sizes: problem.sizes,
            count: d_shape.count,
            alpha: scalar(alpha)?,
            a: a_shape.at(a)?,
            b: b_shape.at(b)?,
            beta: scalar(beta)?,
            c: c_shape.at(c)?,
            bias: problem.bias,
            activation: problem.activation,
            d: d_shape.at(d)?,
        };
        product.submit(NAME, stream)
    }
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtGetVersion() -> usize {
    VERSION_NUMBER.unsigned_abs() as usize
}
