//! The parameter-server actor: it takes messages, keeps deadlines, and answers when it may.

use std::sync::Arc;
use std::time::Duration;

use actix::{Actor, ActorFutureExt, AsyncContext, Context, Handler, WrapFuture};
use rankwise_engine::machine::Machine;
use rankwise_engine::pending::Promise;
use rankwise_engine::{Error, Result, error};

use super::link::Link;
use super::protocol::{Incoming, Reply, Request};
use super::state::{State, Wish};

/// The senders that an actor still serves.
pub(super) struct Senders {
    is_served: Vec<bool>,
    /// Resolved when there are none.
    finished: Option<Promise<()>>,
}

impl Senders {
    pub(super) fn new(count: usize, finished: Promise<()>) -> Self {
        Self { is_served: vec![true; count], finished: Some(finished) }
    }

    /// Whether a message is to be read. A goodbye or a loss is its sender's last.
    pub(super) fn admit(&mut self, Incoming { sender, requests, .. }: &Incoming) -> bool {
        let is_last = |requests: &Vec<_>| matches!(requests.last(), Some(Request::Goodbye));
        let is_last = requests.as_ref().map_or(true, is_last);
        let was_served = self.is_served[*sender];
        self.is_served[*sender] &= !is_last;
        if is_last && !self.is_served.contains(&true) {
            self.finish(Ok(()));
        }
        was_served
    }

    fn finish(&mut self, outcome: Result<()>) {
        if let Some(finished) = self.finished.take() {
            finished.resolve(outcome);
        }
    }
}

struct Waiter {
    wish: Wish,
    reply: Promise<Reply>,
    since: Duration,
}

pub(super) struct ServerActor {
    state: State,
    senders: Senders,
    links: Vec<Arc<Link>>,
    /// In the order in which they came.
    waiters: Vec<Waiter>,
    machine: Machine,
    timeout: Option<Duration>,
    last_incoming: Duration,
    has_timer: bool,
    failure: Option<Error>,
}

impl ServerActor {
    pub(super) fn new(
        state: State,
        senders: Senders,
        links: Vec<Arc<Link>>,
        machine: Machine,
        timeout: Option<Duration>,
    ) -> Self {
        let waiters = Vec::new();
        Self {
            state,
            senders,
            links,
            waiters,
            machine,
            timeout,
            last_incoming: Duration::ZERO,
            has_timer: false,
            failure: None,
        }
    }

    fn read(&mut self, sender: usize, requests: Result<Vec<Request>>) -> Result<Wish> {
        let mut requests = match requests {
            Ok(requests) => requests.into_iter(),
            Err(cause) => return self.state.lose(sender, cause).map(|()| Wish::Nothing),
        };
        requests.try_fold(Wish::Nothing, |_, request| self.state.take(sender, request))
    }

    fn answer_waiters(&mut self) -> Result<()> {
        let (slowest, mut index) = (self.state.advance()?, 0);
        while let Some(waiter) = self.waiters.get(index) {
            match self.state.grant(&waiter.wish, slowest)? {
                Some(reply) => self.waiters.remove(index).reply.resolve(Ok(reply)),
                None => index += 1,
            }
        }
        Ok(())
    }

    /// Fails if a waiter is overdue, and otherwise sets a timer for when one may be.
    fn keep_deadline(&mut self, context: &mut Context<Self>) {
        let Some(timeout) = self.timeout else { return };
        // The others may train for as long as they like after one has left, but not stand still. That
        // deadline comes last, since a worker that waits in a step knows better whom to blame.
        let wait = |waiter: &Waiter| match waiter.wish {
            Wish::AllLeft => (self.last_incoming, timeout.saturating_mul(2)),
            _ => (waiter.since, timeout),
        };
        let due = |waiter: &Waiter| wait(waiter).0.saturating_add(wait(waiter).1);
        let Some(first) = self.waiters.iter().min_by_key(|waiter| due(waiter)) else { return };
        let (due, limit) = (due(first), wait(first).1);
        if self.machine.now() >= due {
            let (call, laggards) = self.state.laggards(&first.wish);
            self.fail(error::timeout(self.state.rank, call, limit, laggards, Vec::new()));
        } else if !std::mem::replace(&mut self.has_timer, true) {
            // No waiter that comes meanwhile is due before this.
            let due = due.min(self.machine.after(timeout));
            context.spawn(self.machine.sleep_until(due).into_actor(self).map(
                |(), actor, context| {
                    actor.has_timer = false;
                    actor.keep_deadline(context);
                },
            ));
        }
    }

    /// Also tells the workers that are not waiting, since this rank may be gone when they next ask.
    fn fail(&mut self, error: Error) {
        self.links.iter().for_each(|link| link.fail(error.clone()));
        self.waiters.drain(..).for_each(|waiter| waiter.reply.resolve(Err(error.clone())));
        self.senders.finish(Err(error.clone()));
        self.failure = Some(error);
    }
}

impl Actor for ServerActor {
    type Context = Context<Self>;
}

impl Handler<Incoming> for ServerActor {
    type Result = ();

    fn handle(&mut self, incoming: Incoming, context: &mut Context<Self>) {
        if let Some(failure) = &self.failure {
            return incoming
                .reply
                .into_iter()
                .for_each(|reply| reply.resolve(Err(failure.clone())));
        }
        if !self.senders.admit(&incoming) {
            return;
        }
        let (wish, outcome) = match self.read(incoming.sender, incoming.requests) {
            Ok(wish) => (wish, Ok(())),
            Err(error) => (Wish::Nothing, Err(error)),
        };
        let since = self.machine.now();
        self.last_incoming = since;
        self.waiters.extend(incoming.reply.map(|reply| Waiter { wish, reply, since }));
        match outcome.and_then(|()| self.answer_waiters()) {
            Ok(()) => self.keep_deadline(context),
            Err(error) => self.fail(error),
        }
    }
}
