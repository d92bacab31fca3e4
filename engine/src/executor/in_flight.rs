//! A group's stream-ordered calls that have been answered, and that the device has yet to finish.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Context;

use crate::call::Mode;
use crate::device::{Event, Placed};
use crate::library::{Claim, Communicator, Turn};
use crate::work::{Work, WorkError};

/// A host that is this many calls of a group ahead of its device waits.
const MAX_CALLS: usize = 1024;

pub(super) struct Flight {
    pub(super) end: Arc<Event>,
    /// They keep the memory of other libraries alive.
    pub(super) buffers: Arc<Placed>,
    /// What keeps calls that need a vote from starting beside it.
    pub(super) _order: (Option<Claim>, Option<Turn>),
}

/// Oldest first, which is the order in which their stream ends them.
#[derive(Default)]
pub(super) struct InFlight {
    calls: VecDeque<Flight>,
    /// Waits for the oldest on the device's thread.
    watch: Option<Work<()>>,
    /// How many have ended since that was last asked.
    pub(super) ended: usize,
}

impl InFlight {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    /// Whether a call may start behind these.
    #[inline]
    pub(super) fn admits(&self, mode: Mode) -> bool {
        let needs_no_vote = mode.is_in_program_order || mode.skips_library;
        self.is_empty() || mode.is_stream_ordered && needs_no_vote && self.calls.len() < MAX_CALLS
    }

    pub(super) fn push(&mut self, flight: Flight) {
        self.calls.push_back(flight);
    }

    /// Says whether a call has ended.
    pub(super) fn step(&mut self, communicator: &Arc<dyn Communicator>) -> Result<bool, WorkError> {
        let has_ended = self.watch.as_ref().and_then(Work::take).transpose()?.is_some();
        if has_ended {
            self.watch = None;
            self.calls.pop_front();
            self.ended += 1;
        }
        if let (None, Some(oldest)) = (&self.watch, self.calls.front()) {
            let (held, end) = (communicator.clone(), oldest.end.clone());
            self.watch = Some(
                communicator
                    .owner()
                    .send(async move |work_state| held.finish(Ok(end), work_state).await),
            );
        }
        Ok(has_ended)
    }

    pub(super) fn wake_on_progress(&self, context: &Context<'_>) {
        self.watch.iter().for_each(|watch| watch.wake_at_end(context));
    }

    /// Aborts them, so that the streams that wait for them go on.
    pub(super) fn abandon(&mut self, communicator: &Arc<dyn Communicator>) {
        if !self.is_empty() {
            self.watch = None;
            communicator.interrupt(true);
            keep_until_drained(communicator, self.calls.drain(..).map(|it| it.buffers).collect());
        }
    }
}

/// Keeps `buffers` until the stream of a communicator that is being aborted has let go of them.
pub(super) fn keep_until_drained(communicator: &Arc<dyn Communicator>, buffers: Vec<Arc<Placed>>) {
    if communicator.stream().is_some() {
        let held = communicator.clone();
        drop(communicator.owner().send(async move |work_state| {
            work_state.keep(Box::new(buffers));
            held.finish(Err(crate::Error::Closed.into()), work_state).await
        }));
    }
}
