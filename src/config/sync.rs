//! The `[sync]` section.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::paths::OnePath;
use super::reader::Reader;
use super::rules::{Choice, Flag, Many, OrNone, Seed, Text, Whole};
use super::{COMMUNICATIONS, MAX_RANKS};
use crate::CollectiveCommunication;

/// One of AutoDist's rules for building a [`Strategy`](crate::sync::Strategy), which assigns each variable (parameter
/// tensor) to an all-reduce or a parameter server. [`SyncConfig`] holds the rule's options.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Builder {
    /// Every variable goes to the first parameter server.
    PS,
    /// Each variable goes to the parameter server that holds the fewest bytes so far.
    PSLoadBalancing,
    /// Each variable is split into equal parts along its first axis, and the parameter servers take the parts in turn.
    PartitionedPS,
    /// Each variable is split into unequal parts along its first axis, and the parameter servers take the parts in
    /// turn.
    UnevenPartitionedPS,
    /// Every variable is all-reduced, in fusion groups of `chunk_size` variables.
    AllReduce,
    /// Each variable is split into equal parts along its first axis, and the parts are all-reduced.
    PartitionedAR,
    /// Each variable is split into equal parts along a random axis, and the parts are all-reduced. A sparse variable is
    /// always split along its first axis.
    RandomAxisPartitionAR,
    /// Dense variables are all-reduced, and sparse ones go to the parameter servers.
    Parallax,
}

impl Builder {
    /// Returns the name that `sync.builder` uses for this builder.
    pub fn name(self) -> &'static str {
        BUILDERS.name_of(self)
    }

    pub(crate) fn reduces(self) -> bool {
        self == Self::Parallax || !self.serves()
    }

    pub(crate) fn serves(self) -> bool {
        !matches!(self, Self::AllReduce | Self::PartitionedAR | Self::RandomAxisPartitionAR)
    }
}

/// The compression that an all-reduce applies to gradients, like a DDP communication hook.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Compressor {
    /// Gradients are sent uncompressed, as `f32`.
    NoneCompressor,
    /// Gradients are sent as `f16` and summed in `f32`. Values too large for `f16` are scaled, so a finite gradient
    /// stays finite.
    HorovodCompressor,
    /// Gradients are sent as `f16` with error feedback: the rounding error is added to the next step's gradient.
    HorovodCompressorEF,
}

const BUILDERS: Choice<Builder> = Choice(&[
    ("all-reduce", Builder::AllReduce),
    ("partitioned-ar", Builder::PartitionedAR),
    ("random-axis-partition-ar", Builder::RandomAxisPartitionAR),
    ("ps", Builder::PS),
    ("ps-load-balancing", Builder::PSLoadBalancing),
    ("partitioned-ps", Builder::PartitionedPS),
    ("uneven-partitioned-ps", Builder::UnevenPartitionedPS),
    ("parallax", Builder::Parallax),
]);
pub(crate) const COMPRESSORS: Choice<Compressor> = Choice(&[
    ("none", Compressor::NoneCompressor),
    ("horovod", Compressor::HorovodCompressor),
    ("horovod-ef", Compressor::HorovodCompressorEF),
    ("NoneCompressor", Compressor::NoneCompressor),
    ("HorovodCompressor", Compressor::HorovodCompressor),
    ("HorovodCompressorEF", Compressor::HorovodCompressorEF),
]);

