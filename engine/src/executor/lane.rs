//! The messages that a library carries one way between this rank and a peer. The two form a group of
//! their own, whose calls are those messages, so they take turns with other calls as collectives do.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{Collective, Collectives, Direction, Fault, Membership, Transfer};
use crate::call::{CallKind, CollectiveCommunication, Layout, Mode, Signature, digest};
use crate::element::DType;
use crate::library::Backend;
use crate::transport::{Fabric, GroupId, Traffic};

pub(super) struct Lane<T> {
    pub(super) pair: Collectives,
    /// The ticket of the message that is under way.
    running: Option<T>,
    queue: VecDeque<Transfer<T>>,
    sequence: u64,
    place: (Arc<Fabric>, GroupId),
}

/// Both ends have compared the message already.
const MESSAGE: Signature = Signature {
    kind: CallKind::Send,
    dtype: DType::U8,
    layout: Layout::Even(0),
    op: None,
    root: None,
    communication: CollectiveCommunication::AUTO,
    name: None,
    mode: Mode::PLAIN,
};

impl<T> Lane<T> {
    pub(super) fn new(
        fabric: &Arc<Fabric>,
        backend: Arc<Backend>,
        group: &Membership,
        peer: usize,
        direction: Direction,
    ) -> Self {
        let rank = usize::from(direction == Direction::Receive);
        let mut members = [group.members[peer]; 2];
        members[rank] = fabric.rank;
        let id = fabric.inbox.open(digest(&(group.id, members)));
        let pair = Collectives::new(
            fabric,
            Some(backend),
            &Membership { id, members: members.into(), rank },
        );
        Self {
            pair,
            running: None,
            queue: VecDeque::new(),
            sequence: 0,
            place: (fabric.clone(), id),
        }
    }

    pub(super) fn push(&mut self, transfer: Transfer<T>) {
        self.queue.push_back(transfer);
    }

    pub(super) fn tickets(&self) -> impl Iterator<Item = &T> {
        self.running.iter().chain(self.queue.iter().map(|transfer| &transfer.ticket))
    }

    /// Moves the first message on, and says whether it moved.
    pub(super) fn step(
        &mut self,
        traffic: &mut Traffic,
        finished: &mut Vec<Transfer<T>>,
    ) -> Result<bool, Fault> {
        if let Some(Transfer { job, ticket }) = self.queue.pop_front_if(|_| self.running.is_none())
        {
            self.pair.start(
                Collective { signature: MESSAGE, reducer: None, offsets: None },
                job,
                self.sequence,
            );
            (self.running, self.sequence) = (Some(ticket), self.sequence + 1);
        }
        let moved = self.pair.step()?;
        let Some(job) = self.pair.take_finished() else { return Ok(moved) };
        let Traffic { sent, received } = self.pair.take_traffic();
        (traffic.sent, traffic.received) = (traffic.sent + sent, traffic.received + received);
        finished.extend(self.running.take().map(|ticket| Transfer { job, ticket }));
        Ok(true)
    }

    /// Closes it, and takes its messages.
    pub(super) fn abandon(&mut self, has_failed: bool) -> impl Iterator<Item = Transfer<T>> {
        let running = self.pair.abandon(has_failed).zip(self.running.take());
        running
            .map(|(job, ticket)| Transfer { job, ticket })
            .into_iter()
            .chain(self.queue.drain(..))
    }
}

impl<T> Drop for Lane<T> {
    fn drop(&mut self) {
        self.place.0.inbox.close(self.place.1);
    }
}
