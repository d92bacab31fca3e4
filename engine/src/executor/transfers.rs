//! Runs one group's sends and receives, wherever their memory is and whatever carries it.
//!
//! Sends always meet their receives over the group's own links. Under a library, what travels there is
//! only a description of the message. Those arrive in the order in which they were sent, so both ends
//! then hand the payloads to the library in one order, and neither waits there for long.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::task::Context;

use parking_lot::Mutex;

use super::lane::{Address, Lane, compare, describe};
use super::tagged::Tagged;
use super::{Direction, Fault, Membership, Transfer, Wait, staged};
use crate::buffer::{Buffers, Job};
use crate::call::digest;
use crate::device::{Access, Staged};
use crate::errand::Errand;
use crate::library::Backend;
use crate::transport::{Fabric, Traffic};

/// What a transfer on the links stands for.
enum Cargo<T> {
    Itself(T),
    CopyOf(Transfer<T>, Arc<Staged>),
    /// With the description that has travelled.
    Description(Transfer<T>, Address, Arc<Mutex<Vec<u64>>>),
}

/// A transfer that has not reached the links, with the errand that fetches it from its device.
struct Held<T>(Address, Transfer<T>, Option<Errand<Arc<Staged>>>);

/// The executor of a group's sends and receives. Peers are ranks of the group.
pub struct Transfers<T> {
    links: Tagged<Cargo<T>>,
    backend: Option<Arc<Backend>>,
    group: Membership,
    /// One queue, so that messages keep their order.
    held: VecDeque<Held<T>>,
    storing: Vec<(Transfer<T>, Errand<Traffic>)>,
    lanes: BTreeMap<(usize, Direction), Lane<T>>,
    /// Those that have met a fault.
    stranded: Vec<Transfer<T>>,
    /// What the library was given.
    traffic: Traffic,
    is_in_use: bool,
    /// Transfers that are complete, for the owner to take.
    pub finished: Vec<Transfer<T>>,
}

impl<T> Transfers<T> {
    /// An idle executor. It opens no link until a transfer needs one.
    pub fn new(fabric: &Arc<Fabric>, backend: Option<Arc<Backend>>, group: &Membership) -> Self {
        Self {
            links: Tagged::new(fabric, group),
            group: group.clone(),
            held: VecDeque::new(),
            storing: Vec::new(),
            stranded: Vec::new(),
            lanes: BTreeMap::new(),
            traffic: Traffic::default(),
            is_in_use: false,
            finished: Vec::new(),
            backend,
        }
    }

    /// Queues a transfer. After an error it is still held, until [`abandon`](Self::abandon).
    pub fn start(
        &mut self,
        direction: Direction,
        peer: usize,
        tag: u64,
        mut transfer: Transfer<T>,
    ) -> Result<(), Fault> {
        let address = Address { direction, peer, tag };
        self.is_in_use = true;
        if self.backend.is_some() && peer != self.group.rank {
            let (own, heard) = (describe(&transfer.job), Arc::<Mutex<_>>::default());
            let buffers = if direction == Direction::Send {
                Buffers::input(own)
            } else {
                Buffers::in_place(own)
            };
            let slot = heard.clone();
            let job = Job::owned(buffers, move |words, _| *slot.lock() = words.unwrap_or_default());
            return self.links.start(
                direction,
                peer,
                tag,
                Transfer { job, ticket: Cargo::Description(transfer, address, heard) },
            );
        }
        let fetch =
            transfer.job.is_on_device().then(|| staged::fetch(&mut transfer.job, Access::TAGGED));
        match fetch.transpose() {
            Ok(fetch) => self.held.push_back(Held(address, transfer, fetch)),
            Err(error) => {
                self.stranded.push(transfer);
                return Err(Fault::trouble(peer)(error));
            }
        }
        self.release().map(drop)
    }

    /// Whether any transfer was ever started. Most groups have none, and skip this executor.
    pub fn is_in_use(&self) -> bool {
        self.is_in_use
    }

    /// Whether another thread has a transfer, and may need this one's core.
    pub fn is_away(&self) -> bool {
        self.is_in_use
            && !(self.held.is_empty()
                && self.storing.is_empty()
                && self.busy_lanes().next().is_none())
    }

    /// Moves every transfer on by one chunk, and says whether any moved.
    pub fn step(&mut self) -> Result<bool, Fault> {
        let mut moved = self.release()?;
        let stepped = self.links.step();
        // Also after a fault, since what is complete must be answered as such.
        self.links.finished.reverse();
        while let Some(arrived) = self.links.finished.pop() {
            self.unload(arrived).inspect_err(|_| self.links.finished.reverse())?;
            moved = true;
        }
        for index in (0..self.storing.len()).rev() {
            let (transfer, errand) = &mut self.storing[index];
            if transfer.job.collect(errand).map_err(Fault::trouble(self.group.rank))?.is_some() {
                self.finished.push(self.storing.swap_remove(index).0);
                moved = true;
            }
        }
        for (&(peer, direction), lane) in &mut self.lanes {
            moved |= lane
                .step(direction, &mut self.traffic, &mut self.finished)
                .map_err(Fault::trouble(peer))?;
        }
        Ok(stepped? || moved)
    }

    /// Passes held transfers to the links, as far as they are on the host.
    fn release(&mut self) -> Result<bool, Fault> {
        let mut moved = false;
        while let Some(Held(_, transfer, fetch)) = self.held.front_mut() {
            let staged = fetch.as_ref().map(|fetch| transfer.job.collect(fetch)).transpose();
            let staged = staged.map_err(Fault::trouble(self.group.rank))?;
            let Some(Held(address, transfer, _)) =
                self.held.pop_front_if(|_| !matches!(staged, Some(None)))
            else {
                break;
            };
            let transfer = match staged.flatten() {
                Some(staged) => {
                    Transfer { job: staged::twin(&staged), ticket: Cargo::CopyOf(transfer, staged) }
                }
                None => Transfer { job: transfer.job, ticket: Cargo::Itself(transfer.ticket) },
            };
            self.links.start(address.direction, address.peer, address.tag, transfer)?;
            moved = true;
        }
        Ok(moved)
    }

