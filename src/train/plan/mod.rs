//! Predicts the step time and the memory of each way to divide a run among a cluster's ranks.

mod layout;
mod links;
mod rates;
mod step_time;

use std::collections::HashMap;

use bytesize::ByteSize;
pub use layout::Layout;
use links::Links;
use rankwise_engine::host;
pub use rates::Rates;
use serde::Serialize;
use step_time::{Step, Weights};

use super::activations::{Pass, of_passes};
use super::data::Data;
use super::memory::{Device, LIBRARY_BYTES, of_state};
use super::origin::Download;
use super::source::Source;
use super::stages::Stages;
use super::{Error, Result};
use crate::Config;
use crate::config::{DeviceChoice, PipelineSchedule, SyncConfig};
use crate::mesh::Sizes;
use crate::sync::Variable;

/// The ways to divide a run among the `cluster.world_size` ranks that `[sim]` describes, as `rankwise plan`
/// lists them. It plays the schedules of the collectives and of the pipeline with sizes in place of values, so
/// it needs only the model's `config.json`.
///
/// ```
/// let mut config = rankwise::Config::with_ranks(16);
/// (config.model.hidden_size, config.model.num_hidden_layers) = (Some(4096), Some(32));
/// config.model.num_attention_heads = Some(32);
/// (config.train.global_batch, config.train.seq_len) = (64, 4096);
/// (config.sim.flops, config.sim.device_memory) = (Some(4e14), Some(40 << 30));
///
/// let plan = rankwise::train::Plan::new(&config)?;
/// assert!(plan.layouts[0].memory <= 40 << 30);
/// println!("{plan:.5}\n{}", plan.layouts[0].to_toml());
/// # Ok::<_, rankwise::train::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Plan {
    /// Those that fit, the fastest first. Each mesh, schedule and ZeRO stage has its best micro-batch.
    pub layouts: Vec<Layout>,
    /// The layout of the settings as they are, unless they cannot work. It may not fit.
    pub configured: Option<Layout>,
    /// The speeds that the times follow from.
    pub rates: Rates,
    /// The bytes that a rank may use.
    pub device_memory: u64,
    /// The tokens that a row predicts: the mean of `data.path`, or without that `train.seq_len` less one.
    pub row_len: usize,
}

impl Plan {
    /// Without `sim.flops`, this measures the CPU for about a second, and plans for ranks like it.
    ///
    /// # Errors
    /// No layout fits, or `[sim]` lacks a GPU's speed or memory.
    pub fn new(config: &Config) -> Result<Self> {
        let links = Links::new(config)?;
        if config.sync != SyncConfig::default() {
            return Err(Error::setting(
                "sync",
                "a plan is for plain all-reduces and ZeRO; leave it out",
            ));
        }
        let has_gpu = matches!(config.device(), DeviceChoice::Cuda(_));
        let device_memory = device_memory(config, has_gpu)?;
        let source = Source::open_with(config, Download::AllButWeights)?;
        let row_lens = match config.data.path.is_empty() {
            true => [config.train.seq_len; 2],
            false => Data::open(config, &source)?.0.row_lens(),
        };
        let row_lens = row_lens.map(|len| len.saturating_sub(1).max(1));
        let rates = Rates::new(config, &source.architecture, row_lens[0])?;
        let mut planner =
            Planner { source, row_lens, has_gpu, rates, links, variables: HashMap::new() };

        let (mut layouts, mut least) = (Vec::new(), None);
        for mesh in meshes(config) {
            // The model may have too few heads or layers for it.
            let Ok(parts) = planner.parts(&mesh) else { continue };
            let peers = Sizes::of(&mesh, config.cluster.world_size)?.data_and_context().size;
            for stage in if peers > 1 { 0..4 } else { 0..1 } {
                let mut settings = mesh.clone();
                settings.zero.stage = stage;
                match planner.best(settings, &parts, device_memory) {
                    Ok(Ok(layout)) => layouts.push(layout),
                    Ok(Err(needed)) => least = Some(needed.min(least.unwrap_or(needed))),
                    Err(_) => {}
                }
            }
        }
        let configured = planner.parts(config).and_then(|parts| planner.configured(config, &parts));
        if layouts.is_empty() {
            let ranks = config.cluster.world_size;
            return Err(match (least, configured) {
                (Some(least), _) => {
                    let [least, memory] = [least, device_memory].map(ByteSize);
                    let problem = format!(
                        "no layout of {ranks} ranks fits into {memory}, and the smallest needs {least}; \
                         add ranks, lower train.seq_len, or offload"
                    );
                    Error::setting("sim.device_memory", problem)
                }
                (None, Err(error)) => error,
                (None, Ok(_)) => Error::setting(
                    "train.global_batch",
                    format!("it has too few rows for {ranks} ranks"),
                ),
            });
        }
        layouts.sort_by(|one, other| {
            one.step_seconds.total_cmp(&other.step_seconds).then(one.memory.cmp(&other.memory))
        });
        Ok(Self {
            layouts,
            configured: configured.ok(),
            rates,
            device_memory,
            row_len: row_lens[0],
        })
    }
}

