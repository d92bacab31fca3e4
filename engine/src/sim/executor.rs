//! Runs all tasks of a simulated cluster on one thread, and moves time on when all of them wait.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use parking_lot::Mutex;

use super::world::{Order, Stream};
use super::{Random, World};
use crate::error::Departure;

/// Why a simulation stopped early.
#[derive(Debug)]
pub enum Halt {
    /// A task of this rank panicked.
    Panicked(usize, Departure),
    /// These ranks had not ended at the time limit.
    Stuck(Vec<usize>),
    /// This rank's code has waited for something outside the simulation.
    WokenFromOutside(usize),
}

/// Why [`Executor::run`] has returned.
#[derive(Debug, PartialEq, Eq)]
pub enum Stop {
    /// Each main task has ended, crashed or been paused for good.
    Ended,
    /// A fault starts a new process, which needs its main task.
    Join,
}

struct TaskWaker {
    index: usize,
    is_queued: AtomicBool,
    ready: Arc<Mutex<Vec<usize>>>,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.is_queued.swap(true, Ordering::Relaxed) {
            self.ready.lock().push(self.index);
        }
    }
}

struct Task<'a> {
    future: LocalBoxFuture<'a, ()>,
    rank: usize,
    is_main: bool,
    bell: Arc<TaskWaker>,
}

#[derive(Clone, Default)]
struct Process {
    pauses: usize,
    is_paused_for_good: bool,
    /// Its tasks that became ready during a pause.
    held: Vec<usize>,
}

/// The tasks of all ranks. Dropping it crashes whatever still runs.
pub struct Executor<'a> {
    world: Arc<World>,
    tasks: Vec<Option<Task<'a>>>,
    free: Vec<usize>,
    ready: Arc<Mutex<Vec<usize>>>,
    processes: Vec<Process>,
    /// The ranks whose main task may still end.
    running: BTreeSet<usize>,
    /// How many new processes are still to be started.
    joins: usize,
    scheduling: Random,
    /// The first panic of a destructor.
    halt: Option<Halt>,
}

impl<'a> Executor<'a> {
    /// An executor with no tasks.
    pub fn new(world: Arc<World>) -> Self {
        super::user_code::mark_as_inside();
        Self {
            tasks: Vec::new(),
            free: Vec::new(),
            ready: Arc::default(),
            processes: vec![Process::default(); world.topology.ranks],
            running: BTreeSet::new(),
            joins: 0,
            scheduling: world.random(Stream::Scheduling),
            halt: None,
            world,
        }
    }

    /// Gives a rank the task that [`run`](Self::run) waits for.
    pub fn start_main(&mut self, rank: usize, future: impl Future<Output = ()> + 'a) {
        self.running.extend((!self.processes[rank].is_paused_for_good).then_some(rank));
        self.add(rank, true, Box::pin(future));
    }

    /// Runs the tasks until it has nothing left to wait for, or needs a new one.
    pub fn run(&mut self, time_limit: Duration) -> Result<Stop, Halt> {
        loop {
            self.follow_orders();
            self.halt.take().map_or(Ok(()), Err)?;
            if self.running.is_empty() {
                return Ok(Stop::Ended);
            }
            if let Some(left) = self.joins.checked_sub(1) {
                self.joins = left;
                return Ok(Stop::Join);
            }
            // A random order finds the races that real threads would have.
            let next = {
                let mut ready = self.ready.lock();
                let place = (!ready.is_empty()).then(|| self.scheduling.index(ready.len()));
                place.map(|place| ready.swap_remove(place))
            };
            match next {
                Some(index) => self.poll(index)?,
                None if self.world.advance(time_limit) => {}
                None => return Err(Halt::Stuck(self.running.iter().copied().collect())),
            }
        }
    }

