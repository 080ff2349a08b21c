//! Copies.

use margay_abi::*;
use margay_cudart_abi::codes::INVALID_PITCH_VALUE;
use margay_cudart_abi::*;

use crate::context::primary;
use crate::copy::{self, Linear, Order, Run, Side};
use crate::cu;
use crate::errors::required;

/// Defines a copy's plain function, and its `Async` one if it has one, around one body.
macro_rules! copies {
    ($($plain:ident $(, $async:ident)?: $params:tt |$order:ident| $body:block)*) => {$(
        copies!(@one Plain [$plain] $params $order $body);
        copies!(@one Async [$($async)?] $params $order $body);
    )*};
    (@one $when:ident [] $($rest:tt)*) => {};
    (@one $when:ident [$name:ident] ($($param:ident: $type:ty),*) $order:ident $body:block) => {
        pub fn $name($($param: $type,)* stream: Stream) -> Result {
            let $order = Order::$when(stream);
            $body
        }
    };
}

copies! {
    cudaMemcpy, cudaMemcpyAsync:
    (destination: DevicePtr, source: DevicePtr, len: usize, kind: CopyKind) |order| {
        Linear { destination, source, len, kind }.run(order)
    }

    cudaMemcpyToSymbol, cudaMemcpyToSymbolAsync:
    (symbol: HostPtr, source: DevicePtr, len: usize, offset: usize, kind: CopyKind) |order| {
        Linear::to_symbol(symbol, source, len, offset, kind)?.run(order)
    }

    cudaMemcpyFromSymbol, cudaMemcpyFromSymbolAsync:
    (destination: DevicePtr, symbol: HostPtr, len: usize, offset: usize, kind: CopyKind) |order| {
        Linear::from_symbol(destination, symbol, len, offset, kind)?.run(order)
    }

    cudaMemcpy2D, cudaMemcpy2DAsync:
    (to: DevicePtr, to_pitch: usize, from: DevicePtr, from_pitch: usize,
     width: usize, height: usize, kind: CopyKind) |order| {
        let (to, from) = (rows(to, to_pitch, width)?, rows(from, from_pitch, width)?);
        rectangle(to, from, width, height, kind, order)
    }

    cudaMemcpy2DToArray, cudaMemcpy2DToArrayAsync:
    (to: Array, x: usize, y: usize, from: DevicePtr, pitch: usize,
     width: usize, height: usize, kind: CopyKind) |order| {
        rectangle(Side::array(to, x, y)?, rows(from, pitch, width)?, width, height, kind, order)
    }

    cudaMemcpy2DFromArray, cudaMemcpy2DFromArrayAsync:
    (to: DevicePtr, pitch: usize, from: Array, x: usize, y: usize,
     width: usize, height: usize, kind: CopyKind) |order| {
        rectangle(rows(to, pitch, width)?, Side::array(from, x, y)?, width, height, kind, order)
    }

    cudaMemcpy2DArrayToArray:
    (to: Array, to_x: usize, to_y: usize, from: Array, from_x: usize, from_y: usize,
     width: usize, height: usize, kind: CopyKind) |order| {
        let (to, from) = (Side::array(to, to_x, to_y)?, Side::array(from, from_x, from_y)?);
        rectangle(to, from, width, height, kind, order)
    }

    cudaMemcpyToArray, cudaMemcpyToArrayAsync:
    (to: Array, x: usize, y: usize, from: DevicePtr, len: usize, kind: CopyKind) |order| {
        copy::run_wrapping(Run::in_array(to, x, y, len)?, Run::Linear(from), len, kind, order)
    }

    cudaMemcpyFromArray, cudaMemcpyFromArrayAsync:
    (to: DevicePtr, from: Array, x: usize, y: usize, len: usize, kind: CopyKind) |order| {
        copy::run_wrapping(Run::Linear(to), Run::in_array(from, x, y, len)?, len, kind, order)
    }

    cudaMemcpyArrayToArray:
    (to: Array, to_x: usize, to_y: usize, from: Array, from_x: usize, from_y: usize,
     len: usize, kind: CopyKind) |order| {
        let to = Run::in_array(to, to_x, to_y, len)?;
        copy::run_wrapping(to, Run::in_array(from, from_x, from_y, len)?, len, kind, order)
    }

    cudaMemcpy3D, cudaMemcpy3DAsync: (copy: Option<&Copy3D>) |order| {
        copy::run(&copy::to_driver(required(copy)?)?, order)
    }

    cudaMemcpy3DPeer, cudaMemcpy3DPeerAsync: (copy: Option<&PeerCopy3D>) |order| {
        box_between_peers(required(copy)?, order)
    }
}

fn rows(address: DevicePtr, pitch: usize, width: usize) -> Result<Side> {
    if width > pitch {
        return Err(INVALID_PITCH_VALUE);
    }
    Ok(Side::rows(address, pitch))
}

fn rectangle(
    to: Side,
    from: Side,
    width: usize,
    height: usize,
    kind: CopyKind,
    order: Order,
) -> Result {
    let extent = Extent {
        width,
        height,
        depth: 1,
    };
    copy::run(&copy::describe(to, from, extent, kind)?, order)
}

fn box_between_peers(peers: &PeerCopy3D, order: Order) -> Result {
    let local = Copy3D {
        source: peers.source,
        destination: peers.destination,
        extent: peers.extent,
        kind: CopyKind::DeviceToDevice,
        padding: 0,
    };
    let mut copy = copy::to_driver(&local)?;
    copy.source.context = primary(peers.source_device)?;
    copy.destination.context = primary(peers.destination_device)?;
    match order {
        _ if copy::is_empty(&copy) => Ok(()),
        Order::Plain(default_stream) => cu::cuMemcpy3DPeer(Some(&copy), default_stream),
        Order::Async(stream) => cu::cuMemcpy3DPeerAsync(Some(&copy), stream),
    }
}

pub fn cudaMemcpyPeer(
    to: DevicePtr,
    to_device: Device,
    from: DevicePtr,
    from_device: Device,
    len: usize,
) -> Result {
    cu::cuMemcpyPeer(
        to,
        primary(to_device)?,
        from,
        primary(from_device)?,
        len,
        Stream::LEGACY,
    )
}

pub fn cudaMemcpyPeerAsync(
    to: DevicePtr,
    to_device: Device,
    from: DevicePtr,
    from_device: Device,
    len: usize,
    stream: Stream,
) -> Result {
    cu::cuMemcpyPeerAsync(
        to,
        primary(to_device)?,
        from,
        primary(from_device)?,
        len,
        stream,
    )
}
