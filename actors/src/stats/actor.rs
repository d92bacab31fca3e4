//! The stats actor: it reads this process's ledgers, and runs surveys of the other ranks.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use actix::{
    Actor, ActorFutureExt, Addr, AsyncContext, Context, Handler, Message, SpawnHandle, WrapFuture,
};
use rankwise_engine::machine::Machine;

use super::survey::{self, Survey};
use super::{Answers, Ledger, Note, Request};
use crate::rank::{RankActor, RankMessage};

/// Ranks are those of this process, and peers those of others.
pub(crate) enum StatsMessage {
    /// Asks one rank.
    Own(Request),
    /// Asks all of `members` but those that are known to be lost.
    All { request: Request, members: Vec<usize>, lost: BTreeSet<usize> },
    /// A peer's note about the survey of this number.
    Heard { rank: usize, peer: usize, survey: u64, note: Note },
    /// A peer will not answer.
    Lost { rank: usize, peer: usize },
}

impl Message for StatsMessage {
    type Result = ();
}

pub(crate) struct StatsActor {
    machine: Machine,
    /// A survey ends when no peer has said anything for this long.
    patience: Duration,
    ranks: BTreeMap<usize, (Arc<Ledger>, Addr<RankActor>)>,
    surveys: BTreeMap<u64, (Survey, SpawnHandle)>,
    next_survey: u64,
}

impl StatsActor {
    pub(crate) fn new(
        machine: Machine,
        patience: Duration,
        ranks: BTreeMap<usize, (Arc<Ledger>, Addr<RankActor>)>,
    ) -> Self {
        Self { machine, patience, ranks, surveys: BTreeMap::new(), next_survey: 0 }
    }

    fn send(&self, rank: usize, peer: usize, survey: u64, note: Note) {
        if let Some((_, actor)) = self.ranks.get(&rank) {
            actor.do_send(RankMessage::Survey { peer, survey, note });
        }
    }

    fn begin(
        &mut self,
        request: Request,
        members: &[usize],
        lost: &BTreeSet<usize>,
        context: &mut Context<Self>,
    ) {
        let (number, rank, now) = (self.next_survey, request.rank, self.machine.now());
        self.next_survey += 1;
        let local = Answers::of(self.ranks.values().map(|(ledger, _)| &**ledger), request.topic);
        let peers = members.iter().copied().filter(|peer| !self.ranks.contains_key(peer));
        let mut survey = Survey::new(request, local, peers.clone().collect(), now);
        for peer in peers.filter(|peer| !lost.contains(peer)) {
            self.send(rank, peer, number, survey.begin(peer));
        }
        self.wait_on(number, survey, context);
    }

    fn wait_on(&mut self, number: u64, survey: Survey, context: &mut Context<Self>) {
        let due = survey.last_news.saturating_add(self.patience);
        if survey.is_complete() || due <= self.machine.now() {
            return survey.finish();
        }
        let timer =
            self.machine.sleep_until(due).into_actor(self).map(move |(), actor, context| {
                if let Some((survey, _)) = actor.surveys.remove(&number) {
                    actor.wait_on(number, survey, context);
                }
            });
        self.surveys.insert(number, (survey, context.spawn(timer)));
    }

    fn hear(&mut self, rank: usize, peer: usize, number: u64, note: Note) {
        let now = self.machine.now();
        let replies = match (note, self.ranks.get(&rank), self.surveys.get_mut(&number)) {
            (Note::Sound, ..) => vec![Note::Reading(now)],
            (Note::Ask(topic), Some((ledger, _)), _) => survey::parts(ledger, topic),
            (note, _, Some((survey, _))) => Vec::from_iter(survey.hear(peer, note, now)),
            _ => Vec::new(),
        };
        replies.into_iter().for_each(|note| self.send(rank, peer, number, note));
    }
}

impl Actor for StatsActor {
    type Context = Context<Self>;
}

impl Handler<StatsMessage> for StatsActor {
    type Result = ();

    fn handle(&mut self, message: StatsMessage, context: &mut Context<Self>) {
        match message {
            StatsMessage::Own(Request { rank, topic, reply }) => {
                reply(Answers::of(self.ranks.get(&rank).map(|(ledger, _)| &**ledger), topic));
            }
            StatsMessage::All { request, members, lost } => {
                self.begin(request, &members, &lost, context)
            }
            StatsMessage::Heard { rank, peer, survey, note } => self.hear(rank, peer, survey, note),
            StatsMessage::Lost { rank, peer } => {
                let surveys = self.surveys.values_mut().map(|(survey, _)| survey);
                surveys.filter(|s| s.request.rank == rank).for_each(|s| s.give_up_on(peer));
            }
        }
        for (_, (survey, timer)) in self.surveys.extract_if(.., |_, (s, _)| s.is_complete()) {
            context.cancel_future(timer);
            survey.finish();
        }
    }
}
