//! The description of a launch, and the checks that it must pass.

use std::fmt;
use std::sync::atomic::AtomicBool;

use crate::types::low;
use crate::{InvalidLaunch, Kernel, limits};

/// An extent or an index in three dimensions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Dim3 {
    /// The dimension that varies fastest.
    pub x: u32,
    /// The second dimension.
    pub y: u32,
    /// The third dimension.
    pub z: u32,
}

impl Dim3 {
    /// The extent or index (x, y, z).
    pub const fn new(x: u32, y: u32, z: u32) -> Self {
        Self { x, y, z }
    }

    /// The number of points in this extent, saturating.
    pub fn volume(self) -> u64 {
        (u64::from(self.x) * u64::from(self.y)).saturating_mul(self.z.into())
    }

    /// The index of the point at `position` in this extent, counting along x first.
    pub(crate) fn point(self, position: u64) -> Self {
        let (x, y) = (u64::from(self.x), u64::from(self.y));
        if position < x {
            return Self::new(low(position), 0, 0);
        }
        Self::new(
            low(position % x),
            low(position / x % y),
            low(position / x / y),
        )
    }

    pub(crate) fn axis(self, axis: usize) -> u32 {
        [self.x, self.y, self.z][axis]
    }

    fn fits(self, limit: Self) -> bool {
        self.volume() > 0 && self.x <= limit.x && self.y <= limit.y && self.z <= limit.z
    }
}

impl From<[u32; 3]> for Dim3 {
    fn from([x, y, z]: [u32; 3]) -> Self {
        Self { x, y, z }
    }
}

impl From<u32> for Dim3 {
    fn from(x: u32) -> Self {
        Self { x, y: 1, z: 1 }
    }
}

impl fmt::Display for Dim3 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "({},{},{})", self.x, self.y, self.z)
    }
}

/// The shape of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    /// Blocks in the grid.
    pub grid: Dim3,
    /// Threads in a block.
    pub block: Dim3,
    /// Shared memory of each block, beyond the kernel's static amount.
    pub dynamic_shared_bytes: u32,
    /// Whether the grid may synchronize as a whole. The machine supplies the workspace.
    pub cooperative: bool,
}

impl Geometry {
    /// An ordinary launch without dynamic shared memory.
    pub fn new(grid: impl Into<Dim3>, block: impl Into<Dim3>) -> Self {
        Self {
            grid: grid.into(),
            block: block.into(),
            dynamic_shared_bytes: 0,
            cooperative: false,
        }
    }
}

/// One run of a kernel.
#[derive(Clone, Copy, Debug)]
pub struct Launch<'a> {
    /// Its shape.
    pub geometry: Geometry,
    /// The arguments, laid out as [`Kernel::parameters`] says.
    pub parameters: &'a [u8],
    /// The stack of each thread, beyond [`Kernel::local_bytes`]; only recursion uses it.
    pub stack_bytes: u32,
    /// Set it from any thread to end the kernel promptly, even an endless one.
    pub cancel: &'a AtomicBool,
}

impl Kernel {
    /// Checks a shape against the limits of the device and of this kernel, as a launch does.
    pub fn check(&self, geometry: &Geometry) -> Result<(), InvalidLaunch> {
        let Geometry { grid, block, .. } = *geometry;
        if !grid.fits(limits::MAX_GRID) {
            return Err(InvalidLaunch::Grid(grid));
        }
        if !block.fits(limits::MAX_BLOCK)
            || block.volume() > self.max_threads_per_block.into()
            || self
                .required_block
                .is_some_and(|required| required != block)
        {
            return Err(InvalidLaunch::Block(block));
        }
        let shared = u64::from(self.static_shared_bytes) + u64::from(geometry.dynamic_shared_bytes);
        if shared > limits::MAX_SHARED_BYTES_OPT_IN.into() {
            return Err(InvalidLaunch::SharedMemory(shared));
        }
        if geometry.cooperative {
            let (blocks, limit) = (grid.volume(), self.resident_blocks(geometry));
            if blocks > limit {
                return Err(InvalidLaunch::CooperativeTooLarge { blocks, limit });
            }
        }
        Ok(())
    }

    /// How many blocks of a valid shape the whole device holds at once.
    pub(crate) fn resident_blocks(&self, geometry: &Geometry) -> u64 {
        let Dim3 { x, y, z } = geometry.block;
        let shared = self.static_shared_bytes + geometry.dynamic_shared_bytes;
        u64::from(limits::resident_blocks(x * y * z, shared) * limits::multiprocessors())
    }
}
