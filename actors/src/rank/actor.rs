//! The rank actor: it owns the control links, and routes news to and from its groups.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use actix::{Actor, ActorContext, Addr, Context, Handler, Message, StreamHandler};
use rankwise_engine::error::{self, Departure};
use rankwise_engine::pending::Promise;
use rankwise_engine::transport::{Control, ControlEvent, Fabric, GroupId};

use super::protocol::{Claim, Envelope, Failure, Notice};
use crate::group::{GroupActor, GroupMessage};
use crate::worker::Worker;

pub(crate) enum RankMessage {
    /// A group has been made.
    Opened { group: GroupId, members: Arc<[usize]>, actor: Addr<GroupActor> },
    /// A group is waiting for `peer`.
    Probe { group: GroupId, peer: usize, claim: Option<Claim> },
    /// A group has failed. If the failure began on this rank, all members must be told.
    Failed { group: GroupId, failure: Failure, began_here: bool },
    /// A group's actor has stopped.
    Closed { group: GroupId },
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
    open: Option<(Addr<GroupActor>, Arc<[usize]>)>,
    /// What came before it was made.
    early: Vec<(usize, Notice)>,
    /// The ranks that have probed it, and are owed news.
    watchers: BTreeSet<usize>,
    failure: Option<Failure>,
}

struct Closing {
    grace: Duration,
    threads: Vec<Arc<Worker>>,
    waiters: Vec<Promise<()>>,
}

pub(crate) struct RankActor {
    fabric: Arc<Fabric>,
    control: Option<Box<dyn Control>>,
    groups: BTreeMap<GroupId, GroupEntry>,
    aborted: Option<Departure>,
    closing: Option<Closing>,
}

impl RankActor {
    pub(super) fn new(fabric: Arc<Fabric>, control: Box<dyn Control>) -> Self {
        Self {
            fabric,
            control: Some(control),
            groups: BTreeMap::new(),
            aborted: None,
            closing: None,
        }
    }

    fn tell(&mut self, peers: impl IntoIterator<Item = usize>, group: GroupId, notice: &Notice) {
        let Some(control) = &mut self.control else { return };
        match rmp_serde::to_vec(&(group, notice)) {
            Ok(message) => {
                let others = peers.into_iter().filter(|&peer| peer != self.fabric.rank);
                others.for_each(|peer| control.send(peer, message.clone()));
            }
            Err(error) => tracing::error!(%error, "could not encode a control message"),
        }
    }

    fn open_groups(&self) -> impl Iterator<Item = &Addr<GroupActor>> {
        self.groups.values().filter_map(|entry| entry.open.as_ref()).map(|(actor, _)| actor)
    }

    fn abort_message(&self) -> Option<GroupMessage> {
        let cause = self.aborted.clone()?;
        Some(GroupMessage::Abort(error::rank_lost(self.fabric.rank, cause)))
    }

    fn open(&mut self, group: GroupId, members: Arc<[usize]>, actor: Addr<GroupActor>) {
        self.abort_message().into_iter().for_each(|abort| actor.do_send(abort));
        if let Some(closing) = &self.closing {
            actor.do_send(GroupMessage::Close(Some(closing.grace)));
        }
        let entry = self.groups.entry(group).or_default();
        for (peer, notice) in entry.early.drain(..) {
            actor.do_send(GroupMessage::Notice(peer, notice));
        }
        entry.open = Some((actor, members));
    }

    fn fail(&mut self, group: GroupId, failure: Failure, began_here: bool) {
        let Some(entry) = self.groups.get_mut(&group) else { return };
        let mut told = std::mem::take(&mut entry.watchers);
        if let Some((_, members)) = entry.open.as_ref().filter(|_| began_here) {
            told.extend(members.iter());
        }
        entry.failure = Some(failure.clone());
        self.tell(told, group, &Notice::Failed(failure));
    }

    fn receive(&mut self, peer: usize, (group, notice): Envelope) {
        let is_probe = matches!(notice, Notice::Probe(_));
        if !self.groups.contains_key(&group) && self.fabric.inbox.is_closed(group) {
            return self.tell(is_probe.then_some(peer), group, &Notice::Left);
        }
        let entry = self.groups.entry(group).or_default();
        if let Some(failure) = entry.failure.clone() {
            return self.tell(is_probe.then_some(peer), group, &Notice::Failed(failure));
        }
        entry.watchers.extend(is_probe.then_some(peer));
        match &entry.open {
            Some((actor, _)) => actor.do_send(GroupMessage::Notice(peer, notice)),
            None => entry.early.push((peer, notice)),
        }
    }

    fn stop_if_drained(&mut self, context: &mut Context<Self>) {
        if self.open_groups().next().is_some() {
            return;
        }
        let Some(Closing { threads, waiters, .. }) = self.closing.take() else { return };
        let flushed = self.control.take().map(Control::close);
        actix::spawn(async move {
            if let Some(flushed) = flushed {
                flushed.await;
            }
            // Before the waiters hear of it, so that one of them is left to join the threads.
            drop(threads);
            waiters.into_iter().for_each(|waiter| waiter.resolve(Ok(())));
        });
        context.stop();
    }
}

impl Actor for RankActor {
    type Context = Context<Self>;
}

impl Handler<RankMessage> for RankActor {
    type Result = ();

    fn handle(&mut self, message: RankMessage, context: &mut Context<Self>) {
        match message {
            RankMessage::Opened { group, members, actor } => self.open(group, members, actor),
            RankMessage::Probe { group, peer, claim } => {
                self.tell([peer], group, &Notice::Probe(claim))
            }
            RankMessage::Failed { group, failure, began_here } => {
                self.fail(group, failure, began_here)
            }
            RankMessage::Closed { group } => {
                self.fabric.inbox.close(group);
                let watchers = self.groups.remove(&group).unwrap_or_default().watchers;
                self.tell(watchers, group, &Notice::Left);
            }
            RankMessage::Abort(cause) => {
                self.aborted.get_or_insert(cause);
                for actor in self.open_groups() {
                    self.abort_message().into_iter().for_each(|abort| actor.do_send(abort));
                }
            }
            RankMessage::Shutdown { grace, threads, done } => {
                self.open_groups()
                    .for_each(|actor| actor.do_send(GroupMessage::Close(Some(grace))));
                let closing = Closing { grace, threads, waiters: Vec::new() };
                self.closing.get_or_insert(closing).waiters.push(done);
            }
        }
        self.stop_if_drained(context);
    }
}

impl StreamHandler<ControlEvent> for RankActor {
    fn handle(&mut self, event: ControlEvent, _: &mut Context<Self>) {
        match event {
            ControlEvent::Message(peer, message) => match rmp_serde::from_slice(&message) {
                Ok(envelope) if peer < self.fabric.world_size => self.receive(peer, envelope),
                _ => tracing::warn!(peer, "ignored a control message that makes no sense"),
            },
            ControlEvent::Gone(peer) => {
                self.open_groups().for_each(|actor| actor.do_send(GroupMessage::Gone(peer)));
            }
        }
    }

    /// The links end only when this actor closes them.
    fn finished(&mut self, _: &mut Context<Self>) {}
}

impl Drop for RankActor {
    /// Groups are left only if this actor panicked. Without it they would never hear of a failure.
    fn drop(&mut self) {
        let cause = Departure::Panicked("its rank actor stopped".to_owned());
        for actor in self.open_groups() {
            actor.do_send(GroupMessage::Abort(error::rank_lost(self.fabric.rank, cause.clone())));
        }
    }
}
