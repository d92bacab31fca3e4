//! The memory that a run will need, worked out before anything large is allocated.

use std::fmt;

use bytesize::ByteSize;
use rankwise_engine::host;
use serde::Serialize;

use super::models::activations::{Pass, of_passes};
use super::models::stages::Stages;
use super::source::Source;
use super::{Error, Result};
use crate::config::SyncConfig;
use crate::mesh::Sizes;
use crate::offload::Tier;
use crate::params::{Execution, bytes_of_ordered_sums, needs_backups};
use crate::sync::{RankBytes, Strategy, Variable};
use crate::zero::Footprint;
use crate::{Axis, Config, DType};

/// What cuBLAS's kernels and NCCL's buffers may take of a GPU once training has begun. Each further
/// communicator, and each peer of an all-to-all, takes about half a gibibyte.
pub(super) fn library_bytes(Config { context_parallel, pipeline_parallel, .. }: &Config) -> u64 {
    let of_context = match context_parallel.cp_size {
        1 => 0,
        size => size.min(8),
    };
    // A pair for each neighbour and direction, and at the two ends one for tied weights.
    let of_pipeline = match (pipeline_parallel.pp_size, pipeline_parallel.stages_per_rank()) {
        (1, _) => 0,
        (_, 1) => 4,
        _ => 5,
    };
    (4 + of_context + of_pipeline) as u64 * (512 << 20)
}

/// An estimate of the memory that each rank of a training run needs. Its `Display` form is a table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct MemoryPlan {
    /// The estimate for each rank, in rank order.
    pub ranks: Vec<RankMemory>,
    /// The smaller of this machine's memory and its cgroup's limit, in bytes, if either is known.
    pub limit: Option<u64>,
    /// The bytes that were free on this rank's GPU when the run was set up, if it trains on one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_free: Option<u64>,
}

/// The bytes that one rank is expected to need. `device`, `activations` and `logits` are on the rank's GPU, or in host
/// memory if it has no GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct RankMemory {
    /// The bytes of weights, gradients and optimizer state on the device, including those in transit.
    pub device: u64,
    /// The bytes of activations that are kept for the backward pass. They are estimated for a micro-batch of rows of
    /// the data's mean length, or for the longest single row if that needs more.
    pub activations: u64,
    /// The bytes of the output layer's logits, for the same rows as [`activations`](Self::activations).
    pub logits: u64,
    /// The bytes in host memory, for what is offloaded there and for staging transfers.
    pub cpu: u64,
    /// The bytes that are offloaded to disk.
    pub disk: u64,
}

/// What a plan must know of a rank's device.
#[derive(Clone, Copy)]
pub(super) struct Device {
    /// The free memory of a real GPU.
    pub(super) gpu_free: Option<u64>,
    /// Whether it is a GPU, real or simulated.
    pub(super) has_streams: bool,
}

impl RankMemory {
    /// Its state, with what `passes` keep.
    pub(super) fn with(self, passes: Self) -> Self {
        let (cpu, disk) =
            (self.cpu.saturating_add(passes.cpu), self.disk.saturating_add(passes.disk));
        Self { device: self.device, cpu, disk, ..passes }
    }

    pub(super) fn on_device(&self) -> u64 {
        self.device.saturating_add(self.of_passes())
    }

    fn of_passes(&self) -> u64 {
        self.activations.saturating_add(self.logits)
    }
}

impl MemoryPlan {
    /// `strategies` has one for each stage of each tensor-parallel place, or none for shards. `row_lens` has the
    /// mean and the most tokens that a row predicts.
    pub(super) fn new(
        (model, stages): (&Source, &Stages),
        config: &Config,
        (world_size, strategies): (usize, &[Strategy]),
        row_lens: [usize; 2],
        device: Device,
    ) -> Result<Self> {
        let (sizes, mut strategies) = (Sizes::of(config, world_size)?, strategies.iter());
        let (pass, peers) = (Pass::new(config, sizes.data, row_lens), sizes.data_and_context());
        let (mut ranks, schedule) =
            (vec![RankMemory::default(); world_size], pass.schedule(config));
        for place in 0..sizes.tensor {
            let by_rank =
                stages.by_rank(&model.trained_variables((sizes.tensor, place), &config.sync)?);
            for (stage, first) in sizes.along(Axis::Pipeline).through(place).enumerate() {
                let synchronized = strategies.next().map(|strategy| (strategy, pass.tokens));
                let states = of_state((&by_rank, stage), config, peers.size, synchronized, device)?;
                let has_gpu = device.gpu_free.is_some();
                let passes =
                    of_passes((model, stages), config, (&schedule, pass), [place, stage], has_gpu)?;
                peers
                    .through(first)
                    .zip(states)
                    .for_each(|(rank, it)| ranks[rank] = it.with(passes));
            }
        }
        Ok(Self { ranks, limit: host::memory_limit(), gpu_free: device.gpu_free })
    }

