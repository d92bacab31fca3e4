//! The ranks of one machine meet at rank 0, and agree on how they will exchange data.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::Duration;

use futures_channel::mpsc::UnboundedReceiver;
use futures_util::StreamExt;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};

use super::remote::Process;
use super::{Hello, Placement, socket};
use crate::error::{self, Ranks};
use crate::{Error, Result, host};

/// Raised whenever a message, a window's layout or a schedule changes.
const PROTOCOL: u32 = 1;
/// How often a rank tries to reach a rank 0 that is not listening yet.
const RETRY: Duration = Duration::from_millis(5);

#[derive(Serialize, Deserialize)]
pub(super) struct Applicant {
    protocol: u32,
    rank: usize,
    world_size: usize,
    process: Process,
    cpus: BTreeSet<usize>,
}

/// What all ranks have agreed on.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Terms {
    /// How many processors the ranks may use between them.
    pub(super) cpus: usize,
    /// Whether every rank can read every other's memory.
    pub(super) single_copy: bool,
}

/// Why a rank does not read its peers' memory, if it does not.
type Objection = Option<String>;

pub(super) async fn join(
    placement: &Placement,
    process: Process,
    applicants: UnboundedReceiver<(Applicant, UnixStream)>,
) -> Result<Terms> {
    let Placement { rank, world_size, join_timeout, .. } = *placement;
    let own =
        Applicant { protocol: PROTOCOL, rank, world_size, process, cpus: host::allowed_cpus() };
    let late = |who: &str| error::join(format!("{who} within {join_timeout:?}"));
    if rank != 0 {
        let stream = timeout(join_timeout, reach_rank_zero(&placement.job, Hello::Join(own))).await;
        let stream = stream.map_err(|_| late("rank 0 did not join"))??;
        // Rank 0 has a deadline of its own, and then names who is missing.
        let terms = timeout(join_timeout.saturating_mul(3), follow(placement, stream)).await;
        return terms.map_err(|_| late("rank 0 did not answer"))?;
    }

    let mut meeting = Meeting { members: BTreeMap::from([(0, own)]), streams: Vec::new() };
    let terms = match timeout(join_timeout, meeting.assemble(world_size, applicants)).await {
        Ok(Ok(())) => timeout(join_timeout, meeting.agree(placement))
            .await
            .unwrap_or_else(|_| Err(late("a rank that had joined did not answer"))),
        Ok(Err(error)) => Err(error),
        Err(_) => {
            let missing = (0..world_size).filter(|rank| !meeting.members.contains_key(rank));
            Err(late(&format!("{} did not join", Ranks(&missing.collect::<Vec<_>>()))))
        }
    };
    meeting.announce(&terms).await;
    terms
}

async fn reach_rank_zero(job: &str, hello: Hello) -> Result<UnixStream> {
    use io::ErrorKind::{ConnectionRefused, NotFound, WouldBlock};
    loop {
        match socket::connect(job, 0, &hello, None) {
            Err(error) if matches!(error.kind(), ConnectionRefused | NotFound | WouldBlock) => {
                sleep(RETRY).await;
            }
            outcome => return outcome.map_err(|error| error::system("connect to rank 0", error)),
        }
    }
}

async fn follow(placement: &Placement, mut stream: UnixStream) -> Result<Terms> {
    let roster: Result<Vec<Process>> = read(&mut stream, 0).await?;
    let objection = objection(placement, &roster?);
    write(&mut stream, &objection).await.map_err(|error| left(0, &error))?;
    read(&mut stream, 0).await?
}

fn objection(placement: &Placement, roster: &[Process]) -> Objection {
    if !placement.single_copy {
        return Some("cluster.single_copy is off".to_owned());
    }
    roster.iter().enumerate().find_map(|(peer, process)| {
        let error = process.copy(0, &mut []).err()?;
        Some(format!("rank {} may not read the memory of rank {peer}: {error}", placement.rank))
    })
}

struct Meeting {
    members: BTreeMap<usize, Applicant>,
    streams: Vec<(usize, UnixStream)>,
}

impl Meeting {
    async fn assemble(
        &mut self,
        world_size: usize,
        mut applicants: UnboundedReceiver<(Applicant, UnixStream)>,
    ) -> Result<()> {
        while self.members.len() < world_size {
            let (applicant, stream) = applicants.next().await.ok_or(Error::Closed)?;
            let Applicant { rank, protocol, world_size: their_size, .. } = applicant;
            self.streams.push((rank, stream));
            let problem = if protocol != PROTOCOL {
                format!("rank {rank} speaks protocol {protocol}, and rank 0 speaks {PROTOCOL}")
            } else if their_size != world_size {
                format!("rank {rank} has a world size of {their_size}, and rank 0 of {world_size}")
            } else if self.members.insert(rank, applicant).is_some() {
                format!("rank {rank} was given twice")
            } else {
                continue;
            };
            return Err(error::join(problem));
        }
        Ok(())
    }

    async fn agree(&mut self, placement: &Placement) -> Result<Terms> {
        let roster: Vec<_> = self.members.values().map(|member| member.process).collect();
        self.announce(&Ok(&roster)).await;
        let mut objection = objection(placement, &roster);
        for (rank, stream) in &mut self.streams {
            objection = objection.or(read::<Objection>(stream, *rank).await?);
        }
        if let Some(reason) = objection.as_ref().filter(|_| placement.single_copy) {
            tracing::warn!("large messages will be copied twice, through shared memory: {reason}");
        }
        let cpus: BTreeSet<_> = self.members.values().flat_map(|member| &member.cpus).collect();
        Ok(Terms { cpus: cpus.len(), single_copy: objection.is_none() })
    }

    async fn announce(&mut self, news: &Result<impl Serialize>) {
        for (_, stream) in &mut self.streams {
            // A rank that is gone shows when it is next needed.
            let _ = write(stream, news).await;
        }
    }
}

async fn write(stream: &mut UnixStream, message: &impl Serialize) -> io::Result<()> {
    socket::write_frame(stream, &socket::encode(message)?).await
}

async fn read<T: DeserializeOwned>(stream: &mut UnixStream, peer: usize) -> Result<T> {
    let message = socket::read_frame(stream).await.and_then(|body| socket::decode(&body));
    message.map_err(|error| left(peer, &error))
}

fn left(peer: usize, error: &io::Error) -> Error {
    error::join(format!("rank {peer} left while the job was forming ({error})"))
}
