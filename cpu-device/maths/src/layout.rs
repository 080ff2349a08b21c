//! How numbers lie in memory.

use half::{bf16, f16};

use crate::{Number, zeros};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Part {
    Half,
    Brain,
    Single,
    Double,
}

impl Part {
    const fn size(self) -> usize {
        match self {
            Self::Half | Self::Brain => 2,
            Self::Single => 4,
            Self::Double => 8,
        }
    }

    fn load(self, bytes: &[u8]) -> f64 {
        fn first<const N: usize>(bytes: &[u8]) -> [u8; N] {
            std::array::from_fn(|index| bytes[index])
        }
        match self {
            Self::Half => f16::from_le_bytes(first(bytes)).into(),
            Self::Brain => bf16::from_le_bytes(first(bytes)).into(),
            Self::Single => f32::from_le_bytes(first(bytes)).into(),
            Self::Double => f64::from_le_bytes(first(bytes)),
        }
    }

    #[expect(clippy::cast_possible_truncation, reason = "rounding is the purpose")]
    fn store(self, value: f64, bytes: &mut [u8]) {
        // The narrow formats are rounded from single precision, in which a GPU accumulates them.
        let (single, place) = (value as f32, &mut bytes[..self.size()]);
        match self {
            Self::Half => place.copy_from_slice(&f16::from_f32(single).to_le_bytes()),
            Self::Brain => place.copy_from_slice(&bf16::from_f32(single).to_le_bytes()),
            Self::Single => place.copy_from_slice(&single.to_le_bytes()),
            Self::Double => place.copy_from_slice(&value.to_le_bytes()),
        }
    }
}

/// A floating-point format, real or complex.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    part: Part,
    is_complex: bool,
}

impl Format {
    /// IEEE half precision.
    pub const F16: Self = Self::of(Part::Half);
    /// bfloat16.
    pub const BF16: Self = Self::of(Part::Brain);
    /// Single precision.
    pub const F32: Self = Self::of(Part::Single);
    /// Double precision.
    pub const F64: Self = Self::of(Part::Double);

    const fn of(part: Part) -> Self {
        Self {
            part,
            is_complex: false,
        }
    }

    /// The complex format of the same precision.
    pub const fn complex(self) -> Self {
        Self {
            is_complex: true,
            ..self
        }
    }

    /// The real format of the same precision.
    pub const fn real(self) -> Self {
        Self::of(self.part)
    }

    /// Whether a value has two parts.
    pub const fn is_complex(self) -> bool {
        self.is_complex
    }

    /// The bytes in one value.
    pub const fn size(self) -> usize {
        self.part.size() << self.is_complex as u8
    }

    /// The value that `bytes` begin with.
    pub fn load(self, bytes: &[u8]) -> Number {
        let imaginary = (self.is_complex).then(|| self.part.load(&bytes[self.part.size()..]));
        Number::new(self.part.load(bytes), imaginary.unwrap_or(0.0))
    }

    /// Writes a value at the start of `bytes`.
    pub fn store(self, value: Number, bytes: &mut [u8]) {
        self.part.store(value.re, bytes);
        if self.is_complex {
            self.part.store(value.im, &mut bytes[self.part.size()..]);
        }
    }
}

/// One dimension of an array.
#[derive(Clone, Copy, Debug)]
pub struct Axis {
    /// Its number of values.
    pub len: usize,
    /// The step between them, in values. As in BLAS, a negative one starts from the far end.
    pub stride: i64,
}

/// An array whose count of values and extent in bytes both fit in a `usize`.
#[derive(Clone, Debug)]
pub struct Layout {
    format: Format,
    axes: Vec<Axis>,
    count: usize,
    extent: usize,
}

impl Layout {
    /// The array with these axes, of which the last varies fastest in a dense copy.
    pub fn new(format: Format, axes: &[Axis]) -> Option<Self> {
        let count = (axes.iter()).try_fold(1_usize, |count, axis| count.checked_mul(axis.len))?;
        let last = axes.iter().try_fold(0_usize, |last, axis| {
            let step = usize::try_from(axis.stride.unsigned_abs()).ok()?;
            last.checked_add(step.checked_mul(axis.len.saturating_sub(1))?)
        })?;
        let extent = last.checked_add(1)?.checked_mul(format.size())?;
        Some(Self {
            format,
            axes: axes.to_vec(),
            count,
            extent: if count == 0 { 0 } else { extent },
        })
    }

    /// The format of its values.
    pub fn format(&self) -> Format {
        self.format
    }

    /// How many values it has.
    pub fn count(&self) -> usize {
        self.count
    }

    /// The bytes from its lowest value to the end of its highest.
    pub fn extent(&self) -> usize {
        self.extent
    }

    /// A dense copy of the array in `bytes`, if there is memory for it.
    pub fn load(&self, bytes: &[u8]) -> Option<Vec<Number>> {
        let mut values = zeros(self.count)?;
        self.visit(|index, offset| values[index] = self.format.load(&bytes[offset..]));
        Some(values)
    }

    /// Writes a dense copy back, and leaves the gaps between values alone.
    pub fn store(&self, values: &[Number], bytes: &mut [u8]) {
        self.visit(|index, offset| self.format.store(values[index], &mut bytes[offset..]));
    }

    /// Gives each value's index in a dense copy, and its offset in bytes.
    fn visit(&self, mut visitor: impl FnMut(usize, usize)) {
        let Some((inner, outer)) = self.axes.split_last().filter(|_| self.count > 0) else {
            return (0..self.count).for_each(|index| visitor(index, 0));
        };
        for line in 0..self.count / inner.len {
            let (mut rest, mut start) = (line, 0);
            for axis in outer.iter().rev() {
                start += axis.offset(rest % axis.len);
                rest /= axis.len;
            }
            for index in 0..inner.len {
                let offset = (start + inner.offset(index)) * self.format.size();
                visitor(line * inner.len + index, offset);
            }
        }
    }
}

impl Axis {
    #[expect(clippy::cast_possible_truncation, reason = "`Layout::new` checked it")]
    fn offset(&self, index: usize) -> usize {
        let steps = if self.stride < 0 {
            self.len - 1 - index
        } else {
            index
        };
        steps * self.stride.unsigned_abs() as usize
    }
}
