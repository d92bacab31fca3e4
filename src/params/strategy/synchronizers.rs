//! The two synchronizers.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::CollectiveCommunication;
use crate::config::sync::Compressor;
use crate::config::{COMMUNICATIONS, COMPRESSORS};

/// Synchronizes a variable through a parameter server, which holds the variable and its optimizer state. Workers push
/// gradients to the server and pull the new values.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PSSynchronizer {
    /// The rank that runs the server: either its number, or a device name such as `node-a:CPU:0`, which means the first
    /// rank on that host.
    pub reduction_destination: String,
    /// Whether each host caches one copy of a dense variable for all its workers.
    pub local_replication: bool,
    /// Whether workers wait for each other, within the bound of [`staleness`](Self::staleness). If false, training is
    /// fully asynchronous.
    pub sync: bool,
    /// How many steps a worker may be ahead of the slowest. With 0, each step is one update from the mean of all
    /// workers' gradients. Above 0, each gradient is applied as it arrives.
    pub staleness: i32,
}

impl PSSynchronizer {
    /// Creates a synchronous parameter server on `rank`, with no staleness and no caching on other hosts.
    pub fn on_rank(rank: usize) -> Self {
        let reduction_destination = rank.to_string();
        Self { reduction_destination, local_replication: false, sync: true, staleness: 0 }
    }
}

/// Synchronizes a variable by all-reduce, as DDP does. Every rank holds the variable, and updates it from the mean of
/// all ranks' gradients.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct AllReduceSynchronizer {
    /// The family of all-reduce algorithms. `AUTO` leaves the choice to `collective.communication`.
    pub spec: CollectiveCommunication,
    /// The compression that is applied to gradients before they are sent.
    pub compressor: Compressor,
    /// The fusion group. Dense variables with the same number share buckets of up to `collective.bytes_per_pack`, like
    /// DDP's gradient buckets.
    pub group: i32,
}

impl Default for AllReduceSynchronizer {
    fn default() -> Self {
        Self {
            spec: CollectiveCommunication::AUTO,
            compressor: Compressor::NoneCompressor,
            group: 0,
        }
    }
}

/// How data-parallel ranks synchronize one variable.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Synchronizer {
    /// Workers push gradients to a parameter server, and pull the new values.
    PS(PSSynchronizer),
    /// The ranks all-reduce the gradient, and each updates its own copy.
    AllReduce(AllReduceSynchronizer),
}

impl From<PSSynchronizer> for Synchronizer {
    fn from(synchronizer: PSSynchronizer) -> Self {
        Self::PS(synchronizer)
    }
}

impl From<AllReduceSynchronizer> for Synchronizer {
    fn from(synchronizer: AllReduceSynchronizer) -> Self {
        Self::AllReduce(synchronizer)
    }
}

impl fmt::Display for AllReduceSynchronizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "all-reduce in group {}", self.group)?;
        if self.spec != CollectiveCommunication::AUTO {
            write!(f, ", {}", COMMUNICATIONS.name_of(self.spec))?;
        }
        if self.compressor != Compressor::NoneCompressor {
            write!(f, ", {}", COMPRESSORS.name_of(self.compressor))?;
        }
        Ok(())
    }
}
