//! Measures what Margay adds to the same work on the driver alone.
//!
//! Each side is a process that does one piece of [`Work`] at a time when asked. The sides take
//! turns, so that whatever else the machine is doing affects both, and medians are compared.

mod comparison;
mod counts;
mod cpu_cost;
mod guest;
mod load;
mod perftest;
mod ping_pong;
mod plot;
mod processes;
mod raw;
mod remote;
mod shares;
mod side;
mod subject;
mod tune;
mod upkeep;
mod work;

pub use comparison::{Plan, Sides, compare_calls, compare_copies};
pub use cpu_cost::{Loopback, report_cpu_cost};
pub use guest::count_in_guest;
pub use load::compare_under_load;
pub use ping_pong::echo;
pub use plot::Plot;
pub use raw::{Raw, serve_raw};
pub use remote::{compare_delay, compare_remote_calls, compare_remote_copies};
pub use shares::{compare_shares, contend};
pub use subject::serve;
pub use tune::tune;
pub use upkeep::{compare_counts, compare_upkeep};
pub use work::{LARGEST_COPY, Memory, Thing, Work};

/// Why a benchmark has no figure.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The driver does not load.
    #[error(transparent)]
    Open(#[from] margay_abi::OpenError),
    /// A call failed.
    #[error("a call failed")]
    Call(#[from] margay_abi::Status),
    /// The work gave a wrong result.
    #[error("wrong result: {0}")]
    Wrong(&'static str),
    /// A side ended, and has said why.
    #[error("a measuring process ended early")]
    Ended,
    /// The raw link failed.
    #[error("the raw link failed: {0}")]
    Raw(#[from] margay_fabric::link::LinkError),
    /// perftest gave no figure.
    #[error("{0} gave no figure; is perftest installed on both hosts? {1}")]
    Perftest(&'static str, String),
    /// A process or pipe failed.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// A side was asked for something that it does not know.
    #[error("a measuring process does not understand its task: {0}")]
    Task(#[from] serde_json::Error),
}

impl From<rustix::io::Errno> for Error {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::Io(errno.into())
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
