//! The rank actor's part in finding lost ranks, and in spreading the news.

use std::time::Duration;

use actix::{ActorFutureExt, AsyncContext, Context, WrapFuture};
use rankwise_engine::error::Departure;

use super::RankActor;
use super::liveness::{Liveness, TICKS};
use super::overlay::{DIRECT_UP_TO, neighbours};
use super::protocol::{Accusation, ControlMessage, Relayed};
use super::regroup::Agreement;
use crate::group::GroupMessage;
use crate::stats::StatsMessage;

/// A goodbye comes on another link than the one whose end shows, so it may be seen a little later.
const GOODBYE_GRACE: Duration = Duration::from_millis(100);

impl RankActor {
    pub(super) fn beat(&mut self, context: &mut Context<Self>) {
        self.retry_relays(self.heartbeat_timeout / TICKS / 2);
        let mut direct = self.awaited_by_groups();
        direct.extend(self.recovery.awaited(false).chain(self.liveness.successor()));
        // A rank's loss is told once, and a group that watches it may have been made since.
        let watched = self.open_groups().filter(|group| group.wants_news());
        let members = watched.flat_map(|group| group.membership.members.iter().copied());
        let Liveness { lost, former, .. } = &self.liveness;
        direct.extend(members.filter(|peer| lost.contains(peer) && !former.contains(peer)));
        let tick = self.liveness.tick(self.recovery.awaited(true).chain(direct.clone()).collect());
        let (direct, relayed) = tick.pinged.into_iter().partition(|peer| direct.contains(peer));
        self.relay(relayed, Relayed::Ping);
        self.send(direct, &ControlMessage::Ping);
        for peer in tick.silent {
            tracing::warn!(rank = self.fabric.rank, "rank {peer} has missed its heartbeats");
            let cause = Departure::Silent(self.heartbeat_timeout);
            if self.liveness.successor() == Some(peer) {
                self.accuse(peer, &cause);
            }
            self.lose(peer, &cause, true);
            self.update_agreements(None, |agreement, now| agreement.suspect(peer, now));
        }
        self.update_agreements(None, Agreement::advance);
        self.after(self.heartbeat_timeout / TICKS, context, Self::beat);
    }

    fn after(
        &self,
        delay: Duration,
        context: &mut Context<Self>,
        act: impl FnOnce(&mut Self, &mut Context<Self>) + 'static,
    ) {
        let timer = self.machine.sleep(delay);
        context.spawn(timer.into_actor(self).map(|(), actor, context| act(actor, context)));
    }

    fn accuse(&mut self, peer: usize, cause: &Departure) {
        let (accuser, number) = (self.fabric.rank, self.liveness.accusations.len());
        self.liveness.accusations.insert((accuser, number));
        self.spread(Accusation { accuser, number, rank: peer, cause: cause.clone() });
    }

    fn spread(&mut self, accusation: Accusation) {
        let mut told =
            neighbours(0..self.liveness.world_size, self.fabric.rank, &self.liveness.lost);
        told.remove(&accusation.rank);
        self.send(told, &ControlMessage::Lost(accusation));
    }

    /// The rank is asked once more, and an answer takes the loss back. In a large job, all that only heard of
    /// the loss would otherwise dial it.
    pub(super) fn mark_lost(&mut self, peer: usize, is_hearsay: bool) {
        if !self.liveness.lost.insert(peer) {
            return;
        }
        match is_hearsay && self.liveness.world_size > DIRECT_UP_TO {
            true => self.recheck(peer),
            false => self.send([peer], &ControlMessage::Ping),
        }
    }

    fn lose(&mut self, peer: usize, cause: &Departure, is_sudden: bool) {
        self.mark_lost(peer, false);
        self.backends
            .iter()
            .filter(|_| is_sudden && *cause == Departure::Disconnected)
            .for_each(|backend| backend.on_loss());
        self.stats.do_send(StatsMessage::Lost { rank: self.fabric.rank, peer });
        self.liveness.discredited.extend(matches!(cause, Departure::Silent(_)).then_some(peer));
        let news = || GroupMessage::Gone { peer, cause: cause.clone(), is_sudden };
        self.open_groups().for_each(|group| group.tell(news()));
    }

    pub(super) fn on_pong(&mut self, peer: usize) {
        self.liveness.owe_goodbye.insert(peer);
        self.take_back_loss(peer);
    }

    pub(super) fn take_back_loss(&mut self, peer: usize) {
        if self.liveness.lost.remove(&peer) {
            self.open_groups().for_each(|group| group.tell(GroupMessage::Back(peer)));
        }
    }

    pub(super) fn on_accusation(&mut self, accusation: Accusation) {
        let Accusation { accuser, number, rank, .. } = accusation;
        if rank == self.fabric.rank
            || self.liveness.discredited.contains(&accuser)
            || self.liveness.former.contains(&accuser)
            || !self.liveness.accusations.insert((accuser, number))
        {
            return;
        }
        self.mark_lost(rank, true);
        self.lose(rank, &accusation.cause, true);
        if self.liveness.world_size > DIRECT_UP_TO {
            // No link of our own will tell us that it is dead.
            if accusation.cause == Departure::Disconnected {
                self.update_agreements(None, |agreement, now| agreement.suspect(rank, now));
            }
            self.spread(accusation);
        }
    }

    pub(super) fn on_gone(&mut self, peer: usize, cause: &Departure, context: &mut Context<Self>) {
        if self.liveness.successor() == Some(peer) {
            self.after(GOODBYE_GRACE, context, move |actor, _| {
                if actor.liveness.lost.contains(&peer) && actor.liveness.owe_goodbye.remove(&peer) {
                    actor.accuse(peer, &Departure::Disconnected);
                    actor.lose(peer, &Departure::Disconnected, true);
                }
            });
        }
        self.lose(peer, cause, false);
        self.update_agreements(None, |agreement, now| agreement.suspect(peer, now));
    }
}
