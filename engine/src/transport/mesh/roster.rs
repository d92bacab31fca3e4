//! What ranks tell each other when the job forms.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::acceptor::First;
use super::listening::is_loopback;
use super::remote::Process;
use super::{Placement, shared};
use crate::call::digest;
use crate::machine::Machine;
use crate::{Result, host};

/// How one rank is reached.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Member {
    /// Equal for ranks that share processors and memory.
    pub(super) machine: u64,
    /// Equal for ranks that can also reach each other's local sockets.
    neighbourhood: u64,
    cpus: BTreeSet<usize>,
    pub(super) process: Process,
    /// The name of its local socket, if it has one.
    pub(super) local: Option<u64>,
    /// Its TCP host and port. With no host, it is wherever the dialer found rank 0.
    pub(super) tcp: Option<(Option<String>, u16)>,
}

fn this_machine() -> u64 {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id");
    digest(&boot.unwrap_or_else(|_| rustix::system::uname().nodename().to_bytes().to_vec()))
}

/// Equal for processes that can reach each other's local sockets.
pub fn neighbourhood() -> u64 {
    let network = std::fs::read_link("/proc/self/ns/net").ok();
    digest(&(this_machine(), network, rustix::process::geteuid().as_raw()))
}

impl Member {
    pub(super) fn this(
        placement: &Placement,
        local: Option<u64>,
        tcp: Option<(Option<String>, u16)>,
    ) -> Result<Self> {
        if let Machine::Simulated(node) = &placement.machine {
            let (machine, cpus, process) =
                (node.host() as u64, BTreeSet::new(), Process::default());
            return Ok(Self { machine, neighbourhood: machine, cpus, process, local, tcp });
        }
        Ok(Self {
            machine: this_machine(),
            neighbourhood: neighbourhood(),
            cpus: host::allowed_cpus(),
            process: Process::this(placement)?,
            local,
            tcp,
        })
    }

    fn is_on_loopback(&self) -> bool {
        let host = self.tcp.as_ref().and_then(|(host, _)| host.as_ref());
        host.is_some_and(|host| host.parse().is_ok_and(is_loopback))
    }

    pub(super) fn cannot_dial(&self, other: &Self) -> bool {
        self.neighbourhood != other.neighbourhood
            && other.is_on_loopback()
            && !self.is_on_loopback()
    }

    pub(super) fn is_neighbour_of(&self, other: &Self) -> bool {
        self.neighbourhood == other.neighbourhood && self.local.is_some() && other.local.is_some()
    }
}

/// A rank's request to join.
#[derive(Debug, Serialize, Deserialize)]
pub struct Applicant {
    pub(super) job: String,
    pub(super) rank: usize,
    pub(super) world_size: usize,
    /// The settings that decide which links there are, in words.
    pub(super) transport: String,
    /// How much longer it will wait.
    pub(super) patience: Duration,
    /// Whether it is a survivor of an earlier forming.
    pub(super) is_rejoining: bool,
    pub(super) member: Member,
}

impl Applicant {
    pub(super) fn new(placement: &Placement, member: Member, patience: Duration) -> Self {
        Self {
            job: placement.job.clone(),
            rank: placement.rank,
            world_size: placement.world_size,
            transport: placement.terms.clone(),
            patience,
            is_rejoining: placement.is_rejoining,
            member,
        }
    }
}

impl First for Applicant {}

/// All ranks that a job has ever had.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Roster {
    /// Goes into the key of every link, so ranks of an earlier forming are strangers to this one.
    pub(super) nonce: [u8; 32],
    pub(super) members: Vec<Member>,
    /// How many of them formed the job. The others have joined later.
    pub(super) founders: usize,
    /// Where ranks of other hosts have reached rank 0, if any have.
    pub(super) rank_zeros_ip: Option<IpAddr>,
}

impl Roster {
    /// Those of `present` that share the machine of `rank`, and how many processors they may use.
    pub(super) fn machine_of(&self, rank: usize, present: &[usize]) -> (Vec<usize>, usize) {
        let is_sharer = |&other: &usize| self.members[other].machine == self.members[rank].machine;
        let sharers = Vec::from_iter(present.iter().copied().filter(is_sharer));
        let cpus = BTreeSet::from_iter(sharers.iter().flat_map(|&it| &self.members[it].cpus)).len();
        (sharers, cpus)
    }

    pub(super) fn host_of(&self, rank: usize) -> String {
        let advertised = self.members[rank].tcp.as_ref().and_then(|(host, _)| host.clone());
        advertised
            .unwrap_or_else(|| self.rank_zeros_ip.unwrap_or(Ipv4Addr::LOCALHOST.into()).to_string())
    }

    /// The first founder that is no neighbour of rank 0.
    pub(super) fn first_stranger(&self) -> Option<usize> {
        self.members
            .iter()
            .take(self.founders)
            .position(|member| !member.is_neighbour_of(&self.members[0]))
    }

    pub(super) fn are_all_neighbours(&self) -> bool {
        self.first_stranger().is_none()
    }
}

/// Why a fast path is not used, for each that is not. One rank's objection holds for all.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Fallbacks {
    pub(super) no_windows: Option<String>,
    pub(super) no_single_copy: Option<String>,
}

impl Fallbacks {
    /// Tries the fast paths that this rank would use.
    pub(super) fn of(placement: &Placement, roster: &Roster) -> Self {
        let (rank, own) = (placement.rank, &roster.members[placement.rank]);
        let members = roster.members.iter().enumerate();
        let mut neighbours =
            members.filter(|&(peer, m)| peer != rank && m.is_neighbour_of(own)).peekable();
        if neighbours.peek().is_none() {
            return Self::default();
        }
        let no_windows = shared::new_window()
            .err()
            .map(|error| format!("rank {rank} may not share memory: {error}"));
        let no_single_copy = if placement.single_copy {
            neighbours.find_map(|(peer, member)| {
                let error = member.process.copy(0, &mut []).err()?;
                Some(format!("rank {rank} may not read the memory of rank {peer}: {error}"))
            })
        } else {
            Some(format!("cluster.single_copy is off on rank {rank}"))
        };
        Self { no_windows, no_single_copy }
    }

    pub(super) fn or(self, other: Self) -> Self {
        Self {
            no_windows: self.no_windows.or(other.no_windows),
            no_single_copy: self.no_single_copy.or(other.no_single_copy),
        }
    }

    /// Without windows there are no offers either, so that is the only one worth telling.
    pub(super) fn reasons(&self) -> impl Iterator<Item = String> {
        let sockets = self
            .no_windows
            .as_ref()
            .map(|why| format!("data goes through local sockets, since {why}"));
        let twice = self
            .no_single_copy
            .as_ref()
            .map(|why| format!("large messages are copied twice, since {why}"));
        sockets.or(twice).into_iter()
    }
}
