//! The group actor. Its state lies in the mailbox, so that a caller can drive it too.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, ready};

use actix::{Actor, ActorContext, ActorFuture, AsyncContext, Context};

use super::mailbox::Recipient;
use super::{GroupState, Shared};
use crate::rank::Services;

pub(super) struct GroupActor(Arc<Shared>);

impl GroupActor {
    /// The task of a new actor, which ends when its group has closed.
    pub(super) fn run(services: Services, recipient: Recipient) -> impl Future<Output = ()> {
        let actor = Self(recipient.shared.clone());
        actor.0.mailbox.give_back(Box::new(GroupState::new(services, recipient)), false);
        Context::new().into_future(actor)
    }
}

/// Reads the mail and moves the calls, for as long as its actor runs.
struct Drive;

impl ActorFuture<GroupActor> for Drive {
    type Output = ();

    fn poll(
        self: Pin<&mut Self>,
        GroupActor(shared): &mut GroupActor,
        context: &mut Context<GroupActor>,
        task: &mut task::Context<'_>,
    ) -> Poll<()> {
        if let Some(mut state) = ready!(shared.mailbox.take_for_actor(task.waker())) {
            state.drive(task);
            if !state.is_closing || state.is_busy() {
                shared.mailbox.give_back(state, false);
                return Poll::Pending;
            }
        }
        context.stop();
        Poll::Ready(())
    }
}

impl Actor for GroupActor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        context.spawn(Drive);
    }
}

impl Drop for GroupActor {
    fn drop(&mut self) {
        self.0.mailbox.close();
    }
}
