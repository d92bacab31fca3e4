//! How each variable is divided, and the memory that this takes.

use std::ops::Range;

use bytesize::ByteSize;
use rankwise_engine::error;
use rankwise_engine::kernel::narrow::words;
use serde::Serialize;

use crate::config::refuse;
use crate::offload::Tier;
use crate::sync::Variable;
use crate::{Config, DType, Result};

/// The gradients that may be unfinished at once: a tied one, and those of an op with three weights.
const OPEN_GRADIENTS: usize = 4;
/// Unless it is set, prefetching may always go this many bytes ahead. Reductions lag by as many.
pub(super) const WINDOW: usize = 32 << 20;

/// One variable. All lengths are in words of four bytes.
#[derive(Clone, Copy)]
pub(super) struct Split {
    pub(super) size: usize,
    /// The values that each rank owns, with padding. It is even, so that narrow ones fill words.
    pub(super) shard: usize,
    /// The number of shards.
    pub(super) parts: usize,
    pub(super) dtype: DType,
    /// Whether a rank has only its shard of the working copy.
    pub(super) is_gathered: bool,
    /// Where the working copy lives.
    pub(super) tier: Tier,
    pub(super) is_frozen: bool,
    /// Whether its gradient waits for the end of the pass. Ranks may use a whole variable at different
    /// points between their gathers, and one that waited for its reduction there could block them.
    pub(super) is_reduced_last: bool,
}

impl Split {
    pub(super) fn new(
        variable: &Variable,
        ranks: usize,
        Config { zero, offload, .. }: &Config,
    ) -> Self {
        let (size, parts) = (variable.size(), if zero.stage == 0 { 1 } else { ranks.max(1) });
        let is_small = size <= zero.keep_whole / size_of::<f32>();
        Self {
            shard: size.div_ceil(parts).next_multiple_of(2),
            is_gathered: zero.stage == 3 && parts > 1 && !is_small,
            tier: if is_small { Tier::Device } else { offload.params },
            dtype: zero.param_dtype,
            is_frozen: variable.is_frozen,
            is_reduced_last: zero.stage == 3 && parts > 1 && is_small,
            size,
            parts,
        }
    }

    pub(super) fn padded(self) -> usize {
        self.shard * self.parts
    }

    /// The values of the variable that `rank` owns.
    pub(super) fn range(self, rank: usize) -> Range<usize> {
        let start = rank % self.parts * self.shard;
        start.min(self.size)..(start + self.shard).min(self.size)
    }

    pub(super) fn shard_words(self) -> usize {
        words(self.dtype, self.shard)
    }

    /// Of the working copy that a rank keeps.
    pub(super) fn working_words(self) -> usize {
        self.shard_words() * if self.is_gathered { 1 } else { self.parts }
    }

    /// Whether the `f32` shard that is updated is apart from the working copy.
    pub(super) fn has_master(self) -> bool {
        self.dtype != DType::F32 || !(self.is_gathered || self.parts == 1)
    }

    /// Whether a use has to wait for a transfer.
    pub(super) fn travels(self) -> bool {
        self.is_gathered || self.tier != Tier::Device
    }

    /// The room on the device for its working copy on the way to a use.
    pub(super) fn fetch_words(self) -> usize {
        match (self.is_gathered, self.travels()) {
            (true, _) => self.shard_words() * (1 + self.parts),
            (false, true) => self.working_words(),
            (false, false) => 0,
        }
    }

    pub(super) fn widened_words(self) -> usize {
        if self.dtype == DType::F32 { 0 } else { self.padded() }
    }
}

/// The bytes that one rank of a [`Sharded`](super::Sharded) needs, beside activations.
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
        Self::with_moments(variables, ranks, config, config.optimizer.method().moments())
    }

    pub(super) fn with_moments(
        variables: &[Variable],
        ranks: usize,
        config: &Config,
        moments: usize,
    ) -> Result<Self> {
        if let Some(huge) = variables.iter().find(|variable| !variable.is_possible()) {
            return Err(error::variable(&huge.name, "no buffer can be that large"));
        }
        let Config { zero, offload, .. } = config;
        let splits = Vec::from_iter(variables.iter().map(|it| Split::new(it, ranks, config)));
        let trained = || splits.iter().copied().filter(|split| !split.is_frozen);
        let mut lasting = [0_u128; 3];
        for split in &splits {
            lasting[split.tier as usize] += split.working_words() as u128;
            let masters =
                usize::from(split.has_master()) + if split.is_frozen { 0 } else { moments };
            lasting[offload.optimizer as usize] += (masters * split.shard) as u128;
        }
        // Below stage 2 all gradients are whole at once, and their shards take the room that they leave.
        let open = largest(
            trained().map(Split::padded),
            if zero.stage < 2 { usize::MAX } else { OPEN_GRADIENTS },
        );
        let open = open
            + largest(trained().filter(|it| it.is_reduced_last).map(Split::padded), usize::MAX);
        if zero.stage >= 2 || offload.grads != Tier::Device {
            lasting[offload.grads as usize] +=
                largest(trained().map(|split| split.shard), usize::MAX);
        }
        let reducing = largest(trained().map(|split| split.shard), 1);
        let in_use =
            largest(splits.iter().map(|split| split.fetch_words() + split.widened_words()), 1);
        let publishing =
            largest(splits.iter().map(|split| split.shard_words() + split.working_words()), 2);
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
        let fetches = || splits.iter().map(|split| split.fetch_words());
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
