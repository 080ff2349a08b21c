//! Matrix instructions whose fragments have the layouts that the manual prescribes.
//!
//! A warp is eight groups of four lanes. A register covers eight rows, one for each group, by as
//! many columns as four lanes hold.

use super::float::format;
use super::integer::{saturate, value};
use super::wmma::{align_warp, shape, whole_warps};
use crate::code::{Action, Op, Slot};
use crate::compile::Decoder;
use crate::error::Checked;
use crate::exec::mask::WARP;
use crate::exec::{Context, Trap};
use crate::types::Type::{self, *};
use crate::types::index;

/// Matrix a, c or d, or the transpose of b. No side is longer than 32.
type Matrix = [[f64; 32]; 16];

#[derive(Clone, Copy)]
struct Fragment {
    ty: Type,
    rows: usize,
    columns: usize,
    is_accumulator: bool,
}

impl Fragment {
    fn register_type(self) -> Type {
        if self.ty == F64 { F64 } else { B32 }
    }

    fn per_register(self) -> usize {
        (self.register_type().bits() / self.ty.bits()) as usize
    }

    fn registers(self) -> usize {
        self.rows * self.columns / WARP / self.per_register()
    }

    /// The row, the column and the bit position of each element in one register of a lane.
    fn elements(self, register: usize, lane: usize) -> impl Iterator<Item = (usize, usize, u32)> {
        let run = if self.is_accumulator {
            2
        } else {
            self.per_register()
        };
        (0..self.per_register()).map(move |n| {
            let element = register * self.per_register() + n;
            let (block, blocks_down) = (element / run, self.rows / 8);
            let column = (block / blocks_down * 4 + lane % 4) * run + element % run;
            (
                block % blocks_down * 8 + lane / 4,
                column,
                index(n) * self.ty.bits(),
            )
        })
    }

    fn read(self, cx: &Context<'_>, registers: &[Slot], warp: usize) -> Matrix {
        let mut matrix = [[0.0; 32]; 16];
        for (register, &slot) in registers.iter().enumerate() {
            for lane in 0..WARP {
                let bits = cx.register(slot).get(warp * WARP + lane);
                for (row, column, shift) in self.elements(register, lane) {
                    matrix[row][column] = match self.ty {
                        Tf32 => format(Tf32).value(bits >> 13),
                        ty if ty.is_float() => format(ty).value(bits >> shift),
                        ty => value(ty, bits >> shift) as f64,
                    };
                }
            }
        }
        matrix
    }

    #[expect(
        clippy::cast_possible_truncation,
        reason = "integer sums are whole, and small"
    )]
    fn write(self, cx: &Context<'_>, op: &Op, warp: usize, matrix: &Matrix, saturates: bool) {
        let encode = |sum: f64| match self.ty {
            S32 if saturates => saturate(S32, sum as i128),
            S32 => (sum as i64).cast_unsigned(),
            ty => format(ty).round(sum),
        };
        for (register, &slot) in op.outputs.iter().enumerate() {
            for lane in 0..WARP {
                let elements = self.elements(register, lane);
                let bits =
                    elements.map(|(row, column, shift)| encode(matrix[row][column]) << shift);
                cx.register(slot).put(warp * WARP + lane, bits.sum());
            }
        }
    }
}

