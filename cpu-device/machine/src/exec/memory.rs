//! The state spaces, and the bounds check that every access passes.
//!
//! Kernels race with one another and with the host by design, so device memory is reached only
//! through raw pointers, by value. A racing read yields some bytes that were there; nothing that
//! is read is trusted.

use std::sync::Arc;

use super::Violation;
use super::grid::Grid;
use super::mask::LANES;
use crate::texture::{Image, Texture};
use crate::types::{Space, low};
use crate::{FaultKind, Region};

/// Where the spaces without addresses of their own appear among generic addresses. Each window is
/// 4 GiB long, and above every address that a process can have.
pub const SHARED_WINDOW: u64 = 0x7f01 << 48;
pub const LOCAL_WINDOW: u64 = 0x7f02 << 48;
pub const PARAMETER_WINDOW: u64 = 0x7f03 << 48;
/// A function's address is this plus its index.
pub const FUNCTION_WINDOW: u64 = 0x7f04 << 48;

/// The window that a generic address would be in.
#[inline(always)]
pub fn window(address: u64) -> u64 {
    address & !0xffff_ffff
}

/// One 8-byte word of local memory for each lane. With the lanes interleaved like this, a gang's
/// accesses to one variable are adjacent.
pub type Row = [u64; LANES];

/// The driver's recent answers to one worker, good for one launch.
#[derive(Default)]
pub struct Recent {
    regions: [Region; 16],
    known: usize,
    textures: Vec<(u64, Arc<Texture>)>,
    surface: Option<(u64, Image)>,
}

impl Recent {
    const TEXTURES: usize = 16;

    pub fn forget(&mut self) {
        (self.known, self.surface) = (0, None);
        self.textures.clear();
    }
}

/// The memory that a gang can reach.
pub struct Memory<'a> {
    pub grid: &'a Grid<'a>,
    pub(super) recent: &'a mut Recent,
    /// The block's shared memory, from address 0. Its length covers [`Grid::shared`].
    pub(super) shared: &'a mut [u128],
    /// The local memory of the current frame and its callers.
    pub(super) local: &'a mut [Row],
}

/// Whether an access changes memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Intent {
    Read,
    Write,
}

/// The space and the address in it that an address in `space` stands for.
#[inline(always)]
pub fn classify(space: Space, address: u64) -> (Space, u64) {
    let offset = u64::from(low(address));
    match (space, window(address)) {
        (Space::Shared, _) | (Space::Generic, SHARED_WINDOW) => (Space::Shared, offset),
        (Space::Local, _) | (Space::Generic, LOCAL_WINDOW) => (Space::Local, offset),
        (Space::Generic, PARAMETER_WINDOW) => (Space::Param, offset),
        _ => (Space::Global, address),
    }
}

#[inline(always)]
fn covers(region: &Region, address: u64, len: u64) -> bool {
    let offset = address.wrapping_sub(region.start);
    offset < region.len && len <= region.len - offset
}

