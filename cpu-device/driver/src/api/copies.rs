//! Copies. Where their memory lives decides when they return, as much as their names do.

use std::sync::Arc;

use margay_abi::*;

use crate::check::{given, valid};
use crate::graph::capture;
use crate::memory::array;
use crate::memory::space::Residence::{Device as OnDevice, Pageable, Pinned};
use crate::work::{Transfer, Work};
use crate::{context, stream};

/// An asynchronous copy from more pageable memory than this waits for its stream.
const MAX_STAGED_BYTES: usize = 16 << 20;

/// Whether a call has `Async` in its name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Call {
    Plain,
    Async,
}

fn copy(description: &Memcpy3D, stream: Stream, call: Call) -> Result {
    let stream = stream::get(stream)?;
    match Transfer::new(description)? {
        Some(transfer) => start(transfer, &stream, call),
        None => Ok(()),
    }
}

fn start(transfer: Transfer, stream: &stream::Stream, call: Call) -> Result {
    let work = |transfer| Work::Copy(Arc::new(transfer));
    match transfer.residences() {
        _ if call == Call::Async && capture::is_capturing(stream)? => stream.submit(work(transfer)),
        [OnDevice, OnDevice] if !transfer.sync_memops() && !stream.context.sync_memops() => {
            stream.submit(work(transfer))
        }
        [_, Pageable] | [Pageable | Pinned, Pinned] => stream.complete(work(transfer)),
        _ if call == Call::Plain => stream.complete(work(transfer)),
        [Pageable, _] if transfer.len() > MAX_STAGED_BYTES => stream.complete(work(transfer)),
        [Pageable, _] => match stream.try_run_here(|| transfer.run()) {
            Ok(()) => Ok(()),
            Err(_) => stream.submit(work(transfer.staged()?)),
        },
        _ => stream.submit(work(transfer)),
    }
}

fn host(host: HostPtr) -> CopySide {
    CopySide {
        memory: MemoryType::HOST,
        host,
        ..CopySide::default()
    }
}

fn device(device: DevicePtr) -> CopySide {
    CopySide {
        memory: MemoryType::DEVICE,
        device,
        ..CopySide::default()
    }
}

fn unified(device: DevicePtr) -> CopySide {
    CopySide {
        memory: MemoryType::UNIFIED,
        device,
        ..CopySide::default()
    }
}

fn array(array: Array, x: usize) -> CopySide {
    CopySide {
        memory: MemoryType::ARRAY,
        array,
        x,
        ..CopySide::default()
    }
}

fn row(destination: CopySide, source: CopySide, width: usize) -> Memcpy3D {
    Memcpy3D {
        source,
        destination,
        width,
        height: 1,
        depth: 1,
    }
}

/// Defines copies of one row, each from its parameters and the two sides that they give.
macro_rules! row_copies {
    ($($plain:ident $(/ $asynchronous:ident)?: $parameters:tt => $destination:expr, $source:expr;)*) => {$(
        row_copies!(@one $plain, Plain, $parameters, $destination, $source);
        $(row_copies!(@one $asynchronous, Async, $parameters, $destination, $source);)?
    )*};
    (@one $name:ident, $call:ident, ($($parameter:ident: $type:ty),*), $destination:expr, $source:expr) => {
        pub fn $name($($parameter: $type,)* len: usize, stream: Stream) -> Result {
            copy(&row($destination, $source, len), stream, Call::$call)
        }
    };
}

