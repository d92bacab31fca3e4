//! Ranks that are threads of one process.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::task::Context;

use futures_channel::mpsc::{UnboundedSender, unbounded};
use futures_util::future::LocalBoxFuture;
use futures_util::task::AtomicWaker;
use memmap2::MmapMut;
use parking_lot::Mutex;

use super::window::{Doorbell, Reach, WINDOW_BYTES, Window, WindowReceiver, WindowSender};
use super::{
    Connector, Control, ControlEvent, Endpoint, Fabric, Inbox, LinkError, LinkId, Patience, Route,
    Sender,
};
use crate::error::Departure;
use crate::host;
use crate::schedule::Tuning;

/// From here on, reading in place beats a copy although the sender must wait for it.
const OFFER_BYTES: usize = 8 << 10;
const TUNING: Tuning = Tuning {
    small_bytes: 32 << 10,
    pair_bytes: 32 << 10,
    slice_bytes: 128 << 10,
    segments_parts: false,
};

/// The endpoints of `ranks` ranks that reach each other in memory.
pub fn endpoints(ranks: usize) -> Vec<Endpoint> {
    let (senders, receivers): (Vec<_>, Vec<_>) = (0..ranks).map(|_| unbounded()).unzip();
    let member = |events| Member { inbox: Arc::default(), events, watchers: Mutex::default() };
    let members: Arc<[Member]> = senders.into_iter().map(member).collect();
    let (cores, patience) = (host::cores(), Patience::of(ranks, host::allowed_cpus().len()));
    let endpoint = |(rank, events)| Endpoint {
        fabric: Arc::new(Fabric {
            rank,
            world_size: ranks,
            local_ranks: ranks,
            local_rank: rank,
            address: std::net::Ipv4Addr::LOCALHOST.to_string(),
            fallbacks: Vec::new(),
            cores: (cores / ranks).max(1),
            patience,
            tuning: TUNING,
            inbox: Arc::clone(&members[rank].inbox),
            connector: Box::new(Members(members.clone())),
            joiners: None,
            invitation: None,
        }),
        control: Box::new(Registry { rank, members: members.clone() }),
        events,
    };
    receivers.into_iter().enumerate().map(endpoint).collect()
}

struct Member {
    inbox: Arc<Inbox>,
    events: UnboundedSender<ControlEvent>,
    /// The ranks that have written to this one, and so must hear of its end.
    watchers: Mutex<BTreeSet<usize>>,
}

struct Members(Arc<[Member]>);

impl Connector for Members {
    fn connect(&self, peer: usize, link: LinkId) -> Result<Box<dyn Sender>, LinkError> {
        let window = Window::new(MmapMut::map_anon(WINDOW_BYTES)?.into())?;
        let wakers = Arc::<[AtomicWaker; 2]>::default();
        let bell = |own| WakerBell { wakers: wakers.clone(), own };
        let receiver = WindowReceiver::new(window.clone(), bell(0), Reach::SameProcess);
        self.0[peer].inbox.deliver(link, Box::new(receiver));
        Ok(Box::new(WindowSender::new(window, bell(1), OFFER_BYTES, None)))
    }

    fn route(&self, _: usize) -> Route {
        Route::Threads
    }

    fn host_of(&self, _: usize) -> u64 {
        0
    }
}

struct WakerBell {
    wakers: Arc<[AtomicWaker; 2]>,
    own: usize,
}

impl Doorbell for WakerBell {
    fn ring(&self) {
        self.wakers[1 - self.own].wake();
    }

    fn listen(&mut self, context: &mut Context<'_>) -> Result<(), LinkError> {
        self.wakers[self.own].register(context.waker());
        Ok(())
    }

    /// A thread cannot end without dropping its end of the window.
    fn is_dead(&self) -> bool {
        false
    }
}

struct Registry {
    rank: usize,
    members: Arc<[Member]>,
}

impl Registry {
    /// Says whether `rank` was there to be told.
    fn tell(&self, rank: usize, event: ControlEvent) -> bool {
        self.members[rank].events.unbounded_send(event).is_ok()
    }
}

impl Control for Registry {
    fn send(&mut self, peer: usize, message: Vec<u8>) {
        self.members[peer].watchers.lock().insert(self.rank);
        if !self.tell(peer, ControlEvent::Message(self.rank, message)) {
            self.tell(self.rank, ControlEvent::Gone(peer, Departure::Disconnected));
        }
    }

    fn close(self: Box<Self>) -> LocalBoxFuture<'static, ()> {
        Box::pin(std::future::ready(()))
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let own = &self.members[self.rank];
        own.events.close_channel();
        for watcher in std::mem::take(&mut *own.watchers.lock()) {
            self.tell(watcher, ControlEvent::Gone(self.rank, Departure::Disconnected));
        }
    }
}
