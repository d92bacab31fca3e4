//! Messages of any length between a worker and a server, over a group of those two.

use std::sync::Arc;
use std::time::Duration;

use rankwise_engine::buffer::{Buffers, Job};
use rankwise_engine::call::{CollectiveCommunication, digest};
use rankwise_engine::element::Element;
use rankwise_engine::executor::{Direction, Membership};
use rankwise_engine::pending::Pending;
use rankwise_engine::transport::mesh::frame;
use rankwise_engine::{Error, Result};

use super::protocol::{WithPayloads, violation};
use crate::group::{Admission, Call, CallOptions, GroupHandle};
use crate::rank::Carrier;

/// A receive must know its length, so a message begins with this many bytes: the length of its
/// text, and as much of that as fits.
const ENVELOPE: usize = 256;
const LENGTH_BYTES: usize = 4;
/// Envelopes have their own tag, so that the next can be awaited while contents still move.
const ENVELOPE_TAG: u64 = 0;
const CONTENTS_TAG: u64 = 1;

/// A message that has not begun to arrive.
pub(super) type Expected = Pending<Vec<u8>>;

pub(super) struct Link {
    group: GroupHandle,
    pub(super) timeout: Option<Duration>,
    /// The length of the largest piece, which no payload exceeds.
    largest: usize,
}

impl Link {
    /// `ends` are the ranks in `parent` of the asking and the answering end. Links with the same
    /// ends differ in their `purpose`.
    pub(super) fn open(
        parent: &GroupHandle,
        ends: [usize; 2],
        purpose: (usize, bool),
        timeout: Option<Duration>,
        largest: usize,
    ) -> Arc<Self> {
        let Membership { id, members, rank } = parent.membership();
        let (family, members) = (digest(&(id, ends, purpose)), ends.map(|end| members[end]));
        let (position, rank) = (usize::from(ends[1] == *rank), parent.rank().clone());
        let account = rank.ledger().account("parameter server");
        let group = GroupHandle::open(rank, Carrier::OwnLinks, family, members.into(), position);
        group.set_account(account);
        // `parent` itself fails with any one worker, which is not to fail the links of the others.
        group.share_aborts_with(parent);
        Arc::new(Self { group, timeout, largest })
    }

    /// Fails the link at both ends.
    pub(super) fn fail(&self, error: Error) {
        self.group.fail(error);
    }

    pub(super) async fn failed(&self) -> Error {
        self.group.failed().await
    }

    pub(super) async fn send(&self, mut message: impl WithPayloads) -> Result<()> {
        let mut text = vec![0; LENGTH_BYTES];
        rmp_serde::encode::write(&mut text, &message).map_err(|e| violation(&e.to_string()))?;
        let len =
            u32::try_from(text.len()).map_err(|_| violation("a message names too many rows"))?;
        text[..LENGTH_BYTES].copy_from_slice(&len.to_le_bytes());
        text.resize(text.len().max(ENVELOPE), 0);
        let rest = text.split_off(ENVELOPE);

        let mut texts = vec![self.post(Direction::Send, ENVELOPE_TAG, text, self.timeout).await];
        if !rest.is_empty() {
            texts.push(self.contents(Direction::Send, rest).await);
        }
        let mut payloads = Vec::new();
        for payload in message.payloads() {
            payloads
                .push(self.contents(Direction::Send, std::mem::take(&mut payload.values)).await);
        }
        for text in texts {
            text.await?;
        }
        for payload in payloads {
            payload.await?;
        }
        Ok(())
    }

    /// Gets ready for the next message. With no time-out it still fails when the peer is lost.
    pub(super) async fn expect(&self, timeout: Option<Duration>) -> Expected {
        self.post(Direction::Receive, ENVELOPE_TAG, vec![0; ENVELOPE], timeout).await
    }

    pub(super) async fn receive<M: WithPayloads>(&self, expected: Expected) -> Result<M> {
        let mut text = expected.await?;
        let len = text.first_chunk().map_or(0, |&len| u32::from_le_bytes(len)) as usize;
        if len > ENVELOPE {
            text.extend(self.contents(Direction::Receive, vec![0_u8; len - ENVELOPE]).await.await?);
        }
        let text = text.get(LENGTH_BYTES..len).unwrap_or_default();
        let mut message: M = frame::decode(text).map_err(|error| violation(&error.to_string()))?;
        let mut arriving = Vec::new();
        for payload in message.payloads() {
            if payload.len > self.largest {
                return Err(violation("a payload is larger than any variable"));
            }
            let values = self.contents(Direction::Receive, vec![0.0; payload.len]).await;
            arriving.push((payload, values));
        }
        for (payload, values) in arriving {
            payload.values = values.await?;
        }
        Ok(message)
    }

    async fn contents<T: Element>(&self, direction: Direction, values: Vec<T>) -> Pending<Vec<T>> {
        self.post(direction, CONTENTS_TAG, values, self.timeout).await
    }

    /// Queues a send or a receive, once there is room.
    async fn post<T: Element>(
        &self,
        direction: Direction,
        tag: u64,
        values: Vec<T>,
        timeout: Option<Duration>,
    ) -> Pending<Vec<T>> {
        let room = self.group.room(size_of_val(&values[..])).await;
        let buffers = match direction {
            Direction::Send => Buffers::input(values),
            Direction::Receive => Buffers::in_place(values),
        };
        let (promise, pending) = self.group.rank().promise();
        let job = Job::owned(buffers, |buffers, outcome| promise.give_back(buffers, outcome));
        let is_idle = (direction, tag, timeout) == (Direction::Receive, ENVELOPE_TAG, None);
        let communication = CollectiveCommunication::AUTO;
        let options =
            CallOptions { timeout, name: None, communication, is_idle, mode: Default::default() };
        let call = Call::Tagged(direction, 1 - self.group.membership().rank, tag);
        self.group.submit(&call, job, &options, Admission::Now(Some(room)));
        pending
    }
}
