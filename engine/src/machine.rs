//! Time and randomness, from the operating system or from a simulation.

use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use futures_util::future::{BoxFuture, LocalBoxFuture};

use crate::sim::Node;
use crate::{Result, error};

/// Makes a task on the thread that will run it.
pub type Start = Box<dyn FnOnce() -> LocalBoxFuture<'static, ()> + Send>;

/// What a rank runs on. A moment is the time since some fixed start.
#[derive(Clone, Debug)]
pub enum Machine {
    /// This computer, with its monotonic clock and tokio's timers.
    Real,
    /// A process of a simulated cluster.
    Simulated(Node),
}

impl Machine {
    /// The present moment.
    #[inline]
    pub fn now(&self) -> Duration {
        match self {
            Self::Real => monotonic_time(),
            Self::Simulated(node) => node.now(),
        }
    }

    /// The moment that is `time` from now.
    pub fn after(&self, time: Duration) -> Duration {
        self.now().saturating_add(time)
    }

    /// A future that resolves at or after `moment`.
    pub fn sleep_until(&self, moment: Duration) -> BoxFuture<'static, ()> {
        match self {
            Self::Real => Box::pin(tokio::time::sleep(moment.saturating_sub(self.now()))),
            Self::Simulated(node) => node.sleep_until(moment),
        }
    }

    /// A future that resolves after `time`.
    pub fn sleep(&self, time: Duration) -> BoxFuture<'static, ()> {
        self.sleep_until(self.after(time))
    }

    /// The output of `step`, unless `deadline` comes first.
    pub(crate) async fn before<T>(
        &self,
        deadline: Duration,
        step: impl Future<Output = T>,
    ) -> io::Result<T> {
        let (mut step, mut timer) = (pin!(step), self.sleep_until(deadline));
        poll_fn(|context| {
            if let Poll::Ready(output) = step.as_mut().poll(context) {
                return Poll::Ready(Ok(output));
            }
            // A step that uses up its task's budget with tokio would keep the timer from firing.
            if self.now() < deadline && timer.as_mut().poll(context).is_pending() {
                return Poll::Pending;
            }
            Poll::Ready(Err(io::Error::new(io::ErrorKind::TimedOut, "it does not answer")))
        })
        .await
    }

    /// Bytes that nobody can guess, or in a simulation bytes from its seed.
    pub(crate) fn random<const N: usize>(&self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        match self {
            Self::Real => getrandom::fill(&mut bytes)
                .map_err(|error| error::system("get random bytes", error))?,
            Self::Simulated(node) => node.fill_randomly(&mut bytes),
        }
        Ok(bytes)
    }

    /// Says that this rank is making a call, which a simulated fault may be waiting for.
    #[inline]
    pub fn announce_call(&self) {
        if let Self::Simulated(node) = self {
            node.announce_call();
        }
    }

    /// Whether a simulated fault has ended this process, so that only destructors still run.
    #[inline]
    pub fn has_crashed(&self) -> bool {
        matches!(self, Self::Simulated(node) if node.has_crashed())
    }

    /// Whether this is a simulation.
    pub fn is_simulated(&self) -> bool {
        matches!(self, Self::Simulated(_))
    }
}

/// Every call reads it, and `Instant`'s arithmetic costs more than the reading. Rustix's way to the
/// clock crashes under Valgrind.
#[inline]
fn monotonic_time() -> Duration {
    // SAFETY: a `timespec` is plain numbers, and the call only writes to it.
    let now = unsafe {
        let mut now = std::mem::zeroed();
        libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now);
        now
    };
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}
