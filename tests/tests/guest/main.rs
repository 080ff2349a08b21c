//! The module, the backend and real workers, with stock QEMU between them.
//!
//! A boot takes seconds, so each test is a story of many checks. They need `cargo xtask dist`.

mod commands;
mod life;
mod misconfigured;
mod rig;
