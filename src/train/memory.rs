//! The memory that a run will need, worked out before anything large is allocated.

use std::fmt;

use bytesize::ByteSize;
use rankwise_engine::host;
use serde::Serialize;

use super::architecture::{Architecture, Place};
use super::{Error, Result};
use crate::Config;
use crate::config::SyncConfig;
use crate::nn::LOSS_CHUNK;
use crate::offload::Tier;
use crate::sync::Strategy;
use crate::zero::Footprint;

/// The bytes that each rank is expected to need. It prints as a table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct MemoryPlan {
    /// In rank order.
    pub ranks: Vec<RankMemory>,
    /// The smaller of this machine's memory and its cgroup's limit, if either is known.
    pub limit: Option<u64>,
}

/// One rank's bytes. The first three are on its device, which without a GPU is the host's memory too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct RankMemory {
    /// Weights, gradients and optimizer state, with those that are on their way.
    pub device: u64,
    /// What the layers keep for the backward pass, for rows of the data's mean length or its longest.
    pub activations: u64,
    /// The output layer's result for those rows.
    pub logits: u64,
    /// What is offloaded to the host, and what passes through it.
    pub cpu: u64,
    /// What is offloaded to the disk.
    pub disk: u64,
}

impl MemoryPlan {
    /// `strategies` has one for each tensor-parallel place, or none for shards. `row_lens` has the mean
    /// and the most tokens that a row predicts.
    pub(super) fn new(
        model: &Architecture,
        config: &Config,
        (world_size, strategies): (usize, &[Strategy]),
        row_lens: [usize; 2],
        has_gpu: bool,
    ) -> Result<Self> {
        let tp_size = config.tensor_parallel.tp_size;
        let of_place = |place| {
            let group = (world_size / tp_size, strategies.get(place));
            Self::of_data_group(model, config, (tp_size, place), group, row_lens, has_gpu)
        };
        let places = (0..tp_size).map(of_place).collect::<Result<Vec<_>>>()?;
        let ranks = (0..world_size).map(|rank| places[rank % tp_size][rank / tp_size]).collect();
        Ok(Self { ranks, limit: host::memory_limit() })
    }

    fn of_data_group(
        model: &Architecture,
        config: &Config,
        place: Place,
        (ranks, strategy): (usize, Option<&Strategy>),
        [mean, longest]: [usize; 2],
        has_gpu: bool,
    ) -> Result<Vec<RankMemory>> {
        let variables = model.trained_variables(place, &config.sync)?;
        let rows = config.train.global_batch.div_ceil(ranks);
        let tokens = rows
            .min(config.train.micro_batch.unwrap_or(usize::MAX))
            .saturating_mul(mean)
            .max(longest);
        let states = if let Some(strategy) = strategy {
            let overview = strategy.overview(&variables, ranks, &config.optimizer, tokens)?;
            let devices = overview.ranks.iter().map(|rank| rank.worker.saturating_add(rank.server));
            devices.map(|device| RankMemory { device, ..RankMemory::default() }).collect()
        } else {
            let Footprint { device, cpu, disk, .. } = Footprint::new(&variables, ranks, config)?;
            vec![RankMemory { device, cpu, disk, ..RankMemory::default() }; ranks]
        };
        let passes = of_passes(model, config, place, [tokens, longest], has_gpu)?;
        // A checkpoint copies one variable's weights and moments at a time.
        let largest = variables.iter().map(|variable| variable.size()).max().unwrap_or(0);
        let largest = largest.div_ceil(if config.zero.stage > 0 { ranks } else { 1 }) as u64;
        let arrays =
            config.train.checkpoint_every.map_or(0, |_| 1 + config.optimizer.method().moments());
        let saving = largest * (arrays * size_of::<f32>()) as u64;
        let whole = |state: RankMemory| RankMemory {
            device: state.device,
            cpu: state.cpu + saving + passes.cpu,
            disk: state.disk + passes.disk,
            ..passes
        };
        Ok(states.into_iter().map(whole).collect())
    }

    /// Refuses a run whose `local` ranks do not fit this machine. If the state stays on GPUs, the host
    /// holds only the `weights`.
    pub(super) fn check(
        &self,
        config: &Config,
        local: &[usize],
        weights: Option<u64>,
        passes_on_gpu: bool,
    ) -> Result<()> {
        let sum = |bytes: &dyn Fn(&RankMemory) -> u64| {
            local.iter().map(|&rank| bytes(&self.ranks[rank])).fold(0, u64::saturating_add)
        };
        let refuse = |key: &str, [needed, limit]: [u64; 2], of: &str, advice: &str| {
            let (needed, limit, ranks) = (ByteSize(needed), ByteSize(limit), local.len());
            Err(Error::setting(
                key,
                format!(
                    "{ranks} ranks need {needed} of {of}, and there are {limit}; {advice}\n{self}"
                ),
            ))
        };
        let state = sum(&|rank| weights.unwrap_or(rank.device.saturating_add(rank.cpu)));
        let passes = if passes_on_gpu {
            0
        } else {
            sum(&|rank| rank.activations.saturating_add(rank.logits))
        };
        if let Some(limit) = self.limit.filter(|&limit| state.saturating_add(passes) > limit) {
            let (key, advice) = self.advice(config, state <= limit, passes > state);
            return refuse(key, [state.saturating_add(passes), limit], "memory", advice);
        }
        let disk = sum(&|rank| rank.disk);
        match host::free_space(&config.offload.folder()).filter(|&free| disk > free) {
            Some(free) => {
                refuse("offload.dir", [disk, free], "disk", "choose a folder with more room")
            }
            None => Ok(()),
        }
    }

