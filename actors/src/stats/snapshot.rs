//! The counts that a snapshot holds, and how those of several ranks are added up.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rankwise_engine::call::CallKind;
use serde::{Deserialize, Serialize};

use super::{ElasticStats, Histogram, OffloadStats, TransferDirection};

/// The counts and times of the finished calls of one kind, such as all-reduces.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CallStats {
    /// The number of calls that succeeded.
    pub calls: u64,
    /// The number of calls that failed or were refused.
    pub failures: u64,
    /// The total size of the successful calls' input and output buffers, in bytes.
    pub bytes: u64,
    /// The bytes of payload that the calls sent to other ranks, without headers.
    pub sent_bytes: u64,
    /// The bytes of payload that the calls received from other ranks, without headers.
    pub received_bytes: u64,
    /// The total time that the calls spent in their group's queue before they started.
    #[serde(with = "super::seconds")]
    pub queue_time: Duration,
    /// The total time that the calls, once started, spent waiting for other ranks or the network.
    #[serde(with = "super::seconds")]
    pub wait_time: Duration,
    /// The latencies of the successful calls, each from when the call was made until it finished.
    pub latency: Histogram,
}

impl CallStats {
    fn add(&mut self, other: &Self) {
        self.calls = self.calls.saturating_add(other.calls);
        self.failures = self.failures.saturating_add(other.failures);
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.sent_bytes = self.sent_bytes.saturating_add(other.sent_bytes);
        self.received_bytes = self.received_bytes.saturating_add(other.received_bytes);
        self.queue_time = self.queue_time.saturating_add(other.queue_time);
        self.wait_time = self.wait_time.saturating_add(other.wait_time);
        self.latency.add(&other.latency);
    }
}

/// The totals of the transfers in one direction between host and device, or between host and disk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TransferStats {
    /// The number of transfers.
    pub transfers: u64,
    /// The total bytes transferred.
    pub bytes: u64,
    /// The total time that the transfers took.
    #[serde(with = "super::seconds")]
    pub time: Duration,
}

impl TransferStats {
    /// Returns the transfers' average bandwidth in bytes per second, or 0 if they took no time.
    pub fn bandwidth(&self) -> f64 {
        if self.time.is_zero() { 0.0 } else { self.bytes as f64 / self.time.as_secs_f64() }
    }

    pub(super) fn add(&mut self, other: &Self) {
        self.transfers = self.transfers.saturating_add(other.transfers);
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.time = self.time.saturating_add(other.time);
    }
}

/// The totals of the compute spans that have one name, as `Session::span` times them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ComputeStats {
    /// The number of spans that have ended.
    pub spans: u64,
    /// The total time that the spans took.
    #[serde(with = "super::seconds")]
    pub time: Duration,
}

impl ComputeStats {
    pub(super) fn add(&mut self, other: &Self) {
        self.spans = self.spans.saturating_add(other.spans);
        self.time = self.time.saturating_add(other.time);
    }
}

/// The stats of one rank, or their sum over several ranks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RankStats {
    /// The stats of finished calls, by the label of their group and then by their kind.
    pub groups: BTreeMap<String, BTreeMap<CallKind, CallStats>>,
    /// The stats of copies between host and device, by direction.
    pub transfers: BTreeMap<TransferDirection, TransferStats>,
    /// The stats of offloading: disk transfers, prefetches, stalls and peak memory.
    pub offload: OffloadStats,
    /// The stats of compute spans, by the spans' name.
    pub compute: BTreeMap<String, ComputeStats>,
    /// How long this rank's calls have waited for each peer, by global rank. A wait for several peers is divided evenly
    /// among them.
    #[serde(with = "super::seconds::by_rank")]
    pub waited_for: BTreeMap<usize, Duration>,
    /// The number of groups that are open, including the world group.
    pub open_groups: usize,
    /// The number of calls that are queued or running.
    pub open_calls: usize,
    /// The changes of membership in the rank's elastic training run. A total over ranks counts each change once.
    #[serde(default)]
    pub elastic: ElasticStats,
}

impl RankStats {
    /// Returns the stats of one kind of call, summed over all groups.
    pub fn calls(&self, kind: CallKind) -> CallStats {
        let mut sum = CallStats::default();
        self.groups.values().filter_map(|kinds| kinds.get(&kind)).for_each(|calls| sum.add(calls));
        sum
    }

    /// Iterates over the stats of calls, giving the group's label, the kind of call and the stats for each.
    pub fn rows(&self) -> impl Iterator<Item = (&str, CallKind, &CallStats)> {
        self.groups.iter().flat_map(|(group, kinds)| {
            kinds.iter().map(|(&kind, calls)| (group.as_str(), kind, calls))
        })
    }

    fn waiting(&self) -> Duration {
        self.waited_for.values().copied().fold(Duration::ZERO, Duration::saturating_add)
    }

    fn add(&mut self, other: &Self) {
        for (group, kind, calls) in other.rows() {
            self.groups.entry(group.to_owned()).or_default().entry(kind).or_default().add(calls);
        }
        for (&direction, transfers) in &other.transfers {
            self.transfers.entry(direction).or_default().add(transfers);
        }
        self.offload.add(&other.offload);
        self.elastic.merge(&other.elastic);
        for (name, compute) in &other.compute {
            self.compute.entry(name.clone()).or_default().add(compute);
        }
        for (&rank, &time) in &other.waited_for {
            let own = self.waited_for.entry(rank).or_default();
            *own = own.saturating_add(time);
        }
        self.open_groups = self.open_groups.saturating_add(other.open_groups);
        self.open_calls = self.open_calls.saturating_add(other.open_calls);
    }
}

/// A snapshot of the stats of one rank or of many, from `Session::stats` or `Session::all_stats`. It prints as a table,
/// and serializes with times in seconds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stats {
    /// The stats of each rank that answered, by global rank.
    pub ranks: BTreeMap<usize, RankStats>,
    /// The ranks that were asked for their stats and did not answer.
    pub missing: BTreeSet<usize>,
}

impl Stats {
    /// Adds the ranks of another snapshot to this one. For a rank that is in both, the stats of `other` replace these,
    /// and a rank that has stats in either is no longer missing.
    pub fn merge(&mut self, other: Self) {
        self.ranks.extend(other.ranks);
        self.missing.extend(other.missing);
        self.missing.retain(|rank| !self.ranks.contains_key(rank));
    }

    /// Returns the sum of the stats of all ranks in the snapshot.
    pub fn total(&self) -> RankStats {
        let mut total = RankStats::default();
        self.ranks.values().for_each(|rank| total.add(rank));
        total
    }

    /// Returns the rank that holds the others up most: the one with the most time that others waited for it, less the
    /// time that it waited itself. It is `None` if that rank's own waiting explains nine tenths of the wait for it, as
    /// when all wait for the network. Use it on a snapshot of all ranks.
    pub fn straggler(&self) -> Option<usize> {
        let own = |rank| self.ranks.get(&rank).map_or(Duration::ZERO, RankStats::waiting);
        let waited_for = self.total().waited_for.into_iter();
        let net = waited_for.map(|(rank, time)| (time.saturating_sub(own(rank)), rank, time));
        net.max().filter(|&(net, _, gross)| net > gross / 10).map(|(_, rank, _)| rank)
    }
}
