//! The one way in which a thread blocks on rankwise.

use std::cell::Cell;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::{Error, Result};

thread_local! {
    static IS_ARBITER: Cell<bool> = const { Cell::new(false) };
    static UNPARKER: Waker = unparker();
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

fn unparker() -> Waker {
    Arc::new(Unpark(thread::current())).into()
}

/// Marks this thread as one that runs actors, and so must never block on them.
pub fn mark_as_arbiter() {
    IS_ARBITER.set(true);
}

/// Fails on a thread that runs actors.
pub fn may_block() -> Result<()> {
    if IS_ARBITER.get() { Err(Error::BlockingOnArbiter) } else { Ok(()) }
}

/// Blocks until `future` resolves, polling it for `spin` before the thread sleeps.
///
/// The future must not use tokio's channels or sockets: inside a tokio task they would wait for
/// that task to yield.
pub fn block_on<T>(future: impl Future<Output = T>, spin: Duration) -> T {
    let mut future = pin!(future);
    loop {
        if let Some(output) = block_on_for(future.as_mut(), spin, None) {
            return output;
        }
    }
}

/// Like [`block_on`], but gives up after `limit`.
pub fn block_on_for<T>(
    future: impl Future<Output = T>,
    spin: Duration,
    limit: Option<Duration>,
) -> Option<T> {
    let mut future = pin!(future);
    // The cached waker is gone while the thread's own destructors run.
    let waker = UNPARKER.try_with(Waker::clone).unwrap_or_else(|_| unparker());
    let mut context = Context::from_waker(&waker);
    let start = Instant::now();
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut context) {
            return Some(output);
        }
        let waited = start.elapsed();
        match limit {
            Some(limit) if waited >= limit => return None,
            _ if waited < spin => std::hint::spin_loop(),
            Some(limit) => thread::park_timeout(limit - waited),
            None => thread::park(),
        }
    }
}
