//! Waiting without the GIL, and with an ear for Ctrl-C.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use crate::errors::raise;

const BETWEEN_CHECKS: Duration = Duration::from_millis(20);

/// Has `wait` wait for a short time again and again, until it gives something or `limit` has passed.
pub(crate) fn interruptibly<T: Send>(
    py: Python<'_>,
    limit: Option<Duration>,
    mut wait: impl FnMut(Duration) -> Option<T> + Send,
) -> PyResult<Option<T>> {
    let start = Instant::now();
    loop {
        let left = limit.map_or(Duration::MAX, |limit| limit.saturating_sub(start.elapsed()));
        if left.is_zero() {
            return Ok(None);
        }
        match py.detach(|| wait(left.min(BETWEEN_CHECKS))) {
            None => py.check_signals()?,
            found => return Ok(found),
        }
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// An exception from a signal's handler drops the future.
pub(crate) fn block_on<T: Send>(
    py: Python<'_>,
    future: impl Future<Output = rankwise::Result<T>> + Send,
) -> PyResult<T> {
    let (mut future, waker) = (pin!(future), Waker::from(Arc::new(Unpark(thread::current()))));
    let outcome = interruptibly(py, None, |time| {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(outcome) => Some(outcome),
            Poll::Pending => {
                thread::park_timeout(time);
                None
            }
        }
    });
    outcome?.unwrap_or(Err(rankwise::Error::Closed)).map_err(|error| raise(py, &error))
}
