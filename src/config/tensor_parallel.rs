//! The `[tensor_parallel]` section.

use std::path::Path;

use serde::{Deserialize, Serialize};
use toml::Value;

use super::keys::BACKENDS;
use super::reader::Reader;
use super::rules::{Flag, Rule, Whole};
use super::{CommunicationBackend as Backend, Config, MAX_RANKS, same_name};

/// The `[tensor_parallel]` section: Megatron-style tensor and sequence parallelism, and gradient checkpointing.
/// `docs/tensor-parallel.md` has the details.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TensorParallelConfig {
    /// The number of consecutive ranks that split each layer's weights, like Megatron's `tensor_model_parallel_size`.
    pub tp_size: usize,
    /// Whether tensor-parallel ranks also split the tokens in norms and residual connections, as in Megatron's sequence
    /// parallelism.
    pub sequence_parallel: bool,
    /// The back end of the tensor-parallel groups: any name that `cluster.backend` accepts, or `auto` for the session's
    /// back end.
    pub communication_backend: String,
    /// Whether tensor-parallel collectives overlap with the matrix products that do not depend on them.
    pub async_communication: bool,
    /// How much computation is traded for activation memory, also when `tp_size` is 1. Level 0 keeps all activations,
    /// and level 1, the default, recomputes attention scores. Level 2 is gradient checkpointing of each transformer
    /// block, and level 3 also offloads the checkpointed activations.
    pub memory_optimization_level: u8,
}

impl Default for TensorParallelConfig {
    fn default() -> Self {
        Self {
            tp_size: 1,
            sequence_parallel: false,
            communication_backend: "auto".to_owned(),
            async_communication: true,
            memory_optimization_level: 1,
        }
    }
}

impl Config {
    /// The back end of the tensor-parallel groups, if there are any and it is not the session's.
    pub(crate) fn second_backend(&self) -> Option<Backend> {
        let TensorParallelConfig { tp_size, communication_backend, .. } = &self.tensor_parallel;
        backend_named(communication_backend)
            .filter(|&it| *tp_size > 1 && it != self.cluster.backend)
    }

    pub(crate) fn uses(&self, backend: Backend) -> bool {
        self.cluster.backend == backend || self.second_backend() == Some(backend)
    }

    /// `cluster.device`, which NCCL turns from `auto` into a GPU.
    pub(crate) fn device(&self) -> super::DeviceChoice {
        match self.cluster.device {
            super::DeviceChoice::Auto if self.uses(Backend::NCCL) => {
                super::DeviceChoice::Cuda(None)
            }
            choice => choice,
        }
    }

    pub(crate) fn has_library(&self) -> bool {
        [Backend::MPI, Backend::Gloo, Backend::NCCL].into_iter().any(|it| self.uses(it))
    }
}

fn backend_named(name: &str) -> Option<Backend> {
    BACKENDS.parse(&name.into(), Path::new(""))
}

struct BackendName;

impl Rule for BackendName {
    type Value = String;

    fn parse(&self, value: &Value, _: &Path) -> Option<String> {
        value.as_str().map(str::to_owned)
    }

    fn accepts(&self, name: &String) -> bool {
        same_name(name, "auto") || backend_named(name).is_some()
    }

    fn show(&self, value: &String) -> Option<Value> {
        Some(value.as_str().into())
    }

    fn allowed(&self) -> String {
        format!("auto, or {}", BACKENDS.allowed())
    }
}

pub(super) fn read(reader: &mut Reader, config: &mut Config) {
    const BACKEND: &str = "tensor_parallel.communication_backend";
    let section = &mut config.tensor_parallel;
    reader.read("tensor_parallel.tp_size", &mut section.tp_size, Whole(1..=MAX_RANKS));
    reader.read("tensor_parallel.sequence_parallel", &mut section.sequence_parallel, Flag);
    reader.read(BACKEND, &mut section.communication_backend, BackendName);
    reader.read("tensor_parallel.async_communication", &mut section.async_communication, Flag);
    let mut level = section.memory_optimization_level.into();
    reader.read("tensor_parallel.memory_optimization_level", &mut level, Whole(0..=3));
    section.memory_optimization_level = level as u8;

    if config.second_backend() == Some(Backend::MPI) {
        let problem = "MPI gives the ranks their places, so it needs cluster.backend = \"mpi\"";
        reader.refuse(BACKEND, problem);
    }
    if config.offload.activations.is_some() && level < 3 {
        reader.refuse(
            "offload.activations",
            "it needs tensor_parallel.memory_optimization_level = 3",
        );
    }
}
