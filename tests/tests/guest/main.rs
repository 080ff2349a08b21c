//! The module, the backend and real workers, with stock QEMU between them.
//!
//! A boot takes seconds, so each test is a story of many checks. They need `cargo xtask dist`.

mod churn;
mod commands;
mod crowd;
mod life;
mod limits;
mod misconfigured;
mod released;
mod rig;
mod upheaval;
