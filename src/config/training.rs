//! The sections that describe a training run.

use std::collections::BTreeMap;
use std::path::PathBuf;

use rankwise_engine::update::{Method, Optimizer};

use crate::DType;

/// The `[model]` section: either `path`, or the sizes of a fresh model.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ModelConfig {
    /// A Hugging Face folder, or a model's name on the hub.
    pub path: Option<PathBuf>,
    /// The branch, tag or commit of a model on the hub; `main` by default.
    pub revision: Option<String>,
    /// A `tokenizer.json` to use in place of the model's. A fresh model reads bytes without one.
    pub tokenizer: Option<PathBuf>,
    /// The width of the residual stream.
    pub hidden_size: Option<usize>,
    /// The width of the MLP; three times `hidden_size` by default.
    pub intermediate_size: Option<usize>,
    /// The number of blocks.
    pub num_hidden_layers: Option<usize>,
    /// The number of query heads.
    pub num_attention_heads: Option<usize>,
    /// The number of key and value heads; as many as query heads by default.
    pub num_key_value_heads: Option<usize>,
    /// The number of tokens; the tokenizer's by default.
    pub vocab_size: Option<usize>,
    /// Whether the output layer shares the embedding's weights, as it does by default.
    pub tie_word_embeddings: Option<bool>,
}

/// The `[data]` section.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DataConfig {
    /// Data files, folders of them, or patterns such as `data/*.parquet`.
    pub path: Vec<PathBuf>,
    /// The files or folders that the model is evaluated on.
    pub eval_path: Vec<PathBuf>,
    /// The share of `path` that is held out for evaluation, in place of an `eval_path`.
    pub eval_fraction: Option<Fraction>,
    /// Whether chats, completions and rows of ids are packed into full rows, with no attention between them.
    pub pack: bool,
    /// Whether each pass over the data takes the rows in a new order.
    pub shuffle: bool,
    /// For a key of a row, such as `prompt`, the name that the data has for it.
    pub columns: BTreeMap<String, String>,
}

impl Default for DataConfig {
    fn default() -> Self {
        Self {
            path: Vec::new(),
            eval_path: Vec::new(),
            eval_fraction: None,
            pack: false,
            shuffle: true,
            columns: BTreeMap::new(),
        }
    }
}

/// A number above 0 and below 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fraction(f64);

/// It is never NaN.
impl Eq for Fraction {}

impl Fraction {
    /// Gives `None` for any other number.
    pub fn new(value: f64) -> Option<Self> {
        (value > 0.0 && value < 1.0).then_some(Self(value))
    }

    /// The number.
    pub fn get(self) -> f64 {
        self.0
    }
}

/// The `[train]` section.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TrainConfig {
    /// The most optimizer steps. With no `epochs` either, they are 100.
    pub steps: Option<usize>,
    /// The most passes over the data. Each ends with a batch of the rows that are left.
    pub epochs: Option<usize>,
    /// The steps between evaluations; 100 by default. The last step has one too.
    pub eval_every: Option<usize>,
    /// The rows of one step, over all ranks.
    pub global_batch: usize,
    /// The most tokens in a row.
    pub seq_len: usize,
    /// Decides fresh weights and the order of rows.
    pub seed: u64,
    /// The most rows that a rank computes at once; its whole share by default, or with `reproducible` one.
    pub micro_batch: Option<usize>,
    /// Whether the result has the same bits on any number of data-parallel ranks, at any ZeRO stage.
    pub reproducible: bool,
    /// The type of the weights and activations that a step computes with: `f32` or `bf16`.
    pub precision: DType,
    /// Names or patterns of the parameters that are not trained.
    pub freeze: Vec<String>,
    /// Compute threads for each rank; its share of the cores by default.
    pub threads: Option<usize>,
    /// The folder that the trained model is saved in.
    pub output: Option<PathBuf>,
    /// The element type of that model's weights.
    pub export_dtype: ExportDtype,
    /// Whether a model that is already in `output` may be replaced.
    pub overwrite: bool,
    /// After how many steps a checkpoint is saved in `output`. The last step has one too.
    pub checkpoint_every: Option<usize>,
    /// Whether training goes on while those are written, from a copy in the host's memory.
    pub async_save: bool,
    /// How many of the newest checkpoints are kept, beside the best. `usize::MAX` keeps all.
    pub keep_checkpoints: usize,
    /// The checkpoint to go on from.
    pub resume: Option<Resume>,
    /// Whether that checkpoint may be of other data, or of another order of it.
    pub allow_changed_data: bool,
}

/// The element type in which a trained model is saved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExportDtype {
    /// The source's, unless rounding to that changes the update by a tenth of its norm or more. Then `f32`.
    Auto,
    /// The type that each weight was stored in.
    Source,
    /// `f32`, which loses nothing.
    F32,
    /// `bf16`.
    BF16,
    /// `f16`.
    F16,
}

/// Where a run finds the checkpoint that it goes on from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Resume {
    /// The newest in its own output folder. If there is none, it starts from the beginning.
    Auto,
    /// The newest in this output folder, or this checkpoint itself.
    From(PathBuf),
}