row_copies! {
    cuMemcpy / cuMemcpyAsync: (to: DevicePtr, from: DevicePtr) => unified(to), unified(from);
    cuMemcpyHtoD_v2 / cuMemcpyHtoDAsync_v2: (to: DevicePtr, from: HostPtr) => device(to), host(from);
    cuMemcpyDtoH_v2 / cuMemcpyDtoHAsync_v2: (to: HostPtr, from: DevicePtr) => host(to), device(from);
    cuMemcpyDtoD_v2 / cuMemcpyDtoDAsync_v2: (to: DevicePtr, from: DevicePtr) => device(to), device(from);
    cuMemcpyHtoA_v2 / cuMemcpyHtoAAsync_v2: (to: Array, x: usize, from: HostPtr) => array(to, x), host(from);
    cuMemcpyAtoH_v2 / cuMemcpyAtoHAsync_v2: (to: HostPtr, from: Array, x: usize) => host(to), array(from, x);
    cuMemcpyDtoA_v2: (to: Array, x: usize, from: DevicePtr) => array(to, x), device(from);
    cuMemcpyAtoD_v2: (to: DevicePtr, from: Array, x: usize) => device(to), array(from, x);
    cuMemcpyAtoA_v2: (to: Array, to_x: usize, from: Array, from_x: usize) => array(to, to_x), array(from, from_x);
}

pub fn cuMemcpy2D_v2(description: Option<&Memcpy2D>, stream: Stream) -> Result {
    copy(&(*given(description)?).into(), stream, Call::Plain)
}

pub fn cuMemcpy2DAsync_v2(description: Option<&Memcpy2D>, stream: Stream) -> Result {
    copy(&(*given(description)?).into(), stream, Call::Async)
}

pub fn cuMemcpy3D_v2(description: Option<&Memcpy3D>, stream: Stream) -> Result {
    copy(given(description)?, stream, Call::Plain)
}

pub fn cuMemcpy3DAsync_v2(description: Option<&Memcpy3D>, stream: Stream) -> Result {
    copy(given(description)?, stream, Call::Async)
}

fn peer_row(
    to: DevicePtr,
    to_context: Context,
    from: DevicePtr,
    from_context: Context,
    len: usize,
) -> Result<Memcpy3D> {
    let side = |address, context| {
        context::get(context).map(|_| CopySide {
            context,
            ..device(address)
        })
    };
    Ok(row(side(to, to_context)?, side(from, from_context)?, len))
}

pub fn cuMemcpyPeer(
    to: DevicePtr,
    to_context: Context,
    from: DevicePtr,
    from_context: Context,
    len: usize,
    stream: Stream,
) -> Result {
    cuMemcpy3DPeer(
        Some(&peer_row(to, to_context, from, from_context, len)?),
        stream,
    )
}

pub fn cuMemcpyPeerAsync(
    to: DevicePtr,
    to_context: Context,
    from: DevicePtr,
    from_context: Context,
    len: usize,
    stream: Stream,
) -> Result {
    copy(
        &peer_row(to, to_context, from, from_context, len)?,
        stream,
        Call::Async,
    )
}

fn peers(description: &Memcpy3D) -> Result<[Arc<context::Context>; 2]> {
    Ok([
        context::usable(description.source.context)?,
        context::usable(description.destination.context)?,
    ])
}

/// The copy orders against the default streams of both contexts, as well as the current one's.
pub fn cuMemcpy3DPeer(description: Option<&Memcpy3D>, stream: Stream) -> Result {
    let [source, destination] = peers(given(description)?)?;
    let own = stream::get(stream)?;
    capture::forbid_in(&own)?;
    let others = [
        stream::get(source.legacy_stream)?,
        stream::get(destination.legacy_stream)?,
    ];
    others
        .iter()
        .for_each(|other| own.follow(other.unfinished()));
    copy(given(description)?, stream, Call::Plain)?;
    others
        .iter()
        .for_each(|other| other.follow(own.queue.unfinished()));
    Ok(())
}

pub fn cuMemcpy3DPeerAsync(description: Option<&Memcpy3D>, stream: Stream) -> Result {
    peers(given(description)?)?;
    copy(given(description)?, stream, Call::Async)
}

/// One of `values` for each of `count` entries of a batch, given the entry at which each starts.
pub(super) fn spread<'a, T>(
    values: &'a [T],
    starts: &'a [usize],
    count: usize,
) -> Result<impl Iterator<Item = &'a T>> {
    valid(
        starts.first() == Some(&0)
            && starts.is_sorted_by(|a, b| a < b)
            && starts.last() < Some(&count),
    )?;
    Ok((0..count).map(|index| &values[starts.partition_point(|&start| start <= index) - 1]))
}

