//! One rank's membership of a job.

mod clock;
mod equipment;
mod launchers;
#[cfg(feature = "mpi")]
mod mpi;
mod placement;
mod run;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use placement::Plan;
use rankwise_actors::rank::{Carrier, Equipment, Limits, Rank};
use rankwise_actors::stats::{Ledger, Retention};
use rankwise_engine::library::Loaded;
use rankwise_engine::machine::Machine;
use rankwise_engine::sim::Node;
use rankwise_engine::transport::{Fabric, mesh, threads};
use rankwise_engine::wait;
pub(crate) use run::rank_thread;
pub use run::run;

use crate::config::{Launcher, StatsConfig, refuse};
use crate::membership::become_member;
use crate::{Config, Departure, Device, Group, Pending, Result, Route};

/// One rank of a job. It runs its own actors on its own threads, and can be cloned and used from
/// any thread or async runtime.
///
/// The rank shuts down when [`shutdown`](Self::shutdown) is called, or when its last `Session` and
/// [`Group`] are dropped.
///
/// ```
/// use rankwise::{Config, ReduceOp, Session};
///
/// // Calls are queued as they are made, so one thread can drive both ranks.
/// let sessions = Session::start_all(&Config::with_ranks(2))?;
/// let call = |session: &Session| session.world().all_reduce(vec![1_u32], ReduceOp::Sum);
/// for sum in Vec::from_iter(sessions.iter().map(call)) {
///     assert_eq!(sum.wait()?, [2]);
/// }
/// # Ok::<_, rankwise::Error>(())
/// ```
#[derive(Clone)]
pub struct Session {
    world: Group,
    /// That of the view in which this rank became a member.
    epoch: u64,
    origin: Arc<Origin>,
}

/// What a session was started from, so that it can start again.
struct Origin {
    config: Arc<Config>,
    machine: Machine,
    started: Duration,
    launcher: Option<Launcher>,
    plan: Plan,
}

impl Session {
    /// Starts this process's one rank, and blocks until the job's other processes have joined. With `cluster.join`,
    /// it blocks until the members of a running job have [admitted](crate::membership) it.
    ///
    /// Without a launcher, `cluster.world_size` must be 1. Use [`start_all`](Self::start_all) or
    /// [`run`] for code that should also work with ranks as threads.
    pub fn start(config: &Config) -> Result<Self> {
        Self::only(Self::start_all(config)?)
    }

    /// The async form of [`start`](Self::start), for any runtime. Dropping it gives up, and frees its ports.
    pub async fn start_async(config: &Config) -> Result<Self> {
        Self::only(Self::start_all_async(config).await?)
    }

    fn only(mut sessions: Vec<Self>) -> Result<Self> {
        sessions.pop().filter(|_| sessions.is_empty()).ok_or_else(|| {
            let problem = "several ranks need a launcher such as `rankwise run`, \
                           or `Session::start_all` to run them as threads";
            refuse("cluster.world_size", problem)
        })
    }

    /// Starts all ranks of this process: the one that a launcher has made it, or else
    /// `cluster.world_size` ranks in memory.
    pub fn start_all(config: &Config) -> Result<Vec<Self>> {
        config.validate()?;
        wait::may_block()?;
        wait::block_on(Self::start_all_async(config), Duration::ZERO)
    }

    /// The async form of [`start_all`](Self::start_all). Loading a library and starting MPI still block.
    pub async fn start_all_async(config: &Config) -> Result<Vec<Self>> {
        config.validate()?;
        equipment::probe(config)?;
        let (launcher, plan, started) = match config.cluster.backend {
            _ if !config.cluster.join.is_empty() => (None, placement::joiner(config)?, None),
            #[cfg(feature = "mpi")]
            crate::CommunicationBackend::MPI => {
                mpi::plan(config).map(|(launcher, plan, mpi)| (launcher, plan, Some(mpi)))?
            }
            _ => placement::plan(config).map(|(launcher, plan)| (launcher, plan, None))?,
        };
        let (config, machine) = (Arc::new(config.clone()), Machine::Real);
        let origin = Origin { config, started: machine.now(), machine, launcher, plan };
        Self::connect(Arc::new(origin), None, started).await
    }