fn device_memory(config: &Config, has_gpu: bool) -> Result<u64> {
    let Config { sim, cluster, .. } = config;
    let sharers = if sim.flops.is_some() {
        sim.ranks_per_host.min(cluster.world_size)
    } else {
        cluster.world_size
    };
    let memory = match sim.device_memory {
        Some(bytes) if has_gpu => Some((bytes as u64).saturating_sub(LIBRARY_BYTES)),
        Some(bytes) => Some(bytes as u64),
        None => host::memory_limit().filter(|_| !has_gpu).map(|all| all / sharers as u64),
    };
    memory.ok_or_else(|| {
        Error::setting("sim.device_memory", "this plan needs it, such as \"80GB\" for an H100")
    })
}

/// The settings with each mesh and schedule that the ranks and the batch allow.
fn meshes(config: &Config) -> Vec<Config> {
    let (ranks, mut all) = (config.cluster.world_size, Vec::new());
    let divisors = |of: usize| (1..=of).filter(move |it| of.is_multiple_of(*it));
    for tp_size in divisors(ranks) {
        for cp_size in divisors(ranks / tp_size).filter(|&it| it < config.train.seq_len) {
            for pp_size in divisors(ranks / tp_size / cp_size) {
                if ranks / tp_size / cp_size / pp_size > config.train.global_batch {
                    continue;
                }
                let mut mesh = config.clone();
                (mesh.tensor_parallel.tp_size, mesh.tensor_parallel.sequence_parallel) =
                    (tp_size, tp_size > 1);
                (mesh.context_parallel.cp_size, mesh.zero.shard_size) = (cp_size, None);
                mesh.pipeline_parallel.pp_size = pp_size;
                mesh.pipeline_parallel.schedule = PipelineSchedule::Interleaved;
                all.extend((pp_size > 1).then(|| mesh.clone()));
                mesh.pipeline_parallel.schedule = PipelineSchedule::OneForwardOneBackward;
                mesh.pipeline_parallel.virtual_stages = None;
                all.push(mesh);
            }
        }
    }
    all
}

struct Planner {
    source: Source,
    row_lens: [usize; 2],
    has_gpu: bool,
    rates: Rates,
    links: Links,
    /// Those of the first tensor-parallel rank, which has the most, by `tp_size`.
    variables: HashMap<usize, Vec<Variable>>,
}

/// How a mesh divides the model.
struct Parts {
    sizes: Sizes,
    stages: Stages,
    weights: Vec<Weights>,
    /// Those of each rank of the pipeline.
    variables: Vec<Vec<Variable>>,
}

impl Planner {
    fn parts(&mut self, config: &Config) -> Result<Parts> {
        let sizes = Sizes::of(config, config.cluster.world_size)?;
        let stages =
            Stages::new(&self.source.architecture, &config.pipeline_parallel, self.row_lens[0])?;
        if !self.variables.contains_key(&sizes.tensor) {
            self.variables.insert(
                sizes.tensor,
                self.source.trained_variables((sizes.tensor, 0), &config.sync)?,
            );
        }
        let all = &self.variables[&sizes.tensor];
        let weights = stages.divide(all).iter().map(|own| Weights::of(own)).collect();
        Ok(Parts { sizes, weights, variables: stages.by_rank(all), stages })
    }

