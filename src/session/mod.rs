//! One rank's membership of a job.

mod clock;
mod equipment;
mod joining;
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
use rankwise_actors::rank::{Carrier, Limits, Rank, Resources};
use rankwise_actors::stats::{Ledger, Retention};
use rankwise_engine::library::Loaded;
use rankwise_engine::machine::Machine;
use rankwise_engine::sim::Node;
use rankwise_engine::transport::{Fabric, mesh, threads};
use rankwise_engine::wait;
pub(crate) use run::rank_thread;
pub use run::run;

use crate::config::{Launcher, StatsConfig, refuse};
use crate::{Config, Departure, Device, Group, Pending, Result, Route};

/// One rank of a job: what `dist.init_process_group` sets up in PyTorch, but as a value and not as global state. It
/// runs its own threads, and can be cloned and used from any thread or async runtime.
///
/// The rank shuts down when [`shutdown`](Self::shutdown) is called, or when its last `Session` and [`Group`] are
/// dropped.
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
    /// Starts this process's one rank, like `dist.init_process_group`, and blocks until the job's other processes have
    /// joined. With `cluster.join`, it blocks until the members of a running job have [admitted](crate::membership) it.
    ///
    /// It fails if a setting is invalid, if the back end or the device is not available, or if the job has not formed
    /// within `cluster.join_timeout`. Without a launcher or `cluster.rank`, `cluster.world_size` must be 1: use
    /// [`start_all`](Self::start_all) or [`run`] for code that should also work with ranks as threads.
    #[doc(alias = "init_process_group")]
    pub fn start(config: &Config) -> Result<Self> {
        Self::only(Self::start_all(config)?)
    }

    /// Starts this process's one rank without blocking: the async form of [`start`](Self::start), for any runtime.
    /// Dropping the future gives up and frees its ports.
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

    /// Starts all ranks of this process, and returns their sessions in rank order. Under a launcher that is one rank,
    /// and otherwise `cluster.world_size` ranks. It blocks until the job has formed, and fails if a setting is invalid,
    /// the back end or the device is not available, or `cluster.join_timeout` passes.
    pub fn start_all(config: &Config) -> Result<Vec<Self>> {
        config.validate()?;
        wait::may_block()?;
        wait::block_on(Self::start_all_async(config), Duration::ZERO)
    }

    /// Starts all ranks of this process: the async form of [`start_all`](Self::start_all). Loading a back end's library
    /// and initializing MPI still block the thread.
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

    /// Returns whether a launcher, such as `torchrun`, or `cluster.rank` makes this process one rank of a job. It
    /// starts nothing, and fails if the launcher's environment variables are invalid.
    #[doc(alias = "is_torchelastic_launched")]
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
        let equip = |fabric: &Fabric, store| {
            let new = || Ledger::new(fabric.rank, machine.clone(), retention.clone());
            let ledger = earlier.clone().unwrap_or_else(new);
            match machine {
                Machine::Real => equipment::equip(config, fabric, ledger, store, started.take()),
                Machine::Simulated(_) => {
                    Ok(Resources { ledger, backend: None, second_backend: None, device: None })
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
                world = joining::become_member(&world, invitation).await?;
            }
            sessions.push(Self { world, epoch, origin: origin.clone() });
        }
        Ok(sessions)
    }

    /// Closes this session, and returns a new one once the job has formed again at its full size, with the same rank
    /// numbers. The old groups stay failed.
    ///
    /// When a rank is lost, each survivor calls this, and a new process that takes the lost rank's number, which may be
    /// 0, calls [`start`](Self::start). It blocks until all are there, fails after `cluster.join_timeout`, and may then
    /// be called again. It is refused on the MPI back end, for ranks that are threads of one process, and for a rank
    /// that joined a running job.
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

    /// Returns the launcher that gave this process its rank, or `None` if there was none.
    pub fn launcher(&self) -> Option<Launcher> {
        self.origin.launcher
    }

    /// Returns the transport or library that carries data between this rank and the global rank `peer`. It is `None` if
    /// `peer` is this rank or is not a rank of the job.
    pub fn route_to(&self, peer: usize) -> Option<Route> {
        let is_peer = peer != self.rank() && peer < self.runtime().fabric().known_ranks();
        is_peer.then(|| self.runtime().route(Carrier::Session, peer))
    }

    /// Returns the device that `cluster.device` chooses for this rank: a GPU, or else the host. Copies to and from it
    /// count in this rank's stats. It fails in a simulation.
    pub fn device(&self) -> Result<Device> {
        if self.origin.machine.is_simulated() {
            let reason = "a device has a thread of its own, which the simulator cannot run";
            return Err(rankwise_engine::error::refused(self.rank(), "a device", reason));
        }
        self.runtime().device()
    }

    /// Returns a message for each fast path, such as shared memory, that this job cannot use, with the reason.
    pub fn fallbacks(&self) -> &[String] {
        &self.runtime().fabric().fallbacks
    }

    /// Allocates a buffer of `len` zeros in shared memory, which the other ranks on this machine read in place, so a
    /// large call saves a copy. Each rank may choose freely between such buffers and others. Where no other process can
    /// read this one's memory, it is ordinary memory.
    ///
    /// Allocating is slow, so keep the buffer for many calls. It fails if there is not enough memory. A forked child
    /// shares the buffer, and must not touch it.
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

    /// Returns the number of the job's ranks on this machine, like `torchrun`'s `LOCAL_WORLD_SIZE`.
    #[doc(alias = "LOCAL_WORLD_SIZE")]
    pub fn local_ranks(&self) -> usize {
        self.runtime().fabric().local_ranks
    }

    /// Returns this rank's index among the job's ranks on this machine, from 0, like `torchrun`'s `LOCAL_RANK`.
    #[doc(alias = "get_node_local_rank")]
    pub fn local_rank(&self) -> usize {
        self.runtime().fabric().local_rank
    }

    /// Returns this rank's global rank, from 0, like `dist.get_rank()`. A rank that joins a running job gets the next
    /// number that no process has had, which need not be below the world size.
    #[doc(alias = "get_rank")]
    pub fn rank(&self) -> usize {
        self.world.job_rank()
    }

    /// Returns the number of ranks that the job had when this session started, like `dist.get_world_size()`. It does
    /// not change when ranks join or leave.
    #[doc(alias = "get_world_size")]
    pub fn world_size(&self) -> usize {
        self.world.size()
    }

    /// Returns this rank's share of its machine's CPU cores, which is at least 1.
    pub fn cores(&self) -> usize {
        self.runtime().fabric().cores
    }

    /// Returns the group of all ranks that were in the job when this session started, like `dist.group.WORLD`.
    pub fn world(&self) -> &Group {
        &self.world
    }

    /// Makes a group of the global `ranks`, numbered in that order, like `dist.new_group`. Only its members call this,
    /// and it does not wait for them. Each call makes a new group, so this also replaces one that has failed.
    ///
    /// It fails if a rank is not in the job or is listed twice, or if this rank is not listed.
    #[doc(alias = "new_group")]
    pub fn group(&self, ranks: &[usize]) -> Result<Group> {
        self.world.of_job_ranks(ranks, Carrier::Session)
    }

    /// Runs the future that `task` makes on this rank's own event-loop thread, its *arbiter*, where calls have the
    /// lowest latency. The future need not be `Send`, but it must not block or compute for long, since this rank's
    /// calls make no progress meanwhile. If it panics, the rank aborts.
    pub fn spawn<F>(&self, task: impl FnOnce() -> F + Send + 'static) -> Pending<F::Output>
    where
        F: Future<Output: Send> + 'static,
    {
        self.runtime().spawn(task)
    }

    /// Fails all of this rank's groups on all their members. Their calls get [`RankLost`](crate::Error::RankLost),
    /// which names this rank and gives `reason`.
    pub fn abort(&self, reason: impl fmt::Display) {
        self.runtime().abort(Departure::Aborted(reason.to_string()));
    }

    /// Shuts this rank down, like `dist.destroy_process_group`: it refuses new calls, gives queued ones
    /// `cluster.shutdown_timeout` to finish, and leaves the job. It does not wait for other ranks to shut down, and
    /// gives [`Closed`](crate::Error::Closed) if the rank is closed already.
    #[doc(alias = "destroy_process_group")]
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
