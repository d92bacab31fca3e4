//! What changes of its ranks an elastic run has gone through.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The counts of a whole run, which each of its ranks has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ElasticStats {
    /// The ranks that it has lost.
    pub losses: u64,
    /// Those that have left as planned.
    pub leaves: u64,
    /// Those that have joined.
    pub joins: u64,
    /// The time from the last step before each change until training could go on.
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
