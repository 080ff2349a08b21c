//! Executable graphs, and the memory that they allocate.

use margay_abi::flags::instantiate::{AUTO_FREE_ON_LAUNCH, DEVICE_LAUNCH, KNOWN, UPLOAD};
use margay_abi::*;

use crate::check::{convert, ensure, given, known_flags, valid};
use crate::graph::exec::{EXECS, Exec};
use crate::graph::plan::{Action, Plan, Step};
use crate::graph::{GRAPHS, NODES, Operation, capture};
use crate::memory::graph_memory;
use crate::{context, device, output, stream};

fn instantiate(
    graph: Graph,
    params: &mut InstantiateParams,
    default_stream: Stream,
) -> Result<Exec> {
    (params.result, params.error_node) = (InstantiateResult::ERROR, GraphNode::NULL);
    context::current()?;
    let (graph, flags) = (GRAPHS.get(graph)?, convert(params.flags)?);
    known_flags(flags, KNOWN)?;
    if flags & DEVICE_LAUNCH != 0 {
        valid(flags & AUTO_FREE_ON_LAUNCH == 0)?;
        return Err(output::unsupported(
            "launching a graph from the device",
            "kernels cannot call the runtime",
        ));
    }
    let plan =
        Plan::new(&graph).inspect_err(|_| params.result = InstantiateResult::INVALID_STRUCTURE)?;
    let exec = Exec::new(&graph, plan, flags & !UPLOAD)?;
    if flags & UPLOAD != 0 {
        stream::get(params.upload_stream.or(default_stream))?;
        exec.upload()?;
    }
    params.result = InstantiateResult::SUCCESS;
    Ok(exec)
}

pub fn cuGraphInstantiateWithParams(
    created: Out<GraphExec>,
    graph: Graph,
    params: Out<InstantiateParams>,
    default_stream: Stream,
) -> Result {
    let (created, mut settings) = (created.require()?, params.get()?);
    let outcome = instantiate(graph, &mut settings, default_stream);
    params.set(settings)?;
    created.set(EXECS.add(outcome?));
    Ok(())
}

pub fn cuGraphInstantiateWithFlags(created: Out<GraphExec>, graph: Graph, flags: u64) -> Result {
    valid(flags & u64::from(UPLOAD) == 0)?;
    let params = &mut InstantiateParams {
        flags,
        ..Default::default()
    };
    cuGraphInstantiateWithParams(created, graph, params.into(), Stream::LEGACY)
}

pub fn cuGraphInstantiate_v2(
    created: Out<GraphExec>,
    graph: Graph,
    error_node: Out<GraphNode>,
    log: OutSlice<u8>,
    _len: usize,
) -> Result {
    error_node.offer(GraphNode::NULL);
    write_text(log.unwrap_or_default(), b"");
    cuGraphInstantiateWithFlags(created, graph, 0)
}

pub fn cuGraphExecUpdate_v2(exec: GraphExec, graph: Graph, info: Out<UpdateResultInfo>) -> Result {
    info.set(UpdateResultInfo {
        result: UpdateResult::ERROR,
        ..Default::default()
    })?;
    let (exec, new) = (EXECS.get(exec)?, Plan::new(&*GRAPHS.get(graph)?)?);
    let outcome = exec.edit(|plan| plan.updated(&new).map(|updated| *plan = updated));
    info.set(outcome.err().unwrap_or_default())?;
    ensure(outcome.is_ok(), Status::GRAPH_EXEC_UPDATE_FAILURE)
}

pub fn cuGraphExecUpdate(
    exec: GraphExec,
    graph: Graph,
    error_node: Out<GraphNode>,
    result: Out<UpdateResult>,
) -> Result {
    let mut info = UpdateResultInfo::default();
    let outcome = cuGraphExecUpdate_v2(exec, graph, (&mut info).into());
    error_node.offer(info.error_node);
    result.offer(info.result);
    outcome
}

/// Reads or changes the step of a node, which must still be in its graph.
fn with_step<T>(
    exec: GraphExec,
    node: GraphNode,
    editor: impl FnOnce(&mut Step) -> Result<T>,
) -> Result<T> {
    NODES.get(node)?;
    EXECS
        .get(exec)?
        .edit(|plan| editor(given(plan.step(node))?))
}

/// Changes what a node does in an executable graph, within the rules of updates.
pub(super) fn set_in_exec(exec: GraphExec, node: GraphNode, operation: Operation) -> Result {
    with_step(exec, node, |step| {
        let operation = match &step.action {
            Action::Simple(old) => operation.with_attributes_of(old)?,
            Action::Nested(_) => operation,
        };
        step.action = given(step.action.updated(&Action::new(operation)?, node).ok())?;
        Ok(())
    })
}

fn with_switch<T>(
    exec: GraphExec,
    node: GraphNode,
    editor: impl FnOnce(&mut bool) -> T,
) -> Result<T> {
    with_step(exec, node, |step| {
        valid(matches!(
            step.action.kind(),
            NodeType::KERNEL | NodeType::MEMCPY | NodeType::MEMSET
        ))?;
        Ok(editor(&mut step.enabled))
    })
}

pub fn cuGraphNodeSetEnabled(exec: GraphExec, node: GraphNode, enabled: u32) -> Result {
    with_switch(exec, node, |switch| *switch = enabled != 0)
}

pub fn cuGraphNodeGetEnabled(exec: GraphExec, node: GraphNode, enabled: Out<u32>) -> Result {
    enabled.set(with_switch(exec, node, |switch| *switch)?.into())
}

pub fn cuGraphExecGetFlags(exec: GraphExec, flags: Out<u64>) -> Result {
    flags.set(EXECS.get(exec)?.flags.into())
}

pub fn cuGraphExecDestroy(exec: GraphExec) -> Result {
    EXECS.remove(exec).map(drop)
}

pub fn cuGraphUpload(exec: GraphExec, stream: Stream) -> Result {
    capture::forbid_in(&*stream::get(stream)?)?;
    EXECS.get(exec)?.upload()
}

pub fn cuGraphLaunch(exec: GraphExec, stream: Stream) -> Result {
    let (exec, stream) = (EXECS.get(exec)?, stream::get(stream)?);
    capture::forbid_in(&stream)?;
    exec.launch(&stream)
}

pub fn cuDeviceGraphMemTrim(ordinal: Device) -> Result {
    graph_memory::trim(device::get(ordinal)?);
    Ok(())
}

/// Graphs share no memory here, so all that is reserved is in use by one.
pub fn cuDeviceGetGraphMemAttribute(
    ordinal: Device,
    attribute: GraphMemAttribute,
    value: Out<u64>,
) -> Result {
    let gauge = device::get(ordinal)?.graph_memory.lock();
    valid(attribute.name().is_some())?;
    value.set(if is_high(attribute) {
        gauge.high
    } else {
        gauge.current
    } as u64)
}

pub fn cuDeviceSetGraphMemAttribute(
    ordinal: Device,
    attribute: GraphMemAttribute,
    value: Option<&u64>,
) -> Result {
    let mut gauge = device::get(ordinal)?.graph_memory.lock();
    valid(is_high(attribute))?;
    gauge.reset_high(*given(value)?)
}

fn is_high(attribute: GraphMemAttribute) -> bool {
    matches!(
        attribute,
        GraphMemAttribute::USED_MEM_HIGH | GraphMemAttribute::RESERVED_MEM_HIGH
    )
}
