//! The `[zero]` and `[offload]` sections.

use std::path::PathBuf;

use rankwise_actors::offload::Tier;

use super::paths::OnePath;
use super::reader::Reader;
use super::rules::{Choice, OrNone, Size, Whole};
use super::{Config, SyncConfig};
use crate::DType;

const DTYPES: Choice<DType> = Choice(&[
    ("f32", DType::F32),
    ("bf16", DType::BF16),
    ("f16", DType::F16),
    ("float32", DType::F32),
    ("bfloat16", DType::BF16),
    ("float16", DType::F16),
]);
const TIERS: Choice<Tier> =
    Choice(&[("none", Tier::Device), ("cpu", Tier::Cpu), ("disk", Tier::Disk)]);

/// The `[zero]` section, which shards a model's state across data-parallel ranks, as DeepSpeed's ZeRO and PyTorch's
/// FSDP do.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ZeroConfig {
    /// The ZeRO stage. Stage 0 shards nothing, like DDP. Stage 1 shards the optimizer state, stage 2 also the
    /// gradients, and stage 3 also the parameters, like FSDP's `FULL_SHARD`.
    pub stage: usize,
    /// How many consecutive ranks shard one copy of the model's state; by default, all data- and context-parallel
    /// ranks. It must divide their number, and the resulting groups are replicas of each other, as under FSDP's
    /// `HYBRID_SHARD`.
    pub shard_size: Option<usize>,
    /// The dtype in which the parameters for the forward and backward passes are stored and communicated: `f32`, `bf16`
    /// or `f16`. The master weights stay `f32`.
    pub param_dtype: DType,
    /// The size, in bytes as `f32`, up to which a parameter stays unsharded and on the device, like DeepSpeed's
    /// `stage3_param_persistence_threshold`.
    pub keep_whole: usize,
    /// The most bytes of parameters that are prefetched ahead of their use; a few layers' worth by default.
    pub prefetch: Option<usize>,
}

impl Default for ZeroConfig {
    fn default() -> Self {
        Self {
            stage: 0,
            shard_size: None,
            param_dtype: DType::F32,
            keep_whole: 4 << 10,
            prefetch: None,
        }
    }
}

impl ZeroConfig {
    /// How many of the `ranks` that divide the data also divide one copy of the state.
    pub(crate) fn shards(&self, ranks: usize) -> crate::Result<usize> {
        match self.shard_size {
            _ if self.stage == 0 => Ok(1),
            None => Ok(ranks.max(1)),
            Some(size) if size > 0 && ranks.is_multiple_of(size) => Ok(size),
            Some(size) => Err(super::refuse(
                "zero.shard_size",
                format!(
                    "it is {size}, which does not divide the {ranks} ranks that divide the data"
                ),
            )),
        }
    }
}

/// The `[offload]` section, which moves state from the device to host memory or disk, as ZeRO-Offload and ZeRO-Infinity
/// do.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OffloadConfig {
    /// Where the parameters are kept between uses, like DeepSpeed's `offload_param`.
    pub params: Tier,
    /// Where the reduced gradients are kept until the optimizer step.
    pub grads: Tier,
    /// Where the optimizer state is kept, like DeepSpeed's `offload_optimizer`.
    pub optimizer: Tier,
    /// Where checkpointed activations are kept, which needs `tensor_parallel.memory_optimization_level = 3`. The
    /// default is host memory when training on a GPU, and otherwise the disk.
    pub activations: Option<Tier>,
    /// The folder for state that is offloaded to disk; the system's temporary folder by default.
    pub dir: Option<PathBuf>,
    /// The most bytes of parameters, gradients and optimizer state that a rank may hold on its device. Activations do
    /// not count.
    pub device_budget: Option<usize>,
}

impl Default for OffloadConfig {
    fn default() -> Self {
        let [params, grads, optimizer] = [Tier::Device; 3];
        Self { params, grads, optimizer, activations: None, dir: None, device_budget: None }
    }
}

impl OffloadConfig {
    pub(crate) fn folder(&self) -> PathBuf {
        self.dir.clone().unwrap_or_else(std::env::temp_dir)
    }

    pub(crate) fn activations_tier(&self, is_on_gpu: bool) -> Tier {
        self.activations.unwrap_or(if is_on_gpu { Tier::Cpu } else { Tier::Disk })
    }
}

impl Config {
    /// Returns whether training needs a [`Sharded`](crate::zero::Sharded). That is so with a ZeRO stage above 0, a
    /// 16-bit `zero.param_dtype`, a device budget, or offloaded parameters, gradients or optimizer state.
    pub fn is_sharded(&self) -> bool {
        let Self { zero, offload, .. } = self;
        zero.stage > 0
            || zero.param_dtype != DType::F32
            || offload.device_budget.is_some()
            || [offload.params, offload.grads, offload.optimizer] != [Tier::Device; 3]
    }
}

pub(super) fn read(reader: &mut Reader, config: &mut Config) {
    let Config { zero, offload, .. } = config;
    reader.read("zero.stage", &mut zero.stage, Whole(0..=3));
    reader.read("zero.shard_size", &mut zero.shard_size, OrNone(Whole(1..=1 << 16)));
    reader.read("zero.param_dtype", &mut zero.param_dtype, DTYPES);
    reader.read("zero.keep_whole", &mut zero.keep_whole, Size(0..=1 << 44));
    reader.read("zero.prefetch", &mut zero.prefetch, OrNone(Size(0..=1 << 44)));
    reader.read("offload.params", &mut offload.params, TIERS);
    reader.read("offload.grads", &mut offload.grads, TIERS);
    reader.read("offload.optimizer", &mut offload.optimizer, TIERS);
    reader.read("offload.activations", &mut offload.activations, OrNone(Choice(&TIERS.0[1..])));
    reader.read("offload.dir", &mut offload.dir, OrNone(OnePath));
    reader.read("offload.device_budget", &mut offload.device_budget, OrNone(Size(0..=1 << 50)));

    if !matches!(zero.param_dtype, DType::F32 | DType::BF16 | DType::F16) {
        reader.refuse("zero.param_dtype", "expected f32, bf16 or f16");
    }
    if zero.shard_size.is_some() && zero.stage == 0 {
        reader.refuse("zero.shard_size", "nothing is sharded at zero.stage 0");
    }
    if zero.param_dtype == DType::F16 && config.train.precision == DType::BF16 {
        reader.refuse(
            "zero.param_dtype",
            "with train.precision = \"bf16\", the working copies are bf16",
        );
    }
    if offload.activations == Some(Tier::Device) {
        reader.refuse("offload.activations", "expected cpu or disk");
    }
    if config.is_sharded() && config.sync != SyncConfig::default() {
        reader.refuse(
            "sync",
            "a strategy keeps whole replicas, so it cannot go with [zero] or [offload]",
        );
    }
}
