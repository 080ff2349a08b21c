//! The many forms of copy and memset, each as a linear copy, a box or a fill.

use margay_abi::*;

use super::{given, require};
use crate::copy::{Claim, Order, copy_box, copy_linear, fill};
use crate::forward;
use crate::session::session;

/// A type in which a call names one side of a copy.
trait Endpoint {
    /// The side of a box of one row that starts here.
    fn side(self) -> CopySide;
}

struct Unified(DevicePtr);

impl Endpoint for Unified {
    fn side(self) -> CopySide {
        CopySide {
            memory: MemoryType::UNIFIED,
            device: self.0,
            ..CopySide::default()
        }
    }
}

impl Endpoint for HostPtr {
    fn side(self) -> CopySide {
        Unified(self.address()).side()
    }
}

impl Endpoint for DevicePtr {
    fn side(self) -> CopySide {
        CopySide {
            memory: MemoryType::DEVICE,
            device: self,
            ..CopySide::default()
        }
    }
}

impl Endpoint for (DevicePtr, Context) {
    fn side(self) -> CopySide {
        CopySide {
            context: self.1,
            ..self.0.side()
        }
    }
}

impl Endpoint for (Array, usize) {
    fn side(self) -> CopySide {
        CopySide {
            memory: MemoryType::ARRAY,
            array: self.0,
            x: self.1,
            ..CopySide::default()
        }
    }
}

/// Copies `len` contiguous bytes.
unsafe fn copy(
    destination: impl Endpoint,
    source: impl Endpoint,
    len: usize,
    order: Order,
) -> Result {
    let (destination, source) = (destination.side(), source.side());
    let claimed = |side: &CopySide| {
        (
            side.device,
            if side.memory == MemoryType::DEVICE {
                Claim::Device
            } else {
                Claim::Anything
            },
        )
    };
    // SAFETY: passed on to the caller.
    unsafe {
        if destination.memory == MemoryType::ARRAY || source.memory == MemoryType::ARRAY {
            return copy_box(
                &Memcpy3D {
                    source,
                    destination,
                    width: len,
                    height: 1,
                    depth: 1,
                },
                order,
            );
        }
        copy_linear(
            claimed(&destination),
            claimed(&source),
            len,
            [destination.context, source.context],
            order,
        )
    }
}

fn require_peers(peers: [Context; 2]) -> Result {
    let registry = session()?.registry.read();
    peers
        .iter()
        .all(|peer| registry.contexts.contains_key(peer))
        .then_some(())
        .ok_or(Status::INVALID_CONTEXT)
}

/// A copy whose reserved fields, which are the contexts of one between peers, are null.
fn within_context(copy: Option<&Memcpy3D>) -> Result<&Memcpy3D> {
    given(copy.filter(|copy| copy.source.context.is_null() && copy.destination.context.is_null()))
}

fn between_peers(copy: Option<&Memcpy3D>) -> Result<&Memcpy3D> {
    given(copy).and_then(|copy| {
        require_peers([copy.destination.context, copy.source.context]).map(|()| copy)
    })
}

/// Declares a call's blocking form and its asynchronous one, if any. The body gets `order`.
macro_rules! forms {
    ($order:ident; $([$blocking:ident $(, $queued:ident)?] $params:tt => $body:expr;)*) => {$(
        forms!(@one $order = blocking, $blocking $params => $body);
        forms!(@maybe $order, [$($queued)?] $params => $body);
    )*};
    (@maybe $order:ident, [] $params:tt => $body:expr) => {};
    (@maybe $order:ident, [$name:ident] $params:tt => $body:expr) => {
        forms!(@one $order = queued, $name $params => $body);
    };
    (@one $order:ident = $form:ident, $name:ident($($param:ident: $type:ty),*) => $body:expr) => {
        #[allow(unused_unsafe, reason = "a memset takes no address of the program's")]
        pub unsafe fn $name($($param: $type,)* stream: Stream) -> Result {
            let $order = Order::$form(stream);
            // SAFETY: passed on to the caller.
            unsafe { $body }
        }
    };
}