    /// The setting to change, and how.
    fn advice(
        &self,
        config: &Config,
        state_fits: bool,
        passes_are_larger: bool,
    ) -> (&'static str, &'static str) {
        let Config { zero, offload, train, sync, .. } = config;
        let data_ranks = self.ranks.len() / config.tensor_parallel.tp_size;
        let rows =
            train.global_batch.div_ceil(data_ranks).min(train.micro_batch.unwrap_or(usize::MAX));
        let tiers = [
            ("offload.optimizer", offload.optimizer),
            ("offload.grads", offload.grads),
            ("offload.params", offload.params),
        ];
        match tiers.into_iter().find(|(_, tier)| *tier != Tier::Disk) {
            _ if state_fits && rows > 1 => ("train.micro_batch", "lower it or train.seq_len"),
            _ if state_fits
                && passes_are_larger
                && config.tensor_parallel.memory_optimization_level < 3 =>
            {
                ("tensor_parallel.memory_optimization_level", "raise it, or lower train.seq_len")
            }
            in_memory if state_fits && (passes_are_larger || in_memory.is_none()) => {
                ("train.seq_len", "lower it")
            }
            _ if *sync != SyncConfig::default() => {
                ("sync", "set zero.stage in its place, or choose a smaller model")
            }
            _ if zero.stage < 3 && data_ranks > 1
                || zero.stage < 2 && offload.optimizer == Tier::Disk =>
            {
                ("zero.stage", "raise it, or choose a smaller model")
            }
            Some((key, _)) => (key, "set it to \"disk\", or choose a smaller model"),
            None => ("model", "choose a smaller model or fewer ranks"),
        }
    }
}

/// What a pass over `tokens` keeps, in rows of at most `longest`.
fn of_passes(
    model: &Architecture,
    config: &Config,
    (tp_size, rank): Place,
    [tokens, longest]: [usize; 2],
    has_gpu: bool,
) -> Result<RankMemory> {
    let (settings, own) = (&config.tensor_parallel, model.heads.share(tp_size, rank)?.heads);
    let level = settings.memory_optimization_level;
    let bytes =
        |rows: usize, width: usize| (rows as u64).saturating_mul((width * size_of::<f32>()) as u64);
    let is_divided = settings.sequence_parallel && tp_size > 1;
    let input = bytes(if is_divided { tokens.div_ceil(tp_size) } else { tokens }, model.hidden);
    let mut width =
        2 * (own.queries + own.key_values) * own.width + 3 * model.intermediate.div_ceil(tp_size);
    if level == 0 {
        width += own.queries * longest / 2 + if is_divided { 2 * model.hidden } else { 0 };
    }
    let (layer, layers) =
        (input.saturating_mul(6).saturating_add(bytes(tokens, width)), model.layers as u64);
    let (inputs, mut memory) = (input.saturating_mul(layers), RankMemory::default());
    memory.activations = if level < 2 { layer.saturating_mul(layers) } else { layer };
    match (level, config.offload.activations_tier(has_gpu)) {
        (2, _) => memory.activations = layer.saturating_add(inputs),
        (3, Tier::Disk) => memory.disk = inputs,
        (3, _) => memory.cpu = inputs,
        _ => {}
    }
    let scored = if level == 3 { tokens.min(LOSS_CHUNK) } else { tokens };
    Ok(RankMemory { logits: bytes(scored, model.vocabulary.div_ceil(tp_size)), ..memory })
}

impl fmt::Display for MemoryPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:12}", "memory plan")?;
        ["device", "activations", "logits", "cpu", "disk"]
            .iter()
            .try_for_each(|name| write!(f, "{name:>13}"))?;
        let mut first = 0;
        for alike in self.ranks.chunk_by(PartialEq::eq) {
            let label = match alike.len() {
                1 => format!("rank {first}"),
                count => format!("ranks {first}-{}", first + count - 1),
            };
            write!(f, "\n{label:12}")?;
            let RankMemory { device, activations, logits, cpu, disk } = alike[0];
            for bytes in [device, activations, logits, cpu, disk] {
                write!(f, "{:>13}", ByteSize(bytes).to_string())?;
            }
            first += alike.len();
        }
        Ok(())
    }
}
