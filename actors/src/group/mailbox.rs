//! The group actor's mailbox, which keeps calls and news in one order.
//!
//! Under one lock a call takes its room, its number and its place. Actix's own mailbox has no bound
//! in bytes, and allocates twice for each message.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;

use parking_lot::{Mutex, MutexGuard};
use rankwise_engine::Error;
use rankwise_engine::buffer::Job;
use rankwise_engine::call::CallKind;
use rankwise_engine::executor::{Collective, Direction};

use super::budget::{Budget, Room};
use super::{GroupMessage, Shared, Ticket};
use crate::rank::RegroupRequest;

/// An empty queue gives back its memory beyond this many places, since a burst may have been long.
const KEPT_PLACES: usize = 256;

#[inline]
pub(super) fn trim<T>(queue: &mut VecDeque<T>) {
    if queue.capacity() > KEPT_PLACES && queue.is_empty() {
        queue.shrink_to(KEPT_PLACES);
    }
}

/// A collective that has been admitted.
pub(super) struct Posted {
    pub(super) call: Collective,
    pub(super) job: Job,
    pub(super) ticket: Ticket,
}

pub(super) enum Letter {
    Collective(Posted),
    Tagged {
        direction: Direction,
        peer: usize,
        tag: u64,
        job: Job,
        ticket: Ticket,
    },
    /// A collective was refused. The group fails when that call's turn comes.
    Refused(Error),
    /// Fails the group if it has not failed, and has the rank actor find its survivors.
    Regroup(RegroupRequest),
    Message(GroupMessage),
}

pub(super) struct Mailbox(Mutex<Contents>);

struct Contents {
    letters: VecDeque<Letter>,
    budget: Budget,
    /// The number and kind of the last collective that was posted.
    last_call: Option<(u64, CallKind)>,
    /// Empty from when it is woken until the actor's task runs.
    actor: Option<Waker>,
    is_closed: bool,
}

/// The right to post one letter. It holds the lock.
pub(super) struct Slot<'a>(MutexGuard<'a, Contents>);

impl Mailbox {
    pub(super) fn new(max_bytes: usize) -> Self {
        let (letters, budget) = (VecDeque::new(), Budget::new(max_bytes));
        Self(Mutex::new(Contents {
            letters,
            budget,
            last_call: None,
            actor: None,
            is_closed: false,
        }))
    }

    /// `None` once the actor is gone.
    #[inline]
    pub(super) fn slot(&self) -> Option<Slot<'_>> {
        Some(Slot(self.0.lock())).filter(|slot| !slot.0.is_closed)
    }

    /// Posts a letter that is no call. It is dropped if the actor is gone.
    pub(super) fn post(&self, letter: Letter) {
        if let Some(slot) = self.slot() {
            slot.post(letter);
        }
    }

    /// Takes room for `bytes` if there is any. Otherwise `waker` is woken when there may be.
    pub(super) fn reserve(&self, bytes: usize, waker: &Waker) -> Option<Room> {
        let budget = &mut self.0.lock().budget;
        let room = budget.take(bytes);
        if room.is_none() {
            budget.wake_on_release(waker);
        }
        room
    }

    #[inline]
    pub(super) fn release(&self, room: Room) {
        let waiters = self.0.lock().budget.release(room);
        waiters.into_iter().flatten().for_each(Waker::wake);
    }

    pub(super) fn last_call(&self) -> Option<(u64, CallKind)> {
        self.0.lock().last_call
    }
}

impl Slot<'_> {
    pub(super) fn take_room(&mut self, bytes: usize) -> Option<Room> {
        self.0.budget.take(bytes)
    }

    /// Gives the number of the collective that is about to be posted.
    pub(super) fn number(&mut self, kind: CallKind) -> u64 {
        let number = self.0.last_call.map_or(0, |(last, _)| last + 1);
        self.0.last_call = Some((number, kind));
        number
    }

    #[inline(always)]
    pub(super) fn post(mut self, letter: Letter) {
        self.0.letters.push_back(letter);
        let actor = self.0.actor.take();
        drop(self);
        actor.into_iter().for_each(Waker::wake);
    }
}

/// The actor's end. Dropping it closes the mailbox, and fails the calls that are unread.
pub(super) struct Recipient {
    pub(super) shared: Arc<Shared>,
    /// Those that have been collected.
    pub(super) letters: VecDeque<Letter>,
}

impl Recipient {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self { shared, letters: VecDeque::new() }
    }

    /// Takes all letters, once the last ones are read. The actor's own task gives its `waker`.
    #[inline]
    pub(super) fn collect(&mut self, waker: Option<&Waker>) {
        let contents = &mut *self.shared.mailbox.0.lock();
        std::mem::swap(&mut contents.letters, &mut self.letters);
        if contents.actor.is_none() {
            contents.actor = waker.cloned();
        }
    }
}

impl Drop for Recipient {
    fn drop(&mut self) {
        let mut contents = self.shared.mailbox.0.lock();
        contents.is_closed = true;
        self.letters.extend(std::mem::take(&mut contents.letters));
        let (_actor, waiters) = (contents.actor.take(), contents.budget.lift());
        drop(contents);
        waiters.into_iter().for_each(Waker::wake);
        for letter in self.letters.drain(..) {
            if let Letter::Collective(Posted { job, ticket, .. })
            | Letter::Tagged { job, ticket, .. } = letter
            {
                self.shared.ledger.refuse(ticket.entry, &Error::Closed);
                job.finish(Err(Error::Closed));
            }
        }
    }
}
