//! The settings of a job, collected in [`Config`]. They come from the defaults, a TOML file, `RANKWISE_SECTION__KEY`
//! environment variables and `KEY=VALUE` overrides, and a later source overrides an earlier one.
//! `docs/configuration.md` lists every key.

mod context_parallel;
mod elastic;
mod equivalents;
mod keys;
mod loader;
mod lora;
mod paths;
mod pipeline_parallel;
pub(crate) mod reader;
pub(crate) mod rules;
mod sim;
pub(crate) mod sync;
mod tensor_parallel;
mod training;
#[cfg(feature = "train")]
mod unused;
mod zero;

use std::path::{Path, PathBuf};
use std::time::Duration;

pub use context_parallel::{ContextParallelConfig, ContextParallelMethod};
pub use elastic::ElasticConfig;
pub(crate) use keys::COMMUNICATIONS;
#[cfg(feature = "train")]
pub(crate) use keys::ROW_KEYS;
pub use loader::Loader;
pub(crate) use loader::{parse as parse_toml, read_at_most};
pub use lora::LoraConfig;
#[cfg(feature = "train")]
pub(crate) use lora::MAX_LORA_RANK;
#[cfg(feature = "train")]
pub(crate) use paths::{is_hub_name, is_revision};
pub use pipeline_parallel::{PipelineParallelConfig, PipelineSchedule};
pub use rankwise_engine::transport::mesh::Token;
use serde::{Deserialize, Deserializer, Serialize};
pub use sim::{LineConfig, SimConfig};
pub(crate) use sync::COMPRESSORS;
pub use sync::SyncConfig;
pub use tensor_parallel::TensorParallelConfig;
pub use training::{
    DataConfig, ExportDtype, Fraction, LrSchedule, ModelConfig, OptimizerConfig, OptimizerKind,
    Resume, TrainConfig,
};
pub use zero::{OffloadConfig, ZeroConfig};

use crate::{CollectiveCommunication, Result};

/// All settings, with one field for each section of the TOML file. A `Config` can also be a field of your application's
/// own settings, since deserializing it runs the same checks as loading a file.
///
/// ```
/// let mut config = rankwise::Config::with_ranks(4);
/// config.zero.stage = 3;
/// assert!(config.validate().is_ok());
///
/// config.zero.stage = 4;
/// assert!(config.validate().unwrap_err().to_string().contains("zero.stage"));
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// The number of ranks, their devices, and how they connect to each other.
    pub cluster: ClusterConfig,
    /// The algorithms, bucket size and limits of collectives.
    pub collective: CollectiveConfig,
    /// How much of its call history each rank keeps for debugging and traces.
    pub stats: StatsConfig,
    /// The simulated cluster, for the simulator and for `rankwise plan`.
    pub sim: SimConfig,
    /// The model to train.
    pub model: ModelConfig,
    /// The data to train on.
    pub data: DataConfig,
    /// The training loop.
    pub train: TrainConfig,
    /// LoRA adapters, which are trained in place of the model's weights.
    pub lora: LoraConfig,
    /// The optimizer and its learning rate.
    pub optimizer: OptimizerConfig,
    /// How data-parallel ranks synchronize gradients: by all-reduce or through parameter servers.
    pub sync: SyncConfig,
    /// ZeRO (FSDP) sharding of optimizer state, gradients and parameters.
    pub zero: ZeroConfig,
    /// Offloading to host memory or disk.
    pub offload: OffloadConfig,
    /// Tensor and sequence parallelism, and gradient checkpointing.
    pub tensor_parallel: TensorParallelConfig,
    /// Context parallelism, which splits each sequence's tokens across ranks.
    pub context_parallel: ContextParallelConfig,
    /// Pipeline parallelism, which splits the layers into stages.
    pub pipeline_parallel: PipelineParallelConfig,
    /// Elastic training, in which ranks may leave and join during a run.
    pub elastic: ElasticConfig,
}

impl Config {
    /// Returns the default settings, with `cluster.world_size` set to `world_size`.
    pub fn with_ranks(world_size: usize) -> Self {
        Self {
            cluster: ClusterConfig { world_size, ..ClusterConfig::default() },
            ..Self::default()
        }
    }

