//! One run of a simulation, from forming the job to the report.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Arc;
use std::thread::{self, Scope};
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use parking_lot::Mutex;
use rankwise_actors::stats::{Answers, Ledger, Topic};
use rankwise_engine::error::{self, Departure, Ranks};
use rankwise_engine::sim::{Executor, Halt, Node, Stop, World};
use rankwise_engine::wait;

use super::report::Seed;
use super::{Outcome, Report, cluster};
use crate::session::rank_thread;
use crate::stats::CallState;
use crate::{Config, Error, Result, Session};

/// An error shows this many faults, and as many calls.
const SHOWN: usize = 8;

/// What the ranks have returned.
pub(super) struct Results<T>(Mutex<BTreeMap<usize, T>>);

impl<T> Default for Results<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Results<T> {
    /// Code that does not wait again, or that catches the unwinding, returns after its crash.
    pub(super) fn keep(&self, node: &Node, result: T) {
        if !node.has_crashed() {
            self.0.lock().insert(node.number(), result);
        }
    }
}

/// `start` makes the task that runs one rank's code and keeps its result.
///
/// The executor has a thread of its own, which never blocks on a rank and is in no async runtime.
pub(super) fn run<'env, T: Send>(
    config: &'env Config,
    results: &'env Results<T>,
    start: impl for<'scope> Fn(
        &'scope Scope<'scope, 'env>,
        Session,
        Node,
    ) -> Result<LocalBoxFuture<'scope, ()>>
    + Send
    + 'env,
) -> Result<Report<T>> {
    let world = World::new(cluster::topology(config, cluster::processes(config))?, config.sim.seed);
    let log = tracing::dispatcher::get_default(Clone::clone);
    thread::scope(|scope| {
        let body = move || {
            let _log = tracing::dispatcher::set_default(&log);
            wait::mark_as_arbiter();
            let run = Run { config, world, ledgers: RefCell::default() };
            run.play(results, |session, node| start(scope, session, node))
        };
        let thread = rank_thread(0).name("rankwise-sim".to_owned()).spawn_scoped(scope, body);
        thread.map_err(|error| error::system("start a thread", error))?.join().map_err(|panic| {
            error::simulation(
                config.sim.seed,
                format!("a destructor {}", Departure::from_panic(&*panic)),
            )
        })?
    })
}

struct Run<'a> {
    config: &'a Config,
    world: Arc<World>,
    /// By process.
    ledgers: RefCell<BTreeMap<usize, Arc<Ledger>>>,
}

impl Run<'_> {
    fn play<'task, T>(
        self,
        results: &Results<T>,
        start: impl Fn(Session, Node) -> Result<LocalBoxFuture<'task, ()>>,
    ) -> Result<Report<T>> {
        let (Config { cluster, sim, .. }, randomness) =
            (self.config, cluster::randomness(self.config)?);
        let (world, shared_config) = (self.world.clone(), Arc::new(self.config.clone()));
        let (sessions, last_return) = (RefCell::new(BTreeMap::new()), Cell::new(None));
        let (refusals, failure) = (RefCell::new(BTreeMap::new()), RefCell::new(None));
        let run_code = async |session: Session, node: Node| {
            self.ledgers.borrow_mut().insert(node.number(), session.runtime().ledger().clone());
            match start(session.clone(), node.clone()) {
                Ok(code) => node.run_user_code(code, false).await,
                Err(error) => *failure.borrow_mut() = Some(error),
            }
            last_return.set(Some(session.elapsed()));
            let _ = session.shutdown().await;
        };
        let mut executor = Executor::new(world.clone());

        for rank in 0..cluster.world_size {
            let (joined, sessions) =
                (Session::simulated(shared_config.clone(), world.node(rank)), &sessions);
            executor.start_main(rank, async move {
                let session = joined.await;
                sessions.borrow_mut().insert(rank, session);
            });
        }
        executor.run(Duration::MAX).map_err(|halt| self.explain(halt))?;

        for (rank, session) in sessions.take() {
            let session = session.map_err(|error| error::simulation(sim.seed, error))?;
            self.ledgers.borrow_mut().insert(rank, session.runtime().ledger().clone());
            executor.start_main(rank, run_code(session, world.node(rank)));
        }
        world.begin(sim.faults.clone(), randomness);
        let mut processes = cluster.world_size;
        while executor.run(sim.time_limit).map_err(|halt| self.explain(halt))? == Stop::Join {
            let (node, run_code, refusals) = (world.node(processes), &run_code, &refusals);
            let joined = Session::simulated(shared_config.clone(), node.clone());
            if !node.has_crashed() {
                executor.start_main(processes, async move {
                    match joined.await {
                        Ok(session) => run_code(session, node).await,
                        Err(error) => drop(refusals.borrow_mut().insert(node.number(), error)),
                    }
                });
            }
            processes += 1;
        }
        failure.take().map_or(Ok(()), Err)?;

        let mut results = std::mem::take(&mut *results.0.lock());
        let outcome = |rank| match results.remove(&rank) {
            Some(result) => Outcome::Returned(result),
            None if let Some(error) = refusals.borrow_mut().remove(&rank) => {
                Outcome::NotAdmitted(error)
            }
            None if world.node(rank).has_crashed() => Outcome::Crashed,
            None => Outcome::Paused,
        };
        Ok(Report {
            outcomes: (0..processes).map(outcome).collect(),
            time: last_return.get().unwrap_or_else(|| world.elapsed()),
            digest: world.digest(),
            faults: world.fired(),
            missed_faults: world.missed(),
            stats: self.answers(Topic::Stats).into_stats(),
            recent_calls: self.answers(Topic::Calls).into_calls(),
            trace: self.answers(Topic::Trace).into_trace(),
            network_bytes: world.sent_bytes()[..processes].to_vec(),
            control_links: world.control_links()[..processes].to_vec(),
            seed: Seed(sim.seed),
        })
    }

    fn answers(&self, topic: Topic) -> Answers {
        Answers::of(self.ledgers.borrow().values().map(|ledger| &**ledger), topic)
    }

    fn explain(&self, halt: Halt) -> Error {
        let mut reason = match halt {
            Halt::Panicked(rank, cause) => {
                format!("at {:?}, rank {rank} {cause}", self.world.elapsed())
            }
            Halt::WokenFromOutside(rank) => format!(
                "rank {rank} has awaited something that another thread finishes, such as `spawn_blocking`, \
                 whose moment no seed can replay; compute in place, and `charge` the time"
            ),
            Halt::Stuck(ranks) => {
                let limit = self.config.sim.time_limit;
                let mut reason =
                    format!("{} had not returned by sim.time_limit, {limit:?}", Ranks(&ranks));
                let ledgers = self.ledgers.borrow();
                let calls = ranks
                    .iter()
                    .filter_map(|rank| ledgers.get(rank))
                    .flat_map(|ledger| ledger.recent_calls());
                for call in calls.filter(|call| call.state == CallState::Running).take(SHOWN) {
                    let _ = write!(reason, "; {call}");
                }
                reason
            }
        };
        for fault in self.world.fired().iter().take(SHOWN) {
            let _ = write!(reason, "; {fault}");
        }
        error::simulation(self.config.sim.seed, reason)
    }
}