    /// Goes on with a transfer whose part on the links is complete.
    fn unload(&mut self, Transfer { job, ticket }: Transfer<Cargo<T>>) -> Result<(), Fault> {
        let (transfer, outcome) = match ticket {
            Cargo::Itself(ticket) => {
                self.finished.push(Transfer { job, ticket });
                return Ok(());
            }
            Cargo::CopyOf(mut transfer, staged) => {
                job.finish(Ok(()));
                match staged::store(&mut transfer.job, staged, Access::TAGGED) {
                    Ok(errand) => {
                        self.storing.push((transfer, errand));
                        return Ok(());
                    }
                    Err(error) => (transfer, Fault::trouble(self.group.rank)(error)),
                }
            }
            Cargo::Description(transfer, address, heard) => {
                job.finish(Ok(()));
                match compare(address, &describe(&transfer.job), &heard.lock())
                    .and_then(|()| self.lane(address))
                {
                    Ok(lane) => {
                        lane.queue.push_back(transfer);
                        return Ok(());
                    }
                    Err(fault) => (transfer, fault),
                }
            }
        };
        self.stranded.push(transfer);
        Err(outcome)
    }

    fn lane(&mut self, Address { direction, peer, .. }: Address) -> Result<&mut Lane<T>, Fault> {
        let Membership { id, members, rank } = &self.group;
        let entry = match self.lanes.entry((peer, direction)) {
            Entry::Occupied(entry) => return Ok(entry.into_mut()),
            Entry::Vacant(entry) => entry,
        };
        let place = usize::from(direction == Direction::Receive);
        let mut pair = [members[peer]; 2];
        pair[place] = members[*rank];
        let backend = self.backend.as_ref().ok_or(crate::Error::Closed);
        let communicator = backend.and_then(|backend| {
            backend.communicator(digest(&(id, pair)), pair.into(), place, true)
        });
        Ok(entry.insert(Lane {
            communicator: communicator.map_err(Fault::trouble(peer))?,
            queue: VecDeque::new(),
            errand: None,
        }))
    }

    fn busy_lanes(&self) -> impl Iterator<Item = usize> {
        self.lanes.iter().filter(|(_, lane)| !lane.queue.is_empty()).map(|(&(peer, _), _)| peer)
    }

    /// What the transfers are waiting for, not counting this rank itself.
    pub fn waits(&self) -> impl Iterator<Item = Wait> {
        self.links.waits().chain(self.busy_lanes().map(Wait::Receiving))
    }

    /// Whether `wait` is for data that may still come after its sender has gone.
    pub fn is_on_the_wire(&self, wait: Wait) -> bool {
        self.links.is_on_the_wire(wait) || self.busy_lanes().any(|peer| peer == wait.peer())
    }

    /// Asks to be woken when a transfer can go on. The caller must step once more before it sleeps.
    pub fn wake_on_progress(&mut self, context: &mut Context<'_>) -> Result<(), Fault> {
        self.held
            .front()
            .iter()
            .flat_map(|held| &held.2)
            .for_each(|errand| errand.wake_at_end(context));
        let others = self
            .storing
            .iter()
            .map(|(_, errand)| errand)
            .chain(self.lanes.values().flat_map(|lane| &lane.errand));
        others.for_each(|errand| errand.wake_at_end(context));
        self.links.wake_on_progress(context)
    }

    /// Takes what has been carried in one direction since it was last taken.
    pub fn take_traffic(&mut self, direction: Direction) -> Traffic {
        let own = self.links.take_traffic(direction);
        if self.backend.is_some() { self.traffic.take(direction) } else { own }
    }

    /// The tickets of all unfinished transfers.
    pub fn tickets(&self) -> impl Iterator<Item = &T> {
        let on_links =
            self.links.tickets().chain(self.links.finished.iter().map(|transfer| &transfer.ticket));
        let on_links = on_links.map(|cargo| match cargo {
            Cargo::Itself(ticket) => ticket,
            Cargo::CopyOf(transfer, _) | Cargo::Description(transfer, ..) => &transfer.ticket,
        });
        let (held, storing) = (
            self.held.iter().map(|held| &held.1),
            self.storing.iter().map(|(transfer, _)| transfer),
        );
        let others = held
            .chain(storing)
            .chain(self.lanes.values().flat_map(|lane| &lane.queue))
            .chain(&self.stranded);
        on_links.chain(others.map(|transfer| &transfer.ticket))
    }

    /// Closes the links for good, and takes all unfinished transfers.
    pub fn abandon(&mut self) -> Vec<Transfer<T>> {
        let on_links = self.links.abandon().chain(self.links.finished.drain(..));
        let mut all = Vec::from_iter(on_links.map(|Transfer { job, ticket }| match ticket {
            Cargo::Itself(ticket) => Transfer { job, ticket },
            Cargo::CopyOf(transfer, _) | Cargo::Description(transfer, ..) => transfer,
        }));
        all.extend(
            self.held
                .drain(..)
                .map(|held| held.1)
                .chain(self.storing.drain(..).map(|(transfer, _)| transfer)),
        );
        all.append(&mut self.stranded);
        for Lane { communicator, queue, errand } in std::mem::take(&mut self.lanes).into_values() {
            if errand.map(drop).is_some() {
                communicator.interrupt(false);
            }
            all.extend(queue);
        }
        all
    }
}
