//! One change of the job's membership. It is a regroup of no group, so that no call has to fail for it.

use std::sync::Arc;
use std::time::Duration;

use rankwise_engine::call::digest;
use rankwise_engine::pending::Pending;
use rankwise_engine::transport::GroupId;

use super::regroup::{ChangeRequest, Survivors};
use super::{Rank, RankMessage, RegroupRequest};

/// This rank's part in the change of one number. Once it is dropped undecided, the others go on without this rank.
pub struct Change {
    rank: Arc<Rank>,
    id: GroupId,
}

impl Change {
    /// `None` if this rank has opened that one before.
    pub fn open(rank: &Arc<Rank>, epoch: u64) -> Option<Self> {
        let id = rank.fabric().inbox.open(digest(&("change", epoch)));
        let change = Self { rank: rank.clone(), id };
        (id.generation == 0).then_some(change)
    }

    /// Resolves once another rank has begun to vote on it.
    pub fn begun(&self) -> Pending<()> {
        let (promise, pending) = self.rank.promise();
        self.rank.services.rank.do_send(RankMessage::AwaitVote(self.id, promise));
        pending
    }

    /// Whether this rank knows the outcome, so that voting again cannot change it.
    pub fn is_decided(&self) -> Pending<bool> {
        let (promise, pending) = self.rank.promise();
        self.rank.services.rank.do_send(RankMessage::IsDecided(self.id, promise));
        pending
    }

    /// Votes among `ranks`, of which the first `voters` count. A living rank is waited for up to `wait`.
    pub fn vote(
        &self,
        (ranks, voters): (Arc<[usize]>, usize),
        request: ChangeRequest,
        wait: Duration,
    ) -> Pending<Survivors> {
        let (promise, pending) = self.rank.promise();
        let request = RegroupRequest {
            quorum: voters / 2 + 1,
            wait,
            change: Some(Box::new((voters, request))),
            reply: Box::new(|outcome| promise.resolve(outcome)),
        };
        let message =
            RankMessage::Regroup { group: self.id, members: ranks, completed: 0, request };
        self.rank.services.rank.do_send(message);
        pending
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        self.rank.tell(&self.rank.services.rank, RankMessage::Closed { group: self.id });
    }
}
