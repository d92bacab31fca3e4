//! What offloading has cost and held.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::TransferStats;
use crate::offload::Tier;

/// The stats of offloading: disk transfers, waits for weights, and peak memory.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct OffloadStats {
    /// The reads from the disk.
    pub disk_reads: TransferStats,
    /// The writes to the disk.
    pub disk_writes: TransferStats,
    /// The number of fetches and all-gathers of weights that were started ahead of their use, whether or not they had
    /// finished by then.
    pub prefetch_hits: u64,
    /// The number of fetches and all-gathers of weights that were started only when the weights were needed.
    pub prefetch_misses: u64,
    /// The total time that the host waited for weights, and for transfers of gradients and optimizer state.
    #[serde(with = "super::seconds")]
    pub stall_time: Duration,
    /// The most bytes that any one offloader of the rank has held in each tier. The device's figure leaves out
    /// activations, and a total over ranks adds up their peaks.
    pub peak_bytes: BTreeMap<Tier, u64>,
}

impl OffloadStats {
    pub(super) fn add(&mut self, other: &Self) {
        self.disk_reads.add(&other.disk_reads);
        self.disk_writes.add(&other.disk_writes);
        self.prefetch_hits = self.prefetch_hits.saturating_add(other.prefetch_hits);
        self.prefetch_misses = self.prefetch_misses.saturating_add(other.prefetch_misses);
        self.stall_time = self.stall_time.saturating_add(other.stall_time);
        for (&tier, &bytes) in &other.peak_bytes {
            let own = self.peak_bytes.entry(tier).or_default();
            *own = own.saturating_add(bytes);
        }
    }

    /// Both of the disk's directions, each with its name.
    pub(super) fn disk(&self) -> [(&'static str, &TransferStats); 2] {
        [("disk-read", &self.disk_reads), ("disk-write", &self.disk_writes)]
    }
}

impl super::RankStats {
    /// The device's directions and the disk's, as far as they have been used.
    pub(super) fn all_transfers(&self) -> impl Iterator<Item = (&'static str, &TransferStats)> {
        let copies = self.transfers.iter().map(|(direction, moved)| (direction.name(), moved));
        copies.chain(self.offload.disk().into_iter().filter(|(_, moved)| moved.transfers > 0))
    }
}
