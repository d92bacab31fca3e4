//! The one way in which a thread blocks on rankwise.

use std::cell::Cell;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::fork::Process;
use crate::{Error, Result, error, sim};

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

/// Whether this thread runs actors.
#[inline]
pub fn is_arbiter() -> bool {
    IS_ARBITER.get()
}

/// Fails on a thread that runs actors.
#[inline]
pub fn may_block() -> Result<()> {
    if is_arbiter() { Err(Error::BlockingOnArbiter) } else { Ok(()) }
}

/// How a thread blocks on a rank.
#[derive(Clone, Copy, Debug)]
pub enum Waiting {
    /// It polls for this long, and then sleeps until a thread of that process answers.
    Real(Duration, Process),
    /// It hands control back to the simulator, which only this node's own thread can.
    Simulated(sim::NodeId),
}

impl Waiting {
    /// For an answer from a thread of this process.
    pub fn real(spin: Duration) -> Self {
        Self::Real(spin, Process::current())
    }

    /// Fails in a forked child, which lacks the thread that would answer.
    #[inline]
    pub fn check_process(self) -> Result<()> {
        if let Self::Real(_, process) = self { process.check() } else { Ok(()) }
    }

    /// Fails on a thread that would wait for ever.
    #[inline]
    pub fn may_block(self) -> Result<()> {
        may_block().and(self.check_process())?;
        if matches!(self, Self::Simulated(node) if !sim::thread::belongs_to(node)) {
            let reason = "only the thread that the simulator has given it may do that";
            return Err(error::system("block on a simulated rank", reason));
        }
        Ok(())
    }

    /// How long to poll before sleeping.
    pub fn spin(self) -> Duration {
        if let Self::Real(spin, _) = self { spin } else { Duration::ZERO }
    }

    /// Waits without polling, for an answer that will not come soon.
    #[must_use]
    pub fn asleep(self) -> Self {
        if let Self::Real(_, process) = self { Self::Real(Duration::ZERO, process) } else { self }
    }
}

/// Blocks until `future` resolves, polling it for `spin` before the thread sleeps. On the thread of
/// a simulated rank that has crashed, it unwinds.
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
    if let Some(output) = sim::thread::block_on(future.as_mut(), limit) {
        return output;
    }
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
