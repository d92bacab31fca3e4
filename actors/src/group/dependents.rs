//! Groups that fail with the one that they are built on.

use std::sync::{Arc, Weak};

use rankwise_engine::Error;
use rankwise_engine::error::Departure;

use super::{GroupHandle, GroupMessage, Shared};

pub(super) struct Dependent {
    group: Weak<Shared>,
    shares: fn(&Error) -> bool,
}

impl Shared {
    /// Fails the group now, on all its members.
    pub(super) fn abort(&self, error: Error) {
        self.tell(GroupMessage::Abort(error.clone()));
        self.set_failure(error);
    }

    /// Whether its parent has failed with `error`, and so has reported that already.
    pub(super) fn has_inherited(&self, error: &Error) -> bool {
        let mut ancestors = std::iter::successors(self.parent.get(), |group| group.parent.get());
        ancestors.any(|group| group.failure.get() == Some(error))
    }

    /// A group that is only closed leaves its dependents alone, and still passes on its own parent's failure.
    pub(super) fn fail_dependents(&self, error: &Error) {
        if *error == Error::Closed {
            return;
        }
        let failing =
            Vec::from_iter(self.dependents.lock().extract_if(.., |it| (it.shares)(error)));
        failing.iter().filter_map(|it| it.group.upgrade()).for_each(|it| it.abort(error.clone()));
    }
}

impl GroupHandle {
    /// Has this group fail whenever `parent` does.
    pub fn depend_on(&self, parent: &Self) {
        self.attach(&parent.shared, |_| true);
    }

    /// Has this group fail when a rank aborts or regroups the one that `sibling` is built on.
    pub(crate) fn share_aborts_with(&self, sibling: &Self) {
        let is_abort =
            |it: &Error| matches!(it, Error::RankLost { cause: Departure::Aborted(_), .. });
        sibling.shared.parent.get().iter().for_each(|parent| self.attach(parent, is_abort));
    }

    fn attach(&self, parent: &Arc<Shared>, shares: fn(&Error) -> bool) {
        let _ = self.shared.parent.set(parent.clone());
        let mut dependents = parent.dependents.lock();
        dependents.retain(|it| it.group.strong_count() > 0);
        dependents.push(Dependent { group: Arc::downgrade(&self.shared), shares });
        drop(dependents);
        parent.failure.get().iter().for_each(|error| parent.fail_dependents(error));
    }
}
