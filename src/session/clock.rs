//! Time as a rank sees it, so that the same code runs for real and in the simulator.

use std::time::Duration;

use rankwise_engine::machine::Machine;

use super::Session;
use crate::Pending;

impl Session {
    /// Returns the time since this session began to start. In a simulation it is the virtual time since the job formed,
    /// which all ranks share.
    pub fn elapsed(&self) -> Duration {
        match &self.origin.machine {
            Machine::Simulated(node) => node.world().elapsed(),
            real => real.now().saturating_sub(self.origin.started),
        }
    }

    /// Returns a [`Pending`] that finishes after `time`, which is virtual time in a simulation. It needs no async
    /// runtime.
    pub fn sleep(&self, time: Duration) -> Pending<()> {
        self.runtime().sleep(time, ())
    }

    /// Tells the simulator that this rank computes for `time`, since code takes no virtual time by itself. In a
    /// simulation the result finishes after that time, or later on a slow rank, and counts as a span named `charged`.
    /// In a real job it finishes at once.
    pub fn charge(&self, time: Duration) -> Pending<()> {
        if let Machine::Simulated(node) = &self.origin.machine {
            return self.runtime().sleep(node.compute_time(time), self.span("charged"));
        }
        let (promise, pending) = self.runtime().promise();
        promise.resolve(Ok(()));
        pending
    }
}
