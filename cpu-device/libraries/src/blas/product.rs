//! The one routine behind every matrix product: `D = f(alpha A B + beta C + bias)`, in batches.

use std::ffi::CStr;

use margay_abi::{DevicePtr, HostPtr, Stream};
use margay_cpu_maths::{self as maths, Activation, Format, Number};

use crate::caller;
use crate::device::{self, Array, Device, Memory, Outcome, allocated};
use crate::error::{Error, Result, require};

/// A factor. One in host memory is read by the call, and one in device memory by the stream.
#[derive(Clone)]
pub enum Scalar {
    Known(Number),
    OnDevice(Array),
}

impl Scalar {
    pub fn new(pointer: HostPtr, format: Format, is_on_device: bool) -> Result<Self> {
        if !is_on_device {
            return Ok(Self::Known(
                format.load(caller::slice(pointer, format.size())?),
            ));
        }
        let array = Array::new(pointer.address(), format, &[])?;
        array.check(device::current()?, false)?;
        Ok(Self::OnDevice(array))
    }

    pub fn value(&self, memory: &mut Memory) -> Outcome<Number> {
        match self {
            Self::Known(value) => Ok(*value),
            Self::OnDevice(array) => Ok(array.load(memory)?[0]),
        }
    }

    fn is_known_nonzero(&self) -> bool {
        matches!(self, Self::Known(value) if *value != Number::ZERO)
    }
}

/// A `cublasOperation_t`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Plain,
    Transposed,
    Adjoint,
}

impl Operation {
    pub fn new(number: u64) -> Result<Self> {
        let all = [Self::Plain, Self::Transposed, Self::Adjoint];
        (all.into_iter()
            .zip(0..)
            .find_map(|(each, its)| (its == number).then_some(each)))
        .ok_or(Error::Invalid)
    }

    /// Swaps rows and columns, unless it is plain.
    pub fn apply<T>(self, [rows, columns]: [T; 2]) -> [T; 2] {
        match self {
            Self::Plain => [rows, columns],
            _ => [columns, rows],
        }
    }
}

/// Where the matrices of a batch are.
#[derive(Clone, Copy)]
pub enum Batch {
    /// This many values apart.
    Strided(i64),
    /// At the addresses in a device array, which takes the place of the first matrix.
    Listed,
}

/// The matrices of a batch, as a product sees them.
#[derive(Clone)]
pub struct Operand {
    first: Array,
    conjugates: bool,
    batch: Batch,
}

impl Operand {
    /// From the length and stride of the stored matrix's rows, then of its columns.
    pub fn new(
        start: DevicePtr,
        format: Format,
        axes: [(usize, i64); 2],
        operation: Operation,
        batch: Batch,
    ) -> Result<Self> {
        let [rows, columns] = operation.apply(axes);
        Ok(Self {
            first: Array::new(start, format, &[columns, rows])?,
            conjugates: operation == Operation::Adjoint,
            batch,
        })
    }

    /// One vector, as a column.
    pub fn column(
        start: DevicePtr,
        format: Format,
        len: usize,
        stride: i64,
        batch: Batch,
    ) -> Result<Self> {
        Self::new(
            start,
            format,
            [(len, stride), (1, 0)],
            Operation::Plain,
            batch,
        )
    }

    fn format(&self) -> Format {
        self.first.layout.format()
    }

    fn strided(&self, index: usize, stride: i64) -> Option<Array> {
        let step = stride.checked_mul(i64::try_from(self.format().size()).ok()?)?;
        let offset = step.checked_mul(i64::try_from(index).ok()?)?;
        Some(self.first.at(self.first.start.checked_add_signed(offset)?))
    }

    fn check(&self, device: &Device, count: usize, writes: bool) -> Result {
        match self.batch {
            Batch::Listed => device.check(self.first.start, count * size_of::<DevicePtr>(), false),
            Batch::Strided(stride) => [0, count - 1].into_iter().try_for_each(|index| {
                self.strided(index, stride)
                    .ok_or(Error::Invalid)?
                    .check(device, writes)
            }),
        }
    }

