//! Starting, using and stopping one rank.

mod actor;
mod carrier;
mod change;
mod heartbeats;
mod liveness;
pub(crate) mod overlay;
pub mod protocol;
mod recovery;
pub mod regroup;
mod relay;

use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use actix::{Actor, Addr, Context, Handler, Message};
pub(crate) use actor::{RankActor, RankMessage};
pub use carrier::Carrier;
pub use change::Change;
use futures_util::FutureExt;
use futures_util::future::select;
use rankwise_engine::device::Device;
use rankwise_engine::error::{self, Departure};
use rankwise_engine::library::{Backend, KeyValueStore};
use rankwise_engine::machine::Machine;
use rankwise_engine::pending::{Pending, Promise};
use rankwise_engine::transport::{Endpoint, Fabric, Patience, SPIN};
use rankwise_engine::wait::Waiting;
use rankwise_engine::{Result, host};
pub use recovery::RegroupRequest;

use crate::stats::{Answers, Ledger, Request, StatsActor, StatsMessage, Topic};
use crate::worker::{Worker, mailbox};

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
    pub(crate) machine: Machine,
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) backend: Option<Arc<Backend>>,
    pub(crate) second_backend: Option<Arc<Backend>>,
    pub(crate) heartbeat_timeout: Duration,
    pub(crate) rank: Addr<RankActor>,
    pub(crate) stats: Addr<StatsActor>,
}

/// What a rank has beside its links.
pub struct Resources {
    /// Where it counts its calls.
    pub ledger: Arc<Ledger>,
    /// The library that carries its data, if one does.
    pub backend: Option<Backend>,
    /// Another library, for the groups that ask for it.
    pub second_backend: Option<Backend>,
    /// Its device, if it has been given one.
    pub device: Option<Device>,
}

/// One running rank. Dropping it shuts it down.
pub struct Rank {
    pub(crate) services: Services,
    pub(crate) limits: Limits,
    waiting: Waiting,
    device: Option<Device>,
    pub(crate) arbiter: Arc<Worker>,
    control_thread: Arc<Worker>,
    is_closing: AtomicBool,
}

impl Rank {
    /// Starts a rank for each endpoint that `connect` makes on the control thread.
    pub async fn start_all<F>(
        machine: Machine,
        limits: Limits,
        mut equip: impl FnMut(&Fabric, Arc<KeyValueStore>) -> Result<Resources>,
        connect: impl FnOnce() -> F + Send + 'static,
    ) -> Result<Vec<Self>>
    where
        F: Future<Output = Result<Vec<Endpoint>>> + 'static,
    {
        let control_thread = Arc::new(Worker::start(&machine, "rankwise-ctl".to_owned())?);
        let (promise, connected) = Promise::new(Waiting::real(Duration::ZERO));
        control_thread.spawn(async || promise.resolve(connect().await));
        let endpoints = connected.await?;

        let ((stats, stats_mailbox), mut ranks) = (mailbox(), Vec::new());
        let Limits { heartbeat_timeout, .. } = limits;
        for Endpoint { fabric, control, events } in endpoints {
            let (Fabric { rank, cores, patience, .. }, (actor, mailbox)) = (&*fabric, mailbox());
            let arbiter = Arc::new(Worker::start(&machine, format!("rankwise-{rank}"))?);
            let waiting = match &machine {
                Machine::Simulated(node) => Waiting::Simulated(node.id()),
                Machine::Real if *patience == Patience::Spins && *cores.min(&host::cores()) > 1 => {
                    Waiting::real(SPIN)
                }
                // A caller that shares its core with the arbiter would only hold that up.
                Machine::Real => Waiting::real(Duration::ZERO),
            };
            let (store, posts) = KeyValueStore::new();
            let Resources { ledger, backend, second_backend, device } =
                equip(&fabric, store.clone())?;
            let (machine, stats, backend) = (machine.clone(), stats.clone(), backend.map(Arc::new));
            let services = Services {
                fabric,
                machine,
                ledger,
                backend,
                second_backend: second_backend.map(Arc::new),
                heartbeat_timeout,
                rank: actor,
                stats,
            };
            let own = services.clone();
            control_thread
                .start_actor(mailbox, || RankActor::new(own, control, store, (events, posts)));
            let (control_thread, is_closing) = (control_thread.clone(), AtomicBool::new(false));
            ranks.push(Self {
                services,
                limits,
                waiting,
                device,
                arbiter,
                control_thread,
                is_closing,
            });
        }
        let entry = |Self { services, .. }: &Self| {
            (services.fabric.rank, (services.ledger.clone(), services.rank.clone()))
        };
        let local = ranks.iter().map(entry).collect();
        control_thread
            .start_actor(stats_mailbox, move || StatsActor::new(machine, heartbeat_timeout, local));
        Ok(ranks)
    }

