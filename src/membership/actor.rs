//! An actix address that takes collective calls as messages.

use std::fmt;
use std::future::poll_fn;
use std::task::Poll;

use actix::dev::channel::{AddressReceiver, channel};
use actix::dev::{Envelope, EnvelopeProxy, MessageResponse, OneshotSender, ToEnvelope};
use actix::{Actor, ActorContext, ActorState, Addr, Handler, Message};
use futures_util::StreamExt;

use super::View;
use crate::{Buffer, Group, Pending, ReduceOp, Result};

/// An actix actor that makes each [`Call`] that it receives on the group of its current [`View`], in the order of its
/// mailbox. Unlike other actors, it handles a message even if the sender has stopped waiting, since the other ranks
/// count on that call.
///
/// It runs on the rank's own event-loop thread. It stops when all its addresses are dropped, or when [`Advance`] finds
/// that the rank is no longer a member.
///
/// ```
/// use rankwise::ReduceOp;
/// use rankwise::membership::{Call, CallActor, Membership};
///
/// let report = rankwise::sim::Simulation::new(3, 7).run(async |session| {
///     let (_membership, view) = Membership::start(&session).unwrap();
///     let address = CallActor::start(view);
///     address.send(Call::all_reduce(vec![1_u32], ReduceOp::Sum)).await.unwrap()
/// })?;
/// assert!(report.results().all(|(_, sum)| *sum == Ok(vec![3])));
/// # Ok::<_, rankwise::Error>(())
/// ```
#[derive(Debug)]
pub struct CallActor(View);

/// A message that asks a [`CallActor`] to make one call on its [`Group`]. The reply is the call's result.
pub struct Call<T>(Box<Make<T>>);

type Make<T> = dyn FnOnce(&Group) -> Pending<T> + Send;

/// A message that asks a [`CallActor`] to call [`View::advance`], and to make later calls on the resulting view. That
/// is a collective, so every member must send it at the same point among its calls.
#[derive(Clone, Copy, Debug)]
pub struct Advance;

/// The actix context in which a [`CallActor`] runs. The `Actor` trait requires it, and you need not use it.
#[derive(Debug)]
pub struct CallContext {
    group: Group,
    /// The reply channel of an [`Advance`] that is to be made, if that has one.
    advance: Option<Option<OneshotSender<Result<Option<View>>>>>,
    is_stopped: bool,
}

impl<T> Call<T> {
    /// Makes a message for any call of a [`Group`], as in `Call::new(move |group| group.all_gather_object(&name))`.
    pub fn new(make: impl FnOnce(&Group) -> Pending<T> + Send + 'static) -> Self {
        Self(Box::new(make))
    }
}

impl<B: Buffer> Call<B> {
    /// Makes a message that all-reduces `buffer` with [`Group::all_reduce`]. The reply gives the buffer back.
    pub fn all_reduce(buffer: B, op: ReduceOp) -> Self {
        Self::new(move |group| group.all_reduce(buffer, op))
    }

    /// Makes a message that replaces `buffer` with the root's, by [`Group::broadcast`]. The reply gives the buffer
    /// back.
    pub fn broadcast(buffer: B, root: usize) -> Self {
        Self::new(move |group| group.broadcast(buffer, root))
    }
}

impl<T> fmt::Debug for Call<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").finish_non_exhaustive()
    }
}

impl CallActor {
    /// Starts an actor that makes its calls on the group of `view`, and returns its address. It needs no actix
    /// `System`.
    pub fn start(view: View) -> Addr<Self> {
        // With a bound, `send` would hold a message back until it is polled. The group's queue has its own.
        let (sender, mailbox) = channel(0);
        let rank = view.group().runtime().clone();
        drop(rank.spawn(|| Self(view).run(mailbox)));
        Addr::new(sender)
    }

    async fn run(mut self, mut mailbox: AddressReceiver<Self>) {
        let mut context =
            CallContext { group: self.0.group().clone(), advance: None, is_stopped: false };
        while !context.is_stopped {
            let next = poll_fn(|task| match mailbox.poll_next_unpin(task) {
                // A last message may have come just before its address was dropped.
                Poll::Pending if !mailbox.connected() => match mailbox.poll_next_unpin(task) {
                    Poll::Pending => Poll::Ready(None),
                    last => last,
                },
                polled => polled,
            });
            let Some(mut envelope) = next.await else { return };
            envelope.handle(&mut self, &mut context);
            let Some(reply) = context.advance.take() else { continue };
            let next = self.0.advance().await;
            match &next {
                Ok(Some(view)) => (context.group, self.0) = (view.group().clone(), view.clone()),
                _ => context.stop(),
            }
            let _ = reply.map(|reply| reply.send(next));
        }
    }
}

impl Actor for CallActor {
    type Context = CallContext;
}

impl ActorContext for CallContext {
    fn stop(&mut self) {
        self.is_stopped = true;
    }

    fn terminate(&mut self) {
        self.stop();
    }

    fn state(&self) -> ActorState {
        if self.is_stopped { ActorState::Stopped } else { ActorState::Running }
    }
}

/// Actix's own envelope drops a message whose reply is no longer awaited.
struct Delivery<M: Message>(Option<(M, Option<OneshotSender<M::Result>>)>);

impl<M: Message> EnvelopeProxy<CallActor> for Delivery<M>
where
    CallActor: Handler<M> + Actor<Context = CallContext>,
{
    fn handle(&mut self, actor: &mut CallActor, context: &mut CallContext) {
        if let Some((message, reply)) = self.0.take() {
            Handler::handle(actor, message, context).handle(context, reply);
        }
    }
}

impl<M> ToEnvelope<CallActor, M> for CallContext
where
    CallActor: Handler<M> + Actor<Context = Self>,
    M: Message<Result: Send> + Send + 'static,
{
    fn pack(message: M, reply: Option<OneshotSender<M::Result>>) -> Envelope<CallActor> {
        Envelope::with_proxy(Box::new(Delivery(Some((message, reply)))))
    }
}

impl<T: 'static> Message for Call<T> {
    type Result = Result<T>;
}

impl<T: Send + 'static> Handler<Call<T>> for CallActor {
    type Result = Pending<T>;

    fn handle(&mut self, Call(make): Call<T>, _: &mut CallContext) -> Pending<T> {
        make(self.0.group())
    }
}

impl<T: Send + 'static> MessageResponse<CallActor, Call<T>> for Pending<T> {
    fn handle(self, context: &mut CallContext, reply: Option<OneshotSender<Result<T>>>) {
        let Some(reply) = reply else { return };
        drop(context.group.runtime().spawn(async || drop(reply.send(self.await))));
    }
}

impl Message for Advance {
    type Result = Result<Option<View>>;
}

impl Handler<Advance> for CallActor {
    type Result = Advance;

    fn handle(&mut self, message: Advance, _: &mut CallContext) -> Advance {
        message
    }
}

impl MessageResponse<CallActor, Self> for Advance {
    fn handle(self, context: &mut CallContext, reply: Option<OneshotSender<Result<Option<View>>>>) {
        context.advance = Some(reply);
    }
}
