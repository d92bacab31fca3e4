//! The rank actor: it owns the control links and the heartbeats, and routes news to and from its
//! groups.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use actix::{
    Actor, ActorContext, ActorFutureExt, Addr, AsyncContext, Context, Handler, Message,
    StreamHandler, WrapFuture,
};
use futures_channel::mpsc::UnboundedReceiver;
use futures_util::future::{join_all, select};
use rankwise_engine::Error;
use rankwise_engine::error::{self, Departure};
use rankwise_engine::executor::Membership;
use rankwise_engine::library::{Backend, KeyValueStore, Outbox, StoreEntry};
use rankwise_engine::machine::Machine;
use rankwise_engine::pending::Promise;
use rankwise_engine::transport::mesh::frame;
use rankwise_engine::transport::{Control, ControlEvent, Fabric, GroupId};

use super::Services;
use super::liveness::Liveness;
use super::overlay::{DIRECT_UP_TO, neighbours};
use super::protocol::{ControlMessage, Failure, Notice, Presence};
use super::recovery::{Recovery, RegroupRequest};
use super::relay::Relay;
use crate::group::{GroupMessage, Shared};
use crate::stats::{Ledger, Note, Request, StatsActor, StatsMessage};
use crate::worker::Worker;

/// A library that is stuck in a call never closes.
const LIBRARY_CLOSE_LIMIT: Duration = Duration::from_secs(3);

pub(crate) enum RankMessage {
    /// A group has been made.
    Opened(Arc<Shared>),
    /// A group has something to say to a peer.
    Tell { group: GroupId, peer: usize, notice: Notice },
    /// These are now the peers that a group has long been waiting for.
    Awaiting(GroupId, BTreeSet<usize>),
    /// A group has failed. If the failure began on this rank, all members must be told.
    Failed { group: GroupId, failure: Failure, began_here: bool },
    /// A failed group wants to go on with its survivors.
    Regroup { group: GroupId, members: Arc<[usize]>, completed: u64, request: RegroupRequest },
    /// Resolves once a peer's vote about this group has come.
    AwaitVote(GroupId, Promise<()>),
    /// Asks whether the survivors of this group are known.
    IsDecided(GroupId, Promise<bool>),
    /// A group's actor has stopped.
    Closed { group: GroupId },
    /// A caller wants to survey the ranks, and this actor knows which are lost.
    AskAll(Request),
    /// The stats actor has something to say to a peer.
    Survey { peer: usize, survey: u64, note: Note },
    /// Fails every group, present and future.
    Abort(Departure),
    /// Closes every group, after at most this long, and then the control links. The threads that
    /// come with it are kept until then.
    Shutdown { grace: Duration, threads: Vec<Arc<Worker>>, done: Promise<()> },
}

impl Message for RankMessage {
    type Result = ();
}

/// A group that is open here, or that peers have written about before it was made here.
#[derive(Default)]
struct GroupEntry {
    open: Option<Arc<Shared>>,
    /// What came before it was made.
    early: Vec<(usize, Notice)>,
    /// The ranks that have probed it, and are owed news.
    watchers: BTreeSet<usize>,
    awaited: BTreeSet<usize>,
    failure: Option<Failure>,
}

struct Closing {
    grace: Duration,
    threads: Vec<Arc<Worker>>,
    waiters: Vec<Promise<()>>,
}

pub(crate) struct RankActor {
    pub(super) fabric: Arc<Fabric>,
    pub(super) machine: Machine,
    pub(super) stats: Addr<StatsActor>,
    ledger: Arc<Ledger>,
    pub(super) heartbeat_timeout: Duration,
    pub(super) liveness: Liveness,
    pub(super) recovery: Recovery,
    pub(super) relay: Relay,
    control: Option<Box<dyn Control>>,
    /// Until the actor has started.
    streams: Option<(UnboundedReceiver<ControlEvent>, Outbox)>,
    store: Arc<KeyValueStore>,
    pub(super) backends: Vec<Arc<Backend>>,
    groups: BTreeMap<GroupId, GroupEntry>,
    /// For each large group whose failure this rank has passed on, the first collective that fails.
    spread_failures: BTreeMap<GroupId, u64>,
    pub(super) aborted: Option<Error>,
    closing: Option<Closing>,
}

