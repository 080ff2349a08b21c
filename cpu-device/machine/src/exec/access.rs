//! Loads and stores for a whole gang.
//!
//! Where the lanes' addresses lie within one region, that range is checked once and the data moves
//! a chunk at a time. Otherwise each lane is checked alone, which also finds the lane at fault.

use std::marker::PhantomData;

use bytemuck::Pod;

use super::footprint::Footprint;
use super::lanewise::write_linear;
use super::mask::{Active, CHUNK, Chunk, LANES, set_bits};
use super::memory::{Intent, classify};
use super::register::{Lane, Linear, Reader, Register};
use super::simd::{Host, Simd, Vectorized};
use super::{Context, Outcome, Trap};
use crate::code::{Action, Op};
use crate::types::{Class, Space, Type, low};

/// How an op turns the value of its address register into addresses.
#[derive(Clone, Copy)]
struct Access {
    space: Space,
    offset: u64,
    /// The bytes that each lane touches.
    size: u64,
    /// What each address must be a multiple of: a power of two.
    align: u64,
}

/// The host's pointer for each active lane, checked for one [`Access`].
trait Places: Copy {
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
        self.lane_by_lane(cx, op, transfer)
    }

    #[inline(never)]
    fn lane_by_lane<T: Transfer>(&self, cx: &mut Context<'_>, op: &Op, transfer: &T) -> Outcome {
        let register = cx.register(op.head[1]);
        for lane in cx.active.mask.lanes() {
            let at = (self.space, self.address(register, register.get(lane)));
            let place = cx
                .memory
                .locate(lane, at, (self.size, self.align), T::INTENT);
            let place = place.map_err(|violation| Trap::new(lane, violation))?;
            // SAFETY: `locate` checked this lane's bytes.
            unsafe { transfer.one(cx, op, lane, place) };
        }
        Ok(())
    }
}

