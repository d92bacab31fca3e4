//! A job whose ranks join, leave and fail while it runs.
//!
//! A [`Membership`] agrees on each change in the background, and each gives a new [`View`] with a group of its
//! members. The old view's group serves until its users move on together, which an
//! [`ElasticSequencer`](crate::ElasticSequencer) does by itself. `docs/membership.md` has the rules.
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
pub(crate) use changes::become_member;
use changes::{Changes, Wish};
use events::Subscribers;
pub use events::{Event, Events};
use futures_channel::mpsc::{UnboundedSender, unbounded};
use rankwise_actors::rank::Change;
use rankwise_engine::error;
pub use view::View;

use crate::{Group, Pending, Result, Route, Session};

/// One rank's part in deciding who belongs to the job. It can be cloned and used from any thread.
///
/// The rank takes part until it leaves, is left out or shuts down, or until this and all its views are dropped.
#[derive(Clone)]
pub struct Membership {
    session: Session,
    wishes: UnboundedSender<Wish>,
    subscribers: Arc<Subscribers>,
}

impl Membership {
    /// Starts it, and gives the first view, whose group is [`Session::world`]. Each rank of the job calls this
    /// once, and none waits for another.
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

    /// The ranks of the latest view, or `None` once this rank's part has ended.
    pub fn members(&self) -> Option<Vec<usize>> {
        self.subscribers.members()
    }

    /// Where a new process can dial this rank, for its `cluster.join`. Ranks without TCP have no address.
    pub fn address(&self) -> Option<String> {
        self.session.runtime().fabric().joiners.as_ref()?.address()
    }

    /// A stream of what happens from now on. It starts with the latest [`Event::Changed`].
    pub fn events(&self) -> Events {
        let (sender, events) = unbounded();
        self.subscribers.add(Box::new(move |event| {
            let _ = event.map(|event| sender.unbounded_send(event));
            !sender.is_closed()
        }));
        Events(events)
    }

    /// Sends an actix actor what [`events`](Self::events) would give. It holds the address until the last event,
    /// so the actor does not stop for want of others.
    pub fn subscribe(&self, recipient: actix::Recipient<Event>) {
        self.subscribers.add(Box::new(move |event| {
            event.into_iter().for_each(|event| recipient.do_send(event));
            recipient.connected()
        }));
    }

    /// Leaves the job, which is no failure and shrinks its quorum. It resolves once the members have agreed.
    ///
    /// The others may still use the last view that this rank was in. So go on making its calls until
    /// [`View::advance`] gives `None` or the sequencer returns, and shut the session down then.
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

/// The group of a later view, with the settings and the label of an `earlier` one.
fn group_of(earlier: &Group, epoch: u64, members: Arc<[usize]>) -> Result<Group> {
    earlier.successor(rankwise_engine::call::digest(&("view", epoch)), members)
}