/// Checks every copy of a batch before it starts any.
fn copy_batch(
    copies: impl Iterator<Item = Result<(Memcpy3D, SourceAccessOrder)>>,
    failed: Out<usize>,
    stream: Stream,
) -> Result {
    let stream = stream::get(stream)?;
    valid(stream.role != stream::Role::Legacy)?;
    capture::forbid_in(&stream)?;
    let mut transfers = Vec::new();
    for (index, copy) in copies.enumerate() {
        failed.offer(index);
        let (description, order) = copy?;
        valid(order != SourceAccessOrder::INVALID && order.name().is_some())?;
        transfers.push((given(Transfer::new(&description)?)?, order));
    }
    failed.offer(usize::MAX);
    valid(!transfers.is_empty())?;
    transfers
        .into_iter()
        .try_for_each(|(transfer, order)| match order {
            SourceAccessOrder::DURING_API_CALL => start(transfer.staged()?, &stream, Call::Async),
            // Even pageable memory is read in its turn.
            SourceAccessOrder::STREAM => stream.submit(Work::Copy(Arc::new(transfer))),
            _ => start(transfer, &stream, Call::Async),
        })
}

pub fn cuMemcpyBatchAsync(
    destinations: Option<&[DevicePtr]>,
    sources: Option<&[DevicePtr]>,
    lens: Option<&[usize]>,
    count: usize,
    attributes: Option<&[CopyAttributes]>,
    starts: Option<&[usize]>,
    _attribute_count: usize,
    failed: Out<usize>,
    stream: Stream,
) -> Result {
    failed.offer(usize::MAX);
    let (destinations, sources, lens) = (given(destinations)?, given(sources)?, given(lens)?);
    let copies = spread(given(attributes)?, given(starts)?, count)?
        .enumerate()
        .map(|(index, attributes)| {
            Ok((
                row(
                    unified(destinations[index]),
                    unified(sources[index]),
                    lens[index],
                ),
                attributes.source_access,
            ))
        });
    copy_batch(copies, failed, stream)
}

/// A copy whose extents count elements, as one whose widths count bytes.
fn in_bytes(copy: &BatchCopy3D) -> Result<Memcpy3D> {
    let element = |side: &CopyOperand| match side.kind {
        OperandType::ARRAY => Ok(Some(array::get(side.operand.member())?.element.bytes())),
        OperandType::POINTER => Ok(None),
        _ => Err(Status::INVALID_VALUE),
    };
    let (from, to) = (element(&copy.source)?, element(&copy.destination)?);
    valid(from.zip(to).is_none_or(|(from, to)| from == to))?;
    let bytes = |elements: usize| given(elements.checked_mul(from.or(to).unwrap_or(1)));
    let [width, height, depth] = copy.extent;
    let side = |side: &CopyOperand| -> Result<CopySide> {
        if side.kind == OperandType::ARRAY {
            let ArrayOperand {
                array: handle,
                offset: [x, y, z],
            } = side.operand.member();
            return Ok(CopySide {
                y,
                z,
                ..array(handle, bytes(x)?)
            });
        }
        let PointerOperand {
            address,
            row_len,
            layer_height,
            ..
        } = side.operand.member();
        let or_packed = |given, packed| if given == 0 { packed } else { given };
        Ok(CopySide {
            pitch: bytes(or_packed(row_len, width))?,
            height: or_packed(layer_height, height),
            ..unified(address)
        })
    };
    Ok(Memcpy3D {
        source: side(&copy.source)?,
        destination: side(&copy.destination)?,
        width: bytes(width)?,
        height,
        depth,
    })
}

pub fn cuMemcpy3DBatchAsync(
    _count: usize,
    copies: Option<&[BatchCopy3D]>,
    failed: Out<usize>,
    flags: u64,
    stream: Stream,
) -> Result {
    failed.offer(usize::MAX);
    valid(flags == 0)?;
    copy_batch(
        given(copies)?
            .iter()
            .map(|copy| Ok((in_bytes(copy)?, copy.source_access))),
        failed,
        stream,
    )
}
