//! Tagged sends and receives.
//!
//! A receive tells its peer that it is ready, and only then does the payload move. So nothing is
//! ever buffered, and a send that nobody receives blocks no other tag.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::task::Context;

use super::{Cause, Fault, Membership, Wait};
use crate::buffer::{Job, Region};
use crate::call::Difference;
use crate::element::DType;
use crate::transport::{Fabric, Header, Lane, LinkError, Links, Outgoing, Traffic, Usage};

/// Which way a tagged message goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Direction {
    /// From the job's input.
    Send,
    /// Into the job's output.
    Receive,
}

/// A send or a receive, with whatever its owner wants back at the end.
pub struct Transfer<T> {
    /// Its memory.
    pub job: Job,
    /// The owner's record of it.
    pub ticket: T,
}

impl Traffic {
    pub(super) fn take(&mut self, direction: Direction) -> Self {
        match direction {
            Direction::Send => Self { sent: std::mem::take(&mut self.sent), received: 0 },
            Direction::Receive => Self { sent: 0, received: std::mem::take(&mut self.received) },
        }
    }
}

impl<T> Transfer<T> {
    fn output(&self) -> Region {
        self.job.regions.output()
    }
}

/// The second word of a payload's label. In a ready message that word is a [`Wanted`].
const PAYLOAD: u64 = 0;

/// The type and length that a receive expects, packed into a word that is never [`PAYLOAD`].
#[derive(Clone, Copy, PartialEq)]
struct Wanted(u64);

impl Wanted {
    fn new(job: &Job, region: Region) -> Self {
        let (dtype, bytes) = job.stands_for.unwrap_or((job.dtype(), region.len()));
        Self(((bytes / dtype.size()) as u64) << 8 | (dtype as u64 + 1))
    }

    fn difference(self, theirs: Self) -> Option<Difference> {
        let dtype = |wanted: Self| DType::ALL.get(usize::from(wanted.0 as u8).wrapping_sub(1));
        let show = |dtype: Option<&DType>| dtype.map_or("unknown", |dtype| dtype.name()).to_owned();
        Difference::between("type", [self, theirs].map(dtype), show).or_else(|| {
            Difference::between("length", [self.0 >> 8, theirs.0 >> 8], |len| len.to_string())
        })
    }
}

/// First-in, first-out queues, one for each tag.
struct ByTag<T>(BTreeMap<u64, VecDeque<T>>);

impl<T> ByTag<T> {
    fn push(&mut self, tag: u64, item: T) {
        self.0.entry(tag).or_default().push_back(item);
    }

    fn front(&self, tag: u64) -> Option<&T> {
        self.0.get(&tag)?.front()
    }

    fn pop(&mut self, tag: u64) -> Option<T> {
        let queue = self.0.get_mut(&tag)?;
        let item = queue.pop_front();
        if queue.is_empty() {
            self.0.remove(&tag);
        }
        item
    }
}

/// Everything that is going on with one peer.
struct Peer<T> {
    /// Sends whose receive has not been announced.
    sends: ByTag<Transfer<T>>,
    /// The peer's announced receives that have no send yet.
    wanted: ByTag<Wanted>,
    /// Receives whose payload has not started to arrive.
    receives: ByTag<Transfer<T>>,
    /// Announcements, and payloads with their sends.
    outbox: VecDeque<(Outgoing, Option<Transfer<T>>)>,
    /// The receive that is being filled, and how many bytes it has.
    arriving: Option<(Transfer<T>, usize)>,
}

impl<T> Peer<T> {
    fn new() -> Self {
        Self {
            sends: ByTag(BTreeMap::new()),
            wanted: ByTag(BTreeMap::new()),
            receives: ByTag(BTreeMap::new()),
            outbox: VecDeque::new(),
            arriving: None,
        }
    }

    fn is_listening(&self) -> bool {
        self.arriving.is_some() || !self.sends.0.is_empty() || !self.receives.0.is_empty()
    }

