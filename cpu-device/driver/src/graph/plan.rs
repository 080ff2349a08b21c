//! A snapshot of a graph, with an order in which its nodes can run one at a time.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use margay_abi::{GraphNode, MemsetNodeParams, NodeType, Result, UpdateResult, UpdateResultInfo};

use super::user_object::References;
use super::{Graph, Operation};
use crate::check::given;
use crate::work::Work;

/// A snapshot of a graph.
#[derive(Clone)]
pub struct Plan {
    /// In the order in which the nodes were added.
    steps: Vec<Step>,
    /// Indices of steps, each after those that it depends on.
    order: Vec<usize>,
    user_objects: Vec<References>,
}

/// A snapshot of a node.
#[derive(Clone)]
pub struct Step {
    /// The node.
    pub node: GraphNode,
    /// What it does.
    pub action: Action,
    /// Whether it runs.
    pub enabled: bool,
    /// Indices of steps, in the order in which the edges were added.
    dependencies: Vec<usize>,
}

/// What a step does.
#[derive(Clone)]
pub enum Action {
    /// Anything but run a graph.
    Simple(Operation),
    /// Runs a graph.
    Nested(Plan),
}

impl Action {
    /// The action of a node. A graph with a cycle is `INVALID_VALUE`.
    pub fn new(operation: Operation) -> Result<Self> {
        match operation {
            Operation::Child(child) => Plan::new(&child.0).map(Self::Nested),
            other => Ok(Self::Simple(other)),
        }
    }

    /// The type of its node.
    pub fn kind(&self) -> NodeType {
        match self {
            Self::Simple(operation) => operation.kind(),
            Self::Nested(_) => NodeType::GRAPH,
        }
    }

    /// What this action becomes when it is updated to `new`, which `node` has.
    pub fn updated(&self, new: &Self, node: GraphNode) -> Result<Self, UpdateResultInfo> {
        let refuse = |result| Err(refusal(result, node, GraphNode::NULL));
        match (self, new) {
            _ if self.kind() != new.kind() => refuse(UpdateResult::ERROR_NODE_TYPE_CHANGED),
            (Self::Nested(old), Self::Nested(new)) => old.updated(new).map(Self::Nested),
            (Self::Simple(Operation::Work(old)), Self::Simple(Operation::Work(work))) => {
                obstacle(old, work).map_or_else(|| Ok(new.clone()), refuse)
            }
            _ => Ok(new.clone()),
        }
    }
}

/// Why some work cannot be updated to other work of its type.
fn obstacle(old: &Work, new: &Work) -> Option<UpdateResult> {
    match (old, new) {
        (Work::Kernel(old), Work::Kernel(new)) => {
            let moves = old.function.module.context.id != new.function.module.context.id;
            let changes_kind = old.geometry.cooperative != new.geometry.cooperative;
            (moves.then_some(UpdateResult::ERROR_UNSUPPORTED_FUNCTION_CHANGE))
                .or(changes_kind.then_some(UpdateResult::ERROR_ATTRIBUTES_CHANGED))
        }
        (Work::Copy(old), Work::Copy(new)) => {
            (old.places() != new.places()).then_some(UpdateResult::ERROR_PARAMETERS_CHANGED)
        }
        (Work::Fill(old), Work::Fill(new)) => {
            let shape = |fill: MemsetNodeParams| {
                (fill.height > 1).then_some(MemsetNodeParams {
                    destination: 0,
                    value: 0,
                    ..fill
                })
            };
            let differs =
                shape(old.description) != shape(new.description) || old.place() != new.place();
            differs.then_some(UpdateResult::ERROR_PARAMETERS_CHANGED)
        }
        _ => None,
    }
}

fn refusal(
    result: UpdateResult,
    error_node: GraphNode,
    error_from_node: GraphNode,
) -> UpdateResultInfo {
    UpdateResultInfo {
        result,
        padding: 0,
        error_node,
        error_from_node,
    }
}

impl Plan {
    /// Takes a snapshot. A graph with a cycle is `INVALID_VALUE`.
    pub fn new(graph: &Graph) -> Result<Self> {
        let contents = graph.contents.lock();
        let (mut steps, mut indices) = (Vec::new(), BTreeMap::new());
        for node in &contents.nodes {
            indices.insert(node.handle, steps.len());
            let action = Action::new(node.operation())?;
            steps.push(Step {
                node: node.handle,
                action,
                enabled: true,
                dependencies: Vec::new(),
            });
        }
        for edge in &contents.edges {
            steps[indices[&edge.to]]
                .dependencies
                .push(indices[&edge.from]);
        }
        let dependencies: Vec<_> = steps.iter().map(|step| &step.dependencies[..]).collect();
        let may_block = |index: usize| {
            matches!(
                steps[index].action.kind(),
                NodeType::WAIT_EVENT | NodeType::BATCH_MEM_OP
            )
        };
        let order = given(sort(&dependencies, may_block))?;
        Ok(Self {
            steps,
            order,
            user_objects: contents.user_objects.clone(),
        })
    }

    /// Calls `visit` with each enabled operation, in an order in which they can run.
    pub fn walk<'a>(&'a self, visit: &mut impl FnMut(&'a Operation)) {
        for step in self
            .order
            .iter()
            .map(|&index| &self.steps[index])
            .filter(|step| step.enabled)
        {
            match &step.action {
                Action::Simple(operation) => visit(operation),
                Action::Nested(plan) => plan.walk(visit),
            }
        }
    }

    /// The step of a node, at any depth.
    pub fn step(&mut self, node: GraphNode) -> Option<&mut Step> {
        self.steps.iter_mut().find_map(|step| {
            if step.node == node {
                return Some(step);
            }
            match &mut step.action {
                Action::Nested(plan) => plan.step(node),
                Action::Simple(_) => None,
            }
        })
    }

