//! The offload actor: it keeps each place's orders in line, and gives them the channels.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use actix::{Actor, AsyncContext, Context, Handler, Message, fut};
use futures_channel::oneshot;
use futures_util::FutureExt;
use futures_util::future::Shared;
use rankwise_engine::Result;
use rankwise_engine::pending::Promise;

use super::mover::Mover;
use super::transfers::{Home, Place, Room, Transfers};
use super::{HostBuffer, OnDevice, SourceSender, Tier, Urgency};

pub(super) enum Order {
    Fetch(Place, Option<Room>, Urgency, Promise<OnDevice>),
    Store(Place, OnDevice, SourceSender, Promise<()>),
    Read(Place, bool, Promise<HostBuffer>),
    Write(Place, HostBuffer, Promise<()>),
    Download(OnDevice, Promise<HostBuffer>),
    Upload(HostBuffer, Room, Promise<OnDevice>),
    Free(u64),
}

impl Message for Order {
    type Result = ();
}

pub(super) struct OffloadActor {
    transfers: Rc<Transfers>,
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
        Self {
            transfers: Rc::new(Transfers::new(mover)),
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
        work: impl AsyncFnOnce(&Transfers, &mut Home) -> Result<T> + 'static,
    ) {
        let ((pass_on, next), transfers) = (oneshot::channel(), self.transfers.clone());
        let earlier = self.homes.insert(id, next);
        context.spawn(fut::wrap_future(async move {
            let mut home = match earlier {
                Some(earlier) => earlier.await.unwrap_or_default(),
                None => Home::default(),
            };
            let outcome = work(&transfers, &mut home).await;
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
        let transfers = self.transfers.clone();
        match order {
            Order::Fetch(place, room, mut urgency, reply) => {
                self.fetches += 1;
                urgency.number = self.fetches;
                let mut stores =
                    if room.is_some() { Vec::new() } else { self.stores.clone() }.into_iter();
                self.in_line(context, place.id, reply, async move |transfers, home| {
                    let take =
                        || transfers.mover.usage.take(Tier::Device, place.len).map(Room::Leased);
                    let mut room = room.map_or_else(take, Ok);
                    while room.is_err()
                        && let Some(store) = stores.next()
                    {
                        let _ = store.await;
                        room = take();
                    }
                    transfers.fetch(home, place, room?, &urgency).await
                });
            }
            Order::Store(place, values, source, reply) => {
                let (is_on_device, has_left) = oneshot::channel();
                self.stores.push(has_left.shared());
                self.in_line(context, place.id, reply, async move |transfers, home| {
                    let on_leaving = |values| {
                        source.send(values);
                        drop(is_on_device);
                    };
                    transfers.store(home, place, values, on_leaving).await
                });
            }
            Order::Read(place, are_taken, reply) => {
                self.in_line(context, place.id, reply, async move |transfers, home| {
                    transfers.read(home, place, are_taken).await
                })
            }
            Order::Write(place, values, reply) => {
                self.in_line(context, place.id, reply, async move |transfers, home| {
                    transfers.write(home, place, values).await
                })
            }
            Order::Download(values, reply) => {
                context.spawn(fut::wrap_future(async move {
                    reply.resolve(transfers.download(values).await)
                }));
            }
            Order::Upload(values, room, reply) => {
                context.spawn(fut::wrap_future(async move {
                    reply.resolve(transfers.upload(values, room).await);
                }));
            }
            Order::Free(id) => {
                let Some(last) = self.homes.remove(&id) else { return };
                context.spawn(fut::wrap_future(async move {
                    last.await.into_iter().for_each(|home| transfers.free(home));
                }));
            }
        }
    }
}