/// The `[sync]` section, which chooses parameter servers and gradient compression. Give either a `builder` with its
/// options or a `strategy` file. With neither, every gradient is all-reduced, as in DDP.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SyncConfig {
    /// The rule that builds the strategy from the model's variables.
    pub builder: Option<Builder>,
    /// A strategy file to use in place of a builder, in TOML or AutoDist's protobuf.
    pub strategy: Option<PathBuf>,
    /// How many variables, or parts of variables, share one fusion group of the all-reduce.
    pub chunk_size: usize,
    /// The all-reduce's family of algorithms; the builder's own choice by default.
    pub spec: Option<CollectiveCommunication>,
    /// The compression that the all-reduce applies to gradients.
    pub compressor: Compressor,
    /// Whether each host caches one copy of the parameter servers' dense variables for all its workers.
    pub local_replication: bool,
    /// Whether workers wait for each other at the parameter servers. If false, training is asynchronous.
    pub sync: bool,
    /// How many steps a worker may be ahead of the slowest, with parameter servers. A value above 0 needs `sync` to be
    /// true.
    pub staleness: usize,
    /// The ranks that run a parameter server; the first rank of each host by default.
    pub servers: Vec<usize>,
    /// The name of each rank's device in the strategy, such as `node-a:GPU:0`. By default the names are made from the
    /// job's hosts.
    pub replicas: Vec<String>,
    /// The random seed with which [`Builder::RandomAxisPartitionAR`] chooses axes.
    pub seed: u64,
}

impl Default for SyncConfig {
    fn default() -> Self {
        Self {
            builder: None,
            strategy: None,
            chunk_size: 128,
            spec: None,
            compressor: Compressor::NoneCompressor,
            local_replication: false,
            sync: true,
            staleness: 0,
            servers: Vec::new(),
            replicas: Vec::new(),
            seed: 0,
        }
    }
}

/// Selects the builder, with its default options.
impl From<Builder> for SyncConfig {
    fn from(builder: Builder) -> Self {
        Self { builder: Some(builder), ..Self::default() }
    }
}

pub(super) fn read(reader: &mut Reader, sync: &mut SyncConfig) {
    reader.read("sync.builder", &mut sync.builder, OrNone(BUILDERS));
    reader.read("sync.strategy", &mut sync.strategy, OrNone(OnePath));
    reader.read("sync.chunk_size", &mut sync.chunk_size, Whole(1..=1 << 30));
    reader.read("sync.spec", &mut sync.spec, OrNone(COMMUNICATIONS));
    reader.read("sync.compressor", &mut sync.compressor, COMPRESSORS);
    reader.read("sync.local_replication", &mut sync.local_replication, Flag);
    reader.read("sync.sync", &mut sync.sync, Flag);
    reader.read("sync.staleness", &mut sync.staleness, Whole(0..=i32::MAX as usize));
    reader.read("sync.servers", &mut sync.servers, Many(Whole(0..=MAX_RANKS - 1)));
    reader.read("sync.replicas", &mut sync.replicas, Many(Text));
    reader.read("sync.seed", &mut sync.seed, Seed);

    let (builder, usual) = (sync.builder, SyncConfig::default());
    let reduces = sync.strategy.is_none() && builder.is_none_or(Builder::reduces);
    let serves = builder.is_some_and(Builder::serves);
    let is_random = builder == Some(Builder::RandomAxisPartitionAR);
    let unused = match (&sync.strategy, builder) {
        (Some(_), _) => "the file in sync.strategy decides that".to_owned(),
        (None, Some(builder)) => format!("the builder {} has no use for it", builder.name()),
        (None, None) => "it needs a sync.builder".to_owned(),
    };
    for (key, is_set, is_used) in [
        ("sync.builder", builder.is_some(), sync.strategy.is_none()),
        ("sync.chunk_size", sync.chunk_size != usual.chunk_size, reduces && builder.is_some()),
        ("sync.spec", sync.spec.is_some(), reduces),
        ("sync.compressor", sync.compressor != usual.compressor, reduces),
        ("sync.local_replication", sync.local_replication, serves && !reduces),
        ("sync.sync", !sync.sync, serves),
        ("sync.staleness", sync.staleness > 0, serves),
        ("sync.servers", !sync.servers.is_empty(), serves),
        ("sync.replicas", !sync.replicas.is_empty(), builder.is_some()),
        ("sync.seed", sync.seed != usual.seed, is_random),
    ] {
        if is_set && !is_used {
            reader.refuse(key, &unused);
        }
    }
    if sync.staleness > 0 && !sync.sync {
        reader
            .refuse("sync.staleness", "with sync.sync = false nobody waits, so there is no bound");
    }
}
