//! Questions about addresses.

use std::sync::atomic::Ordering;

use margay_abi::PointerAttribute as A;
use margay_abi::*;

use crate::check::{given, valid};
use crate::memory::space::{self, Block, Kind, Residence};
use crate::{caller, context};

/// The value of an attribute, in the width that C gives it.
#[derive(Clone, Copy)]
enum Value {
    Narrow(u32),
    Wide(u64),
}

impl Value {
    fn flag(is_set: bool) -> Self {
        Self::Narrow(is_set.into())
    }

    fn write(self, place: HostPtr) -> Result {
        match self {
            Self::Narrow(value) => caller::write(place, value),
            Self::Wide(value) => caller::write(place, value),
        }
    }
}

/// An attribute of an address. Outside every block it has its null value.
fn value(attribute: A, address: DevicePtr, block: Option<&Block>) -> Result<Value> {
    let residence = block.map_or(Residence::Pageable, Block::residence);
    let wide = |get: &dyn Fn(&Block) -> u64| Value::Wide(block.map_or(0, get));
    let flag = |get: &dyn Fn(&Block) -> bool| Value::flag(block.is_some_and(get));
    Ok(match attribute {
        A::CONTEXT => wide(&|block| block.context.map_or(0, |owner| owner.handle.0)),
        A::MEMORY_TYPE => Value::Narrow(match residence {
            Residence::Pageable => 0,
            Residence::Pinned => MemoryType::HOST.0,
            Residence::Managed | Residence::Device => MemoryType::DEVICE.0,
        }),
        A::DEVICE_POINTER => wide(&|_| address),
        A::HOST_POINTER => Value::Wide(if residence == Residence::Device {
            0
        } else {
            address
        }),
        A::SYNC_MEMOPS => flag(&|block| block.sync_memops.load(Ordering::Relaxed)),
        A::BUFFER_ID | A::MEMORY_BLOCK_ID => wide(&|block| block.id),
        A::IS_MANAGED => Value::flag(residence == Residence::Managed),
        A::DEVICE_ORDINAL => Value::Narrow(
            block
                .map_or(DEVICE_INVALID, |block| block.device.ordinal)
                .cast_unsigned(),
        ),
        A::IS_LEGACY_CUDA_IPC_CAPABLE => flag(&|block| matches!(block.kind, Kind::Allocated(_))),
        A::RANGE_START_ADDR => wide(&|block| block.range().0),
        A::RANGE_SIZE => wide(&|block| block.range().1 as u64),
        A::MAPPING_BASE_ADDR => wide(&|block| block.start),
        A::MAPPING_SIZE => wide(&|block| block.reach as u64),
        A::MAPPED => flag(&|_| true),
        A::ALLOWED_HANDLE_TYPES => wide(&|block| block.shareable().0.into()),
        A::MEMPOOL_HANDLE => {
            wide(&|block| block.membership().map_or(0, |member| member.pool.handle.0))
        }
        A::IS_GPU_DIRECT_RDMA_CAPABLE | A::IS_HW_DECOMPRESS_CAPABLE => Value::flag(false),
        A::ACCESS_FLAGS => {
            let access = block
                .zip(context::current().ok())
                .map(|(block, context)| block.kernel_access(&context));
            Value::Narrow(access.unwrap_or(Access::NONE).0)
        }
        _ => return Err(Status::INVALID_VALUE),
    })
}

pub fn cuPointerGetAttribute(data: HostPtr, attribute: A, address: DevicePtr) -> Result {
    let block = given(space::find(address))?;
    valid(attribute != A::HOST_POINTER || block.residence() != Residence::Device)?;
    value(attribute, address, Some(&block))?.write(data)
}

pub fn cuPointerGetAttributes(
    count: u32,
    attributes: Option<&[A]>,
    data: Option<&[HostPtr]>,
    address: DevicePtr,
) -> Result {
    valid(count > 0)?;
    let block = space::find(address);
    let mut queries = given(attributes)?.iter().zip(given(data)?);
    queries.try_for_each(|(&attribute, &place)| {
        value(attribute, address, block.as_deref())?.write(place)
    })
}

pub fn cuPointerSetAttribute(value: Option<&u32>, attribute: A, address: DevicePtr) -> Result {
    valid(attribute == A::SYNC_MEMOPS)?;
    given(space::find(address))?
        .sync_memops
        .store(*given(value)? != 0, Ordering::Relaxed);
    Ok(())
}
