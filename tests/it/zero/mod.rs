//! Sharding, offloading and checkpoints.

#[cfg(feature = "candle")]
mod candle;
mod checkpoints;
pub(crate) mod offload;
#[cfg(feature = "cli")]
mod program;
pub(crate) mod shards;
#[cfg(feature = "train")]
mod training;

use rankwise::sync::Variable;
use rankwise::zero::Sharded;
use rankwise::{Error, Session};

use crate::support::settings;

const PLACEMENTS: [&str; 4] = [
    "",
    "offload.params=cpu offload.grads=cpu offload.optimizer=cpu",
    "offload.params=disk offload.grads=disk offload.optimizer=disk",
    "offload.optimizer=cpu offload.grads=disk",
];

/// Shards whose variables start at one, with plain SGD, and with none kept whole.
fn ones(session: &Session, variables: &[Variable], overrides: &str) -> rankwise::Result<Sharded> {
    let config = settings(&format!("optimizer.kind=sgd zero.keep_whole=0 {overrides}"));
    Sharded::new(session.world(), variables, &config, |_, range| {
        Ok::<_, Error>(vec![1.0; range.len()])
    })
}
