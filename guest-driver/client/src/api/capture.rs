//! Stream capture. While one is open every call waits, since any may break its rules.

use margay_abi::*;
use margay_wire::calls;
use margay_wire::messages::CaptureInfo;

use crate::forward;
use crate::marshal::keep;
use crate::session::session;

fn begin(stream: Stream, call: impl FnOnce() -> Result) -> Result {
    let session = session()?;
    session.update_hazards(|registry| {
        let capture = registry.capture_on(stream);
        registry.captures.push(capture);
    });
    call().inspect_err(|_| session.update_hazards(|registry| registry.end_capture(stream)))
}

pub fn cuStreamBeginCapture_v2(stream: Stream, mode: CaptureMode) -> Result {
    begin(stream, || forward::cuStreamBeginCapture_v2(stream, mode))
}

pub fn cuStreamBeginCaptureToGraph(
    stream: Stream,
    graph: Graph,
    dependencies: Option<&[GraphNode]>,
    edges: Option<&[EdgeData]>,
    count: usize,
    mode: CaptureMode,
) -> Result {
    begin(stream, || {
        forward::cuStreamBeginCaptureToGraph(stream, graph, dependencies, edges, count, mode)
    })
}

pub fn cuStreamEndCapture(stream: Stream, graph: Out<'_, Graph>) -> Result {
    let outcome = forward::cuStreamEndCapture(stream, graph);
    // Some failures end the capture and some do not.
    let mut status = CaptureStatus::NONE;
    if outcome.is_ok()
        || (forward::cuStreamIsCapturing(stream, (&mut status).into()).is_ok()
            && status == CaptureStatus::NONE)
    {
        session()?.update_hazards(|registry| registry.end_capture(stream));
    }
    outcome
}

/// Whether `stream` is valid, and certainly not being captured. Frameworks ask at every allocation.
fn is_plainly_idle(stream: Stream) -> Result<bool> {
    let session = session()?;
    Ok(session.may_defer() && session.registry.read().ready(stream).is_some())
}

pub fn cuStreamIsCapturing(stream: Stream, status: Out<'_, CaptureStatus>) -> Result {
    if is_plainly_idle(stream)? {
        status.set(CaptureStatus::NONE)
    } else {
        forward::cuStreamIsCapturing(stream, status)
    }
}

pub fn cuStreamGetCaptureInfo_v3(
    stream: Stream,
    status: Out<'_, CaptureStatus>,
    id: Out<'_, u64>,
    graph: Out<'_, Graph>,
    dependencies: Out<'_, HostPtr>,
    edges: Out<'_, HostPtr>,
    count: Out<'_, usize>,
) -> Result {
    let mut info = CaptureInfo::default();
    if !is_plainly_idle(stream)? {
        forward::margayCaptureInfo(stream, &mut info)?;
    }
    super::require(edges.is_null() || !dependencies.is_null())?;
    if edges.is_null()
        && !dependencies.is_null()
        && info.edges.iter().any(|edge| *edge != EdgeData::default())
    {
        return Err(Status::LOSSY_QUERY);
    }
    status.set(info.status)?;
    if info.status == CaptureStatus::ACTIVE {
        let owner = if stream == Stream::PER_THREAD {
            crate::thread::id() as u64
        } else {
            stream.0
        };
        let key = (owner, calls::margayCaptureInfo.number);
        id.offer(info.id);
        graph.offer(info.graph);
        dependencies.offer(keep(key, 0, &info.dependencies));
        edges.offer(keep(key, 1, &info.edges));
        count.offer(info.dependencies.len());
    }
    Ok(())
}
