//! What ranks have done and are doing: counts, recent calls and a timeline. `docs/stats.md` says how
//! each figure is measured.
//!
//! ```
//! use rankwise::{CallKind, Config, ReduceOp};
//!
//! rankwise::run(&Config::with_ranks(2), |session| {
//!     session.world().blocking().all_reduce(&mut [1.0_f32; 100], ReduceOp::Sum)?;
//!     let stats = session.stats().wait()?;
//!     assert_eq!(stats.total().calls(CallKind::AllReduce).sent_bytes, 400);
//!     assert!(stats.to_prometheus().contains("rankwise_calls_total{"));
//!     Ok::<_, rankwise::Error>(())
//! })?;
//! # Ok::<_, rankwise::Error>(())
//! ```

use std::collections::BTreeMap;

use rankwise_actors::stats::{Activity, Answers, Topic};
pub use rankwise_actors::stats::{
    CallRecord, CallState, CallStats, ComputeStats, ElasticStats, Histogram, OffloadStats,
    RankStats, Span, Stats, Trace, TransferDirection, TransferStats,
};

use crate::{Pending, Session};

/// None of these is a collective: one rank asks, and the others answer even while their groups are
/// stuck. A rank that is lost, or silent for `cluster.heartbeat_timeout`, is left out.
impl Session {
    /// What this rank has done so far.
    pub fn stats(&self) -> Pending<Stats> {
        self.runtime().survey(Topic::Stats, false, Answers::into_stats)
    }

    /// What every rank has done so far.
    ///
    /// ```
    /// use rankwise::{CallKind, Config, Session};
    ///
    /// let sessions = Session::start_all(&Config::with_ranks(2))?;
    /// for barrier in Vec::from_iter(sessions.iter().map(|it| it.world().barrier())) {
    ///     barrier.wait()?;
    /// }
    /// let stats = sessions[0].all_stats().wait()?;
    /// assert_eq!(stats.ranks[&1].calls(CallKind::Barrier).calls, 1);
    /// assert!(stats.missing.is_empty());
    /// # Ok::<_, rankwise::Error>(())
    /// ```
    pub fn all_stats(&self) -> Pending<Stats> {
        self.runtime().survey(Topic::Stats, true, Answers::into_stats)
    }

    /// This rank's last calls that have ended, then those that run, and then those that are queued.
    pub fn recent_calls(&self) -> Vec<CallRecord> {
        self.runtime().ledger().recent_calls()
    }

    /// The [`recent_calls`](Self::recent_calls) of every rank.
    pub fn all_recent_calls(&self) -> Pending<BTreeMap<usize, Vec<CallRecord>>> {
        self.runtime().survey(Topic::Calls, true, Answers::into_calls)
    }

    /// Every rank's last compute, calls and transfers, on this rank's clock.
    pub fn trace(&self) -> Pending<Trace> {
        self.runtime().survey(Topic::Trace, true, Answers::into_trace)
    }

    /// Counts the time until the span is dropped as compute of this name.
    pub fn span(&self, name: impl Into<String>) -> Span {
        self.runtime().ledger().span(Activity::Compute(name.into()))
    }

    /// Counts the time until the span is dropped as a transfer of `bytes` between host and device.
    pub fn transfer(&self, direction: TransferDirection, bytes: usize) -> Span {
        self.runtime().ledger().span(Activity::Transfer(direction, bytes))
    }
}
