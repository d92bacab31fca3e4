//! The memory that a rank's forward and backward passes need.

use super::architecture::LINEAR_LAYERS;
use super::stages::Stages;
use crate::offload::Tier;
use crate::ops::context_parallel::takes_ring;
use crate::ops::cross_entropy::chunk_rows;
use crate::pipeline::executor::OPEN_SENDS;
use crate::pipeline::schedule::Schedule;
use crate::train::source::Source;
use crate::train::{RankMemory, Result};
use crate::{Config, DType};

/// The size of a rank's micro-batches.
#[derive(Clone, Copy)]
pub(crate) struct Pass {
    /// How many a step has.
    pub(crate) count: usize,
    pub(crate) rows: usize,
    /// Those that this rank has of the rows.
    pub(crate) tokens: usize,
    /// The most that it has of one row.
    longest: usize,
}

impl Pass {
    /// For rows that predict a `mean` number of tokens, and at most `longest`.
    pub(crate) fn new(config: &Config, data_ranks: usize, [mean, longest]: [usize; 2]) -> Self {
        let rows = config.rows_at_once(data_ranks);
        let [mean, longest] =
            [mean, longest].map(|len| len.div_ceil(config.context_parallel.cp_size));
        let count = config.train.global_batch.div_ceil(data_ranks).div_ceil(rows);
        Self { count, rows, tokens: rows.saturating_mul(mean).max(longest), longest }
    }

    /// Enough micro-batches to fill the pipeline and to keep it full for a while. It leaves out whole rounds.
    pub(crate) fn played(self, config: &Config) -> usize {
        let ranks = config.pipeline_parallel.pp_size;
        self.count.min(3 * ranks + self.count % ranks)
    }

    pub(crate) fn schedule(self, config: &Config) -> Schedule {
        Schedule::new(&config.pipeline_parallel, self.played(config))
    }
}

/// For the rank at these places of the tensor and the pipeline axis.
pub(crate) fn of_passes(
    (source, stages): (&Source, &Stages),
    config: &Config,
    (schedule, pass): (&Schedule, Pass),
    [tp_rank, pp_rank]: [usize; 2],
    has_gpu: bool,
) -> Result<RankMemory> {
    let (model, settings, precision) =
        (&source.architecture, &config.tensor_parallel, config.train.precision);
    let (tp_size, level) = (settings.tp_size, settings.memory_optimization_level);
    let (own, cp_size) =
        (model.heads.share(tp_size, tp_rank)?.heads, config.context_parallel.cp_size);
    let Pass { tokens, longest, .. } = pass;
    let bytes =
        |rows: usize, width: usize| (rows as u64).saturating_mul((width * precision.size()) as u64);
    let wide =
        |rows: usize, width: usize| (rows as u64).saturating_mul((width * size_of::<f32>()) as u64);
    let is_divided = settings.sequence_parallel && tp_size > 1;
    let input = bytes(if is_divided { tokens.div_ceil(tp_size) } else { tokens }, model.hidden);

    // Ulysses attends with all tokens of some heads.
    let is_ring = cp_size > 1 && takes_ring(&config.context_parallel, own, precision)?;
    let (attending, spread) =
        if is_ring { (own, 1) } else { (own.largest_share(cp_size)?.1, cp_size) };
    let of_attention = spread * (attending.queries + 2 * attending.key_values) * own.width;
    let mut width = of_attention + own.output_width() + 3 * model.intermediate.div_ceil(tp_size);
    // Each adapter keeps its input's product with `A`.
    width += source.lora.as_ref().map_or(0, |lora| lora.rank * LINEAR_LAYERS.len());
    if level == 0 && is_divided {
        width += 2 * model.hidden;
    }
    if model.has_head_norms {
        width += (own.queries + 2 * own.key_values) * own.width;
    }
    let of_scores = match is_ring {
        true => {
            bytes(tokens, 2 * own.key_values * own.width).saturating_add(wide(tokens, own.queries))
        }
        // Only the CPU keeps attention's probabilities.
        false if level == 0 && !has_gpu => {
            wide(tokens * spread, attending.queries * longest * spread / 2)
        }
        false => 0,
    };
    let layer =
        input.saturating_mul(4).saturating_add(bytes(tokens, width)).saturating_add(of_scores);
    let layers = schedule.most_held(pp_rank, |stage| stages.layers[stage].len() as u64);
    let (inputs, mut memory) = (input.saturating_mul(layers), RankMemory::default());
    memory.activations = if level < 2 { layer.saturating_mul(layers) } else { layer };
    match (level, config.offload.activations_tier(has_gpu)) {
        (2, _) => memory.activations = layer.saturating_add(inputs),
        (3, Tier::Disk) => memory.disk = inputs,
        (3, _) => memory.cpu = inputs,
        _ => {}
    }

    // The gradients of the op at work, which are at most those of the MLP, or attention's scratch.
    let scratch = if cp_size > 1 { wide(tokens, 3 * of_attention) } else { 0 };
    #[cfg(feature = "cuda")]
    let scratch = scratch.saturating_add(match has_gpu {
        true => rankwise_engine::compute::cuda::attention_scratch_bytes(
            attending.queries,
            own.width,
            tokens * spread,
            pass.rows,
            longest * spread,
        ) as u64,
        false => 0,
    });
    let passing = bytes(tokens, 3 * model.intermediate.div_ceil(tp_size)).max(scratch);
    // At level 3, an input is also on its way out or in. In a pipeline, some are between stages.
    let mut moving = 3 + u64::from(level == 3);
    if config.pipeline_parallel.pp_size > 1 {
        let first_inputs = if level == 3 { schedule.most_held(pp_rank, |_| 1) } else { 0 };
        moving += OPEN_SENDS as u64 + 3 + first_inputs;
    }
    memory.activations =
        memory.activations.saturating_add(passing).saturating_add(input.saturating_mul(moving));
    if pp_rank + 1 < config.pipeline_parallel.pp_size {
        return Ok(memory);
    }
    let vocabulary = model.vocabulary.div_ceil(tp_size);
    let scored = tokens.min(chunk_rows(level, vocabulary, cp_size));
    // Logits are `f32`, and a narrow gradient lies beside them.
    let narrow = if precision == DType::F32 { 0 } else { bytes(scored, vocabulary) };
    Ok(RankMemory { logits: wide(scored, vocabulary).saturating_add(narrow), ..memory })
}
