//! cuFFT on one device, without callbacks.

use std::ffi::CStr;

use margay_abi::{DevicePtr, HostPtr, Pod, Stream};
use margay_cpu_maths::{self as maths, Direction, Format, Number};

use crate::device::{self, Array, allocated};
use crate::error::{Error, Result, require};
use crate::handles::Handles;
use crate::{caller, format, version_part};

/// The release whose interface this follows.
const VERSION: [i32; 3] = [12, 0, 0];

const INVALID_TYPE: Error = Error::Code(3);
const INVALID_SIZE: Error = Error::Code(8);

const SINGLE: Format = Format::F32;
const DOUBLE: Format = Format::F64;
const R2C: [Format; 2] = [SINGLE, SINGLE.complex()];
const C2R: [Format; 2] = [SINGLE.complex(), SINGLE];
const C2C: [Format; 2] = [SINGLE.complex(); 2];
const D2Z: [Format; 2] = [DOUBLE, DOUBLE.complex()];
const Z2D: [Format; 2] = [DOUBLE.complex(), DOUBLE];
const Z2Z: [Format; 2] = [DOUBLE.complex(); 2];

static PLANS: Handles<Plan> = Handles::new();

/// The `cufftResult` of an error.
fn code(error: Error) -> u32 {
    match error {
        Error::Handle => 1,
        Error::Invalid => 4,
        Error::NoDevice => 5,
        Error::Execution => 6,
        Error::Unsupported(_) => 16,
        Error::Code(code) => code,
    }
}

/// The formats of a `cufftType`'s input and output.
fn formats(kind: u32) -> Result<[Format; 2]> {
    let all = [
        (0x2a, R2C),
        (0x2c, C2R),
        (0x29, C2C),
        (0x6a, D2Z),
        (0x6c, Z2D),
        (0x69, Z2Z),
    ];
    (all.into_iter()
        .find_map(|(its, formats)| (its == kind).then_some(formats)))
    .ok_or(INVALID_TYPE)
}

#[derive(Clone, Default)]
struct Plan {
    stream: Stream,
    transform: Option<Transform>,
}

/// The advanced layout of an input or output.
#[derive(Clone)]
struct Embedding {
    sizes: Vec<i64>,
    stride: i64,
    distance: i64,
}

#[derive(Clone)]
struct Transform {
    sizes: Vec<usize>,
    batch: usize,
    formats: [Format; 2],
    embeddings: Option<[Embedding; 2]>,
}

/// A caller's sizes, stride and distance, in either width of integer.
type Described<T> = (HostPtr, T, T);

impl Transform {
    fn new(
        sizes: &[i64],
        batch: i64,
        formats: [Format; 2],
        embeddings: Option<[Embedding; 2]>,
    ) -> Result<Self> {
        let positive = |size: &i64| {
            usize::try_from(*size)
                .ok()
                .filter(|&size| size > 0)
                .ok_or(INVALID_SIZE)
        };
        let [input, output] = formats;
        if input.real() != output.real() || !(input.is_complex() || output.is_complex()) {
            return Err(INVALID_TYPE);
        }
        let transform = Self {
            sizes: sizes.iter().map(positive).collect::<Result<_>>()?,
            batch: positive(&batch)?,
            formats,
            embeddings,
        };
        transform.arrays([0, 0]).map_err(|_| INVALID_SIZE)?;
        Ok(transform)
    }

    fn many<T: Pod + Into<i64>>(
        rank: i32,
        sizes: HostPtr,
        sides: [Described<T>; 2],
        formats: [Format; 2],
        batch: T,
    ) -> Result<Self> {
        let rank = usize::try_from(rank)
            .ok()
            .filter(|rank| (1..=3).contains(rank))
            .ok_or(INVALID_SIZE)?;
        let list = |pointer| {
            Ok::<Vec<i64>, Error>(
                caller::slice::<T>(pointer, rank)?
                    .iter()
                    .map(|&size| size.into())
                    .collect(),
            )
        };
        let embedding = |(sizes, stride, distance): Described<T>| {
            let (stride, distance) = (stride.into(), distance.into());
            require(stride > 0 && distance >= 0)?;
            list(sizes).map(|sizes| Embedding {
                sizes,
                stride,
                distance,
            })
        };
        let embeddings = match sides {
            [input, output] if !input.0.is_null() && !output.0.is_null() => {
                Some([embedding(input)?, embedding(output)?])
            }
            _ => None,
        };
        Self::new(&list(sizes)?, batch.into(), formats, embeddings)
    }