impl RankActor {
    pub(super) fn new(
        services: Services,
        control: Box<dyn Control>,
        store: Arc<KeyValueStore>,
        streams: (UnboundedReceiver<ControlEvent>, Outbox),
    ) -> Self {
        let backends = services.backend.into_iter().chain(services.second_backend).collect();
        let Services { fabric, machine, ledger, heartbeat_timeout, stats, .. } = services;
        let mut liveness = Liveness::new(fabric.rank, fabric.world_size);
        if let Some(invitation) = &fabric.invitation {
            liveness.set_members(&invitation.ranks, fabric.world_size);
            liveness.lost = liveness.former.clone();
        }
        Self {
            liveness,
            recovery: Recovery::default(),
            relay: Relay::default(),
            control: Some(control),
            groups: BTreeMap::new(),
            spread_failures: BTreeMap::new(),
            aborted: None,
            closing: None,
            fabric,
            streams: Some(streams),
            store,
            backends,
            machine,
            stats,
            ledger,
            heartbeat_timeout,
        }
    }

    pub(super) fn send(
        &mut self,
        peers: impl IntoIterator<Item = usize>,
        message: &ControlMessage,
    ) {
        let Some(control) = &mut self.control else { return };
        let (rank, world_size) = (self.fabric.rank, self.liveness.world_size);
        match rmp_serde::to_vec(message) {
            Ok(message) => {
                let others = peers.into_iter().filter(|&peer| peer != rank && peer < world_size);
                others.for_each(|peer| control.send(peer, message.clone()));
            }
            Err(error) => tracing::error!(%error, "could not encode a control message"),
        }
    }

    pub(super) fn tell(
        &mut self,
        peers: impl IntoIterator<Item = usize>,
        group: GroupId,
        notice: Notice,
    ) {
        self.send(peers, &ControlMessage::Group(group, notice));
    }

    pub(super) fn open_groups(&self) -> impl Iterator<Item = &Shared> {
        self.groups.values().filter_map(|entry| entry.open.as_deref())
    }

    fn open(&mut self, group: Arc<Shared>) {
        self.aborted.iter().for_each(|error| group.tell(GroupMessage::Abort(error.clone())));
        if let Some(closing) = &self.closing {
            group.tell(GroupMessage::Close(Some(closing.grace)));
        }
        let entry = self.groups.entry(group.membership.id).or_default();
        for (peer, notice) in entry.early.drain(..) {
            group.tell(GroupMessage::Notice(peer, notice));
        }
        entry.open = Some(group);
    }

    /// Tells this rank's neighbours in the job and in the group, and says whether the failure was news.
    fn spread_failure(&mut self, group: GroupId, failure: &Failure) -> bool {
        if self.spread_failures.get(&group).is_some_and(|&told| told <= failure.sequence) {
            return false;
        }
        self.spread_failures.insert(group, failure.sequence);
        let lost = &self.liveness.lost;
        let mut told = neighbours(0..self.liveness.world_size, self.fabric.rank, lost);
        // The ranks outside the group may have ended.
        if let Some(shared) = self.groups.get(&group).and_then(|entry| entry.open.as_ref()) {
            let Membership { members, rank, .. } = &shared.membership;
            told.extend(neighbours(members.iter().copied(), *rank, lost));
        }
        self.send(told, &ControlMessage::Failed(group, failure.clone()));
        true
    }

    fn abort(&mut self, cause: Departure) {
        let error = self.aborted.get_or_insert(error::rank_lost(self.fabric.rank, cause)).clone();
        self.open_groups().for_each(|group| group.tell(GroupMessage::Abort(error.clone())));
    }

