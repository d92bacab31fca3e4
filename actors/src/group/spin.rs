//! How a group waits for its peers before it sleeps.

use std::time::Duration;

use rankwise_engine::transport::{Patience, SPIN};

use super::GroupState;
use crate::rank::Services;

/// Reading the clock costs more than looking at a link, so it is done once in this many looks.
const LOOKS_PER_READING: u32 = 32;
/// Counting shorter waits in the stats would slow the smallest calls by a tenth.
const SHORTEST_WAIT: Duration = Duration::from_micros(3);

/// A virtual machine's idle core can take this long to start. A rank that slept meanwhile would have
/// to be woken in turn, and so on for every chunk.
const SPIN_FOR_A_WAKING_PEER: Duration = Duration::from_micros(300);

/// With no other thread to run, this many yields take about two spins.
const YIELDS: u32 = 200;
/// A thread that keeps the core for this long is computing, and no rank in a call.
const TIME_SLICE: Duration = Duration::from_micros(1500);

/// Each yield to a thread that computes costs a time slice, whereas a sleeper is let in as soon as
/// it is woken. So after such a yield the next waits sleep at once, and more of them each time.
#[derive(Clone, Copy, Default)]
pub(super) struct YieldBackoff {
    waits_to_skip: u32,
    penalty: u32,
}

/// Calls that wait for their peers.
pub(super) trait Waiter {
    fn services(&self) -> &Services;

    /// Moves them on, and says whether anything happened.
    fn look(&mut self) -> bool;

    /// Whether another thread has one of them, which may share this core.
    fn is_away(&self) -> bool;

    fn take_has_woken_peer(&mut self) -> bool;

    /// Has the stats count a wait from this moment on.
    fn wait_from(&mut self, since: Duration);
}

impl Waiter for GroupState {
    fn services(&self) -> &Services {
        &self.services
    }

    #[inline]
    fn look(&mut self) -> bool {
        self.step() || self.failed.is_some()
    }

    fn is_away(&self) -> bool {
        self.collectives.is_away() || self.tagged.is_away()
    }

    fn take_has_woken_peer(&mut self) -> bool {
        self.collectives.take_has_woken_peer()
    }

    fn wait_from(&mut self, since: Duration) {
        self.begin_wait(since);
    }
}

impl GroupState {
    pub(super) fn busy_wait(&mut self) -> bool {
        let mut backoff = self.backoff;
        let has_moved = busy_wait(self, &mut backoff);
        self.backoff = backoff;
        has_moved
    }
}

/// Looks until something happens or it is time to sleep, and says whether something did.
#[inline]
pub(super) fn busy_wait(calls: &mut impl Waiter, backoff: &mut YieldBackoff) -> bool {
    match calls.services().fabric.patience {
        Patience::Spins => spin(calls),
        Patience::Yields => yield_core(calls, backoff),
        Patience::None => false,
    }
}

#[inline]
fn spin(calls: &mut impl Waiter) -> bool {
    let limit = if calls.take_has_woken_peer() { SPIN_FOR_A_WAKING_PEER } else { SPIN };
    let mut first_reading = None;
    loop {
        let is_away = calls.is_away();
        for _ in 0..if is_away { 1 } else { LOOKS_PER_READING } {
            if is_away {
                std::thread::yield_now()
            } else {
                std::hint::spin_loop()
            }
            if calls.look() {
                return true;
            }
        }
        let now = calls.services().machine.now();
        let since = *first_reading.get_or_insert(now);
        if now >= since + SHORTEST_WAIT {
            calls.wait_from(since);
        }
        if now >= since + limit {
            return false;
        }
    }
}

/// The awaited rank may be waiting for this core, and a yield is far cheaper than a sleep.
#[inline(never)]
fn yield_core(
    calls: &mut impl Waiter,
    YieldBackoff { waits_to_skip, penalty }: &mut YieldBackoff,
) -> bool {
    if *waits_to_skip > 0 {
        *waits_to_skip -= 1;
        return false;
    }
    let start = calls.services().machine.now();
    let mut before = start;
    calls.wait_from(start);
    for _ in 0..YIELDS {
        std::thread::yield_now();
        let now = calls.services().machine.now();
        if now >= std::mem::replace(&mut before, now) + TIME_SLICE {
            *penalty = (*penalty * 2).clamp(16, 4096);
            *waits_to_skip = *penalty;
            return false;
        }
        if calls.look() {
            *penalty = penalty.saturating_sub(1);
            return true;
        }
        // The arbiter's other tasks are waiting too.
        if now >= start + TIME_SLICE {
            break;
        }
    }
    false
}
