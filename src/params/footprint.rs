//! The memory that sharded state takes.

use std::ops::RangeInclusive;

use bytesize::ByteSize;
use rankwise_actors::offload::Tier;
use serde::Serialize;

use super::plan::check_sizes;
use super::sharding::Sharding;
use super::{Execution, Variable};
use crate::config::refuse;
use crate::{Config, DType, Result};

/// The gradients that may be unfinished at once: a tied one, and those of an op with three weights.
const OPEN_GRADIENTS: usize = 4;
/// Unless it is set, prefetching may always go this many words ahead. Reductions lag by as many.
pub(super) const WINDOW: usize = 8 << 20;
/// With streams, a window is full all the time. So one is at most this share of a small model, and a pack
/// or a chunk at most a share of the window.
const WINDOWS_IN_A_MODEL: usize = 16;
/// The values of a chunk of optimizer state. Copies of this size run at a bus's full speed.
const CHUNKS: RangeInclusive<usize> = 256..=4 << 20;
/// This many chunks are on their way to the device, and as many back.
const CHUNKS_AHEAD: usize = 2;

/// How much of a store's state is on its way at once, in words.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Windows {
    /// Of weights, ahead of their use.
    pub(super) prefetch: usize,
    /// Of gradients, behind the backward pass.
    pub(super) reductions: usize,
    /// Of the variables that share one call. With 0, each has its own.
    pub(super) pack: usize,
    /// The most values whose optimizer state travels at once.
    pub(super) chunk: usize,
    /// Of what an update brings to the device ahead of its turn, and of what it sends back.
    pub(super) update: usize,
}

/// An estimate of the memory that one rank of a [`Sharded`](crate::zero::Sharded) needs for weights, gradients and
/// optimizer state. Activations are not included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Footprint {
    /// The bytes on the device, including weights and gradients that are being gathered, prefetched or reduced.
    pub device: u64,
    /// The smallest `offload.device_budget` that works, in bytes. It leaves no room for prefetching.
    pub least_budget: u64,
    /// The bytes in host memory, for offloaded state and for staging transfers.
    pub cpu: u64,
    /// The bytes of state that are offloaded to disk.
    pub disk: u64,
    #[serde(skip)]
    pub(super) windows: Windows,
}

impl Footprint {
    /// Estimates the memory for `variables` on `ranks` data-parallel ranks, with the `zero`, `offload` and `optimizer`
    /// sections of `config`. It fails if `offload.device_budget` is too small, or if `zero.shard_size` does not divide
    /// `ranks`.
    pub fn new(variables: &[Variable], ranks: usize, config: &Config) -> Result<Self> {
        let execution = Execution { precision: DType::F32, has_streams: false, is_ordered: false };
        Self::of(variables, ranks, config, config.optimizer.method().moments(), execution)
    }

