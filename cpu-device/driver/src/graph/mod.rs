//! Graphs: their nodes, their edges, and the rules for changing them.

pub mod capture;
pub mod dot;
pub mod exec;
pub mod plan;
pub mod user_object;

use std::collections::{BTreeMap, BTreeSet};
use std::iter::successors;
use std::sync::{Arc, OnceLock, Weak};

use margay_abi::{self as abi, EdgeData, GraphNode, HostPtr, NodeType, Result, Status};
use parking_lot::Mutex;

use crate::check::{ensure, given, valid};
use crate::event::Event;
use crate::memory::graph_memory::GraphAllocation;
use crate::registry::{Registry, new_handle, unique_id};
use crate::work::Work;

/// How deeply graphs may be embedded in one another. It bounds every recursion over them.
const MAX_NESTING: usize = 64;

/// Every graph, embedded or not.
pub static GRAPHS: Registry<abi::Graph, Graph> = Registry::new(Status::INVALID_VALUE);
/// The nodes of every graph.
pub static NODES: Registry<GraphNode, Node> = Registry::new(Status::INVALID_VALUE);

/// What a node does.
#[derive(Clone)]
pub enum Operation {
    /// Nothing.
    Empty,
    /// Something that a stream can do.
    Work(Work),
    /// Runs another graph.
    Child(Arc<Embedded>),
    /// Records an event.
    Record(Arc<Event>),
    /// Waits for an event.
    Wait(Arc<Event>),
    /// Allocates.
    Allocate(Arc<GraphAllocation>),
    /// Frees.
    Free(Arc<GraphAllocation>),
}

impl Operation {
    /// The type of a node that does it.
    pub fn kind(&self) -> NodeType {
        match self {
            Self::Empty => NodeType::EMPTY,
            Self::Work(Work::Kernel(_) | Work::Routine(_)) => NodeType::KERNEL,
            Self::Work(Work::Copy(_)) => NodeType::MEMCPY,
            Self::Work(Work::Fill(_)) => NodeType::MEMSET,
            Self::Work(Work::Values(_)) => NodeType::BATCH_MEM_OP,
            Self::Work(Work::Host(_)) => NodeType::HOST,
            Self::Child(_) => NodeType::GRAPH,
            Self::Record(_) => NodeType::EVENT_RECORD,
            Self::Wait(_) => NodeType::WAIT_EVENT,
            Self::Allocate(_) => NodeType::MEM_ALLOC,
            Self::Free(_) => NodeType::MEM_FREE,
        }
    }

    /// This operation in place of `old`. A kernel node's attributes outlast its parameters.
    pub fn with_attributes_of(self, old: &Self) -> Result<Self> {
        let (Self::Work(Work::Kernel(new)), Self::Work(Work::Kernel(old))) = (&self, old) else {
            return Ok(self);
        };
        Ok(Self::Work(Work::Kernel(Arc::new(
            new.with_attributes(old.attributes())?,
        ))))
    }

    fn manages_memory(&self) -> bool {
        match self {
            Self::Child(child) => child.0.has_memory_nodes(),
            _ => matches!(self, Self::Allocate(_) | Self::Free(_)),
        }
    }
}

/// A graph whose handle ends with the node that runs it.
pub struct Embedded(pub Arc<Graph>);

impl Drop for Embedded {
    fn drop(&mut self) {
        let _ = GRAPHS.remove(self.0.handle);
    }
}

/// A node.
pub struct Node {
    /// Its handle.
    pub handle: GraphNode,
    /// The node that it is a clone of, or null.
    pub original: GraphNode,
    /// The array that a query of a kernel's arguments points to.
    pub argument_pointers: Mutex<Vec<HostPtr>>,
    graph: Weak<Graph>,
    operation: Mutex<Operation>,
}

impl Node {
    /// Its graph.
    pub fn graph(&self) -> Result<Arc<Graph>> {
        given(self.graph.upgrade())
    }

    /// What it does.
    pub fn operation(&self) -> Operation {
        self.operation.lock().clone()
    }

    /// Makes it do something else of the same type.
    pub fn set(&self, operation: Operation) -> Result {
        let old = self.operation();
        valid(old.kind() == operation.kind() && !old.manages_memory())?;
        *self.operation.lock() = operation;
        Ok(())
    }
}

