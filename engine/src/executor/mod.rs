//! Runs calls over data links, one cache-sized step at a time, on any transport, or hands
//! them to a library.

mod borrowed;
mod collective;
mod external;
mod in_flight;
mod lane;
mod request;
mod round;
mod rounds;
mod staged;
mod tagged;
mod transfers;

use std::sync::Arc;
use std::task::Context;

pub use borrowed::Borrowed;
pub use collective::Collectives;
pub use request::{Collective, Counts, Request};
pub(crate) use round::Memory;
pub use tagged::{Direction, Transfer};
pub use transfers::Transfers;

use crate::call::Difference;
use crate::transport::{Fabric, GroupId, Lane, LinkError, Links};
use crate::work::WorkError;

/// A group as one of its members sees it.
#[derive(Clone, Debug)]
pub struct Membership {
    /// The group's name on the wire.
    pub id: GroupId,
    /// The job's rank of each member, in the group's order.
    pub members: Arc<[usize]>,
    /// This rank's place among them.
    pub rank: usize,
}

impl Membership {
    fn links(&self, fabric: &Arc<Fabric>, lane: Lane) -> Links {
        Links::new(fabric.clone(), self.id, self.members.clone(), lane)
    }
}

/// Why a call cannot go on with a peer, given as a rank of the group.
#[derive(Debug)]
pub struct Fault {
    /// The peer.
    pub peer: usize,
    /// What happened.
    pub cause: Cause,
}

/// What went wrong with a peer.
#[derive(Debug)]
pub enum Cause {
    /// Its link closed or broke.
    Link(LinkError),
    /// It sent a message of another call. Only the control links can tell how the calls differ.
    OtherCall,
    /// It disagrees with us about the named call.
    Differs(String, Box<Difference>),
    /// A library or a device failed. The peer may be this rank itself.
    WorkError(Box<WorkError>),
}

impl Fault {
    fn failure<T: Into<WorkError>>(peer: usize) -> impl Fn(T) -> Self {
        move |failure| Self { peer, cause: Cause::WorkError(Box::new(failure.into())) }
    }

    fn link(peer: usize) -> impl Fn(LinkError) -> Self {
        move |error| Self { peer, cause: Cause::Link(error) }
    }
}

/// What a call is waiting for.
#[derive(Clone, Copy, Debug)]
pub enum Wait {
    /// For this peer to take what we send.
    Sending(usize),
    /// For this peer to send.
    Receiving(usize),
}

impl Wait {
    /// The peer, as a rank of the group.
    pub fn peer(self) -> usize {
        let (Self::Sending(peer) | Self::Receiving(peer)) = self;
        peer
    }

    fn is_on_the_wire(self, links: &Links) -> bool {
        matches!(self, Self::Receiving(peer) if links.has_receiver(peer))
    }

    fn wake_on_progress(self, links: &mut Links, context: &mut Context<'_>) -> Result<(), Fault> {
        match self {
            Self::Sending(peer) => links.sender(peer).and_then(|s| s.wake_on_progress(context)),
            Self::Receiving(peer) => links.wake_on_arrival(peer, context),
        }
        .map_err(Fault::link(self.peer()))
    }
}
