//! Matrix products by whole warps.
//!
//! The layout of a fragment is the device's to choose. Here its registers, each as the 32 lanes in
//! order, hold the matrix row by row, repeated if there are more registers than that needs.

use std::ops::Range;

use bytemuck::{Pod, cast, cast_mut, cast_slice, cast_slice_mut};

use super::synchronize::gather_warp;
use crate::FaultKind;
use crate::code::{Kind, Op, Slot};
use crate::compile::Decoder;
use crate::error::Checked;
use crate::exec::mask::{CHUNK, Chunk, WARP, each};
use crate::exec::memory::Intent;
use crate::exec::register::Lane;
use crate::exec::simd::{Host, Vectorized};
use crate::exec::{Context, Outcome, Trap};
use crate::softfloat;
use crate::types::Type::{self, *};
use crate::types::{Space, index, low};

/// The bytes of a matrix, row by row.
#[repr(align(64))]
struct Tile([u64; 128]);
/// The values of a matrix, row by row.
#[repr(align(64))]
struct Values([f32; 512]);

/// The sizes m, n and k of a product, from a modifier such as `m16n8k8`.
pub fn shape(name: &str) -> Option<[usize; 3]> {
    let (m, rest) = name.strip_prefix('m')?.split_once('n')?;
    let (n, k) = rest.split_once('k')?;
    Some([m.parse().ok()?, n.parse().ok()?, k.parse().ok()?])
}

/// Takes `.sync.aligned`, and makes the warp's lanes meet.
pub fn align_warp(d: &mut Decoder<'_, '_>) -> Checked {
    d.require("sync")?;
    d.flag("aligned");
    gather_warp(d);
    Ok(())
}

/// The active warps, each of which must be whole.
#[inline(always)]
pub fn whole_warps(cx: &Context<'_>) -> Outcome<impl Iterator<Item = usize> + use<>> {
    match cx.active.mask.warps().find(|&(_, lanes)| lanes != u32::MAX) {
        Some((warp, lanes)) => {
            let lane = warp * WARP + lanes.trailing_zeros() as usize;
            Err(Trap::new(lane, (FaultKind::IllegalInstruction, None)))
        }
        None => Ok(cx.active.warps()),
    }
}

#[derive(Clone, Copy)]
struct Fragment {
    rows: usize,
    columns: usize,
    ty: Type,
    registers: usize,
    /// How many of them hold the matrix once.
    distinct: usize,
}

impl Fragment {
    /// Matrix `a`, `b`, or otherwise the accumulator, of a product.
    fn new(d: &Decoder<'_, '_>, matrix: &str, [m, n, k]: [usize; 3], ty: Type) -> Checked<Self> {
        let is_factor = matches!(matrix, "a" | "b");
        let types: &[Type] = match ([m, n, k], is_factor) {
            ([16, 16, 16] | [32, 8, 16] | [8, 32, 16], true) => &[F16, Bf16, S8, U8],
            ([16, 16, 16] | [32, 8, 16] | [8, 32, 16], false) => &[F16, F32, S32],
            ([16, 16, 8], true) => &[Tf32],
            ([16, 16, 8], false) => &[F32],
            ([8, 8, 4], _) => &[F64],
            _ => &[],
        };
        if !types.contains(&ty) {
            return Err(d.unsupported("this shape with this type"));
        }
        let (rows, columns) = match matrix {
            "a" => (m, k),
            "b" => (k, n),
            _ => (m, n),
        };
        let register_bytes = if ty == F64 { 8 } else { 4 };
        let distinct = rows * columns * ty.bytes() as usize / WARP / register_bytes;
        Ok(Self {
            rows,
            columns,
            ty,
            registers: if is_factor && ty == F16 { 8 } else { distinct },
            distinct,
        })
    }

    fn register_type(self) -> Type {
        if self.ty == F64 { F64 } else { B32 }
    }

