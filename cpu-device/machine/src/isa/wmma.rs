//! Matrix products by whole warps.
//!
//! The layout of a fragment is the device's to choose. Here its registers, each as the 32 lanes in
//! order, hold the matrix row by row, repeated if there are more registers than that needs.

use std::ops::Range;

use bytemuck::{Pod, cast, cast_slice, cast_slice_mut};

use super::synchronize::gather_warp;
use crate::FaultKind;
use crate::code::{Kind, Op, Slot};
use crate::compile::Decoder;
use crate::error::Checked;
use crate::exec::mask::{CHUNK, Chunk, WARP};
use crate::exec::memory::Intent;
use crate::exec::register::Lane;
use crate::exec::simd::{Host, Vectorized};
use crate::exec::{Context, Outcome, Trap};
use crate::softfloat;
use crate::types::Type::{self, *};
use crate::types::{Space, index, low};

/// The bytes of a matrix, row by row.
type Tile = [u64; 128];
/// The values of a matrix, row by row.
type Values = [f32; 512];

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
        let exact = Self {
            rows,
            columns,
            ty,
            registers: 0,
        };
        Ok(Self {
            registers: if is_factor && ty == F16 {
                8
            } else {
                exact.distinct_registers()
            },
            ..exact
        })
    }

    fn register_type(self) -> Type {
        if self.ty == F64 { F64 } else { B32 }
    }

    #[inline(always)]
    fn distinct_registers(self) -> usize {
        let bytes = self.rows * self.columns * self.ty.bytes() as usize;
        bytes / WARP / self.register_type().bytes() as usize
    }

    /// Copies one warp's registers to a tile.
    #[inline(always)]
    fn gather(self, cx: &Context<'_>, registers: &[Slot], warp: usize, tile: &mut Tile) {
        #[inline(always)]
        fn gather<T: Lane>(cx: &Context<'_>, registers: &[Slot], warp: usize, tile: &mut Tile) {
            let parts = cast_slice_mut::<_, T>(tile).as_chunks_mut::<WARP>().0;
            for (&register, part) in registers.iter().zip(parts) {
                let lanes = cx.register(register).read();
                let part = part.as_chunks_mut::<CHUNK>().0;
                Chunk::for_warp(
                    warp,
                    #[inline(always)]
                    |chunk| part[chunk.first() % WARP / CHUNK] = lanes.chunk(chunk),
                );
            }
        }
        let registers = &registers[..self.distinct_registers()];
        if self.ty == F64 {
            gather::<u64>(cx, registers, warp, tile)
        } else {
            gather::<u32>(cx, registers, warp, tile)
        }
    }

    /// Copies a tile to one warp's registers.
    #[inline(always)]
    fn scatter(self, cx: &Context<'_>, registers: &[Slot], warp: usize, tile: &Tile) {
        #[inline(always)]
        fn scatter<T: Lane>(cx: &Context<'_>, registers: &[Slot], warp: usize, tile: &Tile) {
            for (&register, part) in registers
                .iter()
                .zip(cast_slice::<_, T>(tile).as_chunks::<WARP>().0)
            {
                let lanes = cx.register(register).update();
                let part = part.as_chunks::<CHUNK>().0;
                Chunk::for_warp(
                    warp,
                    #[inline(always)]
                    |chunk| lanes.set_chunk(chunk, part[chunk.first() % WARP / CHUNK]),
                );
            }
        }
        for copy in registers.chunks(self.distinct_registers()) {
            if self.ty == F64 {
                scatter::<u64>(cx, copy, warp, tile)
            } else {
                scatter::<u32>(cx, copy, warp, tile)
            }
        }
    }

    /// The values of a tile of any type but `s32` and `f64`.
    #[inline(always)]
    fn widen<H: Host>(self, tile: &Tile, values: &mut Values) {
        #[inline(always)]
        fn convert<T: Pod>(tile: &Tile, values: &mut [f32], widen: impl Fn(T) -> f32) {
            for (value, &element) in values.iter_mut().zip(cast_slice(tile)) {
                *value = widen(element);
            }
        }
        let values = &mut values[..self.rows * self.columns];
        match self.ty {
            F16 => {
                let halves = cast_slice::<_, u16>(tile).as_chunks::<CHUNK>().0;
                for (values, &halves) in values.as_chunks_mut::<CHUNK>().0.iter_mut().zip(halves) {
                    *values = H::widen_halves(halves);
                }
            }
            Bf16 => convert(tile, values, |bits: u16| {
                f32::from_bits(u32::from(bits) << 16)
            }),
            Tf32 => convert(tile, values, |bits: u32| f32::from_bits(bits & !0x1fff)),
            S8 => convert::<i8>(tile, values, f32::from),
            U8 => convert::<u8>(tile, values, f32::from),
            _ => convert(tile, values, f32::from_bits),
        }
    }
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

    /// Moves elements of type `T` between a tile and memory.
    ///
    /// # Safety
    ///
    /// The lines, which start `stride` elements apart, must be valid for the intent.
    #[inline(always)]
    unsafe fn transfer<T: Pod>(&self, memory: *mut T, stride: usize, tile: &mut Tile) {
        #[inline(always)]
        unsafe fn exchange<V: Copy>(intent: Intent, memory: *mut V, held: &mut V) {
            // SAFETY: the caller's promise.
            unsafe {
                match intent {
                    Intent::Read => *held = memory.read_unaligned(),
                    Intent::Write => memory.write_unaligned(*held),
                }
            }
        }
        let Fragment { rows, columns, .. } = self.fragment;
        let tile = &mut cast_slice_mut::<_, T>(tile)[..rows * columns];
        for (row, elements) in tile.chunks_exact_mut(columns).enumerate() {
            // Every row is a multiple of four elements long.
            for (group, held) in elements.as_chunks_mut::<4>().0.iter_mut().enumerate() {
                // SAFETY: each element is within its line, whichever way the lines run.
                unsafe {
                    if self.by_columns {
                        for (n, held) in held.iter_mut().enumerate() {
                            exchange(
                                self.intent,
                                memory.add((4 * group + n) * stride + row),
                                held,
                            );
                        }
                    } else {
                        exchange(
                            self.intent,
                            memory.add(row * stride + 4 * group).cast(),
                            held,
                        );
                    }
                }
            }
        }
    }
}

