//! Holds links that peers have opened until their group asks for them.

use std::collections::{BTreeMap, BTreeSet};
use std::task::Waker;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{LinkId, Receiver};

/// Names a group alike on all its members, with no communication: each counts how often it has
/// made a group of that family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GroupId {
    /// A digest of the members, and of the group that it was split from.
    pub family: u64,
    /// How many groups of the family came before.
    pub generation: u64,
}

/// One rank's groups, and the links that wait for them. A peer may open a link before this rank
/// has made the group, or after it has dropped it.
#[derive(Default)]
pub struct Inbox(Mutex<State>);

#[derive(Default)]
struct State {
    generations: BTreeMap<u64, u64>,
    open: BTreeSet<GroupId>,
    waiting: BTreeMap<GroupId, Waiting>,
}

#[derive(Default)]
struct Waiting {
    links: BTreeMap<LinkId, Box<dyn Receiver>>,
    waker: Option<Waker>,
}

impl State {
    fn is_closed(&self, group: GroupId) -> bool {
        let made = self.generations.get(&group.family).copied().unwrap_or(0);
        group.generation < made && !self.open.contains(&group)
    }
}

impl Inbox {
    /// Names the next group of `family`.
    pub fn open(&self, family: u64) -> GroupId {
        let mut state = self.0.lock();
        let made = state.generations.entry(family).or_default();
        let group = GroupId { family, generation: *made };
        *made += 1;
        state.open.insert(group);
        group
    }

    /// Drops the group's waiting links, and any that come later.
    pub fn close(&self, group: GroupId) {
        let _dropped_after_the_lock = {
            let mut state = self.0.lock();
            state.open.remove(&group);
            state.waiting.remove(&group)
        };
    }

    /// Whether the group was made here and has been closed, as opposed to open or still to come.
    pub fn is_closed(&self, group: GroupId) -> bool {
        self.0.lock().is_closed(group)
    }

    pub(super) fn deliver(&self, link: LinkId, receiver: Box<dyn Receiver>) {
        let mut state = self.0.lock();
        if state.is_closed(link.group) {
            return;
        }
        let waiting = state.waiting.entry(link.group).or_default();
        waiting.links.insert(link, receiver);
        let waker = waiting.waker.take();
        drop(state);
        waker.into_iter().for_each(Waker::wake);
    }

    pub(super) fn take(&self, link: LinkId) -> Option<Box<dyn Receiver>> {
        self.0.lock().waiting.get_mut(&link.group)?.links.remove(&link)
    }

    pub(super) fn wake_on_delivery(&self, group: GroupId, waker: &Waker) {
        self.0.lock().waiting.entry(group).or_default().waker = Some(waker.clone());
    }
}