/// A dependency.
#[derive(Clone, Copy, PartialEq)]
pub struct Edge {
    /// The node that goes first.
    pub from: GraphNode,
    /// The node that depends on it.
    pub to: GraphNode,
    /// How much may overlap. Nothing does here, which is always allowed.
    pub data: EdgeData,
}

/// A graph.
pub struct Graph {
    /// Its handle.
    pub handle: abi::Graph,
    /// A number that no other graph has had.
    pub id: u64,
    /// What it holds.
    pub contents: Mutex<Contents>,
    parent: OnceLock<Weak<Graph>>,
}

/// What a graph holds. Nodes and edges are in the order in which they were added.
#[derive(Default)]
pub struct Contents {
    /// Its nodes.
    pub nodes: Vec<Arc<Node>>,
    /// Its edges.
    pub edges: Vec<Edge>,
    /// Its references to user objects.
    pub user_objects: Vec<user_object::References>,
    /// Alive while an executable graph is, for a graph that may have only one.
    instance: Weak<()>,
}

impl Graph {
    /// Makes an empty graph.
    pub fn create() -> Arc<Self> {
        let handle = new_handle();
        GRAPHS.insert(
            handle,
            Self {
                handle,
                id: unique_id(),
                contents: Mutex::default(),
                parent: OnceLock::new(),
            },
        )
    }

    /// Whether a node of another graph owns it.
    pub fn is_embedded(&self) -> bool {
        self.parent.get().is_some()
    }

    /// Whether it, or a graph inside it, allocates or frees.
    pub fn has_memory_nodes(&self) -> bool {
        self.operations().iter().any(Operation::manages_memory)
    }

    fn operations(&self) -> Vec<Operation> {
        self.contents
            .lock()
            .nodes
            .iter()
            .map(|node| node.operation())
            .collect()
    }

    fn height(&self) -> usize {
        let of_child = |operation: &Operation| match operation {
            Operation::Child(child) => child.0.height(),
            _ => 0,
        };
        1 + self.operations().iter().map(of_child).max().unwrap_or(0)
    }

    /// Takes a graph over, for a node of this one to run.
    pub fn adopt(self: &Arc<Self>, child: Arc<Self>) -> Result<Operation> {
        let lineage: Vec<_> =
            successors(Some(self.clone()), |graph| graph.parent.get()?.upgrade()).collect();
        valid(
            lineage.iter().all(|graph| graph.id != child.id)
                && lineage.len() + child.height() <= MAX_NESTING,
        )?;
        valid(child.parent.set(Arc::downgrade(self)).is_ok())?;
        Ok(Operation::Child(Arc::new(Embedded(child))))
    }

    /// Clones a graph, for a node of this one to run.
    pub fn embed_clone(self: &Arc<Self>, child: &Self) -> Result<Operation> {
        let clone = child.duplicate()?;
        let handle = clone.handle;
        self.adopt(clone)
            .inspect_err(|_| drop(GRAPHS.remove(handle)))
    }

    /// Makes a copy with nodes of its own.
    pub fn duplicate(&self) -> Result<Arc<Self>> {
        ensure(!self.has_memory_nodes(), Status::NOT_SUPPORTED)?;
        let (clone, original) = (Self::create(), self.contents.lock());
        let mut contents = Contents {
            user_objects: original.user_objects.clone(),
            ..Contents::default()
        };
        let mut counterparts = BTreeMap::new();
        for node in &original.nodes {
            let operation = match node.operation() {
                Operation::Child(child) => clone.embed_clone(&child.0)?,
                other => other,
            };
            let copy = contents
                .nodes
                .push_mut(clone.new_node(operation, node.handle));
            counterparts.insert(node.handle, copy.handle);
        }
        let copy_edge = |edge: &Edge| Edge {
            from: counterparts[&edge.from],
            to: counterparts[&edge.to],
            ..*edge
        };
        contents.edges = original.edges.iter().map(copy_edge).collect();
        *clone.contents.lock() = contents;
        Ok(clone)
    }

    fn new_node(self: &Arc<Self>, operation: Operation, original: GraphNode) -> Arc<Node> {
        let handle = new_handle();
        NODES.insert(
            handle,
            Node {
                handle,
                original,
                argument_pointers: Mutex::default(),
                graph: Arc::downgrade(self),
                operation: Mutex::new(operation),
            },
        )
    }

