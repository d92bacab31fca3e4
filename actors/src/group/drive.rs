//! The loop that moves a group's calls: it works while there is work, spins a little, then sleeps.

use std::task;

use super::GroupState;

/// Steps in one poll. Each moves a chunk, so other tasks get a turn every few milliseconds.
pub(super) const STEPS_PER_POLL: u32 = 64;

impl GroupState {
    /// Does what can be done now, on the actor's own task.
    pub(super) fn drive(&mut self, task: &mut task::Context<'_>) {
        self.drives_in_a_row = 0;
        self.read_mail();
        // Spinning pays only when a peer is about to answer, and not on a wake-up by a timer or a notice.
        let may_spin = std::mem::take(&mut self.has_yielded);
        self.move_calls(may_spin, Some(task));
    }

    /// Without the actor's `task`, it sets no timer and waits on no link. It does not spin after an answer, whose
    /// caller may be waiting for this thread.
    pub(super) fn move_calls(
        &mut self,
        mut may_spin: bool,
        mut task: Option<&mut task::Context<'_>>,
    ) {
        for _ in 0..STEPS_PER_POLL {
            if !self.is_busy() {
                return self.fail_if_due();
            }
            if self.step() || (may_spin && self.busy_wait()) {
                may_spin = !self.answer_finished();
                continue;
            }
            let Some(task) = &mut task else { return };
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
        if let Some(task) = task {
            self.show_running();
            task.waker().wake_by_ref();
            self.check_deadlines();
        }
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
        self.is_watching_links = true;
        let outcomes = [
            (!self.watch.collective_is_blocked).then(|| self.collectives.wake_on_progress(task)),
            (!self.watch.tagged_is_blocked).then(|| self.tagged.wake_on_progress(task)),
        ];
        for fault in outcomes.into_iter().flatten().filter_map(Result::err) {
            self.on_fault(fault);
        }
    }
}
