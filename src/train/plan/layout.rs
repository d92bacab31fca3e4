//! One way to divide a run among the ranks, and its figures.

use std::fmt;

use bytesize::ByteSize;
use serde::Serialize;

use super::Plan;
use crate::Config;
use crate::config::PipelineSchedule;

/// One way to divide a run among the ranks, with what a [`Plan`] predicts for it.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Layout {
    /// The ranks that see different rows.
    pub dp_size: usize,
    /// `tensor_parallel.tp_size`.
    pub tp_size: usize,
    /// `context_parallel.cp_size`.
    pub cp_size: usize,
    /// `pipeline_parallel.pp_size`.
    pub pp_size: usize,
    /// Whether `pipeline_parallel.schedule` is `interleaved`.
    pub is_interleaved: bool,
    /// `zero.stage`.
    pub zero_stage: usize,
    /// `train.micro_batch`.
    pub micro_batch: usize,
    /// `tensor_parallel.memory_optimization_level`.
    pub memory_optimization_level: u8,
    /// The time of one step.
    pub step_seconds: f64,
    /// The tokens of a step over that time.
    pub tokens_per_s: f64,
    /// The bytes on the device of the rank that needs the most. On a GPU they include an allowance for NCCL and
    /// cuBLAS.
    pub memory: u64,
    /// All that makes a run take this layout, as `KEY=VALUE` overrides. Each value is TOML.
    pub settings: Vec<String>,
}

/// The settings that a plan chooses.
pub(super) fn settings_of(config: &Config, micro_batch: usize) -> Vec<String> {
    let Config { tensor_parallel: tensor, pipeline_parallel: pipeline, zero, .. } = config;
    let schedule =
        if pipeline.schedule == PipelineSchedule::Interleaved { "interleaved" } else { "1f1b" };
    let or_none = |size: Option<usize>| size.map_or("\"none\"".to_owned(), |it| it.to_string());
    vec![
        format!("train.micro_batch={micro_batch}"),
        format!("zero.stage={}", zero.stage),
        format!("zero.shard_size={}", or_none(zero.shard_size)),
        format!("tensor_parallel.tp_size={}", tensor.tp_size),
        format!("tensor_parallel.sequence_parallel={}", tensor.sequence_parallel),
        format!("tensor_parallel.memory_optimization_level={}", tensor.memory_optimization_level),
        format!("context_parallel.cp_size={}", config.context_parallel.cp_size),
        format!("pipeline_parallel.pp_size={}", pipeline.pp_size),
        format!("pipeline_parallel.schedule={schedule:?}"),
        format!("pipeline_parallel.virtual_stages={}", or_none(pipeline.virtual_stages)),
    ]
}

impl Layout {
    /// Returns this layout's [`settings`](Self::settings) as sections of a TOML file.
    pub fn to_toml(&self) -> String {
        let (mut text, mut last) = (String::new(), "");
        for (key, value) in self.settings.iter().filter_map(|it| it.split_once('=')) {
            let (section, name) = key.split_once('.').unwrap_or_default();
            if std::mem::replace(&mut last, section) != section {
                text += &format!("\n[{section}]\n");
            }
            text += &format!("{name} = {value}\n");
        }
        text.trim_start().to_owned()
    }
}

/// One row of a [`Plan`]'s table.
impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { dp_size, tp_size, cp_size, pp_size, zero_stage, micro_batch, .. } = self;
        let schedule = match pp_size {
            1 => "",
            _ if self.is_interleaved => "interleaved",
            _ => "1f1b",
        };
        let (level, memory) = (self.memory_optimization_level, ByteSize(self.memory).to_string());
        write!(
            f,
            "{dp_size:>4}{tp_size:>4}{cp_size:>4}{pp_size:>4}  {schedule:<11}{zero_stage:>6}"
        )?;
        write!(
            f,
            "{micro_batch:>13}{level:>7}{:>10.3} s{:>12.0}{memory:>12}",
            self.step_seconds, self.tokens_per_s
        )
    }
}

/// It has as many layouts as the precision says, as in `{:.10}`, or else all.
impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "  dp  tp  cp  pp  schedule     zero  micro-batch  level        step    tokens/s      memory"
        )?;
        let shown = f.precision().unwrap_or(usize::MAX);
        self.layouts.iter().take(shown).try_for_each(|layout| write!(f, "\n{layout}"))?;
        if let more @ 1.. = self.layouts.len().saturating_sub(shown) {
            write!(f, "\nand {more} slower ones")?;
        }
        let Some(own) = &self.configured else { return Ok(()) };
        let fits = if own.memory > self.device_memory { ", which do not fit" } else { "" };
        write!(f, "\nthe present settings{fits}:\n{own}")
    }
}
