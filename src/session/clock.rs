//! Time as a rank sees it, so that the same code runs for real and in the simulator.

use std::time::Duration;

use rankwise_engine::machine::Machine;

use super::Session;
use crate::Pending;

impl Session {
    /// The time since this session began to start. In a simulation it is the virtual time, which all
    /// ranks share.
    pub fn elapsed(&self) -> Duration {
        match &self.origin.machine {
            Machine::Simulated(node) => node.world().elapsed(),
            real => real.now().saturating_sub(self.origin.started),
        }
    }

    /// Resolves after `time`, which is virtual in a simulation. It needs no async runtime.
    pub fn sleep(&self, time: Duration) -> Pending<()> {
        self.runtime().sleep(time, ())
    }

    /// Says that this rank's compute takes `time`. Code takes no virtual time by itself, so in a
    /// simulation this resolves after that time, or later on a slow rank, and counts as a span named
    /// `charged`. On a real machine the compute has taken its own time, and it resolves at once.
    pub fn charge(&self, time: Duration) -> Pending<()> {
        if let Machine::Simulated(node) = &self.origin.machine {
            return self.runtime().sleep(node.compute_time(time), self.span("charged"));
        }
        let (promise, pending) = self.runtime().promise();
        promise.resolve(Ok(()));
        pending
    }
}
