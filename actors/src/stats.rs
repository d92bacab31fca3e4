//! The stats actor, and the counters that it reads. Calls never send it a message.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use actix::{Actor, Context, Handler, Message};
use rankwise_engine::call::CallKind;
use rankwise_engine::pending::Promise;
use rankwise_engine::transport::GroupId;
use serde::{Deserialize, Serialize};

/// What one rank has done in calls of one kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CallStats {
    /// The calls that succeeded.
    pub calls: u64,
    /// The bytes of those calls' buffers.
    pub bytes: u64,
    /// The calls that were queued and then failed.
    pub failures: u64,
}

/// What one rank has done so far, in all its groups.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stats {
    /// The counts for each kind of call that has been made.
    pub calls: BTreeMap<CallKind, CallStats>,
    /// How many of its groups are open, the world included.
    pub open_groups: usize,
    /// How long its calls took in all, from being made to being answered.
    pub call_time: Duration,
}

/// One group's counts. Only its actor writes them.
#[derive(Default)]
pub(crate) struct Counters {
    /// Calls, bytes and failures.
    by_kind: [[AtomicU64; 3]; CallKind::ALL.len()],
    call_nanos: AtomicU64,
}

impl Counters {
    pub(crate) fn record(&self, kind: CallKind, bytes: usize, took: Duration, succeeded: bool) {
        // With one writer, a plain store does what a locked addition would.
        let add = |counter: &AtomicU64, amount: u64| {
            counter.store(counter.load(Ordering::Relaxed).wrapping_add(amount), Ordering::Relaxed);
        };
        let [calls, total_bytes, failures] = &self.by_kind[kind as usize];
        if succeeded {
            add(calls, 1);
            add(total_bytes, bytes as u64);
        } else {
            add(failures, 1);
        }
        add(&self.call_nanos, took.as_nanos() as u64);
    }

    fn add_to(&self, stats: &mut Stats) {
        for (&kind, counters) in CallKind::ALL.iter().zip(&self.by_kind) {
            let [calls, bytes, failures] = counters.each_ref().map(|c| c.load(Ordering::Relaxed));
            if calls + failures > 0 {
                let total = stats.calls.entry(kind).or_default();
                total.calls += calls;
                total.bytes += bytes;
                total.failures += failures;
            }
        }
        stats.call_time += Duration::from_nanos(self.call_nanos.load(Ordering::Relaxed));
    }
}

#[derive(Default)]
struct RankCounters {
    open: BTreeMap<GroupId, Arc<Counters>>,
    /// The sum over groups that are closed, so that they cost no memory.
    closed: Stats,
}

/// Holds the counters of every rank of this process.
#[derive(Default)]
pub struct StatsActor {
    ranks: BTreeMap<usize, RankCounters>,
}

impl Actor for StatsActor {
    type Context = Context<Self>;
}

pub(crate) enum StatsMessage {
    Opened { rank: usize, group: GroupId, counters: Arc<Counters> },
    Closed { rank: usize, group: GroupId },
    Snapshot { rank: usize, reply: Promise<Stats> },
}

impl Message for StatsMessage {
    type Result = ();
}

impl Handler<StatsMessage> for StatsActor {
    type Result = ();

    fn handle(&mut self, message: StatsMessage, _: &mut Context<Self>) {
        match message {
            StatsMessage::Opened { rank, group, counters } => {
                self.ranks.entry(rank).or_default().open.insert(group, counters);
            }
            StatsMessage::Closed { rank, group } => {
                let RankCounters { open, closed } = self.ranks.entry(rank).or_default();
                open.remove(&group).into_iter().for_each(|counters| counters.add_to(closed));
            }
            StatsMessage::Snapshot { rank, reply } => {
                let RankCounters { open, closed } = self.ranks.entry(rank).or_default();
                let mut stats = Stats { open_groups: open.len(), ..closed.clone() };
                open.values().for_each(|counters| counters.add_to(&mut stats));
                reply.resolve(Ok(stats));
            }
        }
    }
}
