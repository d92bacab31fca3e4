//! The memory that sharded state takes.

use bytesize::ByteSize;
use rankwise_actors::offload::Tier;
use serde::Serialize;

use super::Variable;
use super::plan::check_sizes;
use super::sharding::Sharding;
use crate::config::refuse;
use crate::{Config, DType, Result};

/// The gradients that may be unfinished at once: a tied one, and those of an op with three weights.
const OPEN_GRADIENTS: usize = 4;
/// Unless it is set, prefetching may always go this many bytes ahead. Reductions lag by as many.
pub(super) const WINDOW: usize = 32 << 20;

/// The bytes that one rank of a [`Sharded`](crate::zero::Sharded) needs, beside activations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Footprint {
    /// On the device, with the weights and gradients that are on their way.
    pub device: u64,
    /// The least `offload.device_budget` that works, which leaves no room for prefetching.
    pub least_budget: u64,
    /// In the host's memory, with what passes through it.
    pub cpu: u64,
    /// On the disk.
    pub disk: u64,
    #[serde(skip)]
    pub(super) prefetch: usize,
}

impl Footprint {
    /// For `variables` on `ranks` ranks, with the settings and the optimizer of `config`.
    pub fn new(variables: &[Variable], ranks: usize, config: &Config) -> Result<Self> {
        Self::of(variables, ranks, config, config.optimizer.method().moments(), DType::F32)
    }

    pub(crate) fn of(
        variables: &[Variable],
        ranks: usize,
        config: &Config,
        moments: usize,
        precision: DType,
    ) -> Result<Self> {
        check_sizes(variables)?;
        let Config { zero, offload, .. } = config;
        let parts = zero.shards(ranks)?;
        let shardings =
            Vec::from_iter(variables.iter().map(|it| Sharding::new(it, parts, precision, config)));
        let trained = || shardings.iter().copied().filter(|it| !it.is_frozen);
        let mut lasting = [0_u128; 3];
        for it in &shardings {
            lasting[it.tier as usize] += it.working_words() as u128;
            let masters = usize::from(it.has_master()) + if it.is_frozen { 0 } else { moments };
            lasting[offload.optimizer as usize] += (masters * it.shard) as u128;
        }
        // Below stage 2 all gradients are whole at once, and their shards take the room that they leave.
        let open = largest(
            trained().map(Sharding::padded),
            if zero.stage < 2 { usize::MAX } else { OPEN_GRADIENTS },
        );
        let open = open
            + largest(trained().filter(|it| it.is_reduced_last).map(Sharding::padded), usize::MAX);
        if zero.stage >= 2 || offload.grads != Tier::Device {
            lasting[offload.grads as usize] += largest(trained().map(|it| it.shard), usize::MAX);
        }
        let reducing = largest(trained().map(|it| it.shard), 1);
        let in_use = largest(shardings.iter().map(|it| it.fetch_words() + it.widened_words()), 1);
        let publishing =
            largest(shardings.iter().map(|it| it.shard_words() + it.working_words()), 2);
        let bytes = |words: u128| u64::try_from(words * 4).unwrap_or(u64::MAX);
        let least_budget =
            bytes(lasting[0] + (open + reducing + in_use).max(publishing + reducing));

        let budget = offload.device_budget.map_or(u64::MAX, |budget| budget as u64);
        let Some(spare) = budget.checked_sub(least_budget) else {
            let problem = format!(
                "it is {budget} bytes, and a rank needs {least_budget} ({}), of which {} are for the layer at work; \
                 raise it or zero.stage, or offload more",
                ByteSize(least_budget),
                ByteSize(least_budget.saturating_sub(bytes(lasting[0]))),
            );
            return Err(refuse("offload.device_budget", problem));
        };
        let fetches = || shardings.iter().map(|it| it.fetch_words());
        // The two largest are often the embeddings, which no other layer resembles.
        let usual = bytes(3 * (largest(fetches(), 3) - largest(fetches(), 2))).max(WINDOW as u64);
        let prefetch = zero.prefetch.map_or(usual, |bytes| bytes as u64).min(spare);
        let ahead = prefetch.min(bytes(2 * largest(fetches(), usize::MAX)));

        let is_offloaded = [offload.params, offload.grads, offload.optimizer] != [Tier::Device; 3];
        let passing = if is_offloaded {
            (2 + moments as u128) * largest(trained().map(|it| it.shard), 2)
        } else {
            0
        };
        Ok(Self {
            device: least_budget.saturating_add(ahead),
            least_budget,
            cpu: bytes(lasting[1] + passing),
            disk: bytes(lasting[2]),
            prefetch: prefetch as usize,
        })
    }
}

/// The sum of the `count` largest.
fn largest(lens: impl Iterator<Item = usize>, count: usize) -> u128 {
    let mut lens = Vec::from_iter(lens);
    lens.sort_unstable();
    lens.into_iter().rev().take(count).map(|len| len as u128).sum()
}
