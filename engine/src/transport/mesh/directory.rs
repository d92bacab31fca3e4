//! How to reach each rank of a job that has formed.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use super::acceptor::{self, First, SHORTAGE_RETRIES};
use super::handshake::{self, Key, Refusal, Token};
use super::joiners::{Invitation, Joiner, Welcome, join_key};
use super::remote::Process;
use super::rendezvous::ANSWER_LIMIT;
use super::roster::{Fallbacks, Member, Roster};
use super::socket::{self, Socket, is_out_of_descriptors};
use super::task::Spawner;
use super::{Placement, address};
use crate::buffer::SharedMemory;
use crate::error::Departure;
use crate::machine::Machine;
use crate::transport::{LinkId, Route};

/// The first message on a connection between two ranks.
#[derive(Debug, Serialize, Deserialize)]
pub enum Purpose {
    /// A control link from this rank.
    Control(usize),
    /// A data link.
    Data(LinkId),
    /// A process asks to join the job.
    Join {
        /// How it is reached.
        joiner: Box<Joiner>,
        /// Its settings that all ranks must share, in words.
        terms: String,
    },
}

impl First for Purpose {
    fn key(&self) -> usize {
        usize::from(matches!(self, Self::Join { .. }))
    }
}

pub(super) struct Directory {
    pub(super) rank: usize,
    pub(super) machine: Machine,
    pub(super) spawner: Spawner,
    token: Option<Token>,
    roster: RwLock<Roster>,
    has_grown: Notify,
    /// Whether neighbours use memory unless a group asks for it.
    pub(super) shares_memory: bool,
    pub(super) shared_memory: Arc<SharedMemory>,
    fallbacks: Fallbacks,
    rank_zeros_ip: IpAddr,
    /// The ranks that have ever answered a dial.
    reached: Mutex<BTreeSet<usize>>,
}

impl Directory {
    /// Call it on the control thread.
    pub(super) fn new(
        placement: &Placement,
        rank: usize,
        (roster, fallbacks): (Roster, Fallbacks),
        meeting_ip: Option<IpAddr>,
    ) -> Self {
        Self {
            rank,
            machine: placement.machine.clone(),
            spawner: Spawner::new(&placement.machine),
            token: placement.token.clone(),
            reached: Mutex::default(),
            roster: RwLock::new(roster),
            has_grown: Notify::new(),
            shares_memory: placement.shared_memory,
            shared_memory: Arc::default(),
            fallbacks,
            rank_zeros_ip: meeting_ip.unwrap_or(Ipv4Addr::LOCALHOST.into()),
        }
    }

    /// Each listener has a key of its own, so a dial cannot be passed on to another rank.
    fn key_of(&self, listener: usize) -> Key {
        Key::new(
            self.token.as_ref(),
            &[&self.roster.read().nonce[..], &(listener as u64).to_le_bytes()].concat(),
        )
    }

    /// The keys of this rank's listeners, as [`Purpose::key`] numbers them.
    pub(super) fn own_keys(&self) -> Arc<[Key]> {
        [self.key_of(self.rank), join_key(self.token.as_ref())].into()
    }

    pub(super) fn known_ranks(&self) -> usize {
        self.roster.read().members.len()
    }

    /// Whether `peer` is a rank. It waits a while, since a joiner may dial before this rank has heard of it.
    pub(super) async fn comes_to_have(&self, peer: usize) -> bool {
        let growth = async {
            loop {
                let has_grown = self.has_grown.notified();
                if peer < self.known_ranks() {
                    return;
                }
                has_grown.await;
            }
        };
        self.machine.before(self.machine.after(ANSWER_LIMIT), growth).await.is_ok()
    }

    /// A rank of another host, if `member` listens only for its own.
    pub(super) fn first_to_miss(&self, member: &Member) -> Option<usize> {
        self.roster.read().members.iter().position(|other| other.cannot_dial(member))
    }

    pub(super) fn extend(&self, members: impl Iterator<Item = Member>) {
        self.roster.write().members.extend(members);
        self.has_grown.notify_waiters();
    }

    pub(super) fn welcome(&self, rank: usize, invitation: Invitation) -> Welcome {
        let (roster, fallbacks) = (self.roster.read().clone(), self.fallbacks.clone());
        Welcome { rank, roster, fallbacks, rank_zeros_ip: self.rank_zeros_ip, invitation }
    }

    pub(super) fn host_of(&self, rank: usize) -> u64 {
        self.roster.read().members[rank].machine
    }

