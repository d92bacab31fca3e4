//! One stream of transfers: they run one at a time, and needed ones go first.

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use futures_channel::oneshot;
use rankwise_engine::machine::Machine;
use rankwise_engine::{Error, Result, error};

/// Whether somebody waits for a transfer.
#[derive(Clone, Debug, Default)]
pub struct Urgency {
    is_needed: Arc<AtomicBool>,
    /// Its place among the fetches, since the actor's tasks are polled in no fixed order.
    pub(super) number: u64,
}

impl Urgency {
    /// Somebody does from the start.
    pub fn needed() -> Self {
        Self { is_needed: Arc::new(true.into()), number: 0 }
    }

    pub(super) fn is_needed(&self) -> bool {
        self.is_needed.load(Ordering::Relaxed)
    }

    /// Whether its transfer or its caller still holds it.
    pub(super) fn is_alive(&self) -> bool {
        Arc::strong_count(&self.is_needed) > 1
    }

    /// Somebody does from now on.
    pub fn raise(&self) {
        self.is_needed.store(true, Ordering::Relaxed);
    }
}

type Work = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct State {
    is_busy: bool,
    /// In the order in which they came.
    waiting: Vec<(Urgency, oneshot::Sender<()>)>,
    /// Started when it is first needed, and ended by dropping this.
    thread: Option<mpsc::Sender<Work>>,
}

pub(super) struct Channel {
    name: &'static str,
    machine: Machine,
    /// The bits a second in a simulation.
    rate: u64,
    state: RefCell<State>,
}

/// The channel, until this is dropped.
pub(super) struct Turn<'a>(&'a Channel);

impl Channel {
    pub(super) fn new(name: &'static str, machine: Machine, rate: u64) -> Self {
        Self { name, machine, rate, state: RefCell::default() }
    }

    pub(super) async fn turn(&self, urgency: &Urgency) -> Turn<'_> {
        if std::mem::replace(&mut self.state.borrow_mut().is_busy, true) {
            let (call, called) = oneshot::channel();
            self.state.borrow_mut().waiting.push((urgency.clone(), call));
            let _ = called.await;
        }
        Turn(self)
    }

    fn thread(&self) -> Result<mpsc::Sender<Work>> {
        let thread = &mut self.state.borrow_mut().thread;
        if let Some(thread) = thread {
            return Ok(thread.clone());
        }
        let (sender, queue) = mpsc::channel::<Work>();
        let builder = std::thread::Builder::new().name(format!("rankwise-{}", self.name));
        let started = builder.spawn(|| queue.into_iter().for_each(|work| work()));
        started.map_err(|error| error::system("start a thread", error))?;
        Ok(thread.insert(sender).clone())
    }
}

impl Turn<'_> {
    /// Runs blocking work that moves `bytes`: on the channel's thread, or in a simulation here.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let Channel { machine, rate, .. } = self.0;
        if machine.is_simulated() {
            machine.sleep(Duration::from_secs_f64(bytes as f64 * 8.0 / *rate as f64)).await;
            return work();
        }
        let (reply, outcome) = oneshot::channel();
        self.0.thread()?.send(Box::new(|| drop(reply.send(work())))).map_err(|_| Error::Closed)?;
        outcome.await.map_err(|_| Error::Closed)?
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let state = &mut *self.0.state.borrow_mut();
        state.is_busy = !state.waiting.is_empty();
        if state.is_busy {
            let key = |(it, _): &(Urgency, _)| (!it.is_needed(), it.number);
            let next = (0..state.waiting.len()).min_by_key(|&index| key(&state.waiting[index]));
            let _ = state.waiting.remove(next.unwrap_or(0)).1.send(());
        }
    }
}
