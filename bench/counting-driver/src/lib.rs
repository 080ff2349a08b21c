//! A driver that only counts launches and copies memory, for measuring what calls cost.
//!
//! It runs no kernel. Every kernel is taken to have three pointers and a 32-bit number for its
//! parameters, and a launch adds one to the 64-bit counter at the first. It checks nothing, so it
//! is for benchmarks alone.

use std::sync::atomic::{AtomicU64, Ordering};

use margay_abi::*;

/// The offset and size of each parameter.
const PARAMS: [(usize, usize); 4] = [(0, 8), (8, 8), (16, 8), (24, 4)];

macro_rules! exports {
    ($($name:ident($($param:tt: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, reason = "some calls touch no memory")]
        unsafe extern "C" fn $name($($param: $type),*) -> Status {
            // SAFETY: the caller passes what CUDA documents, and device memory is this process's.
            let body = || unsafe { $body };
            Status::from(body())
        }
    )*};
}

/// A handle that differs from all others.
fn fresh() -> u64 {
    static MADE: AtomicU64 = AtomicU64::new(1);
    MADE.fetch_add(1, Ordering::Relaxed) * 16
}

/// # Safety
/// `place` must be null or writable for a pointer.
unsafe fn allocate(place: HostPtr, len: usize) -> Result {
    // SAFETY: the size is a multiple of the alignment, and the caller vouches for `place`.
    unsafe {
        let memory = HostPtr::new(libc::aligned_alloc(4096, len.next_multiple_of(4096)));
        if memory.is_null() {
            Err(Status::OUT_OF_MEMORY)
        } else {
            place.write(memory)
        }
    }
}

/// # Safety
/// Both must be valid for `len` bytes.
unsafe fn copy(destination: HostPtr, source: HostPtr, len: usize) -> Result {
    // SAFETY: passed on to the caller.
    unsafe { destination.cast::<u8>().copy_from(source.cast(), len) };
    Ok(())
}

exports! {
    cuInit(_: u32) { Ok(()) }
    cuDriverGetVersion(version: HostPtr) { version.write(API_VERSION) }
    cuDeviceGetCount(count: HostPtr) { count.write(1_i32) }
    cuDeviceGetName(name: HostPtr, _: i32, _: Device) { name.write(*b"launch counter\0") }
    cuDeviceGetPCIBusId(id: HostPtr, _: i32, _: Device) { id.write(*b"0000:00:00.0\0") }
    cuDeviceGetUuid_v2(uuid: HostPtr, _: Device) { uuid.write(Uuid::default()) }
    cuDeviceTotalMem_v2(bytes: HostPtr, _: Device) { bytes.write(1_usize << 32) }
    cuDeviceGetAttribute(value: HostPtr, attribute: DeviceAttribute, _: Device) {
        match attribute {
            DeviceAttribute::MAX_GRID_DIM_X | DeviceAttribute::MAX_GRID_DIM_Y | DeviceAttribute::MAX_GRID_DIM_Z => value.write(i32::MAX),
            _ => Err(Status::INVALID_VALUE),
        }
    }
    cuDevicePrimaryCtxRetain(context: HostPtr, _: Device) { context.write(Context(8)) }
    cuCtxSetCurrent(_: Context) { Ok(()) }
    cuCtxSynchronize() { Ok(()) }

    cuModuleLoadData(module: HostPtr, _: HostPtr) { module.write(fresh()) }
    cuModuleLoadDataEx(module: HostPtr, _: HostPtr, _: u32, _: HostPtr, _: HostPtr) { module.write(fresh()) }
    cuModuleGetFunction(function: HostPtr, _: Module, _: HostPtr) { function.write(fresh()) }
    cuModuleUnload(_: Module) { Ok(()) }
    cuFuncGetParamInfo(_: Function, index: usize, offset: HostPtr, len: HostPtr) {
        let param = PARAMS.get(index).ok_or(Status::INVALID_VALUE)?;
        offset.write(param.0).and(len.write(param.1))
    }
    cuLaunchKernel(_: Function, _: u32, _: u32, _: u32, _: u32, _: u32, _: u32, _: u32, _: Stream, params: HostPtr, extra: HostPtr) {
        // An `extra` list gives its buffer first.
        let first: HostPtr = if params.is_null() { extra.read::<[HostPtr; 2]>()?[1] } else { params.read()? };
        let counter: HostPtr = first.read()?;
        counter.write(counter.read::<u64>()? + 1)
    }

    cuStreamCreate(stream: HostPtr, _: u32) { stream.write(fresh()) }
    cuStreamCreateWithPriority(stream: HostPtr, _: u32, _: i32) { stream.write(fresh()) }
    cuStreamSynchronize(_: Stream) { Ok(()) }
    cuEventCreate(event: HostPtr, _: u32) { event.write(fresh()) }
    cuEventDestroy_v2(_: Event) { Ok(()) }

    cuMemAlloc_v2(address: HostPtr, len: usize) { allocate(address, len) }
    cuMemAllocHost_v2(pointer: HostPtr, len: usize) { allocate(pointer, len) }
    cuMemFree_v2(address: HostPtr) {
        libc::free(address.cast());
        Ok(())
    }
    cuMemHostRegister_v2(_: HostPtr, _: usize, _: u32) { Ok(()) }
    cuMemHostUnregister(_: HostPtr) { Ok(()) }
    cuMemHostGetDevicePointer_v2(address: HostPtr, pointer: HostPtr, _: u32) { address.write(pointer) }
    cuMemcpyHtoD_v2(destination: HostPtr, source: HostPtr, len: usize) { copy(destination, source, len) }
    cuMemcpyDtoH_v2(destination: HostPtr, source: HostPtr, len: usize) { copy(destination, source, len) }
}
