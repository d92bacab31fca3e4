//! How a group waits for its peers before it sleeps.

use std::time::Duration;

use rankwise_engine::transport::{Patience, SPIN};

use super::GroupState;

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
#[derive(Default)]
pub(super) struct Courtesy {
    waits_to_skip: u32,
    penalty: u32,
}

impl GroupState {
    /// Steps until something happens or it is time to sleep, and says whether something did.
    pub(super) fn linger(&mut self) -> bool {
        match self.services.fabric.patience {
            Patience::Spins => self.spin(),
            Patience::Yields => self.give_way(),
            Patience::None => false,
        }
    }

    fn spin(&mut self) -> bool {
        let limit =
            if self.collectives.take_has_woken_peer() { SPIN_FOR_A_WAKING_PEER } else { SPIN };
        let mut first_reading = None;
        while self.failed.is_none() {
            // The thread that has the call may share this core.
            let is_away = self.collectives.is_away() || self.tagged.is_away();
            for _ in 0..if is_away { 1 } else { LOOKS_PER_READING } {
                if is_away {
                    std::thread::yield_now()
                } else {
                    std::hint::spin_loop()
                }
                if self.step() {
                    return true;
                }
            }
            let now = self.services.machine.now();
            let since = *first_reading.get_or_insert(now);
            if now >= since + SHORTEST_WAIT {
                self.begin_wait(since);
            }
            if now >= since + limit {
                break;
            }
        }
        false
    }

    /// The awaited rank may be waiting for this core, and a yield is far cheaper than a sleep.
    fn give_way(&mut self) -> bool {
        if self.courtesy.waits_to_skip > 0 {
            self.courtesy.waits_to_skip -= 1;
            return false;
        }
        let start = self.services.machine.now();
        let mut before = start;
        self.begin_wait(start);
        for _ in 0..YIELDS {
            std::thread::yield_now();
            let (now, Courtesy { waits_to_skip, penalty }) =
                (self.services.machine.now(), &mut self.courtesy);
            if now >= std::mem::replace(&mut before, now) + TIME_SLICE {
                *penalty = (*penalty * 2).clamp(16, 4096);
                *waits_to_skip = *penalty;
                return false;
            }
            if self.step() {
                self.courtesy.penalty = self.courtesy.penalty.saturating_sub(1);
                return true;
            }
            // The arbiter's other tasks are waiting too.
            if now >= start + TIME_SLICE {
                break;
            }
        }
        false
    }
}