/// `mma`.
pub fn multiply(d: &mut Decoder<'_, '_>) -> Checked {
    let [m, n, k] = d.take(shape).ok_or_else(|| d.invalid("expected a shape"))?;
    d.require("row")?;
    d.require("col")?;
    align_warp(d)?;
    let (accumulators, factors) = (&[F16, F32, F64, S32], &[F16, Bf16, Tf32, F64, S8, U8]);
    let (result, left, right) = (d.ty(accumulators)?, d.ty(factors)?, d.ty(factors)?);
    let addend = d.ty(accumulators)?;
    let known = match (left, right, [m, n, k]) {
        (F16, F16, [16, 8, 8 | 16]) => [result, addend].iter().all(|ty| matches!(ty, F16 | F32)),
        (Bf16, Bf16, [16, 8, 8 | 16]) | (Tf32, Tf32, [16, 8, 4 | 8]) => {
            [result, addend] == [F32; 2]
        }
        (F64, F64, [8, 8, 4]) => [result, addend] == [F64; 2],
        (S8 | U8, S8 | U8, [8, 8, 16] | [16, 8, 16 | 32]) => [result, addend] == [S32; 2],
        _ => false,
    };
    if !known {
        return Err(d.unsupported("this shape with these types"));
    }
    let factor = |ty, rows| Fragment {
        ty,
        rows,
        columns: k,
        is_accumulator: false,
    };
    let accumulator = |ty| Fragment {
        ty,
        rows: m,
        columns: n,
        is_accumulator: true,
    };
    let [a, b, c, result] = [
        factor(left, m),
        factor(right, n),
        accumulator(addend),
        accumulator(result),
    ];
    let mut inputs = Vec::new();
    for (position, fragment) in (1..).zip([a, b, c]) {
        inputs.extend(d.input_vector(position, fragment.register_type(), fragment.registers())?);
    }
    let saturates = result.ty == S32 && d.flag("satfinite");
    d.flag("rn");
    let action = move |cx: &mut Context<'_>, op: &Op| {
        let (of_a, rest) = op.inputs.split_at(a.registers());
        let (of_b, of_c) = rest.split_at(b.registers());
        for warp in whole_warps(cx)? {
            let (a, b, mut sums) = (
                a.read(cx, of_a, warp),
                b.read(cx, of_b, warp),
                c.read(cx, of_c, warp),
            );
            for (sums, a) in sums.iter_mut().zip(&a).take(m) {
                for (sum, b) in sums.iter_mut().zip(&b).take(n) {
                    *sum = a
                        .iter()
                        .zip(b)
                        .take(k)
                        .fold(*sum, |sum, (a, b)| a.mul_add(*b, sum));
                }
            }
            result.write(cx, op, warp, &sums, saturates);
        }
        Ok(())
    };
    d.compute_vector(
        Action::new(action),
        result.register_type(),
        result.registers(),
        &inputs,
    )
}

/// `ldmatrix`.
pub fn load(d: &mut Decoder<'_, '_>) -> Checked {
    d.require("m8n8")?;
    let count = 1
        << ["x1", "x2", "x4"]
            .binary_search(&d.one_of(&["x1", "x2", "x4"])?)
            .unwrap_or(0);
    let (transposed, space) = (d.flag("trans"), d.space());
    d.ty(&[B16])?;
    align_warp(d)?;
    let (address, (space, offset)) = d.address(1, space)?;
    let action = move |cx: &mut Context<'_>, op: &Op| {
        for warp in whole_warps(cx)? {
            // Each lane gives the address of one row.
            let mut rows = [[0u16; 8]; WARP];
            for (lane, row) in (warp * WARP..).zip(&mut rows[..8 * count]) {
                let address = cx.register(op.head[1]).get(lane).wrapping_add(offset);
                *row = cx
                    .memory
                    .read(lane, (space, address))
                    .map_err(|why| Trap::new(lane, why))?;
            }
            for (&output, matrix) in op.outputs.iter().zip(rows.as_chunks::<8>().0) {
                let at = |row: usize, column: usize| {
                    if transposed {
                        matrix[column][row]
                    } else {
                        matrix[row][column]
                    }
                };
                for lane in 0..WARP {
                    let [first, second] = [0, 1].map(|n| u64::from(at(lane / 4, lane % 4 * 2 + n)));
                    cx.register(output)
                        .put(warp * WARP + lane, first | second << 16);
                }
            }
        }
        Ok(())
    };
    d.compute_vector(Action::new(action), B32, count, &[address])
}