    /// The input and the output at these addresses.
    fn arrays(&self, starts: [DevicePtr; 2]) -> Result<[Array; 2]> {
        let last = self.sizes.len() - 1;
        let half = self.sizes[last] / 2 + 1;
        let side = |side: usize| {
            let (format, mut lens) = (self.formats[side], self.sizes.clone());
            if !self.formats[1 - side].is_complex() {
                lens[last] = half;
            }
            let mut room = lens.clone();
            // In place, each real line leaves room for its spectrum.
            if !format.is_complex() && starts[0] == starts[1] {
                room[last] = 2 * half;
            }
            let embedding = self.embeddings.as_ref().map(|both| &both[side]);
            let (mut axes, mut stride) = (Vec::new(), embedding.map_or(1, |it| it.stride));
            for (axis, &len) in lens.iter().enumerate().rev() {
                axes.push((len, stride));
                let room = match embedding {
                    // The first size places nothing.
                    Some(_) if axis == 0 => Some(1),
                    Some(it) => Some(it.sizes[axis]).filter(|&room| room > 0),
                    None => i64::try_from(room[axis]).ok(),
                };
                stride = room
                    .and_then(|room| stride.checked_mul(room))
                    .ok_or(INVALID_SIZE)?;
            }
            axes.push((self.batch, embedding.map_or(stride, |it| it.distance)));
            axes.reverse();
            Array::new(starts[side], format, &axes)
        };
        Ok([side(0)?, side(1)?])
    }

    fn compute(&self, mut values: Vec<Number>, direction: Direction) -> Option<Vec<Number>> {
        let (&last, outer) = self.sizes.split_last()?;
        let [from_complex, to_complex] = self.formats.map(Format::is_complex);
        if to_complex {
            maths::transform(&mut values, last, 1, direction)?;
        }
        if !from_complex {
            maths::halve_spectrum(&mut values, last);
        }
        let mut stride = if from_complex && to_complex {
            last
        } else {
            last / 2 + 1
        };
        for &len in outer.iter().rev() {
            maths::transform(&mut values, len, stride, direction)?;
            stride *= len;
        }
        if !to_complex {
            values = maths::complete_spectrum(&values, last)?;
            maths::transform(&mut values, last, 1, direction)?;
        }
        Some(values)
    }
}

fn index(plan: i32) -> usize {
    plan.try_into().unwrap_or(0)
}

fn create(plan: HostPtr, transform: Option<Transform>) -> Result {
    require(!plan.is_null())?;
    device::current()?;
    let handle = PLANS.add(Plan {
        stream: Stream::NULL,
        transform,
    });
    caller::write(plan, i32::try_from(handle).map_err(|_| Error::Execution)?)
}

fn make(plan: i32, transform: Transform, work_size: HostPtr) -> Result {
    let is_new = PLANS.with(index(plan), |plan| {
        plan.transform
            .is_none()
            .then(|| plan.transform = Some(transform))
    })?;
    is_new.ok_or(Error::Handle)?;
    // No transform here needs a work area.
    if work_size.is_null() {
        Ok(())
    } else {
        caller::write(work_size, 0_usize)
    }
}

fn execute(
    name: &'static CStr,
    plan: i32,
    formats: Option<[Format; 2]>,
    starts: [DevicePtr; 2],
    direction: i32,
) -> Result {
    let Plan { stream, transform } = PLANS.get(index(plan))?;
    let transform = transform.ok_or(Error::Handle)?;
    require(formats.is_none_or(|formats| formats == transform.formats))?;
    let direction = match (transform.formats.map(Format::is_complex), direction) {
        ([false, _], _) | ([true, true], -1) => Direction::Forward,
        ([_, false], _) | ([true, true], 1) => Direction::Inverse,
        _ => return Err(Error::Invalid),
    };
    let (device, [input, output]) = (device::current()?, transform.arrays(starts)?);
    input.check(device, false)?;
    output.check(device, true)?;
    device.submit(name, stream, move |memory| {
        let values = allocated(transform.compute(input.load(memory)?, direction))?;
        output.store(memory, &values)
    })
}

fn basic(sizes: &[i32], kind: u32, batch: i32) -> Result<Transform> {
    let sizes: Vec<_> = sizes.iter().map(|&size| size.into()).collect();
    Transform::new(&sizes, batch.into(), formats(kind)?, None)
}

