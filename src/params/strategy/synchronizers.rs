//! The two synchronizers.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::CollectiveCommunication;
use crate::config::sync::Compressor;
use crate::config::{COMMUNICATIONS, COMPRESSORS};

/// A server holds the variable and its optimizer state. Workers push gradients and pull values.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PSSynchronizer {
    /// The rank that serves: its number, or a device such as `node-a:CPU:0`, which means the first
    /// rank on that host.
    pub reduction_destination: String,
    /// Whether a host keeps one copy of a dense variable for its workers.
    pub local_replication: bool,
    /// Whether workers wait for each other.
    pub sync: bool,
    /// With 0, a step is one update from the mean of all workers. Above 0, each gradient is applied
    /// as it arrives, and a worker completes at most this many steps more than the slowest.
    pub staleness: i32,
}

impl PSSynchronizer {
    /// Lockstep, served by `rank`.
    pub fn on_rank(rank: usize) -> Self {
        let reduction_destination = rank.to_string();
        Self { reduction_destination, local_replication: false, sync: true, staleness: 0 }
    }
}

/// Every rank holds the variable, and updates it from the mean of all gradients.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct AllReduceSynchronizer {
    /// The family of algorithms. `AUTO` leaves it to `collective.communication`.
    pub spec: CollectiveCommunication,
    /// How gradients are sent.
    pub compressor: Compressor,
    /// The dense variables of one group are fused, in packs of up to `collective.bytes_per_pack`.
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

/// Either synchronizer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Synchronizer {
    /// A parameter server.
    PS(PSSynchronizer),
    /// An all-reduce.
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
