//! Loads, stores and atomics for a whole gang. Where the addresses allow, data moves a chunk at a
//! time.

mod check;

use std::marker::PhantomData;

use bytemuck::Pod;

use self::check::{Access, Checked, Places, Transfer};
use super::Context;
use super::lanewise::write_linear;
use super::mask::{Active, CHUNK, LANES, set_bits};
use super::memory::Intent;
use super::register::{Lane, Linear, Reader};
use super::simd::{Host, Simd};
use crate::code::{Action, Op};
use crate::types::{Space, Type, low};

/// Loads an `M` and extends it to the lane type `R`.
struct Load<M, R>(PhantomData<(M, R)>);

impl<M: Pod + Send + Sync, R: Lane + From<M>> Transfer for Load<M, R> {
    const INTENT: Intent = Intent::Read;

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
    unsafe fn all<H: Host>(&self, cx: &Context<'_>, op: &Op, places: impl Places) {
        let [output, _, b, c] = cx.head(op);
        if !places.is_single() {
            for lane in cx.active.mask.lanes() {
                let (b, c, cell) = (
                    b.get(lane),
                    c.get(lane),
                    Cell {
                        place: places.at(lane),
                        size: self.size,
                    },
                );
                output.put(
                    lane,
                    cell.update(self.contended, |old| (self.change)(old, b, c)),
                );
            }
            return;
        }
        // All lanes' changes to one place are a single update, so cores fight over it less.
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

/// Copies `N` bytes in each lane, from global address input 1 to shared address input 0.
pub fn copy_to_shared<const N: usize>([to, from]: [u64; 2]) -> Action {
    let of = |space, offset| Access {
        space,
        offset,
        size: N as u64,
        align: N as u64,
    };
    let (to, from) = (of(Space::Shared, to), of(Space::Global, from));
    Action::new(move |cx, op| {
        let [_, targets, sources, _] = cx.head(op);
        let sources = from.list(cx, sources, Intent::Read)?;
        let targets = to.list(cx, targets, Intent::Write)?;
        for lane in cx.active.mask.lanes().map(|lane| lane % LANES) {
            // SAFETY: `list` checked `N` bytes at both places of each active lane.
            unsafe { targets[lane].copy_from(sources[lane], N) };
        }
        Ok(())
    })
}
