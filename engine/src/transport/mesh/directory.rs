//! How to reach each rank of a job that has formed.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde::{Deserialize, Serialize};

use super::acceptor::{self, SHORTAGE_RETRIES};
use super::handshake::{self, Key, Refusal, Token};
use super::remote::Process;
use super::roster::{Fallbacks, Roster};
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
}

pub(super) struct Directory {
    pub(super) rank: usize,
    pub(super) machine: Machine,
    pub(super) spawner: Spawner,
    token: Option<Token>,
    roster: Roster,
    /// Whether neighbours use memory unless a group asks for it.
    pub(super) shares_memory: bool,
    pub(super) shared_memory: Arc<SharedMemory>,
    has_windows: bool,
    has_single_copy: bool,
    rank_zeros_host: String,
    /// Whether each rank has ever answered a dial.
    was_reached: Vec<AtomicBool>,
}

impl Directory {
    /// Call it on the control thread.
    pub(super) fn new(
        placement: &Placement,
        roster: Roster,
        fallbacks: &Fallbacks,
        meeting_ip: Option<IpAddr>,
    ) -> Self {
        Self {
            rank: placement.rank,
            machine: placement.machine.clone(),
            spawner: Spawner::new(&placement.machine),
            token: placement.token.clone(),
            was_reached: roster.members.iter().map(|_| false.into()).collect(),
            roster,
            shares_memory: placement.shared_memory,
            shared_memory: Arc::default(),
            has_windows: fallbacks.no_windows.is_none(),
            has_single_copy: fallbacks.no_single_copy.is_none(),
            rank_zeros_host: meeting_ip.unwrap_or(Ipv4Addr::LOCALHOST.into()).to_string(),
        }
    }

    /// Each listener has a key of its own, so a dial cannot be passed on to another rank.
    pub(super) fn key_of(&self, listener: usize) -> Key {
        Key::new(
            self.token.as_ref(),
            &[&self.roster.nonce[..], &(listener as u64).to_le_bytes()].concat(),
        )
    }

    pub(super) fn has(&self, peer: usize) -> bool {
        peer < self.roster.members.len()
    }

    pub(super) fn host_of(&self, rank: usize) -> u64 {
        self.roster.members[rank].machine
    }

    /// Whether a link on this socket goes through a shared window. Both ends work it out alike.
    pub(super) fn has_window(&self, socket: &Socket) -> bool {
        self.has_windows && matches!(socket, Socket::Local(..))
    }

    pub(super) fn route(&self, peer: usize, in_memory: bool) -> Route {
        let members = &self.roster.members;
        match in_memory && members[peer].is_neighbour_of(&members[self.rank]) {
            true if self.has_windows => Route::SharedMemory,
            true => Route::LocalSocket,
            false => Route::Tcp,
        }
    }

    /// The process of `peer`, if neighbours read each other's memory.
    pub(super) fn readable(&self, peer: usize) -> Option<Process> {
        self.has_single_copy.then_some(self.roster.members[peer].process)
    }

    /// Whether any other rank can read this one's shared memory.
    pub(super) fn is_read_in_place(&self) -> bool {
        let mut peers = (0..self.roster.members.len()).filter(|&peer| peer != self.rank);
        self.has_single_copy
            && !self.machine.is_simulated()
            && peers.any(|peer| self.route(peer, self.shares_memory) == Route::SharedMemory)
    }

    fn tcp_address(&self, peer: usize, in_memory: bool) -> Option<(&str, u16)> {
        let (host, port) = self.roster.members[peer]
            .tcp
            .as_ref()
            .filter(|_| self.route(peer, in_memory) == Route::Tcp)?;
        Some((host.as_deref().unwrap_or(&self.rank_zeros_host), *port))
    }

    /// What it means that a link to `peer` has failed with `error`.
    pub(super) fn departure(&self, peer: usize, error: &io::Error) -> Departure {
        match self
            .tcp_address(peer, self.shares_memory)
            .filter(|_| !self.was_reached[peer].load(Ordering::Relaxed))
        {
            Some((host, port)) => {
                Departure::Unreachable(format!("{}: {error}", address::show(host, port)))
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
        let mut socket = match (self.tcp_address(peer, in_memory), self.roster.members[peer].local)
        {
            (Some((host, port)), _) => socket::connect_tcp(&self.machine, host, port).await?,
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
        self.was_reached[peer].store(true, Ordering::Relaxed);
        acceptor::enter(&mut socket, purpose).await?;
        Ok(socket)
    }
}