    /// Starts the rank of a simulated process. The settings have been checked.
    pub(crate) async fn simulated(config: Arc<Config>, node: Node) -> Result<Self> {
        let (number, machine) = (node.number(), Machine::Simulated(node));
        let plan = placement::simulated(&config.cluster, number, machine.clone());
        let origin = Origin { config, started: Duration::ZERO, machine, launcher: None, plan };
        Self::connect(Arc::new(origin), None, None).await?.pop().ok_or(crate::Error::Closed)
    }

    /// Whether a launcher or `cluster.rank` makes this process one rank of a job. It starts nothing.
    pub fn is_launched(config: &Config) -> Result<bool> {
        let variables = launchers::Variables::PROCESS;
        Ok(launchers::detect(&variables, &config.cluster)?.is_some()
            || config.cluster.rank.is_some())
    }

    /// A rank that joins again goes on with its `earlier` stats.
    async fn connect(
        origin: Arc<Origin>,
        earlier: Option<Arc<Ledger>>,
        mut started: Option<Loaded>,
    ) -> Result<Vec<Self>> {
        let Origin { config, plan, machine, .. } = &*origin;
        let StatsConfig { recent_calls, trace_events, failure_dir } = config.stats.clone();
        let retention = Retention { recent_calls, trace_events, failure_dir };
        let equip = |fabric: &Fabric, board| {
            let new = || Ledger::new(fabric.rank, machine.clone(), retention.clone());
            let ledger = earlier.clone().unwrap_or_else(new);
            match machine {
                Machine::Real => equipment::equip(config, fabric, ledger, board, started.take()),
                Machine::Simulated(_) => {
                    Ok(Equipment { ledger, backend: None, second_backend: None, device: None })
                }
            }
        };
        let limits = Limits {
            max_queued_bytes: config.collective.max_queued_bytes,
            shutdown_grace: config.cluster.shutdown_timeout,
            heartbeat_timeout: config.cluster.heartbeat_timeout,
        };
        let mut plan = plan.clone();
        if let Plan::Mesh(ranks) = &mut plan {
            ranks.iter_mut().for_each(|rank| rank.is_rejoining = earlier.is_some());
        }
        let ranks = Rank::start_all(machine.clone(), limits, equip, async || match plan {
            Plan::InMemory(ranks) => Ok(threads::endpoints(ranks)),
            Plan::Mesh(ranks) => try_join_all(ranks.into_iter().map(mesh::endpoint)).await,
        })
        .await?;
        let mut sessions = Vec::new();
        for rank in ranks {
            let invitation = rank.fabric().invitation.clone();
            let (mut world, mut epoch) = (Group::world(Arc::new(rank), config.clone()), 0);
            if let Some(invitation) = invitation {
                epoch = invitation.epoch;
                world = become_member(&world, invitation).await?;
            }
            sessions.push(Self { world, epoch, origin: origin.clone() });
        }
        Ok(sessions)
    }

    /// Closes this session, and forms the job again at its full size with the same ranks.
    ///
    /// When a rank is lost, each survivor calls this, and a new process that takes the lost rank's
    /// number calls [`start`](Self::start). That may be rank 0 too. It blocks until all are there,
    /// for at most `cluster.join_timeout`, and may be called again if that passes. The old groups
    /// stay failed.
    pub fn rejoin(&self) -> Result<Self> {
        self.runtime().waiting().may_block()?;
        if self.world.library() == Some(Route::Mpi) {
            let reason = "MPI cannot take in a new process; restart the job";
            return Err(rankwise_engine::error::refused(self.rank(), "a rejoin", reason));
        }
        if self.epoch > 0 {
            let reason = "this rank has joined a running job; start a new session";
            return Err(rankwise_engine::error::refused(self.rank(), "a rejoin", reason));
        }
        let is_one_rank = matches!(&self.origin.plan, Plan::Mesh(ranks) if ranks.len() == 1);
        if !is_one_rank && self.world_size() > 1 {
            let reason = "only ranks that are processes can come back";
            return Err(rankwise_engine::error::refused(self.rank(), "a rejoin", reason));
        }
        self.abort("it is waiting for the job to form again");
        // It is closed already if this is a second try.
        let _ = self.shutdown().wait();
        let joined =
            Self::connect(self.origin.clone(), Some(self.runtime().ledger().clone()), None);
        wait::block_on(joined, Duration::ZERO)?.pop().ok_or(crate::Error::Closed)
    }