forms! {
    order;
    [cuMemcpy, cuMemcpyAsync](to: DevicePtr, from: DevicePtr, len: usize) => copy(Unified(to), Unified(from), len, order);
    [cuMemcpyHtoD_v2, cuMemcpyHtoDAsync_v2](to: DevicePtr, from: HostPtr, len: usize) => copy(to, from, len, order);
    [cuMemcpyDtoH_v2, cuMemcpyDtoHAsync_v2](to: HostPtr, from: DevicePtr, len: usize) => copy(to, from, len, order);
    [cuMemcpyDtoD_v2, cuMemcpyDtoDAsync_v2](to: DevicePtr, from: DevicePtr, len: usize) => copy(to, from, len, order);
    [cuMemcpyPeer, cuMemcpyPeerAsync](to: DevicePtr, to_peer: Context, from: DevicePtr, from_peer: Context, len: usize) =>
        require_peers([to_peer, from_peer]).and_then(|()| copy((to, to_peer), (from, from_peer), len, order));

    [cuMemcpyDtoA_v2](to: Array, at: usize, from: DevicePtr, len: usize) => copy((to, at), from, len, order);
    [cuMemcpyAtoD_v2](to: DevicePtr, from: Array, at: usize, len: usize) => copy(to, (from, at), len, order);
    [cuMemcpyHtoA_v2, cuMemcpyHtoAAsync_v2](to: Array, at: usize, from: HostPtr, len: usize) => copy((to, at), from, len, order);
    [cuMemcpyAtoH_v2, cuMemcpyAtoHAsync_v2](to: HostPtr, from: Array, at: usize, len: usize) => copy(to, (from, at), len, order);
    [cuMemcpyAtoA_v2](to: Array, to_at: usize, from: Array, from_at: usize, len: usize) => copy((to, to_at), (from, from_at), len, order);

    [cuMemcpy2D_v2, cuMemcpy2DAsync_v2](flat: Option<&Memcpy2D>) => copy_box(&(*given(flat)?).into(), order);
    [cuMemcpy3D_v2, cuMemcpy3DAsync_v2](solid: Option<&Memcpy3D>) => copy_box(within_context(solid)?, order);
    [cuMemcpy3DPeer, cuMemcpy3DPeerAsync](solid: Option<&Memcpy3D>) => copy_box(between_peers(solid)?, order);

    [cuMemsetD8_v2, cuMemsetD8Async](to: DevicePtr, value: u8, count: usize) => set(to, 0, value, count, 1, order);
    [cuMemsetD16_v2, cuMemsetD16Async](to: DevicePtr, value: u16, count: usize) => set(to, 0, value, count, 1, order);
    [cuMemsetD32_v2, cuMemsetD32Async](to: DevicePtr, value: u32, count: usize) => set(to, 0, value, count, 1, order);
    [cuMemsetD2D8_v2, cuMemsetD2D8Async](to: DevicePtr, pitch: usize, value: u8, width: usize, height: usize) =>
        set(to, pitch, value, width, height, order);
    [cuMemsetD2D16_v2, cuMemsetD2D16Async](to: DevicePtr, pitch: usize, value: u16, width: usize, height: usize) =>
        set(to, pitch, value, width, height, order);
    [cuMemsetD2D32_v2, cuMemsetD2D32Async](to: DevicePtr, pitch: usize, value: u32, width: usize, height: usize) =>
        set(to, pitch, value, width, height, order);
}

fn set<T: Into<u32>>(
    destination: DevicePtr,
    pitch: usize,
    value: T,
    width: usize,
    height: usize,
    order: Order,
) -> Result {
    let element_size = size_of::<T>().try_into().unwrap_or(0);
    fill(
        MemsetNodeParams {
            destination,
            pitch,
            value: value.into(),
            element_size,
            width,
            height,
        },
        order,
    )
}

/// The indices at which each of a batch's settings starts to apply.
pub(super) fn batch_starts(starts: Option<&[usize]>, count: usize) -> Result<&[usize]> {
    given(starts.filter(|starts| {
        starts.first() == Some(&0)
            && starts.is_sorted_by(|a, b| a < b)
            && starts.last() < Some(&count)
    }))
}

/// Queues each copy of a batch, and says which one failed.
fn queue_batch(
    count: usize,
    failed: Out<'_, usize>,
    stream: Stream,
    queue: impl Fn(usize, Order) -> Result,
) -> Result {
    failed.offer(usize::MAX);
    require(count > 0 && stream.or(Stream::LEGACY) != Stream::LEGACY)?;
    (0..count).try_for_each(|index| {
        queue(index, Order::queued(stream)).inspect_err(|_| failed.offer(index))
    })
}

