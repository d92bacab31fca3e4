//! The group actor, which orders and drives one group's calls, and the handle that feeds it.

mod actor;
mod budget;
mod caller;
mod dead_links;
mod deadlines;
mod deferred;
mod dependents;
mod drive;
mod handle;
mod handover;
mod mailbox;
mod meter;
mod news;
mod spin;
mod state;
mod watch;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use actor::GroupActor;
pub use budget::Permit;
pub use deferred::Filled;
pub use handle::{Admission, Call, CallOptions, GroupHandle};
use parking_lot::Mutex;
use rankwise_engine::Error;
use rankwise_engine::call::CallKind;
use rankwise_engine::error::Departure;
use rankwise_engine::executor::Membership;
use state::GroupState;
use tokio::sync::Notify;

use self::budget::Room;
use self::deferred::Deferred;
use self::dependents::Dependent;
use self::mailbox::{Command, Mailbox};
use self::news::News;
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
    news: News,
    /// Whether anything has watched all members, and whether anything has waited for some outside a call.
    is_watched: AtomicBool,
    is_awaited: AtomicBool,
    dependents: Mutex<Vec<Dependent>>,
    /// Held so that a failure reaches this group through a parent that has been dropped.
    parent: OnceLock<Arc<Self>>,
}

impl Shared {
    fn new(membership: Membership, mailbox: Mailbox, ledger: Arc<Ledger>) -> Self {
        Self {
            membership,
            mailbox,
            ledger,
            failure: OnceLock::new(),
            has_failed: Notify::new(),
            news: News::default(),
            is_watched: AtomicBool::new(false),
            is_awaited: AtomicBool::new(false),
            dependents: Mutex::default(),
            parent: OnceLock::new(),
        }
    }

    /// Whether it must hear of a loss even while it has no call.
    pub(crate) fn wants_news(&self) -> bool {
        (self.is_watched.load(Ordering::Relaxed) || self.is_awaited.load(Ordering::Relaxed))
            && self.failure.get().is_none()
    }

    /// Posts `message` to the group's actor, if that is still there.
    pub(crate) fn tell(&self, message: GroupMessage) {
        self.mailbox.post(Command::Message(message));
    }

    /// The number and kind of the last collective that was made.
    pub(crate) fn last_call(&self) -> Option<(u64, CallKind)> {
        self.mailbox.last_call()
    }

    fn set_failure(&self, error: Error) {
        let _ = self.failure.set(error.clone());
        self.has_failed.notify_waiters();
        self.fail_dependents(&error);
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
    deferred: Option<Box<Deferred>>,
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
    /// Asks these ranks of the job to say when they go.
    Watch(Vec<usize>),
    /// Fails the group now.
    Abort(Error),
    /// Stops the actor when its calls have ended, or fails them after this long.
    Close(Option<Duration>),
}
