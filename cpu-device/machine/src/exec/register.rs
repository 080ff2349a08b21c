//! A register of a gang: one value for each lane, stored as compactly as its pattern allows.
//!
//! Most integer work in a kernel is on values that are the same in every lane or that rise
//! evenly from lane to lane. Those are kept as two numbers and cost one scalar operation.
//!
//! An op's output may be one of its inputs, so all access is by value through shared references,
//! as with [`Cell`].

use std::cell::{Cell, UnsafeCell};
use std::marker::PhantomData;

use bytemuck::Pod;

use super::footprint::Footprint;
use super::mask::{Active, CHUNK, Chunk, LANES, Mask, WARP};
use crate::types::{Class, low};

/// A type as which lanes are read and written: 4 or 8 bytes, or none for an absent operand.
pub trait Lane: Pod + Default + Send + Sync {
    const PRESENT: bool = true;
    fn from_bits(bits: u64) -> Self;
    fn bits(self) -> u64;
    /// `self` where `choice` is all ones, `other` where it is zero.
    fn blend(self, other: Self, choice: i32) -> Self;
}

macro_rules! lanes {
    ($($lane:ty: $raw:ty, $narrow:expr;)*) => {$(
        impl Lane for $lane {
            #[inline(always)]
            fn from_bits(bits: u64) -> Self {
                bytemuck::cast($narrow(bits))
            }

            #[inline(always)]
            fn bits(self) -> u64 {
                bytemuck::cast::<_, $raw>(self).into()
            }

            #[inline(always)]
            fn blend(self, other: Self, choice: i32) -> Self {
                let choice = $narrow(i64::from(choice).cast_unsigned());
                let [a, b] = [self, other].map(bytemuck::cast::<_, $raw>);
                bytemuck::cast(a & choice | b & !choice)
            }
        }
    )*};
}
lanes! {
    u32: u32, low;
    i32: u32, low;
    f32: u32, low;
    u64: u64, u64::from;
    i64: u64, u64::from;
    f64: u64, u64::from;
}

impl Lane for () {
    const PRESENT: bool = false;
    fn from_bits(_: u64) {}
    fn bits(self) -> u64 {
        0
    }
    fn blend(self, (): Self, _: i32) {}
}

/// For each set of a chunk's lanes, all ones in those lanes.
static CHOICES: [[i32; CHUNK]; 256] = {
    let mut table = [[0; CHUNK]; 256];
    let mut entry = 0;
    while entry < 256 * CHUNK {
        let (set, lane) = (entry / CHUNK, entry % CHUNK);
        table[set][lane] = if set >> lane & 1 == 1 { -1 } else { 0 };
        entry += 1;
    }
    table
};

/// `chosen` in the given lanes of a chunk, and `other` in the rest.
#[inline(always)]
pub fn blend<T: Lane>(lanes: u8, chosen: [T; CHUNK], mut other: [T; CHUNK]) -> [T; CHUNK] {
    let choice = CHOICES[usize::from(lanes)];
    for lane in 0..CHUNK {
        other[lane] = chosen[lane].blend(other[lane], choice[lane]);
    }
    other
}

/// The values `base + stride * lane`, wrapping at the register's width.
#[derive(Clone, Copy, Debug, Default)]
pub struct Linear {
    pub base: u64,
    pub stride: u64,
}

impl Linear {
    #[inline(always)]
    pub fn uniform(base: u64) -> Self {
        Self { base, stride: 0 }
    }

    #[inline(always)]
    pub fn at(self, lane: usize) -> u64 {
        self.base
            .wrapping_add(self.stride.wrapping_mul(lane as u64))
    }

    #[inline(always)]
    pub fn plus(self, other: Self) -> Self {
        let stride = self.stride.wrapping_add(other.stride);
        Self {
            base: self.base.wrapping_add(other.base),
            stride,
        }
    }

    #[inline(always)]
    pub fn scaled(self, factor: u64) -> Self {
        Self {
            base: self.base.wrapping_mul(factor),
            stride: self.stride.wrapping_mul(factor),
        }
    }

    #[inline(always)]
    fn cut<T: Lane>(self) -> Self {
        Self {
            base: T::from_bits(self.base).bits(),
            stride: T::from_bits(self.stride).bits(),
        }
    }

