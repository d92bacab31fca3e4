//! Processes that ask to join a running job: their side, and that of the member whom they have dialed.
//!
//! A joiner waits on its connection until the members have agreed to try it. It then gets the roster, in which it
//! has the next free rank. The ranks of members that have gone are never given out again.

use std::io;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;

use futures_channel::oneshot;
use futures_util::future::{Either, select};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::sync::Notify;

use super::directory::{Directory, Purpose};
use super::handshake::{Key, Token};
use super::listening::{self, is_loopback};
use super::rendezvous::{self, ANSWER_LIMIT, ATTEMPT_LIMIT, JoinError, Joined};
use super::roster::{Fallbacks, Member, Roster};
use super::socket::Socket;
use super::{Meeting, Placement, acceptor, address, frame, shared};
use crate::{Result, error};

/// The most processes that wait at one member. Others are turned away, and ask again.
const MAX_WAITING: usize = 64;

/// A process that asks to join, and how it is reached.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Joiner {
    /// Tells its requests apart from each other, and from those of any other process.
    ticket: u64,
    pub(super) member: Member,
}

impl Joiner {
    /// Where it listens.
    pub fn address(&self) -> String {
        match &self.member.tcp {
            Some((Some(host), port)) => address::show(host, *port),
            _ => "no address".to_owned(),
        }
    }
}

/// The change of membership in which a joiner is to take part.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Invitation {
    /// The number of that change.
    pub epoch: u64,
    /// The members, and then the joiners.
    pub ranks: Arc<[usize]>,
    /// How many of those are members.
    pub voters: usize,
}

/// A member's answer to a joiner.
#[derive(Debug, Serialize, Deserialize)]
pub struct Welcome {
    pub(super) rank: usize,
    pub(super) roster: Roster,
    pub(super) fallbacks: Fallbacks,
    /// Where the member finds the ranks that listen beside rank 0.
    pub(super) rank_zeros_ip: IpAddr,
    pub(super) invitation: Invitation,
}

/// A joiner knows the token, but not yet the job's nonce.
pub(super) fn join_key(token: Option<&Token>) -> Key {
    Key::new(token, b"join")
}

type Waiting = (Joiner, oneshot::Sender<Welcome>);

/// The processes that wait at this rank.
pub struct Joiners {
    directory: Arc<Directory>,
    terms: String,
    /// `None` once this rank admits nobody.
    waiting: Mutex<Option<Vec<Waiting>>>,
    has_come: Notify,
}

impl Joiners {
    pub(super) fn new(directory: Arc<Directory>, terms: String) -> Self {
        Self { directory, terms, waiting: Mutex::new(Some(Vec::new())), has_come: Notify::new() }
    }

    /// Where a joiner can dial this rank, if it listens on TCP.
    pub fn address(&self) -> Option<String> {
        self.address_of(self.directory.rank)
    }

    /// Where a joiner beside this rank can dial that one.
    pub fn address_of(&self, rank: usize) -> Option<String> {
        let (host, port) = self.directory.tcp_address(rank, false)?;
        Some(address::show(&host, port))
    }

    /// A number that all processes of this job know, and no other job has. It is no secret.
    pub fn job(&self) -> u64 {
        self.directory.job()
    }

    /// How many ranks have been given out.
    pub fn known_ranks(&self) -> usize {
        self.directory.known_ranks()
    }

    /// Those that are still there.
    pub fn waiting(&self) -> Vec<Joiner> {
        let waiting = self.waiting.lock();
        let present = waiting.iter().flatten().filter(|(_, answer)| !answer.is_canceled());
        present.map(|(joiner, _)| joiner.clone()).collect()
    }

    /// Resolves once any is waiting.
    pub async fn arrival(&self) {
        loop {
            let has_come = self.has_come.notified();
            if !self.waiting().is_empty() {
                return;
            }
            has_come.await;
        }
    }

    /// Gives these joiners the next ranks. All members must do so in the same order.
    pub fn add_to_roster(&self, joiners: &[Joiner]) {
        self.directory.extend(joiners.iter().map(|joiner| joiner.member.clone()));
    }

    /// Answers those of the invitation's joiners that wait here.
    pub fn welcome(&self, joiners: &[Joiner], invitation: &Invitation) {
        let Some(waiting) = &mut *self.waiting.lock() else { return };
        for (joiner, &rank) in joiners.iter().zip(invitation.ranks.iter().skip(invitation.voters)) {
            for (_, answer) in waiting.extract_if(.., |(it, _)| it.ticket == joiner.ticket) {
                let _ = answer.send(self.directory.welcome(rank, invitation.clone()));
            }
        }
    }

    /// Hangs up on all who wait or come, so that they ask another member.
    pub fn close(&self) {
        *self.waiting.lock() = None;
    }

