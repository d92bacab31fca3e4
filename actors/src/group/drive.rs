//! The loop that moves a group's calls: it works while there is work, spins a little, then sleeps.

use std::task::{self, Poll};

use super::GroupState;

/// Steps in one poll. Each moves a chunk, so other tasks get a turn every few milliseconds.
const STEPS_PER_POLL: u32 = 64;

impl GroupState {
    /// Does what can be done now. It is ready once the group has closed.
    pub(super) fn drive(&mut self, task: &mut task::Context<'_>) -> Poll<()> {
        self.move_calls(task);
        if self.is_closing && !self.is_busy() { Poll::Ready(()) } else { Poll::Pending }
    }

    fn move_calls(&mut self, task: &mut task::Context<'_>) {
        // Spinning pays only when a peer is about to answer. It is skipped on a wake-up by a timer
        // or a notice, and after an answer, whose caller may be waiting for this thread.
        let mut may_spin = std::mem::take(&mut self.has_yielded);
        for _ in 0..STEPS_PER_POLL {
            if !self.is_busy() {
                return self.fail_if_due();
            }
            if self.step() || (may_spin && self.linger()) {
                may_spin = !self.answer_finished();
                continue;
            }
            self.wake_on_progress(task);
            if !self.step() {
                let now = self.services.machine.now();
                self.begin_wait(now);
                self.show_running();
                return self.keep_watch(task);
            }
            may_spin = !self.answer_finished();
        }
        self.has_yielded = true;
        self.show_running();
        task.waker().wake_by_ref();
        self.check_deadlines();
    }

    /// Moves both lanes on, and says whether anything happened.
    pub(super) fn step(&mut self) -> bool {
        let mut moved =
            self.start_next() || self.collectives.is_finished() || !self.tagged.finished.is_empty();
        if self.failed.is_none() && !self.watch.collective_is_blocked {
            match self.collectives.step() {
                Ok(stepped) => moved |= stepped,
                Err(fault) => {
                    self.watch.collective_is_blocked = true;
                    self.on_fault(fault);
                }
            }
            if !self.in_flight.is_empty() {
                self.end_flights();
            }
        }
        if self.failed.is_none() && !self.watch.tagged_is_blocked && self.tagged.is_in_use() {
            match self.tagged.step() {
                Ok(stepped) => moved |= stepped || !self.tagged.finished.is_empty(),
                Err(fault) => {
                    self.watch.tagged_is_blocked = true;
                    self.on_fault(fault);
                }
            }
        }
        if moved {
            self.watch.has_changed = true;
            self.end_wait();
        }
        moved
    }

    fn wake_on_progress(&mut self, task: &mut task::Context<'_>) {
        let outcomes = [
            (!self.watch.collective_is_blocked).then(|| self.collectives.wake_on_progress(task)),
            (!self.watch.tagged_is_blocked).then(|| self.tagged.wake_on_progress(task)),
        ];
        for fault in outcomes.into_iter().flatten().filter_map(Result::err) {
            self.on_fault(fault);
        }
    }
}
