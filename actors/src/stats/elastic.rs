//! What changes of its ranks an elastic run has gone through.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The changes of membership in an elastic training run. Each rank has the counts of the whole run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ElasticStats {
    /// The number of ranks that the run has lost to failures.
    pub losses: u64,
    /// The number of ranks that have left the run as planned.
    pub leaves: u64,
    /// The number of ranks that have joined the run after its start.
    pub joins: u64,
    /// The total time that changes of membership have cost, each from the last step before it until training could go
    /// on.
    #[serde(with = "super::seconds")]
    pub lost_time: Duration,
}

impl ElasticStats {
    /// A rank that has gone knows less than the others, so the larger figure counts.
    pub(super) fn merge(&mut self, other: &Self) {
        self.losses = self.losses.max(other.losses);
        self.leaves = self.leaves.max(other.leaves);
        self.joins = self.joins.max(other.joins);
        self.lost_time = self.lost_time.max(other.lost_time);
    }
}