    pub(crate) fn of(
        variables: &[Variable],
        ranks: usize,
        config: &Config,
        moments: usize,
        execution: Execution,
    ) -> Result<Self> {
        check_sizes(variables)?;
        let Config { zero, offload, .. } = config;
        let parts = zero.shards(ranks)?;
        let shardings =
            Vec::from_iter(variables.iter().map(|it| Sharding::new(it, parts, execution, config)));
        let trained = || shardings.iter().copied().filter(|it| !it.is_frozen);
        let mut lasting = [0_u128; 3];
        for it in &shardings {
            lasting[it.tier as usize] += it.working_words() as u128;
            let masters = usize::from(it.has_master()) + if it.is_frozen { 0 } else { moments };
            lasting[offload.optimizer as usize] += (masters * it.shard) as u128;
        }
        // Below stage 2 all gradients are whole at once, and their shards take the room that they leave.
        let reduces_each_pass = zero.stage >= 2 || execution.is_ordered;
        let open = largest(
            trained().map(Sharding::padded),
            if reduces_each_pass { OPEN_GRADIENTS } else { usize::MAX },
        );
        let open = open
            + largest(trained().filter(|it| it.is_reduced_last).map(Sharding::padded), usize::MAX);
        if reduces_each_pass || offload.grads != Tier::Device {
            lasting[offload.grads as usize] += largest(trained().map(|it| it.shard), usize::MAX);
        }
        let reducing = largest(trained().map(|it| it.shard), 1);
        let in_use = largest(shardings.iter().map(|it| it.fetch_words() + it.widened_words()), 1);
        let publishing =
            largest(shardings.iter().map(|it| it.shard_words() + it.working_words()), 2);
        let bytes = |words: u128| u64::try_from(words * 4).unwrap_or(u64::MAX);
        let [mut passing, mut updating] = [open + reducing + in_use, publishing + reducing];
        if execution.is_ordered {
            // An all-to-all receives as much as it sends, and pads each gradient to a slice for each rank.
            passing += largest(trained().map(Sharding::padded), 1);
            passing += ((OPEN_GRADIENTS + 2) * ranks) as u128;
            // Ranks with the same shard keep their slice of it beside the whole, which is padded too.
            let copies = ranks / parts;
            let slices =
                trained().filter(|_| copies > 1).map(|it| it.shard.div_ceil(copies) + copies);
            lasting[offload.grads as usize] += largest(slices, usize::MAX);
        }
        let mut windows = Windows { reductions: WINDOW, chunk: usize::MAX, ..Windows::default() };
        if execution.has_streams {
            windows = Windows::with_streams(&shardings, moments, config);
            // A pack's gradients wait for each other, and are then copied into one buffer.
            passing += 3 * windows.pack as u128;
            let are_kept = !reduces_each_pass && offload.grads == Tier::Device;
            updating +=
                if are_kept { largest(trained().map(|it| it.shard), usize::MAX) } else { 0 };
            let chunk =
                if offload.optimizer == Tier::Device { 0 } else { windows.chunk * (1 + moments) };
            updating += reducing + (chunk + 3 * windows.pack) as u128;
        }
        let least_budget = bytes(lasting[0] + passing.max(updating));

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
        let least = if execution.has_streams { least_window(&shardings) } else { WINDOW };
        let usual = bytes(three_layers(fetches()).max(least as u128));
        let prefetch = zero.prefetch.map_or(usual, |bytes| bytes as u64).min(spare);
        windows.prefetch = prefetch as usize / size_of::<f32>();
        let mut ahead = prefetch.min(bytes(2 * largest(fetches(), usize::MAX)));
        if execution.has_streams {
            let lag = bytes(2 * windows.reductions as u128);
            ahead = ahead.saturating_add(lag).max(bytes(2 * windows.update as u128)).min(spare);
        }

        let is_offloaded = [offload.params, offload.grads, offload.optimizer] != [Tier::Device; 3];
        let on_host = if is_offloaded {
            (2 + moments as u128) * largest(trained().map(|it| it.shard), 2)
        } else {
            0
        };
        Ok(Self {
            device: least_budget.saturating_add(ahead),
            least_budget,
            cpu: bytes(lasting[1] + on_host),
            disk: bytes(lasting[2]),
            windows,
        })
    }
}

/// The bytes that ordered sums add to a replica: the gradients on their way, and room to receive as many.
#[cfg(feature = "train")]
pub(crate) fn bytes_of_ordered_sums(variables: &[Variable]) -> u64 {
    let trained = || variables.iter().filter(|it| !it.is_frozen).map(Variable::size);
    let words = largest(trained(), 1) + largest(trained(), usize::MAX).min(WINDOW as u128);
    u64::try_from(2 * words * size_of::<f32>() as u128).unwrap_or(u64::MAX)
}

impl Windows {
    /// All but `prefetch`, which depends on the budget.
    fn with_streams(shardings: &[Sharding], moments: usize, config: &Config) -> Self {
        let (least, parts) = (least_window(shardings), shardings.first().map_or(1, |it| it.parts));
        let trained = shardings.iter().filter(|it| !it.is_frozen).map(|it| it.padded());
        let chunk = (share_of_model(shardings) / parts / 4).clamp(*CHUNKS.start(), *CHUNKS.end());
        // Narrow weights fill whole words of each chunk.
        let chunk = chunk.next_multiple_of(*CHUNKS.start());
        Self {
            prefetch: 0,
            reductions: least.max(three_layers(trained) as usize),
            pack: (config.collective.bytes_per_pack / size_of::<f32>()).min(least / 2),
            chunk: if config.offload.optimizer == Tier::Device { usize::MAX } else { chunk },
            update: least.max(CHUNKS_AHEAD * chunk * (2 + moments)),
        }
    }
}

fn share_of_model(shardings: &[Sharding]) -> usize {
    (largest(shardings.iter().map(|it| it.size), usize::MAX) / WINDOWS_IN_A_MODEL as u128) as usize
}

fn least_window(shardings: &[Sharding]) -> usize {
    share_of_model(shardings).min(WINDOW)
}

/// Three times the third largest. The two largest are often the embeddings, which no other layer resembles.
fn three_layers(lens: impl Iterator<Item = usize> + Clone) -> u128 {
    3 * (largest(lens.clone(), 3) - largest(lens, 2))
}

/// The sum of the `count` largest.
fn largest(lens: impl Iterator<Item = usize>, count: usize) -> u128 {
    let mut lens = Vec::from_iter(lens);
    lens.sort_unstable();
    lens.into_iter().rev().take(count).map(|len| len as u128).sum()
}