    /// What this rank runs on.
    pub fn machine(&self) -> &Machine {
        &self.services.machine
    }

    /// What this rank has done so far.
    pub fn ledger(&self) -> &Arc<Ledger> {
        &self.services.ledger
    }

    /// The number of its GPU, if it has one.
    pub fn gpu(&self) -> Option<usize> {
        self.device.as_ref()?.ordinal()
    }

    /// The device that it was given, or else the host.
    pub fn device(&self) -> Result<Device> {
        self.waiting.check_process()?;
        self.device
            .clone()
            .map_or_else(|| Device::host().map(|host| self.ledger().observe(host)), Ok)
    }

    /// How a thread blocks on this rank.
    #[inline]
    pub fn waiting(&self) -> Waiting {
        self.waiting
    }

    /// This rank's place in the job, and how it reaches the others.
    pub fn fabric(&self) -> &Fabric {
        &self.services.fabric
    }

    /// A reply channel whose blocking wait suits this rank.
    pub fn promise<T>(&self) -> (Promise<T>, Pending<T>) {
        Promise::new(self.waiting)
    }

    /// Runs the future that `task` makes on this rank's arbiter. If it panics, the rank aborts.
    pub fn spawn<F>(&self, task: impl FnOnce() -> F + Send + 'static) -> Pending<F::Output>
    where
        F: Future<Output: Send> + 'static,
    {
        let (promise, pending) = Promise::new(self.waiting.asleep());
        let (rank, actor) = (self.fabric().rank, self.services.rank.clone());
        let machine = self.machine().clone();
        let code = async move || {
            let outcome = AssertUnwindSafe(async { task().await }).catch_unwind().await;
            promise.resolve(outcome.map_err(|panic| {
                let cause = Departure::from_panic(&*panic);
                actor.do_send(RankMessage::Abort(cause.clone()));
                error::rank_lost(rank, cause)
            }));
        };
        self.arbiter.spawn(async move || match machine {
            Machine::Real => code().await,
            Machine::Simulated(node) => node.run_user_code(code(), true).await,
        });
        pending
    }

    /// In a simulation, blocks for as long as work of `seconds` takes this rank.
    pub fn charge(&self, seconds: f64) -> Result<()> {
        let Machine::Simulated(node) = self.machine() else { return Ok(()) };
        let time = Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
        self.sleep(node.compute_time(time), ()).wait()
    }

    /// Resolves after `time` on this rank's clock, once it has dropped `held`.
    pub fn sleep(&self, time: Duration, held: impl Send + 'static) -> Pending<()> {
        let (mut promise, pending) = Promise::new(self.waiting.asleep());
        let (machine, moment) = (self.machine().clone(), self.machine().after(time));
        self.control_thread.spawn(async move || {
            select(machine.sleep_until(moment), pin!(promise.abandoned())).await;
            drop(held);
            promise.resolve(Ok(()));
        });
        pending
    }

    /// Fails all of this rank's groups, on all their members.
    pub fn abort(&self, cause: Departure) {
        self.tell(&self.services.rank, RankMessage::Abort(cause));
    }

    /// A forked child sends nothing, since a thread that it lacks may hold the mailbox's lock.
    fn tell<M, A>(&self, actor: &Addr<A>, message: M)
    where
        M: Message<Result = ()> + Send + 'static,
        A: Actor<Context = Context<A>> + Handler<M>,
    {
        if self.waiting.check_process().is_ok() {
            actor.do_send(message);
        }
    }

    /// Asks this rank about `topic`, or all ranks, and reads the answers with `read`.
    pub fn survey<T: Send + 'static>(
        &self,
        topic: Topic,
        asks_all: bool,
        read: impl FnOnce(Answers) -> T + Send + 'static,
    ) -> Pending<T> {
        let (promise, pending) = Promise::new(self.waiting.asleep());
        let reply = Box::new(|answers| promise.resolve(Ok(read(answers))));
        let request = Request { rank: self.fabric().rank, topic, reply };
        match asks_all {
            true => self.tell(&self.services.rank, RankMessage::AskAll(request)),
            false => self.tell(&self.services.stats, StatsMessage::Own(request)),
        }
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
        let (done, pending) = Promise::new(self.waiting.asleep());
        let threads = vec![self.arbiter.clone(), self.control_thread.clone()];
        let grace = self.limits.shutdown_grace;
        self.tell(&self.services.rank, RankMessage::Shutdown { grace, threads, done });
        pending
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        if self.waiting.check_process().is_err() {
            // What these own is still the parent's.
            return std::mem::forget((self.services.clone(), self.device.clone()));
        }
        if std::thread::panicking() {
            self.abort(Departure::Panicked("its session was dropped by a panic".to_owned()));
        }
        // On an arbiter this does not wait, and the rank actor ends the threads when it is done.
        let _ = self.shutdown().wait();
    }
}
