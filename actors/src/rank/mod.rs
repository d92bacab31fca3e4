//! Starting, using and stopping one rank.

mod actor;
mod heartbeats;
mod liveness;
pub mod protocol;
mod recovery;
pub mod regroup;

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use actix::{Actor, Addr, AsyncContext};
pub(crate) use actor::{RankActor, RankMessage};
use futures_util::FutureExt;
use rankwise_engine::clock::{Clock, SystemClock};
use rankwise_engine::error::{self, Departure};
use rankwise_engine::pending::{Pending, Promise};
use rankwise_engine::transport::{Endpoint, Fabric};
use rankwise_engine::{Result, host, wait};

pub use recovery::RegroupRequest;

use crate::stats::{Stats, StatsActor, StatsMessage};
use crate::worker::Worker;

/// The limits that a rank's configuration sets.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most bytes that may be queued on one group.
    pub max_queued_bytes: usize,
    /// How long queued calls may go on once the rank is shut down.
    pub shutdown_grace: Duration,
    /// How long a rank may be silent before it counts as lost.
    pub heartbeat_timeout: Duration,
}

/// What a rank's groups need of it.
#[derive(Clone)]
pub(crate) struct Services {
    pub(crate) fabric: Arc<Fabric>,
    pub(crate) clock: Arc<dyn Clock>,
    pub(crate) heartbeat_timeout: Duration,
    pub(crate) rank: Addr<RankActor>,
    pub(crate) stats: Addr<StatsActor>,
}

/// One running rank. Dropping it shuts it down.
pub struct Rank {
    pub(crate) services: Services,
    pub(crate) limits: Limits,
    /// How long a blocking caller polls for its answer.
    pub(crate) caller_spin: Duration,
    pub(crate) arbiter: Arc<Worker>,
    control_thread: Arc<Worker>,
    is_closing: AtomicBool,
}

impl Rank {
    /// Starts a rank for each endpoint that `connect` makes on the control thread.
    pub fn start_all<F>(
        limits: Limits,
        connect: impl FnOnce() -> F + Send + 'static,
    ) -> Result<Vec<Self>>
    where
        F: Future<Output = Result<Vec<Endpoint>>> + 'static,
    {
        wait::may_block()?;
        let control_thread = Arc::new(Worker::start("rankwise-ctl".to_owned())?);
        let (promise, started) = Promise::new(Duration::ZERO);
        control_thread.arbiter().spawn_fn(move || {
            actix::spawn(async move {
                promise.resolve(connect().await.map(|all| start_actors(all, limits)))
            });
        });
        let start = |services: Services| {
            let Fabric { rank, cores, spin, .. } = *services.fabric;
            Ok(Self {
                // A caller that shares its core with the arbiter would only hold that up.
                caller_spin: if cores.min(host::cores()) > 1 { spin } else { Duration::ZERO },
                arbiter: Arc::new(Worker::start(format!("rankwise-{rank}"))?),
                control_thread: control_thread.clone(),
                is_closing: AtomicBool::new(false),
                services,
                limits,
            })
        };
        started.wait()?.into_iter().map(start).collect()
    }

    /// This rank's place in the job, and how it reaches the others.
    pub fn fabric(&self) -> &Fabric {
        &self.services.fabric
    }

    /// A reply channel whose blocking wait suits this rank.
    pub fn promise<T>(&self) -> (Promise<T>, Pending<T>) {
        Promise::new(self.caller_spin)
    }

    /// Runs the future that `task` makes on this rank's arbiter. If it panics, the rank aborts.
    pub fn spawn<F>(&self, task: impl FnOnce() -> F + Send + 'static) -> Pending<F::Output>
    where
        F: Future<Output: Send> + 'static,
    {
        let (promise, pending) = Promise::new(Duration::ZERO);
        let (rank, actor) = (self.fabric().rank, self.services.rank.clone());
        self.arbiter.arbiter().spawn_fn(move || {
            actix::spawn(async move {
                let outcome = AssertUnwindSafe(async { task().await }).catch_unwind().await;
                promise.resolve(outcome.map_err(|panic| {
                    let cause = Departure::from_panic(&*panic);
                    actor.do_send(RankMessage::Abort(cause.clone()));
                    error::rank_lost(rank, cause)
                }));
            });
        });
        pending
    }

    /// Fails all of this rank's groups, on all their members.
    pub fn abort(&self, cause: Departure) {
        self.services.rank.do_send(RankMessage::Abort(cause));
    }

    /// What this rank has done so far.
    pub fn stats(&self) -> Pending<Stats> {
        let (reply, pending) = self.promise();
        self.services.stats.do_send(StatsMessage::Snapshot { rank: self.fabric().rank, reply });
        pending
    }

    /// Whether the rank has been told to shut down.
    pub(crate) fn is_closing(&self) -> bool {
        self.is_closing.load(Ordering::Acquire)
    }

    /// Lets queued calls finish within the grace, then closes all groups and links. Once the rank
    /// is closed, this gives [`Error::Closed`](rankwise_engine::Error::Closed).
    pub fn shutdown(&self) -> Pending<()> {
        self.is_closing.store(true, Ordering::Release);
        let (done, pending) = Promise::new(Duration::ZERO);
        let threads = vec![self.arbiter.clone(), self.control_thread.clone()];
        let grace = self.limits.shutdown_grace;
        self.services.rank.do_send(RankMessage::Shutdown { grace, threads, done });
        pending
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.abort(Departure::Panicked("its session was dropped by a panic".to_owned()));
        }
        // On an arbiter this does not wait, and the rank actor ends the threads when it is done.
        let _ = self.shutdown().wait();
    }
}

fn start_actors(
    endpoints: Vec<Endpoint>,
    Limits { heartbeat_timeout, .. }: Limits,
) -> Vec<Services> {
    let stats = StatsActor::default().start();
    let clock: Arc<dyn Clock> = Arc::new(SystemClock);
    let start = |Endpoint { fabric, control, events }| {
        let rank = RankActor::create(|context| {
            context.add_stream(events);
            RankActor::new(fabric.clone(), control, clock.clone(), heartbeat_timeout)
        });
        Services { fabric, clock: clock.clone(), heartbeat_timeout, rank, stats: stats.clone() }
    };
    endpoints.into_iter().map(start).collect()
}
