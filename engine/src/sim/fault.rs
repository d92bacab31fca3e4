//! What can go wrong in a simulated cluster, and when.

use std::fmt;
use std::time::Duration;

use super::{Random, nanos};
use crate::error::Ranks;

/// The kind of a [`Fault`] in a simulation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FaultKind {
    /// The ranks' processes die. Their code stops, and what they have not yet sent is lost.
    Crash,
    /// The ranks are stopped, as by SIGSTOP. Their connections stay open.
    Pause,
    /// The ranks' traffic, and the compute that they declare with `Session::charge`, take longer by the fault's factor.
    Slow,
    /// The ranks are cut off from all others. Packets wait until the cut ends, as under TCP.
    Partition,
    /// Every partition and every dropped link ends.
    Heal,
    /// The data links between two ranks silently lose their packets, as behind a firewall, while heartbeats go on.
    DropLink,
    /// The ranks crash. At once, or after the fault's duration, a new process for each asks to join the job.
    Restart,
    /// A new process asks to join the job.
    Join,
}

/// A fault to inject into a simulation, such as a crash or a network partition. With neither [`at`](Self::at) nor
/// [`at_call`](Self::at_call), its moment is drawn from the seed, except that a heal needs one of them.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Fault {
    /// The kind of fault.
    pub kind: FaultKind,
    /// The ranks that the fault affects. It is empty for a join or a heal.
    pub ranks: Vec<usize>,
    /// The virtual time of the fault, counted from when the job formed, or from the call if `call` is set.
    pub at: Option<Duration>,
    /// The number of the call that triggers the fault, as the first of `ranks`, or else rank 0, makes it. That rank's
    /// calls in all groups count, from 0.
    pub call: Option<usize>,
    /// How long the fault lasts, or `None` if it does not end by itself. For a restart it is the delay before the new
    /// process starts. A crash, a join and a heal take none.
    pub duration: Option<Duration>,
    /// How many times slower the ranks of a [`FaultKind::Slow`] fault are. Other faults take none.
    pub factor: Option<f64>,
}

impl Fault {
    fn new(kind: FaultKind, ranks: Vec<usize>) -> Self {
        Self { kind, ranks, at: None, call: None, duration: None, factor: None }
    }

    /// Makes a fault that kills the process of `rank`. What it has not yet sent is lost.
    pub fn crash(rank: usize) -> Self {
        Self::new(FaultKind::Crash, vec![rank])
    }

    /// Makes a fault that stops `rank`, as SIGSTOP does, while its connections stay open.
    pub fn pause(rank: usize) -> Self {
        Self::new(FaultKind::Pause, vec![rank])
    }

    /// Makes a fault under which the traffic and the charged compute of `rank` take `factor` times as long.
    pub fn slow(rank: usize, factor: f64) -> Self {
        Self { factor: Some(factor), ..Self::new(FaultKind::Slow, vec![rank]) }
    }

    /// Makes a fault that cuts `ranks` off from all other ranks. Packets across the cut wait until it ends.
    pub fn partition(ranks: impl IntoIterator<Item = usize>) -> Self {
        Self::new(FaultKind::Partition, ranks.into_iter().collect())
    }

    /// Makes a fault under which the data links between two ranks silently lose their packets, while heartbeats still
    /// get through.
    pub fn drop_link(one: usize, other: usize) -> Self {
        Self::new(FaultKind::DropLink, vec![one, other])
    }

    /// Makes a fault that kills the process of `rank`, and starts a new one that asks to join the job under a new rank.
    /// With [`lasting`](Self::lasting), the new process starts after that delay.
    pub fn restart(rank: usize) -> Self {
        Self::new(FaultKind::Restart, vec![rank])
    }

    /// Makes a fault that starts a new process, which asks to join the job.
    pub fn join() -> Self {
        Self::new(FaultKind::Join, Vec::new())
    }

    /// Makes a fault that ends every partition and restores every dropped link. It needs a time or a call.
    pub fn heal() -> Self {
        Self::new(FaultKind::Heal, Vec::new())
    }

    /// Schedules the fault at this virtual time, or this long after its call if [`at_call`](Self::at_call) is set.
    #[must_use]
    pub fn at(self, time: Duration) -> Self {
        Self { at: Some(time), ..self }
    }

