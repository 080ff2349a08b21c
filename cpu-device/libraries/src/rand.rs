//! cuRAND's host API, for its default generator and the unscrambled Sobol ones.

use std::ffi::CStr;
use std::sync::Arc;

use margay_abi::{HostPtr, Stream};
use margay_cpu_maths::Format;
use margay_cpu_maths::random::{self, Distribution, Engine, Sobol, Xorwow};
use parking_lot::Mutex;

use crate::error::{Error, Result, require};
use crate::handles::Handles;
use crate::{caller, device, version_part};

/// The release whose interface this follows.
const VERSION: [i32; 3] = [10, 4, 0];

const TYPE_ERROR: Error = Error::Code(103);
const LENGTH_NOT_MULTIPLE: Error = Error::Code(105);

static GENERATORS: Handles<Generator> = Handles::new();

/// The `curandStatus_t` of an error. "Architecture mismatch" is its nearest to "not supported".
fn code(error: Error) -> u32 {
    match error {
        Error::Handle => 101,
        Error::Invalid => 104,
        Error::Execution => 201,
        Error::NoDevice => 203,
        Error::Unsupported(_) => 204,
        Error::Code(code) => code,
    }
}

#[derive(Clone, Copy)]
enum Kind {
    Xorwow { seed: u64 },
    Sobol { is_wide: bool, dimensions: usize },
}

#[derive(Clone)]
struct Generator {
    kind: Kind,
    offset: u64,
    is_on_host: bool,
    stream: Stream,
    /// Made on first use. It advances in the stream's order, so each launch of a graph draws anew.
    engine: Arc<Mutex<Option<Box<dyn Engine>>>>,
}

impl Generator {
    fn fill(&self, distribution: Distribution, bytes: &mut [u8]) {
        let offset = self.offset;
        let start = || -> Box<dyn Engine> {
            match self.kind {
                Kind::Xorwow { seed } => Box::new(Xorwow::new(seed, offset)),
                Kind::Sobol {
                    is_wide,
                    dimensions,
                } => Box::new(Sobol {
                    is_wide,
                    dimensions,
                    offset,
                }),
            }
        };
        self.engine
            .lock()
            .get_or_insert_with(start)
            .fill(distribution, bytes);
    }
}

fn create(handle: HostPtr, kind: u32, is_on_host: bool) -> Result {
    let kind = match kind {
        100 | 101 => Kind::Xorwow { seed: 0 },
        200 | 201 | 203 => Kind::Sobol {
            is_wide: kind == 203,
            dimensions: 1,
        },
        121 | 141 | 142 | 161 | 202 | 204 => {
            return Err(Error::Unsupported(
                "generators but XORWOW, SOBOL32 and SOBOL64",
            ));
        }
        _ => return Err(TYPE_ERROR),
    };
    require(!handle.is_null())?;
    let (stream, engine) = (Stream::NULL, Arc::default());
    caller::write(
        handle,
        GENERATORS.add(Generator {
            kind,
            offset: 0,
            is_on_host,
            stream,
            engine,
        }),
    )
}

/// Changes a setting, which starts the sequence again.
fn configure(handle: usize, change: impl FnOnce(&mut Generator) -> Result) -> Result {
    GENERATORS.with(handle, |generator| {
        change(generator).map(|()| generator.engine = Arc::default())
    })?
}

/// Generates `count` values of `size` bytes.
fn generate(
    name: &'static CStr,
    handle: usize,
    output: HostPtr,
    count: usize,
    size: usize,
    distribution: Distribution,
) -> Result {
    let generator = GENERATORS.get(handle)?;
    let multiple = match (generator.kind, distribution) {
        (Kind::Xorwow { .. }, Distribution::Bits) if size != 4 => return Err(TYPE_ERROR),
        (Kind::Sobol { is_wide, .. }, Distribution::Bits) if is_wide != (size == 8) => {
            return Err(TYPE_ERROR);
        }
        (Kind::Sobol { .. }, Distribution::Normal { .. }) => {
            return Err(Error::Unsupported("quasirandom generators"));
        }
        (Kind::Sobol { dimensions, .. }, _) => dimensions,
        (_, Distribution::Normal { .. }) => 2,
        _ => 1,
    };
    if !count.is_multiple_of(multiple) {
        return Err(LENGTH_NOT_MULTIPLE);
    }
    let len = count.checked_mul(size).ok_or(Error::Invalid)?;
    if len == 0 {
        return Ok(());
    }
    if generator.is_on_host {
        return caller::bytes_mut(output, len).map(|bytes| generator.fill(distribution, bytes));
    }
    let device = device::current()?;
    device.check(output.address(), len, true)?;
    device.submit(name, generator.stream, move |memory| {
        (memory.bytes_mut(output.address(), len)).map(|bytes| generator.fill(distribution, bytes))
    })
}

