//! The pool, on a real etcd and a real SLURM.

#[allow(dead_code, reason = "the node's own tests use the rest")]
#[path = "../node/rig.rs"]
mod node;

mod cluster;
mod far;
mod faults;
mod mpi;
mod placement;
mod slurm;
