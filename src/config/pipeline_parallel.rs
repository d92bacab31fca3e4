//! The `[pipeline_parallel]` section.

use super::reader::Reader;
use super::rules::{Choice, OrNone, Whole};
use super::{Config, MAX_RANKS, SyncConfig};

const SCHEDULES: Choice<PipelineSchedule> = Choice(&[
    ("1f1b", PipelineSchedule::OneForwardOneBackward),
    ("interleaved", PipelineSchedule::Interleaved),
]);

/// The `[pipeline_parallel]` section, for models with too many layers for one device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PipelineParallelConfig {
    /// The number of ranks that split the model's layers into stages, like Megatron's `pipeline_model_parallel_size`.
    pub pp_size: usize,
    /// The order of each rank's forward and backward passes.
    pub schedule: PipelineSchedule,
    /// The number of stages on each rank under the interleaved schedule, like Megatron's
    /// `virtual_pipeline_model_parallel_size`. It may be from 2 to 64, and is 2 by default.
    pub virtual_stages: Option<usize>,
}

impl Default for PipelineParallelConfig {
    fn default() -> Self {
        Self { pp_size: 1, schedule: PipelineSchedule::OneForwardOneBackward, virtual_stages: None }
    }
}

impl PipelineParallelConfig {
    pub(crate) fn stages_per_rank(&self) -> usize {
        match self.schedule {
            PipelineSchedule::Interleaved if self.pp_size > 1 => self.virtual_stages.unwrap_or(2),
            _ => 1,
        }
    }
}

/// The order of a pipeline's passes, as in Megatron-LM (Narayanan et al. 2021).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PipelineSchedule {
    /// The `1f1b` schedule: each rank has one stage, and alternates forward and backward passes once the pipeline is
    /// full.
    OneForwardOneBackward,
    /// The interleaved schedule: each rank has several smaller stages. The pipeline bubble is smaller, but ranks send
    /// and keep more activations.
    Interleaved,
}

pub(super) fn read(reader: &mut Reader, config: &mut Config) {
    const VIRTUAL_STAGES: &str = "pipeline_parallel.virtual_stages";
    let section = &mut config.pipeline_parallel;
    reader.read("pipeline_parallel.pp_size", &mut section.pp_size, Whole(1..=MAX_RANKS));
    reader.read("pipeline_parallel.schedule", &mut section.schedule, SCHEDULES);
    reader.read(VIRTUAL_STAGES, &mut section.virtual_stages, OrNone(Whole(2..=64)));

    if section.virtual_stages.is_some() && section.schedule != PipelineSchedule::Interleaved {
        reader.refuse(VIRTUAL_STAGES, "it needs pipeline_parallel.schedule = \"interleaved\"");
    }
    if section.pp_size > 1 && config.sync != SyncConfig::default() {
        let problem =
            "a strategy is for a whole model, and a rank has only its stages; leave [sync] out";
        reader.refuse("pipeline_parallel.pp_size", problem);
    }
}
