//! Captures and graphs.

use std::ffi::CString;
use std::fs::File;
use std::io::Read;
use std::os::fd::AsRawFd;

use margay_abi::*;
use margay_wire::command::MAX_MESSAGE_LEN;
use margay_wire::messages::{Bytes, Callback, CaptureInfo};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::callbacks::{self, Uses};
use crate::frame::Frame;

pub fn margayCaptureInfo(frame: &mut Frame<'_>, stream: Stream, info: &mut CaptureInfo) -> Result {
    let (mut graph, mut nodes, mut edges, mut count) =
        (Graph::NULL, HostPtr::NULL, HostPtr::NULL, 0);
    // SAFETY: the handle is the driver's, the pointers are to locals, and the lists that it
    // returns last until the stream's next call.
    let nodes = unsafe {
        frame.driver().cuStreamGetCaptureInfo_v3(
            stream,
            &mut info.status,
            &mut info.id,
            &mut graph,
            &mut nodes,
            &mut edges,
            &mut count,
        )?;
        if info.status != CaptureStatus::ACTIVE {
            return Ok(());
        }
        info.edges = edges
            .slice(count)
            .map_or_else(|_| vec![EdgeData::default(); count], <[_]>::to_vec);
        nodes.slice::<GraphNode>(count)?
    };
    info.graph = frame.objects().reveal(graph, [0, 0]);
    info.dependencies = nodes
        .iter()
        .map(|&node| frame.objects().reveal(node, [info.graph.0, 0]))
        .collect();
    Ok(())
}

/// The driver writes to a file of ours, since the client's path means nothing here.
pub fn margayGraphDot(frame: &mut Frame<'_>, graph: Graph, flags: u32, text: &mut Bytes) -> Result {
    let file = File::from(
        memfd_create(c"graph", MemfdFlags::CLOEXEC).map_err(|_| Status::OPERATING_SYSTEM)?,
    );
    let path = CString::new(format!("/proc/self/fd/{}", file.as_raw_fd())).unwrap_or_default();
    // SAFETY: the handle is the driver's, and the path is a C string.
    unsafe {
        frame
            .driver()
            .cuGraphDebugDotPrint(graph, path.as_ptr(), flags)
    }?;
    file.take(MAX_MESSAGE_LEN as u64)
        .read_to_end(&mut text.0)
        .map(drop)
        .map_err(|_| Status::OPERATING_SYSTEM)
}

pub fn margayCreateUserObject(
    frame: &mut Frame<'_>,
    object: &mut UserObject,
    destructor: &Callback,
    references: u32,
    flags: u32,
) -> Result {
    let key = callbacks::register(
        *destructor,
        Uses::Destructor(frame.objects(), frame.newest_id),
    )?;
    // SAFETY: the pointer is to a local, and the function is this process's and takes a key.
    let outcome = unsafe {
        frame.driver().cuUserObjectCreate(
            object,
            key,
            callbacks::host_function(),
            references,
            flags,
        )
    };
    outcome.inspect_err(|_| _ = callbacks::consume(key))
}

pub fn margayGetNodeAttribute(
    frame: &mut Frame<'_>,
    node: GraphNode,
    attribute: &mut LaunchAttribute,
) -> Result {
    // SAFETY: the handle is the driver's, and the pointer is to a local.
    unsafe {
        frame
            .driver()
            .cuGraphKernelNodeGetAttribute(node, attribute.id, &mut attribute.value)
    }
}

pub fn margaySetNodeAttribute(
    frame: &mut Frame<'_>,
    node: GraphNode,
    attribute: &LaunchAttribute,
) -> Result {
    // SAFETY: the handle is the driver's, and the attribute was checked.
    unsafe {
        frame
            .driver()
            .cuGraphKernelNodeSetAttribute(node, attribute.id, &attribute.value)
    }
}

pub fn margayOutermostGraph(frame: &mut Frame<'_>, graph_or_node: u64, graph: &mut u64) -> Result {
    *graph = frame.objects().outermost_owner(graph_or_node);
    Ok(())
}

pub fn margayGetGraphMemAttribute(
    frame: &mut Frame<'_>,
    device: Device,
    attribute: GraphMemAttribute,
    value: &mut u64,
) -> Result {
    attribute.name().ok_or(Status::INVALID_VALUE)?;
    // SAFETY: every known attribute is one word.
    unsafe {
        frame
            .driver()
            .cuDeviceGetGraphMemAttribute(device, attribute, value)
    }
}

pub fn margaySetGraphMemAttribute(
    frame: &mut Frame<'_>,
    device: Device,
    attribute: GraphMemAttribute,
    value: u64,
) -> Result {
    attribute.name().ok_or(Status::INVALID_VALUE)?;
    // SAFETY: every known attribute is one word.
    unsafe {
        frame
            .driver()
            .cuDeviceSetGraphMemAttribute(device, attribute, &value)
    }
}