/// What an op does with memory once its addresses are checked. Input 0 is the address.
trait Transfer: Send + Sync + 'static {
    const INTENT: Intent;

    /// # Safety
    ///
    /// `place` must be valid for the op's size and intent.
    unsafe fn one(&self, cx: &Context<'_>, op: &Op, lane: usize, place: *mut u8);

    /// # Safety
    ///
    /// Each active lane's place must be valid for the op's size and intent.
    unsafe fn all<H: Host>(&self, cx: &Context<'_>, op: &Op, places: impl Places);
}

struct Checked<T>(Access, T);

impl<T: Transfer> Vectorized for Checked<T> {
    #[inline(always)]
    fn run<H: Host>(&self, cx: &mut Context<'_>, op: &Op) -> Outcome {
        self.0.transfer::<H, T>(cx, op, &self.1)
    }
}

/// Loads an `M` and extends it to the lane type `R`.
struct Load<M, R>(PhantomData<(M, R)>);

impl<M: Pod + Send + Sync, R: Lane + From<M>> Transfer for Load<M, R> {
    const INTENT: Intent = Intent::Read;

    #[inline(always)]
    unsafe fn one(&self, cx: &Context<'_>, op: &Op, lane: usize, place: *mut u8) {
        // SAFETY: the caller's promise.
        let value = unsafe { place.cast::<M>().read_unaligned() };
        cx.register(op.head[0])
            .update()
            .set_lane(lane, R::from(value));
    }

    #[inline(always)]
    unsafe fn all<H: Host>(&self, cx: &Context<'_>, op: &Op, places: impl Places) {
        let (register, active) = (cx.register(op.head[0]), &cx.active);
        // SAFETY: only active lanes' places are read. In a whole chunk with a step of one element,
        // those are the eight elements from its first lane's place on.
        let read = |place: *mut u8| R::from(unsafe { place.cast::<M>().read_unaligned() });
        if places.is_single() {
            return write_linear::<R>(
                cx,
                op,
                Linear::uniform(read(places.at(active.first)).bits()),
            );
        }
        let output = if cx.may_clobber(op) {
            register.overwrite()
        } else {
            register.update()
        };
        let single = |lane| output.set_lane(lane, read(places.at(lane)));
        match places.step() {
            Some(0) if H::TUNED => active.visit::<H>(
                #[inline(always)]
                |chunk| output.set_chunk(chunk, [read(places.in_chunk(chunk, 0)); CHUNK]),
                single,
            ),
            Some(step) if H::TUNED && step == size_of::<M>().cast_signed() => active.visit::<H>(
                #[inline(always)]
                |chunk| {
                    places.prefetch::<H, M>(chunk.first());
                    let (start, mut values) = (places.in_chunk(chunk, 0), [R::default(); CHUNK]);
                    for (n, value) in values.iter_mut().enumerate() {
                        *value = read(start.wrapping_add(n * size_of::<M>()));
                    }
                    output.set_chunk(chunk, values);
                },
                single,
            ),
            _ => for_each_place::<H>(
                active,
                places,
                #[inline(always)]
                |lane, place| output.set_lane(lane, read(place)),
            ),
        }
    }
}

/// Visits the active lanes, without a test for each where a whole chunk is active.
#[inline(always)]
fn for_each_place<H: Host>(active: &Active, places: impl Places, visit: impl Fn(usize, *mut u8)) {
    for (chunk, lanes) in active.chunks() {
        if H::TUNED && lanes == u8::MAX {
            for n in 0..CHUNK {
                visit(chunk.first() + n, places.in_chunk(chunk, n));
            }
        } else {
            for n in set_bits(lanes.into()) {
                visit(chunk.first() + n, places.in_chunk(chunk, n));
            }
        }
    }
}

/// Stores the low bytes of input 1, of lane type `R`, as an `M`.
struct Store<M, R>(PhantomData<(M, R)>);

impl<M: Pod, R: Lane> Store<M, R> {
    #[inline(always)]
    fn narrow(value: R) -> M {
        bytemuck::pod_read_unaligned(&bytemuck::bytes_of(&value)[..size_of::<M>()])
    }
}

impl<M: Pod + Send + Sync, R: Lane> Transfer for Store<M, R> {
    const INTENT: Intent = Intent::Write;

    #[inline(always)]
    unsafe fn one(&self, cx: &Context<'_>, op: &Op, lane: usize, place: *mut u8) {
        let value = cx.register(op.head[2]).read().lane(lane);
        // SAFETY: the caller's promise.
        unsafe { place.cast::<M>().write_unaligned(Self::narrow(value)) }
    }

    #[inline(always)]
    unsafe fn all<H: Host>(&self, cx: &Context<'_>, op: &Op, places: impl Places) {
        let (values, active): (Reader<'_, R>, _) = (cx.register(op.head[2]).read(), &cx.active);
        // SAFETY: as for loads.
        let write = |place: *mut u8, value| unsafe {
            place.cast::<M>().write_unaligned(Self::narrow(value))
        };
        if !H::TUNED || places.step() != Some(size_of::<M>().cast_signed()) {
            return for_each_place::<H>(
                active,
                places,
                #[inline(always)]
                |lane, place| write(place, values.lane(lane)),
            );
        }
        active.visit::<H>(
            #[inline(always)]
            |chunk| {
                places.prefetch::<H, M>(chunk.first());
                let start = places.in_chunk(chunk, 0);
                for (n, &value) in values.chunk(chunk).iter().enumerate() {
                    write(start.wrapping_add(n * size_of::<M>()), value);
                }
            },
            |lane| write(places.at(lane), values.lane(lane)),
        );
    }
}

/// One lane's checked, aligned place for an atomic operation.
struct Cell {
    place: *mut u8,
    size: u64,
}

impl Cell {
    /// Replaces the value by `change` of it, as one step, and returns what it was.
    #[inline(always)]
    fn update(&self, contended: bool, change: impl Fn(u64) -> u64) -> u64 {
        use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, Ordering::SeqCst};
        macro_rules! update {
            ($atomic:ty, $narrow:expr) => {{
                // SAFETY: the place is writable, and aligned to its size, which is this type's.
                let cell = unsafe { <$atomic>::from_ptr(self.place.cast()) };
                let mut old = cell.load(SeqCst);
                loop {
                    let new = $narrow(change(old.into()));
                    if !contended {
                        cell.store(new, std::sync::atomic::Ordering::Relaxed);
                    } else if new != old
                        && let Err(found) = cell.compare_exchange_weak(old, new, SeqCst, SeqCst)
                    {
                        old = found;
                        continue;
                    }
                    return old.into();
                }
            }};
        }
        match self.size {
            2 => update!(AtomicU16, |bits: u64| (bits & 0xffff) as u16),
            4 => update!(AtomicU32, low),
            _ => update!(AtomicU64, u64::from),
        }
    }
}

/// Replaces a value by a function of it and of inputs 1 and 2, and outputs the old one.
struct Atomic<F> {
    change: F,
    size: u64,
    /// Whether other cores can reach the memory. A block's shared memory has only one.
    contended: bool,
}

impl<F: Fn(u64, u64, u64) -> u64 + Send + Sync + 'static> Transfer for Atomic<F> {
    const INTENT: Intent = Intent::Write;

    #[inline(always)]
    unsafe fn one(&self, cx: &Context<'_>, op: &Op, lane: usize, place: *mut u8) {
        let [output, _, b, c] = cx.head(op);
        let (b, c) = (b.get(lane), c.get(lane));
        let cell = Cell {
            place,
            size: self.size,
        };
        output.put(
            lane,
            cell.update(self.contended, |old| (self.change)(old, b, c)),
        );
    }

    #[inline(always)]
    unsafe fn all<H: Host>(&self, cx: &Context<'_>, op: &Op, places: impl Places) {
        if !places.is_single() {
            for lane in cx.active.mask.lanes() {
                // SAFETY: the lane is active.
                unsafe { self.one(cx, op, lane, places.at(lane)) };
            }
            return;
        }
        // All lanes' changes to one place are a single update, so cores fight over it less.
        let [output, _, b, c] = cx.head(op);
        let spare = 64 - 8 * self.size;
        let step = |old, lane| (self.change)(old, b.get(lane), c.get(lane)) << spare >> spare;
        let cell = Cell {
            place: places.at(cx.active.first),
            size: self.size,
        };
        let mut value = cell.update(self.contended, |old| cx.active.mask.lanes().fold(old, step));
        for lane in cx.active.mask.lanes() {
            let next = step(value, lane);
            output.put(lane, value);
            value = next;
        }
    }
}

