//! Tasks on the control thread.

use futures_channel::oneshot;
use futures_util::FutureExt;
use futures_util::future::{AbortHandle, abortable};
use tokio::runtime::Handle;

use crate::machine::Machine;
use crate::sim::Node;

/// Starts tasks on the control thread, from any thread.
pub(super) enum Spawner {
    Real(Handle),
    Simulated(Node),
}

impl Spawner {
    /// Call it on the control thread.
    pub(super) fn new(machine: &Machine) -> Self {
        match machine {
            Machine::Real => Self::Real(Handle::current()),
            Machine::Simulated(node) => Self::Simulated(node.clone()),
        }
    }

    pub(super) fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) -> Task {
        let ((work, abort), (running, ended)) = (abortable(work), oneshot::channel());
        let work = async move {
            let _ = work.await;
            drop(running);
        };
        match self {
            Self::Real(runtime) => drop(runtime.spawn(work)),
            Self::Simulated(node) => node.spawn(Box::new(|| work.boxed_local())),
        }
        Task { abort, ended }
    }
}

/// Dropping it aborts the task.
pub(super) struct Task {
    abort: AbortHandle,
    ended: oneshot::Receiver<()>,
}

impl Task {
    pub(super) fn abort(&self) {
        self.abort.abort();
    }

    pub(super) fn has_ended(&mut self) -> bool {
        self.ended.try_recv().is_err()
    }

    /// Waits until the task has dropped all that it held.
    pub(super) async fn ended(&mut self) {
        let _ = (&mut self.ended).await;
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.abort();
    }
}