    fn member(&self, index: usize, memory: &mut Memory) -> Outcome<Array> {
        let stray = margay_abi::Status::ILLEGAL_ADDRESS;
        match self.batch {
            Batch::Strided(stride) => self.strided(index, stride).ok_or(stray),
            Batch::Listed => {
                let entry = self
                    .first
                    .start
                    .checked_add((index * size_of::<DevicePtr>()) as u64);
                let bytes = memory.bytes(entry.ok_or(stray)?, size_of::<DevicePtr>())?;
                Ok(self.first.at(bytemuck::pod_read_unaligned(bytes)))
            }
        }
    }

    fn load(&self, index: usize, memory: &mut Memory) -> Outcome<Vec<Number>> {
        let mut values = self.member(index, memory)?.load(memory)?;
        if self.conjugates {
            maths::conjugate(&mut values);
        }
        Ok(values)
    }
}

/// A batch of products. The operands' shapes must be those that `sizes` gives.
pub struct Product {
    /// The rows and columns of the result, and the inner size.
    pub sizes: [usize; 3],
    pub count: usize,
    pub alpha: Scalar,
    pub a: Operand,
    pub b: Operand,
    pub beta: Scalar,
    pub c: Operand,
    pub bias: Option<Operand>,
    pub activation: Option<Activation>,
    pub d: Operand,
}

impl Product {
    pub fn submit(self, name: &'static CStr, stream: Stream) -> Result {
        let device = device::current()?;
        let [m, n, k] = self.sizes;
        if m == 0 || n == 0 || self.count == 0 {
            return Ok(());
        }
        let is_complex = self.d.format().is_complex();
        require(
            [&self.a, &self.b, &self.c]
                .iter()
                .all(|each| each.format().is_complex() == is_complex),
        )?;
        // What a zero multiplies is never read, and need not exist.
        let factors = (k > 0 && self.alpha.is_known_nonzero()).then_some([&self.a, &self.b]);
        let addend = self.beta.is_known_nonzero().then_some(&self.c);
        for input in factors
            .into_iter()
            .flatten()
            .chain(addend)
            .chain(&self.bias)
        {
            input.check(device, self.count, false)?;
        }
        self.d.check(device, self.count, true)?;
        device.submit(name, stream, move |memory| {
            let (alpha, beta) = (self.alpha.value(memory)?, self.beta.value(memory)?);
            (0..self.count).try_for_each(|index| self.compute(index, alpha, beta, memory))
        })
    }

    fn compute(&self, index: usize, alpha: Number, beta: Number, memory: &mut Memory) -> Outcome {
        let [m, n, k] = self.sizes;
        let mut d = allocated(if alpha == Number::ZERO || k == 0 {
            maths::zeros(m * n)
        } else {
            let (a, b) = (self.a.load(index, memory)?, self.b.load(index, memory)?);
            maths::product(self.sizes, &a, &b, self.d.format().is_complex())
        })?;
        let c = (beta != Number::ZERO)
            .then(|| self.c.load(index, memory))
            .transpose()?;
        maths::scale_and_add(alpha, &mut d, beta, c.as_deref());
        if let Some(bias) = &self.bias {
            maths::add_to_columns(&mut d, &bias.load(index, memory)?);
        }
        if let Some(activation) = self.activation {
            activation.apply(&mut d);
        }
        self.d.member(index, memory)?.store(memory, &d)
    }
}

/// The format of the factors for a `cublasComputeType_t`, if the matrices are real.
pub fn scale_format(compute_type: u64) -> Result<Format> {
    match compute_type {
        64 | 65 => Ok(Format::F16),
        68 | 69 | 74 | 75 | 77 | 78 => Ok(Format::F32),
        70 | 71 | 79 => Ok(Format::F64),
        72 | 73 => Err(Error::Unsupported("integer arithmetic")),
        // Callers from before CUDA 11 pass a data type.
        _ => crate::format(compute_type)
            .map(Format::real)
            .map_err(|_| Error::Invalid),
    }
}