    fn add(&mut self, rank: usize, is_main: bool, future: LocalBoxFuture<'a, ()>) {
        let index = self.free.pop().unwrap_or_else(|| {
            self.tasks.push(None);
            self.tasks.len() - 1
        });
        let bell =
            Arc::new(TaskWaker { index, is_queued: false.into(), ready: self.ready.clone() });
        bell.wake_by_ref();
        self.tasks[index] = Some(Task { future, rank, is_main, bell });
    }

    fn remove(&mut self, index: usize) {
        let Some(task) = self.tasks[index].take() else { return };
        // Its wakers must not ring for the next task in this place.
        task.bell.is_queued.store(true, Ordering::Relaxed);
        self.free.push(index);
        if task.is_main {
            self.running.remove(&task.rank);
        }
        self.discard(task.rank, task.future);
    }

    /// A destructor that panics must not upset the order in which the other tasks end.
    fn discard<T>(&mut self, rank: usize, task: T) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| drop(task))) {
            self.halt.get_or_insert(Halt::Panicked(rank, Departure::from_panic(&*panic)));
        }
    }

    fn poll(&mut self, index: usize) -> Result<(), Halt> {
        let Some(Task { future, rank, bell, .. }) = &mut self.tasks[index] else { return Ok(()) };
        if self.processes[*rank].pauses > 0 {
            self.processes[*rank].held.push(index);
            return Ok(());
        }
        self.world.state.lock().record(self.world.now(), (*rank, index));
        bell.is_queued.store(false, Ordering::Relaxed);
        let waker = Waker::from(bell.clone());
        let poll = AssertUnwindSafe(|| future.as_mut().poll(&mut Context::from_waker(&waker)));
        match catch_unwind(poll) {
            Ok(Poll::Pending) => {}
            Ok(Poll::Ready(())) => self.remove(index),
            Err(panic) => return Err(Halt::Panicked(*rank, Departure::from_panic(&*panic))),
        }
        Ok(())
    }

    fn follow_orders(&mut self) {
        loop {
            let (orders, woken) = {
                let mut state = self.world.state.lock();
                (std::mem::take(&mut state.orders), state.woken_from_outside)
            };
            if let Some(rank) = woken {
                self.halt.get_or_insert(Halt::WokenFromOutside(rank));
            }
            if orders.is_empty() {
                return;
            }
            let mut crashed = Vec::new();
            for order in orders {
                match order {
                    // The task is made by its first poll, so a pause holds that up too.
                    Order::Start(rank, start) => {
                        self.add(rank, false, Box::pin(async { start().await }));
                    }
                    Order::Crash(rank) => crashed.push(rank),
                    Order::Join => self.joins += 1,
                    Order::Pause { rank, is_for_good } => {
                        self.processes[rank].pauses += 1;
                        self.processes[rank].is_paused_for_good |= is_for_good;
                        self.running.retain(|&other| other != rank || !is_for_good);
                    }
                    Order::Resume(rank) => {
                        self.processes[rank].pauses -= 1;
                        self.ready.lock().append(&mut self.processes[rank].held);
                    }
                }
            }
            if !crashed.is_empty() {
                self.end_tasks(|rank| crashed.contains(&rank));
            }
        }
    }

    /// Main tasks go last. A thread that unwinds waits for the calls that have borrowed its memory,
    /// and those end with their actors.
    fn end_tasks(&mut self, is_ended: impl Fn(usize) -> bool) {
        for is_main in [false, true] {
            for index in 0..self.tasks.len() {
                let task = self.tasks[index].as_ref();
                if task.is_some_and(|task| task.is_main == is_main && is_ended(task.rank)) {
                    self.remove(index);
                }
            }
        }
    }
}

impl Drop for Executor<'_> {
    fn drop(&mut self) {
        let unstarted = {
            let mut state = self.world.state.lock();
            state.is_dead.fill(true);
            std::mem::take(&mut state.orders)
        };
        for order in unstarted {
            if let Order::Start(rank, start) = order {
                self.discard(rank, start);
            }
        }
        self.end_tasks(|_| true);
    }
}