    /// The launcher that gave this process its rank, if one did.
    pub fn launcher(&self) -> Option<Launcher> {
        self.origin.launcher
    }

    /// What carries the data between this rank and `peer`, if that is another rank of the job.
    pub fn route_to(&self, peer: usize) -> Option<Route> {
        let is_peer = peer != self.rank() && peer < self.runtime().fabric().known_ranks();
        is_peer.then(|| self.runtime().route(Carrier::Session, peer))
    }

    /// This rank's device, as `cluster.device` chooses it. Its transfers count in this rank's stats.
    pub fn device(&self) -> Result<Device> {
        if self.origin.machine.is_simulated() {
            let reason = "a device has a thread of its own, which the simulator cannot run";
            return Err(rankwise_engine::error::refused(self.rank(), "a device", reason));
        }
        self.runtime().device()
    }

    /// The fast paths that this job does without, each with the reason.
    pub fn fallbacks(&self) -> &[String] {
        &self.runtime().fabric().fallbacks
    }

    /// Allocates `len` zeros that the other ranks of this machine read in place, which spares a large call a copy.
    /// Each rank may choose freely between these and other buffers. Where no other process can read this one's
    /// memory, they are ordinary memory.
    ///
    /// Allocating is slow, so keep the buffer for many calls. A forked child shares it, and must not touch it.
    ///
    /// ```
    /// use rankwise::{Config, ReduceOp};
    ///
    /// rankwise::run(&Config::with_ranks(2), |session| {
    ///     let mut values = session.shared_buffer::<f32>(1 << 20)?;
    ///     values.fill(1.0);
    ///     session.world().blocking().all_reduce(&mut values, ReduceOp::Sum)?;
    ///     assert_eq!(values[0], 2.0);
    ///     Ok::<_, rankwise::Error>(())
    /// })?;
    /// # Ok::<_, rankwise::Error>(())
    /// ```
    pub fn shared_buffer<T: crate::Element>(&self, len: usize) -> Result<crate::OwnedSlice<T>> {
        self.runtime().waiting().check_process()?;
        self.runtime().fabric().shared_zeros(len)
    }

    /// The number of the job's ranks that are on this machine.
    pub fn local_ranks(&self) -> usize {
        self.runtime().fabric().local_ranks
    }

    /// This rank's place among those, from 0.
    pub fn local_rank(&self) -> usize {
        self.runtime().fabric().local_rank
    }

    /// This rank's number, from 0. One that joins a running job gets the next that no process has had.
    pub fn rank(&self) -> usize {
        self.world.job_rank()
    }

    /// The number of ranks in the job when this one started.
    pub fn world_size(&self) -> usize {
        self.world.size()
    }

    /// This rank's share of its machine's cores, at least 1.
    pub fn cores(&self) -> usize {
        self.runtime().fabric().cores
    }

    /// The group of all ranks that were in the job when this one started.
    pub fn world(&self) -> &Group {
        &self.world
    }

    /// Makes a group of `ranks`, numbered in that order. Only its members call this, and they need
    /// not wait for each other. Each call makes a new group, so this also replaces one that failed.
    pub fn group(&self, ranks: &[usize]) -> Result<Group> {
        self.world.of_job_ranks(ranks, Carrier::Session)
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

    /// Fails all of this rank's groups on all their members, with an error that gives `reason`.
    pub fn abort(&self, reason: impl fmt::Display) {
        self.runtime().abort(Departure::Aborted(reason.to_string()));
    }

    /// Takes no more calls, gives queued ones `cluster.shutdown_timeout` to finish, and leaves the
    /// job. It does not wait for other ranks to shut down.
    pub fn shutdown(&self) -> Pending<()> {
        self.runtime().shutdown()
    }

    pub(crate) fn epoch(&self) -> u64 {
        self.epoch
    }

    /// A number that all ranks of this job have, and no other job.
    #[cfg(feature = "train")]
    pub(crate) fn job(&self) -> u64 {
        let of_threads =
            || rankwise_engine::call::digest(&(std::process::id(), self.origin.started));
        self.runtime().fabric().joiners.as_ref().map_or_else(of_threads, |joiners| joiners.job())
    }

    pub(crate) fn config(&self) -> &Config {
        &self.origin.config
    }

    pub(crate) fn runtime(&self) -> &Rank {
        self.world.runtime()
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Session(rank {} of {})", self.rank(), self.world_size())
    }
}
