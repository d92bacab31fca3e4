//! Statistics and profiling: counts of what each rank has done, its recent calls, and a timeline. `docs/stats.md` says
//! how each figure is measured.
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

/// Statistics and profiling. None of these is a collective: one rank asks, and the others answer even while their
/// groups are stuck.
impl Session {
    /// Gives a snapshot of this rank's stats: its calls, bytes, latencies, compute and transfers so far.
    pub fn stats(&self) -> Pending<Stats> {
        self.runtime().survey(Topic::Stats, false, Answers::into_stats)
    }

    /// Gives a snapshot of every rank's stats. It is not a collective, and works while groups are stuck. A rank that is
    /// lost, or silent for `cluster.heartbeat_timeout`, is listed in the snapshot's `missing`.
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

    /// Returns this rank's recent calls, like PyTorch's flight recorder: the last that have finished, then those that
    /// are running, and then those that are queued. It has at most `stats.recent_calls` of each.
    #[doc(alias = "flight_recorder")]
    pub fn recent_calls(&self) -> Vec<CallRecord> {
        self.runtime().ledger().recent_calls()
    }

    /// Gives the [`recent_calls`](Self::recent_calls) of every rank, by global rank, which shows where a job hangs. It
    /// is not a collective, and leaves out a rank that is lost or silent for `cluster.heartbeat_timeout`.
    pub fn all_recent_calls(&self) -> Pending<BTreeMap<usize, Vec<CallRecord>>> {
        self.runtime().survey(Topic::Calls, true, Answers::into_calls)
    }

    /// Gives a timeline of every rank's recent compute, calls and transfers, aligned to this rank's clock. It is not a
    /// collective, and leaves out a rank that is lost or silent for `cluster.heartbeat_timeout`.
    pub fn trace(&self) -> Pending<Trace> {
        self.runtime().survey(Topic::Trace, true, Answers::into_trace)
    }

    /// Starts timing a piece of compute called `name`, like `torch.profiler.record_function`. The time until the
    /// [`Span`] is dropped counts in this rank's stats and trace.
    #[doc(alias = "record_function")]
    pub fn span(&self, name: impl Into<String>) -> Span {
        self.runtime().ledger().span(Activity::Compute(name.into()))
    }

    /// Starts timing a copy of `bytes` between host and device that your own code makes. The time until the [`Span`] is
    /// dropped counts as a transfer in this rank's stats and trace.
    pub fn transfer(&self, direction: TransferDirection, bytes: usize) -> Span {
        self.runtime().ledger().span(Activity::Transfer(direction, bytes))
    }
}
