//! Clears the memory of a graph's allocation nodes, each time that the graph is launched.

use std::ffi::CStr;
use std::ptr::null;

use margay_abi::*;
use parking_lot::Mutex;

use super::clear::on_device;
use super::graphs::Allocator;
use crate::client::Client;

/// A thread clears 16 bytes at a time, and the first few also a byte each of what is left.
const CLEARING_KERNEL: &CStr = c".version 7.0
.target sm_50
.address_size 64
.visible .entry clear(.param .u64 start, .param .u64 len) {
    .reg .u32 %thread, %block, %width, %blocks, %zero;
    .reg .u64 %start, %len, %whole, %index, %offset, %stride, %at;
    .reg .pred %past;
    ld.param.u64 %start, [start];
    ld.param.u64 %len, [len];
    mov.u32 %zero, 0;
    mov.u32 %thread, %tid.x;
    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mov.u32 %blocks, %nctaid.x;
    mad.lo.u32 %thread, %block, %width, %thread;
    cvt.u64.u32 %index, %thread;
    shl.b64 %offset, %index, 4;
    mul.wide.u32 %stride, %blocks, %width;
    shl.b64 %stride, %stride, 4;
    and.b64 %whole, %len, -16;
next:
    setp.ge.u64 %past, %offset, %whole;
    @%past bra rest;
    add.u64 %at, %start, %offset;
    st.global.v4.u32 [%at], {%zero, %zero, %zero, %zero};
    add.u64 %offset, %offset, %stride;
    bra next;
rest:
    add.u64 %offset, %whole, %index;
    setp.ge.u64 %past, %offset, %len;
    add.u64 %at, %start, %offset;
    @!%past st.global.u8 [%at], %zero;
    ret;
}";
const CLEARING_BLOCK: u32 = 256;
const MOST_CLEARING_BLOCKS: u32 = 4096;

/// The clearing kernel in the current context.
fn clearing_kernel(driver: &Driver) -> Result<Function> {
    static KERNEL: Mutex<Kernel> = Mutex::new(Kernel::NULL);
    let (mut kernel, mut library, mut function) = (KERNEL.lock(), Library::NULL, Function::NULL);
    let image = HostPtr::new(CLEARING_KERNEL.as_ptr());
    // SAFETY: the pointers are to locals and constants, and the lists of options are empty.
    unsafe {
        if kernel.is_null() {
            driver.cuLibraryLoadData(
                &mut library,
                image,
                null(),
                std::ptr::null_mut(),
                0,
                null(),
                null(),
                0,
            )?;
            driver.cuLibraryGetKernel(&mut *kernel, library, c"clear".as_ptr())?;
        }
        driver.cuKernelGetFunction(&mut function, *kernel)?;
    }
    Ok(function)
}

/// Puts a node that clears a graph's allocation between it and all that depends on it, unless one
/// is there. It is a kernel, because NVIDIA's driver refuses a memset of memory that the graph
/// already has a node to free.
pub fn allocator(client: &Client, allocator: &Allocator) -> Result {
    let (
        driver,
        &Allocator {
            graph,
            node,
            params,
        },
    ) = (&client.driver, allocator);
    let dependents = |of| {
        // SAFETY: the handle is the driver's, and `list` gives room for as many as it says.
        super::graphs::list(|nodes, count| unsafe {
            driver.cuGraphNodeGetDependentNodes(of, nodes, count)
        })
    };
    on_device(client, params.properties.location.id, || {
        let arguments = [HostPtr::new(&params.address), HostPtr::new(&params.len)];
        let blocks = params.len / (16 * CLEARING_BLOCK as usize) + 1;
        let wanted = KernelNodeParams {
            function: clearing_kernel(driver)?,
            grid_x: blocks
                .try_into()
                .unwrap_or(u32::MAX)
                .min(MOST_CLEARING_BLOCKS),
            grid_y: 1,
            grid_z: 1,
            block_x: CLEARING_BLOCK,
            block_y: 1,
            block_z: 1,
            params: HostPtr::new(&arguments),
            ..KernelNodeParams::default()
        };
        // SAFETY: the handles are the driver's, and the pointers are to locals of the stated lengths.
        unsafe {
            let clears = |&other: &GraphNode| {
                let (mut kind, mut found) = (NodeType::default(), KernelNodeParams::default());
                driver.cuGraphNodeGetType(other, &mut kind).is_ok()
                    && kind == NodeType::KERNEL
                    && driver
                        .cuGraphKernelNodeGetParams_v2(other, &mut found)
                        .is_ok()
                    && found.function == wanted.function
            };
            let mut users = dependents(node)?;
            let mut clearing = users.iter().copied().find(clears).unwrap_or_default();
            match clearing.is_null() {
                true => driver.cuGraphAddKernelNode_v2(&mut clearing, graph, &node, 1, &wanted),
                // The client can have changed it.
                false => driver.cuGraphKernelNodeSetParams_v2(clearing, &wanted),
            }?;
            let behind = dependents(clearing)?;
            users.retain(|user| *user != clearing && !behind.contains(user));
            let follow = |user| driver.cuGraphAddDependencies(graph, &clearing, user, 1);
            users.iter().map(std::ptr::from_ref).try_for_each(follow)
        }
    })
}
