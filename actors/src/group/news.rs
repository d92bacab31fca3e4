//! What a group hears apart from its calls: which members have gone, and which have something for this one.

use std::collections::{BTreeMap, VecDeque};
use std::pin::pin;
use std::sync::atomic::Ordering;

use futures_channel::oneshot;
use futures_util::future::{Either, select};
use parking_lot::Mutex;
use rankwise_engine::Error;
use rankwise_engine::error::{self, Departure};
use rankwise_engine::executor::Membership;
use tokio::sync::Notify;

use super::mailbox::Command;
use super::watch::DEPARTURE_GRACE;
use super::{GroupHandle, GroupMessage};
use crate::rank::RankMessage;
use crate::rank::overlay::DIRECT_UP_TO;
use crate::rank::protocol::{Notice, Offer};

/// Its ranks are those of the job.
#[derive(Default)]
pub(super) struct News {
    contents: Mutex<Contents>,
    has_changed: Notify,
}

#[derive(Default)]
struct Contents {
    /// How each went, and whether it is known not to have shut down.
    departed: BTreeMap<usize, (Departure, bool)>,
    /// The rounds before this one are wanted by some member.
    wanted_rounds: u64,
    /// Offers that no receive has taken, and receives that have found no offer.
    offers: VecDeque<(usize, Offer)>,
    receives: VecDeque<Receive>,
}

struct Receive {
    /// `None` for any.
    peer: Option<usize>,
    tag: u64,
    taker: oneshot::Sender<(usize, Offer)>,
}

impl Contents {
    /// Pairs each receive, in order, with the first offer that it takes. One for any rank passes over the offers of
    /// those that have gone.
    fn match_offers(&mut self) {
        let Self { receives, offers, departed, .. } = self;
        for receive in std::mem::take(receives) {
            let takes = |(peer, offer): &(usize, Offer)| {
                receive.tag == offer.tag
                    && receive.peer.map_or(!departed.contains_key(peer), |it| it == *peer)
            };
            match offers.iter().position(takes).and_then(|at| offers.remove(at)) {
                Some(offer) => drop(receive.taker.send(offer)),
                None => receives.push_back(receive),
            }
        }
    }
}

impl News {
    fn change(&self, change: impl FnOnce(&mut Contents)) {
        let contents = &mut *self.contents.lock();
        change(contents);
        contents.match_offers();
        self.has_changed.notify_waiters();
    }

    pub(super) fn set_departure(&self, peer: usize, departure: Option<(Departure, bool)>) {
        self.change(|news| match departure {
            Some(departure) => drop(news.departed.insert(peer, departure)),
            None => drop(news.departed.remove(&peer)),
        });
    }

    pub(super) fn want_round(&self, round: u64) {
        self.change(|news| news.wanted_rounds = round.saturating_add(1).max(news.wanted_rounds));
    }

    pub(super) fn offer(&self, offer: (usize, Offer)) {
        self.change(|news| news.offers.push_back(offer));
    }

    async fn until<T>(&self, found: impl Fn(&Contents) -> Option<T>) -> T {
        loop {
            let has_changed = self.has_changed.notified();
            if let Some(found) = found(&self.contents.lock()) {
                return found;
            }
            has_changed.await;
        }
    }
}

impl GroupHandle {
    /// A member that is known to have died or fallen silent. No collective can succeed without it.
    pub fn lost_member(&self) -> Option<Error> {
        let departed = &self.shared.news.contents.lock().departed;
        let (&peer, (cause, _)) = departed.iter().find(|(_, (_, is_sudden))| *is_sudden)?;
        Some(error::rank_lost(peer, cause.clone()))
    }

    /// Like [`failed`](Self::failed), but meanwhile the group also fails if any member goes while no call needs it.
    pub async fn watch(&self) -> Error {
        if let Some(error) = self.failure() {
            return error;
        }
        let Membership { members, rank, .. } = self.membership();
        if !self.shared.is_watched.swap(true, Ordering::Relaxed) {
            // Deaths are told to all anyway. A large group leaves it to each member to notice the next one's leaving.
            let count = if members.len() > DIRECT_UP_TO { 1 } else { members.len() - 1 };
            let after = members.iter().copied().cycle().skip(rank + 1);
            self.shared.tell(GroupMessage::Watch(after.take(count).collect()));
        }
        let any = |departed: &BTreeMap<_, _>| departed.keys().next().copied();
        if let Either::Right((error, _)) =
            select(pin!(self.failed()), pin!(self.departure(any))).await
        {
            self.shared.mailbox.post(Command::Refused(error));
        }
        self.failed().await
    }

    /// Resolves once all of these ranks of the job have gone, and never if there are none.
    pub async fn all_gone(&self, peers: &[usize]) -> Error {
        self.shared.is_awaited.store(true, Ordering::Relaxed);
        self.shared.tell(GroupMessage::Watch(peers.to_vec()));
        let first = |departed: &BTreeMap<_, _>| {
            peers.first().copied().filter(|_| peers.iter().all(|peer| departed.contains_key(peer)))
        };
        self.departure(first).await
    }

    /// Resolves once `blamed` has named a departed rank, and still does after the grace for a better cause.
    async fn departure(
        &self,
        blamed: impl Fn(&BTreeMap<usize, (Departure, bool)>) -> Option<usize>,
    ) -> Error {
        let news = &self.shared.news;
        let verdict = |Contents { departed, .. }: &Contents| {
            let peer = blamed(departed)?;
            Some(error::rank_lost(peer, departed.get(&peer)?.0.clone()))
        };
        loop {
            news.until(verdict).await;
            if let Err(error) = self.rank().sleep(DEPARTURE_GRACE, ()).await {
                return error;
            }
            if let Some(error) = verdict(&news.contents.lock()) {
                return error;
            }
        }
    }

    /// Tells the other members that this one is about to make the calls of `round`.
    pub fn want_round(&self, round: u64) {
        let Membership { members, rank, .. } = self.membership();
        let others = members.iter().filter(|&&peer| peer != members[*rank]);
        others.for_each(|&peer| self.notify(peer, Notice::WantRound(round)));
    }

    /// Resolves once another member has wanted `round`.
    pub async fn round_is_wanted(&self, round: u64) {
        self.shared.news.until(|news| (news.wanted_rounds > round).then_some(())).await
    }

    /// Numbers a message of `len` bytes that is to be received under `tag`.
    pub fn new_offer(&self, tag: u64, len: usize) -> Offer {
        Offer { tag, number: self.offers_made.fetch_add(1, Ordering::Relaxed), len: len as u64 }
    }

    /// Tells a rank of the job that a message waits for it.
    pub fn offer(&self, peer: usize, offer: Offer) {
        match peer == self.rank().fabric().rank {
            true => self.shared.news.offer((peer, offer)),
            false => self.notify(peer, Notice::Offer(offer)),
        }
    }

    /// Takes the first offer under `tag`, now or when it comes, from one rank of the job or from any.
    pub fn take_offer(&self, peer: Option<usize>, tag: u64) -> oneshot::Receiver<(usize, Offer)> {
        let (taker, taken) = oneshot::channel();
        self.shared.news.change(|news| news.receives.push_back(Receive { peer, tag, taker }));
        taken
    }

    fn notify(&self, peer: usize, notice: Notice) {
        let group = self.membership().id;
        self.rank().services.rank.do_send(RankMessage::Tell { group, peer, notice });
    }
}
