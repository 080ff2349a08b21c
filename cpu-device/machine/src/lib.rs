//! Loads PTX text and runs its kernels on the CPU.
//!
//! [`Program::link`] checks and links texts. The caller gives each of the program's variables
//! memory, which makes a [`Module`], and launches kernels in an [`Environment`] that says which
//! memory they may reach. Device addresses are addresses in this process.

mod code;
mod compile;
mod environment;
mod error;
mod exec;
mod isa;
mod launch;
pub mod limits;
mod program;
mod softfloat;
mod standalone;
mod syntax;
pub mod texture;
mod tight;
mod types;

pub use environment::{Environment, Region};
pub use error::{Fault, FaultKind, InvalidLaunch, LaunchError, LoadError, LoadErrorKind};
pub use exec::simd::Simd;
pub use launch::{Dim3, Geometry, Launch};
pub use program::{Kernel, Module, Parameter, Program, Source, Variable, VariableKind};
pub use standalone::Standalone;