    /// Holds a joiner's connection until there is an answer, or until it gives up.
    pub(super) async fn attend(&self, joiner: Joiner, terms: String, mut socket: Socket) {
        let answer = match self.objection(&joiner, &terms) {
            Some(problem) => Err(error::join(problem)),
            None => {
                let Some(answer) = self.enter(joiner) else { return };
                // A joiner says nothing more, so anything readable is its end.
                match select(answer, pin!(socket.read_u8())).await {
                    Either::Left((Ok(welcome), _)) => Ok(welcome),
                    _ => return,
                }
            }
        };
        let machine = &self.directory.machine;
        let _ =
            machine.before(machine.after(ANSWER_LIMIT), frame::write(&mut socket, &answer)).await;
    }

    fn objection(&self, joiner: &Joiner, terms: &str) -> Option<String> {
        if terms != self.terms {
            return Some(format!("this process has {terms}, and the job has {}", self.terms));
        }
        let rank = self.directory.first_to_miss(&joiner.member)?;
        Some(format!(
            "rank {rank} is on another host, and could not dial {}; give cluster.join or cluster.advertise an \
             address beyond loopback",
            joiner.address()
        ))
    }

    fn enter(&self, joiner: Joiner) -> Option<oneshot::Receiver<Welcome>> {
        let mut waiting = self.waiting.lock();
        let waiting = waiting.as_mut()?;
        waiting.retain(|(_, answer)| !answer.is_canceled());
        let (answer, answered) = (waiting.len() < MAX_WAITING).then(oneshot::channel)?;
        waiting.push((joiner, answer));
        self.has_come.notify_waiters();
        Some(answered)
    }
}

/// Asks each of the placement's contacts in turn, until one has had this process admitted.
pub(super) async fn join(placement: &Placement) -> Result<Joined> {
    let (key, contacts) = (join_key(placement.token.as_ref()), &placement.contacts);
    let deadline = placement.machine.after(placement.join_timeout);
    let mut tries = 0;
    let outcome = rendezvous::retry(&placement.machine, deadline, async || {
        let (host, port) = contacts[tries % contacts.len()].clone();
        tries += 1;
        let place = address::show(&host, port);
        let placement = Placement { meeting: Meeting::Tcp(host, port), ..placement.clone() };
        ask(placement, &key, deadline).await.map_err(|failure| match failure {
            JoinError::Passing(error) => io::Error::other(format!("{place}: {error}")).into(),
            last => last,
        })
    });
    outcome.await.map_err(|failure| match failure {
        JoinError::Final(error) => error,
        JoinError::Passing(error) => error::join(format!(
            "no member of cluster.join admitted this process within {:?}; the last try was at {error}",
            placement.join_timeout
        )),
    })
}

async fn ask(
    mut placement: Placement,
    key: &Key,
    deadline: std::time::Duration,
) -> Result<Joined, JoinError> {
    let mut socket = rendezvous::greet(&placement, key, deadline).await?;
    let [near_end, far_end] = socket.ips()?.ok_or(io::Error::from(io::ErrorKind::NotConnected))?;
    // The job has agreed on its fast paths already, so a joiner that lacks one is nobody's neighbour.
    let no_windows = placement.shared_memory.then(shared::new_window).and_then(io::Result::err);
    placement.shared_memory &= no_windows.is_none();
    // With a name here, it would listen as if it were beside rank 0.
    placement.meeting = Meeting::Tcp(far_end.to_string(), 0);
    let (listeners, mut member) = listening::open_own(&placement, Some(near_end)).await?;
    if let Some((host, _)) = &mut member.tcp {
        host.get_or_insert_with(|| near_end.to_canonical().to_string());
    }

    let machine = &placement.machine;
    let joiner = Joiner { ticket: u64::from_ne_bytes(machine.random()?), member };
    let request = Purpose::Join { joiner: Box::new(joiner), terms: placement.terms.clone() };
    machine.before(machine.after(ATTEMPT_LIMIT), acceptor::enter(&mut socket, &request)).await??;
    let answer = frame::read::<Result<Welcome>>(&mut socket);
    let unanswered = |_| io::Error::other("it gave no answer, as when it runs no `Membership`");
    let answer = machine.before(deadline.min(machine.after(ANSWER_LIMIT)), answer).await;
    let Welcome { rank, roster, mut fallbacks, rank_zeros_ip, invitation } =
        answer.map_err(unanswered)???;

    let known = roster.members.len();
    if !invitation.ranks.iter().skip(invitation.voters).any(|&it| it == rank)
        || invitation.voters == 0
        || invitation.ranks.iter().any(|&it| it >= known)
    {
        return Err(error::join("a member sent a roster that does not fit its invitation").into());
    }
    if let Some(error) = no_windows {
        tracing::warn!("data goes through TCP, since this process may not share memory: {error}");
    }
    if placement.shared_memory {
        fallbacks.no_single_copy.get_or_insert_with(|| format!("rank {rank} has joined later"));
    }
    let meeting_ip = Some(if is_loopback(rank_zeros_ip) { far_end } else { rank_zeros_ip });
    Ok(Joined { rank, roster, fallbacks, listeners, meeting_ip, invitation: Some(invitation) })
}
