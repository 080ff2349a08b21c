//! The flags that say where a tenant's GPUs are, which `run` and `backend` share.

use anyhow::Result;
use margay_hub::Placement;
use margay_node::{GpuOption, Origin};

use crate::node_args::NodeArgs;

#[derive(Debug, clap::Args)]
pub struct PlacementArgs {
    /// A GPU to use: auto, cpu, nvidia:INDEX, nvidia:GPU-UUID or driver:PATH, then any of
    /// ,memory=SIZE and ,weight=N [default: auto]
    #[arg(long = "gpu", value_name = "SPEC")]
    gpus: Vec<GpuOption>,
    #[command(flatten)]
    node: NodeArgs,
}

impl PlacementArgs {
    pub fn open(&self, origin: Origin) -> Result<Placement> {
        Ok(self.node.open(&self.gpus, origin)?.into())
    }
}