    /// Pairs the first send and receive of `tag` if both exist, and checks that they agree.
    fn take_match(&mut self, peer: usize, tag: u64) -> Result<Option<Transfer<T>>, Fault> {
        let (Some(send), Some(&wanted)) = (self.sends.front(tag), self.wanted.front(tag)) else {
            return Ok(None);
        };
        let offered = Wanted::new(&send.job, send.job.regions.input);
        if let Some(difference) = offered.difference(wanted) {
            let call = format!("the message with tag {tag}");
            return Err(Fault { peer, cause: Cause::Differs(call, Box::new(difference)) });
        }
        self.wanted.pop(tag);
        Ok(self.sends.pop(tag))
    }

    fn queue_match(&mut self, peer: usize, tag: u64) -> Result<(), Fault> {
        if let Some(send) = self.take_match(peer, tag)? {
            let payload = Outgoing::new([tag, PAYLOAD], send.job.regions.input, Usage::Kept);
            self.outbox.push_back((payload, Some(send)));
        }
        Ok(())
    }

    fn send(
        &mut self,
        peer: usize,
        links: &mut Links,
        done: &mut Vec<Transfer<T>>,
    ) -> Result<bool, Fault> {
        let Some((message, _)) = self.outbox.front_mut() else { return Ok(false) };
        // SAFETY: the payload's job stays in the outbox until the message is done or the links
        // are closed.
        let moved = unsafe { links.send(peer, message) };
        if message.is_done() {
            done.extend(self.outbox.pop_front().and_then(|(_, send)| send));
        }
        moved.map_err(Fault::link(peer))
    }

    fn receive(
        &mut self,
        peer: usize,
        links: &mut Links,
        done: &mut Vec<Transfer<T>>,
    ) -> Result<bool, Fault> {
        let Some(receiver) = links.receiver(peer).filter(|_| self.is_listening()) else {
            return Ok(false);
        };
        let mut moved = false;
        if self.arriving.is_none() {
            let header = receiver.header().map_err(Fault::link(peer))?;
            let Some(Header { label: [tag, kind], len }) = header else { return Ok(false) };
            if kind != PAYLOAD && len == 0 {
                self.wanted.push(tag, Wanted(kind));
                return self.queue_match(peer, tag).map(|()| true);
            }
            if self.receives.front(tag).is_none_or(|next| next.output().len() as u64 != len) {
                let unasked = LinkError::Broken(format!("no receive asked for {len} bytes"));
                return Err(Fault::link(peer)(unasked));
            }
            self.arriving = self.receives.pop(tag).map(|receive| (receive, 0));
            moved = true;
        }
        if let Some((receive, stored)) = &mut self.arriving {
            // SAFETY: the job owns its output, and only this link writes to it.
            let rest = unsafe { receive.output().part(*stored, usize::MAX).bytes_mut() };
            let read = if rest.is_empty() { Ok(0) } else { links.read(peer, rest) };
            let read = read.map_err(Fault::link(peer))?;
            *stored += read;
            moved |= read > 0;
            if read == rest.len() {
                done.extend(self.arriving.take().map(|(receive, _)| receive));
            }
        }
        Ok(moved)
    }
}

/// The executor of a group's sends and receives. Peers are ranks of the group.
pub(super) struct Tagged<T> {
    // Dropped first, so that no peer reads a job's memory once it is given back.
    links: Links,
    peers: BTreeMap<usize, Peer<T>>,
    rank: usize,
    /// Transfers that are complete, for the owner to take.
    pub(super) finished: Vec<Transfer<T>>,
}

impl<T> Tagged<T> {
    /// An idle executor. It opens no link until a transfer needs one.
    pub(super) fn new(fabric: &Arc<Fabric>, group: &Membership) -> Self {
        let links = group.links(fabric, Lane::Tagged);
        Self { links, peers: BTreeMap::new(), rank: group.rank, finished: Vec::new() }
    }

