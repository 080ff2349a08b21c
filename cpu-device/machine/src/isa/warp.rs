//! Instructions by which the lanes of a warp exchange values.

use super::integer::value;
use crate::code::{Collective, Kind, Slot};
use crate::compile::Decoder;
use crate::error::Checked;
use crate::exec::mask::{WARP, set_bits};
use crate::types::Type::{self, *};
use crate::types::low;

fn active_lanes(d: &mut Decoder<'_, '_>) -> Slot {
    let action = |cx: &mut crate::exec::Context<'_>, op: &crate::code::Op| {
        let output = cx.register(op.head[0]).update();
        cx.active
            .mask
            .lanes()
            .for_each(|lane| output.set_lane(lane, cx.active.mask.warp(lane / WARP)));
        Ok(())
    };
    d.apply(Box::new(action), B32, &[])
}

/// `activemask`.
pub fn active_mask(d: &mut Decoder<'_, '_>) -> Checked {
    let (ty, lanes) = (d.ty(&[B32])?, active_lanes(d));
    d.finish(ty, lanes)
}

/// The lanes that take part: the operand at `position`, or, without `.sync`, the active ones.
fn members(d: &mut Decoder<'_, '_>, position: usize) -> Checked<Slot> {
    if d.flag("sync") {
        d.input(position, B32)
    } else {
        Ok(active_lanes(d))
    }
}

/// Adds a warp-wide op whose results go to operand 0, which may be a pair with a predicate.
fn exchange(d: &mut Decoder<'_, '_>, finish: Collective, ty: Type, inputs: &[Slot]) -> Checked {
    let (first, second) = d.output_pair()?;
    let mut outputs = vec![d.temporary(ty)];
    outputs.extend(second.map(|_| d.temporary(Pred)));
    d.emit(Kind::Collective(finish), &outputs, inputs);
    d.write(first, ty, &outputs[..1])?;
    second.map_or(Ok(()), |second| d.write(second, Pred, &outputs[1..]))
}

/// `shfl`.
pub fn shuffle(d: &mut Decoder<'_, '_>) -> Checked {
    let finish = match d.one_of(&["up", "down", "bfly", "idx"])? {
        "up" => shuffler(|lane, b, _, limit| lane.checked_sub(b).filter(|&from| from >= limit)),
        "down" => shuffler(|lane, b, _, limit| Some(lane + b).filter(|&from| from <= limit)),
        "bfly" => shuffler(|lane, b, _, limit| Some(lane ^ b).filter(|&from| from <= limit)),
        _ => shuffler(|lane, b, segment, limit| {
            Some(lane & segment | b & !segment).filter(|&from| from <= limit)
        }),
    };
    let ty = d.ty(&[B32])?;
    let [offered, b, c] = d.inputs([ty; 3])?;
    let members = members(d, 4)?;
    exchange(d, finish, ty, &[members, offered, b, c])
}

/// `source` maps a lane, operand b, the segment mask and the limiting lane to the lane to read.
fn shuffler(
    source: impl Fn(usize, usize, usize, usize) -> Option<usize> + Send + Sync + 'static,
) -> Collective {
    Box::new(move |cx, op, exchange| {
        let [b, c] = [2, 3].map(|position| cx.register(op.inputs[position]).read::<u32>());
        let output = cx.register(op.head[0]).update();
        let mut in_range = cx.active.mask;
        for (warp, lanes) in cx.active.mask.warps() {
            let (first, mut valid) = (warp * WARP, 0);
            for lane in set_bits(lanes) {
                let (b, c) = (b.lane(first + lane) as usize, c.lane(first + lane) as usize);
                let segment = (c >> 8) % WARP;
                let from = source(
                    lane,
                    b % WARP,
                    segment,
                    lane & segment | (c % WARP) & !segment,
                );
                valid |= u32::from(from.is_some()) << lane;
                output.set_lane(
                    first + lane,
                    low(exchange.values[first + from.unwrap_or(lane) % WARP]),
                );
            }
            *in_range.warp_mut(warp) = valid;
        }
        if let Some(&predicate) = op.outputs.get(1) {
            cx.register(predicate).merge_truth(cx.active.mask, in_range);
        }
    })
}

/// An op whose results depend on a lane's members and on its warp's values, and on its own value
/// only if `individual`.
fn summary(
    individual: bool,
    summarize: impl Fn(u32, &[u64], u64) -> [u64; 2] + Send + Sync + 'static,
) -> Collective {
    Box::new(move |cx, op, exchange| {
        for (warp, lanes) in cx.active.mask.warps() {
            let values = &exchange.values[warp * WARP..][..WARP];
            let mut latest = None;
            for lane in set_bits(lanes) {
                let named = low(cx.register(op.head[1]).get(warp * WARP + lane));
                let key = (
                    named & exchange.present.warp(warp),
                    if individual { values[lane] } else { 0 },
                );
                latest.take_if(|(known, _)| *known != key);
                let (_, results) =
                    latest.get_or_insert_with(|| (key, summarize(key.0, values, key.1)));
                for (&output, &result) in op.outputs.iter().zip(results.iter()) {
                    cx.register(output).put(warp * WARP + lane, result);
                }
            }
        }
    })
}

/// The members whose values equal `wanted`.
fn holding(members: u32, values: &[u64], wanted: u64) -> u32 {
    let equal = |all, (lane, &value)| all | u32::from(value == wanted) << lane;
    values.iter().enumerate().fold(0, equal) & members
}

/// `vote`.
pub fn vote(d: &mut Decoder<'_, '_>) -> Checked {
    let (ty, decide): (_, fn(u32, u32) -> u32) = match d.one_of(&["all", "any", "uni", "ballot"])? {
        "all" => (Pred, |members, ayes| (ayes == members).into()),
        "any" => (Pred, |_, ayes| (ayes != 0).into()),
        "uni" => (Pred, |members, ayes| (ayes == members || ayes == 0).into()),
        _ => (B32, |_, ayes| ayes),
    };
    d.ty(&[ty])?;
    let inputs = [members(d, 2)?, d.input(1, Pred)?];
    let count =
        move |members, values: &[u64], _| [decide(members, holding(members, values, 1)).into(), 0];
    exchange(d, summary(false, count), ty, &inputs)
}

/// `match`.
pub fn r#match(d: &mut Decoder<'_, '_>) -> Checked {
    let (needs_all, ty) = (d.one_of(&["any", "all"])? == "all", d.ty(&[B32, B64])?);
    let inputs = [members(d, 2)?, d.input(1, ty)?];
    let finish = summary(true, move |members, values, own| {
        match holding(members, values, own) {
            alike if needs_all && alike != members => [0, 0],
            alike => [alike.into(), 1],
        }
    });
    exchange(d, finish, B32, &inputs)
}

/// `redux`.
pub fn reduce(d: &mut Decoder<'_, '_>) -> Checked {
    let combine: fn(i128, i128) -> i128 =
        match d.one_of(&["add", "min", "max", "and", "or", "xor"])? {
            "add" => |a, b| a + b,
            "min" => i128::min,
            "max" => i128::max,
            "and" => |a, b| a & b,
            "or" => |a, b| a | b,
            _ => |a, b| a ^ b,
        };
    let ty = d.ty(&[U32, S32, B32])?;
    let inputs = [members(d, 2)?, d.input(1, ty)?];
    let finish = summary(false, move |members, values, _| {
        let total = set_bits(members)
            .map(|lane| value(ty, values[lane]))
            .reduce(combine);
        [super::integer::wrap(total.unwrap_or(0)), 0]
    });
    exchange(d, finish, ty, &inputs)
}
