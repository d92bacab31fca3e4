//! The offload actor: it keeps each place's orders in line, and gives them the channels.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use actix::{Actor, AsyncContext, Context, Handler, Message, fut};
use futures_channel::oneshot;
use futures_util::FutureExt;
use futures_util::future::Shared;
use rankwise_engine::device::TransferDirection::{self, CpuToGpu, GpuToCpu};
use rankwise_engine::pending::Promise;
use rankwise_engine::{Error, Result};

use super::channel::Channel;
use super::mover::Mover;
use super::usage::Lease;
use super::{HostBuffer, OnDevice, Stored, Tier, Urgency};
use crate::stats::{Activity, Span};

#[derive(Clone, Copy)]
pub(super) struct Place {
    id: u64,
    len: usize,
    tier: Tier,
}

impl From<&Stored> for Place {
    fn from(&Stored { id, len, tier, .. }: &Stored) -> Self {
        Self { id, len, tier }
    }
}

pub(super) enum Order {
    Fetch(Place, Option<Lease>, Urgency, Promise<OnDevice>),
    Store(Place, OnDevice, Promise<()>),
    Read(Place, bool, Promise<HostBuffer>),
    Write(Place, HostBuffer, Promise<()>),
    Download(OnDevice, Promise<HostBuffer>),
    Upload(HostBuffer, Lease, Promise<OnDevice>),
    Free(u64),
}

impl Message for Order {
    type Result = ();
}

#[derive(Default)]
enum Contents {
    #[default]
    Zeros,
    InMemory(HostBuffer),
    InFile,
    /// A transfer has failed half-way. Reads give its error until the place is written again.
    Lost(Error),
}

/// What each order of a place hands to the next.
#[derive(Default)]
struct Home {
    contents: Contents,
    /// Where it is in the file, once it has been written.
    extent: Option<(u64, Lease)>,
}

/// What the running orders share.
struct Plant {
    mover: Arc<Mover>,
    uploads: Channel,
    downloads: Channel,
    disk: Channel,
    file_end: Cell<u64>,
    /// The offsets of freed extents, by their length.
    holes: RefCell<BTreeMap<usize, Vec<u64>>>,
}

fn bytes(len: usize) -> usize {
    len * size_of::<f32>()
}

impl Plant {
    /// A GPU counts its copies itself.
    fn time_copy(&self, direction: TransferDirection, len: usize) -> Option<Span> {
        let span = || self.mover.usage.ledger.span(Activity::Transfer(direction, bytes(len)));
        self.mover.settings.gpu.is_none().then(span)
    }

    async fn upload(
        &self,
        mut from: HostBuffer,
        room: Lease,
        urgency: &Urgency,
    ) -> Result<(HostBuffer, Result<OnDevice>)> {
        let (turn, mover) = (self.uploads.turn(urgency).await, self.mover.clone());
        let _span = self.time_copy(CpuToGpu, room.len);
        turn.run(bytes(room.len), move || {
            let uploaded = mover.upload(&mut from, room);
            Ok((from, uploaded))
        })
        .await
    }

    async fn download(&self, from: OnDevice) -> Result<HostBuffer> {
        let (turn, mover) = (self.downloads.turn(&Urgency::needed()).await, self.mover.clone());
        let _span = self.time_copy(GpuToCpu, from.len());
        turn.run(bytes(from.len()), move || mover.download(from)).await
    }

    /// The place's values on the host. Those that were in memory leave it.
    async fn bring(&self, home: &mut Home, len: usize, urgency: &Urgency) -> Result<HostBuffer> {
        if let Contents::Lost(error) = &home.contents {
            return Err(error.clone());
        }
        if let (Contents::InFile, &Some((offset, _))) = (&home.contents, &home.extent) {
            let (turn, mover) = (self.disk.turn(urgency).await, self.mover.clone());
            let _span = self.mover.usage.ledger.span(Activity::DiskRead(bytes(len)));
            return turn.run(bytes(len), move || mover.read(offset, len)).await;
        }
        match std::mem::take(&mut home.contents) {
            Contents::InMemory(buffer) => Ok(buffer),
            _ => self.mover.on_host(len),
        }
    }

    async fn fetch(
        &self,
        home: &mut Home,
        place: Place,
        room: Lease,
        urgency: &Urgency,
    ) -> Result<OnDevice> {
        let values = self.bring(home, place.len, urgency).await?;
        let (values, uploaded) = match self.upload(values, room, urgency).await {
            Ok((values, uploaded)) => (Some(values).filter(|it| it.len() == place.len), uploaded),
            Err(error) => (None, Err(error)),
        };
        if place.tier == Tier::Cpu {
            let lost = || Contents::Lost(uploaded.as_ref().err().cloned().unwrap_or(Error::Closed));
            home.contents = values.map_or_else(lost, Contents::InMemory);
        }
        uploaded
    }

    async fn read(&self, home: &mut Home, place: Place, are_taken: bool) -> Result<HostBuffer> {
        if let (Contents::InMemory(values), false) = (&home.contents, are_taken) {
            let mut copy = self.mover.on_host(place.len)?;
            copy.copy_from_slice(values);
            return Ok(copy);
        }
        let values = self.bring(home, place.len, &Urgency::needed()).await?;
        if are_taken {
            home.contents = Contents::Zeros;
        }
        Ok(values)
    }