    /// Queues a transfer. After an error it is still held, until [`abandon`](Self::abandon).
    pub(super) fn start(
        &mut self,
        direction: Direction,
        peer: usize,
        tag: u64,
        mut transfer: Transfer<T>,
    ) -> Result<(), Fault> {
        let state = self.peers.entry(peer).or_insert_with(Peer::new);
        if direction == Direction::Send {
            state.sends.push(tag, transfer);
        } else {
            transfer.job.started = true;
            let wanted = Wanted::new(&transfer.job, transfer.output());
            state.receives.push(tag, transfer);
            if peer == self.rank {
                state.wanted.push(tag, wanted);
            } else {
                state
                    .outbox
                    .push_back((Outgoing::new([tag, wanted.0], Region::EMPTY, Usage::Kept), None));
            }
        }
        if peer != self.rank {
            return state.queue_match(peer, tag);
        }
        if let Some(send) = state.take_match(peer, tag)?
            && let Some(receive) = state.receives.pop(tag)
        {
            // SAFETY: two jobs own these, and no output of one can be an input of another.
            unsafe { receive.output().bytes_mut().copy_from_slice(send.job.regions.input.bytes()) };
            self.finished.extend([send, receive]);
        }
        Ok(())
    }

    /// Moves every transfer on by one chunk, and says whether any moved.
    pub(super) fn step(&mut self) -> Result<bool, Fault> {
        let mut moved = false;
        for (&peer, state) in self.peers.iter_mut().filter(|(peer, _)| **peer != self.rank) {
            moved |= state.send(peer, &mut self.links, &mut self.finished)?;
            moved |= state.receive(peer, &mut self.links, &mut self.finished)?;
        }
        Ok(moved)
    }

    pub(super) fn links(&mut self) -> &mut Links {
        &mut self.links
    }

    /// What the transfers are waiting for, not counting this rank itself.
    pub(super) fn waits(&self) -> impl Iterator<Item = Wait> {
        waits(&self.peers, self.rank)
    }

    /// Whether `wait` is for data on an open link, which may still come after its sender has gone.
    pub(super) fn is_on_the_wire(&self, wait: Wait) -> bool {
        wait.is_on_the_wire(&self.links)
    }

    /// Asks to be woken when a transfer can go on. The caller must step once more before it sleeps.
    pub(super) fn wake_on_progress(&mut self, context: &mut Context<'_>) -> Result<(), Fault> {
        let mut waits = waits(&self.peers, self.rank);
        waits.try_for_each(|wait| wait.wake_on_progress(&mut self.links, context))
    }

    /// Takes what the links have carried in one direction since it was last taken.
    pub(super) fn take_traffic(&mut self, direction: Direction) -> Traffic {
        self.links.traffic.take(direction)
    }

    /// The tickets of all unfinished transfers.
    pub(super) fn tickets(&self) -> impl Iterator<Item = &T> {
        self.peers.values().flat_map(|state| {
            let queued = state.sends.0.values().chain(state.receives.0.values()).flatten();
            let sending = state.outbox.iter().filter_map(|(_, send)| send.as_ref());
            let arriving = state.arriving.iter().map(|(receive, _)| receive);
            queued.chain(sending).chain(arriving).map(|transfer| &transfer.ticket)
        })
    }

    /// Closes the links for good, and takes all unfinished transfers.
    pub(super) fn abandon(&mut self) -> impl Iterator<Item = Transfer<T>> + use<T> {
        self.links.close();
        std::mem::take(&mut self.peers).into_values().flat_map(|state| {
            let queued = state.sends.0.into_values().chain(state.receives.0.into_values());
            let sending = state.outbox.into_iter().filter_map(|(_, send)| send);
            queued.flatten().chain(sending).chain(state.arriving.map(|(receive, _)| receive))
        })
    }
}

fn waits<T>(peers: &BTreeMap<usize, Peer<T>>, own: usize) -> impl Iterator<Item = Wait> {
    peers.iter().filter(move |(peer, _)| **peer != own).flat_map(|(&peer, state)| {
        let sending = (!state.outbox.is_empty()).then_some(Wait::Sending(peer));
        sending.into_iter().chain(state.is_listening().then_some(Wait::Receiving(peer)))
    })
}
