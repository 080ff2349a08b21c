//! Turns the addresses in a register into checked pointers.
//!
//! Where the lanes' addresses lie within one region, that range is checked once. Otherwise each
//! warp or lane is checked alone, which also finds the lane at fault.

use crate::code::Op;
use crate::exec::footprint::Footprint;
use crate::exec::mask::{Active, CHUNK, Chunk, LANES, WARP, set_bits};
use crate::exec::memory::{Intent, classify};
use crate::exec::register::{Linear, Register};
use crate::exec::simd::{Host, Portable, Vectorized};
use crate::exec::{Context, Outcome, Trap};
use crate::types::{Class, Space, low};

/// How an op turns the value of its address register into addresses.
#[derive(Clone, Copy)]
pub struct Access {
    pub space: Space,
    pub offset: u64,
    /// The bytes that each lane touches.
    pub size: u64,
    /// What each address must be a multiple of: a power of two.
    pub align: u64,
}

/// The host's pointer for each active lane, checked for one [`Access`].
pub trait Places: Copy {
    fn at(self, lane: usize) -> *mut u8;
    /// The place of a chunk's `n`th lane.
    #[inline(always)]
    fn in_chunk(self, chunk: Chunk, n: usize) -> *mut u8 {
        self.at(chunk.first() + n)
    }

    /// The distance from lane to lane within each wholly active chunk, if it is regular.
    fn step(self) -> Option<isize>;
    /// Whether all lanes have the same place.
    fn is_single(self) -> bool;
    /// Hints at what follows a lane's place, for an access to consecutive `M`s.
    #[inline(always)]
    fn prefetch<H: Host, M>(self, _lane: usize) {}
}

#[derive(Clone, Copy)]
struct Strided {
    origin: *mut u8,
    stride: isize,
}

impl Places for Strided {
    #[inline(always)]
    fn at(self, lane: usize) -> *mut u8 {
        self.origin
            .wrapping_offset(self.stride.wrapping_mul(lane.cast_signed()))
    }

    #[inline(always)]
    fn step(self) -> Option<isize> {
        Some(self.stride)
    }

    #[inline(always)]
    fn is_single(self) -> bool {
        self.stride == 0
    }

    /// The next gang will probably want the next stretch. The host's prefetcher loses track of a
    /// stream that is read in bursts.
    #[inline(always)]
    fn prefetch<H: Host, M>(self, lane: usize) {
        if (lane * size_of::<M>()).is_multiple_of(64) {
            H::prefetch(self.at(lane).wrapping_add(2 * LANES * size_of::<M>()));
        }
    }
}

#[derive(Clone, Copy)]
struct Scattered<'a> {
    anchor: *mut u8,
    footprint: &'a Footprint,
}

impl Places for Scattered<'_> {
    #[inline(always)]
    fn at(self, lane: usize) -> *mut u8 {
        self.anchor
            .wrapping_offset(self.footprint.offsets[lane % LANES] as isize)
    }

    #[inline(always)]
    fn in_chunk(self, chunk: Chunk, n: usize) -> *mut u8 {
        // SAFETY: a chunk lies within the gang.
        let offset = unsafe {
            *self
                .footprint
                .offsets
                .get_unchecked(chunk.first() + n % CHUNK)
        };
        self.anchor.wrapping_offset(offset as isize)
    }

    #[inline(always)]
    fn step(self) -> Option<isize> {
        self.footprint.step.map(|step| step as isize)
    }

    #[inline(always)]
    fn is_single(self) -> bool {
        self.footprint.any_bits == 0
    }
}

#[derive(Clone, Copy)]
struct Listed<'a>(&'a [*mut u8; LANES]);

impl Places for Listed<'_> {
    #[inline(always)]
    fn at(self, lane: usize) -> *mut u8 {
        self.0[lane % LANES]
    }

    fn step(self) -> Option<isize> {
        None
    }

    fn is_single(self) -> bool {
        false
    }
}

impl Access {
    #[inline(always)]
    fn address(&self, register: &Register, value: u64) -> u64 {
        let address = value.wrapping_add(self.offset);
        if register.class() == Class::Wide {
            address
        } else {
            low(address).into()
        }
    }

    /// The pointer for address `anchor`, if all from `lowest` to `highest` bytes past it is valid.
    #[inline(always)]
    fn check(
        &self,
        cx: &mut Context<'_>,
        anchor: u64,
        (lowest, highest): (isize, isize),
        intent: Intent,
    ) -> Option<*mut u8> {
        let start = anchor.checked_add_signed(lowest as i64)?;
        let len = highest.abs_diff(lowest) as u64 + self.size;
        Some(
            cx.memory
                .span(self.space, start, len, intent)?
                .wrapping_offset(-lowest),
        )
    }

    #[inline(always)]
    fn strided(
        &self,
        cx: &mut Context<'_>,
        (register, linear): (&Register, Linear),
        intent: Intent,
    ) -> Option<Strided> {
        let Active { first, last, .. } = cx.active;
        let stride = match register.class() {
            Class::Wide => i32::try_from(linear.stride.cast_signed()).ok()?,
            _ => low(linear.stride).cast_signed(),
        } as isize;
        let anchor = self.address(register, linear.at(first));
        if (anchor | linear.stride) & (self.align - 1) != 0 {
            return None;
        }
        if let (Space::Local, offset) = classify(self.space, anchor) {
            let origin = cx
                .memory
                .local_word(offset, self.size)
                .filter(|_| stride == 0)?;
            return Some(Strided { origin, stride: 8 });
        }
        let reach = stride * (last - first).cast_signed();
        let pointer = self.check(cx, anchor, (reach.min(0), reach.max(0)), intent)?;
        Some(Strided {
            origin: pointer.wrapping_offset(-stride * first.cast_signed()),
            stride,
        })
    }

