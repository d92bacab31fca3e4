//! The ranks meet at rank 0, and agree on how they will exchange data.
//!
//! Each applies, and gets the roster once all have. Each then tries its fast paths and reports,
//! and gets the fallbacks that hold for all. The meeting place closes when the job has formed, so
//! the same ranks can meet there again.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use serde::Serialize;
use tokio::io::AsyncReadExt;

use super::acceptor::{self, Acceptor};
use super::handshake::{self, Key, Refusal};
use super::joiners::Invitation;
use super::listening::{self, is_loopback, needs_token};
use super::roster::{Applicant, Fallbacks, Roster};
use super::socket::{self, Listener, Socket, is_out_of_descriptors};
use super::{Meeting, Placement, address, frame};
use crate::error::{self, Ranks};
use crate::machine::Machine;
use crate::{Error, Result};

/// The pause between attempts to reach rank 0 starts at the first, and doubles up to the second.
const PAUSES: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(500)];
/// How long one address may take to connect and to greet.
pub(super) const ATTEMPT_LIMIT: Duration = Duration::from_secs(5);
/// How long a rank that has joined may take to answer.
pub(super) const ANSWER_LIMIT: Duration = Duration::from_secs(30);

pub(super) struct Joined {
    pub(super) rank: usize,
    pub(super) roster: Roster,
    pub(super) fallbacks: Fallbacks,
    pub(super) listeners: Vec<Listener>,
    /// Where this rank found rank 0, if over TCP.
    pub(super) meeting_ip: Option<IpAddr>,
    /// For a rank that joins a running job.
    pub(super) invitation: Option<Invitation>,
}

pub(super) async fn join(placement: &Placement) -> Result<Joined> {
    let key = Key::new(placement.token.as_ref(), b"meeting");
    let machine = &placement.machine;
    let deadline = machine.after(placement.join_timeout);
    if placement.rank == 0 {
        return lead(placement, key, deadline).await;
    }
    let (place, limit) = (place_of(placement), placement.join_timeout);
    match retry(machine, deadline, async || apply(placement, &key, deadline).await).await {
        Ok(joined) => Ok(joined),
        Err(JoinError::Final(error)) => Err(error),
        Err(JoinError::Passing(error)) => {
            let doubt = match error.kind() {
                io::ErrorKind::ConnectionRefused | io::ErrorKind::NotFound => {
                    "either the job is running already, and takes newcomers only by cluster.join, or "
                }
                _ => "",
            };
            Err(error::join(format!(
                "{doubt}rank 0 did not join within {limit:?}, at {place}: {error}"
            )))
        }
    }
}

/// Repeats `attempt` until it succeeds or fails for good. At the deadline it gives the last failure.
pub(super) async fn retry(
    machine: &Machine,
    deadline: Duration,
    mut attempt: impl AsyncFnMut() -> Result<Joined, JoinError>,
) -> Result<Joined, JoinError> {
    let (mut pause, mut failure) = (PAUSES[0], io::Error::from(io::ErrorKind::TimedOut));
    while machine.now() < deadline {
        match attempt().await {
            Err(JoinError::Passing(error)) => failure = error,
            outcome => return outcome,
        }
        machine.sleep_until(deadline.min(machine.after(pause))).await;
        pause = (2 * pause).min(PAUSES[1]);
    }
    Err(JoinError::Passing(failure))
}

fn place_of(placement: &Placement) -> String {
    match &placement.meeting {
        Meeting::Local(_) => "its local socket".to_owned(),
        Meeting::Tcp(host, port) => address::show(host, *port),
    }
}

pub(super) enum JoinError {
    /// Rank 0 may not have started, or may be starting again.
    Passing(io::Error),
    Final(Error),
}

impl From<io::Error> for JoinError {
    fn from(error: io::Error) -> Self {
        match is_out_of_descriptors(&error) {
            true => Self::Final(error::system("connect to rank 0", error)),
            false => Self::Passing(error),
        }
    }
}

