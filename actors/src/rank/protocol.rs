//! What rank actors tell each other over the control links.
//!
//! A rank that has waited a while for a peer probes it. From then on the peer owes it news: that
//! their calls differ, that the group failed, or that the peer has left. If the peer dies, the
//! control link says so, and if it falls silent, the heartbeats do.

use std::sync::Arc;

use rankwise_engine::Error;
use rankwise_engine::call::{CallKind, Signature};
use rankwise_engine::error::Departure;
use rankwise_engine::library::StoreEntry;
use rankwise_engine::transport::{GroupId, Lane};
use serde::{Deserialize, Serialize};

use super::overlay::Path;
use super::regroup::Vote;
use crate::stats::Note;

/// A rank's current collective.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Claim {
    pub(crate) sequence: u64,
    pub(crate) signature: Signature,
    /// A digest of the members in their order.
    pub(crate) order: u64,
    /// They are only listed for a peer whose digest differs.
    pub(crate) members: Option<Arc<[usize]>>,
}

/// The end of a group.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    /// The first collective that fails. The failed rank did its part of all earlier ones, so the
    /// others may still finish those.
    pub(crate) sequence: u64,
    pub(crate) error: Error,
}

/// How far a rank has come in a group.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Presence {
    /// The number and kind of the last collective that it made.
    pub(crate) last_call: Option<(u64, CallKind)>,
    /// The ranks that it is itself waiting for.
    pub(crate) awaited: Vec<usize>,
}

/// A message that waits to be received, and whose length the receiver does not know.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Offer {
    pub(crate) tag: u64,
    /// It counts the sender's offers in the group.
    pub number: u64,
    /// The message's length in bytes.
    pub len: u64,
}

/// A message about one group.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Notice {
    /// The sender is waiting for the receiver, in a collective or else in a tagged transfer.
    Probe(Option<Claim>),
    /// The group has failed.
    Failed(Failure),
    /// The sender has closed the group.
    Left,
    /// A call has timed out, and the sender wants to know who never made it.
    RollCall,
    /// The answer to a roll call.
    Present(Presence),
    /// The sender has long waited for data on this lane's link, and asks how much has been written to it.
    AskWritten(Lane),
    /// The answer, in bytes.
    Written(Lane, u64),
    /// A step in agreeing on the survivors.
    Vote(Vote),
    /// The sender has work for this round of a sequencer's calls.
    WantRound(u64),
    /// The sender has a message for the receiver.
    Offer(Offer),
}

impl Notice {
    /// Whether its sender waits for an answer.
    pub(super) fn is_question(&self) -> bool {
        matches!(self, Self::Probe(_) | Self::RollCall | Self::AskWritten(_) | Self::Vote(_))
    }
}

/// A loss, as the rank that watches the lost one reports it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Accusation {
    pub(crate) accuser: usize,
    /// It grows with each of the accuser's reports, so that a rank passes each on once.
    pub(crate) number: usize,
    pub(crate) rank: usize,
    pub(crate) cause: Departure,
}

/// A relayed message, with those of its recipients that lie beyond this hop.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Envelope {
    pub(crate) sender: usize,
    /// The sender's count, or in a receipt that of the message which has arrived.
    pub(crate) number: u64,
    pub(crate) recipients: Vec<usize>,
    pub(crate) path: Path,
    pub(crate) content: Relayed,
}

/// What can be relayed. It may arrive twice, and out of order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Relayed {
    /// Its receipt is the sign of life.
    Ping,
    /// A step in agreeing on a group's survivors.
    Vote(GroupId, Vote),
    /// A message has arrived.
    Receipt,
    /// The recipient is said to be lost. This gets no receipt, and is not sent again.
    Recheck,
    /// The answer to that.
    Alive,
}

/// Anything that travels on a control link.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ControlMessage {
    /// Asks for a sign of life.
    Ping,
    /// Gives one.
    Pong,
    /// The sender is shutting down, so its end is no death.
    Goodbye,
    /// A rank has died or fallen silent.
    Lost(Accusation),
    /// A large group has failed. Every rank of the job passes this on, since members may have closed the group.
    Failed(GroupId, Failure),
    /// A message that goes by way of other ranks.
    Relay(Envelope),
    /// News of a group.
    Group(GroupId, Notice),
    /// A step in the survey of this number.
    Survey(u64, Note),
    /// What a library needs to connect some ranks.
    StoreEntry(StoreEntry),
}
