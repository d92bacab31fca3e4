//! Lets calls into a library in an order that all ranks share.
//!
//! Two groups whose calls enter a blocking library in different orders on two ranks wait for each
//! other for ever. So once all members have made a call, each offers it the turn, and they vote on
//! whether all could. If not, they let go, and try again once the obstacle is gone.
//! A rank votes no while a call with a lower key
//! wants the turn. A call waits only for one that is running or has a higher key, so no wait is
//! circular, and the lowest key always wins.
//!
//! Calls that all ranks make in one program order need no vote. They are launched in that order, and
//! run side by side. A rank launches none while a voted call holds the turn, and votes no while any runs.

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
    /// The numbers of the [`Turn`]s that are yet to be launched.
    turns: BTreeSet<u64>,
    next_turn: u64,
    /// How many have been launched and have not ended.
    launched: usize,
}

impl LaunchOrder {
    /// The caller must look once more before it sleeps.
    fn wake_on_change(&self, context: &Context<'_>) {
        let waiters = &mut self.0.lock().waiters;
        if !waiters.iter().any(|waiter| waiter.will_wake(context.waker())) {
            waiters.push(context.waker().clone());
        }
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.0.lock();
        change(&mut state);
        let waiters = std::mem::take(&mut state.waiters);
        drop(state);
        waiters.into_iter().for_each(Waker::wake);
    }
}

/// A call's place in its rank's program order. Later calls wait until it is launched or dropped.
pub struct Turn {
    launch_order: Arc<LaunchOrder>,
    number: u64,
    is_launched: bool,
}

impl Turn {
    pub(super) fn new(launch_order: Arc<LaunchOrder>) -> Self {
        let mut state = launch_order.0.lock();
        let number = state.next_turn;
        state.next_turn += 1;
        state.turns.insert(number);
        drop(state);
        Self { launch_order, number, is_launched: false }
    }

    /// Whether all earlier calls have been launched.
    pub(crate) fn is_next(&self) -> bool {
        self.launch_order.0.lock().turns.first() == Some(&self.number)
    }

    /// Whether its call, which is next, may be launched now. If so, that counts as running until this is dropped.
    pub(crate) fn begin(&mut self) -> bool {
        let state = &mut *self.launch_order.0.lock();
        if !self.is_launched && state.holder.is_none() {
            self.is_launched = true;
            state.launched += 1;
        }
        self.is_launched
    }

    /// All of its call is queued on the device, so the next may follow.
    pub(crate) fn pass(&self) {
        self.launch_order.change(|state| _ = state.turns.remove(&self.number));
    }

    pub(crate) fn wake_on_change(&self, context: &Context<'_>) {
        self.launch_order.wake_on_change(context);
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.launch_order.change(|state| {
            state.turns.remove(&self.number);
            state.launched -= usize::from(self.is_launched);
        });
    }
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
        if state.launched > 0 || !state.is_running && state.claims.first() != Some(&self.key) {
            return Some(false);
        }
        (*state.holder.get_or_insert(self.key) == self.key).then_some(true)
    }

    /// Whether no call with a lower key wants the turn, and none of the program order runs.
    pub(crate) fn is_first(&self) -> bool {
        let state = self.launch_order.0.lock();
        state.launched == 0 && state.claims.first() == Some(&self.key)
    }

    pub(crate) fn wake_on_change(&self, context: &Context<'_>) {
        self.launch_order.wake_on_change(context);
    }

    /// All members have voted yes.
    pub(crate) fn win(&self) {
        self.launch_order.0.lock().is_running = true;
    }

    /// Gives the turn up, if it has it.
    pub(crate) fn let_go(&self) {
        self.launch_order.change(|state| {
            if state.holder.take_if(|holder| *holder == self.key).is_some() {
                state.is_running = false;
            }
        });
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.launch_order.0.lock().claims.remove(&self.key);
        self.let_go();
    }
}
