//! A simulated cluster, for testing a distributed program and its failures in an ordinary test.
//!
//! The ranks run the actors, schedules, handshake and failure detector that they run over TCP, and
//! reduce real values. Only the clock, the network and the order of tasks are simulated, and those
//! follow from a seed. `docs/simulation.md` describes the model and its limits.
//!
//! ```
//! use rankwise::sim::{Fault, Simulation};
//! use rankwise::{ReduceOp, Regroup};
//!
//! let simulation = Simulation::new(4, 7).fault(Fault::crash(2).at_call(0));
//! let report = simulation.run(async |session| {
//!     let mut group = session.world().clone();
//!     loop {
//!         match group.all_reduce(vec![1_u32], ReduceOp::Sum).await {
//!             Ok(count) => return count[0],
//!             Err(_) => group = group.regroup(Regroup::default()).await.unwrap().group,
//!         }
//!     }
//! })?;
//! assert_eq!(Vec::from_iter(report.results()), [(0, &3), (1, &3), (3, &3)]);
//! # Ok::<_, rankwise::Error>(())
//! ```

mod cluster;
mod report;
mod runner;

#[cfg(feature = "train")]
pub(crate) use cluster::topology;
use std::time::Duration;

use futures_util::FutureExt;
use rankwise_engine::error;
use rankwise_engine::sim::thread::Thread;
pub use rankwise_engine::sim::{Fault, FaultKind, Fired};
pub use report::{Outcome, Report};

use crate::config::refuse;
use crate::session::rank_thread;
use crate::{CollectiveCommunication, Config, Result, Session};

/// Every rank holds a list of all, so memory grows with the square of this.
const MAX_RANKS: usize = 2048;
/// An estimate plays every message, and those grow with the bytes.
const MAX_ESTIMATED_BYTES: usize = 64 << 30;

/// A simulated cluster with its faults and a seed, on which a test can run a distributed program. Each run starts
/// afresh, and the same seed and program give the same run.
///
/// ```
/// use std::time::Duration;
///
/// let simulation = rankwise::sim::Simulation::new(3, 7);
/// let run = || {
///     simulation.run_blocking(|session| {
///         session.charge(Duration::from_secs(session.rank() as u64)).wait()?;
///         session.world().blocking().barrier()
///     })
/// };
/// let report = run()?;
/// assert_eq!(report.time.as_secs(), 2); // All wait for the slowest, in virtual time.
/// assert_eq!(report.digest, run()?.digest);
/// # Ok::<_, rankwise::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Simulation {
    config: Config,
}

impl Simulation {
    /// Makes a simulation of `ranks` ranks with the default settings and no faults. The `seed` decides everything that
    /// is random in a run.
    pub fn new(ranks: usize, seed: u64) -> Self {
        Self::from_config(&Config::with_ranks(ranks)).seed(seed)
    }

    /// Makes a simulation of `cluster.world_size` ranks with the settings of `config`, on the cluster that its `[sim]`
    /// section describes. Every link is simulated TCP, whatever the back end, the addresses and the launcher.
    pub fn from_config(config: &Config) -> Self {
        Self { config: config.clone() }
    }

    /// Sets the seed, `sim.seed`, which decides the order of tasks, the network's jitter and the random faults.
    pub fn seed(mut self, seed: u64) -> Self {
        self.config.sim.seed = seed;
        self
    }

    /// Adds a fault to inject in each run, as an entry of `sim.faults` does.
    pub fn fault(mut self, fault: Fault) -> Self {
        self.config.sim.faults.push(fault);
        self
    }

    /// Sets `sim.random_faults`: how many crashes, pauses, slowdowns and partitions are drawn from the seed.
    pub fn random_faults(mut self, count: usize) -> Self {
        self.config.sim.random_faults = count;
        self
    }

    /// Sets `sim.random_joins`: how many joins and restarts of processes are drawn from the seed.
    pub fn random_joins(mut self, count: usize) -> Self {
        self.config.sim.random_joins = count;
        self
    }

    /// Runs the async `body` on each simulated rank, and blocks until each has returned, crashed or been paused for
    /// good. A process that a fault starts runs `body` too, once the members have [admitted](crate::membership) it.
    ///
    /// `body` may await the calls of its session, and other ranks' tasks. It must not block, or await anything outside
    /// the simulation, such as tokio's timers: use [`Session::sleep`].
    ///
    /// # Errors
    /// It gives [`Error::Simulation`](crate::Error::Simulation), with the seed, if a rank panics, is woken from outside
    /// the simulation, or is still waiting at `sim.time_limit`. It gives [`Error::Config`](crate::Error::Config) if a
    /// setting or a fault is invalid.
    pub fn run<T: Send>(&self, body: impl AsyncFn(Session) -> T + Sync) -> Result<Report<T>> {
        let results = runner::Results::default();
        runner::run(&self.config, &results, |_, session, node| {
            let (body, results) = (&body, &results);
            Ok(async move { results.keep(&node, body(session).await) }.boxed_local())
        })
    }

    /// Runs a `body` that blocks, such as a training loop, on each simulated rank, and otherwise works and fails as
    /// [`run`](Self::run) does. Each rank gets a thread, and one thread runs at a time, until it waits for its session.
    /// Only that thread may block on the session, and it must not wait for another rank in any other way, such as on a
    /// lock or a channel.
    ///
    /// A crash unwinds the rank's thread from the call that it is in, so this needs `panic = "unwind"`. The destructors
    /// that then run must not panic, though their calls fail.
    pub fn run_blocking<T: Send>(&self, body: impl Fn(Session) -> T + Sync) -> Result<Report<T>> {
        if cfg!(not(panic = "unwind")) {
            return Err(error::system("simulate blocking ranks", "this build cannot unwind"));
        }
        let results = runner::Results::default();
        runner::run(&self.config, &results, |scope, session, node| {
            let (body, results, rank) = (&body, &results, session.rank());
            let thread = Thread::spawn(scope, rank_thread(rank), node.clone(), move || {
                results.keep(&node, body(session))
            });
            Ok(thread.map_err(|error| error::system("start a thread", error))?.boxed_local())
        })
    }

    /// Estimates how long this cluster takes to all-reduce `bytes` of `f32` values, with its connections already open
    /// and no faults. It simulates the real algorithm's messages by their sizes, and counts no time for arithmetic. It
    /// fails for invalid settings, for more than 64 GiB, and for `CollectiveCommunication::NCCL`.
    pub fn all_reduce_time(
        &self,
        bytes: usize,
        communication: CollectiveCommunication,
    ) -> Result<Duration> {
        let topology = cluster::topology(&self.config, self.config.cluster.world_size)?;
        if bytes > MAX_ESTIMATED_BYTES {
            return Err(error::refused(0, "an estimate", "it is for at most 64 GiB"));
        }
        let is_ring = match communication {
            CollectiveCommunication::AUTO => false,
            CollectiveCommunication::RING => true,
            CollectiveCommunication::NCCL => {
                return Err(refuse(
                    "collective.communication",
                    "NCCL's schedules cannot be simulated",
                ));
            }
        };
        let (seed, elements) = (self.config.sim.seed, bytes.div_ceil(size_of::<f32>()));
        Ok(rankwise_engine::sim::collective_time(
            topology,
            seed,
            crate::CallKind::AllReduce,
            elements,
            is_ring,
        ))
    }
}
