//! How bytes get from one rank to another.
//!
//! Each group has its own one-way data links, opened when first needed, so a stuck group holds up
//! no other and a failed one leaves nothing behind. Control messages travel apart from them.

mod inbox;
mod links;
pub mod mesh;
pub mod stream;
pub mod threads;
mod window;

use std::sync::Arc;
use std::task::Context;
use std::time::Duration;

use futures_channel::mpsc::UnboundedReceiver;
use futures_util::future::LocalBoxFuture;
pub use inbox::{GroupId, Inbox};
pub use links::{Links, Traffic};
use serde::{Deserialize, Serialize};
pub(crate) use window::LONG_FRAME_BYTES;

use crate::buffer::{OwnedSlice, Region, SharedMemory};
use crate::element::Element;
use crate::schedule::Tuning;

/// How a rank waits for a peer before it sleeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Patience {
    /// Every rank has a core, so it polls for [`SPIN`].
    Spins,
    /// Ranks outnumber cores, so it offers its core to the others a few times.
    Yields,
    /// It sleeps at once: it is simulated, or polling would use up a quota that the ranks exceed.
    None,
}

/// Waking a thread takes about as long.
pub const SPIN: Duration = Duration::from_micros(50);

impl Patience {
    fn of(ranks: usize, cpus: usize) -> Self {
        match crate::host::within_quota(cpus) {
            cores if ranks <= cores => Self::Spins,
            cores if cores == cpus => Self::Yields,
            _ => Self::None,
        }
    }
}

/// A group's two independent streams of messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Lane {
    /// The collectives, in their one order.
    Collective,
    /// Tagged sends and receives.
    Tagged,
}

/// Names a data link at the rank that receives from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LinkId {
    /// The group that it serves.
    pub group: GroupId,
    /// Which of the group's streams it carries.
    pub lane: Lane,
    /// The sending rank of the job.
    pub from: usize,
}

/// What comes before each message's payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// Says which call the message belongs to.
    pub label: [u64; 2],
    /// The payload's length in bytes.
    pub len: u64,
}

/// What a sender does while its payload travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Usage {
    /// It leaves the payload as it is.
    Kept,
    /// It leaves it as it is, but between processes two copies beat the kernel's one: the sender is not
    /// alone in serving many peers, or the payload is reduced on arrival.
    Streamed,
    /// It overwrites what the link has released, so the payload cannot be read in place.
    Overwritten,
}

/// A message on its way out.
#[derive(Debug)]
pub struct Outgoing {
    label: [u64; 2],
    payload: Region,
    usage: Usage,
    /// Whether all that the link adds to the payload is out.
    is_framed: bool,
    /// How many leading bytes of the payload the link no longer needs.
    released: usize,
    has_woken_peer: bool,
}

impl Outgoing {
    pub(crate) fn new(label: [u64; 2], payload: Region, usage: Usage) -> Self {
        Self { label, payload, usage, is_framed: false, released: 0, has_woken_peer: false }
    }

    fn header(&self) -> Header {
        Header { label: self.label, len: self.payload.len() as u64 }
    }

    pub(crate) fn is_done(&self) -> bool {
        self.is_framed && self.released == self.payload.len()
    }

    /// How far the payload may be overwritten, if that is limited.
    pub(crate) fn overwritable(&self) -> Option<usize> {
        (self.usage == Usage::Overwritten).then_some(self.released)
    }
}

/// Why a data link is of no more use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LinkError {
    /// The other end is gone. The control links will tell why.
    Closed,
    /// This end failed.
    Broken(String),
}

impl From<std::io::Error> for LinkError {
    fn from(error: std::io::Error) -> Self {
        use std::io::ErrorKind::*;
        match error.kind() {
            BrokenPipe | ConnectionRefused | ConnectionReset | NotFound | UnexpectedEof
            | TimedOut | HostUnreachable | NetworkUnreachable => Self::Closed,
            _ => Self::Broken(error.to_string()),
        }
    }
}

/// The sending end of a data link. No method blocks.
pub trait Sender: Send {
    /// Moves `message` on by a cache-sized step, and says whether anything happened. A message
    /// must be done before the next one is passed.
    ///
    /// # Safety
    /// The part of the payload that is not yet released must stay alive and unchanged until the
    /// message is done or this sender is dropped.
    unsafe fn send(&mut self, message: &mut Outgoing) -> Result<bool, LinkError>;

    /// Asks to be woken when `send` can go on. The caller must try once more before it sleeps.
    fn wake_on_progress(&mut self, context: &mut Context<'_>) -> Result<(), LinkError>;

    /// See [`Links::stop_watching`].
    fn stop_watching(&mut self) {}

    /// See [`Links::written`].
    fn written(&mut self) -> u64 {
        0
    }
}

/// The receiving end of a data link. No method blocks.
///
/// Payloads come in pieces that are aligned for any element, and that are a multiple of 16 bytes
/// long except for the last.
pub trait Receiver: Send {
    /// Says that the next header will soon be looked for.
    fn prefetch(&self) {}

    /// Starts the next message if it has come. The previous one must have been consumed whole.
    fn header(&mut self) -> Result<Option<Header>, LinkError>;

    /// The next bytes of the payload, at most `limit` and perhaps none. They stay valid until
    /// `consume`, which must follow without waiting, since the peer may be held up meanwhile.
    fn peek(&mut self, limit: usize) -> Result<Region, LinkError>;

    /// Ends a `peek`, and skips `len` of its bytes. It fails if the peer has taken them back meanwhile.
    fn consume(&mut self, len: usize) -> Result<(), LinkError>;