impl Default for TrainConfig {
    fn default() -> Self {
        Self {
            steps: None,
            epochs: None,
            eval_every: None,
            global_batch: 8,
            seq_len: 256,
            seed: 0,
            micro_batch: None,
            reproducible: false,
            precision: DType::F32,
            freeze: Vec::new(),
            threads: None,
            output: None,
            export_dtype: ExportDtype::Auto,
            overwrite: false,
            checkpoint_every: None,
            async_save: false,
            keep_checkpoints: 2,
            resume: None,
            allow_changed_data: false,
        }
    }
}

#[cfg(feature = "train")]
impl super::Config {
    /// The most rows that one of so many data-parallel `ranks` computes at once.
    pub(crate) fn rows_at_once(&self, ranks: usize) -> usize {
        let TrainConfig { micro_batch, global_batch, reproducible, .. } = self.train;
        let own = global_batch.div_ceil(ranks);
        match (micro_batch, self.pipeline_parallel.pp_size) {
            _ if reproducible => micro_batch.unwrap_or(1).min(global_batch),
            (Some(rows), _) => rows.min(own),
            (None, 1) => own,
            // With four micro-batches for each rank, a pipeline idles for under a fifth of a step.
            (None, ranks) => (own / (4 * ranks)).max(1),
        }
    }
}

/// The optimizers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OptimizerKind {
    /// Adam with decoupled weight decay.
    AdamW,
    /// Stochastic gradient descent.
    Sgd,
}

/// How the learning rate changes after the warm-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LrSchedule {
    /// It stays at `lr`.
    Constant,
    /// It falls from `lr` toward `min_lr` along half a cosine.
    Cosine,
    /// It falls from `lr` toward `min_lr` along a line.
    Linear,
}

/// The `[optimizer]` section.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct OptimizerConfig {
    /// Which optimizer.
    pub kind: OptimizerKind,
    /// The learning rate, or its peak.
    pub lr: f64,
    /// The decay of AdamW's two moments.
    pub betas: [f64; 2],
    /// Keeps AdamW from dividing by zero.
    pub eps: f64,
    /// SGD's momentum.
    pub momentum: f64,
    /// The decay of weights that have more than one dimension.
    pub weight_decay: f64,
    /// The gradient is scaled down to this norm. Zero turns that off.
    pub clip_norm: f64,
    /// The steps over which the learning rate rises to `lr`.
    pub warmup_steps: usize,
    /// Those steps as a share of the run's, rounded up, in place of `warmup_steps`.
    pub warmup_ratio: f64,
    /// How it changes afterwards.
    pub schedule: LrSchedule,
    /// Where a cosine or linear schedule ends.
    pub min_lr: f64,
}

impl Default for OptimizerConfig {
    fn default() -> Self {
        Self {
            kind: OptimizerKind::AdamW,
            lr: 1e-4,
            betas: [0.9, 0.999],
            eps: 1e-8,
            momentum: 0.0,
            weight_decay: 0.0,
            clip_norm: 0.0,
            warmup_steps: 0,
            warmup_ratio: 0.0,
            schedule: LrSchedule::Constant,
            min_lr: 0.0,
        }
    }
}

impl OptimizerConfig {
    pub(crate) fn method(&self) -> Method {
        match self.kind {
            OptimizerKind::AdamW => Method::AdamW { betas: self.betas, eps: self.eps },
            OptimizerKind::Sgd => Method::Sgd(self.momentum),
        }
    }

    /// The optimizer for rows of `width` from a variable of this shape.
    pub(crate) fn start(&self, shape: &[usize], width: usize) -> Optimizer {
        Optimizer::new(self.method(), self.decay_of(shape), width)
    }

    pub(crate) fn decay_of(&self, shape: &[usize]) -> f64 {
        if shape.len() > 1 { self.weight_decay } else { 0.0 }
    }

    /// What clips a gradient of this norm, or `None` if the norm is not finite.
    pub(crate) fn clip_factor(&self, norm: f64) -> Option<f64> {
        let factor = if self.clip_norm > 0.0 { self.clip_norm / (norm + 1e-6) } else { 1.0 };
        norm.is_finite().then_some(factor.min(1.0))
    }

    /// The learning rate of `step`, counted from 1, in a run of `steps`. The last step of the
    /// warm-up has the full rate, and so does the first one after it.
    pub fn lr_at(&self, step: usize, steps: usize) -> f64 {
        let warmup = self.warmup_steps.max((self.warmup_ratio * steps as f64).ceil() as usize);
        if step <= warmup {
            return self.lr * step as f64 / warmup.max(1) as f64;
        }
        let done =
            ((step - warmup - 1) as f64 / steps.saturating_sub(warmup).max(1) as f64).min(1.0);
        let height = match self.schedule {
            LrSchedule::Constant => return self.lr,
            LrSchedule::Cosine => (1.0 + (std::f64::consts::PI * done).cos()) / 2.0,
            LrSchedule::Linear => 1.0 - done,
        };
        self.min_lr + (self.lr - self.min_lr) * height
    }
}
