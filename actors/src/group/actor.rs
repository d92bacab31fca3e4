//! The group actor. Its state is apart, so that a task that awaits a call can drive it too.

use std::cell::{Cell, RefCell};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{self, Poll, Waker};

use actix::{Actor, ActorContext, ActorFuture, AsyncContext, Context};
use rankwise_engine::helping::{Helped, Listing};

use super::GroupState;
use super::mailbox::Recipient;
use crate::rank::Services;

/// A helper that is answered at once never yields. After this many, the other tasks get a turn.
const HELPS_IN_A_ROW: u32 = 64;

pub(super) struct GroupActor {
    seat: Rc<Seat>,
    _listing: Option<Listing>,
}

struct Seat {
    /// Empty while it is in use, and for good if that ends in a panic.
    state: Cell<Option<Box<GroupState>>>,
    /// Wakes the actor's own task.
    waker: RefCell<Waker>,
    helps_left: Cell<u32>,
}

impl GroupActor {
    /// The task of a new actor, which ends when its group has closed.
    pub(super) fn run(services: Services, recipient: Recipient) -> impl Future<Output = ()> {
        // All simulated workers share a thread, and the simulator alone chooses what runs.
        let key = (!services.machine.is_simulated()).then(|| recipient.shared.task());
        let seat = Rc::new(Seat {
            state: Cell::new(Some(Box::new(GroupState::new(services, recipient)))),
            waker: RefCell::new(Waker::noop().clone()),
            helps_left: Cell::new(0),
        });
        let _listing = key.map(|key| Listing::new(key, seat.clone()));
        Context::new().into_future(Self { seat, _listing })
    }
}

impl Seat {
    #[inline(always)]
    fn with<T>(&self, work: impl FnOnce(&mut GroupState) -> T) -> Option<T> {
        let mut state = self.state.take()?;
        let output = work(&mut state);
        self.state.set(Some(state));
        Some(output)
    }
}

impl Helped for Seat {
    fn help(&self) {
        let Some(helps_left) = self.helps_left.get().checked_sub(1) else { return };
        self.helps_left.set(helps_left);
        let waker = self.waker.borrow();
        self.with(|state| {
            state.read_mail(None);
            if state.drive(&mut task::Context::from_waker(&waker)).is_ready() {
                waker.wake_by_ref();
            }
        });
    }
}

/// Reads the mail and moves the calls, for as long as its actor runs.
struct Drive;

impl ActorFuture<GroupActor> for Drive {
    type Output = ();

    fn poll(
        self: Pin<&mut Self>,
        GroupActor { seat, .. }: &mut GroupActor,
        context: &mut Context<GroupActor>,
        task: &mut task::Context<'_>,
    ) -> Poll<()> {
        seat.waker.borrow_mut().clone_from(task.waker());
        seat.helps_left.set(HELPS_IN_A_ROW);
        let polled = seat.with(|state| {
            state.read_mail(Some(task.waker()));
            state.drive(task)
        });
        polled.unwrap_or(Poll::Ready(())).map(|()| context.stop())
    }
}

impl Actor for GroupActor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        context.spawn(Drive);
    }
}
