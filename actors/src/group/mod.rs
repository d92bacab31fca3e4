//! The group actor, which orders and drives one group's calls, and the handle that feeds it.

mod actor;
mod budget;
mod deadlines;
mod drive;
mod handle;
mod meter;
mod patience;
mod watch;

use std::ptr::NonNull;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use actix::Message;
pub(crate) use actor::GroupActor;
pub use budget::Permit;
pub use handle::{Admission, Call, CallOptions, GroupHandle};
use rankwise_engine::Error;
use rankwise_engine::buffer::Job;
use rankwise_engine::call::CallKind;
use rankwise_engine::error::Departure;
use rankwise_engine::executor::{Collective, Direction, Membership};
use rankwise_engine::helping::TaskKey;

use tokio::sync::Notify;

use crate::rank::RegroupRequest;
use crate::rank::protocol::Notice;
use crate::stats::OpenCall;

/// What a group's handle, its actor and the rank actor all see.
pub(crate) struct Shared {
    pub(crate) membership: Membership,
    /// How many collectives have been made, above eight bits for the last one's kind.
    made: AtomicU64,
    /// Set once no new call can succeed, so that those are refused without being queued.
    failure: OnceLock<Error>,
    has_failed: Notify,
}

impl Shared {
    /// Names the actor's task.
    fn task(&self) -> TaskKey {
        NonNull::from(self).addr()
    }

    /// Gives the call's number.
    fn count_call(&self, kind: CallKind) -> u64 {
        let count = |made: u64| Some(((made >> 8) + 1) << 8 | kind as u64);
        self.made.fetch_update(Ordering::Relaxed, Ordering::Relaxed, count).unwrap_or(0) >> 8
    }

    /// The number and kind of the last collective that was made.
    pub(crate) fn last_call(&self) -> Option<(u64, CallKind)> {
        let made = self.made.load(Ordering::Relaxed);
        (made >> 8).checked_sub(1).zip(CallKind::ALL.get(usize::from(made as u8)).copied())
    }

    fn set_failure(&self, error: Error) {
        let _ = self.failure.set(error);
        self.has_failed.notify_waiters();
    }
}

/// What is kept about a call from when it is made until it is answered.
pub(crate) struct Ticket {
    kind: CallKind,
    made: Duration,
    timeout: Option<Duration>,
    permit: Permit,
    span: tracing::Span,
    entry: OpenCall,
    is_idle: bool,
    started: Option<Duration>,
    /// How long its group had stood still in all by then.
    waited_before: Duration,
}

impl Ticket {
    fn deadline(&self) -> Option<Duration> {
        self.made.checked_add(self.timeout?)
    }
}

/// The message for a collective. It is boxed, since a mailbox moves its messages several times.
pub(crate) struct Posted {
    call: Collective,
    job: Job,
    ticket: Ticket,
}

impl Message for Posted {
    type Result = ();
}

/// All other messages. They share the mailbox, and so keep their order with the collectives.
pub(crate) enum GroupMessage {
    Tagged {
        direction: Direction,
        peer: usize,
        tag: u64,
        job: Job,
        ticket: Ticket,
    },
    /// A collective was refused. The group fails when that call's turn comes.
    Refused(Error),
    /// News from a rank of the job.
    Notice(usize, Notice),
    /// A rank of the job cannot be reached. It went suddenly if it is known not to have shut down.
    Gone {
        peer: usize,
        cause: Departure,
        is_sudden: bool,
    },
    /// It can be reached after all.
    Back(usize),
    /// Fails the group if it has not failed, and has the rank actor find its survivors.
    Regroup(RegroupRequest),
    /// Fails the group now.
    Abort(Error),
    /// Stops the actor when its calls have ended, or fails them after this long.
    Close(Option<Duration>),
}

impl Message for GroupMessage {
    type Result = ();
}
