//! One rank's membership of a job.

mod launcher;
mod run;

use std::fmt;
use std::sync::Arc;

use rankwise_actors::rank::{Limits, Rank};
use rankwise_engine::error;
use rankwise_engine::transport::{processes, threads};
pub use run::run;

use crate::{CommunicationBackend, Config, Departure, Group, Pending, Result, Stats};

/// Each is a thread with a runtime, and every pair may need a link.
const MAX_THREAD_RANKS: usize = 1024;

/// One rank of a job. It runs its own actors on its own threads, and can be cloned and used from
/// any thread or async runtime.
///
/// The rank shuts down when [`shutdown`](Self::shutdown) is called, or when its last `Session` and
/// [`Group`] are dropped.
#[derive(Clone)]
pub struct Session {
    world: Group,
}

impl Session {
    /// Starts this process's one rank, and blocks until the job's other processes have joined.
    ///
    /// Without a launcher, `cluster.world_size` must be 1. Use [`start_all`](Self::start_all) or
    /// [`run`] for code that should also work with ranks as threads.
    pub fn start(config: &Config) -> Result<Self> {
        let mut sessions = Self::start_all(config)?;
        sessions.pop().filter(|_| sessions.is_empty()).ok_or_else(|| {
            let problem = "several ranks need a launcher such as `rankwise run`, \
                           or `Session::start_all` to run them as threads";
            error::config("cluster.world_size", "the settings", problem)
        })
    }

    /// Starts all ranks of this process: the one that a launcher has made it, or else
    /// `cluster.world_size` ranks in memory.
    pub fn start_all(config: &Config) -> Result<Vec<Self>> {
        config.validate()?;
        let cluster = &config.cluster;
        let refuse = |key, problem| Err(error::config(key, "the settings", problem));
        if cluster.backend != CommunicationBackend::InMemory {
            let problem =
                format!("{:?} is not available in this version; use in-memory", cluster.backend);
            return refuse("cluster.backend", problem);
        }
        let limits = Limits {
            max_queued_bytes: config.collective.max_queued_bytes,
            shutdown_grace: cluster.shutdown_timeout,
        };
        let ranks = match (launcher::placement(cluster)?, cluster.world_size) {
            (Some(place), _) => {
                Rank::start_all(limits, async || Ok(vec![processes::endpoint(place).await?]))?
            }
            (None, size @ ..=MAX_THREAD_RANKS) => {
                Rank::start_all(limits, async move || Ok(threads::endpoints(size)))?
            }
            (None, size) => {
                let problem =
                    format!("at most {MAX_THREAD_RANKS} ranks can be threads, not {size}");
                return refuse("cluster.world_size", problem);
            }
        };
        Ok(ranks
            .into_iter()
            .map(|rank| Self { world: Group::world(Arc::new(rank), config) })
            .collect())
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.world.rank()
    }

    /// The number of ranks in the job.
    pub fn world_size(&self) -> usize {
        self.world.size()
    }

    /// This rank's share of its machine's cores, at least 1.
    pub fn cores(&self) -> usize {
        self.runtime().fabric().cores
    }

    /// The group of all ranks.
    pub fn world(&self) -> &Group {
        &self.world
    }

    /// Makes a group of `ranks`, numbered in that order. Only its members call this, and they need
    /// not wait for each other. Each call makes a new group, so this also replaces one that failed.
    pub fn group(&self, ranks: &[usize]) -> Result<Group> {
        self.world.of_job_ranks(ranks)
    }

    /// Runs the future that `task` makes on this rank's own arbiter, where calls have the lowest
    /// latency. The future need not be `Send`, but it must not block or compute for long: this
    /// rank's calls stand still meanwhile. If it panics, the rank aborts.
    pub fn spawn<F>(&self, task: impl FnOnce() -> F + Send + 'static) -> Pending<F::Output>
    where
        F: Future<Output: Send> + 'static,
    {
        self.runtime().spawn(task)
    }

    /// What this rank has done so far. It answers even while a group is stuck.
    pub fn stats(&self) -> Pending<Stats> {
        self.runtime().stats()
    }

    /// Fails all of this rank's groups on all their members, with an error that gives `reason`.
    pub fn abort(&self, reason: impl fmt::Display) {
        self.runtime().abort(Departure::Aborted(reason.to_string()));
    }

    /// Takes no more calls, gives queued ones `cluster.shutdown_timeout` to finish, and leaves the
    /// job. It does not wait for other ranks to shut down.
    pub fn shutdown(&self) -> Pending<()> {
        self.runtime().shutdown()
    }

    fn runtime(&self) -> &Rank {
        self.world.runtime()
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Session(rank {} of {})", self.rank(), self.world_size())
    }
}