fn normal(format: Format, mean: f64, deviation: f64, exponentiate: bool) -> Distribution {
    Distribution::Normal {
        format,
        mean,
        deviation,
        exponentiate,
    }
}

/// Checks a `curandDirectionVectorSet_t`. The scrambled set follows the plain one.
fn check_set(set: u32, plain: u32) -> Result {
    match set.checked_sub(plain) {
        Some(1) => Err(Error::Unsupported("scrambled direction vectors")),
        _ => require(set == plain),
    }
}

exports! { code, NAME;
    fn curandGetVersion(version: HostPtr) {
        caller::write(version, VERSION[0] * 1000 + VERSION[1] * 100 + VERSION[2])
    }
    fn curandGetProperty(part: u32, value: HostPtr) {
        version_part(VERSION, part, value)
    }
    fn curandCreateGenerator(handle: HostPtr, kind: u32) {
        create(handle, kind, false)
    }
    fn curandCreateGeneratorHost(handle: HostPtr, kind: u32) {
        create(handle, kind, true)
    }
    fn curandDestroyGenerator(handle: usize) {
        GENERATORS.remove(handle)
    }
    fn curandSetStream(handle: usize, stream: Stream) {
        GENERATORS.with(handle, |generator| generator.stream = stream)
    }
    fn curandSetPseudoRandomGeneratorSeed(handle: usize, seed: u64) {
        configure(handle, |generator| match &mut generator.kind {
            Kind::Xorwow { seed: own } => {
                *own = seed;
                Ok(())
            }
            Kind::Sobol { .. } => Err(TYPE_ERROR),
        })
    }
    fn curandSetQuasiRandomGeneratorDimensions(handle: usize, count: u32) {
        configure(handle, |generator| match &mut generator.kind {
            Kind::Sobol { dimensions, .. } => {
                require((1..=random::DIMENSIONS).contains(&(count as usize))).map(|()| *dimensions = count as usize)
            }
            Kind::Xorwow { .. } => Err(TYPE_ERROR),
        })
    }
    fn curandSetGeneratorOffset(handle: usize, offset: u64) {
        configure(handle, |generator| {
            generator.offset = offset;
            Ok(())
        })
    }
    fn curandSetGeneratorOrdering(handle: usize, ordering: u32) {
        configure(handle, |generator| match (generator.kind, ordering) {
            // The best and the dynamic orderings are the implementation's to choose.
            (Kind::Xorwow { .. }, 100 | 101 | 103 | 104) | (Kind::Sobol { .. }, 201) => Ok(()),
            (Kind::Xorwow { .. }, 102) => Err(Error::Unsupported("the seeded ordering")),
            _ => Err(Error::Invalid),
        })
    }
    fn curandGenerateSeeds(handle: usize) {
        // It only brings forward what the first use does.
        GENERATORS.with(handle, |_| ())
    }
    fn curandGenerate(handle: usize, output: HostPtr, count: usize) {
        generate(NAME, handle, output, count, 4, Distribution::Bits)
    }
    fn curandGenerateLongLong(handle: usize, output: HostPtr, count: usize) {
        generate(NAME, handle, output, count, 8, Distribution::Bits)
    }
    fn curandGenerateUniform(handle: usize, output: HostPtr, count: usize) {
        generate(NAME, handle, output, count, 4, Distribution::Uniform(Format::F32))
    }
    fn curandGenerateUniformDouble(handle: usize, output: HostPtr, count: usize) {
        generate(NAME, handle, output, count, 8, Distribution::Uniform(Format::F64))
    }
    fn curandGenerateNormal(handle: usize, output: HostPtr, count: usize, mean: f32, deviation: f32) {
        generate(NAME, handle, output, count, 4, normal(Format::F32, mean.into(), deviation.into(), false))
    }
    fn curandGenerateNormalDouble(handle: usize, output: HostPtr, count: usize, mean: f64, deviation: f64) {
        generate(NAME, handle, output, count, 8, normal(Format::F64, mean, deviation, false))
    }
    fn curandGenerateLogNormal(handle: usize, output: HostPtr, count: usize, mean: f32, deviation: f32) {
        generate(NAME, handle, output, count, 4, normal(Format::F32, mean.into(), deviation.into(), true))
    }
    fn curandGenerateLogNormalDouble(handle: usize, output: HostPtr, count: usize, mean: f64, deviation: f64) {
        generate(NAME, handle, output, count, 8, normal(Format::F64, mean, deviation, true))
    }
    fn curandGetDirectionVectors32(vectors: HostPtr, set: u32) {
        check_set(set, 101)?;
        caller::write(vectors, HostPtr::new(random::DIRECTIONS_32.as_ptr()))
    }
    fn curandGetDirectionVectors64(vectors: HostPtr, set: u32) {
        check_set(set, 103)?;
        caller::write(vectors, HostPtr::new(random::DIRECTIONS_64.as_ptr()))
    }
}