    /// The product, if one factor is uniform.
    #[inline(always)]
    pub fn times(self, other: Self) -> Option<Self> {
        match (self.stride, other.stride) {
            (_, 0) => Some(self.scaled(other.base)),
            (0, _) => Some(other.scaled(self.base)),
            _ => None,
        }
    }

    /// These 32-bit values extended to 64 bits, if they do not wrap within a gang.
    #[inline(always)]
    pub fn extended(self, signed: bool) -> Option<Self> {
        let widen = |value: u64| match signed {
            true => i64::from(low(value).cast_signed()).cast_unsigned(),
            false => low(value).into(),
        };
        let stride = i64::from(low(self.stride).cast_signed()).cast_unsigned();
        let wide = Self {
            base: widen(self.base),
            stride,
        };
        (wide.at(LANES - 1) == widen(wide.at(LANES - 1))).then_some(wide)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd)]
enum Form {
    /// `linear`, with a stride of 0, holds the value.
    Uniform,
    /// As `Uniform`, and `splat` holds a warp of it.
    Splat,
    /// Only `linear` holds the values.
    Linear,
    /// Both `linear` and `lanes` hold them.
    Filled,
    /// `lanes` holds them, and `linear` also those of the lanes in `truth`.
    Partly,
    /// Only `lanes` holds them.
    Varying,
    /// As `Varying`, and `footprint` describes them.
    Surveyed,
}

#[repr(C, align(64))]
pub struct Register {
    /// The value of a predicate. For other classes, see [`Form::Partly`].
    pub truth: Cell<Mask>,
    linear: Cell<Linear>,
    footprint: Cell<Option<Box<Footprint>>>,
    form: Cell<Form>,
    class: Class,
    /// The warps of its gang. Lanes beyond them are never filled in.
    warps: u8,
    splat: UnsafeCell<[u64; WARP]>,
    lanes: UnsafeCell<[u64; LANES]>,
}

impl Default for Register {
    fn default() -> Self {
        Self {
            truth: Cell::default(),
            linear: Cell::default(),
            footprint: Cell::default(),
            form: Cell::new(Form::Uniform),
            class: Class::Narrow,
            warps: 0,
            splat: UnsafeCell::new([0; WARP]),
            lanes: UnsafeCell::new([0; LANES]),
        }
    }
}

impl Register {
    /// Readies it for another function or gang. Its value is unspecified.
    pub fn assign_to(&mut self, class: Class, warps: u8) {
        (self.class, self.warps) = (class, warps);
        self.form.set(Form::Varying);
    }

    #[inline(always)]
    pub fn class(&self) -> Class {
        self.class
    }

    /// The active lanes' values in closed form, if that is known.
    #[inline(always)]
    pub fn linear(&self, active: &Active) -> Option<Linear> {
        let form = self.form.get();
        let known = form <= Form::Filled
            || (form == Form::Partly && (active.mask & !self.truth.get()).is_empty());
        known.then(|| self.linear.get())
    }

    /// Gives the active lanes their values of `linear`, and remembers that they have them.
    #[inline(never)]
    pub fn merge_linear(&self, active: &Active, linear: Linear) {
        #[inline(always)]
        fn merge<T: Lane>(register: &Register, active: &Active, linear: Linear) {
            let lanes = register.update();
            for (chunk, chosen) in active.chunks() {
                let values = match linear.stride {
                    0 => [T::from_bits(linear.base); CHUNK],
                    _ => std::array::from_fn(|lane| T::from_bits(linear.at(chunk.first() + lane))),
                };
                lanes.merge_chunk(chunk, chosen, values);
            }
            register.linear.set(linear.cut::<T>());
        }
        if self.class == Class::Wide {
            merge::<u64>(self, active, linear)
        } else {
            merge::<u32>(self, active, linear)
        }
        self.truth.set(active.mask);
        self.form.set(Form::Partly);
    }

    #[inline(always)]
    pub fn uniform(&self) -> Option<u64> {
        (self.form.get() <= Form::Splat).then(|| self.linear.get().base)
    }

    /// Gives every lane the same value.
    #[inline(always)]
    pub fn set_uniform<T: Lane>(&self, value: T) {
        self.linear.set(Linear::uniform(value.bits()));
        self.form.set(Form::Uniform);
    }

