//! The allocations of graphs. Each has its address from the start, and memory once it is launched.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use margay_abi::{AccessDesc, DevicePtr, PoolProperties, Result, ShareableType};
use parking_lot::Mutex;

use super::access::AccessTable;
use super::device_for;
use super::mapping::Mapping;
use super::space::{self, Block, Kind, Listed};
use crate::check::{given, valid};
use crate::device::{Charge, Device};
use crate::queue::Marker;

static BY_ADDRESS: Mutex<BTreeMap<DevicePtr, Weak<GraphAllocation>>> = Mutex::new(BTreeMap::new());

/// The allocation of one node.
pub struct GraphAllocation {
    /// How the program described it.
    pub properties: PoolProperties,
    /// The access that the program asked for.
    pub access: Vec<AccessDesc>,
    /// Its addresses.
    pub block: Listed,
    /// The ids of the graphs that have a node to free it.
    pub freed_in: Mutex<Vec<u64>>,
    /// The id of the graph that allocates it.
    pub graph: u64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// From a launch until its free, the allocation keeps itself, and outlives its graph.
    live: Option<Arc<GraphAllocation>>,
    /// The point from which it is unused, when it is not live.
    unused_from: Option<Marker>,
    memory: Option<Charge>,
}

impl GraphAllocation {
    /// Checks a description, and reserves addresses.
    pub fn new(
        graph: u64,
        len: usize,
        properties: PoolProperties,
        access: &[AccessDesc],
    ) -> Result<Arc<Self>> {
        let device = device_for(properties.kind, properties.location, properties.shareable)?;
        valid(len > 0 && properties.shareable == ShareableType::NONE)?;
        let table = AccessTable::new(Some(device));
        table.apply(access)?;
        let block = space::insert(Block::of(
            Mapping::zeroed(len, None)?,
            len,
            Kind::Graph(table),
            device,
        ));
        let allocation = Arc::new(Self {
            properties,
            access: access.to_vec(),
            block: Listed(block),
            freed_in: Mutex::default(),
            graph,
            state: Mutex::default(),
        });
        BY_ADDRESS
            .lock()
            .insert(allocation.address(), Arc::downgrade(&allocation));
        Ok(allocation)
    }

    /// The allocation that starts at an address.
    pub fn at(address: DevicePtr) -> Result<Arc<Self>> {
        given(BY_ADDRESS.lock().get(&address).and_then(Weak::upgrade))
    }

    /// Its address.
    pub fn address(&self) -> DevicePtr {
        self.block.0.start
    }

    /// Whether it has been launched, and not freed since.
    pub fn is_live(&self) -> bool {
        self.state.lock().live.is_some()
    }

    /// Gives it memory, unless it has kept some.
    pub fn back(&self) -> Result {
        let (block, mut state) = (&self.block.0, self.state.lock());
        if state.memory.is_none() {
            state.memory = Some(block.device.charge(block.reach)?);
            block
                .mapping
                .iter()
                .for_each(|mapping| mapping.soil(block.device));
            block.device.graph_memory.lock().add(block.reach);
        }
        Ok(())
    }

    /// Marks it as launched.
    pub fn make_live(self: &Arc<Self>) {
        self.state.lock().live = Some(self.clone());
    }

    /// Marks it as freed, and unused from a point on.
    pub fn free(&self, from: Option<Marker>) -> Result {
        let mut state = self.state.lock();
        given(state.live.take())?;
        state.unused_from = from;
        Ok(())
    }

    fn release_if_unused(&self) {
        let (block, mut state) = (&self.block.0, self.state.lock());
        let is_unused =
            state.live.is_none() && state.unused_from.as_ref().is_none_or(Marker::is_reached);
        if state.memory.take_if(|_| is_unused).is_some() {
            block.device.graph_memory.lock().subtract(block.reach);
            // If this fails the pages only stay longer.
            let _ = block
                .mapping
                .as_ref()
                .map(|mapping| mapping.blank(block.start, block.reach));
        }
    }
}

impl Drop for GraphAllocation {
    fn drop(&mut self) {
        BY_ADDRESS.lock().remove(&self.address());
        if self.state.get_mut().memory.is_some() {
            self.block
                .0
                .device
                .graph_memory
                .lock()
                .subtract(self.block.0.reach);
        }
    }
}

/// Releases the memory of a device's unused allocations.
pub fn trim(device: &Device) {
    let all: Vec<_> = BY_ADDRESS
        .lock()
        .values()
        .filter_map(Weak::upgrade)
        .collect();
    let here = all
        .iter()
        .filter(|allocation| allocation.block.0.device.ordinal == device.ordinal);
    here.for_each(|allocation| allocation.release_if_unused());
}
