//! Ranks that reach each other through sockets.
//!
//! They meet once at rank 0, and learn where each of them listens. From then on any rank dials any
//! other when it first needs a link. Neighbours on one machine use local sockets and shared
//! windows, and the others TCP. Every connection starts with the same [`handshake`].

mod acceptor;
mod address;
mod control;
mod directory;
pub mod frame;
pub mod handshake;
mod joiners;
mod links;
mod listening;
mod local_name;
mod pipe;
mod remote;
mod rendezvous;
mod roster;
mod shared;
mod socket;
mod task;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

pub use address::Address;
pub use directory::Purpose;
use futures_channel::mpsc::unbounded;
pub use handshake::Token;
pub use joiners::{Invitation, Joiner, Joiners, Welcome};
pub use roster::{Applicant, Roster, neighbourhood};

use self::directory::Directory;
use super::{Endpoint, Fabric, Inbox, Patience};
use crate::machine::Machine;
use crate::schedule::Tuning;
use crate::{Result, host};

/// A pair streams its whole buffers through the window, which reads and writes each byte of main memory once. From
/// `pair_bytes` on, taking half each costs no more, and lets shared buffers be read in place.
const ONE_MACHINE: Tuning = Tuning {
    small_bytes: 64 << 10,
    pair_bytes: 4 << 20,
    slice_bytes: 128 << 10,
    segments_parts: false,
};
/// Each segment waits twice for the wire, so segments are long.
pub(crate) const NETWORK: Tuning = Tuning {
    small_bytes: 64 << 10,
    pair_bytes: usize::MAX,
    slice_bytes: 8 << 20,
    segments_parts: false,
};

/// Where the ranks meet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Meeting {
    /// At a local socket, named after this text. All ranks are on one machine.
    Local(String),
    /// At rank 0's host and port.
    Tcp(String, u16),
}

/// Where one rank stands in its job, and how it may reach the others.
#[derive(Clone, Debug)]
pub struct Placement {
    /// This rank.
    pub rank: usize,
    /// The number of ranks.
    pub world_size: usize,
    /// A name that all ranks of the job share. It may be empty.
    pub job: String,
    /// Where the ranks meet.
    pub meeting: Meeting,
    /// Members of a running job that this process asks to admit it. With any, it has no rank yet and meets nobody.
    pub contacts: Vec<(String, u16)>,
    /// Whether it is a survivor that forms the job again.
    pub is_rejoining: bool,
    /// The job's secret. Without one, nothing listens beyond loopback.
    pub token: Option<Token>,
    /// Where this rank listens, if not where the meeting suggests.
    pub listen: Option<Address>,
    /// Where the others should dial it, if not where it listens.
    pub advertise: Option<Address>,
    /// How long to wait for the others.
    pub join_timeout: Duration,
    /// The settings that all ranks must share, in words.
    pub terms: String,
    /// Whether links may be TCP.
    pub tcp: bool,
    /// Whether neighbours share memory.
    pub shared_memory: bool,
    /// Whether they can do so in a group that asks for it, even if they do not otherwise.
    pub memory_on_request: bool,
    /// Whether neighbours may read each other's memory.
    pub single_copy: bool,
    /// The process that started this machine's ranks, if it is known.
    pub launcher: Option<i32>,
    /// What the rank runs on. A simulated one has only TCP.
    pub machine: Machine,
}

/// Joins the job. The endpoint works for as long as this thread's tasks run.
pub async fn endpoint(placement: Placement) -> Result<Endpoint> {
    let rendezvous::Joined { rank, roster, fallbacks, listeners, meeting_ip, invitation } =
        match placement.contacts.is_empty() {
            true => rendezvous::join(&placement).await?,
            false => joiners::join(&placement).await?,
        };
    let world_size = roster.members.len();
    let present =
        invitation.as_ref().map_or_else(|| (0..world_size).collect(), |it| it.ranks.clone());
    let (sharers, cpus) = roster.machine_of(rank, &present);
    let local_ranks = sharers.len();
    let (cores, patience) = match placement.machine {
        Machine::Real => {
            let cores = host::within_quota(cpus);
            ((cores / local_ranks).clamp(1, host::cores()), Patience::of(local_ranks, cpus))
        }
        Machine::Simulated(_) => (1, Patience::None),
    };
    let local_rank = sharers.partition_point(|&sharer| sharer < rank);
    let address = placement
        .listen
        .as_ref()
        .map(|listen| listen.host.clone())
        .filter(|host| !host.parse::<IpAddr>().is_ok_and(|ip| ip.is_unspecified()))
        .unwrap_or_else(|| roster.host_of(rank));
    let tuning =
        if placement.shared_memory && roster.are_all_neighbours() { ONE_MACHINE } else { NETWORK };
    let reasons = fallbacks.reasons().collect();
    let directory = Arc::new(Directory::new(&placement, rank, (roster, fallbacks), meeting_ip));
    let joiners = Arc::new(Joiners::new(directory.clone(), placement.terms));
    let inbox = Arc::<Inbox>::default();
    let (events, event_receiver) = unbounded();
    let serving = directory.spawner.spawn(links::serve(
        listeners,
        (directory.clone(), joiners.clone()),
        inbox.clone(),
        events.clone(),
    ));
    let fabric = Fabric {
        rank,
        world_size,
        local_ranks,
        local_rank,
        address,
        cores,
        patience,
        tuning,
        fallbacks: reasons,
        joiners: Some(joiners),
        invitation,
        inbox,
        connector: Box::new(links::Dialer::new(directory.clone())),
    };
    let control = Box::new(control::Outbound::new(directory, events, serving));
    Ok(Endpoint { fabric: Arc::new(fabric), control, events: event_receiver })
}
