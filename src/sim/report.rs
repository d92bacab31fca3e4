//! What a simulation gives back.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::Duration;

use super::{Fault, Fired};
use crate::Error;
use crate::stats::{CallRecord, Stats, Trace};

/// How one rank's code ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome<T> {
    /// It returned this.
    Returned(T),
    /// A fault crashed it first.
    Crashed,
    /// A fault paused it for good.
    Paused,
    /// It was started by a fault, and the job did not admit it.
    NotAdmitted(Error),
}

impl<T> Outcome<T> {
    /// What it returned, if it did.
    pub fn returned(&self) -> Option<&T> {
        if let Self::Returned(result) = self { Some(result) } else { None }
    }
}

/// What happened in a simulation. If a panic drops it, as a failed assertion in a test does, it
/// writes its seed to standard error.
#[derive(Debug)]
#[non_exhaustive]
pub struct Report<T> {
    /// In rank order, and then for each process that a fault has started, in that order.
    pub outcomes: Vec<Outcome<T>>,
    /// The virtual time from when the job was formed until the last rank returned.
    pub time: Duration,
    /// A digest of every event: when each task ran, and each packet's way and size.
    pub digest: u64,
    /// The faults that happened, in order.
    pub faults: Vec<Fired>,
    /// Those whose time or call never came.
    pub missed_faults: Vec<Fault>,
    /// All ranks' stats. Those of a crashed rank are from the moment of its crash.
    pub stats: Stats,
    /// All ranks' last calls.
    pub recent_calls: BTreeMap<usize, Vec<CallRecord>>,
    /// All ranks' timeline.
    pub trace: Trace,
    /// What each rank put on the network, with headers, handshakes and heartbeats.
    pub network_bytes: Vec<u64>,
    /// How many connections each rank has had for heartbeats and news, in both directions.
    pub control_links: Vec<usize>,
    pub(super) seed: Seed,
}

impl<T> Report<T> {
    /// The seed that replays it.
    pub fn seed(&self) -> u64 {
        self.seed.0
    }

    /// The ranks that returned, each with its result.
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
