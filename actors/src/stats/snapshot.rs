//! The counts that a snapshot holds, and how those of several ranks are added up.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rankwise_engine::call::CallKind;
use serde::{Deserialize, Serialize};

use super::{ElasticStats, Histogram, OffloadStats, TransferDirection};

/// The calls of one kind that have ended.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CallStats {
    /// The calls that succeeded.
    pub calls: u64,
    /// Those that failed or were refused.
    pub failures: u64,
    /// The bytes of the successful calls' buffers.
    pub bytes: u64,
    /// The payload that the transport took for other ranks.
    pub sent_bytes: u64,
    /// The payload that it delivered from them.
    pub received_bytes: u64,
    /// How long the calls waited for their turn.
    #[serde(with = "super::seconds")]
    pub queue_time: Duration,
    /// How long they then stood still, waiting for other ranks or the network.
    #[serde(with = "super::seconds")]
    pub wait_time: Duration,
    /// How long each successful call took, from being made to being answered.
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

/// The transfers in one direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TransferStats {
    /// How many there were.
    pub transfers: u64,
    /// Their bytes.
    pub bytes: u64,
    /// How long they took.
    #[serde(with = "super::seconds")]
    pub time: Duration,
}

impl TransferStats {
    /// Bytes a second while they ran, or 0 if they took no time.
    pub fn bandwidth(&self) -> f64 {
        if self.time.is_zero() { 0.0 } else { self.bytes as f64 / self.time.as_secs_f64() }
    }

    pub(super) fn add(&mut self, other: &Self) {
        self.transfers = self.transfers.saturating_add(other.transfers);
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.time = self.time.saturating_add(other.time);
    }
}

/// The spans of compute that have one name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ComputeStats {
    /// How many there were.
    pub spans: u64,
    /// How long they took.
    #[serde(with = "super::seconds")]
    pub time: Duration,
}

impl ComputeStats {
    pub(super) fn add(&mut self, other: &Self) {
        self.spans = self.spans.saturating_add(other.spans);
        self.time = self.time.saturating_add(other.time);
    }
}

/// What one rank has done, or the sum over several.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RankStats {
    /// By the group's label, and then by kind.
    pub groups: BTreeMap<String, BTreeMap<CallKind, CallStats>>,
    /// By direction.
    pub transfers: BTreeMap<TransferDirection, TransferStats>,
    /// What its offload actors have done beside those transfers.
    pub offload: OffloadStats,
    /// By the span's name.
    pub compute: BTreeMap<String, ComputeStats>,
    /// How long it has waited for each rank of the job. A wait for several is divided among them.
    #[serde(with = "super::seconds::by_rank")]
    pub waited_for: BTreeMap<usize, Duration>,
    /// How many groups are open, the world included.
    pub open_groups: usize,
    /// How many calls are queued or running.
    pub open_calls: usize,
    /// The changes of ranks in its training run. A total counts each once.
    #[serde(default)]
    pub elastic: ElasticStats,
}

impl RankStats {
    /// The sum over all groups for one kind of call.
    pub fn calls(&self, kind: CallKind) -> CallStats {
        let mut sum = CallStats::default();
        self.groups.values().filter_map(|kinds| kinds.get(&kind)).for_each(|calls| sum.add(calls));
        sum
    }

    /// The stats of each group and kind.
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

/// A snapshot of one rank or of many. It prints as a table, and serializes with times in seconds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stats {
    /// By rank of the job.
    pub ranks: BTreeMap<usize, RankStats>,
    /// The ranks that were asked and did not answer.
    pub missing: BTreeSet<usize>,
}

impl Stats {
    /// Takes in another snapshot. For a rank that is in both, the other's counts replace these.
    pub fn merge(&mut self, other: Self) {
        self.ranks.extend(other.ranks);
        self.missing.extend(other.missing);
        self.missing.retain(|rank| !self.ranks.contains_key(rank));
    }

    /// The sum over its ranks.
    pub fn total(&self) -> RankStats {
        let mut total = RankStats::default();
        self.ranks.values().for_each(|rank| total.add(rank));
        total
    }

    /// The rank that the others wait for most. A rank's own waiting counts in its favour, since
    /// one that waits for a slow rank holds up its own peers in turn. There is none if that makes up for
    /// nine tenths, as when all wait for the network.
    pub fn straggler(&self) -> Option<usize> {
        let own = |rank| self.ranks.get(&rank).map_or(Duration::ZERO, RankStats::waiting);
        let waited_for = self.total().waited_for.into_iter();
        let net = waited_for.map(|(rank, time)| (time.saturating_sub(own(rank)), rank, time));
        net.max().filter(|&(net, _, gross)| net > gross / 10).map(|(_, rank, _)| rank)
    }
}