    async fn write(&self, home: &mut Home, place: Place, values: Result<HostBuffer>) -> Result<()> {
        let written = async {
            let values = values?;
            if place.tier == Tier::Cpu {
                return Ok(Contents::InMemory(values));
            }
            let offset = match &home.extent {
                Some((offset, _)) => *offset,
                None => home.extent.insert(self.new_extent(place.len)?).0,
            };
            let (turn, mover) = (self.disk.turn(&Urgency::needed()).await, self.mover.clone());
            let _span = self.mover.usage.ledger.span(Activity::DiskWrite(bytes(place.len)));
            turn.run(bytes(place.len), move || mover.write(offset, &values)).await?;
            Ok(Contents::InFile)
        };
        let written: Result<_> = written.await;
        let outcome = written.as_ref().map(drop).map_err(Error::clone);
        home.contents = written.unwrap_or_else(Contents::Lost);
        outcome
    }

    fn new_extent(&self, len: usize) -> Result<(u64, Lease)> {
        let lease = self.mover.usage.take(Tier::Disk, len)?;
        let hole = self.holes.borrow_mut().get_mut(&len).and_then(Vec::pop);
        let at_end = || self.file_end.replace(self.file_end.get() + bytes(len) as u64);
        Ok((hole.unwrap_or_else(at_end), lease))
    }
}

pub(super) struct OffloadActor {
    plant: Rc<Plant>,
    /// For each place, its home once its last order has ended.
    homes: BTreeMap<u64, oneshot::Receiver<Home>>,
    /// Each ends when its store has left the device.
    stores: Vec<Shared<oneshot::Receiver<()>>>,
    fetches: u64,
    /// Each with its place.
    prefetches: Vec<(u64, Urgency)>,
}

impl OffloadActor {
    pub(super) fn new(mover: Arc<Mover>) -> Self {
        let [copy, disk] = mover.settings.simulated_rates;
        let [uploads, downloads, disk] = [("upload", copy), ("download", copy), ("disk", disk)]
            .map(|(name, rate)| Channel::new(name, mover.machine.clone(), rate));
        let (file_end, holes) = Default::default();
        let plant = Rc::new(Plant { mover, uploads, downloads, disk, file_end, holes });
        Self {
            plant,
            homes: BTreeMap::new(),
            stores: Vec::new(),
            fetches: 0,
            prefetches: Vec::new(),
        }
    }

    /// Runs `work` once the place's earlier orders have ended.
    fn in_line<T: 'static>(
        &mut self,
        context: &mut Context<Self>,
        id: u64,
        reply: Promise<T>,
        work: impl AsyncFnOnce(&Plant, &mut Home) -> Result<T> + 'static,
    ) {
        let ((pass_on, next), plant) = (oneshot::channel(), self.plant.clone());
        let earlier = self.homes.insert(id, next);
        context.spawn(fut::wrap_future(async move {
            let mut home = match earlier {
                Some(earlier) => earlier.await.unwrap_or_default(),
                None => Home::default(),
            };
            let outcome = work(&plant, &mut home).await;
            let _ = pass_on.send(home);
            reply.resolve(outcome);
        }));
    }
}

impl Actor for OffloadActor {
    type Context = Context<Self>;
}

impl Handler<Order> for OffloadActor {
    type Result = ();

    fn handle(&mut self, order: Order, context: &mut Context<Self>) {
        self.stores.retain(|store| store.clone().now_or_never().is_none());
        self.prefetches.retain(|(_, urgency)| urgency.is_alive());
        match &order {
            Order::Fetch(place, _, urgency, _) if !urgency.is_needed() => {
                self.prefetches.push((place.id, urgency.clone()))
            }
            // It has to wait for the prefetches of its place, so they are needed too.
            Order::Fetch(place, ..)
            | Order::Store(place, ..)
            | Order::Read(place, ..)
            | Order::Write(place, ..) => {
                self.prefetches
                    .iter()
                    .filter(|(id, _)| *id == place.id)
                    .for_each(|(_, it)| it.raise());
            }
            _ => {}
        }
        let plant = self.plant.clone();
        match order {
            Order::Fetch(place, room, mut urgency, reply) => {
                self.fetches += 1;
                urgency.number = self.fetches;
                let mut stores =
                    if room.is_some() { Vec::new() } else { self.stores.clone() }.into_iter();
                self.in_line(context, place.id, reply, async move |plant, home| {
                    let take = || plant.mover.usage.take(Tier::Device, place.len);
                    let mut room = room.map_or_else(take, Ok);
                    while room.is_err()
                        && let Some(store) = stores.next()
                    {
                        let _ = store.await;
                        room = take();
                    }
                    plant.fetch(home, place, room?, &urgency).await
                });
            }
            Order::Store(place, values, reply) => {
                let (is_on_device, has_left) = oneshot::channel();
                self.stores.push(has_left.shared());
                self.in_line(context, place.id, reply, async move |plant, home| {
                    let values = plant.download(values).await;
                    drop(is_on_device);
                    plant.write(home, place, values).await
                });
            }
            Order::Read(place, are_taken, reply) => {
                self.in_line(context, place.id, reply, async move |plant, home| {
                    plant.read(home, place, are_taken).await
                })
            }
            Order::Write(place, values, reply) => {
                self.in_line(context, place.id, reply, async move |plant, home| {
                    plant.write(home, place, Ok(values)).await
                })
            }
            Order::Download(values, reply) => {
                context.spawn(fut::wrap_future(async move {
                    reply.resolve(plant.download(values).await)
                }));
            }
            Order::Upload(values, room, reply) => {
                context.spawn(fut::wrap_future(async move {
                    reply.resolve(
                        plant.upload(values, room, &Urgency::needed()).await.and_then(|(_, it)| it),
                    );
                }));
            }
            Order::Free(id) => {
                let Some(last) = self.homes.remove(&id) else { return };
                context.spawn(fut::wrap_future(async move {
                    if let Ok(Home { extent: Some((offset, lease)), .. }) = last.await {
                        plant.holes.borrow_mut().entry(lease.len).or_default().push(offset);
                    }
                }));
            }
        }
    }
}
