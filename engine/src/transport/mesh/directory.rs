//! How to reach each rank of a job that has formed.

use std::io;
use std::net::{IpAddr, Ipv4Addr};

use serde::{Deserialize, Serialize};

use super::door::SHORTAGE_RETRIES;
use super::handshake::{self, Key, Refusal};
use super::remote::Process;
use super::roster::{Fallbacks, Roster};
use super::socket::{self, Socket, is_out_of_descriptors};
use super::{Placement, frame};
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
    pub(super) key: Key,
    roster: Roster,
    has_windows: bool,
    has_single_copy: bool,
    rank_zeros_host: String,
}

impl Directory {
    pub(super) fn new(
        placement: &Placement,
        roster: Roster,
        fallbacks: &Fallbacks,
        meeting_ip: Option<IpAddr>,
    ) -> Self {
        Self {
            rank: placement.rank,
            key: Key::new(placement.token.as_ref(), &roster.nonce),
            roster,
            has_windows: fallbacks.no_windows.is_none(),
            has_single_copy: fallbacks.no_single_copy.is_none(),
            rank_zeros_host: meeting_ip.unwrap_or(Ipv4Addr::LOCALHOST.into()).to_string(),
        }
    }

    pub(super) fn has(&self, peer: usize) -> bool {
        peer < self.roster.members.len()
    }

    /// Both ends work it out alike.
    pub(super) fn route(&self, peer: usize) -> Route {
        match self.roster.members[peer].is_neighbour_of(&self.roster.members[self.rank]) {
            true if self.has_windows => Route::SharedMemory,
            true => Route::LocalSocket,
            false => Route::Tcp,
        }
    }

    /// The process of `peer`, if neighbours read each other's memory.
    pub(super) fn readable(&self, peer: usize) -> Option<Process> {
        self.has_single_copy.then_some(self.roster.members[peer].process)
    }

    /// Connects to `peer` and states the purpose. It has no time limit: heartbeats find a rank that
    /// does not answer.
    pub(super) async fn dial(&self, peer: usize, purpose: &Purpose) -> io::Result<Socket> {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof, WouldBlock};
        let (mut retries, pause) = SHORTAGE_RETRIES;
        loop {
            match self.dial_once(peer, purpose).await {
                Err(error) if retries == 0 => return Err(error),
                // A crowded door has dropped us. If the peer has died, the next try is refused.
                Err(error)
                    if matches!(error.kind(), UnexpectedEof | ConnectionReset | BrokenPipe) => {}
                Err(error) if error.kind() == WouldBlock || is_out_of_descriptors(&error) => {
                    tokio::time::sleep(pause).await;
                }
                outcome => return outcome,
            }
            retries -= 1;
        }
    }

    async fn dial_once(&self, peer: usize, purpose: &Purpose) -> io::Result<Socket> {
        let member = &self.roster.members[peer];
        let mut socket = match (self.route(peer), member.local, &member.tcp) {
            (Route::Tcp, _, Some((host, port))) => {
                socket::connect_tcp((host.as_deref().unwrap_or(&self.rank_zeros_host), *port))
                    .await?
            }
            (_, Some(name), _) => socket::connect_local(name).await?,
            _ => return Err(io::Error::other("it has no address")),
        };
        handshake::dial(&mut socket, &self.key).await.map_err(|refusal| match refusal {
            Refusal::Io(error) => error,
            // Something else has taken its address, so it is gone.
            other => io::Error::new(io::ErrorKind::ConnectionRefused, other),
        })?;
        frame::write(&mut socket, purpose).await?;
        Ok(socket)
    }
}
