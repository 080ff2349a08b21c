//! `margay node`: its quotas, its shares, and what its operator can see and do.

mod operating;
mod quotas;
mod rig;
mod shares;