/// Honours a promise that a copy's source is read before the call returns. Pageable memory always is.
fn await_source(access: SourceAccessOrder, source: CopySide, stream: Stream) -> Result {
    require(access.name().is_some() && access != SourceAccessOrder::INVALID)?;
    let is_pinned = session()?
        .registry
        .read()
        .host_regions
        .find(source.device)
        .is_some();
    if access == SourceAccessOrder::DURING_API_CALL && is_pinned {
        super::cuStreamSynchronize(stream)
    } else {
        Ok(())
    }
}

pub unsafe fn cuMemcpyBatchAsync(
    destinations: Option<&[DevicePtr]>,
    sources: Option<&[DevicePtr]>,
    lens: Option<&[usize]>,
    count: usize,
    attributes: Option<&[CopyAttributes]>,
    attribute_starts: Option<&[usize]>,
    _attribute_count: usize,
    failed: Out<'_, usize>,
    stream: Stream,
) -> Result {
    let (destinations, sources, lens) = (given(destinations)?, given(sources)?, given(lens)?);
    let (attributes, starts) = (given(attributes)?, batch_starts(attribute_starts, count)?);
    queue_batch(count, failed, stream, |index, order| {
        let access = attributes[starts.partition_point(|&start| start <= index) - 1].source_access;
        // SAFETY: passed on to the caller.
        unsafe {
            copy(
                Unified(destinations[index]),
                Unified(sources[index]),
                lens[index],
                order,
            )
        }?;
        await_source(access, Unified(sources[index]).side(), stream)
    })
}

/// The size of an operand's elements, if it is an array.
fn element_size(operand: &CopyOperand) -> Result<Option<usize>> {
    if operand.kind != OperandType::ARRAY {
        return Ok(None);
    }
    let mut shape = Array3DDescriptor::default();
    forward::cuArray3DGetDescriptor_v2(
        (&mut shape).into(),
        operand.operand.member::<ArrayOperand>().array,
    )?;
    let channel = match shape.format {
        ArrayFormat::UNSIGNED_INT8 | ArrayFormat::SIGNED_INT8 => 1,
        ArrayFormat::UNSIGNED_INT16 | ArrayFormat::SIGNED_INT16 | ArrayFormat::HALF => 2,
        ArrayFormat::UNSIGNED_INT32 | ArrayFormat::SIGNED_INT32 | ArrayFormat::FLOAT => 4,
        _ => {
            return Err(crate::report::refuse(
                "a batched copy of an array in a packed or planar format",
                "use cuMemcpy3DAsync",
            ));
        }
    };
    Ok(Some(channel * shape.channels as usize))
}

fn batched_box(batched: &BatchCopy3D) -> Result<Memcpy3D> {
    let element = element_size(&batched.source)?
        .or(element_size(&batched.destination)?)
        .unwrap_or(1);
    let [width, height, depth] = batched.extent;
    require(!batched.extent.contains(&0))?;
    let bytes = |elements: usize| given(elements.checked_mul(element));
    let side = |operand: &CopyOperand| match operand.kind {
        OperandType::ARRAY => {
            let ArrayOperand {
                array,
                offset: [x, y, z],
            } = operand.operand.member();
            Ok(CopySide {
                y,
                z,
                ..(array, bytes(x)?).side()
            })
        }
        OperandType::POINTER => {
            let PointerOperand {
                address,
                row_len,
                layer_height,
                ..
            } = operand.operand.member();
            let or_packed = |given, packed| if given == 0 { packed } else { given };
            Ok(CopySide {
                pitch: bytes(or_packed(row_len, width))?,
                height: or_packed(layer_height, height),
                ..Unified(address).side()
            })
        }
        _ => Err(Status::INVALID_VALUE),
    };
    Ok(Memcpy3D {
        source: side(&batched.source)?,
        destination: side(&batched.destination)?,
        width: bytes(width)?,
        height,
        depth,
    })
}

pub unsafe fn cuMemcpy3DBatchAsync(
    count: usize,
    copies: Option<&[BatchCopy3D]>,
    failed: Out<'_, usize>,
    flags: u64,
    stream: Stream,
) -> Result {
    let copies = given(copies.filter(|_| flags == 0))?;
    queue_batch(count, failed, stream, |index, order| {
        let copy = batched_box(&copies[index])?;
        // SAFETY: passed on to the caller.
        unsafe { copy_box(&copy, order) }?;
        await_source(copies[index].source_access, copy.source, stream)
    })
}
