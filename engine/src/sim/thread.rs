//! Blocking code in a simulation. Its thread is a task of the executor: each poll lets the thread
//! run until it next waits, so only one thread ever runs.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::{Pin, pin};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::task::{Context, Poll, Waker};
use std::thread::{Builder, Scope, ScopedJoinHandle};
use std::time::Duration;

use super::{Node, NodeId};

/// Real time after which a thread that keeps its turn is pointed out.
const LONG_TURN: Duration = Duration::from_secs(60);

thread_local! {
    static SEAT: RefCell<Option<ThreadSide>> = const { RefCell::new(None) };
}

/// The thread's side.
struct ThreadSide {
    node: Node,
    /// Its task's waker, or `None` once the rank has crashed.
    waker: Option<Waker>,
    turns: Receiver<Waker>,
    gave_way: Sender<()>,
}

/// What a crashed rank's thread unwinds with.
struct Crash;

/// The executor's side. It ends with the thread, and dropping it crashes the thread.
pub struct Thread<'scope> {
    turns: Option<Sender<Waker>>,
    gave_way: Receiver<()>,
    handle: Option<ScopedJoinHandle<'scope, std::thread::Result<()>>>,
}

impl<'scope> Thread<'scope> {
    /// Makes a thread for `body`, which starts with the first poll.
    pub fn spawn(
        scope: &'scope Scope<'scope, '_>,
        builder: Builder,
        node: Node,
        body: impl FnOnce() + Send + 'scope,
    ) -> io::Result<Self> {
        let ((give_turn, turns), (gave_way, has_given_way)) = (channel(), channel());
        let handle = builder.spawn_scoped(scope, move || {
            let Ok(waker) = turns.recv() else { return Ok(()) };
            super::user_code::mark_as_inside();
            SEAT.set(Some(ThreadSide { node, waker: Some(waker), turns, gave_way }));
            let outcome = catch_unwind(AssertUnwindSafe(body));
            SEAT.take();
            outcome
        })?;
        Ok(Self { turns: Some(give_turn), gave_way: has_given_way, handle: Some(handle) })
    }
}

impl Future for Thread<'_> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        // The thread may have ended, which the next line finds.
        self.turns.iter().for_each(|turns| drop(turns.send(context.waker().clone())));
        let mut turn = self.gave_way.recv_timeout(LONG_TURN);
        while turn == Err(RecvTimeoutError::Timeout) {
            let name = self.handle.as_ref().and_then(|handle| handle.thread().name());
            tracing::warn!(
                name,
                "a simulation stands still: this thread computes, or waits for something outside it"
            );
            turn = self.gave_way.recv_timeout(LONG_TURN);
        }
        if turn.is_ok() {
            return Poll::Pending;
        }
        match self.handle.take().map(|handle| handle.join().flatten()) {
            // The executor reports it, as it does a panic of any task.
            Some(Err(panic)) => resume_unwind(panic),
            _ => Poll::Ready(()),
        }
    }
}

impl Drop for Thread<'_> {
    fn drop(&mut self) {
        self.turns = None;
        self.handle.take().map(ScopedJoinHandle::join);
    }
}

fn with_side<R>(act: impl FnOnce(&mut ThreadSide) -> R) -> Option<R> {
    SEAT.try_with(|side| side.borrow_mut().as_mut().map(act)).ok().flatten()
}

/// Whether this thread runs the blocking code of `node`.
pub(crate) fn belongs_to(node: NodeId) -> bool {
    with_side(|side| side.node.id()) == Some(node)
}

/// Waits for this thread's next turn. If the rank has crashed, its code must not go on, so this
/// unwinds. A thread that is unwinding already gets `None`.
fn next_turn() -> Option<Waker> {
    let waker = with_side(|side| {
        side.waker = side.waker.take().and_then(|_| {
            side.gave_way.send(()).ok()?;
            side.turns.recv().ok()
        });
        side.waker.clone()
    })?;
    if waker.is_none() && !std::thread::panicking() {
        resume_unwind(Box::new(Crash));
    }
    waker
}

/// Lets the executor act on a fault before this thread goes on. On other threads it does nothing.
pub(super) fn give_way() {
    with_side(|side| side.waker.iter().for_each(Waker::wake_by_ref));
    next_turn();
}

/// Blocks a simulated thread until `future` resolves, or until `limit` of virtual time has passed.
///
/// The outer `None` says that the simulator does not run this thread, or no longer does, so it must
/// wait as any other.
pub(crate) fn block_on<T>(
    mut future: Pin<&mut impl Future<Output = T>>,
    limit: Option<Duration>,
) -> Option<Option<T>> {
    let (node, waker) = with_side(|side| (side.node.clone(), side.waker.clone()))?;
    let mut timer = limit.map(|limit| node.sleep_until(node.now().saturating_add(limit)));
    let mut either = pin!(poll_fn(|context| match (future.as_mut().poll(context), &mut timer) {
        (Poll::Pending, Some(timer)) => timer.as_mut().poll(context).map(|()| None),
        (polled, _) => polled.map(Some),
    }));
    let mut waker = waker.or_else(next_turn)?;
    loop {
        if let Poll::Ready(output) = either.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Some(output);
        }
        waker = next_turn()?;
    }
}
