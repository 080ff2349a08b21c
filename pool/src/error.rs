//! Why the pool does not give what is asked of it.

use std::io;
use std::path::PathBuf;

use margay_fabric::keys::KeysError;

/// Why the pool does not give what is asked of it. No error leaves a claim behind for longer than
/// its lease.
#[derive(Debug, thiserror::Error)]
pub enum PoolError {
    /// The text is no address of etcd's.
    #[error(
        "{0:?} is no URL of etcd's: write https://HOST:2379, with commas between several members"
    )]
    Url(String),
    /// The text cannot name a pool or a node.
    #[error("{0:?} cannot be a name in the pool: use up to 128 letters, digits and any of . _ - :")]
    Name(String),
    /// Other hosts cannot be told where the node is.
    #[error("{0:?} is no address for other hosts: give --advertise HOST[:PORT], or [IPV6][:PORT]")]
    Advertised(String),
    /// There is nothing to speak TLS with.
    #[error(
        "etcd at {0} needs credentials: give --keys DIR, from `margay keys`, or set `ca` under [pool]"
    )]
    NoCredentials(String),
    /// Half of a credential is given.
    #[error("`certificate` and `key` under [pool] go together: set both, or neither")]
    HalfCredential,
    /// The cluster's credential cannot be read.
    #[error(transparent)]
    Keys(#[from] KeysError),
    /// A file that the configuration names cannot be read.
    #[error("cannot read {0:?}, which [pool] names: {1}")]
    File(PathBuf, io::Error),
    /// No member of etcd did what was asked.
    #[error("cannot use etcd at {url} ({cause}): {cure}")]
    Etcd {
        /// The last member that was tried.
        url: String,
        /// What went wrong there.
        cause: String,
        /// What to do about it.
        cure: &'static str,
    },
    /// The pool would not have it even if it were idle.
    #[error("no nodes could ever give {wanted}. {stock}")]
    Impossible {
        /// What was asked for.
        wanted: String,
        /// What the pool has.
        stock: String,
    },
    /// The pool does not have it now.
    #[error("the pool cannot give {wanted} now: {cure}. {stock}")]
    Busy {
        /// What was asked for.
        wanted: String,
        /// What to do about it.
        cure: &'static str,
        /// What the pool has.
        stock: String,
    },
    /// The host is out of threads or descriptors.
    #[error("cannot work with the pool: {0}")]
    System(#[from] io::Error),
}
