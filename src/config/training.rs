//! The sections that describe a training run.

use std::collections::BTreeMap;
use std::path::PathBuf;

use rankwise_engine::update::{Method, Optimizer};

use crate::DType;

/// The `[model]` section. Give either `path`, to fine-tune a pretrained model, or the sizes of a new model with random
/// weights. The sizes are named as in Hugging Face's `config.json`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ModelConfig {
    /// A Hugging Face folder, or a model's name on the hub.
    pub path: Option<PathBuf>,
    /// The branch, tag or commit of a model on the hub; `main` by default.
    pub revision: Option<String>,
    /// A `tokenizer.json` to use in place of the model's own. Without one, a new model uses bytes as its tokens.
    pub tokenizer: Option<PathBuf>,
    /// The width of the residual stream.
    pub hidden_size: Option<usize>,
    /// The width of the MLP; three times `hidden_size` by default.
    pub intermediate_size: Option<usize>,
    /// The number of transformer blocks.
    pub num_hidden_layers: Option<usize>,
    /// The number of query heads.
    pub num_attention_heads: Option<usize>,
    /// The number of key and value heads; as many as query heads by default.
    pub num_key_value_heads: Option<usize>,
    /// The size of the vocabulary; the tokenizer's by default.
    pub vocab_size: Option<usize>,
    /// Whether the output layer shares the embedding's weights, as it does by default.
    pub tie_word_embeddings: Option<bool>,
}

/// The `[data]` section: the data for training and evaluation. A *row* is one training sequence.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DataConfig {
    /// Data files, folders of them, or patterns such as `data/*.parquet`.
    pub path: Vec<PathBuf>,
    /// The files or folders that the model is evaluated on.
    pub eval_path: Vec<PathBuf>,
    /// The fraction of the training data that is held out for evaluation, as an alternative to `eval_path`.
    pub eval_fraction: Option<Fraction>,
    /// Whether several short examples (chats, completions or lists of token ids) are packed into one sequence, with no
    /// attention between them.
    pub pack: bool,
    /// Whether the data is shuffled anew for each epoch.
    pub shuffle: bool,
    /// Maps a field that the trainer reads, such as `prompt`, to the name of the column that holds it in your data.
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
    /// Returns `value` as a fraction, or `None` unless it is above 0 and below 1.
    pub fn new(value: f64) -> Option<Self> {
        (value > 0.0 && value < 1.0).then_some(Self(value))
    }

    /// Returns the fraction as an `f64`.
    pub fn get(self) -> f64 {
        self.0
    }
}

/// The `[train]` section: the run's length, batch size, precision, output and checkpoints.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TrainConfig {
    /// The maximum number of optimizer steps. If neither this nor `epochs` is set, a run takes 100 steps.
    pub steps: Option<usize>,
    /// The maximum number of epochs. An epoch's last batch may be smaller, as with `drop_last=False`.
    pub epochs: Option<usize>,
    /// The number of steps between evaluations; 100 by default. The model is also evaluated after the last step.
    pub eval_every: Option<usize>,
    /// The number of sequences in one optimizer step over all ranks, like DeepSpeed's `train_batch_size`.
    pub global_batch: usize,
    /// The maximum number of tokens in a sequence.
    pub seq_len: usize,
    /// The random seed for a new model's weights and for the order of the data.
    pub seed: u64,
    /// The most sequences in one forward pass on a rank, which accumulates gradients over its share of `global_batch`.
    /// The default is that whole share, a smaller part of it under pipeline parallelism, and 1 with `reproducible`.
    pub micro_batch: Option<usize>,
    /// Whether results are bitwise identical on any number of data-parallel ranks and at any ZeRO stage.
    pub reproducible: bool,
    /// The dtype of the weights and activations that a step computes with: `f32`, or `bf16` for mixed precision.
    pub precision: DType,
    /// Names or patterns of the parameters that are not trained.
    pub freeze: Vec<String>,
    /// The number of compute threads for each rank. By default a machine's ranks share its cores.
    pub threads: Option<usize>,
    /// The folder that the trained model is saved in.
    pub output: Option<PathBuf>,
    /// The dtype in which the trained model's weights are saved.
    pub export_dtype: ExportDtype,
    /// Whether a model or checkpoints that are already in `output` may be replaced.
    pub overwrite: bool,
    /// The number of steps between checkpoints, which are saved in `output`. If it is set, the last step saves one too.
    pub checkpoint_every: Option<usize>,
    /// Whether checkpoints are written in the background, from a copy in host memory, while training continues.
    pub async_save: bool,
    /// How many of the newest checkpoints are kept, in addition to the one with the lowest evaluation loss.
    /// `usize::MAX` keeps all.
    pub keep_checkpoints: usize,
    /// The checkpoint to resume from.
    pub resume: Option<Resume>,
    /// Whether a run may resume from a checkpoint that was trained on other data, or on the same data in another order.
    pub allow_changed_data: bool,
}

/// The dtype in which a trained model's weights are saved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExportDtype {
    /// The source model's dtypes, unless rounding to them would undo too much of the training, in which case `f32` is
    /// used. The limit is a rounding error of a tenth of the norm of the weights' total change.
    Auto,
    /// The dtype that each weight has in the source model.
    Source,
    /// `f32`, which loses nothing.
    F32,
    /// `bf16`.
    BF16,
    /// `f16`.
    F16,
}

/// Where a run finds the checkpoint that it resumes from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Resume {
    /// The newest checkpoint in `train.output`. If there is none, the run starts from the beginning.
    Auto,
    /// A checkpoint's folder, or a run's output folder for its newest checkpoint.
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

/// The built-in optimizers, which compute the same updates as PyTorch's.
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
    /// The learning rate stays at `lr`.
    Constant,
    /// The learning rate falls from `lr` toward `min_lr` along half a cosine.
    Cosine,
    /// The learning rate falls linearly from `lr` toward `min_lr`.
    Linear,
}

/// The `[optimizer]` section: the optimizer, gradient clipping and the learning-rate schedule.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct OptimizerConfig {
    /// The optimizer to use.
    pub kind: OptimizerKind,
    /// The learning rate, or its peak if there is a warm-up or a schedule.
    pub lr: f64,
    /// The decay rates of AdamW's first and second moments.
    pub betas: [f64; 2],
    /// The term that AdamW adds to its denominator for numerical stability.
    pub eps: f64,
    /// SGD's momentum.
    pub momentum: f64,
    /// The weight decay. It is not applied to one-dimensional parameters, such as biases and norms.
    pub weight_decay: f64,
    /// The largest allowed norm of the whole gradient, like the `max_norm` of `clip_grad_norm_`. With 0, gradients are
    /// not clipped.
    pub clip_norm: f64,
    /// The number of steps over which the learning rate rises linearly to `lr`.
    pub warmup_steps: usize,
    /// The length of the warm-up as a fraction of the run's steps, rounded up. It is an alternative to `warmup_steps`.
    pub warmup_ratio: f64,
    /// How the learning rate changes after the warm-up.
    pub schedule: LrSchedule,
    /// The learning rate that a cosine or linear schedule falls toward.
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

    /// Returns the learning rate of `step`, counted from 1, in a run of `steps` steps. The last step of the warm-up has
    /// the full rate, and so does the first step after it.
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
