//! A run's strategy, worked out with no job.

use super::source::Source;
use super::{Error, Result};
use crate::Config;
use crate::mesh::Sizes;
use crate::sync::{Overview, Strategy};

/// The synchronization strategy that a training run would use, worked out without starting any ranks.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Preview {
    /// The strategy, expanded to one node for each variable.
    pub strategy: Strategy,
    /// Where the strategy places each variable, and how many bytes each rank holds and moves.
    pub overview: Overview,
}

impl Preview {
    /// Works out the strategy for `cluster.world_size` ranks. If that is 1, as it may be under a launcher, the number
    /// of replicas in `sync.replicas` or in the strategy file is used. Without replicas, all ranks are taken to be on
    /// one host.
    ///
    /// Under tensor parallelism, the result is for the ranks whose tensor-parallel rank is 0. Pipeline parallelism is
    /// refused.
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
