//! Lets a task that awaits another task of its own thread poll that one itself.
//!
//! That spares two trips through the scheduler, a fifth of a small call. The helped task stays a
//! task of its own, so it goes on when nobody awaits it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use futures_util::future::LocalBoxFuture;

/// A helper that is answered at once never yields. After this many, the other tasks get a turn.
const HELPS_IN_A_ROW: u32 = 16;

/// Names a task among those of its thread.
pub type TaskKey = std::num::NonZeroUsize;

thread_local! {
    static TASKS: RefCell<BTreeMap<TaskKey, Rc<Task>>> = const { RefCell::new(BTreeMap::new()) };
}

struct Task {
    /// Empty while it is polled, and once it has ended or panicked.
    future: Cell<Option<LocalBoxFuture<'static, ()>>>,
    waker: RefCell<Waker>,
    helps_left: Cell<u32>,
}

impl Task {
    fn poll(&self) -> Poll<()> {
        let Some(mut future) = self.future.take() else { return Poll::Ready(()) };
        let polled = future.as_mut().poll(&mut Context::from_waker(&self.waker.borrow()));
        self.future.set(polled.is_pending().then_some(future));
        polled
    }
}

struct Listing(TaskKey);

impl Drop for Listing {
    fn drop(&mut self) {
        let _ = TASKS.try_with(|tasks| tasks.borrow_mut().remove(&self.0));
    }
}

/// Runs `future`, and lets this thread's other tasks help it.
pub async fn run_helped(key: TaskKey, future: LocalBoxFuture<'static, ()>) {
    let (future, waker) = (Cell::new(Some(future)), RefCell::new(Waker::noop().clone()));
    let (task, _listing) =
        (Rc::new(Task { future, waker, helps_left: Cell::new(0) }), Listing(key));
    TASKS.with_borrow_mut(|tasks| tasks.insert(key, task.clone()));
    poll_fn(|context| {
        task.waker.borrow_mut().clone_from(context.waker());
        task.helps_left.set(HELPS_IN_A_ROW);
        task.poll()
    })
    .await;
}

/// Polls the task once, if it is this thread's.
#[inline]
pub(crate) fn help(key: TaskKey) {
    let Ok(Some(task)) = TASKS.try_with(|tasks| tasks.borrow().get(&key).cloned()) else { return };
    let Some(helps_left) = task.helps_left.get().checked_sub(1) else { return };
    task.helps_left.set(helps_left);
    if task.poll().is_ready() {
        task.waker.borrow().wake_by_ref();
    }
}
