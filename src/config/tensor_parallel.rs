//! The `[tensor_parallel]` section.

use std::path::Path;

use serde::{Deserialize, Serialize};
use toml::Value;

use super::keys::BACKENDS;
use super::reader::Reader;
use super::rules::{Flag, Rule, Whole};
use super::{CommunicationBackend as Backend, Config, MAX_RANKS, same_name};

/// The `[tensor_parallel]` section. `docs/tensor-parallel.md` explains it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TensorParallelConfig {
    /// How many adjacent ranks divide each layer among them.
    pub tp_size: usize,
    /// Whether those ranks also divide the tokens in norms and residuals.
    pub sequence_parallel: bool,
    /// What carries their data: a name that `cluster.backend` takes, or `auto` for the session's.
    pub communication_backend: String,
    /// Whether their collectives overlap the matrix products that do not depend on them.
    pub async_communication: bool,
    /// From 0, which keeps every activation, to 3, which keeps the fewest.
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