impl Access {
    fn of(space: Space, offset: u64, ty: Type, align: u32) -> Self {
        Self {
            space,
            offset,
            size: ty.bytes().into(),
            align: align.max(ty.bytes()).into(),
        }
    }
}

/// Where a load, a store or an atomic goes: its address register plus an offset, in a space.
pub type Displacement = (Space, u64);

/// Loads a `ty`, extended to its class, from an address that is a multiple of `align`.
pub fn load(simd: Simd, (space, offset): Displacement, ty: Type, align: u32) -> Action {
    let access = Access::of(space, offset, ty, align);
    match (ty.bytes(), ty.is_signed()) {
        (1, false) => simd.compile(Checked(access, Load::<u8, u32>(PhantomData))),
        (1, true) => simd.compile(Checked(access, Load::<i8, i32>(PhantomData))),
        (2, false) => simd.compile(Checked(access, Load::<u16, u32>(PhantomData))),
        (2, true) => simd.compile(Checked(access, Load::<i16, i32>(PhantomData))),
        (4, _) => simd.compile(Checked(access, Load::<u32, u32>(PhantomData))),
        _ => simd.compile(Checked(access, Load::<u64, u64>(PhantomData))),
    }
}

/// Stores input 1 as a `ty`, at an address that is a multiple of `align`.
pub fn store(simd: Simd, (space, offset): Displacement, ty: Type, align: u32) -> Action {
    let access = Access::of(space, offset, ty, align);
    match ty.bytes() {
        1 => simd.compile(Checked(access, Store::<u8, u32>(PhantomData))),
        2 => simd.compile(Checked(access, Store::<u16, u32>(PhantomData))),
        4 => simd.compile(Checked(access, Store::<u32, u32>(PhantomData))),
        _ => simd.compile(Checked(access, Store::<u64, u64>(PhantomData))),
    }
}

/// Atomically replaces a `ty` of two or more bytes by `change(old, input 1, input 2)`.
pub fn atomic(
    (space, offset): Displacement,
    ty: Type,
    change: impl Fn(u64, u64, u64) -> u64 + Send + Sync + 'static,
) -> Action {
    assert!(ty.bytes() >= 2);
    let access = Access::of(space, offset, ty, 1);
    let atomic = Atomic {
        change,
        size: access.size,
        contended: space != Space::Shared,
    };
    super::simd::portable(Checked(access, atomic))
}