impl Vectorized for Move {
    #[inline(always)]
    fn run<H: Host>(&self, cx: &mut Context<'_>, op: &Op) -> Outcome {
        let (mut tile, size) = ([0; 128], u64::from(self.fragment.ty.bytes()));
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
            if self.intent == Intent::Write {
                self.fragment.gather(cx, &op.inputs[2..], warp, &mut tile);
            }
            // SAFETY: `locate` checked all from the first line's start to the last one's end.
            unsafe {
                match size {
                    1 => self.transfer::<u8>(memory, stride as usize, &mut tile),
                    2 => self.transfer::<u16>(memory.cast(), stride as usize, &mut tile),
                    4 => self.transfer::<u32>(memory.cast(), stride as usize, &mut tile),
                    _ => self.transfer::<u64>(memory.cast(), stride as usize, &mut tile),
                }
            }
            self.fragment.scatter(cx, &op.outputs, warp, &tile);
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
        a.as_chunks::<K>().0.as_chunks::<ROWS>().0,
        &b.as_chunks::<N>().0[..K],
    );
    for (sums, a) in c[..256]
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
    /// Puts the sums into the tile that held c, as d's type.
    #[inline(always)]
    fn narrow(&self, sums: &Values, tile: &mut Tile) {
        match self.fragments[3].ty {
            F32 => cast_slice_mut(tile).copy_from_slice(&sums[..256]),
            F16 => {
                for (half, &sum) in cast_slice_mut::<_, u16>(tile).iter_mut().zip(&sums[..256]) {
                    *half = (softfloat::F16.round(sum.into()) & 0xffff) as u16;
                }
            }
            _ => {
                // Sums of products of bytes are exact, and below 2^22 in magnitude.
                const ALIGN: f32 = (3 << 22) as f32;
                for (total, &sum) in cast_slice_mut::<_, i32>(tile).iter_mut().zip(sums) {
                    let sum = cast::<_, i32>(sum + ALIGN).wrapping_sub(cast(ALIGN));
                    *total = if self.saturates {
                        total.saturating_add(sum)
                    } else {
                        total.wrapping_add(sum)
                    };
                }
            }
        }
    }
}

impl Vectorized for Product {
    const WIDE: bool = true;

    #[inline(always)]
    fn run<H: Host>(&self, cx: &mut Context<'_>, op: &Op) -> Outcome {
        let (mut tiles, mut values) = ([[0; 128]; 3], [[0.0; 512]; 3]);
        let [a, b, _, d] = self.fragments;
        for warp in whole_warps(cx)? {
            for n in 0..3 {
                let fragment = self.fragments[n];
                fragment.gather(cx, &op.inputs[self.inputs[n].clone()], warp, &mut tiles[n]);
                match fragment.ty {
                    S32 => values[n][..256].fill(0.0),
                    _ => fragment.widen::<H>(&tiles[n], &mut values[n]),
                }
            }
            let [x, y, sums] = &mut values;
            match (b.columns, a.columns) {
                (_, 8) => accumulate::<4, 16, 8>(x, y, sums),
                (16, _) => accumulate::<4, 16, 16>(x, y, sums),
                (8, _) => accumulate::<8, 8, 16>(x, y, sums),
                _ => accumulate::<2, 32, 16>(x, y, sums),
            }
            self.narrow(sums, &mut tiles[2]);
            d.scatter(cx, &op.outputs, warp, &tiles[2]);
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
