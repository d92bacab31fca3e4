//! Time, behind a trait so that a simulation can supply its own.

use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use rustix::time::{ClockId, clock_gettime};

/// A source of time. A moment is the time since some fixed start.
pub trait Clock: Send + Sync {
    /// The present moment.
    fn now(&self) -> Duration;

    /// A future that resolves at or after `moment`.
    fn sleep_until(&self, moment: Duration) -> LocalBoxFuture<'static, ()>;
}

/// The machine's monotonic clock, with tokio's timers.
pub struct SystemClock;

impl Clock for SystemClock {
    /// Every call reads it twice, and `Instant`'s arithmetic costs more than the reading.
    fn now(&self) -> Duration {
        let now = clock_gettime(ClockId::Monotonic);
        Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
    }

    fn sleep_until(&self, moment: Duration) -> LocalBoxFuture<'static, ()> {
        Box::pin(tokio::time::sleep(moment.saturating_sub(self.now())))
    }
}
