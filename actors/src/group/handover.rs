//! Who has a group's state, and when its actor must be woken. All of this is under the mailbox's lock.
//!
//! Whoever takes the state drives the group, and gives it back soon. No command and no unfinished call may be
//! left with the state unless the actor is woken.

use std::collections::VecDeque;
use std::task::Waker;

pub(super) struct Handover<L, S> {
    pub(super) commands: VecDeque<L>,
    /// `None` while it is taken.
    state: Option<S>,
    /// `None` from when it is woken until the actor's task runs.
    actor: Option<Waker>,
    is_closed: bool,
}

impl<L, S> Handover<L, S> {
    /// The state counts as taken until the actor has made it.
    pub(super) fn new() -> Self {
        Self { commands: VecDeque::new(), state: None, actor: None, is_closed: false }
    }

    pub(super) fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Gives the actor to wake. If the state is taken, that is left to whoever gives it back.
    #[must_use]
    #[inline(always)]
    pub(super) fn post(&mut self, command: L) -> Option<Waker> {
        self.commands.push_back(command);
        self.actor.take_if(|_| self.state.is_some())
    }

    /// Posts a command that its sender will read itself if it gets the state.
    #[inline(always)]
    pub(super) fn post_and_take(&mut self, command: L) -> Option<S> {
        self.commands.push_back(command);
        self.state.take()
    }

    #[inline]
    pub(super) fn take_if(&mut self, wants: impl FnOnce(&mut S) -> bool) -> Option<S> {
        self.state.take_if(wants)
    }

    /// Takes the state for a call that skips the commands, so there must be none.
    #[inline]
    pub(super) fn take_if_idle(&mut self, is_idle: impl FnOnce(&S) -> bool) -> Option<S> {
        self.state.take_if(|state| self.commands.is_empty() && is_idle(state))
    }

    #[inline]
    pub(super) fn take_for_actor(&mut self, waker: &Waker) -> Option<S> {
        self.actor.get_or_insert_with(|| waker.clone());
        self.state.take()
    }

    /// Gives the actor to wake, or the state to drop if the actor is gone.
    #[inline]
    pub(super) fn give_back(&mut self, state: S, needs_actor: bool) -> Result<Option<Waker>, S> {
        if self.is_closed {
            return Err(state);
        }
        self.state = Some(state);
        Ok(self.actor.take_if(|_| needs_actor || !self.commands.is_empty()))
    }

    /// Gives the actor to wake, and the state to drop unless it is taken.
    pub(super) fn close(&mut self) -> (Option<Waker>, Option<S>) {
        self.is_closed = true;
        (self.actor.take(), self.state.take())
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;
    use std::task::{Poll, Waker};

    use loom::sync::{Arc, Mutex};

    use super::Handover;

    /// Calls are numbers.
    #[derive(Default)]
    struct Calls {
        unfinished: Vec<u32>,
        finished: Vec<u32>,
    }

    #[derive(Clone)]
    struct Group(Arc<Mutex<Handover<u32, Calls>>>);

    impl Group {
        fn with<T>(&self, act: impl FnOnce(&mut Handover<u32, Calls>) -> T) -> T {
            act(&mut self.0.lock().unwrap())
        }

        fn take(
            &self,
            how: impl FnOnce(&mut Handover<u32, Calls>) -> Option<Calls>,
        ) -> Option<Calls> {
            self.with(|it| {
                let mut calls = how(it)?;
                calls.unfinished.extend(it.commands.drain(..));
                Some(calls)
            })
        }

        /// Only the actor finishes the calls that have stalled, and it wakes itself for the end.
        fn give_back(&self, mut calls: Calls, stalls: bool, is_actor: bool) {
            if !stalls {
                calls.finished.append(&mut calls.unfinished);
            }
            let needs_actor = !is_actor && (stalls || calls.finished.len() == 3);
            let actor = self.with(|it| it.give_back(calls, needs_actor));
            actor.into_iter().flatten().for_each(Waker::wake);
        }

        fn post(&self, call: u32) {
            self.with(|it| it.post(call)).into_iter().for_each(Waker::wake);
        }

        fn call_blocking(&self, call: u32, stalls: bool) {
            let idle = self.take(|it| it.take_if_idle(|calls| calls.unfinished.is_empty()));
            let own = idle.map(|calls| Calls { unfinished: vec![call], ..calls });
            if let Some(calls) = own.or_else(|| self.take(|it| it.post_and_take(call))) {
                self.give_back(calls, stalls, false);
            }
        }

        fn run_actor(&self) -> Vec<u32> {
            self.give_back(Calls::default(), false, true);
            loom::future::block_on(poll_fn(|task| {
                let Some(calls) = self.take(|it| it.take_for_actor(task.waker())) else {
                    return Poll::Pending;
                };
                if calls.finished.len() + calls.unfinished.len() == 3 {
                    return Poll::Ready([calls.finished, calls.unfinished].concat());
                }
                self.give_back(calls, false, true);
                Poll::Pending
            }))
        }
    }

    /// Loom reports a lost wake-up as a deadlock.
    #[test]
    fn in_every_interleaving_each_call_runs_once_and_in_its_threads_order() {
        for stalls in [[false, false], [false, true], [true, false], [true, true]] {
            let mut model = loom::model::Builder::new();
            model.preemption_bound = Some(3);
            model.check(move || {
                let group = Group(Arc::new(Mutex::new(Handover::new())));
                let (first, second) = (group.clone(), group.clone());
                let callers = [
                    loom::thread::spawn(move || {
                        first.post(1);
                        first.call_blocking(2, stalls[0]);
                    }),
                    loom::thread::spawn(move || second.call_blocking(3, stalls[1])),
                ];
                let mut order = group.run_actor();
                callers.into_iter().for_each(|caller| caller.join().unwrap());
                order.retain(|&call| call != 3);
                assert_eq!(order, [1, 2]);
            });
        }
    }
}
