//! What a membership tells its subscribers.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures_channel::mpsc::UnboundedReceiver;
use futures_util::{Stream, StreamExt};
use parking_lot::Mutex;
use rankwise_engine::pending::Promise;

use crate::Error;

/// A change of membership that the members have agreed on. All ranks that stay get the same events in the same order.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A process has asked to join, and has been given a rank. It is a member from the next `Changed` on, unless it is
    /// lost first.
    #[non_exhaustive]
    JoinRequested {
        /// The new process's global rank, which no other process of the job has had.
        rank: usize,
        /// The address at which the new process listens.
        address: String,
    },
    /// The member with the given global rank has left as planned.
    Left(usize),
    /// The process with the given global rank has died, been cut off or shut down, and the others go on without it.
    Lost(usize),
    /// There is a new [`View`](super::View). After a failed call it may have the same members as the last.
    #[non_exhaustive]
    Changed {
        /// The new view's number.
        epoch: u64,
        /// The global ranks of the new view's members, in the order in which they joined.
        members: Vec<usize>,
    },
    /// The rank that gets this event is no longer a member, and gets no more events. It holds the error that ended the
    /// membership, or `None` if the rank has left as planned.
    Ended(Option<Error>),
}

impl actix::Message for Event {
    type Result = ();
}

/// A stream of [`Event`]s, which ends after [`Event::Ended`].
#[derive(Debug)]
pub struct Events(pub(super) UnboundedReceiver<Event>);

impl Events {
    /// Waits for the next event, and returns `None` after [`Event::Ended`]. It is for code that uses no stream library.
    pub async fn recv(&mut self) -> Option<Event> {
        self.0.next().await
    }
}

impl Stream for Events {
    type Item = Event;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Event>> {
        self.0.poll_next_unpin(context)
    }
}

/// It says whether it wants more, also when it is given no event.
type Subscriber = Box<dyn FnMut(Option<Event>) -> bool + Send>;

pub(super) struct Subscribers(Mutex<Contents>);

struct Contents {
    /// The last `Changed` or `Ended`.
    state: Event,
    subscribers: Vec<Subscriber>,
}

impl Subscribers {
    pub(super) fn new(epoch: u64, members: &[usize]) -> Self {
        let state = Event::Changed { epoch, members: members.to_vec() };
        Self(Mutex::new(Contents { state, subscribers: Vec::new() }))
    }

    pub(super) fn members(&self) -> Option<Vec<usize>> {
        match &self.0.lock().state {
            Event::Changed { members, .. } => Some(members.clone()),
            _ => None,
        }
    }

    pub(super) fn add(&self, mut subscriber: Subscriber) {
        let Contents { state, subscribers } = &mut *self.0.lock();
        subscribers.retain_mut(|earlier| earlier(None));
        if subscriber(Some(state.clone())) && !matches!(state, Event::Ended(_)) {
            subscribers.push(subscriber);
        }
    }

    pub(super) fn at_end(&self, promise: Promise<()>) {
        let mut promise = Some(promise);
        self.add(Box::new(move |event| {
            if let Some(Event::Ended(error)) = event {
                promise
                    .take()
                    .into_iter()
                    .for_each(|it| it.resolve(error.clone().map_or(Ok(()), Err)));
            }
            true
        }));
    }

    pub(super) fn tell(&self, event: Event) {
        let Contents { state, subscribers } = &mut *self.0.lock();
        let is_last = matches!(event, Event::Ended(_));
        subscribers.retain_mut(|subscriber| subscriber(Some(event.clone())) && !is_last);
        if is_last || matches!(event, Event::Changed { .. }) {
            *state = event;
        }
    }
}