    /// Gives every lane its value of `linear`, cut to the width of `T`.
    #[inline(always)]
    pub fn set_linear<T: Lane>(&self, linear: Linear) {
        let linear = linear.cut::<T>();
        self.linear.set(linear);
        self.form.set(if linear.stride == 0 {
            Form::Uniform
        } else {
            Form::Linear
        });
    }

    /// Gives every lane the same value, whatever the class.
    pub fn set_all(&self, bits: u64) {
        match self.class {
            Class::Narrow => self.set_uniform(low(bits)),
            Class::Wide => self.set_uniform(bits),
            Class::Predicate => self.truth.set(Mask::splat(bits != 0)),
        }
    }

    #[inline(always)]
    fn storage<T: Lane>(&self) -> Writer<'_, T> {
        Writer {
            lanes: self.lanes.get().cast(),
            register: PhantomData,
        }
    }

    #[inline(never)]
    fn fill(&self) {
        let (Linear { base, stride }, warps) = (self.linear.get(), usize::from(self.warps));
        macro_rules! fill {
            ($base:expr, $stride:expr) => {{
                let mut values = [0, 1, 2, 3, 4, 5, 6, 7];
                values = values.map(|lane| $base.wrapping_add($stride.wrapping_mul(lane)));
                for chunk in 0..warps * (WARP / CHUNK) {
                    self.storage().set_chunk(Chunk::new(chunk), values);
                    values = values.map(|value| value.wrapping_add($stride.wrapping_mul(8)));
                }
            }};
        }
        if self.class == Class::Wide {
            fill!(base, stride);
        } else {
            fill!(low(base), low(stride));
        }
        self.form.set(Form::Filled);
    }

    /// Its lanes, to read. They stay readable until they are themselves overwritten.
    #[inline(always)]
    pub fn read<T: Lane>(&self) -> Reader<'_, T> {
        let form = self.form.get();
        if form > Form::Splat || !T::PRESENT {
            if form == Form::Linear && T::PRESENT {
                self.fill();
            }
            return Reader {
                lanes: self.lanes.get().cast(),
                spread: usize::MAX,
                register: PhantomData,
            };
        }
        if form == Form::Uniform {
            let value = T::from_bits(self.linear.get().base);
            // SAFETY: the splat holds a warp of the widest lane type, and nothing borrows it.
            unsafe { self.splat.get().cast::<[T; WARP]>().write([value; WARP]) };
            self.form.set(Form::Splat);
        }
        Reader {
            lanes: self.splat.get().cast(),
            spread: 0,
            register: PhantomData,
        }
    }

    /// Its lanes as a slice, for loops that the compiler is to vectorize as a whole.
    #[inline(always)]
    pub fn cells<T: Lane>(&self) -> &[Cell<T>; LANES] {
        if self.form.get() < Form::Filled {
            self.fill();
        }
        // SAFETY: the storage holds that many of any lane type, and is only ever used as cells.
        unsafe { &*self.lanes.get().cast() }
    }

    /// Its lanes, to write; those that are not written become unspecified. Take readers first.
    #[inline(always)]
    pub fn overwrite<T: Lane>(&self) -> Writer<'_, T> {
        self.form.set(Form::Varying);
        self.storage()
    }

    /// Its lanes, to write; those that are not written keep their values.
    #[inline(always)]
    pub fn update<T: Lane>(&self) -> Writer<'_, T> {
        if self.form.get() < Form::Filled {
            self.fill();
        }
        self.overwrite()
    }

    /// One lane, whatever the class.
    #[inline]
    pub fn get(&self, lane: usize) -> u64 {
        match self.class {
            Class::Narrow => self.read::<u32>().lane(lane).into(),
            Class::Wide => self.read().lane(lane),
            Class::Predicate => self.truth.get().contains(lane).into(),
        }
    }

    /// Sets one lane, whatever the class.
    #[inline]
    pub fn put(&self, lane: usize, bits: u64) {
        match self.class {
            Class::Narrow => self.update().set_lane(lane, low(bits)),
            Class::Wide => self.update().set_lane(lane, bits),
            Class::Predicate => {
                let mut truth = self.truth.get();
                truth.set(lane, bits != 0);
                self.truth.set(truth);
            }
        }
    }

    /// Gives some lanes of a warp one value, whatever the class.
    pub fn put_in_warp(&self, warp: usize, lanes: u32, bits: u64) {
        let mut mask = Mask::NONE;
        *mask.warp_mut(warp) = lanes;
        match self.class {
            Class::Narrow => self.update().merge_warp(warp, lanes, &[low(bits); WARP]),
            Class::Wide => self.update().merge_warp(warp, lanes, &[bits; WARP]),
            Class::Predicate => self.merge_truth(mask, Mask::splat(bits != 0)),
        }
    }

    /// Sets a predicate in some lanes.
    #[inline(always)]
    pub fn merge_truth(&self, lanes: Mask, truth: Mask) {
        self.truth.set(self.truth.get() & !lanes | truth & lanes);
    }

    /// Takes the footprint, and says whether it was made from the present values.
    #[inline(always)]
    pub fn take_footprint(&self) -> (Box<Footprint>, bool) {
        match self.footprint.take() {
            Some(footprint) => (footprint, self.form.get() == Form::Surveyed),
            None => (Footprint::empty(), false),
        }
    }

    /// Notes that the footprint which was taken now describes the present values.
    #[inline(always)]
    pub fn mark_surveyed(&self) {
        if self.form.get() >= Form::Partly {
            self.form.set(Form::Surveyed);
        }
    }

    #[inline(always)]
    pub fn return_footprint(&self, footprint: Box<Footprint>) {
        self.footprint.set(Some(footprint));
    }
}

