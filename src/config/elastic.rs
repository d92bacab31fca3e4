//! The `[elastic]` section.

use super::reader::Reader;
use super::rules::{OrNone, Whole};
use super::{CommunicationBackend, Config, MAX_RANKS, SyncConfig};

/// The `[elastic]` section. Setting `min_ranks` turns on elastic training, which continues when ranks are lost and
/// admits new ones.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ElasticConfig {
    /// The fewest ranks that may train. With fewer, the run saves a checkpoint and waits up to `cluster.join_timeout`
    /// for more to join.
    pub min_ranks: Option<usize>,
    /// The most ranks that train. Any others wait as spares.
    pub max_ranks: Option<usize>,
}

impl ElasticConfig {
    /// Returns whether elastic training is on, which it is when `min_ranks` is set.
    pub fn is_on(&self) -> bool {
        self.min_ranks.is_some()
    }
}

impl Config {
    /// The ranks that train are a multiple of this.
    pub(crate) fn ranks_of_a_replica(&self) -> usize {
        // The shards lie over the context and the data axis together.
        let (context, shards) = (self.context_parallel.cp_size, self.zero.shard_size.unwrap_or(1));
        let mut multiples = (1..=shards.min(MAX_RANKS)).map(|count| context.saturating_mul(count));
        let both = multiples.find(|it| it.is_multiple_of(shards)).unwrap_or(1);
        let sizes = [self.tensor_parallel.tp_size, both, self.pipeline_parallel.pp_size];
        sizes.into_iter().fold(1, usize::saturating_mul).max(1)
    }
}

pub(super) fn read(reader: &mut Reader, config: &mut Config) {
    let elastic = &mut config.elastic;
    reader.read("elastic.min_ranks", &mut elastic.min_ranks, OrNone(Whole(1..=MAX_RANKS)));
    reader.read("elastic.max_ranks", &mut elastic.max_ranks, OrNone(Whole(1..=MAX_RANKS)));

    let Some(least) = elastic.min_ranks else {
        // An override of "none" turns off the whole of a file's section.
        if elastic.max_ranks.take().is_some() && !reader.has("elastic.min_ranks") {
            reader.refuse("elastic.max_ranks", "it needs elastic.min_ranks");
        }
        return;
    };
    let least = least.min(MAX_RANKS).next_multiple_of(config.ranks_of_a_replica());
    if config.elastic.max_ranks.is_some_and(|most| most < least) {
        let problem = format!(
            "it must be at least {least}, which is elastic.min_ranks in whole groups of \
             tensor_parallel.tp_size, context_parallel.cp_size, pipeline_parallel.pp_size and zero.shard_size"
        );
        reader.refuse("elastic.max_ranks", &problem);
    }
    if config.cluster.backend == CommunicationBackend::MPI {
        reader.refuse("elastic.min_ranks", "MPI's ranks cannot change; use tcp, gloo or nccl");
    }
    if config.sync != SyncConfig::default() {
        reader.refuse("elastic.min_ranks", "a strategy is for fixed ranks; leave [sync] out");
    }
}
