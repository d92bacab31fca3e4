//! Lets one call at a time into a library, in an order that all ranks share.
//!
//! Two groups whose calls enter a blocking library in different orders on two ranks wait for each
//! other for ever. So once all members have made a call, each offers it the turn, and they vote on
//! whether all could. If not, they let go, and try again once the obstacle is gone.
//! A rank votes no while a call with a lower key
//! wants the turn. A call waits only for one that is running or has a higher key, so no wait is
//! circular, and the lowest key always wins.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::task::{Context, Waker};

use parking_lot::Mutex;

#[derive(Default)]
pub(crate) struct LaunchOrder(Mutex<State>);

#[derive(Default)]
struct State {
    claims: BTreeSet<u64>,
    holder: Option<u64>,
    is_running: bool,
    waiters: Vec<Waker>,
}

/// A call's wish for the turn, and the turn itself once it has that. All members must have made the call.
pub(crate) struct Claim {
    launch_order: Arc<LaunchOrder>,
    key: u64,
}

impl Claim {
    /// No other claim on this rank may have the key.
    pub(crate) fn new(launch_order: Arc<LaunchOrder>, key: u64) -> Self {
        launch_order.0.lock().claims.insert(key);
        Self { launch_order, key }
    }

    /// This rank's vote, or `None` to wait.
    pub(crate) fn offer(&self) -> Option<bool> {
        let state = &mut *self.launch_order.0.lock();
        if !state.is_running && state.claims.first() != Some(&self.key) {
            return Some(false);
        }
        (*state.holder.get_or_insert(self.key) == self.key).then_some(true)
    }

    /// Whether no call with a lower key wants the turn.
    pub(crate) fn is_first(&self) -> bool {
        self.launch_order.0.lock().claims.first() == Some(&self.key)
    }

    /// The caller must look once more before it sleeps.
    pub(crate) fn wake_on_change(&self, context: &Context<'_>) {
        let waiters = &mut self.launch_order.0.lock().waiters;
        if !waiters.iter().any(|waiter| waiter.will_wake(context.waker())) {
            waiters.push(context.waker().clone());
        }
    }

    /// All members have voted yes.
    pub(crate) fn win(&self) {
        self.launch_order.0.lock().is_running = true;
    }

    /// Gives the turn up, if it has it.
    pub(crate) fn let_go(&self) {
        let mut state = self.launch_order.0.lock();
        if state.holder.take_if(|holder| *holder == self.key).is_some() {
            state.is_running = false;
        }
        let waiters = std::mem::take(&mut state.waiters);
        drop(state);
        waiters.into_iter().for_each(Waker::wake);
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.launch_order.0.lock().claims.remove(&self.key);
        self.let_go();
    }
}