impl Memory<'_> {
    /// The host's pointer to `len` bytes, if they are all valid, in one piece and not local.
    #[inline(always)]
    pub fn span(
        &mut self,
        space: Space,
        address: u64,
        len: u64,
        intent: Intent,
    ) -> Option<*mut u8> {
        match classify(space, address) {
            (Space::Shared, offset) => covers(&self.grid.shared, offset, len).then(|| {
                self.shared
                    .as_mut_ptr()
                    .cast::<u8>()
                    .wrapping_add(low(offset) as usize)
            }),
            (Space::Global, _) => {
                let recent = &self.recent.regions;
                let mut known = recent[..self.recent.known.min(recent.len())].iter();
                let region = match known.find(|region| covers(region, address, len)) {
                    Some(&region) => region,
                    None => self.look_up(address, len)?,
                };
                let pointer = std::ptr::with_exposed_provenance_mut(address.try_into().ok()?);
                (region.writable || intent == Intent::Read).then_some(pointer)
            }
            (Space::Param, offset) if intent == Intent::Read => {
                let rest = self.grid.launch.parameters.get(low(offset) as usize..)?;
                (len <= rest.len() as u64).then_some(rest.as_ptr().cast_mut())
            }
            _ => None,
        }
    }

    #[inline(never)]
    fn look_up(&mut self, address: u64, len: u64) -> Option<Region> {
        let workspace = Some(self.grid.workspace()).filter(|own| covers(own, address, len));
        let region = workspace.or_else(|| self.grid.environment.region(address))?;
        if !covers(&region, address, len) {
            return None;
        }
        let Recent { regions, known, .. } = self.recent;
        regions[*known % regions.len()] = region;
        *known += 1;
        Some(region)
    }

    /// The pointer to lane 0's bytes at a local address, if `len` of them lie in one valid word.
    /// Each further lane's are 8 bytes on.
    #[inline(always)]
    pub fn local_word(&mut self, address: u64, len: u64) -> Option<*mut u8> {
        let (row, within) = (low(address) as usize / 8, low(address) as usize % 8);
        let row = self
            .local
            .get_mut(row)
            .filter(|_| within as u64 + len <= 8)?;
        Some(row.as_mut_ptr().cast::<u8>().wrapping_add(within))
    }

    /// The pointer to one lane's `len` bytes, whose address must be a multiple of `align`.
    #[inline]
    pub fn locate(
        &mut self,
        lane: usize,
        (space, address): (Space, u64),
        (len, align): (u64, u64),
        intent: Intent,
    ) -> Result<*mut u8, Violation> {
        if address & (align - 1) != 0 {
            return Err((FaultKind::MisalignedAddress, Some(address)));
        }
        let pointer = match classify(space, address) {
            (Space::Local, offset) => self
                .local_word(offset, len)
                .map(|word| word.wrapping_add(lane % LANES * 8)),
            _ => self.span(space, address, len, intent),
        };
        pointer.ok_or((FaultKind::IllegalAddress, Some(address)))
    }

    /// One lane's aligned value.
    pub fn read<T: bytemuck::Pod>(
        &mut self,
        lane: usize,
        at: (Space, u64),
    ) -> Result<T, Violation> {
        let size = size_of::<T>() as u64;
        let pointer = self.locate(lane, at, (size, size), Intent::Read)?;
        // SAFETY: `locate` checked these bytes, and any bytes are a `T`.
        Ok(unsafe { pointer.cast::<T>().read_unaligned() })
    }

    /// Stores one lane's aligned value.
    pub fn write<T: bytemuck::Pod>(
        &mut self,
        lane: usize,
        at: (Space, u64),
        value: T,
    ) -> Result<(), Violation> {
        let size = size_of::<T>() as u64;
        let pointer = self.locate(lane, at, (size, size), Intent::Write)?;
        // SAFETY: `locate` checked that these bytes are writable.
        unsafe { pointer.cast::<T>().write_unaligned(value) };
        Ok(())
    }

    /// The surface object with this handle.
    pub fn surface(&mut self, handle: u64) -> Option<Image> {
        if self.recent.surface.is_none_or(|(known, _)| known != handle) {
            self.recent.surface = Some((handle, self.grid.environment.surface(handle)?));
        }
        self.recent.surface.map(|(_, image)| image)
    }

    /// The texture object with this handle.
    pub fn texture(&mut self, handle: u64) -> Result<&Texture, Violation> {
        let textures = &mut self.recent.textures;
        if let Some(position) = textures.iter().position(|&(known, _)| known == handle) {
            return Ok(&textures[position].1);
        }
        let texture = self.grid.environment.texture(handle);
        let texture = texture.ok_or((FaultKind::IllegalAddress, Some(handle)))?;
        textures.truncate(Recent::TEXTURES);
        textures.insert(0, (handle, texture));
        Ok(&textures[0].1)
    }
}
