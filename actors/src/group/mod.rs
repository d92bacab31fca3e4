//! The group actor, which orders and drives one group's calls, and the handle that feeds it.

mod actor;
mod budget;
mod caller;
mod dead_links;
mod deadlines;
mod drive;
mod handle;
mod handover;
mod mailbox;
mod meter;
mod spin;
mod state;
mod watch;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use actor::GroupActor;
pub use budget::Permit;
pub use handle::{Admission, Call, CallOptions, GroupHandle};
use rankwise_engine::Error;
use rankwise_engine::call::CallKind;
use rankwise_engine::error::Departure;
use rankwise_engine::executor::Membership;
use state::GroupState;
use tokio::sync::Notify;

use self::budget::Room;
use self::mailbox::{Letter, Mailbox};
use crate::rank::protocol::Notice;
use crate::stats::{Ledger, OpenCall};

/// What a group's handle, its actor and the rank actor all see.
pub(crate) struct Shared {
    pub(crate) membership: Membership,
    mailbox: Mailbox,
    ledger: Arc<Ledger>,
    /// Set once no new call can succeed, so that those are refused without being queued.
    failure: OnceLock<Error>,
    has_failed: Notify,
}

impl Shared {
    /// Posts `message` to the group's actor, if that is still there.
    pub(crate) fn tell(&self, message: GroupMessage) {
        self.mailbox.post(Letter::Message(message));
    }

    /// The number and kind of the last collective that was made.
    pub(crate) fn last_call(&self) -> Option<(u64, CallKind)> {
        self.mailbox.last_call()
    }

    fn set_failure(&self, error: Error) {
        let _ = self.failure.set(error);
        self.has_failed.notify_waiters();
    }
}

/// What is kept about a call from when it is made until it is answered.
struct Ticket {
    kind: CallKind,
    made: Duration,
    timeout: Option<Duration>,
    room: Room,
    /// Boxed, since it is large and mostly absent.
    span: Option<Box<tracing::Span>>,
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

/// News and orders, mostly from the rank actor.
pub(crate) enum GroupMessage {
    /// News from a rank of the job.
    Notice(usize, Notice),
    /// A rank of the job cannot be reached. It went suddenly if it is known not to have shut down.
    Gone { peer: usize, cause: Departure, is_sudden: bool },
    /// It can be reached after all.
    Back(usize),
    /// Fails the group now.
    Abort(Error),
    /// Stops the actor when its calls have ended, or fails them after this long.
    Close(Option<Duration>),
}
