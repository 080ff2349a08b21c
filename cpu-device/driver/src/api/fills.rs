//! Memsets.

use std::sync::Arc;

use margay_abi::*;

use super::copies::Call;
use crate::check::convert;
use crate::memory::space::Residence;
use crate::stream;
use crate::work::{Fill, Work};

fn fill<T: Into<u32>>(
    destination: DevicePtr,
    pitch: usize,
    value: T,
    [width, height]: [usize; 2],
    stream: Stream,
    call: Call,
) -> Result {
    let stream = stream::get(stream)?;
    let (value, element_size) = (value.into(), convert(size_of::<T>())?);
    let Some(fill) = Fill::new(&MemsetNodeParams {
        destination,
        pitch,
        value,
        element_size,
        width,
        height,
    })?
    else {
        return Ok(());
    };
    let host_can_see = fill.place().residence != Residence::Device;
    let waits =
        call == Call::Plain && (host_can_see || fill.sync_memops() || stream.context.sync_memops());
    let work = Work::Fill(Arc::new(fill));
    if waits {
        stream.complete(work)
    } else {
        stream.submit(work)
    }
}

macro_rules! fills {
    ($($call:ident $type:ty: $row:ident, $rows:ident;)*) => {$(
        pub fn $row(destination: DevicePtr, value: $type, count: usize, stream: Stream) -> Result {
            fill(destination, 0, value, [count, 1], stream, Call::$call)
        }

        pub fn $rows(destination: DevicePtr, pitch: usize, value: $type, width: usize, height: usize, stream: Stream) -> Result {
            fill(destination, pitch, value, [width, height], stream, Call::$call)
        }
    )*};
}

fills! {
    Plain u8: cuMemsetD8_v2, cuMemsetD2D8_v2;
    Plain u16: cuMemsetD16_v2, cuMemsetD2D16_v2;
    Plain u32: cuMemsetD32_v2, cuMemsetD2D32_v2;
    Async u8: cuMemsetD8Async, cuMemsetD2D8Async;
    Async u16: cuMemsetD16Async, cuMemsetD2D16Async;
    Async u32: cuMemsetD32Async, cuMemsetD2D32Async;
}
