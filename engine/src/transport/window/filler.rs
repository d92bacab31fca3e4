//! Chooses how frames are written into the ring.
//!
//! Between cores that share a cache, plain stores are twice as fast as stores to main memory. Between
//! dies or sockets it is the other way round. A virtual machine hides which holds, and its host may
//! change that at any time, so the sender now and then times a frame of each kind.

use std::sync::atomic::{Ordering, fence};
use std::time::Instant;

use crate::kernel;

/// A shorter frame is too quick to time, and has nothing to gain.
const LEAST_BYTES: usize = 2048;
/// How many times as long plain stores must take to be given up, since the others also slow the reader.
const MARGIN: f32 = 1.35;
/// Trials in a row that change the choice. Fewer may be chance.
const UPSETS: u8 = 3;
/// Frames between trials. They get rarer while they confirm the choice.
const PAUSES: [u32; 2] = [4, 128];

#[derive(Default)]
pub(super) struct Filler {
    skips_caches: bool,
    upsets: u8,
    pause: u32,
    frames_to_trial: u32,
    /// Within a trial, the seconds for each byte that the chosen kind has taken.
    to_beat: Option<f32>,
}

impl Filler {
    pub(super) fn fill(&mut self, from: &[u8], frame: &mut [u8]) {
        if from.len() < LEAST_BYTES {
            return frame.copy_from_slice(from);
        }
        let skips_caches = self.skips_caches != self.to_beat.is_some();
        let copy = if skips_caches { kernel::copy_past_caches } else { kernel::copy };
        if self.frames_to_trial > 0 {
            self.frames_to_trial -= 1;
            return copy(from, frame);
        }
        let start = Instant::now();
        copy(from, frame);
        // Plain stores may still be waiting for their lines.
        fence(Ordering::SeqCst);
        self.record(start.elapsed().as_secs_f32() / from.len() as f32);
    }

    fn record(&mut self, cost: f32) {
        let Some(to_beat) = self.to_beat.take() else {
            self.to_beat = Some(cost);
            return;
        };
        let [plain, skipping] = if self.skips_caches { [cost, to_beat] } else { [to_beat, cost] };
        let is_upset = (plain > skipping * MARGIN) != self.skips_caches;
        self.upsets = if is_upset { self.upsets + 1 } else { 0 };
        if self.upsets == UPSETS {
            (self.skips_caches, self.upsets) = (!self.skips_caches, 0);
        }
        self.pause = if is_upset { 0 } else { self.pause * 2 }.clamp(PAUSES[0], PAUSES[1]);
        self.frames_to_trial = self.pause;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_three_clear_wins_in_a_row_change_the_choice() {
        let mut filler = Filler::default();
        let choices = [0.5, 0.5, 0.9, 0.5, 0.5, 0.5, 2.0, 1.1, 1.1, 1.1].map(|other| {
            filler.record(1.0);
            filler.record(other);
            u8::from(filler.skips_caches)
        });
        assert_eq!(choices, [0, 0, 0, 0, 0, 1, 1, 1, 1, 0]);
    }
}
