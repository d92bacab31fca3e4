//! What a simulation gives back.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::Duration;

use super::{Fault, Fired};
use crate::Error;
use crate::stats::{CallRecord, Stats, Trace};

/// How one rank's code ended in a simulation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome<T> {
    /// The rank's code returned this value.
    Returned(T),
    /// A fault crashed the rank before its code returned.
    Crashed,
    /// A fault paused the rank, and it never resumed.
    Paused,
    /// A fault started this process, and its attempt to join the job failed with this error.
    NotAdmitted(Error),
}

impl<T> Outcome<T> {
    /// Returns the value that the rank's code returned, or `None` if it did not return.
    pub fn returned(&self) -> Option<&T> {
        if let Self::Returned(result) = self { Some(result) } else { None }
    }
}

/// The results of one run of a simulation. If it is dropped during a panic, as after a failed assertion in a test, it
/// prints its seed to standard error.
#[derive(Debug)]
#[non_exhaustive]
pub struct Report<T> {
    /// How each process ended: the initial ranks in rank order, and then the processes that faults started, in the
    /// order in which they started.
    pub outcomes: Vec<Outcome<T>>,
    /// The virtual time from when the job was formed until the last rank returned.
    pub time: Duration,
    /// A hash of the run's events: when each task ran, and each packet's route and size. Two runs with the same seed
    /// have the same digest unless the program is not deterministic.
    pub digest: u64,
    /// The faults that happened, in order.
    pub faults: Vec<Fired>,
    /// The faults that did not happen, because the run ended before their time or call came.
    pub missed_faults: Vec<Fault>,
    /// The final stats of all ranks. Those of a crashed rank are from the moment of its crash.
    pub stats: Stats,
    /// The most recent calls of each rank at the end of the run, by rank.
    pub recent_calls: BTreeMap<usize, Vec<CallRecord>>,
    /// The timeline of all ranks' calls, compute and transfers, in virtual time.
    pub trace: Trace,
    /// The bytes that each process sent after the job had formed, including headers, handshakes and heartbeats. It is
    /// indexed as `outcomes` is.
    pub network_bytes: Vec<u64>,
    /// How many control connections, which carry heartbeats and notices of failure, each process has opened or
    /// accepted. It is indexed as `outcomes` is.
    pub control_links: Vec<usize>,
    pub(super) seed: Seed,
}

impl<T> Report<T> {
    /// Returns the seed with which this run can be replayed.
    pub fn seed(&self) -> u64 {
        self.seed.0
    }

    /// Iterates over the ranks whose code returned, each with its return value.
    pub fn results(&self) -> impl Iterator<Item = (usize, &T)> {
        (0..).zip(&self.outcomes).filter_map(|(rank, outcome)| Some((rank, outcome.returned()?)))
    }
}

/// It is a field, so that the others can still be moved out of a report.
#[derive(Debug)]
pub(super) struct Seed(pub(super) u64);

impl Drop for Seed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let _ =
                writeln!(std::io::stderr(), "rankwise: seed {} replays this simulation", self.0);
        }
    }
}
