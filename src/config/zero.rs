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

/// The `[zero]` section.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ZeroConfig {
    /// What the ranks divide among them: from 1 the optimizer's state, from 2 the gradients too, and
    /// at 3 the parameters too.
    pub stage: usize,
    /// The adjacent ranks that divide one copy of that state; all by default. Such groups are replicas of
    /// each other, as under FSDP's `HYBRID_SHARD`.
    pub shard_size: Option<usize>,
    /// The type in which working copies of the parameters are stored and sent: `f32`, `bf16` or `f16`.
    pub param_dtype: DType,
    /// A parameter of up to this many bytes as `f32` stays whole, on the device.
    pub keep_whole: usize,
    /// The most bytes of parameters that are fetched ahead of their use; a few layers by default.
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

/// The `[offload]` section.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OffloadConfig {
    /// Where the parameters live between their uses.
    pub params: Tier,
    /// Where the reduced gradients wait for the step.
    pub grads: Tier,
    /// Where the optimizer's state lives.
    pub optimizer: Tier,
    /// Where blocks' inputs wait at `memory_optimization_level` 3: by default with the host if the
    /// passes run on a GPU, and else on the disk.
    pub activations: Option<Tier>,
    /// The folder for the disk tier; the system's temporary one by default.
    pub dir: Option<PathBuf>,
    /// The most bytes that a rank may hold on its device.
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
    /// Whether `[zero]` or `[offload]` asks for anything, so that training needs a
    /// [`Sharded`](crate::zero::Sharded).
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
