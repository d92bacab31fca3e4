//! Ranks that are processes of one machine. Each listens on a local socket, through which peers
//! open control links and hand over the shared windows of data links.

mod control;
mod join;
mod remote;
mod shared;
mod socket;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_channel::mpsc::{UnboundedSender, unbounded};
use serde::{Deserialize, Serialize};
use tokio::net::{UnixListener, UnixStream};

use self::join::Applicant;
use super::{ControlEvent, Endpoint, Fabric, Inbox, LinkId, spin_for};
use crate::schedule::Tuning;
use crate::{Result, error, host};

/// A pair always streams its whole buffers through the window. That reads and writes each byte of
/// main memory once, and beats the kernel's copy, which pins every page.
const TUNING: Tuning =
    Tuning { small_bytes: 256 << 10, pair_bytes: usize::MAX, slice_bytes: 256 << 10 };

/// Where this process stands in its job.
#[derive(Clone, Debug)]
pub struct Placement {
    /// A name that all ranks of the job share, and no other job has.
    pub job: String,
    /// This rank.
    pub rank: usize,
    /// The number of ranks.
    pub world_size: usize,
    /// How long to wait for the others.
    pub join_timeout: Duration,
    /// Whether ranks may read each other's memory.
    pub single_copy: bool,
    /// The process that started all ranks, if it is known.
    pub launcher: Option<i32>,
}

/// The first message on every connection.
#[derive(Serialize, Deserialize)]
enum Hello {
    /// To rank 0, to join the job.
    Join(Applicant),
    /// A control link from this rank.
    Control(usize),
    /// A data link, whose window comes with the message. Its sender may make offers if it says
    /// how its memory is read.
    Data(LinkId, Option<remote::Process>),
}

/// Joins the job. The endpoint works for as long as this thread's local tasks run.
pub async fn endpoint(placement: Placement) -> Result<Endpoint> {
    let Placement { rank, world_size, .. } = placement;
    let job: Arc<str> = placement.job.as_str().into();
    let listener = socket::listen(&job, rank).map_err(|error| match error.kind() {
        io::ErrorKind::AddrInUse => error::join(format!("rank {rank} was given twice")),
        _ => error::system("listen on a local socket", error),
    })?;
    let inbox = Arc::<Inbox>::default();
    let (events, event_receiver) = unbounded();
    let (applicants, applicant_receiver) = unbounded();
    let doorman = Doorman { inbox: inbox.clone(), events: events.clone(), applicants };
    tokio::task::spawn_local(doorman.accept_all(listener));

    let process = remote::Process::this(&placement)?;
    let terms = join::join(&placement, process, applicant_receiver).await?;
    let cores = host::within_quota(terms.cpus);
    let single_copy = terms.single_copy;
    let fabric = Fabric {
        rank,
        world_size,
        cores: (cores / world_size).clamp(1, host::cores()),
        spin: spin_for(world_size, cores),
        tuning: TUNING,
        inbox,
        connector: Box::new(shared::Windows {
            job: job.clone(),
            readable: single_copy.then_some(process),
        }),
    };
    let control = Box::new(control::Outbound::new(job, rank, events));
    Ok(Endpoint { fabric: Arc::new(fabric), control, events: event_receiver })
}

/// Hands each incoming connection to the part that it is meant for.
#[derive(Clone)]
struct Doorman {
    inbox: Arc<Inbox>,
    events: UnboundedSender<ControlEvent>,
    applicants: UnboundedSender<(Applicant, UnixStream)>,
}

impl Doorman {
    async fn accept_all(self, listener: UnixListener) {
        /// Out of descriptors, `accept` fails at once until some are freed.
        const RETRY: Duration = Duration::from_millis(100);
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    let doorman = self.clone();
                    tokio::task::spawn_local(async move {
                        if let Err(error) = doorman.admit(stream).await {
                            tracing::debug!(%error, "dropped a connection");
                        }
                    });
                }
                Err(error) => {
                    tracing::warn!(%error, "could not accept a connection");
                    tokio::time::sleep(RETRY).await;
                }
            }
        }
    }

    async fn admit(self, mut stream: UnixStream) -> io::Result<()> {
        match socket::receive_hello(&mut stream).await? {
            (Hello::Join(applicant), _) => {
                // Nobody listens once the job has formed, and the applicant is turned away.
                let _ = self.applicants.unbounded_send((applicant, stream));
            }
            (Hello::Control(peer), _) => loop {
                let message = socket::read_frame(&mut stream).await?;
                let _ = self.events.unbounded_send(ControlEvent::Message(peer, message));
            },
            (Hello::Data(link, readable), memory) => {
                let memory = memory.ok_or_else(|| io::Error::other("a link had no window"))?;
                self.inbox.deliver(link, shared::receiver(stream.into_std()?, &memory, readable)?);
            }
        }
        Ok(())
    }
}
