//! Runs one group's sends and receives, wherever their memory is and whatever carries it.
//!
//! Sends always meet their receives over the group's own links. Under a library, what travels there is
//! only a description of the message. Those arrive in the order in which they were sent, so both ends
//! then hand the payloads to the library in one order, and neither waits there for long.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::task::Context;

use super::lane::Lane;
use super::tagged::Tagged;
use super::{Direction, Fault, Membership, Transfer, Wait, staged};
use crate::buffer::{Buffers, Job};
use crate::device::{Access, Staged};
use crate::library::{Backend, Launched};
use crate::transport::{Fabric, Links, Traffic};
use crate::work::Work;

#[derive(Clone, Copy)]
struct Address {
    direction: Direction,
    peer: usize,
    tag: u64,
}

/// What a transfer on the links stands for.
enum Payload<T> {
    Itself(T),
    CopyOf(Transfer<T>, Arc<Staged>),
    Description(Transfer<T>, Address, Arc<Backend>),
}

/// A transfer that has not reached the links, with the work that fetches it from its device.
struct Held<T>(Address, Transfer<T>, Option<Work<Arc<Staged>>>);

/// The executor of a group's sends and receives. Peers are ranks of the group.
pub struct Transfers<T> {
    links: Tagged<Payload<T>>,
    fabric: Arc<Fabric>,
    backend: Option<Arc<Backend>>,
    group: Membership,
    /// One queue, so that messages keep their order.
    held: VecDeque<Held<T>>,
    storing: Vec<(Transfer<T>, Work<Launched>)>,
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
            fabric: fabric.clone(),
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
        if let Some(backend) = self.backend.clone().filter(|_| peer != self.group.rank) {
            let mut job = Job::owned(Buffers::none(), |_, _| ());
            job.stands_for = Some((transfer.job.dtype(), transfer.job.bytes()));
            let ticket = Payload::Description(transfer, address, backend);
            return self.links.start(direction, peer, tag, Transfer { job, ticket });
        }
        let fetch =
            transfer.job.is_on_device().then(|| staged::fetch(&mut transfer.job, Access::TAGGED));
        match fetch.transpose() {
            Ok(fetch) => self.held.push_back(Held(address, transfer, fetch)),
            Err(error) => {
                self.stranded.push(transfer);
                return Err(Fault::failure(peer)(error));
            }
        }
        self.release().map(drop)
    }

    /// The group's own links for sends and receives.
    pub fn links(&mut self) -> &mut Links {
        self.links.links()
    }

    /// Whether any transfer was ever started. Most groups have none, and skip this executor.
    pub fn is_in_use(&self) -> bool {
        self.is_in_use
    }

    /// Whether another thread has a transfer, and may need this one's core.
    pub fn is_away(&self) -> bool {
        let lanes = || self.lanes.values().any(|lane| lane.pair.is_away());
        self.is_in_use && (!self.held.is_empty() || !self.storing.is_empty() || lanes())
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
            let (transfer, work) = &mut self.storing[index];
            if transfer.job.collect(work).map_err(Fault::failure(self.group.rank))?.is_some() {
                self.finished.push(self.storing.swap_remove(index).0);
                moved = true;
            }
        }
        for (&(peer, _), lane) in &mut self.lanes {
            moved |= lane
                .step(&mut self.traffic, &mut self.finished)
                .map_err(|fault| Fault { peer, ..fault })?;
        }
        Ok(stepped? || moved)
    }

    /// Passes held transfers to the links, as far as they are on the host.
    fn release(&mut self) -> Result<bool, Fault> {
        let mut moved = false;
        while let Some(Held(_, transfer, fetch)) = self.held.front_mut() {
            let staged = fetch.as_ref().map(|fetch| transfer.job.collect(fetch)).transpose();
            let staged = staged.map_err(Fault::failure(self.group.rank))?;
            let Some(Held(address, transfer, _)) =
                self.held.pop_front_if(|_| !matches!(staged, Some(None)))
            else {
                break;
            };
            let transfer = match staged.flatten() {
                Some(staged) => Transfer {
                    job: staged::twin(&staged),
                    ticket: Payload::CopyOf(transfer, staged),
                },
                None => Transfer { job: transfer.job, ticket: Payload::Itself(transfer.ticket) },
            };
            self.links.start(address.direction, address.peer, address.tag, transfer)?;
            moved = true;
        }
        Ok(moved)
    }

    /// Goes on with a transfer whose part on the links is complete.
    fn unload(&mut self, Transfer { job, ticket }: Transfer<Payload<T>>) -> Result<(), Fault> {
        match ticket {
            Payload::Itself(ticket) => self.finished.push(Transfer { job, ticket }),
            Payload::CopyOf(mut transfer, staged) => {
                job.finish(Ok(()));
                match staged::store(&mut transfer.job, staged, Access::TAGGED) {
                    Ok(work) => self.storing.push((transfer, work)),
                    Err(error) => {
                        self.stranded.push(transfer);
                        return Err(Fault::failure(self.group.rank)(error));
                    }
                }
            }
            Payload::Description(transfer, Address { direction, peer, .. }, backend) => {
                let new = || Lane::new(&self.fabric, backend, &self.group, peer, direction);
                self.lanes.entry((peer, direction)).or_insert_with(new).push(transfer);
            }
        }
        Ok(())
    }

    fn busy_lanes(&self) -> impl Iterator<Item = usize> {
        self.lanes
            .iter()
            .filter(|(_, lane)| lane.tickets().next().is_some())
            .map(|(&(peer, _), _)| peer)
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
            .for_each(|work| work.wake_at_end(context));
        self.storing.iter().for_each(|(_, work)| work.wake_at_end(context));
        for (&(peer, _), lane) in &mut self.lanes {
            lane.pair.wake_on_progress(context).map_err(|fault| Fault { peer, ..fault })?;
        }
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
        let on_links = on_links.map(|payload| match payload {
            Payload::Itself(ticket) => ticket,
            Payload::CopyOf(transfer, _) | Payload::Description(transfer, ..) => &transfer.ticket,
        });
        let (held, storing) = (
            self.held.iter().map(|held| &held.1),
            self.storing.iter().map(|(transfer, _)| transfer),
        );
        let others = held.chain(storing).chain(&self.stranded).map(|transfer| &transfer.ticket);
        on_links.chain(others).chain(self.lanes.values().flat_map(Lane::tickets))
    }

    /// Closes the links for good, and takes all unfinished transfers.
    pub fn abandon(&mut self, has_failed: bool) -> Vec<Transfer<T>> {
        let on_links = self.links.abandon().chain(self.links.finished.drain(..));
        let mut all = Vec::from_iter(on_links.map(|Transfer { job, ticket }| match ticket {
            Payload::Itself(ticket) => Transfer { job, ticket },
            Payload::CopyOf(transfer, _) | Payload::Description(transfer, ..) => transfer,
        }));
        all.extend(
            self.held
                .drain(..)
                .map(|held| held.1)
                .chain(self.storing.drain(..).map(|(transfer, _)| transfer)),
        );
        all.append(&mut self.stranded);
        for mut lane in std::mem::take(&mut self.lanes).into_values() {
            all.extend(lane.abandon(has_failed));
        }
        all
    }
}
