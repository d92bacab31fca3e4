//! Elastic membership: a job whose ranks join, leave and fail while it runs.
//!
//! Each rank starts a [`Membership`], which agrees with the others on every change in the background. Each change gives
//! a new [`View`], which has a group of the current members. After a planned change, the old view's group keeps working
//! until all members move on together, with [`View::advance`] or through an
//! [`ElasticSequencer`](crate::ElasticSequencer). `docs/membership.md` has the rules.
//!
//! ```
//! use rankwise::ReduceOp;
//! use rankwise::membership::Membership;
//! use rankwise::sim::{Fault, Simulation};
//!
//! let simulation = Simulation::new(3, 7).fault(Fault::restart(0).at_call(2));
//! let report = simulation.run(async |session| -> rankwise::Result<usize> {
//!     let (_membership, mut view) = Membership::start(&session)?;
//!     loop {
//!         let newest = view.group().all_reduce(vec![session.rank() as u32], ReduceOp::Max).await;
//!         if newest == Ok(vec![3]) {
//!             return Ok(view.group().size());
//!         }
//!         view = view.advance().await?.expect("this rank does not leave");
//!     }
//! })?;
//! assert_eq!(Vec::from_iter(report.results()), [(1, &Ok(3)), (2, &Ok(3)), (3, &Ok(3))]);
//! # Ok::<_, rankwise::Error>(())
//! ```

mod actor;
mod changes;
mod events;
pub(crate) mod report;
mod view;

use std::fmt;
use std::sync::Arc;

pub use actor::{Advance, Call, CallActor, CallContext};
use changes::{Changes, Wish};
use events::Subscribers;
pub use events::{Event, Events};
use futures_channel::mpsc::{UnboundedSender, unbounded};
use rankwise_actors::rank::Change;
use rankwise_engine::error;
pub use view::View;

use crate::{Pending, Result, Route, Session};

/// One rank's handle to the job's elastic membership, which tracks the ranks that join, leave and fail, with no restart
/// of the others. It can be cloned and used from any thread.
///
/// The rank takes part until it leaves, is left out by the others or shuts down, or until all clones of this handle and
/// all its [`View`]s are dropped.
#[derive(Clone)]
pub struct Membership {
    session: Session,
    wishes: UnboundedSender<Wish>,
    subscribers: Arc<Subscribers>,
}

impl Membership {
    /// Starts this rank's membership, and returns it with the first view, whose group is [`Session::world`]. Each rank
    /// of the job calls this once, and it does not wait for the others. It fails on the MPI back end, and on a second
    /// call for one session.
    pub fn start(session: &Session) -> Result<(Self, View)> {
        Self::with_roll_call(session, None)
    }

    /// A rank leaves by itself once a call of this name has timed out because it never made it.
    pub(crate) fn with_roll_call(
        session: &Session,
        roll_call: Option<&'static str>,
    ) -> Result<(Self, View)> {
        let (world, epoch) = (session.world(), session.epoch());
        let refuse = |reason| error::refused(session.rank(), "a membership", reason);
        world.runtime().waiting().check_process()?;
        if world.library() == Some(Route::Mpi) {
            return Err(refuse("MPI's ranks cannot change"));
        }
        let change = Change::open(world.runtime(), epoch + 1)
            .ok_or_else(|| refuse("this session has had one already"))?;
        let (wishes, wished) = unbounded();
        let subscribers = Arc::new(Subscribers::new(epoch, world.members()));
        report::subscribe(session, &subscribers);
        let (mut changes, first) = Changes::new(epoch, world.clone(), subscribers.clone(), wished);
        changes.roll_call = roll_call;
        drop(session.spawn(|| changes.run(change)));
        let view = View::new(first, wishes.clone());
        Ok((Self { session: session.clone(), wishes, subscribers }, view))
    }

    /// Returns the global ranks of the latest view's members, or `None` once this rank is no longer a member.
    pub fn members(&self) -> Option<Vec<usize>> {
        self.subscribers.members()
    }

    /// Returns this rank's `host:port`, which a new process can put in its `cluster.join`. It is `None` if this rank
    /// does not listen on TCP.
    pub fn address(&self) -> Option<String> {
        self.session.runtime().fabric().joiners.as_ref()?.address()
    }

    /// Returns a stream of the membership's events from now on. The first is the latest [`Event::Changed`], or
    /// [`Event::Ended`] if this rank is no longer a member.
    pub fn events(&self) -> Events {
        let (sender, events) = unbounded();
        self.subscribers.add(Box::new(move |event| {
            let _ = event.map(|event| sender.unbounded_send(event));
            !sender.is_closed()
        }));
        Events(events)
    }

    /// Sends an actix actor the membership's events, starting with the latest [`Event::Changed`]. It holds `recipient`
    /// until [`Event::Ended`], which keeps the actor alive even if it has no other address.
    pub fn subscribe(&self, recipient: actix::Recipient<Event>) {
        self.subscribers.add(Box::new(move |event| {
            event.into_iter().for_each(|event| recipient.do_send(event));
            recipient.connected()
        }));
    }

    /// Asks for this rank to leave the job as planned, which fails no call and lowers the majority that later changes
    /// need. The result finishes once the members have agreed, and fails if this rank's membership ends in an error
    /// first.
    ///
    /// The others may still be using the last view that this rank was in. So go on making that view's calls until
    /// [`View::advance`] gives `None` or the sequencer returns, and only then shut the session down.
    pub fn leave(&self) -> Pending<()> {
        let (promise, pending) = self.session.runtime().promise();
        self.subscribers.at_end(promise);
        let _ = self.wishes.unbounded_send(Wish::Leave);
        pending
    }
}

impl fmt::Debug for Membership {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Membership(rank {} of {:?})", self.session.rank(), self.members())
    }
}