    /// Whether a link on this socket goes through a shared window. Both ends work it out alike.
    pub(super) fn has_window(&self, socket: &Socket) -> bool {
        self.fallbacks.no_windows.is_none() && matches!(socket, Socket::Local(..))
    }

    pub(super) fn route(&self, peer: usize, in_memory: bool) -> Route {
        let members = &self.roster.read().members;
        match in_memory && members[peer].is_neighbour_of(&members[self.rank]) {
            true if self.fallbacks.no_windows.is_none() => Route::SharedMemory,
            true => Route::LocalSocket,
            false => Route::Tcp,
        }
    }

    /// The process of `peer`, if the two read each other's memory. Only the founders have tried that.
    pub(super) fn readable(&self, peer: usize) -> Option<Process> {
        let Roster { members, founders, .. } = &*self.roster.read();
        let is_tried = peer.max(self.rank) < *founders;
        (is_tried && self.fallbacks.no_single_copy.is_none()).then(|| members[peer].process)
    }

    /// Whether any other rank can read this one's shared memory.
    pub(super) fn is_read_in_place(&self) -> bool {
        let mut peers = (0..self.known_ranks()).filter(|&peer| peer != self.rank);
        let is_reader = |peer| {
            self.readable(peer).is_some()
                && self.route(peer, self.shares_memory) == Route::SharedMemory
        };
        !self.machine.is_simulated() && peers.any(is_reader)
    }

    /// From a quarter of the nonce, so that it tells nothing of the rest.
    pub(super) fn job(&self) -> u64 {
        crate::call::digest(&&self.roster.read().nonce[..8])
    }

    pub(super) fn tcp_address(&self, peer: usize, in_memory: bool) -> Option<(String, u16)> {
        let is_used = self.route(peer, in_memory) == Route::Tcp;
        let (host, port) = self.roster.read().members[peer].tcp.clone().filter(|_| is_used)?;
        Some((host.unwrap_or_else(|| self.rank_zeros_ip.to_string()), port))
    }

    /// What it means that a link to `peer` has failed with `error`.
    pub(super) fn departure(&self, peer: usize, error: &io::Error) -> Departure {
        match self
            .tcp_address(peer, self.shares_memory)
            .filter(|_| !self.reached.lock().contains(&peer))
        {
            Some((host, port)) => {
                Departure::Unreachable(format!("{}: {error}", address::show(&host, port)))
            }
            None => Departure::Disconnected,
        }
    }

    /// Connects to `peer` and states the purpose. It has no time limit: heartbeats find a rank that
    /// does not answer.
    pub(super) async fn dial(
        &self,
        peer: usize,
        purpose: &Purpose,
        in_memory: bool,
    ) -> io::Result<Socket> {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof, WouldBlock};
        /// A crowded acceptor may drop us this often. If the peer has died, the next try is refused.
        const REDIALS: u32 = 200;
        let ((shortage_retries, pause), mut tries) = (SHORTAGE_RETRIES, 0);
        loop {
            let error = match self.dial_once(peer, purpose, in_memory).await {
                Ok(socket) => return Ok(socket),
                Err(error) => error,
            };
            let (limit, pause) = match error.kind() {
                UnexpectedEof | ConnectionReset | BrokenPipe | WouldBlock => {
                    (REDIALS, pause * tries / REDIALS)
                }
                _ if is_out_of_descriptors(&error) => (shortage_retries, pause),
                _ => return Err(error),
            };
            if tries >= limit {
                return Err(error);
            }
            tries += 1;
            self.machine.sleep(pause).await;
        }
    }

    async fn dial_once(
        &self,
        peer: usize,
        purpose: &Purpose,
        in_memory: bool,
    ) -> io::Result<Socket> {
        let local = self.roster.read().members[peer].local;
        let mut socket = match (self.tcp_address(peer, in_memory), local) {
            (Some((host, port)), _) => socket::connect_tcp(&self.machine, &host, port).await?,
            (_, Some(name)) => socket::connect_local(name).await?,
            _ => return Err(io::Error::other("it has no address")),
        };
        handshake::dial(&mut socket, &self.key_of(peer)).await.map_err(
            |refusal| match refusal {
                Refusal::Io(error) => error,
                // Something else has taken its address, so it is gone.
                other => io::Error::new(io::ErrorKind::ConnectionRefused, other),
            },
        )?;
        self.reached.lock().insert(peer);
        acceptor::enter(&mut socket, purpose).await?;
        Ok(socket)
    }
}
