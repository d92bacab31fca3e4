//! The layouts that a plan tries, and the figures of each.

use std::collections::HashMap;

use super::links::Links;
use super::step_time::{Step, Weights};
use super::{Layout, Rates, layout};
use crate::config::PipelineSchedule;
use crate::mesh::Sizes;
use crate::ops::Heads;
use crate::ops::context_parallel::takes_ring;
use crate::sync::{Strategy, Variable};
use crate::train::memory::{Device, library_bytes, of_state};
use crate::train::models::activations::{Pass, of_passes};
use crate::train::models::stages::Stages;
use crate::train::source::Source;
use crate::train::{Error, RankMemory, Result};
use crate::{Axis, CommunicationBackend, Config};

/// The settings with each mesh and schedule that the ranks and the batch allow.
pub(super) fn meshes(config: &Config) -> Vec<Config> {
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

pub(super) struct Planner {
    pub(super) source: Source,
    pub(super) row_lens: [usize; 2],
    pub(super) has_gpu: bool,
    pub(super) rates: Rates,
    pub(super) links: Links,
    /// Those of the tensor-parallel rank that has the most heads, by `tp_size`.
    pub(super) variables: HashMap<usize, Vec<Variable>>,
}

/// How a mesh divides the model, as the tensor-parallel rank with the most heads sees it.
pub(super) struct Parts {
    pub(super) sizes: Sizes,
    tp_rank: usize,
    heads: Heads,
    stages: Stages,
    weights: Vec<Weights>,
    /// Those of each rank of the pipeline.
    variables: Vec<Vec<Variable>>,
}

impl Planner {
    /// It fails if the trainer would refuse the mesh.
    pub(super) fn parts(&mut self, config: &Config) -> Result<Parts> {
        let (sizes, model) =
            (Sizes::of(config, config.cluster.world_size)?, &self.source.architecture);
        let stages = Stages::new(model, &config.pipeline_parallel, self.row_lens[0])?;
        for rank in (0..sizes.tensor).filter(|_| sizes.context > 1) {
            takes_ring(
                &config.context_parallel,
                model.heads.share_of(sizes.tensor, rank)?.heads,
                config.train.precision,
            )?;
        }
        let needs_one_host = config.second_backend() == Some(CommunicationBackend::InMemory);
        if needs_one_host && self.links.crosses_hosts(sizes.along(Axis::Tensor)) {
            return Err(Error::setting(
                "tensor_parallel.communication_backend",
                "in-memory needs one host",
            ));
        }
        let (tp_rank, heads) = model.heads.largest_share(sizes.tensor)?;
        if !self.variables.contains_key(&sizes.tensor) {
            let own = self.source.trained_variables((sizes.tensor, tp_rank), &config.sync)?;
            self.variables.insert(sizes.tensor, own);
        }
        let all = &self.variables[&sizes.tensor];
        let weights = stages.divide(all).iter().map(|own| Weights::of(own)).collect();
        Ok(Parts { sizes, tp_rank, heads, weights, variables: stages.by_rank(all), stages })
    }

    /// The fastest micro-batch that fits, at the lowest level that it needs, or else the least memory of any.
    pub(super) fn best(
        &self,
        mut config: Config,
        parts: &Parts,
        limit: u64,
    ) -> Result<Result<Layout, u64>> {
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
            for level in [lowest].into_iter().chain((lowest + 1).max(2)..=3) {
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

    pub(super) fn configured(&self, config: &Config, parts: &Parts) -> Result<Layout> {
        self.layout(config, parts, self.memory(config, parts, &self.states(config, parts)?)?)
    }

    /// The bytes of each pipeline rank's weights, gradients and optimizer state.
    fn states(&self, config: &Config, parts: &Parts) -> Result<Vec<RankMemory>> {
        let device =
            Device { gpu_free: self.has_gpu.then_some(u64::MAX), has_streams: self.has_gpu };
        let peers = parts.sizes.data_and_context().size;
        let of_rank = |(rank, own): (usize, &Vec<_>)| {
            let strategy = (!config.is_sharded())
                .then(|| Strategy::for_hosts(&config.sync, own, &vec![0; peers]));
            let strategy = strategy.transpose()?;
            Ok(of_state(
                (&parts.variables, rank),
                config,
                peers,
                strategy.as_ref().map(|it| (it, 0)),
                device,
            )?[0])
        };
        parts.variables.iter().enumerate().map(of_rank).collect()
    }

    fn memory(&self, config: &Config, parts: &Parts, states: &[RankMemory]) -> Result<u64> {
        let pass = Pass::new(config, parts.sizes.data, self.row_lens);
        let (model, schedule) = ((&self.source, &parts.stages), pass.schedule(config));
        states.iter().enumerate().try_fold(0, |most, (rank, state)| {
            let all = state.with(of_passes(
                model,
                config,
                (&schedule, pass),
                [parts.tp_rank, rank],
                self.has_gpu,
            )?);
            Ok(most.max(all.on_device().saturating_add(if self.has_gpu {
                library_bytes(config)
            } else {
                all.cpu
            })))
        })
    }

    fn layout(
        &self,
        config: &Config,
        Parts { sizes, heads, stages, weights, .. }: &Parts,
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
            heads: *heads,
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
