//! Executable graphs. A launch puts the nodes into its stream one after another: branches may
//! run at the same time, but CUDA does not promise that they do.

use std::collections::BTreeSet;
use std::sync::Arc;

use margay_abi::flags::instantiate::AUTO_FREE_ON_LAUNCH;
use margay_abi::{self as abi, Result, Status};
use parking_lot::Mutex;

use super::plan::Plan;
use super::{Graph, Operation};
use crate::check::{ensure, valid};
use crate::queue::Marker;
use crate::registry::Registry;
use crate::stream::Stream;

/// Every executable graph.
pub static EXECS: Registry<abi::GraphExec, Exec> = Registry::new(Status::INVALID_VALUE);

/// An executable graph.
pub struct Exec {
    /// Its `CUDA_GRAPH_INSTANTIATE_FLAG_` flags.
    pub flags: u32,
    /// What it runs. Launches in flight keep the plan that they started with.
    plan: Mutex<Arc<Plan>>,
    /// The end of its latest launch, which the next follows.
    latest: Mutex<Option<Marker>>,
    _instance: Arc<()>,
}

impl Exec {
    /// Instantiates a plan of `graph`.
    pub fn new(graph: &Graph, plan: Plan, flags: u32) -> Result<Self> {
        let instance = Arc::new(());
        if graph.has_memory_nodes() {
            let mut contents = graph.contents.lock();
            ensure(contents.instance.strong_count() == 0, Status::NOT_SUPPORTED)?;
            contents.instance = Arc::downgrade(&instance);
        }
        Ok(Self {
            flags,
            plan: Mutex::new(Arc::new(plan)),
            latest: Mutex::default(),
            _instance: instance,
        })
    }

    /// Reads or changes what later launches run.
    pub fn edit<T>(&self, editor: impl FnOnce(&mut Plan) -> T) -> T {
        editor(Arc::make_mut(&mut self.plan.lock()))
    }

    /// Gives its allocations their memory.
    pub fn upload(&self) -> Result {
        let mut outcome = Ok(());
        self.plan.lock().walk(&mut |operation| {
            if let Operation::Allocate(allocation) = operation {
                outcome = outcome.and_then(|()| allocation.back());
            }
        });
        outcome
    }

    /// Checks that a launch would allocate nothing twice, and free nothing that is not allocated.
    fn check_allocations(&self, plan: &Plan) -> Result {
        let (mut is_sound, mut allocated) = (true, BTreeSet::new());
        plan.walk(&mut |operation| match operation {
            Operation::Allocate(allocation) => {
                is_sound &= self.flags & AUTO_FREE_ON_LAUNCH != 0 || !allocation.is_live();
                allocated.insert(allocation.address());
            }
            Operation::Free(allocation) => {
                is_sound &= allocated.contains(&allocation.address()) || allocation.is_live();
            }
            _ => (),
        });
        valid(is_sound)
    }

    /// Queues one run.
    pub fn launch(&self, stream: &Stream) -> Result {
        stream.queue.wait_for_room();
        let mut latest = self.latest.lock();
        let plan = self.plan.lock().clone();
        self.check_allocations(&plan)?;
        self.upload()?;
        stream.follow(
            latest
                .take()
                .filter(|end| !end.is_in(&stream.queue) && !end.is_reached()),
        );
        plan.walk(&mut |operation| match operation {
            Operation::Work(work) => drop(stream.enqueue(work.clone())),
            Operation::Record(event) => event.record(stream),
            Operation::Wait(event) => stream.follow(event.pending()),
            Operation::Allocate(allocation) => allocation.make_live(),
            // It fails only if the program has freed the allocation on another thread meanwhile.
            Operation::Free(allocation) => drop(allocation.free(stream.mark(|| ()))),
            Operation::Empty | Operation::Child(_) => (),
        });
        // The plan holds the user objects and the allocations.
        *latest = stream.mark(move || drop(plan));
        Ok(())
    }
}