    /// The fastest micro-batch that fits, at the lowest level that it needs, or else the least memory of any.
    fn best(&self, mut config: Config, parts: &Parts, limit: u64) -> Result<Result<Layout, u64>> {
        config.validate()?;
        let (states, own_rows) =
            (self.states(&config, parts)?, config.train.global_batch.div_ceil(parts.sizes.data));
        let micro_batches = match config.train.micro_batch {
            Some(rows) => vec![rows],
            None => Vec::from_iter(
                (0..=own_rows.next_power_of_two().ilog2()).map(|it| own_rows.min(1 << it)),
            ),
        };
        let (lowest, mut best) = (config.tensor_parallel.memory_optimization_level, Err(u64::MAX));
        for rows in micro_batches {
            config.train.micro_batch = Some(rows);
            let mut memory = u64::MAX;
            for level in [lowest].into_iter().chain((lowest < 2).then_some(2)) {
                if memory > limit {
                    config.tensor_parallel.memory_optimization_level = level;
                    memory = self.memory(&config, parts, &states)?;
                }
            }
            if memory > limit {
                // More rows need more.
                return Ok(best.map_err(|_| memory));
            }
            let layout = self.layout(&config, parts, memory)?;
            if best.as_ref().ok().is_none_or(|it: &Layout| layout.step_seconds < it.step_seconds) {
                best = Ok(layout);
            }
        }
        Ok(best)
    }

    fn configured(&self, config: &Config, parts: &Parts) -> Result<Layout> {
        self.layout(config, parts, self.memory(config, parts, &self.states(config, parts)?)?)
    }

    /// The bytes of each pipeline rank's weights, gradients and optimizer state.
    fn states(&self, config: &Config, parts: &Parts) -> Result<Vec<super::RankMemory>> {
        let device =
            Device { gpu_free: self.has_gpu.then_some(u64::MAX), has_streams: self.has_gpu };
        let peers = parts.sizes.data_and_context().size;
        parts
            .variables
            .iter()
            .map(|own| Ok(of_state(own, config, peers, None, device)?[0]))
            .collect()
    }

    fn memory(&self, config: &Config, parts: &Parts, states: &[super::RankMemory]) -> Result<u64> {
        let pass = Pass::new(config, parts.sizes.data, self.row_lens);
        let (model, schedule) = ((&self.source, &parts.stages), pass.schedule(config));
        states.iter().enumerate().try_fold(0, |most, (rank, state)| {
            let all =
                state.with(of_passes(model, config, (&schedule, pass), [0, rank], self.has_gpu)?);
            Ok(most.max(all.on_device().saturating_add(if self.has_gpu { 0 } else { all.cpu })))
        })
    }

    fn layout(
        &self,
        config: &Config,
        Parts { sizes, stages, weights, .. }: &Parts,
        memory: u64,
    ) -> Result<Layout> {
        let (Self { source, has_gpu, rates, links, .. }, row_len) = (self, self.row_lens[0]);
        let (model, sizes, pass) =
            (&source.architecture, *sizes, Pass::new(config, sizes.data, [row_len; 2]));
        let step = Step {
            config,
            model,
            sizes,
            stages,
            weights,
            pass,
            row_len,
            has_gpu: *has_gpu,
            rates: *rates,
            links,
        };
        let step_seconds = step.seconds()?;
        Ok(Layout {
            dp_size: sizes.data,
            tp_size: sizes.tensor,
            cp_size: sizes.context,
            pp_size: sizes.pipeline,
            is_interleaved: config.pipeline_parallel.stages_per_rank() > 1,
            zero_stage: config.zero.stage,
            micro_batch: pass.rows,
            memory_optimization_level: config.tensor_parallel.memory_optimization_level,
            tokens_per_s: (config.train.global_batch * (row_len + 1)) as f64 / step_seconds,
            settings: layout::settings_of(config, pass.rows),
            step_seconds,
            memory,
        })
    }
}