    #[inline(always)]
    fn scattered<'a>(
        &self,
        cx: &mut Context<'_>,
        (register, footprint): (&Register, &'a Footprint),
        intent: Intent,
    ) -> Option<Scattered<'a>> {
        let anchor = self.address(register, footprint.anchor);
        if !footprint.compact || (anchor | u64::from(footprint.any_bits)) & (self.align - 1) != 0 {
            return None;
        }
        let bounds = (footprint.lowest as isize, footprint.highest as isize);
        Some(Scattered {
            anchor: self.check(cx, anchor, bounds, intent)?,
            footprint,
        })
    }

    /// Checks the active lanes' addresses, and moves their data.
    #[inline(always)]
    fn transfer<H: Host, T: Transfer>(
        &self,
        cx: &mut Context<'_>,
        op: &Op,
        transfer: &T,
    ) -> Outcome {
        let register = cx.register(op.head[1]);
        if let Some(linear) = register.linear(&cx.active) {
            if let Some(places) = self.strided(cx, (register, linear), T::INTENT) {
                // SAFETY: `strided` checked the active lanes' bytes.
                unsafe { transfer.all::<H>(cx, op, places) };
                return Ok(());
            }
        } else {
            let (mut footprint, current) = register.take_footprint();
            if !current || footprint.lanes != cx.active.mask {
                H::survey(&mut footprint, register, &cx.active);
                register.mark_surveyed();
            }
            let places = self.scattered(cx, (register, &footprint), T::INTENT);
            if let Some(places) = places {
                // SAFETY: `scattered` checked the bytes of the footprint's lanes, the active ones.
                unsafe { transfer.all::<H>(cx, op, places) };
            }
            let done = places.is_some();
            register.return_footprint(footprint);
            if done {
                return Ok(());
            }
        }
        self.transfer_listed(cx, op, transfer)
    }

    #[inline(never)]
    fn transfer_listed<T: Transfer>(&self, cx: &mut Context<'_>, op: &Op, transfer: &T) -> Outcome {
        let places = self.list(cx, cx.register(op.head[1]), T::INTENT)?;
        // SAFETY: `list` checked the active lanes' bytes.
        unsafe { transfer.all::<Portable>(cx, op, Listed(&places)) };
        Ok(())
    }

    /// The place of each active lane. Checks each warp as a whole, or failing that, each lane.
    #[inline(never)]
    pub fn list(
        &self,
        cx: &mut Context<'_>,
        register: &Register,
        intent: Intent,
    ) -> Outcome<[*mut u8; LANES]> {
        let mut places = [std::ptr::null_mut(); LANES];
        for (warp, lanes) in cx.active.mask.warps() {
            let (first, places) = (warp * WARP, &mut places.as_chunks_mut::<WARP>().0[warp]);
            let mut addresses = [0; WARP];
            if register.class() == Class::Wide {
                let values = &register.cells::<u64>()[first..][..WARP];
                for (address, value) in addresses.iter_mut().zip(values) {
                    *address = value.get().wrapping_add(self.offset);
                }
            } else {
                let values = &register.cells::<u32>()[first..][..WARP];
                for (address, value) in addresses.iter_mut().zip(values) {
                    *address = value.get().wrapping_add(low(self.offset)).into();
                }
            }
            let (mut lowest, mut highest, mut any_bits) = (u64::MAX, 0, 0);
            let mut include = |at: u64| {
                (lowest, highest, any_bits) = (at.min(lowest), at.max(highest), at | any_bits);
            };
            if lanes == u32::MAX {
                addresses.iter().for_each(|&at| include(at));
            } else {
                set_bits(lanes).for_each(|lane| include(addresses[lane % WARP]));
            }
            let len = (highest - lowest).saturating_add(self.size);
            if any_bits & (self.align - 1) == 0
                && let Some(start) = cx.memory.span(self.space, lowest, len, intent)
            {
                for (place, address) in places.iter_mut().zip(&addresses) {
                    *place =
                        start.wrapping_add(address.wrapping_sub(lowest).try_into().unwrap_or(0));
                }
                continue;
            }
            for lane in set_bits(lanes) {
                let place = cx.memory.locate(
                    first + lane,
                    (self.space, addresses[lane]),
                    (self.size, self.align),
                    intent,
                );
                places[lane] = place.map_err(|violation| Trap::new(first + lane, violation))?;
            }
        }
        Ok(places)
    }
}

/// What an op does with memory once its addresses are checked. Input 0 is the address.
pub trait Transfer: Send + Sync + 'static {
    const INTENT: Intent;

    /// # Safety
    ///
    /// Each active lane's place must be valid for the op's size and intent.
    unsafe fn all<H: Host>(&self, cx: &Context<'_>, op: &Op, places: impl Places);
}

pub struct Checked<T>(pub Access, pub T);

impl<T: Transfer> Vectorized for Checked<T> {
    #[inline(always)]
    fn run<H: Host>(&self, cx: &mut Context<'_>, op: &Op) -> Outcome {
        self.0.transfer::<H, T>(cx, op, &self.1)
    }
}
