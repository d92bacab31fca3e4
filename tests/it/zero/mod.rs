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

pub(crate) const PLACEMENTS: [&str; 4] = [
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

#[test]
fn version_1_of_the_settings_still_loads() {
    use rankwise::config::{Loader, Resume};
    use rankwise::offload::Tier;

    let file = crate::support::data("config-v1-zero.toml");
    let rankwise::Config { zero, offload, train, sim, .. } =
        Loader::new().file(&file).unwrap().load().unwrap();
    assert_eq!(
        (zero.stage, zero.param_dtype, zero.keep_whole, zero.prefetch),
        (2, rankwise::DType::BF16, 1024, Some(1 << 20))
    );
    assert_eq!(
        [offload.params, offload.grads, offload.optimizer],
        [Tier::Device, Tier::Cpu, Tier::Disk]
    );
    assert_eq!(
        (offload.dir, offload.device_budget),
        (Some(file.with_file_name("scratch")), Some(1 << 30))
    );
    assert_eq!(
        (train.checkpoint_every, train.keep_checkpoints, train.resume),
        (Some(7), 3, Some(Resume::Auto))
    );
    assert_eq!([sim.copy_bandwidth, sim.disk_bandwidth], [8_000_000_000, 1_000_000_000]);
}