    fn fail(&mut self, group: GroupId, failure: Failure, began_here: bool) {
        if let Error::RankLost {
            rank, cause: Departure::Silent(_) | Departure::Disconnected, ..
        } = failure.error
        {
            self.mark_lost(rank, true);
            self.backends.iter().for_each(|backend| backend.on_loss());
        }
        let Some(entry) = self.groups.get_mut(&group) else { return };
        let mut told = std::mem::take(&mut entry.watchers);
        entry.awaited.clear();
        entry.failure = Some(failure.clone());
        if let Some(shared) = entry.open.as_ref().filter(|_| began_here) {
            match &shared.membership.members {
                members if members.len() <= DIRECT_UP_TO => told.extend(members.iter()),
                _ => drop(self.spread_failure(group, &failure)),
            }
        }
        self.tell(told, group, Notice::Failed(failure));
    }

    fn receive(&mut self, peer: usize, message: ControlMessage) {
        self.liveness.heard_from(peer);
        match message {
            ControlMessage::Ping => {
                self.liveness.watchers.insert(peer);
                self.send([peer], &ControlMessage::Pong);
            }
            ControlMessage::Pong => self.on_pong(peer),
            ControlMessage::Goodbye => {
                self.liveness.owe_goodbye.remove(&peer);
            }
            ControlMessage::Lost(accusation) => self.on_accusation(accusation),
            ControlMessage::Failed(group, failure) => {
                if self.spread_failure(group, &failure) {
                    self.receive_notice(peer, group, Notice::Failed(failure));
                }
            }
            ControlMessage::Relay(envelope) => self.on_envelope(envelope),
            ControlMessage::Group(group, notice) => self.receive_notice(peer, group, notice),
            ControlMessage::StoreEntry(entry) => self.store.insert(entry),
            ControlMessage::Survey(survey, note) => {
                self.stats.do_send(StatsMessage::Heard {
                    rank: self.fabric.rank,
                    peer,
                    survey,
                    note,
                });
            }
        }
    }

    pub(super) fn receive_notice(&mut self, peer: usize, group: GroupId, notice: Notice) {
        let asker = notice.is_question().then_some(peer);
        let is_closed = !self.groups.contains_key(&group) && self.fabric.inbox.is_closed(group);
        if let Notice::Left = notice {
            self.update_agreements(Some(group), |agreement, now| agreement.suspect(peer, now));
        }
        let notice = match notice {
            Notice::Vote(vote) if !is_closed || self.recovery.knows(group) => {
                return self.on_vote(peer, group, vote);
            }
            _ if is_closed => return self.tell(asker, group, Notice::Left),
            notice => notice,
        };
        let entry = self.groups.entry(group).or_default();
        if let Some(failure) = entry.failure.clone() {
            return self.tell(asker, group, Notice::Failed(failure));
        }
        entry.watchers.extend(asker);
        match (&entry.open, notice) {
            // It is answered here, since the group's own thread may be what is stuck.
            (open, Notice::RollCall) => {
                let last_call = open.as_ref().and_then(|shared| shared.last_call());
                let presence =
                    Presence { last_call, awaited: entry.awaited.iter().copied().collect() };
                self.tell([peer], group, Notice::Present(presence));
            }
            (Some(open), notice) => open.tell(GroupMessage::Notice(peer, notice)),
            (None, notice) => entry.early.push((peer, notice)),
        }
    }

    /// The ranks that a group has long been waiting for.
    pub(super) fn awaited_by_groups(&self) -> BTreeSet<usize> {
        self.groups.values().flat_map(|entry| entry.awaited.iter().copied()).collect()
    }