    /// Reads a TOML file, and then applies any `RANKWISE_SECTION__KEY` environment variables. Paths in the file are
    /// relative to the file's folder.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        Loader::new().file(path)?.environment()?.load()
    }

    /// Checks settings that were created or changed in code, and returns an error that names the offending key.
    /// Starting a session runs the same checks.
    pub fn validate(&self) -> Result<()> {
        Loader::new().load_over(self.clone()).map(drop)
    }

    /// A file that gives these settings from any folder, without the token and `[sim]`.
    #[cfg(feature = "train")]
    pub(crate) fn to_toml(&self) -> String {
        let shown = |mut config| {
            let mut reader = reader::Reader::new(Default::default());
            reader.shown = Some(Default::default());
            keys::read_all(&mut reader, &mut config);
            reader.shown.unwrap_or_default()
        };
        let mut sections = shown(self.clone());
        // A key that was left out would get its default back.
        for (name, defaults) in shown(Self::default()) {
            for (key, _) in defaults {
                sections.entry(name).or_default().entry(key).or_insert("none".into());
            }
        }
        let sections = sections.into_iter().filter(|(name, _)| *name != "sim");
        let sections =
            toml::Table::from_iter(sections.map(|(name, keys)| (name.to_owned(), keys.into())));
        format!("version = {}\n\n{sections}", keys::VERSION)
    }
}

impl<'de> Deserialize<'de> for Config {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let table = toml::Table::deserialize(deserializer)?;
        let loader = Loader::new().add_table(table, loader::HOST, Path::new(""));
        loader.and_then(Loader::load).map_err(serde::de::Error::custom)
    }
}

/// The back end that carries data between ranks, like the `backend` of PyTorch's `init_process_group`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum CommunicationBackend {
    /// An MPI library. It needs the feature `mpi`.
    MPI,
    /// NVIDIA's NCCL, with a GPU for each rank. It needs the feature `cuda`.
    NCCL,
    /// The Gloo library. It needs the feature `gloo`.
    Gloo,
    /// TCP between machines, and shared memory within a machine unless `cluster.shared_memory` is off.
    TCP,
    /// Shared memory, for ranks that are threads or processes on one machine.
    InMemory,
}

impl CommunicationBackend {
    /// Returns the name that `cluster.backend` uses for this back end.
    pub fn name(self) -> &'static str {
        keys::BACKENDS.name_of(self)
    }
}

/// The device that a rank uses, as set by `cluster.device`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// A GPU if the NCCL back end is used, and otherwise the CPU.
    Auto,
    /// The CPU and host memory.
    Host,
    /// The CUDA GPU with this index. With `None`, a machine's ranks are assigned to its GPUs round-robin.
    Cuda(Option<usize>),
}

/// The launcher that started the job's processes, whose environment variables give each process its rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Launcher {
    /// Detects the launcher: the first of the variants below whose environment variables are set. A launcher that can
    /// run inside another, as `torchrun` does inside Slurm, is listed first.
    Auto,
    /// No launcher's environment variables are read.
    None,
    /// `rankwise run`.
    Rankwise,
    /// PyTorch's `torchrun`.
    Torchrun,
    /// Open MPI's `mpirun`.
    OpenMpi,
    /// MPICH's `mpiexec`.
    Mpich,
    /// The plain variables `RANK`, `WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT`, as with PyTorch's `env://`.
    Env,
    /// A step of a Slurm job, started by `srun`.
    Slurm,
    /// TensorFlow's `TF_CONFIG`.
    TfConfig,
    /// A Kubernetes indexed Job.
    Kubernetes,
}

impl Launcher {
    /// Returns the name that `cluster.launcher` uses for this launcher.
    pub fn name(self) -> &'static str {
        keys::LAUNCHERS.name_of(self)
    }
}

/// The `[cluster]` section: the number of ranks, their devices, and how they connect to each other.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClusterConfig {
    /// The number of ranks to run as threads when there is no launcher. If [`rank`](Self::rank) is set, it is the
    /// number of ranks in the whole job.
    pub world_size: usize,
    /// The back end that carries data between ranks.
    pub backend: CommunicationBackend,
    /// The device that each rank uses.
    pub device: DeviceChoice,
    /// How long a collective or point-to-point call may take, counted from when it is made, or `None` for no limit.
    pub timeout: Option<Duration>,
    /// How long a process waits for the job's other processes to start, and how long an elastic run waits for enough
    /// ranks.
    pub join_timeout: Duration,
    /// How long queued calls may go on once their session is shut down or dropped.
    pub shutdown_timeout: Duration,
    /// Whether processes on one machine read large messages directly from each other's memory, which saves a copy.
    pub single_copy: bool,
    /// Whether ranks of one machine share memory under the TCP back end.
    pub shared_memory: bool,
    /// How long a rank may send no heartbeat before it counts as lost.
    pub heartbeat_timeout: Duration,
    /// The launcher whose environment variables give this process its rank.
    pub launcher: Launcher,
    /// This process's rank, when no launcher gives one.
    pub rank: Option<usize>,
    /// The rendezvous address at which rank 0 waits for the others, as `host:port`, like `MASTER_ADDR` and
    /// `MASTER_PORT`.
    pub address: Option<String>,
    /// The address that this rank listens on, as `host` or `host:port`.
    pub listen: Option<String>,
    /// The address at which other ranks connect to this rank, as `host` or `host:port`.
    pub advertise: Option<String>,
    /// The addresses of members of a running job, each as `host:port`. If any are given, this process asks to join that
    /// job.
    pub join: Vec<String>,
    /// The secret that the job's ranks share. It is required for any address other than loopback.
    pub token: Option<Token>,
}

