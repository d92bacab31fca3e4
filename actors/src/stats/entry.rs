//! One call, from when it is entered in the ledger until it has ended.

use std::sync::Arc;
use std::time::Duration;

use rankwise_engine::Error;
use rankwise_engine::call::CallKind;
use rankwise_engine::transport::Traffic;

use super::{CallRecord, CallState};

/// Stands for a label of groups.
#[derive(Clone, Copy, Debug)]
pub struct Account(pub(crate) usize);

/// Where a call stands among its group's calls.
#[derive(Clone, Copy, Debug)]
pub enum Place {
    /// It is the collective of this number.
    Number(u64),
    /// It goes to or comes from this rank of the job, with this tag.
    Tagged(usize, u64),
    /// It was refused.
    Nowhere,
}

/// What is known of a call when it is made.
#[derive(Clone, Debug)]
pub struct NewCall {
    /// Its group's label.
    pub account: Account,
    /// What it is.
    pub kind: CallKind,
    /// Its place.
    pub place: Place,
    /// The caller's name for it.
    pub name: Option<Arc<str>>,
    /// The bytes of its buffers.
    pub bytes: usize,
    /// When it was made.
    pub made: Duration,
    /// Whether it waits for work to come, so that its times say nothing about the job's speed.
    pub is_idle: bool,
}

/// How a call went.
pub struct Ending<'a> {
    /// When its turn came, if it did.
    pub started: Option<Duration>,
    /// When it was answered.
    pub ended: Duration,
    /// How long it stood still.
    pub waited: Duration,
    /// What the transport carried for it.
    pub traffic: Traffic,
    /// Why it failed.
    pub error: Option<&'a Error>,
}

/// The key of a call's entry, which stays open until the ledger is given it back.
#[must_use]
pub struct OpenCall(pub(super) usize);

pub(super) struct Entry {
    /// Gives the order in which the calls were made.
    pub(super) serial: u64,
    pub(super) call: NewCall,
    pub(super) started: Option<Duration>,
    pub(super) ended: Option<Duration>,
    pub(super) waiting_for: Vec<usize>,
    pub(super) error: Option<Box<Error>>,
}

impl Entry {
    pub(super) fn record(&self, rank: usize, labels: &[String], now: Duration) -> CallRecord {
        let NewCall { account, kind, place, bytes, made, .. } = self.call;
        let state = match (self.started, self.ended, &self.error) {
            (.., Some(_)) => CallState::Failed,
            (_, Some(_), None) => CallState::Done,
            (Some(_), None, None) => CallState::Running,
            (None, None, None) => CallState::Queued,
        };
        let (number, peer, tag) = match place {
            Place::Number(number) => (Some(number), None, None),
            Place::Tagged(peer, tag) => (None, Some(peer), Some(tag)),
            Place::Nowhere => (None, None, None),
        };
        let awaited_peer = peer.filter(|_| state != CallState::Done);
        CallRecord {
            group: labels[account.0].clone(),
            name: self.call.name.as_deref().map(str::to_owned),
            age: now.saturating_sub(made),
            latency: self.ended.unwrap_or(now).saturating_sub(made),
            waiting_for: self.waiting_for.iter().copied().chain(awaited_peer).collect(),
            error: self.error.as_ref().map(ToString::to_string),
            rank,
            kind,
            number,
            peer,
            tag,
            bytes,
            state,
        }
    }
}
