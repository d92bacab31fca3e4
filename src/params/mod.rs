//! [`ParamStore`], which owns a model's weights, gradients and optimizer state on one rank.
//!
//! DDP and the ZeRO stages are placements of that state, and compressors and parameter servers are
//! ways to reduce its gradients. The public types of `sync` and `zero` are fronts of it.

pub(crate) mod agreement;
mod backups;
mod buckets;
mod compute;
mod cut;
mod flights;
mod footprint;
mod fusion;
mod gathers;
mod loading;
mod optimizer;
mod ordered;
mod own;
mod param;
pub(crate) mod plan;
mod publish;
mod pull;
mod reduced;
mod reducer;
mod reduction;
mod residuals;
mod servers;
mod shard;
mod sharding;
mod slicing;
mod stages;
mod state_dict;
mod step;
mod store;
pub(crate) mod strategy;
mod tiered;
mod unshard;
mod update;
mod variable;

#[cfg(feature = "train")]
pub(crate) use backups::needs_backups;
pub(crate) use compute::{Compute, Execution};
pub use footprint::Footprint;
#[cfg(feature = "train")]
pub(crate) use footprint::bytes_of_ordered_sums;
pub use optimizer::{ElementWise, StepOf};
pub(crate) use reducer::Reducer;
pub use residuals::Residuals;
pub(crate) use shard::{Extent, Shard};
pub(crate) use slicing::Slicing;
pub(crate) use state_dict::ParamState;
pub use step::Update;
pub(crate) use store::ParamStore;
use strategy::{AllReduceSynchronizer, Strategy};
pub(crate) use unshard::Unsharded;
pub use variable::Variable;