impl Default for ClusterConfig {
    fn default() -> Self {
        Self {
            world_size: 1,
            backend: CommunicationBackend::InMemory,
            device: DeviceChoice::Auto,
            timeout: Some(Duration::from_secs(600)),
            join_timeout: Duration::from_secs(300),
            shutdown_timeout: Duration::from_secs(5),
            single_copy: true,
            shared_memory: true,
            heartbeat_timeout: Duration::from_secs(10),
            launcher: Launcher::Auto,
            rank: None,
            address: None,
            listen: None,
            advertise: None,
            join: Vec::new(),
            token: None,
        }
    }
}

/// The `[collective]` section: the algorithms, bucket size and limits of collectives.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CollectiveConfig {
    /// The family of algorithms that collectives use.
    pub communication: CollectiveCommunication,
    /// The bucket size, like DDP's `bucket_cap_mb` but in bytes: the most data that is fused into one collective. With
    /// 0, nothing is fused.
    pub bytes_per_pack: usize,
    /// The most bytes of asynchronous calls that may be queued on one group.
    pub max_queued_bytes: usize,
    /// The largest serialized size, in bytes, of one value in a collective on objects.
    pub max_object_bytes: usize,
    /// Whether reductions under MPI, Gloo and NCCL use this crate's own deterministic kernels, as the other back ends
    /// always do.
    pub reproducible: bool,
    /// Whether ranks check that they all made the same collective before MPI, Gloo or NCCL runs it. The other back ends
    /// always check.
    pub check_signatures: bool,
}

impl Default for CollectiveConfig {
    fn default() -> Self {
        Self {
            communication: CollectiveCommunication::AUTO,
            bytes_per_pack: 4 << 20,
            max_queued_bytes: 1 << 30,
            max_object_bytes: 64 << 20,
            reproducible: false,
            check_signatures: true,
        }
    }
}

/// The `[stats]` section: how much of its call history each rank keeps for debugging and traces.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StatsConfig {
    /// How many finished calls each rank remembers, as in PyTorch's flight recorder. The record also shows up to this
    /// many running calls, and this many queued ones.
    pub recent_calls: usize,
    /// How many of its latest calls, and how many of its latest spans, each rank keeps for a trace.
    pub trace_events: usize,
    /// The folder in which a rank writes its recent calls when one of its groups fails.
    pub failure_dir: Option<PathBuf>,
}

impl Default for StatsConfig {
    fn default() -> Self {
        Self { recent_calls: 64, trace_events: 256, failure_dir: None }
    }
}

/// The most ranks that a job may have.
pub(crate) const MAX_RANKS: usize = 1 << 16;

/// The error for a setting that has loaded but cannot be used. Its source is no longer known.
pub(crate) fn refuse(key: &str, problem: impl std::fmt::Display) -> crate::Error {
    rankwise_engine::error::config(key, "the settings", problem)
}

/// Parses a size such as `4096`, `64MiB` or `1.5 GB` into bytes. Returns `None` if the text is not a size, or if the
/// size is too large.
pub fn parse_size(text: &str) -> Option<usize> {
    let size: bytesize::ByteSize = text.trim().parse().ok()?;
    // A size too large to count is read as the largest number.
    usize::try_from(size.as_u64()).ok().filter(|&size| size < usize::MAX)
}

/// Whether two names are the same but for letter case, `-` and `_`, which settings ignore.
#[doc(hidden)]
pub fn same_name(one: &str, other: &str) -> bool {
    rules::plain_name(one) == rules::plain_name(other)
}
