//! Training that goes on when ranks are lost, leave and join.

#[cfg(feature = "cli")]
mod processes;
mod snapshots;
#[cfg(feature = "train")]
mod sweep;
#[cfg(feature = "train")]
mod trainer;