/// Reads a register's lanes. Indices wrap around.
#[derive(Clone, Copy)]
pub struct Reader<'a, T> {
    /// `LANES` values, or one warp of them if `spread` is 0.
    lanes: *const T,
    spread: usize,
    register: PhantomData<&'a Register>,
}

impl<T: Lane> Reader<'_, T> {
    #[inline(always)]
    pub fn lane(self, lane: usize) -> T {
        // SAFETY: the masked index is within the storage, whose every bit pattern is a `T`.
        unsafe { self.lanes.add((lane % LANES) & self.spread).read() }
    }

    #[inline(always)]
    pub fn chunk(self, chunk: Chunk) -> [T; CHUNK] {
        // SAFETY: as above; a chunk lies within the gang, and when masked, within one warp.
        unsafe {
            self.lanes
                .add(chunk.first_masked(self.spread))
                .cast::<[T; CHUNK]>()
                .read()
        }
    }
}

/// Writes a register's lanes. Indices wrap around.
#[derive(Clone, Copy)]
pub struct Writer<'a, T> {
    /// `LANES` values.
    lanes: *mut T,
    register: PhantomData<&'a Register>,
}

impl<T: Lane> Writer<'_, T> {
    #[inline(always)]
    pub fn set_lane(self, lane: usize, value: T) {
        // SAFETY: the index is within the storage, which is in a cell that nothing borrows.
        unsafe { self.lanes.add(lane % LANES).write(value) }
    }

    #[inline(always)]
    pub fn set_chunk(self, chunk: Chunk, values: [T; CHUNK]) {
        // SAFETY: as above.
        unsafe {
            self.lanes
                .add(chunk.first())
                .cast::<[T; CHUNK]>()
                .write(values)
        }
    }

    /// Sets some lanes of a warp.
    #[inline(always)]
    pub fn merge_warp(self, warp: usize, lanes: u32, values: &[T; WARP]) {
        Chunk::for_warp(
            warp,
            #[inline(always)]
            |chunk| {
                let part = chunk.first() % WARP / CHUNK;
                self.merge_chunk(chunk, lanes.to_le_bytes()[part], values.as_chunks().0[part]);
            },
        );
    }

    /// Sets some lanes of a chunk.
    #[inline(always)]
    pub fn merge_chunk(self, chunk: Chunk, lanes: u8, values: [T; CHUNK]) {
        // SAFETY: as above.
        let old = unsafe { self.lanes.add(chunk.first()).cast::<[T; CHUNK]>().read() };
        self.set_chunk(chunk, blend(lanes, values, old));
    }
}