    /// One of its nodes.
    pub fn node(&self, handle: GraphNode) -> Result<Arc<Node>> {
        given(
            NODES
                .get(handle)
                .ok()
                .filter(|node| std::ptr::eq(node.graph.as_ptr(), self)),
        )
    }

    /// Checks that a node of some type may have these dependencies.
    pub fn check_dependencies(
        &self,
        dependencies: &[(GraphNode, EdgeData)],
        kind: NodeType,
    ) -> Result {
        let mut seen = BTreeSet::new();
        for &(from, data) in dependencies {
            let from_kernel = self.node(from)?.operation.lock().kind() == NodeType::KERNEL;
            valid(seen.insert(from) && data.reserved == [0; 5] && data.to_port == 0)?;
            valid(data.from_port == 0 || (data.from_port <= 2 && from_kernel))?;
            valid(data.kind == 0 || (data.kind == 1 && from_kernel && kind == NodeType::KERNEL))?;
        }
        Ok(())
    }

    /// Adds a node.
    pub fn add_node(
        self: &Arc<Self>,
        operation: Operation,
        dependencies: &[(GraphNode, EdgeData)],
    ) -> Result<GraphNode> {
        ensure(
            !(self.is_embedded() && operation.manages_memory()),
            Status::NOT_SUPPORTED,
        )?;
        let mut contents = self.contents.lock();
        self.check_dependencies(dependencies, operation.kind())?;
        if let Operation::Free(allocation) = &operation {
            // Either its own graph frees it, or any number of others, each once.
            let mut freed_in = allocation.freed_in.lock();
            let conflicts =
                |&other: &u64| other == self.id || [other, self.id].contains(&allocation.graph);
            valid(!freed_in.iter().any(conflicts))?;
            freed_in.push(self.id);
        }
        let to = contents
            .nodes
            .push_mut(self.new_node(operation, GraphNode::NULL))
            .handle;
        contents.edges.extend(
            dependencies
                .iter()
                .map(|&(from, data)| Edge { from, to, data }),
        );
        Ok(to)
    }

    /// Removes a node and its edges.
    pub fn remove_node(&self, handle: GraphNode) -> Result {
        valid(!self.has_memory_nodes())?;
        let mut contents = self.contents.lock();
        contents.nodes.retain(|node| node.handle != handle);
        contents
            .edges
            .retain(|edge| edge.from != handle && edge.to != handle);
        NODES.remove(handle).map(drop)
    }

    /// Adds all of some edges, or none. A cycle is found when the graph is instantiated.
    pub fn add_edges(&self, edges: &[Edge]) -> Result {
        let mut contents = self.contents.lock();
        let mut added = BTreeSet::new();
        for &Edge { from, to, data } in edges {
            let kind = self.node(to)?.operation.lock().kind();
            self.check_dependencies(&[(from, data)], kind)?;
            valid(from != to && added.insert((from, to)))?;
        }
        valid(
            !contents
                .edges
                .iter()
                .any(|edge| added.contains(&(edge.from, edge.to))),
        )?;
        contents.edges.extend(edges);
        Ok(())
    }

    /// Removes all of some edges, or none.
    pub fn remove_edges(&self, edges: &[Edge]) -> Result {
        valid(edges.is_empty() || !self.has_memory_nodes())?;
        let mut contents = self.contents.lock();
        let kept: Vec<_> = contents
            .edges
            .iter()
            .filter(|edge| !edges.contains(edge))
            .copied()
            .collect();
        valid(kept.len() + edges.len() == contents.edges.len())?;
        contents.edges = kept;
        Ok(())
    }

    /// Some nodes, and all that they depend on.
    fn ancestry(&self, nodes: impl IntoIterator<Item = GraphNode>) -> BTreeSet<GraphNode> {
        let backwards: BTreeSet<_> = self
            .contents
            .lock()
            .edges
            .iter()
            .map(|edge| (edge.to, edge.from))
            .collect();
        let (mut found, mut unvisited) = (BTreeSet::new(), Vec::from_iter(nodes));
        while let Some(node) = unvisited.pop() {
            if found.insert(node) {
                let edges = backwards
                    .range((node, GraphNode::NULL)..)
                    .take_while(|(to, _)| *to == node);
                unvisited.extend(edges.map(|(_, from)| from));
            }
        }
        found
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        for node in &self.contents.get_mut().nodes {
            let _ = NODES.remove(node.handle);
        }
    }
}
