//! What a user's future needs in a simulation: a place for its actors, and a check on what wakes it.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Wake, Waker};

use futures_util::task::AtomicWaker;
use tokio::task::LocalSet;

use super::{Node, World};

thread_local! {
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Says that this thread runs only when a simulation gives it a turn.
pub(super) fn mark_as_inside() {
    IS_INSIDE.set(true);
}

struct CheckedWaker {
    world: Weak<World>,
    rank: usize,
    task: AtomicWaker,
}

impl Wake for CheckedWaker {
    fn wake(self: Arc<Self>) {
        if !IS_INSIDE.get()
            && let Some(world) = self.world.upgrade()
        {
            world.state.lock().woken_from_outside.get_or_insert(self.rank);
        }
        self.task.wake();
    }
}

impl Node {
    /// Runs a user's `code`, and with `keeps_actors` then the actix actors that it has started. A wake-up by
    /// another thread ends the simulation, since no seed could replay its moment.
    pub async fn run_user_code(&self, code: impl Future<Output = ()>, keeps_actors: bool) {
        let mut code = pin!(async {
            let actors = LocalSet::new();
            actors.run_until(code).await;
            if keeps_actors {
                actors.await;
            }
        });
        let (world, task) = (Arc::downgrade(&self.world), AtomicWaker::new());
        let checked = Arc::new(CheckedWaker { world, rank: self.rank, task });
        let waker = Waker::from(checked.clone());
        poll_fn(|context| {
            checked.task.register(context.waker());
            code.as_mut().poll(&mut Context::from_waker(&waker))
        })
        .await
    }
}
