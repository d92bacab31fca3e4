//! Calls that go on while Python does.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::future::{BoxFuture, join, join_all};
use futures_util::{FutureExt, TryFutureExt};
use parking_lot::{Condvar, Mutex};
use pyo3::prelude::*;
use rankwise::{Element, Error, ForeignBuffer, ForeignInput, Group, Pending, Session};

use crate::call::{self, Arguments, Kind, Memory, PARTS};
use crate::errors::raise;
use crate::memory::Lent;
use crate::wait;

/// A receive gives the rank that it was from.
type Outcome = rankwise::Result<Option<usize>>;

/// A call that has been made. It ends only once nothing uses its memory.
pub(crate) type Made = BoxFuture<'static, Outcome>;

fn made<T: Send + 'static>(pending: Pending<T>) -> Made {
    pending.map_ok(|_| None).boxed()
}

pub(crate) fn make<T: Element>(
    group: &Group,
    kind: Kind,
    (Memory(_, input, output), Arguments(op, peer, tag, counts)): (&Memory, &Arguments),
) -> PyResult<Made> {
    let input = ForeignInput::<_, T>::new(Lent::<T>::new(*input)?);
    let output = ForeignBuffer::<_, T>::new(Lent::<T>::new(*output)?);
    let (op, root) = (call::op(*op)?, peer.unwrap_or(0));
    Ok(match (kind, counts) {
        (Kind::AllReduce, _) => made(group.all_reduce(output, op)),
        (Kind::Reduce, _) => made(group.reduce(output, op, root)),
        (Kind::Broadcast, _) => made(group.broadcast(output, root)),
        (Kind::AllGather, None) => made(group.all_gather(input, output)),
        (Kind::AllGather, Some([_, counts])) => {
            made(group.all_gather_uneven(input, output, counts))
        }
        (Kind::ReduceScatter, None) => made(group.reduce_scatter(input, output, op)),
        (Kind::ReduceScatter, Some([counts, _])) => {
            made(group.reduce_scatter_uneven(input, output, counts, op))
        }
        (Kind::AllToAll, None) => made(group.all_to_all(input, output)),
        (Kind::AllToAll, Some([sent, received])) => {
            made(group.all_to_all_uneven(input, sent, output, received))
        }
        (Kind::Gather, _) => made(group.gather(input, output, root)),
        (Kind::Scatter, _) => made(group.scatter(input, output, root)),
        (Kind::Barrier, _) => made(group.barrier()),
        (Kind::SendPart, _) => made(group.send(input, root, PARTS)),
        (Kind::ReceivePart, _) => made(group.receive(output, root, PARTS)),
        // As with Gloo, their time-out counts from the wait, so that one can stand for long.
        (Kind::Send, _) => send(&group.with_timeout(None), input, root, *tag),
        (Kind::Receive, _) => receive(&group.with_timeout(None), output, *peer, *tag),
    })
}

/// Only objects can be received from any rank. So an object goes ahead, and gives the message's own tag.
fn send<T: Element>(group: &Group, input: ForeignInput<Lent<T>, T>, peer: usize, tag: u64) -> Made {
    static SENT: AtomicU64 = AtomicU64::new(PARTS);
    let number = SENT.fetch_add(1, Ordering::Relaxed) + 1;
    let both = join(group.send_object(&number, peer, tag), group.send(input, peer, number));
    both.map(|(announced, sent)| announced.and(sent).map(|_| None)).boxed()
}

fn receive<T: Element>(
    group: &Group,
    output: ForeignBuffer<Lent<T>, T>,
    peer: Option<usize>,
    tag: u64,
) -> Made {
    let announced = match peer {
        Some(peer) => group.receive_object(peer, tag).map_ok(move |number| (peer, number)).boxed(),
        None => group.receive_object_from_any(tag).boxed(),
    };
    let group = group.clone();
    let received = async move {
        let (peer, number) = announced.await?;
        let received = group.receive(output, peer, number);
        drop(group);
        received.await.map(|_| Some(peer))
    };
    received.boxed()
}

/// The numbers of the [`Queued`] calls that have ended, in that order.
#[pyclass(frozen, module = "rankwise._native")]
#[derive(Default)]
pub(crate) struct Completions(Arc<(Mutex<VecDeque<u64>>, Condvar)>);

#[pymethods]
impl Completions {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// Waits for the next number.
    fn take(&self, py: Python<'_>) -> u64 {
        let (numbers, has_one) = &*self.0;
        py.detach(|| {
            let mut numbers = numbers.lock();
            has_one.wait_while(&mut numbers, |it| it.is_empty());
            numbers.pop_front().unwrap_or(0)
        })
    }

    pub(crate) fn put(&self, number: u64) {
        self.0.0.lock().push_back(number);
        self.0.1.notify_one();
    }
}

/// Some calls, which count as ended once all have.
#[pyclass(frozen, module = "rankwise._native")]
pub(crate) struct Queued {
    ended: Arc<(Mutex<Option<Outcome>>, Condvar)>,
    /// A forked child has no thread that would end them.
    process: u32,
}

/// Reports an end, also if the session drops its task.
struct Reporter {
    outcome: Outcome,
    ended: Arc<(Mutex<Option<Outcome>>, Condvar)>,
    completions: Completions,
    number: u64,
}

impl Drop for Reporter {
    fn drop(&mut self) {
        *self.ended.0.lock() = Some(self.outcome.clone());
        self.ended.1.notify_all();
        self.completions.put(self.number);
    }
}

impl Queued {
    pub(crate) fn new(
        session: &Session,
        calls: Vec<Made>,
        completions: &Completions,
        number: u64,
    ) -> Self {
        let (ended, completions) =
            (Arc::<(Mutex<_>, Condvar)>::default(), Completions(completions.0.clone()));
        let mut reporter =
            Reporter { outcome: Err(Error::Closed), ended: ended.clone(), completions, number };
        drop(session.spawn(async move || {
            let outcomes = join_all(calls).await.into_iter();
            reporter.outcome =
                outcomes.collect::<Result<Vec<_>, _>>().map(|it| it.into_iter().flatten().next());
            drop(reporter);
        }));
        Self { ended, process: std::process::id() }
    }

    fn outcome(&self) -> Option<Outcome> {
        match self.process == std::process::id() {
            true => self.ended.0.lock().clone(),
            false => Some(Err(Error::Closed)),
        }
    }
}

#[pymethods]
impl Queued {
    /// Whether the calls have ended within so many seconds.
    #[pyo3(signature = (seconds=None))]
    fn wait(&self, py: Python<'_>, seconds: Option<f64>) -> PyResult<bool> {
        if self.outcome().is_some() {
            return Ok(true);
        }
        let (outcome, has_ended) = &*self.ended;
        let ended = wait::interruptibly(py, seconds.map(call::duration).transpose()?, |time| {
            let mut outcome = outcome.lock();
            has_ended.wait_while_for(&mut outcome, |it| it.is_none(), time);
            outcome.is_some().then_some(())
        });
        Ok(ended?.is_some())
    }

    /// Of calls that have ended: the rank that a receive was from. It raises their first error.
    fn result(&self, py: Python<'_>) -> PyResult<Option<usize>> {
        self.outcome().unwrap_or(Err(Error::Closed)).map_err(|error| raise(py, &error))
    }
}
