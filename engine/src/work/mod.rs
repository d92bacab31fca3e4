//! Work that an actor hands to the thread that owns a library or a device, and never waits for.
//!
//! A library cannot be made to let go of memory. So when a call fails while its work is out, its
//! buffers do not go back to the caller: they pass to the work's state, which is freed when
//! the work ends, and never if it does not.

mod owner;

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};

use futures_util::task::AtomicWaker;
pub(crate) use owner::{Owner, Pace, note_progress};
use parking_lot::Mutex;

use crate::Error;

/// Why a library or a device failed.
#[derive(Clone, Debug)]
pub struct WorkError {
    /// What it said.
    pub error: Error,
    /// Whether a peer may be the cause, so that the control links may yet bring a better error.
    pub may_be_remote: bool,
}

impl From<Error> for WorkError {
    fn from(error: Error) -> Self {
        Self { error, may_be_remote: false }
    }
}

/// What a piece of work and its sender share.
#[derive(Default)]
pub(crate) struct WorkState {
    is_cancelled: AtomicBool,
    /// The work will never be polled again, nor dropped.
    is_given_up: AtomicBool,
    failure: Mutex<Option<WorkError>>,
    sender: AtomicWaker,
    kept: Mutex<Vec<Box<dyn Send>>>,
}

impl WorkState {
    /// Keeps `owner` alive for as long as the work may use its memory.
    pub(crate) fn keep(&self, owner: Box<dyn Send>) {
        self.kept.lock().push(owner);
    }

    /// Whether nobody wants the result any more.
    pub(crate) fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Ordering::Relaxed)
    }

    /// Ends the work and leaks all that it holds, since a library may still use that.
    #[cfg(any(feature = "cuda", feature = "mpi"))]
    pub(crate) async fn give_up(&self, failure: WorkError) -> std::convert::Infallible {
        self.is_given_up.store(true, Ordering::Relaxed);
        self.fail(failure);
        std::future::pending().await
    }

    fn fail(&self, failure: WorkError) {
        self.failure.lock().get_or_insert(failure);
        self.sender.wake();
    }
}

/// The sender's end. Dropping it cancels the work, as far as that can be.
pub(crate) struct Work<T> {
    pub(crate) work_state: Arc<WorkState>,
    result: Arc<Mutex<Option<T>>>,
}

impl<T> Work<T> {
    /// The outcome, once there is one. After `Ok`, the work uses its memory no more.
    pub(crate) fn take(&self) -> Option<Result<T, WorkError>> {
        self.result
            .lock()
            .take()
            .map(Ok)
            .or_else(|| self.work_state.failure.lock().clone().map(Err))
    }

    /// Asks to be woken when there is. The caller must look once more before it sleeps.
    pub(crate) fn wake_at_end(&self, context: &Context<'_>) {
        self.work_state.sender.register(context.waker());
    }
}

impl<T> Drop for Work<T> {
    fn drop(&mut self) {
        self.work_state.is_cancelled.store(true, Ordering::Relaxed);
    }
}

/// Lets the owner's other work run. Its thread polls everything, so no waker is needed.
pub(crate) async fn give_way() {
    let mut has_waited = false;
    poll_fn(
        |_| if std::mem::replace(&mut has_waited, true) { Poll::Ready(()) } else { Poll::Pending },
    )
    .await
}
