//! Events in the order of their virtual times.

use std::cmp::Ordering;
use std::collections::BinaryHeap;

use super::Nanos;

/// Events of one moment keep the order in which they were added.
pub(super) struct Agenda<E> {
    entries: BinaryHeap<Entry<E>>,
    added: u64,
}

struct Entry<E>((Nanos, u64), E);

impl<E> Agenda<E> {
    pub(super) fn new() -> Self {
        Self { entries: BinaryHeap::new(), added: 0 }
    }

    pub(super) fn add(&mut self, moment: Nanos, event: impl Into<E>) {
        self.added += 1;
        self.entries.push(Entry((moment, self.added), event.into()));
    }

    pub(super) fn next_moment(&self) -> Option<Nanos> {
        self.entries.peek().map(|Entry((moment, _), _)| *moment)
    }

    pub(super) fn pop(&mut self) -> Option<(Nanos, E)> {
        self.entries.pop().map(|Entry((moment, _), event)| (moment, event))
    }
}

/// Reversed, since the heap gives its greatest entry.
impl<E> Ord for Entry<E> {
    fn cmp(&self, other: &Self) -> Ordering {
        other.0.cmp(&self.0)
    }
}

impl<E> PartialOrd for Entry<E> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<E> PartialEq for Entry<E> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<E> Eq for Entry<E> {}
