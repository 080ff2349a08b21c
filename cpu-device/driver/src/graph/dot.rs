//! Describes a graph in Graphviz's DOT language.

use std::fmt::{self, Display, Formatter};

use super::{Graph, Operation};
use crate::work::Work;

/// Displays a graph as a DOT file.
pub struct Dot<'a>(pub &'a Graph);

impl Display for Dot<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "digraph dot {{")?;
        write_cluster(f, self.0)?;
        writeln!(f, "}}")
    }
}

fn write_cluster(f: &mut Formatter<'_>, graph: &Graph) -> fmt::Result {
    let contents = graph.contents.lock();
    writeln!(f, "subgraph cluster_{0} {{\nlabel=\"graph {0}\";", graph.id)?;
    for node in &contents.nodes {
        let operation = node.operation();
        let label = format!("{:?}\n{}", operation.kind(), details(&operation));
        writeln!(f, "\"{:?}\" [label={:?}];", node.handle, label.trim_end())?;
        if let Operation::Child(child) = operation {
            write_cluster(f, &child.0)?;
        }
    }
    for edge in &contents.edges {
        writeln!(f, "\"{:?}\" -> \"{:?}\";", edge.from, edge.to)?;
    }
    writeln!(f, "}}")
}

fn details(operation: &Operation) -> String {
    match operation {
        Operation::Work(Work::Kernel(launch)) => {
            format!(
                "{}<<<{},{}>>>",
                launch.function.kernel().name,
                launch.geometry.grid,
                launch.geometry.block
            )
        }
        Operation::Work(Work::Routine(routine)) => routine.name.to_string_lossy().into_owned(),
        Operation::Work(Work::Copy(transfer)) => format!("{} bytes", transfer.len()),
        Operation::Work(Work::Fill(fill)) => format!("{:#x}", fill.description.destination),
        Operation::Child(child) => format!("graph {}", child.0.id),
        Operation::Record(event) | Operation::Wait(event) => format!("{:?}", event.handle),
        Operation::Allocate(allocation) | Operation::Free(allocation) => {
            format!(
                "{} bytes at {:#x}",
                allocation.block.0.len,
                allocation.address()
            )
        }
        _ => String::new(),
    }
}
