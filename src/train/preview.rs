//! A run's strategy, worked out with no job.

use super::source::Source;
use super::{Error, Result};
use crate::Config;
use crate::mesh::Sizes;
use crate::sync::{Overview, Strategy};

/// The strategy that a run will have.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Preview {
    /// With a node for each variable.
    pub strategy: Strategy,
    /// Where it puts them.
    pub overview: Overview,
}

impl Preview {
    /// For `cluster.world_size` ranks. If that is 1, as it may be under a launcher, the replicas in
    /// the settings or in the strategy's file give the number. Without replicas all are on one host.
    /// Under tensor parallelism it is that of the ranks that hold the first slices.
    pub fn new(config: &Config) -> Result<Self> {
        if config.pipeline_parallel.pp_size > 1 {
            return Err(Error::setting(
                "pipeline_parallel.pp_size",
                "a pipeline follows no strategy",
            ));
        }
        let (sync, model) = (&config.sync, Source::open(config)?);
        let stored = sync.strategy.as_ref().map(Strategy::from_file).transpose()?;
        let place = (config.tensor_parallel.tp_size, 0);
        let ranks = match config.cluster.world_size {
            1 => stored.map_or(sync.replicas.len(), |stored| stored.replicas.len()).max(1),
            ranks => Sizes::of(config, ranks)?.data_and_context().size,
        };
        let listed = model.variables(place)?;
        let strategy = Strategy::for_hosts(sync, &listed, &vec![0; ranks])?;
        let tokens =
            config.train.global_batch.div_ceil(ranks).saturating_mul(config.train.seq_len - 1);
        let overview = strategy.overview(
            &model.trained_variables(place, sync)?,
            ranks,
            &config.optimizer,
            tokens,
        )?;
        Ok(Self { strategy: strategy.spelled_out(&listed, ranks)?, overview })
    }
}
