//! What rank actors tell each other over the control links.
//!
//! A rank that has waited a while for a peer probes it. From then on the peer owes it news: that
//! their calls differ, that the group failed, or that the peer has left. If the peer dies, the
//! control link says so. Ranks that never wait exchange nothing.

use std::sync::Arc;

use rankwise_engine::Error;
use rankwise_engine::call::Signature;
use rankwise_engine::transport::GroupId;
use serde::{Deserialize, Serialize};

/// A rank's current collective.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Claim {
    pub(crate) sequence: u64,
    pub(crate) signature: Signature,
    pub(crate) members: Arc<[usize]>,
}

/// The end of a group.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Failure {
    /// The first collective that fails. The failed rank did its part of all earlier ones, so the
    /// others may still finish those.
    pub(crate) sequence: u64,
    pub(crate) error: Error,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Notice {
    /// The sender is waiting for the receiver, in a collective or else in a tagged transfer.
    Probe(Option<Claim>),
    Failed(Failure),
    /// The sender has closed the group.
    Left,
}

pub(super) type Envelope = (GroupId, Notice);