impl From<Error> for JoinError {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

/// The name is resolved anew each time, since it may appear or move only once rank 0 has started.
async fn reach(placement: &Placement, deadline: Duration) -> Result<Socket, JoinError> {
    let (host, port) = match &placement.meeting {
        Meeting::Local(name) => return Ok(socket::connect_local(crate::call::digest(name)).await?),
        Meeting::Tcp(host, port) => (host.as_str(), *port),
    };
    let mut failure = JoinError::Final(needs_token(host));
    let machine = &placement.machine;
    let addresses = machine.before(deadline, socket::resolve(host, port)).await??;
    for address in
        addresses.into_iter().filter(|a| is_loopback(a.ip()) || placement.token.is_some())
    {
        let attempt_ends = deadline.min(machine.after(ATTEMPT_LIMIT));
        match machine.before(attempt_ends, socket::connect_to(machine, address)).await.flatten() {
            Ok(socket) => return Ok(socket),
            Err(error) => failure = error.into(),
        }
    }
    Err(failure)
}

/// Connects to the meeting place, and shakes hands.
pub(super) async fn greet(
    placement: &Placement,
    key: &Key,
    deadline: Duration,
) -> Result<Socket, JoinError> {
    let mut socket = reach(placement, deadline).await?;
    socket::keep_alive(&socket)?;
    let machine = &placement.machine;
    let attempt_ends = deadline.min(machine.after(ATTEMPT_LIMIT));
    machine.before(attempt_ends, handshake::dial(&mut socket, key)).await?.map_err(|refusal| {
        match refusal {
            Refusal::Io(error) => JoinError::from(error),
            other => {
                error::join(format!("could not meet at {}: {other}", place_of(placement))).into()
            }
        }
    })?;
    Ok(socket)
}

async fn apply(placement: &Placement, key: &Key, deadline: Duration) -> Result<Joined, JoinError> {
    let (machine, mut socket) = (&placement.machine, greet(placement, key, deadline).await?);
    let (near_end, meeting_ip) = socket.ips()?.map(|[near, far]| (near, far)).unzip();
    let (listeners, member) = listening::open_own(placement, near_end).await?;
    let applicant = Applicant::new(placement, member, deadline.saturating_sub(machine.now()));
    machine
        .before(machine.after(ATTEMPT_LIMIT), acceptor::enter(&mut socket, &applicant))
        .await??;

    // Rank 0 answers by our deadline, and names who is missing.
    let roster = frame::read::<Result<Roster>>(&mut socket);
    let roster = machine.before(deadline + ATTEMPT_LIMIT, roster).await.flatten()??;
    if roster.members.len() != placement.world_size {
        return Err(error::join("rank 0 sent a roster of the wrong size").into());
    }
    frame::write(&mut socket, &Fallbacks::of(placement, &roster)).await?;
    let fallbacks = frame::read::<Result<Fallbacks>>(&mut socket);
    let fallbacks =
        machine.before(machine.after(2 * ANSWER_LIMIT), fallbacks).await.flatten()??;
    Ok(Joined { rank: placement.rank, roster, fallbacks, listeners, meeting_ip, invitation: None })
}

async fn lead(placement: &Placement, key: Key, deadline: Duration) -> Result<Joined> {
    let meeting = listening::open_meeting(placement).await?;
    let near_end = meeting.tcp_address().map(|address| address.ip());
    let (listeners, member) = listening::open_own(placement, near_end).await?;
    let own = Applicant::new(placement, member, placement.join_timeout);
    let machine = &placement.machine;
    let mut gathering = Gathering { machine, own, others: BTreeMap::new() };
    let formed = async {
        gathering
            .wait_for_all(Acceptor::new(machine, vec![meeting], [key].into()), deadline)
            .await?;
        gathering.agree(placement).await
    };
    let formed = formed.await;
    gathering.announce(&formed.as_ref().map(|(_, fallbacks)| fallbacks)).await;
    let (roster, fallbacks) = formed?;
    if placement.single_copy || fallbacks.no_windows.is_some() {
        fallbacks.reasons().for_each(|reason| tracing::warn!("{reason}"));
    }
    Ok(Joined { rank: 0, roster, fallbacks, listeners, meeting_ip: None, invitation: None })
}

struct Gathering<'a> {
    machine: &'a Machine,
    own: Applicant,
    others: BTreeMap<usize, (Applicant, Socket)>,
}

/// An applicant says nothing until it has the roster, so anything readable is its end.
fn is_still_there(socket: &mut Socket) -> bool {
    socket.read_u8().now_or_never().is_none()
}

