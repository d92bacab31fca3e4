//! The `[sync]` section.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::paths::OnePath;
use super::reader::Reader;
use super::rules::{Choice, Flag, Many, OrNone, Seed, Text, Whole};
use super::{COMMUNICATIONS, MAX_RANKS};
use crate::CollectiveCommunication;

/// A rule that gives every variable a synchronizer. [`SyncConfig`] has the options.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Builder {
    /// Every variable goes to the first server.
    PS,
    /// Each goes to the server that holds the fewest bytes so far.
    PSLoadBalancing,
    /// Each is cut into equal parts along its first axis, which the servers take in turn.
    PartitionedPS,
    /// Each is cut into unequal parts along its first axis, which the servers take in turn.
    UnevenPartitionedPS,
    /// All are all-reduced, in groups of `chunk_size`.
    AllReduce,
    /// Each is cut into equal parts along its first axis, which are all-reduced.
    PartitionedAR,
    /// Each is cut into equal parts along a random axis, which are all-reduced.
    RandomAxisPartitionAR,
    /// Dense variables are all-reduced, and sparse ones go to the servers.
    Parallax,
}

impl Builder {
    /// Its name in the settings.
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

/// How an all-reduce sends gradients.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Compressor {
    /// As `f32`.
    NoneCompressor,
    /// As `f16`, summed in `f32`. A finite gradient stays finite.
    HorovodCompressor,
    /// As `f16`, and what rounding loses is added to the next step's gradient.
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

/// The `[sync]` section: a builder with its options, or a strategy's file. With neither, every
/// variable is all-reduced.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SyncConfig {
    /// What makes the strategy.
    pub builder: Option<Builder>,
    /// A file that holds one.
    pub strategy: Option<PathBuf>,
    /// How many variables or parts share a group of the all-reduce.
    pub chunk_size: usize,
    /// The all-reduce's family of algorithms; the builder's own choice by default.
    pub spec: Option<CollectiveCommunication>,
    /// How the all-reduce sends gradients.
    pub compressor: Compressor,
    /// Whether a host keeps one copy of the served variables for its workers.
    pub local_replication: bool,
    /// Whether workers wait for each other at the servers.
    pub sync: bool,
    /// How many steps a worker may be ahead of the slowest.
    pub staleness: usize,
    /// The ranks that serve; the first of each host by default.
    pub servers: Vec<usize>,
    /// Each rank's device, as in `node-a:GPU:0`; by default named after the job's hosts.
    pub replicas: Vec<String>,
    /// Decides the random axes.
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

/// A builder with its default options.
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
