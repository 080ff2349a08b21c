//! Instructions by which the lanes of a warp exchange values.

use super::integer::value;
use crate::code::{Action, Collective, Kind, Slot};
use crate::compile::Decoder;
use crate::error::Checked;
use crate::exec::mask::{WARP, set_bits};
use crate::types::Type::{self, *};
use crate::types::low;

fn active_lanes(d: &mut Decoder<'_, '_>) -> Slot {
    let action = |cx: &mut crate::exec::Context<'_>, op: &crate::code::Op| {
        for (warp, lanes) in cx.active.mask.warps() {
            cx.register(op.head[0])
                .put_in_warp(warp, lanes, lanes.into());
        }
        Ok(())
    };
    d.apply(Action::new(action), B32, &[])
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
        let [b, c] = [2, 3].map(|position| cx.register(op.inputs[position]));
        let is_uniform = b.uniform().and(c.uniform()).is_some();
        let (b, c, output) = (
            b.read::<u32>(),
            c.read::<u32>(),
            cx.register(op.head[0]).update(),
        );
        // The lane that each lane of a warp reads, and which lanes read from within their range.
        let route = |warp: usize| {
            let (mut sources, mut valid) = ([0; WARP], 0);
            for (lane, from) in sources.iter_mut().enumerate() {
                let (b, c) = (
                    b.lane(warp * WARP + lane) as usize,
                    c.lane(warp * WARP + lane) as usize,
                );
                let segment = (c >> 8) % WARP;
                let found = source(
                    lane,
                    b % WARP,
                    segment,
                    lane & segment | (c % WARP) & !segment,
                );
                (*from, valid) = (
                    found.unwrap_or(lane),
                    valid | u32::from(found.is_some()) << lane,
                );
            }
            (sources, valid)
        };
        let (mut in_range, mut routes) = (cx.active.mask, None);
        for (warp, lanes) in cx.active.mask.warps() {
            routes.take_if(|_| !is_uniform);
            let (sources, valid) = routes.get_or_insert_with(|| route(warp));
            let offered = &exchange.values.as_chunks::<WARP>().0[warp];
            output.merge_warp(
                warp,
                lanes,
                &std::array::from_fn(|lane| low(offered[sources[lane] % WARP])),
            );
            *in_range.warp_mut(warp) = *valid;
        }
        if let Some(&predicate) = op.outputs.get(1) {
            cx.register(predicate).merge_truth(cx.active.mask, in_range);
        }
    })
}

/// What a group of lanes that name the same members sees in a warp-wide op.
struct Poll<'a> {
    members: u32,
    /// The members that offer a true predicate.
    ayes: u32,
    /// What the warp's lanes offer otherwise.
    values: &'a [u64],
    /// What the group's first lane offers.
    own: u64,
}

/// An op whose results are the same for all lanes that name the same members and, if it is
/// `individual`, offer the same value.
fn summary(
    individual: bool,
    summarize: impl Fn(Poll<'_>) -> [u64; 2] + Send + Sync + 'static,
) -> Collective {
    Box::new(move |cx, op, exchange| {
        let named = cx.register(op.head[1]);
        let (is_uniform, named) = (named.uniform().is_some(), named.read::<u32>());
        for (warp, mut rest) in cx.active.mask.warps() {
            let values = &exchange.values[warp * WARP..][..WARP];
            let names = |lane: usize| named.lane(warp * WARP + lane);
            while let Some(first) = set_bits(rest).next() {
                let (members, own) = (names(first) & exchange.present.warp(warp), values[first]);
                let mut group = if individual {
                    holding(rest, values, own)
                } else {
                    rest
                };
                if !is_uniform {
                    group &= (0..WARP).fold(0, |all, lane| {
                        all | u32::from(names(lane) == names(first)) << lane
                    });
                }
                let results = summarize(Poll {
                    members,
                    ayes: members & exchange.truth.warp(warp),
                    values,
                    own,
                });
                for (&output, result) in op.outputs.iter().zip(results) {
                    cx.register(output).put_in_warp(warp, group, result);
                }
                rest &= !group;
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
    let count = move |poll: Poll<'_>| [decide(poll.members, poll.ayes).into(), 0];
    exchange(d, summary(false, count), ty, &inputs)
}

/// `match`.
pub fn r#match(d: &mut Decoder<'_, '_>) -> Checked {
    let (needs_all, ty) = (d.one_of(&["any", "all"])? == "all", d.ty(&[B32, B64])?);
    let inputs = [members(d, 2)?, d.input(1, ty)?];
    let finish = summary(
        true,
        move |Poll {
                  members,
                  values,
                  own,
                  ..
              }| {
            match holding(members, values, own) {
                alike if needs_all && alike != members => [0, 0],
                alike => [alike.into(), 1],
            }
        },
    );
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
    let finish = summary(
        false,
        move |Poll {
                  members, values, ..
              }| {
            let total = set_bits(members)
                .map(|lane| value(ty, values[lane]))
                .reduce(combine);
            [super::integer::wrap(total.unwrap_or(0)), 0]
        },
    );
    exchange(d, finish, ty, &inputs)
}
