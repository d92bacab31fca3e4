//! The reply channel of a call.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::sync::oneshot::{self, error::TryRecvError};
use tokio::task::coop::unconstrained;

use crate::wait::{self, Waiting};
use crate::{Error, Result};

/// The failure is boxed, so that a success is few bytes to move.
type Reply<T> = Result<T, Box<Failed<T>>>;

/// What answers a call, and lets whoever waits for the answer do that work.
pub trait Driver: Send + Sync {
    /// Does on this thread what can be done now, unless another thread is doing so.
    fn drive(&self);
}

/// The future of a call that is already queued, like the `Work` that PyTorch returns with `async_op=True`. Await it, or
/// [`wait`](Self::wait) for it, to get the call's result and its buffers back. Dropping it does not withdraw the call.
#[doc(alias = "Work")]
#[must_use = "the call happens either way, but its result and buffers are only here"]
pub struct Pending<T> {
    reply: oneshot::Receiver<Reply<T>>,
    waiting: Waiting,
    /// Until it has been driven once.
    driver: Option<Arc<dyn Driver>>,
}

/// A call's error together with its buffers, from [`Pending::recover`].
#[non_exhaustive]
pub struct Failed<T> {
    /// The reason why the call failed.
    pub error: Error,
    /// The call's buffers, or `None` if they cannot be given back, as when MPI, Gloo, NCCL or a device was still using
    /// them. Those that the call was to write hold unspecified values.
    pub buffers: Option<T>,
}

impl<T> fmt::Debug for Failed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Failed").field("error", &self.error).finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}

impl<T> Pending<T> {
    /// Blocks this thread until the call has finished, and returns its result. In code that must not block, under
    /// `Session::spawn` or `Simulation::run`, it fails with [`Error::BlockingOnArbiter`]: use `.await` there.
    pub fn wait(mut self) -> Result<T> {
        wait::may_block()?;
        let waiting = self.waiting;
        match waiting.may_block() {
            Ok(()) => {
                self.driver.take().iter().for_each(|driver| driver.drive());
                wait::block_on(self, waiting.spin())
            }
            // It may have outlived its simulation.
            Err(error) => futures_util::FutureExt::now_or_never(self).unwrap_or(Err(error)),
        }
    }

    /// Awaits the call as `.await` does, but on failure returns a [`Failed`], which has the error and, where possible,
    /// the call's buffers.
    pub async fn recover(mut self) -> Result<T, Failed<T>> {
        std::future::poll_fn(|context| self.poll_reply(context)).await.map_err(|failed| *failed)
    }

    #[inline]
    fn poll_reply(&mut self, context: &mut Context<'_>) -> Poll<Reply<T>> {
        if let Err(error) = self.waiting.check_process() {
            return Poll::Ready(Err(Box::new(Failed { error, buffers: None })));
        }
        // Driving may spin, which the threads of another runtime must not.
        if let Some(driver) = self.driver.take_if(|_| wait::is_arbiter()) {
            driver.drive();
        }
        let unanswered = || Err(Box::new(Failed { error: Error::Closed, buffers: None }));
        match self.reply.try_recv() {
            Ok(reply) => Poll::Ready(reply),
            Err(TryRecvError::Closed) => Poll::Ready(unanswered()),
            // A thread that blocks within a tokio task never gets a new budget.
            Err(TryRecvError::Empty) => Pin::new(&mut unconstrained(&mut self.reply))
                .poll(context)
                .map(|reply| reply.unwrap_or_else(|_| unanswered())),
        }
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        self.poll_reply(context).map_err(|failed| failed.error)
    }
}

/// The answering end of a [`Pending`]. Dropped unanswered, it gives [`Error::Closed`].
pub struct Promise<T>(oneshot::Sender<Reply<T>>);

impl<T> Promise<T> {
    /// A promise and its future.
    pub fn new(waiting: Waiting) -> (Self, Pending<T>) {
        let (sender, reply) = oneshot::channel();
        (Self(sender), Pending { reply, waiting, driver: None })
    }

    /// Answers with a result that has no buffers to give back on failure.
    pub fn resolve(self, result: Result<T>) {
        // A caller that dropped its future does not want the answer.
        let _ = self.0.send(result.map_err(|error| Box::new(Failed { error, buffers: None })));
    }

    /// Resolves if the caller drops its future.
    pub async fn abandoned(&mut self) {
        unconstrained(self.0.closed()).await
    }

    /// Gives `buffers` back with the outcome of their call.
    #[inline]
    pub fn give_back(self, buffers: Option<T>, outcome: Result<()>) {
        let _ = self.0.send(match (outcome, buffers) {
            (Ok(()), Some(buffers)) => Ok(buffers),
            (outcome, buffers) => {
                Err(Box::new(Failed { error: outcome.err().unwrap_or(Error::Closed), buffers }))
            }
        });
    }
}

/// Has a thread that waits for `pending`, or an arbiter that awaits it, first run `driver`.
pub fn set_driver<T>(pending: &mut Pending<T>, driver: Arc<dyn Driver>) {
    pending.driver = Some(driver);
}