    /// Visits one warp's part of the registers that hold the matrix, with each chunk's position.
    #[inline(always)]
    fn read<T: Lane>(
        self,
        (cx, registers, warp): (&Context<'_>, &[Slot], usize),
        mut visit: impl FnMut(usize, [T; CHUNK]),
    ) {
        for (number, &register) in registers[..self.distinct].iter().enumerate() {
            let lanes = cx.register(register).read();
            Chunk::for_warp(
                warp,
                #[inline(always)]
                |chunk| visit(position(number, chunk), lanes.chunk(chunk)),
            );
        }
    }

    /// Sets one warp's part of the registers, from the chunk at each position.
    #[inline(always)]
    fn write<T: Lane>(
        self,
        (cx, registers, warp): (&Context<'_>, &[Slot], usize),
        values: impl Fn(usize) -> [T; CHUNK],
    ) {
        for (number, &register) in registers.iter().enumerate() {
            // The count is a power of two.
            let (lanes, number) = (cx.register(register).update(), number & (self.distinct - 1));
            Chunk::for_warp(
                warp,
                #[inline(always)]
                |chunk| lanes.set_chunk(chunk, values(position(number, chunk))),
            );
        }
    }

    /// The values in one warp's registers, for any type but `s32` and `f64`.
    #[inline(always)]
    fn widen<H: Host>(self, source: (&Context<'_>, &[Slot], usize), values: &mut Values) {
        /// Each chunk of a register holds `$parts` chunks of elements.
        macro_rules! convert {
            ($parts:literal x $stored:ty, |$chunk:ident| $widened:expr) => {{
                let groups = cast_mut::<_, [[[f32; CHUNK]; $parts]; 64 / $parts]>(&mut values.0);
                self.read(
                    source,
                    #[inline(always)]
                    |position, words: [u32; CHUNK]| {
                        let parts: [[$stored; CHUNK]; $parts] = cast(words);
                        let group = &mut groups[position % (64 / $parts)];
                        for (values, $chunk) in group.iter_mut().zip(parts) {
                            *values = $widened;
                        }
                    },
                )
            }};
        }
        match self.ty {
            F16 => convert!(2 x u16, |halves| H::widen_halves(halves)),
            Bf16 => convert!(2 x u16, |bits| cast(each(|n| u32::from(bits[n]) << 16))),
            Tf32 => convert!(1 x u32, |bits| cast(each(|n| bits[n] & !0x1fff))),
            S8 => convert!(4 x i8, |bytes| each(|n| f32::from(bytes[n]))),
            U8 => convert!(4 x u8, |bytes| each(|n| f32::from(bytes[n]))),
            _ => convert!(1 x f32, |floats| floats),
        }
    }
}

/// The position in a fragment of a chunk of one of its registers, which are eight at most.
#[inline(always)]
fn position(register: usize, chunk: Chunk) -> usize {
    register % 8 * (WARP / CHUNK) + chunk.first() % WARP / CHUNK
}

/// `wmma.load` or `wmma.store`. Input 0 is the address, and input 1 the stride in elements.
struct Move {
    fragment: Fragment,
    space: Space,
    offset: u64,
    by_columns: bool,
    intent: Intent,
}

impl Move {
    /// The number of rows or columns in memory, and the elements in each.
    #[inline(always)]
    fn lines(&self) -> (usize, usize) {
        let Fragment { rows, columns, .. } = self.fragment;
        if self.by_columns {
            (columns, rows)
        } else {
            (rows, columns)
        }
    }

    /// Moves elements of type `T` between a tile and memory, in squares of four by four.
    /// `READS` must be the intent, and `TURNS` whether the lines are columns.
    ///
    /// # Safety
    ///
    /// The lines, which start `stride` elements apart, must be valid for the intent.
    #[inline(always)]
    unsafe fn transfer<T: Pod, const READS: bool, const TURNS: bool>(
        &self,
        memory: *mut T,
        stride: usize,
        tile: &mut Tile,
    ) {
        let Fragment { rows, columns, .. } = self.fragment;
        let tile = cast_slice_mut::<_, T>(&mut tile.0)[..rows * columns].as_mut_ptr();
        let ((lines, length), ends) = (self.lines(), [(memory, stride), (tile, columns)]);
        // Every side is a multiple of four elements long.
        for line in (0..lines).step_by(4) {
            for start in (0..length).step_by(4) {
                let corners = match TURNS {
                    true => [line * stride + start, start * columns + line],
                    false => [line * stride + start, line * columns + start],
                };
                let place = |end: usize, n: usize| {
                    let (first, pitch) = ends[end];
                    first
                        .wrapping_add(corners[end] + n * pitch)
                        .cast::<[T; 4]>()
                };
                let (from, to) = if READS { (0, 1) } else { (1, 0) };
                // SAFETY: each square lies within the tile, and within the lines.
                unsafe {
                    let read = |n| place(from, n).read_unaligned();
                    let [a, b, c, d] = [read(0), read(1), read(2), read(3)];
                    for n in 0..4 {
                        let turned = [a[n], b[n], c[n], d[n]];
                        place(to, n).write_unaligned(if TURNS { turned } else { [a, b, c, d][n] });
                    }
                }
            }
        }
    }

    /// Moves one warp's fragment, whose elements are `T`s in lanes of type `R`.
    ///
    /// # Safety
    ///
    /// As for `transfer`.
    #[inline(always)]
    unsafe fn exchange<T: Pod, R: Lane>(
        &self,
        (cx, op, warp): (&Context<'_>, &Op, usize),
        (memory, stride): (*mut u8, usize),
        tile: &mut Tile,
    ) {
        if self.intent == Intent::Write {
            let chunks = cast_slice_mut::<_, [R; CHUNK]>(&mut tile.0);
            self.fragment.read(
                (cx, &op.inputs[2..], warp),
                #[inline(always)]
                |position, values| chunks[position] = values,
            );
        }
        // SAFETY: the caller's promise.
        unsafe {
            match (self.intent, self.by_columns) {
                (Intent::Read, true) => self.transfer::<T, true, true>(memory.cast(), stride, tile),
                (Intent::Read, _) => self.transfer::<T, true, false>(memory.cast(), stride, tile),
                (_, true) => self.transfer::<T, false, true>(memory.cast(), stride, tile),
                _ => self.transfer::<T, false, false>(memory.cast(), stride, tile),
            }
        }
        let chunks = cast_slice::<_, [R; CHUNK]>(&tile.0);
        self.fragment.write(
            (cx, &op.outputs, warp),
            #[inline(always)]
            |position| chunks[position],
        );
    }
}

impl Vectorized for Move {
    #[inline(always)]
    fn run<H: Host>(&self, cx: &mut Context<'_>, op: &Op) -> Outcome {
        let (mut tile, size) = (Tile([0; 128]), u64::from(self.fragment.ty.bytes()));
        let (lines, length) = self.lines();
        for warp in whole_warps(cx)? {
            let [_, address, stride, _] = cx.head(op);
            let address = address.get(warp * WARP).wrapping_add(self.offset);
            let stride = low(stride.get(warp * WARP));
            let len = (u64::from(stride) * (lines as u64 - 1) + length as u64) * size;
            let memory = cx.memory.locate(
                warp * WARP,
                (self.space, address),
                (len, size.max(4)),
                self.intent,
            );
            let memory = memory.map_err(|violation| Trap::new(warp * WARP, violation))?;
            let (warp, lines) = ((&*cx, op, warp), (memory, stride as usize));
            // SAFETY: `locate` checked all from the first line's start to the last one's end.
            unsafe {
                match size {
                    1 => self.exchange::<u8, u32>(warp, lines, &mut tile),
                    2 => self.exchange::<u16, u32>(warp, lines, &mut tile),
                    4 => self.exchange::<u32, u32>(warp, lines, &mut tile),
                    _ => self.exchange::<u64, u64>(warp, lines, &mut tile),
                }
            }
        }
        Ok(())
    }
}

/// Adds `a` times `b` to `c`, `ROWS` rows of `N` at a time: enough to keep the multipliers busy.
#[inline(always)]
fn accumulate<const ROWS: usize, const N: usize, const K: usize>(
    a: &Values,
    b: &Values,
    c: &mut Values,
) {
    let (a, b) = (
        a.0.as_chunks::<K>().0.as_chunks::<ROWS>().0,
        &b.0.as_chunks::<N>().0[..K],
    );
    for (sums, a) in c.0[..256]
        .as_chunks_mut::<N>()
        .0
        .as_chunks_mut::<ROWS>()
        .0
        .iter_mut()
        .zip(a)
    {
        let mut held = *sums;
        for (k, b) in b.iter().enumerate() {
            for row in 0..ROWS {
                for column in 0..N {
                    held[row][column] = a[row][k].mul_add(b[column], held[row][column]);
                }
            }
        }
        *sums = held;
    }
}

/// `wmma.mma` on any type but doubles. The inputs are the registers of a, b and c.
struct Product {
    /// The fragments a, b, c and d.
    fragments: [Fragment; 4],
    inputs: [Range<usize>; 3],
    saturates: bool,
}

impl Product {
    /// Sets one warp's part of d to the sums. Those of integers do not yet include c.
    #[inline(always)]
    fn conclude(&self, (cx, op, warp): (&Context<'_>, &Op, usize), sums: &mut Values) {
        let [_, _, c, d] = self.fragments;
        let words = cast_mut::<_, [[u32; CHUNK]; 64]>(&mut sums.0);
        if d.ty == F16 {
            let words = words.as_flattened_mut();
            let half = |bits| low(softfloat::F16.round(f32::from_bits(bits).into()));
            for n in 0..128 {
                words[n] = half(words[2 * n]) | half(words[2 * n + 1]) << 16;
            }
        } else if d.ty == S32 {
            // Sums of products of bytes are exact, and below 2^22 in magnitude.
            const ALIGN: f32 = (3 << 22) as f32;
            c.read(
                (cx, &op.inputs[self.inputs[2].clone()], warp),
                #[inline(always)]
                |position, totals: [i32; CHUNK]| {
                    let aligned = |n| cast::<_, i32>(f32::from_bits(words[position][n]) + ALIGN);
                    let sums = each(|n| aligned(n).wrapping_sub(cast(ALIGN)));
                    words[position] = cast(match self.saturates {
                        true => each(|n| totals[n].saturating_add(sums[n])),
                        false => each(|n| totals[n].wrapping_add(sums[n])),
                    });
                },
            );
        }
        d.write(
            (cx, &op.outputs, warp),
            #[inline(always)]
            |position| words[position],
        );
    }
}

impl Vectorized for Product {
    const WIDE: bool = true;

    #[inline(always)]
    fn run<H: Host>(&self, cx: &mut Context<'_>, op: &Op) -> Outcome {
        let mut values = [const { Values([0.0; 512]) }; 3];
        let [a, b, ..] = self.fragments;
        for warp in whole_warps(cx)? {
            for (n, values) in values.iter_mut().enumerate() {
                let (fragment, registers) = (self.fragments[n], &op.inputs[self.inputs[n].clone()]);
                match fragment.ty {
                    S32 => values.0[..256].fill(0.0),
                    _ => fragment.widen::<H>((cx, registers, warp), values),
                }
            }
            let [x, y, sums] = &mut values;
            match (b.columns, a.columns) {
                (_, 8) => accumulate::<4, 16, 8>(x, y, sums),
                (16, _) => accumulate::<4, 16, 16>(x, y, sums),
                (8, _) => accumulate::<8, 8, 16>(x, y, sums),
                _ => accumulate::<2, 32, 16>(x, y, sums),
            }
            self.conclude((cx, op, warp), sums);
        }
        Ok(())
    }
}

/// `wmma.mma` on doubles. One register holds a, one b, and two hold four rows of c each.
struct DoubleProduct;

impl Vectorized for DoubleProduct {
    const WIDE: bool = true;

    #[inline(always)]
    fn run<H: Host>(&self, cx: &mut Context<'_>, op: &Op) -> Outcome {
        let [a, b, upper, lower] = [0, 1, 2, 3].map(|n| cx.register(op.inputs[n]).read::<f64>());
        let outputs = [0, 1].map(|n| cx.register(op.outputs[n]).update());
        for warp in whole_warps(cx)? {
            let (mut right, mut sums) = ([[0.0; CHUNK]; 4], [[0.0; CHUNK]; 8]);
            Chunk::for_warp(
                warp,
                #[inline(always)]
                |chunk| {
                    let row = chunk.first() % WARP / CHUNK;
                    (right[row], sums[row], sums[row + 4]) =
                        (b.chunk(chunk), upper.chunk(chunk), lower.chunk(chunk));
                },
            );
            for (row, sums) in sums.iter_mut().enumerate() {
                for (k, right) in right.iter().enumerate() {
                    let factor = a.lane(warp * WARP + 4 * row + k);
                    for column in 0..CHUNK {
                        sums[column] = factor.mul_add(right[column], sums[column]);
                    }
                }
            }
            Chunk::for_warp(
                warp,
                #[inline(always)]
                |chunk| {
                    let row = chunk.first() % WARP / CHUNK;
                    outputs[0].set_chunk(chunk, sums[row]);
                    outputs[1].set_chunk(chunk, sums[row + 4]);
                },
            );
        }
        Ok(())
    }
}

const ELEMENTS: &[Type] = &[F16, Bf16, Tf32, F32, F64, S8, U8, S32];

/// `wmma`.
pub fn lower(d: &mut Decoder<'_, '_>) -> Checked {
    let operation = d.one_of(&["load", "store", "mma"])?;
    let shape = d.take(shape).ok_or_else(|| d.invalid("expected a shape"))?;
    let by_columns = d.one_of(&["row", "col"])? == "col";
    align_warp(d)?;
    if operation == "mma" {
        return multiply(d, shape);
    }
    let is_load = operation == "load";
    let (matrix, space) = (
        d.one_of(if is_load { &["a", "b", "c"] } else { &["d"] })?,
        d.space(),
    );
    let ty = d.ty(ELEMENTS)?;
    let fragment = Fragment::new(d, matrix, shape, ty)?;
    let (address, (space, offset)) = d.address(is_load.into(), space)?;
    let intent = if is_load { Intent::Read } else { Intent::Write };
    let work = Move {
        fragment,
        space,
        offset,
        by_columns,
        intent,
    };
    let packed = index(work.lines().1).into();
    let stride = if d.operand_count() > 2 {
        d.input(2, U32)?
    } else {
        d.constant(packed, U32)
    };
    let (mut inputs, action) = (vec![address, stride], d.simd.compile(work));
    if is_load {
        return d.compute_vector(
            action,
            fragment.register_type(),
            fragment.registers,
            &inputs,
        );
    }
    inputs.extend(d.input_vector(1, fragment.register_type(), fragment.registers)?);
    d.emit(Kind::Compute(action), &[], &inputs);
    Ok(())
}

fn multiply(d: &mut Decoder<'_, '_>, shape: [usize; 3]) -> Checked {
    d.one_of(&["row", "col"])?;
    d.flag("rn");
    let (result, second) = (d.ty(ELEMENTS)?, d.ty(ELEMENTS)?);
    // With half-precision factors, only the accumulators' types are named.
    let [a, b, c] = match d.next_type() {
        None => [F16, F16, second],
        Some(_) => [second, d.ty(ELEMENTS)?, d.ty(ELEMENTS)?],
    };
    if [a, b, c]
        .iter()
        .any(|ty| ty.is_float() != result.is_float())
    {
        return Err(d.invalid("the types do not go together"));
    }
    let [a, b, c, result] = [("a", a), ("b", b), ("c", c), ("d", result)]
        .map(|(matrix, ty)| Fragment::new(d, matrix, shape, ty));
    let fragments = [a?, b?, c?, result?];
    let (mut registers, mut inputs) = (Vec::new(), [0..0, 0..0, 0..0]);
    for (n, range) in inputs.iter_mut().enumerate() {
        *range = registers.len()..registers.len() + fragments[n].registers;
        registers.extend(d.input_vector(
            n + 1,
            fragments[n].register_type(),
            fragments[n].registers,
        )?);
    }
    let saturates = fragments[3].ty == S32 && d.flag("satfinite");
    let action = match fragments[3].ty {
        F64 => d.simd.compile(DoubleProduct),
        _ => d.simd.compile(Product {
            fragments,
            inputs,
            saturates,
        }),
    };
    d.compute_vector(
        action,
        fragments[3].register_type(),
        fragments[3].registers,
        &registers,
    )
}