exports! { code, NAME;
    fn cufftGetVersion(version: HostPtr) {
        caller::write(version, VERSION[0] * 1000 + VERSION[1] * 100 + VERSION[2])
    }
    fn cufftGetProperty(part: u32, value: HostPtr) {
        version_part(VERSION, part, value)
    }
    fn cufftCreate(plan: HostPtr) {
        create(plan, None)
    }
    fn cufftDestroy(plan: i32) {
        PLANS.remove(index(plan))
    }
    fn cufftSetStream(plan: i32, stream: Stream) {
        PLANS.with(index(plan), |plan| plan.stream = stream)
    }
    fn cufftSetAutoAllocation(plan: i32, _allocates: i32) {
        PLANS.with(index(plan), |_| ())
    }
    fn cufftSetWorkArea(plan: i32, _area: DevicePtr) {
        PLANS.with(index(plan), |_| ())
    }
    fn cufftGetSize(plan: i32, work_size: HostPtr) {
        PLANS.with(index(plan), |_| caller::write(work_size, 0_usize))?
    }

    fn cufftPlan1d(plan: HostPtr, x: i32, kind: u32, batch: i32) {
        create(plan, Some(basic(&[x], kind, batch)?))
    }
    fn cufftPlan2d(plan: HostPtr, x: i32, y: i32, kind: u32) {
        create(plan, Some(basic(&[x, y], kind, 1)?))
    }
    fn cufftPlan3d(plan: HostPtr, x: i32, y: i32, z: i32, kind: u32) {
        create(plan, Some(basic(&[x, y, z], kind, 1)?))
    }
    fn cufftPlanMany(
        plan: HostPtr, rank: i32, sizes: HostPtr, in_sizes: HostPtr, in_stride: i32, in_distance: i32,
        out_sizes: HostPtr, out_stride: i32, out_distance: i32, kind: u32, batch: i32,
    ) {
        let sides = [(in_sizes, in_stride, in_distance), (out_sizes, out_stride, out_distance)];
        create(plan, Some(Transform::many(rank, sizes, sides, formats(kind)?, batch)?))
    }
    fn cufftMakePlan1d(plan: i32, x: i32, kind: u32, batch: i32, work_size: HostPtr) {
        make(plan, basic(&[x], kind, batch)?, work_size)
    }
    fn cufftMakePlan2d(plan: i32, x: i32, y: i32, kind: u32, work_size: HostPtr) {
        make(plan, basic(&[x, y], kind, 1)?, work_size)
    }
    fn cufftMakePlan3d(plan: i32, x: i32, y: i32, z: i32, kind: u32, work_size: HostPtr) {
        make(plan, basic(&[x, y, z], kind, 1)?, work_size)
    }
    fn cufftMakePlanMany(
        plan: i32, rank: i32, sizes: HostPtr, in_sizes: HostPtr, in_stride: i32, in_distance: i32,
        out_sizes: HostPtr, out_stride: i32, out_distance: i32, kind: u32, batch: i32, work_size: HostPtr,
    ) {
        let sides = [(in_sizes, in_stride, in_distance), (out_sizes, out_stride, out_distance)];
        make(plan, Transform::many(rank, sizes, sides, formats(kind)?, batch)?, work_size)
    }
    fn cufftMakePlanMany64(
        plan: i32, rank: i32, sizes: HostPtr, in_sizes: HostPtr, in_stride: i64, in_distance: i64,
        out_sizes: HostPtr, out_stride: i64, out_distance: i64, kind: u32, batch: i64, work_size: HostPtr,
    ) {
        let sides = [(in_sizes, in_stride, in_distance), (out_sizes, out_stride, out_distance)];
        make(plan, Transform::many(rank, sizes, sides, formats(kind)?, batch)?, work_size)
    }
    fn cufftXtMakePlanMany(
        plan: i32, rank: i32, sizes: HostPtr, in_sizes: HostPtr, in_stride: i64, in_distance: i64, in_type: u32,
        out_sizes: HostPtr, out_stride: i64, out_distance: i64, out_type: u32,
        batch: i64, work_size: HostPtr, _execution_type: u32,
    ) {
        let sides = [(in_sizes, in_stride, in_distance), (out_sizes, out_stride, out_distance)];
        let formats = [format(in_type.into())?, format(out_type.into())?];
        make(plan, Transform::many(rank, sizes, sides, formats, batch)?, work_size)
    }

    fn cufftExecC2C(plan: i32, input: DevicePtr, output: DevicePtr, direction: i32) {
        execute(NAME, plan, Some(C2C), [input, output], direction)
    }
    fn cufftExecZ2Z(plan: i32, input: DevicePtr, output: DevicePtr, direction: i32) {
        execute(NAME, plan, Some(Z2Z), [input, output], direction)
    }
    fn cufftExecR2C(plan: i32, input: DevicePtr, output: DevicePtr) {
        execute(NAME, plan, Some(R2C), [input, output], 0)
    }
    fn cufftExecC2R(plan: i32, input: DevicePtr, output: DevicePtr) {
        execute(NAME, plan, Some(C2R), [input, output], 0)
    }
    fn cufftExecD2Z(plan: i32, input: DevicePtr, output: DevicePtr) {
        execute(NAME, plan, Some(D2Z), [input, output], 0)
    }
    fn cufftExecZ2D(plan: i32, input: DevicePtr, output: DevicePtr) {
        execute(NAME, plan, Some(Z2D), [input, output], 0)
    }
    fn cufftXtExec(plan: i32, input: DevicePtr, output: DevicePtr, direction: i32) {
        execute(NAME, plan, None, [input, output], direction)
    }
}
