//! Time, behind a trait so that a simulation can supply its own.

use std::time::{Duration, Instant};

use futures_util::future::LocalBoxFuture;

/// A source of time. A moment is the time since the clock was made.
pub trait Clock: Send + Sync {
    /// The present moment.
    fn now(&self) -> Duration;

    /// A future that resolves at or after `moment`.
    fn sleep_until(&self, moment: Duration) -> LocalBoxFuture<'static, ()>;
}

/// The machine's monotonic clock, with tokio's timers.
pub struct SystemClock(Instant);

impl Default for SystemClock {
    fn default() -> Self {
        Self(Instant::now())
    }
}

impl Clock for SystemClock {
    fn now(&self) -> Duration {
        self.0.elapsed()
    }

    fn sleep_until(&self, moment: Duration) -> LocalBoxFuture<'static, ()> {
        Box::pin(tokio::time::sleep(moment.saturating_sub(self.now())))
    }
}