impl Gathering<'_> {
    async fn wait_for_all(
        &mut self,
        mut acceptor: Acceptor<Applicant>,
        mut deadline: Duration,
    ) -> Result<()> {
        let Applicant { world_size, patience: limit, .. } = self.own;
        let machine = self.machine;
        // A newcomer's mistake, and until when a survivor may still show that this is no first forming.
        let mut mistake: Option<(Error, Duration)> = None;
        loop {
            mistake.take_if(|_| self.has_survivors());
            if self.others.len() + 1 == world_size {
                // One that has died meanwhile may be started again.
                self.others.retain(|_, (_, socket)| is_still_there(socket));
                if self.others.len() + 1 == world_size {
                    return mistake.map_or(Ok(()), |(problem, _)| Err(problem));
                }
            }
            let until = mistake.as_ref().map_or(deadline, |(_, until)| deadline.min(*until));
            let Ok(next) = machine.before(until, acceptor.next()).await else {
                mistake.map_or(Ok(()), |(problem, _)| Err(problem))?;
                let missing: Vec<_> =
                    (1..world_size).filter(|r| !self.others.contains_key(r)).collect();
                return Err(error::join(format!(
                    "{} did not join within {limit:?}",
                    Ranks(&missing)
                )));
            };
            let (applicant, socket) =
                next.map_err(|error| error::system("accept a rank", error))?;
            let (rank, is_of_this_job) = (applicant.rank, applicant.job == self.own.job);
            // A newcomer may have taken a survivor's number, and makes way for it.
            if applicant.is_rejoining
                && is_of_this_job
                && self.others.get(&rank).is_some_and(|(taker, _)| !taker.is_rejoining)
                && let Some((_, taker)) = self.others.remove(&rank)
            {
                self.turn_away(taker, &error::join(format!("rank {rank} was given twice"))).await;
            }
            let Some(problem) = self.objection(&applicant) else {
                // A newcomer's haste is not to end the survivors' wait.
                if applicant.is_rejoining || !self.has_survivors() {
                    deadline = deadline.min(machine.after(applicant.patience.min(limit)));
                }
                // It fails only on a connection that has ended, and that is checked for.
                let _ = socket::keep_alive(&socket);
                self.others.insert(rank, (applicant, socket));
                continue;
            };
            let problem = error::join(problem);
            self.turn_away(socket, &problem).await;
            // The mistake of another job, or of a newcomer among survivors, must not stop this one.
            if is_of_this_job && applicant.is_rejoining {
                return Err(problem);
            }
            tracing::warn!("turned away a rank of the job {:?}: {problem}", applicant.job);
            if is_of_this_job {
                mistake.get_or_insert((problem, machine.after(2 * PAUSES[1])));
            }
        }
    }

    fn has_survivors(&self) -> bool {
        self.own.is_rejoining || self.others.values().any(|(applicant, _)| applicant.is_rejoining)
    }

    async fn turn_away(&self, mut socket: Socket, problem: &Error) {
        let (machine, refusal) = (self.machine, Err::<(), _>(problem));
        let _ =
            machine.before(machine.after(ATTEMPT_LIMIT), frame::write(&mut socket, &refusal)).await;
    }

    fn objection(&mut self, applicant: &Applicant) -> Option<String> {
        let (Applicant { job, rank, world_size, transport, .. }, own) = (applicant, &self.own);
        Some(if *job != own.job {
            format!("rank {rank} is of the job {job:?}, but has reached the job {:?}", own.job)
        } else if *world_size != own.world_size || rank >= world_size {
            format!(
                "rank {rank} has a world size of {world_size}, and rank 0 of {}",
                own.world_size
            )
        } else if *transport != own.transport {
            format!("rank {rank} has {transport}, and rank 0 has {}", own.transport)
        } else if *rank == 0 || self.others.get_mut(rank).is_some_and(|(_, s)| is_still_there(s)) {
            format!("rank {rank} was given twice")
        } else {
            return None;
        })
    }

    async fn agree(&mut self, placement: &Placement) -> Result<(Roster, Fallbacks)> {
        let applicants = [&self.own].into_iter().chain(self.others.values().map(|(a, _)| a));
        let members = applicants.map(|applicant| applicant.member.clone()).collect();
        let mut near_ends = self
            .others
            .values()
            .filter_map(|(_, socket)| Some(socket.ips().ok()??[0].to_canonical()));
        let rank_zeros_ip = near_ends.find(|&ip| !is_loopback(ip));
        let roster = Roster {
            nonce: self.machine.random()?,
            members,
            founders: self.own.world_size,
            rank_zeros_ip,
        };
        if let Some(rank) = roster.first_stranger().filter(|_| !placement.tcp) {
            return Err(error::join(format!(
                "rank {rank} is on another host than rank 0, which needs cluster.backend = \"tcp\""
            )));
        }
        self.announce(&Ok::<_, &Error>(&roster)).await;
        let (mut fallbacks, deadline) =
            (Fallbacks::of(placement, &roster), self.machine.after(ANSWER_LIMIT));
        for (rank, (_, socket)) in &mut self.others {
            let left =
                |error| error::join(format!("rank {rank} left while the job was forming: {error}"));
            let theirs = self.machine.before(deadline, frame::read(socket)).await;
            fallbacks = fallbacks.or(theirs.flatten().map_err(left)?);
        }
        Ok((roster, fallbacks))
    }

    /// A rank that is gone shows when it is next needed.
    async fn announce(&mut self, news: &Result<impl Serialize, &Error>) {
        let Ok(news) = rmp_serde::to_vec(news) else { return };
        let writes = self.others.values_mut().map(|(_, socket)| frame::write_bytes(socket, &news));
        let _ = self.machine.before(self.machine.after(ANSWER_LIMIT), join_all(writes)).await;
    }
}