    /// Refuses a run whose `local` ranks do not fit this machine, or whose `own` rank does not fit its GPU.
    pub(super) fn check(&self, config: &Config, local: &[usize], own: usize) -> Result<()> {
        self.check_gpu(config, &[own])?;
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
        let (state, passes) = match self.gpu_free {
            Some(_) => (sum(&|rank| rank.cpu), 0),
            None => {
                (sum(&|rank| rank.device.saturating_add(rank.cpu)), sum(&RankMemory::of_passes))
            }
        };
        if let Some(limit) = self.limit.filter(|&limit| state.saturating_add(passes) > limit) {
            let (key, advice) = self.advice(config, state <= limit, passes > state, Tier::Disk);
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

    fn on_device(&self, ranks: &[usize]) -> u64 {
        ranks.iter().map(|&rank| self.ranks[rank].on_device()).fold(0, u64::saturating_add)
    }

    /// Refuses a run whose `ranks` do not fit this rank's GPU together.
    fn check_gpu(&self, config: &Config, ranks: &[usize]) -> Result<()> {
        let needed = self.on_device(ranks);
        let Some(free) = self.gpu_free.filter(|&free| needed > free) else { return Ok(()) };
        let state = ranks.iter().map(|&rank| self.ranks[rank].device).fold(0, u64::saturating_add);
        let (key, advice) = self.advice(config, state <= free, needed - state > state, Tier::Cpu);
        let (needed, free) = (ByteSize(needed), ByteSize(free));
        let problem = match ranks {
            [rank] => format!("rank {rank} needs {needed} of its GPU"),
            _ => format!("ranks {ranks:?} share one GPU and need {needed} of it"),
        };
        Err(Error::setting(key, format!("{problem}, and {free} are free; {advice}\n{self}")))
    }

    /// The bytes that the `own` rank is to take of a GPU that `ranks` share: those of the plan for the
    /// longest rows, `most`, or those of this one if that would leave the libraries too little.
    pub(super) fn gpu_reservation(
        &self,
        most: &Self,
        config: &Config,
        ranks: &[usize],
        own: usize,
    ) -> Result<u64> {
        self.check_gpu(config, ranks)?;
        // Freed ranges do not always fit what comes next.
        let with_slack = |bytes: u64| bytes.saturating_add(bytes / 32);
        let spare = self.gpu_free.unwrap_or(0).saturating_sub(library_bytes(config));
        let fits = with_slack(most.on_device(ranks)) <= spare;
        Ok(if fits { with_slack(most.ranks[own].on_device()) } else { self.ranks[own].on_device() })
    }

    /// The setting to change, and how. State makes room by moving as far as `tier`.
    fn advice(
        &self,
        config: &Config,
        state_fits: bool,
        passes_are_larger: bool,
        tier: Tier,
    ) -> (&'static str, &'static str) {
        let Config { zero, offload, sync, .. } = config;
        let data_ranks =
            self.ranks.len() / config.tensor_parallel.tp_size / config.pipeline_parallel.pp_size;
        let rows = config.rows_at_once(data_ranks / config.context_parallel.cp_size);
        let tiers = [
            ("offload.optimizer", offload.optimizer),
            ("offload.grads", offload.grads),
            ("offload.params", offload.params),
        ];
        match tiers.into_iter().find(|(_, own)| (*own as usize) < tier as usize) {
            _ if state_fits && rows > 1 => ("train.micro_batch", "lower it or train.seq_len"),
            _ if state_fits
                && passes_are_larger
                && config.tensor_parallel.memory_optimization_level < 3 =>
            {
                ("tensor_parallel.memory_optimization_level", "raise it, or lower train.seq_len")
            }
            in_memory if state_fits && (passes_are_larger || in_memory.is_none()) => {
                ("train.seq_len", "lower it, or raise context_parallel.cp_size")
            }
            _ if *sync != SyncConfig::default() => {
                ("sync", "set zero.stage in its place, or choose a smaller model")
            }
            _ if zero.stage < 3 && data_ranks > 1
                || zero.stage < 2 && offload.optimizer == Tier::Disk =>
            {
                ("zero.stage", "raise it, or choose a smaller model")
            }
            Some((key, _)) if tier == Tier::Cpu => {
                (key, "set it to \"cpu\", or choose a smaller model")
            }
            Some((key, _)) => (key, "set it to \"disk\", or choose a smaller model"),
            None => ("model", "choose a smaller model or fewer ranks"),
        }
    }
}

/// The state of each of the `ranks` at one place of a pipeline, given the variables at every place. Replicas have a strategy, and the tokens of a pass.
pub(super) fn of_state(
    (by_place, place): (&[Vec<Variable>], usize),
    config: &Config,
    ranks: usize,
    synchronized: Option<(&Strategy, usize)>,
    Device { gpu_free, has_streams }: Device,
) -> Result<Vec<RankMemory>> {
    let (variables, has_gpu, is_ordered) =
        (&by_place[place], gpu_free.is_some(), config.train.reproducible);
    let (precision, moments) = (config.train.precision, config.optimizer.method().moments());
    let states = if let Some((strategy, tokens)) = synchronized {
        let overview = strategy.overview(variables, ranks, &config.optimizer, tokens)?;
        // A narrow working copy lies beside the `f32` weights, or takes the place of pretrained ones.
        let (mut narrow, mut replaced) = (0, 0);
        for it in variables.iter().filter(|_| precision != DType::F32) {
            narrow += (it.size() * precision.size()) as u64;
            replaced += (it.size() * it.pretrained.map_or(0, DType::size)) as u64;
        }
        let ordered = if is_ordered { bytes_of_ordered_sums(variables) } else { 0 };
        let of_rank = |rank: &RankBytes| {
            let worker = rank.worker.saturating_add(narrow).saturating_sub(replaced);
            let worker = worker.saturating_add(ordered);
            let mut memory = RankMemory::default();
            (memory.device, memory.cpu) = if has_gpu {
                (worker, rank.server)
            } else {
                (worker.saturating_add(rank.server), 0)
            };
            memory
        };
        overview.ranks.iter().map(of_rank).collect()
    } else {
        let execution = Execution { precision, has_streams, is_ordered };
        let Footprint { device, cpu, disk, .. } =
            Footprint::of(variables, ranks, config, moments, execution)?;
        vec![RankMemory { device, cpu, disk, ..RankMemory::default() }; ranks]
    };
    let saving = bytes_of_a_save(variables, config, ranks)?;
    // A rank's backup may be of any stage.
    let [backups, largest_backup] = by_place.iter().try_fold([0; 2], |most, variables| {
        bytes_of_backups(variables, config, ranks).map(|own| [0, 1].map(|it| most[it].max(own[it])))
    })?;
    let whole = |state: RankMemory| RankMemory {
        device: state.device.saturating_add(if has_gpu { largest_backup } else { 0 }),
        cpu: state.cpu.saturating_add(backups).saturating_add(saving),
        ..state
    };
    Ok(states.into_iter().map(whole).collect())
}

/// A checkpoint copies one variable's weights and moments at a time, or with `train.async_save` all at once.
fn bytes_of_a_save(variables: &[Variable], config: &Config, ranks: usize) -> Result<u64> {
    let parts = config.zero.shards(ranks)?;
    let saved = variables.iter().filter(|variable| variable.pretrained.is_none());
    let shards = Vec::from_iter(saved.map(|variable| variable.size().div_ceil(parts) as u64));
    // Ranks that hold the same shards take turns at saving them.
    let copies = ranks / parts;
    let share =
        |turn| shards.iter().skip(turn).step_by(copies).copied().fold(0, u64::saturating_add);
    let values = match config.train.checkpoint_every {
        None => None,
        Some(_) if config.train.async_save => (0..copies).map(share).max(),
        Some(_) => shards.iter().copied().max(),
    };
    let arrays = 1 + config.optimizer.method().moments();
    Ok(values.unwrap_or(0).saturating_mul((arrays * size_of::<f32>()) as u64))
}

/// Of the shards that a rank keeps for another with their gradients, and of the largest, which a GPU updates.
fn bytes_of_backups(variables: &[Variable], config: &Config, ranks: usize) -> Result<[u64; 2]> {
    if !needs_backups(config, ranks)? {
        return Ok([0; 2]);
    }
    let kept = variables.iter().filter(|variable| variable.pretrained.is_none());
    let bytes = kept.map(|variable| {
        let arrays = if variable.is_frozen { 1 } else { 2 + config.optimizer.method().moments() };
        (variable.size().div_ceil(ranks) as u64).saturating_mul((arrays * size_of::<f32>()) as u64)
    });
    Ok([bytes.clone().fold(0, u64::saturating_add), bytes.max().unwrap_or(0)])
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