    /// Stores the next bytes of the payload, and says how many.
    fn read(&mut self, into: &mut [u8]) -> Result<usize, LinkError>;

    /// Asks to be woken when more has come. The caller must try once more before it sleeps.
    fn wake_on_progress(&mut self, context: &mut Context<'_>) -> Result<(), LinkError>;

    /// See [`Links::stop_watching`].
    fn stop_watching(&mut self) {}

    /// See [`Links::take_starved`].
    fn take_starved(&mut self) -> Option<u64> {
        None
    }
}

/// Opens one rank's data links.
pub trait Connector: Send + Sync {
    /// Opens a link to `peer`, whose [`Inbox`] gets the other end.
    fn connect(&self, peer: usize, link: LinkId) -> Result<Box<dyn Sender>, LinkError>;

    /// What carries the links to `peer`.
    fn route(&self, peer: usize) -> Route;

    /// A number that is equal for the ranks of one machine, and the same on every rank.
    fn host_of(&self, rank: usize) -> u64;

    /// The memory that other ranks' processes can read in place, if there are any such.
    fn shared_memory(&self) -> Option<&Arc<SharedMemory>> {
        None
    }

    /// One that uses memory wherever it can, with the sizes that suit that, if it is not this one.
    fn in_memory(&self) -> Option<(Box<dyn Connector>, Tuning)> {
        None
    }
}

/// The transport or library that carries data between two ranks, as `Group::route_to` reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Route {
    /// The ranks are threads of one process, and exchange data in its memory.
    Threads,
    /// The ranks are processes on one machine, and exchange data through shared memory.
    SharedMemory,
    /// The ranks are processes on one machine, and use a local socket because shared memory is not available.
    LocalSocket,
    /// The data goes over TCP.
    Tcp,
    /// The data goes over the simulator's network.
    Simulated,
    /// An MPI library carries the data.
    Mpi,
    /// The Gloo library carries the data.
    Gloo,
    /// NVIDIA's NCCL library carries the data.
    Nccl,
}

impl std::fmt::Display for Route {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Threads => "threads",
            Self::SharedMemory => "shared memory",
            Self::LocalSocket => "local socket",
            Self::Tcp => "TCP",
            Self::Simulated => "simulated network",
            Self::Mpi => "MPI",
            Self::Gloo => "Gloo",
            Self::Nccl => "NCCL",
        })
    }
}

/// One rank's control links.
pub trait Control: Send {
    /// Queues a message. If `peer` is gone, now or later, a [`ControlEvent::Gone`] follows.
    fn send(&mut self, peer: usize, message: Vec<u8>);

    /// Delivers what is queued, within a short time, and then closes the links.
    fn close(self: Box<Self>) -> LocalBoxFuture<'static, ()>;
}

/// What arrives on the control links.
#[derive(Debug)]
pub enum ControlEvent {
    /// A message from a rank.
    Message(usize, Vec<u8>),
    /// A rank can no longer be reached.
    Gone(usize, crate::error::Departure),
    /// This rank can no longer open or accept links.
    Broken(crate::Error),
}

/// What the groups of one rank need to reach their peers.
pub struct Fabric {
    /// This rank.
    pub rank: usize,
    /// How many ranks had been given out when this one started.
    pub world_size: usize,
    /// How many of them are on this machine.
    pub local_ranks: usize,
    /// This rank's place among those.
    pub local_rank: usize,
    /// The host or address at which the others can reach this machine.
    pub address: String,
    /// The cores that each rank of this machine can have to itself, at least one.
    pub cores: usize,
    /// How it waits for a peer.
    pub patience: Patience,
    /// Sizes that suit the transport.
    pub tuning: Tuning,
    /// The fast paths that are not used, each with the reason.
    pub fallbacks: Vec<String>,
    /// Where links from peers arrive.
    pub inbox: Arc<Inbox>,
    /// Opens links to peers.
    pub connector: Box<dyn Connector>,
    /// The processes that ask this rank to admit them, if it has sockets.
    pub joiners: Option<Arc<mesh::Joiners>>,
    /// For a rank that is joining a running job.
    pub invitation: Option<mesh::Invitation>,
}

impl Fabric {
    /// How many ranks have been given out by now, those that have gone included.
    pub fn known_ranks(&self) -> usize {
        self.joiners.as_ref().map_or(self.world_size, |joiners| joiners.known_ranks())
    }

    /// Zeros that this machine's ranks read in place. They are on the heap if no other process would.
    pub fn shared_zeros<T: Element>(&self, len: usize) -> crate::Result<OwnedSlice<T>> {
        OwnedSlice::zeros(self.connector.shared_memory(), len)
    }

    /// The fabric for a group whose ranks are neighbours.
    pub fn in_memory(self: &Arc<Self>) -> Arc<Self> {
        let Some((connector, tuning)) = self.connector.in_memory() else { return self.clone() };
        let (address, fallbacks) = (self.address.clone(), self.fallbacks.clone());
        Arc::new(Self {
            connector,
            tuning,
            address,
            fallbacks,
            inbox: self.inbox.clone(),
            joiners: self.joiners.clone(),
            invitation: None,
            ..**self
        })
    }
}

/// One rank's place in a job.
pub struct Endpoint {
    /// The data links.
    pub fabric: Arc<Fabric>,
    /// The outgoing control links.
    pub control: Box<dyn Control>,
    /// The incoming control links.
    pub events: UnboundedReceiver<ControlEvent>,
}
