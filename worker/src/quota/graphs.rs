//! The memory that a graph's allocation nodes will take when it is launched.

use std::collections::BTreeMap;
use std::ptr;

use margay_abi::*;
use rangemap::RangeSet;

/// One allocation node. Handles are the driver's.
pub struct Allocator {
    pub graph: Graph,
    pub node: GraphNode,
    pub params: MemAllocNodeParams,
}

/// Calls a function of the driver's that lists nodes: once for their count, and once for them.
pub fn list(ask: impl Fn(*mut GraphNode, *mut usize) -> Result) -> Result<Vec<GraphNode>> {
    let mut count = 0;
    ask(ptr::null_mut(), &mut count)?;
    let mut nodes = vec![GraphNode::NULL; count];
    if count > 0 {
        ask(nodes.as_mut_ptr(), &mut count)?;
    }
    nodes.truncate(count);
    Ok(nodes)
}

/// The allocation nodes of one of the driver's graphs, and of its children.
pub fn allocators(driver: &Driver, outermost: Graph) -> Result<Vec<Allocator>> {
    let (mut found, mut graphs) = (Vec::new(), vec![outermost]);
    while let Some(graph) = graphs.pop() {
        // SAFETY: the handles are the driver's, and the pointers are to locals of the stated lengths.
        unsafe {
            for node in list(|nodes, count| driver.cuGraphGetNodes(graph, nodes, count))? {
                let mut kind = NodeType::default();
                driver.cuGraphNodeGetType(node, &mut kind)?;
                if kind == NodeType::MEM_ALLOC {
                    let mut params = MemAllocNodeParams::default();
                    driver.cuGraphMemAllocNodeGetParams(node, &mut params)?;
                    found.push(Allocator {
                        graph,
                        node,
                        params,
                    });
                } else if kind == NodeType::GRAPH {
                    let mut child = Graph::NULL;
                    driver.cuGraphChildGraphNodeGetGraph(node, &mut child)?;
                    graphs.push(child);
                }
            }
        }
    }
    Ok(found)
}

/// What they need of each device. Allocations that share addresses take turns with the memory.
pub fn needs(allocators: &[Allocator]) -> impl Iterator<Item = (Device, u64)> {
    let mut addresses = BTreeMap::<Device, RangeSet<u64>>::new();
    for Allocator { params, .. } in allocators {
        let range = params.address..params.address.saturating_add(params.len as u64);
        if !range.is_empty() {
            addresses
                .entry(params.properties.location.id)
                .or_default()
                .insert(range);
        }
    }
    let size = |ranges: RangeSet<u64>| ranges.iter().map(|range| range.end - range.start).sum();
    addresses
        .into_iter()
        .map(move |(device, ranges)| (device, size(ranges)))
}
