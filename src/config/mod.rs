//! Settings. They come from defaults, a TOML file, `RANKWISE_SECTION__KEY` variables and
//! `KEY=VALUE` overrides, later ones winning. `docs/configuration.md` lists every key.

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

/// All settings. It can also be a field of the host's own settings, since it deserializes from a
/// table with the same checks as from a file.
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
    /// The ranks, and how they reach each other.
    pub cluster: ClusterConfig,
    /// How collectives run.
    pub collective: CollectiveConfig,
    /// What each rank keeps of its calls.
    pub stats: StatsConfig,
    /// The cluster that the simulator stands for.
    pub sim: SimConfig,
    /// The model to train.
    pub model: ModelConfig,
    /// The data to train on.
    pub data: DataConfig,
    /// The training loop.
    pub train: TrainConfig,
    /// The adapters that are trained in place of the model's weights.
    pub lora: LoraConfig,
    /// The optimizer and its learning rate.
    pub optimizer: OptimizerConfig,
    /// How each variable is kept in step.
    pub sync: SyncConfig,
    /// What the ranks divide among them.
    pub zero: ZeroConfig,
    /// What lives off the device.
    pub offload: OffloadConfig,
    /// How adjacent ranks divide each layer, and which activations are kept.
    pub tensor_parallel: TensorParallelConfig,
    /// How ranks divide the tokens of each row.
    pub context_parallel: ContextParallelConfig,
    /// How ranks divide the layers into stages.
    pub pipeline_parallel: PipelineParallelConfig,
    /// How many ranks training may shrink and grow to.
    pub elastic: ElasticConfig,
}

impl Config {
    /// The defaults, with `world_size` ranks.
    pub fn with_ranks(world_size: usize) -> Self {
        Self {
            cluster: ClusterConfig { world_size, ..ClusterConfig::default() },
            ..Self::default()
        }
    }

    /// Reads a TOML file, and then the environment. Paths in the file are relative to it.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        Loader::new().file(path)?.environment()?.load()
    }

    /// Checks settings that were made or changed in code. Starting a session does so too.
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

/// What carries the data between ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum CommunicationBackend {
    /// An MPI library. It needs the feature `mpi`.
    MPI,
    /// NVIDIA's NCCL, with a GPU for each rank. It needs the feature `cuda`.
    NCCL,
    /// The Gloo library. It needs the feature `gloo`.
    Gloo,
    /// TCP between machines, and memory within one unless `cluster.shared_memory` is off.
    TCP,
    /// Memory, between the threads or the processes of one machine.
    InMemory,
}

impl CommunicationBackend {
    /// Its name in the settings.
    pub fn name(self) -> &'static str {
        keys::BACKENDS.name_of(self)
    }
}

/// Which device a rank has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// A GPU under the NCCL back end, and otherwise the host.
    Auto,
    /// The host.
    Host,
    /// The GPU of this number. With none, the ranks of a machine take its GPUs in turn.
    Cuda(Option<usize>),
}

/// What starts a job's processes, and gives each its rank in its environment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Launcher {
    /// The first of those below whose variables are set. They are listed innermost first.
    Auto,
    /// No launcher's variables are read.
    None,
    /// `rankwise run`.
    Rankwise,
    /// PyTorch's `torchrun`.
    Torchrun,
    /// Open MPI's `mpirun`.
    OpenMpi,
    /// MPICH's `mpiexec`.
    Mpich,
    /// Plain `RANK`, `WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT`.
    Env,
    /// A step of a Slurm job, started by `srun`.
    Slurm,
    /// TensorFlow's `TF_CONFIG`.
    TfConfig,
    /// A Kubernetes indexed Job.
    Kubernetes,
}

impl Launcher {
    /// Its name in the settings.
    pub fn name(self) -> &'static str {
        keys::LAUNCHERS.name_of(self)
    }
}

/// The `[cluster]` section.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClusterConfig {
    /// How many ranks run as threads when no launcher says otherwise.
    pub world_size: usize,
    /// What carries the data.
    pub backend: CommunicationBackend,
    /// Each rank's device.
    pub device: DeviceChoice,
    /// How long a call may take from when it is made, if there is a limit.
    pub timeout: Option<Duration>,
    /// How long a process waits for the job's other processes.
    pub join_timeout: Duration,
    /// How long queued calls may go on once their session is shut down or dropped.
    pub shutdown_timeout: Duration,
    /// Whether processes read large messages straight from each other's memory.
    pub single_copy: bool,
    /// Whether ranks of one machine share memory under the TCP back end.
    pub shared_memory: bool,
    /// How long a rank may be silent before it counts as lost.
    pub heartbeat_timeout: Duration,
    /// Whose variables give this process its rank.
    pub launcher: Launcher,
    /// This process's rank, when no launcher gives one.
    pub rank: Option<usize>,
    /// Where rank 0 meets the others, as `host:port`.
    pub address: Option<String>,
    /// The address that this rank listens on, as `host` or `host:port`.
    pub listen: Option<String>,
    /// The address that the others reach this rank at, as `host` or `host:port`.
    pub advertise: Option<String>,
    /// Members of a running job, each as `host:port`. With any, this process asks them to admit it.
    pub join: Vec<String>,
    /// The job's secret, which any address beyond loopback needs.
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

/// The `[collective]` section.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CollectiveConfig {
    /// The family of algorithms.
    pub communication: CollectiveCommunication,
    /// The most bytes of buffers or gradients that are fused into one all-reduce.
    pub bytes_per_pack: usize,
    /// The most bytes that may be queued on one group.
    pub max_queued_bytes: usize,
    /// The most bytes that one serde value of a call may take.
    pub max_object_bytes: usize,
    /// Whether our own kernels do every reduction under MPI, Gloo and NCCL, as they always do elsewhere.
    pub reproducible: bool,
    /// Whether ranks compare each collective before MPI, Gloo or NCCL sees it.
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

/// The `[stats]` section.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StatsConfig {
    /// How many ended calls a rank's record shows, and as many running and as many queued.
    pub recent_calls: usize,
    /// How many of a rank's last calls a trace shows, and as many spans.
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

/// Reads a size as settings write it: `4096`, `64MiB` or `1.5 GB`.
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
