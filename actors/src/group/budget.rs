//! The bound on a group's queued bytes.

use std::sync::Arc;
use std::task::Waker;

use super::Shared;

/// What a queued call is taken to cost beside its buffers, so that empty calls are bounded too.
const CALL_OVERHEAD: usize = 512;
/// Calls of over half the limit that do not fit have seats outside it. There are two, since a send
/// and a receive may each need the other to be out.
const OVERSIZED_SEATS: usize = 2;

pub(super) struct Budget {
    limit: usize,
    used: usize,
    oversized: usize,
    waiters: Vec<Waker>,
    is_lifted: bool,
}

/// One call's part of a budget, which must be released.
#[derive(Default)]
pub(super) struct Room {
    cost: usize,
    is_oversized: bool,
}

impl Budget {
    pub(super) fn new(limit: usize) -> Self {
        Self { limit, used: 0, oversized: 0, waiters: Vec::new(), is_lifted: false }
    }

    /// Takes room for `bytes` if there is any.
    #[inline]
    pub(super) fn take(&mut self, bytes: usize) -> Option<Room> {
        let cost = bytes.saturating_add(CALL_OVERHEAD);
        let is_oversized = cost > self.limit - self.used;
        if !is_oversized {
            self.used += cost;
        } else if cost > self.limit / 2 && self.oversized < OVERSIZED_SEATS {
            self.oversized += 1;
        } else {
            return self.is_lifted.then(Room::default);
        }
        Some(Room { cost, is_oversized })
    }

    pub(super) fn wake_on_release(&mut self, waker: &Waker) {
        if !self.waiters.iter().any(|known| known.will_wake(waker)) {
            self.waiters.push(waker.clone());
        }
    }

    /// Gives the waiters, if there are any.
    #[inline]
    pub(super) fn release(&mut self, room: Room) -> Option<Vec<Waker>> {
        if room.is_oversized {
            self.oversized -= 1;
        } else {
            self.used -= room.cost;
        }
        (!self.waiters.is_empty()).then(|| std::mem::take(&mut self.waiters))
    }

    /// Ends the bound, so that nobody waits for a group that is gone, and gives the waiters.
    pub(super) fn lift(&mut self) -> Vec<Waker> {
        self.is_lifted = true;
        std::mem::take(&mut self.waiters)
    }
}

/// Room for one call in a group's queue, until it is used or dropped.
pub struct Permit {
    shared: Arc<Shared>,
    room: Option<Room>,
}

impl Permit {
    pub(super) fn new(shared: Arc<Shared>, room: Room) -> Self {
        Self { shared, room: Some(room) }
    }

    /// The room, if it is enough for `bytes`.
    pub(super) fn redeem(mut self, bytes: usize) -> Option<Room> {
        self.room.take_if(|room| bytes.saturating_add(CALL_OVERHEAD) <= room.cost)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.room.take().into_iter().for_each(|room| self.shared.mailbox.release(room));
    }
}
