//! Work of several calls that goes on, in order, while its caller computes.

use futures_channel::mpsc::{UnboundedSender, unbounded};
use futures_util::StreamExt;
use rankwise_engine::Result;
use rankwise_engine::machine::Start;
use rankwise_engine::pending::{Pending, Promise};
use rankwise_engine::wait::Waiting;

use crate::rank::Rank;

/// Runs tasks on a rank's arbiter, each once the one before it has ended.
#[derive(Clone)]
pub struct Lane {
    tasks: UnboundedSender<Start>,
    waiting: Waiting,
}

impl Lane {
    /// An empty lane. Its tasks still run when it is dropped.
    pub fn new(rank: &Rank) -> Self {
        let (tasks, queue) = unbounded::<Start>();
        drop(rank.spawn(|| queue.for_each(|start| start())));
        Self { tasks, waiting: rank.waiting() }
    }

    /// Queues a task.
    pub fn run<T, F>(&self, task: impl FnOnce() -> F + Send + 'static) -> Pending<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + 'static,
    {
        let (promise, pending) = Promise::new(self.waiting);
        // If the arbiter is gone, the promise is dropped, which answers it.
        let _ = self
            .tasks
            .unbounded_send(Box::new(|| Box::pin(async { promise.resolve(task().await) })));
        pending
    }
}
