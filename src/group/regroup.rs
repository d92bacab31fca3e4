//! Going on with the survivors of a failed group.

use std::sync::Arc;
use std::time::Duration;

use rankwise_actors::rank::regroup::Survivors;
use rankwise_actors::rank::{Carrier, RegroupRequest};
use rankwise_engine::call::digest;
use rankwise_engine::error;

use super::Group;
use crate::{Error, Pending, Result, Route};

/// The wait of a group whose calls have no deadline.
const DEFAULT_WAIT: Duration = Duration::from_secs(600);

/// The options of [`Group::regroup`]. All members should pass the same.
#[derive(Clone, Debug, Default)]
pub struct Regroup {
    min_ranks: Option<usize>,
    wait: Option<Duration>,
}

impl Regroup {
    /// Sets the fewest survivors that may form the new group, from 1 to the old group's size. The default is a strict
    /// majority. With fewer, both sides of a network partition may go on, each unaware of the other.
    #[must_use]
    pub fn min_ranks(self, ranks: usize) -> Self {
        Self { min_ranks: Some(ranks), ..self }
    }

    /// Sets how long to wait for a member that is alive but has not called [`Group::regroup`], before going on without
    /// it. The default is the group's time-out, or 10 minutes if it has none. Members that are known to be lost are not
    /// waited for.
    #[must_use]
    pub fn max_wait(self, wait: Duration) -> Self {
        Self { wait: Some(wait), ..self }
    }
}

/// The result of [`Group::regroup`]. All ranks whose regroup succeeded agree on it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Regrouped {
    /// The new group. It has the survivors in their old order, and the old group's settings and label.
    pub group: Group,
    /// The global ranks of the old group's members that are not in the new group.
    pub lost: Vec<usize>,
    /// How many of the old group's collectives every survivor completed. Some survivors may have
    /// completed the next one too, and should discard its result.
    pub completed_calls: u64,
}

impl Group {
    /// Forms a new group of this group's surviving members, like `dist.shrink_group`, but it finds out by itself which
    /// were lost. Each survivor calls it, usually after a call has failed. If the old group has not failed yet, this
    /// fails it.
    ///
    /// It gives [`Error::Regroup`] if too few remain, if they do not agree in time, if the others went on without this
    /// rank, or on the MPI back end. A rank that dies meanwhile may still be a member: then the new group fails, and
    /// can regroup in turn.
    #[doc(alias = "shrink_group")]
    pub fn regroup(&self, terms: Regroup) -> Pending<Regrouped> {
        let (promise, pending) = self.runtime().promise();
        let quorum = terms.min_ranks.unwrap_or(self.size() / 2 + 1);
        if !(1..=self.size()).contains(&quorum) {
            let reason = format!("min_ranks must be from 1 to {}, not {quorum}", self.size());
            promise.resolve(Err(error::refused(self.job_rank(), "a regroup", reason)));
            return pending;
        }
        if self.runtime().library(Carrier::Session) == Some(Route::Mpi) {
            promise
                .resolve(Err(error::regroup("MPI cannot go on after a failure; restart the job")));
            return pending;
        }
        let (rank, old) = (Arc::downgrade(self.runtime()), self.handle.membership().clone());
        let (settings, account) = (self.settings.clone(), self.handle.account());
        let regrouped = move |Survivors { members, completed, .. }| -> Result<_> {
            let lost = old.members.iter().copied().filter(|rank| !members.contains(rank)).collect();
            let position = members.iter().position(|&rank| rank == old.members[old.rank]);
            let (rank, position) = rank.upgrade().zip(position).ok_or(Error::Closed)?;
            // A name of its own, so that nothing of the old group is taken for the new one's.
            let group = Self::open(rank, Some(digest(&old.id)), members, position, settings);
            group.handle.set_account(account);
            Ok(Regrouped { group, lost, completed_calls: completed })
        };
        self.handle.regroup(RegroupRequest {
            quorum,
            wait: terms.wait.unwrap_or(self.regroup_wait()),
            change: None,
            reply: Box::new(|outcome| promise.resolve(outcome.and_then(regrouped))),
        });
        pending
    }

    /// How long a member that is alive but takes no part is waited for by default.
    pub(crate) fn regroup_wait(&self) -> Duration {
        self.timeout().unwrap_or(DEFAULT_WAIT)
    }
}