    /// This plan with the parameters of another of the same shape.
    pub fn updated(&self, new: &Self) -> Result<Self, UpdateResultInfo> {
        let mut updated = Self {
            user_objects: new.user_objects.clone(),
            ..self.clone()
        };
        for (old, new) in self
            .pair(new)?
            .into_iter()
            .map(|(old, index)| (old, &new.steps[index]))
        {
            updated.steps[old].action = self.steps[old].action.updated(&new.action, new.node)?;
        }
        Ok(updated)
    }

    /// Pairs the indices of two plans' steps: the last ones in order, then the rest along edges.
    fn pair(&self, new: &Self) -> Result<BTreeMap<usize, usize>, UpdateResultInfo> {
        let changed = |index: Option<usize>, from: Option<usize>| {
            let node =
                |index: Option<usize>| index.map_or(GraphNode::NULL, |index| new.steps[index].node);
            Err(refusal(
                UpdateResult::ERROR_TOPOLOGY_CHANGED,
                node(index),
                node(from),
            ))
        };
        if self.steps.len() != new.steps.len() {
            return changed(None, None);
        }
        let (old_exits, new_exits) = (self.exits(), new.exits());
        if old_exits.len() != new_exits.len() {
            return changed(new_exits.last().copied(), None);
        }
        let mut unvisited: Vec<_> = old_exits.into_iter().zip(new_exits).collect();
        let mut pairs: BTreeMap<_, _> = unvisited.iter().copied().collect();
        let mut reverse: BTreeMap<_, _> = unvisited.iter().map(|&(old, new)| (new, old)).collect();
        while let Some((old, index)) = unvisited.pop() {
            let (old_from, new_from) = (
                &self.steps[old].dependencies,
                &new.steps[index].dependencies,
            );
            if old_from.len() != new_from.len() {
                return changed(Some(index), None);
            }
            for (&old, &new) in old_from.iter().zip(new_from) {
                match (pairs.insert(old, new), reverse.insert(new, old)) {
                    (None, None) => unvisited.push((old, new)),
                    known if known == (Some(new), Some(old)) => (),
                    _ => return changed(Some(index), Some(new)),
                }
            }
        }
        Ok(pairs)
    }

    /// The steps on which none depends.
    fn exits(&self) -> Vec<usize> {
        let mut is_exit = vec![true; self.steps.len()];
        self.steps
            .iter()
            .flat_map(|step| &step.dependencies)
            .for_each(|&index| is_exit[index] = false);
        (0..is_exit.len()).filter(|&index| is_exit[index]).collect()
    }
}

/// Orders nodes after their dependencies, unless they form a cycle. Those that may block go as
/// late as they can, since what they wait for may be in another branch.
fn sort(dependencies: &[&[usize]], may_block: impl Fn(usize) -> bool) -> Option<Vec<usize>> {
    let mut dependents = vec![Vec::new(); dependencies.len()];
    for (node, earlier) in dependencies.iter().enumerate() {
        earlier
            .iter()
            .for_each(|&earlier| dependents[earlier].push(node));
    }
    let rank = |node| Reverse((may_block(node), node));
    let mut unmet: Vec<_> = dependencies.iter().map(|earlier| earlier.len()).collect();
    let mut ready: BinaryHeap<_> = (0..unmet.len())
        .filter(|&node| unmet[node] == 0)
        .map(rank)
        .collect();
    let mut order = Vec::new();
    while let Some(Reverse((_, node))) = ready.pop() {
        order.push(node);
        for &later in &dependents[node] {
            unmet[later] -= 1;
            ready.extend((unmet[later] == 0).then(|| rank(later)));
        }
    }
    (order.len() == dependencies.len()).then_some(order)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(dependencies: &[&[usize]]) -> Plan {
        let step = |(node, dependencies): (u64, &&[usize])| Step {
            node: GraphNode(node),
            action: Action::Simple(Operation::Empty),
            enabled: true,
            dependencies: dependencies.to_vec(),
        };
        Plan {
            steps: (100..).zip(dependencies).map(step).collect(),
            order: Vec::new(),
            user_objects: Vec::new(),
        }
    }

    #[test]
    fn sorting_follows_edges_defers_waits_and_finds_cycles() {
        let diamond: [&[usize]; 4] = [&[1, 2], &[3], &[3], &[]];
        assert_eq!(sort(&diamond, |_| false), Some(vec![3, 1, 2, 0]));
        assert_eq!(sort(&diamond, |node| node == 1), Some(vec![3, 2, 1, 0]));
        assert_eq!(sort(&[&[], &[2], &[1]], |_| false), None);
    }

    #[test]
    fn pairing_follows_edges_and_names_the_first_difference() {
        let chain = plan(&[&[], &[0], &[1]]);
        assert_eq!(
            chain.pair(&plan(&[&[1], &[2], &[]])),
            Ok([(0, 2), (1, 1), (2, 0)].into())
        );
        let blamed = |old: &Plan, new| {
            old.pair(&plan(new))
                .map_err(|info| (info.error_node.0, info.error_from_node.0))
        };
        assert_eq!(blamed(&chain, &[&[], &[0]]), Err((0, 0)));
        assert_eq!(blamed(&chain, &[&[], &[], &[0, 1]]), Err((102, 0)));
        assert_eq!(
            blamed(&plan(&[&[], &[0], &[0, 1]]), &[&[], &[0], &[1, 0]]),
            Err((100, 0))
        );
        assert_eq!(
            blamed(
                &plan(&[&[], &[], &[0], &[0, 1]]),
                &[&[], &[], &[1], &[0, 1]]
            ),
            Err((102, 101))
        );
    }
}