    /// Schedules the fault for when its first rank, or else rank 0, makes the call with this number. That rank's calls
    /// in all groups count, from 0.
    #[must_use]
    pub fn at_call(self, call: usize) -> Self {
        Self { call: Some(call), ..self }
    }

    /// Ends the fault after `duration`, or for a restart, delays the new process by that long. A simulation refuses it
    /// on a crash, a join or a heal.
    #[must_use]
    pub fn lasting(self, duration: Duration) -> Self {
        Self { duration: Some(duration), ..self }
    }

    /// How many processes it starts.
    #[doc(hidden)]
    pub fn new_processes(&self) -> usize {
        match self.kind {
            FaultKind::Restart => self.ranks.len(),
            kind => usize::from(kind == FaultKind::Join),
        }
    }

    pub(super) fn caller(&self) -> usize {
        self.ranks.first().copied().unwrap_or(0)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ranks = Ranks(&self.ranks);
        match self.kind {
            FaultKind::Crash => write!(f, "crash {ranks}"),
            FaultKind::Pause => write!(f, "pause {ranks}"),
            FaultKind::Slow => write!(f, "slow {ranks} by {}", self.factor.unwrap_or(1.0)),
            FaultKind::Partition => write!(f, "cut off {ranks}"),
            FaultKind::DropLink => write!(f, "drop the data links between {ranks}"),
            FaultKind::Heal => f.write_str("heal"),
            FaultKind::Restart => write!(f, "restart {ranks}"),
            FaultKind::Join => f.write_str("start a process that asks to join"),
        }?;
        self.duration.map_or(Ok(()), |duration| write!(f, " for {duration:?}"))
    }
}

/// A fault that has happened in a simulation, with its time.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Fired {
    /// The virtual time at which the fault happened, counted from when the job formed.
    pub time: Duration,
    /// The fault, with what was drawn from the seed filled in.
    pub fault: Fault,
}

impl fmt::Display for Fired {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "at {:?}: {}", self.time, self.fault)
    }
}

/// The bounds of what is drawn from the seed.
#[derive(Clone, Copy, Debug)]
pub struct Randomness {
    /// How many whole faults are drawn.
    pub faults: usize,
    /// How many restarts and joins are drawn beside those.
    pub joins: usize,
    /// A drawn moment lies within this time, or else at one of this many calls.
    pub within: Duration,
    /// See `within`.
    pub within_calls: usize,
    /// The longest that a drawn fault lasts, unless it lasts for good.
    pub longest: Duration,
}

impl Randomness {
    /// Adds the random faults, and gives a moment to each fault that has none.
    pub(super) fn complete(self, faults: &mut Vec<Fault>, ranks: usize, random: &mut Random) {
        faults.extend((0..self.faults).map(|_| self.fault(ranks, random)));
        faults.extend((0..self.joins).map(|_| {
            match random.below(2) {
                0 => Fault::join(),
                _ => Fault::restart(random.index(ranks))
                    .lasting(Duration::from_nanos(random.of_any_scale(1_000, nanos(self.longest)))),
            }
        }));
        for fault in faults.iter_mut().filter(|fault| fault.at.is_none() && fault.call.is_none()) {
            // Short delays after a call land in the middle of its messages, and of a regroup's.
            let (call, at) = match random.below(4) {
                0 => (None, random.below(nanos(self.within))),
                1 => (Some(random.index(self.within_calls)), 0),
                _ => {
                    let delay = random.of_any_scale(1_000, nanos(self.within));
                    (Some(random.index(self.within_calls)), delay)
                }
            };
            (fault.call, fault.at) = (call, Some(Duration::from_nanos(at)));
        }
    }

    fn fault(self, ranks: usize, random: &mut Random) -> Fault {
        let rank = random.index(ranks);
        let fault = match random.below(7) {
            0 | 1 => return Fault::crash(rank),
            2 | 3 => Fault::pause(rank),
            4 => Fault::slow(rank, random.of_any_scale(2, 1000) as f64),
            _ => {
                let others = (0..ranks).filter(|&other| other != rank && random.below(3) == 0);
                Fault::partition([rank].into_iter().chain(others.take(ranks.saturating_sub(2))))
            }
        };
        let longest = nanos(self.longest);
        match random.below(4) {
            0 => fault,
            1 => fault.lasting(Duration::from_nanos(random.of_any_scale(10_000, longest))),
            _ => fault.lasting(Duration::from_nanos(random.below(longest))),
        }
    }
}
