//! When a packet leaves and arrives. It knows nothing of what packets hold.
//!
//! Each host sends one packet at a time and receives one at a time, so its links share its
//! bandwidth in each direction. A packet's first bit may arrive before its last has left.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Nanos, Random, nanos};

/// The qualities of a host's connection, or of a link.
#[derive(Clone, Copy, Debug)]
pub struct Line {
    /// The least time that a bit travels, one way.
    pub latency: Duration,
    /// The most that is added to that, at random for each packet.
    pub jitter: Duration,
    /// Its bandwidth in each direction, which is not 0.
    pub bits_per_second: u64,
}

impl Line {
    /// A path through both is as bad as the worse in each respect.
    #[must_use]
    pub fn through(self, other: Self) -> Self {
        Self {
            latency: self.latency.max(other.latency),
            jitter: self.jitter.max(other.jitter),
            bits_per_second: self.bits_per_second.min(other.bits_per_second),
        }
    }

    fn time_for(self, bytes: usize) -> Nanos {
        let time = (bytes as u128 * 8_000_000_000).div_ceil(self.bits_per_second.into());
        time.try_into().unwrap_or(Nanos::MAX)
    }
}

/// The hosts of a cluster and the links between them.
#[derive(Clone, Debug)]
pub struct Topology {
    /// The number of ranks.
    pub ranks: usize,
    /// Ranks fill the hosts in order, this many each.
    pub ranks_per_host: usize,
    /// Each host's connection.
    pub hosts: Vec<Line>,
    /// The pairs of hosts, the lower first, that have a link of their own.
    pub links: BTreeMap<[usize; 2], Line>,
    /// What each rank has to the others of its host.
    pub local: Line,
}

impl Topology {
    /// The host that `rank` is on.
    pub fn host_of(&self, rank: usize) -> usize {
        rank / self.ranks_per_host
    }

    fn own_link(&self, [one, other]: [usize; 2]) -> Option<Line> {
        self.links.get(&[one.min(other), one.max(other)]).copied()
    }

    /// The path between two ranks.
    pub(super) fn path(&self, ranks: [usize; 2]) -> Line {
        match ranks.map(|rank| self.host_of(rank)) {
            [one, other] if one == other => self.local,
            [one, other] => {
                self.own_link([one, other]).unwrap_or(self.hosts[one].through(self.hosts[other]))
            }
        }
    }
}

/// The moments of a packet's way, as far as its sender decides them.
#[derive(Clone, Copy)]
pub(super) struct Flight {
    /// When all of it has left.
    pub(super) left: Nanos,
    /// When its first and its last bit can reach the other host.
    pub(super) first_bit: Nanos,
    pub(super) last_bit: Nanos,
}

/// Something that carries one packet at a time, and the moment from which it is free.
#[derive(Clone, Copy, Default)]
struct Port(Nanos);

impl Port {
    /// Takes the first turn from `earliest` on, and gives its start and end.
    fn book(&mut self, earliest: Nanos, time: Nanos) -> (Nanos, Nanos) {
        let start = self.0.max(earliest);
        self.0 = start.saturating_add(time);
        (start, self.0)
    }
}

pub(super) struct Wires {
    pub(super) topology: Topology,
    /// How many times slower than usual each rank is.
    pub(super) slowness: Vec<f64>,
    jitter: Random,
    /// By host.
    outward: Vec<Port>,
    inward: Vec<Port>,
    links: BTreeMap<[usize; 2], Port>,
    /// By rank.
    local: Vec<Port>,
    slowed: Vec<Port>,
}

impl Wires {
    pub(super) fn new(topology: Topology, jitter: Random) -> Self {
        let ports = |count| vec![Port::default(); count];
        Self {
            slowness: vec![1.0; topology.ranks],
            outward: ports(topology.hosts.len()),
            inward: ports(topology.hosts.len()),
            links: BTreeMap::new(),
            local: ports(topology.ranks),
            slowed: ports(topology.ranks),
            topology,
            jitter,
        }
    }

    /// Sends a packet from the first rank to the second.
    pub(super) fn depart(&mut self, now: Nanos, [from, to]: [usize; 2], bytes: usize) -> Flight {
        let (path, hosts) =
            (self.topology.path([from, to]), [from, to].map(|rank| self.topology.host_of(rank)));
        let (mut start, mut left) = if hosts[0] == hosts[1] {
            self.local[from].book(now, path.time_for(bytes))
        } else {
            self.outward[hosts[0]].book(now, self.topology.hosts[hosts[0]].time_for(bytes))
        };
        let mut pass = |port: &mut Port, time| {
            let turn = port.book(start, time);
            (start, left) = (turn.0, left.max(turn.1));
        };
        if let Some(link) = self.topology.own_link(hosts) {
            pass(self.links.entry(hosts).or_default(), link.time_for(bytes));
        }
        let mut delay = nanos(path.latency).saturating_add(self.jitter.below(nanos(path.jitter)));
        let slower = if self.slowness[from] >= self.slowness[to] { from } else { to };
        if self.slowness[slower] > 1.0 {
            let slowed = |time: Nanos| (time as f64 * self.slowness[slower]) as Nanos;
            pass(&mut self.slowed[slower], slowed(path.time_for(bytes)));
            delay = slowed(delay);
        }
        Flight {
            left,
            first_bit: start.saturating_add(delay),
            last_bit: left.saturating_add(delay),
        }
    }

    /// When a packet whose first bit reaches its host `now` has arrived whole.
    pub(super) fn arrive(
        &mut self,
        now: Nanos,
        ranks: [usize; 2],
        bytes: usize,
        last_bit: Nanos,
    ) -> Nanos {
        let [from, to] = ranks.map(|rank| self.topology.host_of(rank));
        if from == to {
            return last_bit.max(now);
        }
        last_bit.max(self.inward[to].book(now, self.topology.hosts[to].time_for(bytes)).1)
    }
}
