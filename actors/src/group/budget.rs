//! The bound on a group's queued bytes.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;

/// What a queued call is taken to cost beside its buffers, so that empty calls are bounded too.
const CALL_OVERHEAD: usize = 512;
/// Calls of over half the limit that do not fit have seats outside it. There are two, since a send
/// and a receive may each need the other to be out.
const OVERSIZED_SEATS: usize = 2;

pub(super) struct Budget {
    pub(super) limit: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    used: usize,
    oversized: usize,
    waiters: Vec<Waker>,
}

/// Room for one call in a group's queue, until it is dropped.
pub struct Permit {
    budget: Arc<Budget>,
    cost: usize,
    is_oversized: bool,
}

impl Budget {
    pub(super) fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, state: Mutex::default() })
    }

    /// Takes room for `bytes` if there is any. Otherwise `waker` is woken when there may be.
    pub(super) fn take(self: &Arc<Self>, bytes: usize, waker: Option<&Waker>) -> Option<Permit> {
        let cost = bytes.saturating_add(CALL_OVERHEAD);
        let mut state = self.state.lock();
        let is_oversized = cost > self.limit - state.used;
        if !is_oversized {
            state.used += cost;
        } else if cost > self.limit / 2 && state.oversized < OVERSIZED_SEATS {
            state.oversized += 1;
        } else {
            let is_new = |waker: &&Waker| !state.waiters.iter().any(|known| known.will_wake(waker));
            let waker = waker.filter(is_new).cloned();
            state.waiters.extend(waker);
            return None;
        }
        Some(Permit { budget: self.clone(), cost, is_oversized })
    }

    pub(super) fn poll_take(self: &Arc<Self>, bytes: usize, context: &Context<'_>) -> Poll<Permit> {
        self.take(bytes, Some(context.waker())).map_or(Poll::Pending, Poll::Ready)
    }
}

impl Permit {
    pub(super) fn covers(&self, bytes: usize) -> bool {
        bytes.saturating_add(CALL_OVERHEAD) <= self.cost
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut state = self.budget.state.lock();
        if self.is_oversized {
            state.oversized -= 1;
        } else {
            state.used -= self.cost;
        }
        let waiters = std::mem::take(&mut state.waiters);
        drop(state);
        waiters.into_iter().for_each(Waker::wake);
    }
}
