//! The group actor's mailbox, which keeps calls and news in one order, and the group's state between drives.
//!
//! Under one lock a call takes its room, its number and its place. Actix's own mailbox has no bound
//! in bytes, and allocates twice for each message.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Poll, Waker};

use parking_lot::{Mutex, MutexGuard};
use rankwise_engine::Error;
use rankwise_engine::buffer::Job;
use rankwise_engine::call::CallKind;
use rankwise_engine::executor::{Collective, Direction};
use rankwise_engine::fork::Process;

use super::budget::{Budget, Room};
use super::handover::Handover;
use super::{GroupMessage, GroupState, Shared, Ticket};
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

pub(super) enum Command {
    Collective(Posted),
    Tagged {
        direction: Direction,
        peer: usize,
        tag: u64,
        job: Job,
        ticket: Ticket,
    },
    /// Fails the group once the collectives before it have ended.
    Refused(Error),
    /// Fails the group if it has not failed, and has the rank actor find its survivors.
    Regroup(RegroupRequest),
    Message(GroupMessage),
}

/// In a forked child it is closed, since a thread that the child lacks may hold the lock.
pub(super) struct Mailbox(Mutex<Contents>, Process);

type State = Box<GroupState>;

struct Contents {
    handover: Handover<Command, State>,
    budget: Budget,
    /// The number and kind of the last collective that was made.
    last_call: Option<(u64, CallKind)>,
}

impl Contents {
    #[inline]
    fn number(&mut self, kind: CallKind) -> u64 {
        let number = self.last_call.map_or(0, |(last, _)| last + 1);
        self.last_call = Some((number, kind));
        number
    }

    /// Gives it all commands. It has read its last ones.
    #[inline]
    fn with_commands(&mut self, mut state: State) -> State {
        std::mem::swap(&mut self.handover.commands, &mut state.recipient.commands);
        state
    }
}

/// The right to post one command. It holds the lock.
pub(super) struct Slot<'a>(MutexGuard<'a, Contents>);

impl Mailbox {
    pub(super) fn new(max_bytes: usize) -> Self {
        let (handover, budget) = (Handover::new(), Budget::new(max_bytes));
        Self(Mutex::new(Contents { handover, budget, last_call: None }), Process::current())
    }

    /// `None` once the actor is gone.
    #[inline]
    pub(super) fn slot(&self) -> Option<Slot<'_>> {
        (!self.1.has_forked())
            .then(|| Slot(self.0.lock()))
            .filter(|slot| !slot.0.handover.is_closed())
    }

    /// The state with all commands, unless a caller has it. It is ready with none once the state is gone.
    #[inline]
    pub(super) fn take_for_actor(&self, waker: &Waker) -> Poll<Option<State>> {
        let mut contents = self.0.lock();
        match contents.handover.take_for_actor(waker) {
            Some(state) => Poll::Ready(Some(contents.with_commands(state))),
            None if contents.handover.is_closed() => Poll::Ready(None),
            None => Poll::Pending,
        }
    }

    /// The state with all commands, if it is here and `wants` says so.
    #[inline]
    pub(super) fn take_if(&self, wants: impl FnOnce(&mut State) -> bool) -> Option<State> {
        let mut contents = self.0.lock();
        contents.handover.take_if(wants).map(|state| contents.with_commands(state))
    }

    /// The state of a group that has nothing else to do, and the number of the collective that it now runs.
    #[inline]
    pub(super) fn take_idle(&self, kind: CallKind) -> Option<(State, u64)> {
        let mut contents = self.0.lock();
        let state = contents.handover.take_if_idle(|state| state.is_idle())?;
        Some((state, contents.number(kind)))
    }

    #[inline]
    pub(super) fn give_back(&self, state: State, needs_actor: bool) {
        let outcome = self.0.lock().handover.give_back(state, needs_actor);
        if let Ok(Some(actor)) = outcome {
            actor.wake();
        }
    }

    pub(super) fn has_commands(&self) -> bool {
        !self.0.lock().handover.commands.is_empty()
    }

    /// Takes no more commands, and drops the state now or when it is given back.
    pub(super) fn close(&self) {
        let (actor, _state) = self.0.lock().handover.close();
        actor.into_iter().for_each(Waker::wake);
    }

    /// Posts a command that is no call. It is dropped if the actor is gone.
    pub(super) fn post(&self, command: Command) {
        if let Some(slot) = self.slot() {
            slot.post(command);
        }
    }

    /// Takes room for `bytes` if there is any. Otherwise `waker` is woken when there may be.
    pub(super) fn reserve(&self, bytes: usize, waker: &Waker) -> Option<Room> {
        if self.1.has_forked() {
            return Some(Room::default());
        }
        let budget = &mut self.0.lock().budget;
        let room = budget.take(bytes);
        if room.is_none() {
            budget.wake_on_release(waker);
        }
        room
    }

    #[inline]
    pub(super) fn release(&self, room: Room) {
        if self.1.has_forked() {
            return;
        }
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
        self.0.number(kind)
    }

    #[inline(always)]
    pub(super) fn post(mut self, command: Command) {
        let actor = self.0.handover.post(command);
        drop(self);
        actor.into_iter().for_each(Waker::wake);
    }

    /// Wakes nobody, and gives the state with all commands unless another thread has it.
    #[inline(always)]
    pub(super) fn post_and_take(mut self, command: Command) -> Option<State> {
        self.0.handover.post_and_take(command).map(|state| self.0.with_commands(state))
    }
}

/// The actor's end. Dropping it closes the mailbox, and fails the calls that are unread.
pub(super) struct Recipient {
    pub(super) shared: Arc<Shared>,
    /// Those that have been collected.
    pub(super) commands: VecDeque<Command>,
}

impl Recipient {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self { shared, commands: VecDeque::new() }
    }

    /// Takes the commands that have come since the state was taken.
    pub(super) fn collect(&mut self) {
        self.commands.append(&mut self.shared.mailbox.0.lock().handover.commands);
    }
}

impl Drop for Recipient {
    fn drop(&mut self) {
        self.shared.mailbox.close();
        self.collect();
        let waiters = self.shared.mailbox.0.lock().budget.lift();
        waiters.into_iter().for_each(Waker::wake);
        for command in self.commands.drain(..) {
            if let Command::Collective(Posted { job, ticket, .. })
            | Command::Tagged { job, ticket, .. } = command
            {
                self.shared.ledger.refuse(ticket.entry, &Error::Closed);
                job.finish(Err(Error::Closed));
            }
        }
    }
}
