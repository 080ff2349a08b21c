//! `cargo xtask pytorch`: runs PyTorch's stock wheel on the CPU device.

use anyhow::Result;

pub fn run() -> Result<()> {
    crate::setup::pytorch().map(drop)
}