    fn stop_if_drained(&mut self, context: &mut Context<Self>) {
        if self.closing.is_none() || self.open_groups().next().is_some() {
            return;
        }
        let Some(Closing { threads, waiters, .. }) = self.closing.take() else { return };
        self.flush_relays();
        self.send(self.liveness.watchers.clone(), &ControlMessage::Goodbye);
        let (links, records) = (self.control.take().map(Control::close), self.ledger.flush());
        let libraries = (!self.backends.is_empty()).then(|| {
            let closed = join_all(self.backends.iter().map(|backend| backend.close()));
            (closed, self.machine.sleep(LIBRARY_CLOSE_LIMIT))
        });
        let flushed = async move {
            if let Some(links) = links {
                links.await;
            }
            records.await;
            if let Some((closed, limit)) = libraries {
                select(pin!(closed), limit).await;
            }
            // Before the waiters hear of it, so that one of them is left to join the threads.
            drop(threads);
            waiters.into_iter().for_each(|waiter| waiter.resolve(Ok(())));
        };
        context.wait(flushed.into_actor(self).map(|(), _, context| context.terminate()));
    }
}

impl Actor for RankActor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        if let Some((events, posts)) = self.streams.take() {
            context.add_stream(events);
            context.add_stream(posts);
        }
        self.beat(context);
    }
}

impl Handler<RankMessage> for RankActor {
    type Result = ();

    fn handle(&mut self, message: RankMessage, context: &mut Context<Self>) {
        match message {
            RankMessage::Opened(group) => self.open(group),
            RankMessage::Tell { group, peer, notice } => self.tell([peer], group, notice),
            RankMessage::Awaiting(group, peers) => {
                self.groups.entry(group).or_default().awaited = peers
            }
            RankMessage::Failed { group, failure, began_here } => {
                self.fail(group, failure, began_here)
            }
            RankMessage::Regroup { group, members, completed, request } => {
                self.regroup(group, members, completed, request);
            }
            RankMessage::AwaitVote(group, promise) => self.recovery.await_vote(group, promise),
            RankMessage::IsDecided(group, promise) => {
                promise.resolve(Ok(self.recovery.is_decided(group)))
            }
            RankMessage::Closed { group } => {
                self.fabric.inbox.close(group);
                let mut watchers = self.groups.remove(&group).unwrap_or_default().watchers;
                watchers.extend(self.recovery.close(group));
                self.tell(watchers, group, Notice::Left);
            }
            RankMessage::AskAll(request) => {
                let (members, lost) = (self.liveness.members(), self.liveness.lost.clone());
                self.stats.do_send(StatsMessage::All { request, members, lost });
            }
            RankMessage::Survey { peer, survey, note } => {
                self.send([peer], &ControlMessage::Survey(survey, note))
            }
            RankMessage::Abort(cause) => self.abort(cause),
            RankMessage::Shutdown { grace, threads, done } => {
                self.open_groups().for_each(|group| group.tell(GroupMessage::Close(Some(grace))));
                let closing = Closing { grace, threads, waiters: Vec::new() };
                self.closing.get_or_insert(closing).waiters.push(done);
            }
        }
        self.stop_if_drained(context);
    }
}

impl StreamHandler<ControlEvent> for RankActor {
    fn handle(&mut self, event: ControlEvent, context: &mut Context<Self>) {
        match event {
            ControlEvent::Message(peer, message) => match frame::decode(&message) {
                Ok(message) => self.receive(peer, message),
                Err(error) => tracing::warn!(peer, %error, "ignored a control message"),
            },
            ControlEvent::Gone(peer, cause) => self.on_gone(peer, &cause, context),
            ControlEvent::Broken(error) => self.abort(Departure::Aborted(error.to_string())),
        }
    }

    /// The links end only when this actor closes them.
    fn finished(&mut self, _: &mut Context<Self>) {}
}

impl StreamHandler<(Arc<[usize]>, StoreEntry)> for RankActor {
    fn handle(&mut self, (peers, post): (Arc<[usize]>, StoreEntry), _: &mut Context<Self>) {
        self.send(peers.iter().copied(), &ControlMessage::StoreEntry(post));
    }

    /// This actor holds the store, so they never end.
    fn finished(&mut self, _: &mut Context<Self>) {}
}

impl Drop for RankActor {
    /// Groups are left only if this actor panicked. Without it they would never hear of a failure.
    fn drop(&mut self) {
        self.abort(Departure::Panicked("its rank actor stopped".to_owned()));
    }
}
