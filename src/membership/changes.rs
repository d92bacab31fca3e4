//! The task that takes part in each change of membership, on the rank's arbiter.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;

use futures_channel::mpsc::UnboundedReceiver;
use futures_channel::oneshot;
use futures_util::future::{Either, select};
use futures_util::{FutureExt, StreamExt};
use rankwise_actors::rank::Change;
use rankwise_actors::rank::regroup::{ChangeRequest, Survivors};
use rankwise_engine::error;
use rankwise_engine::transport::mesh::{Invitation, Joiners};

use super::events::{Event, Subscribers};
use super::view::{Next, ViewState};
use crate::{Departure, Error, Group, Result};

/// A rank that finds too few others tries again for this many heartbeat time-outs, in case a cut heals.
const PATIENCE: u32 = 3;

/// What a rank's own code asks of its membership.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Wish {
    Leave,
    /// To leave with no more calls.
    Abandon,
}

pub(super) struct Changes {
    view: Arc<ViewState>,
    /// Until this rank's part has ended.
    next: Option<oneshot::Sender<Next>>,
    subscribers: Arc<Subscribers>,
    /// It ends when the last handle and view are dropped.
    wished: UnboundedReceiver<Wish>,
    wish: Option<Wish>,
    /// The name of a call that this rank must not be late for.
    pub(super) roll_call: Option<&'static str>,
}

impl Changes {
    pub(super) fn new(
        epoch: u64,
        group: Group,
        subscribers: Arc<Subscribers>,
        wished: UnboundedReceiver<Wish>,
    ) -> (Self, Arc<ViewState>) {
        let (view, next) = ViewState::new(epoch, group);
        let (next, wish, roll_call) = (Some(next), None, None);
        (Self { view: view.clone(), next, subscribers, wished, wish, roll_call }, view)
    }

    pub(super) async fn run(mut self, first: Change) {
        let outcome = self.follow(first).await;
        if let Err(error) = &outcome
            && *error != Error::Closed
        {
            tracing::warn!(
                rank = self.view.group.job_rank(),
                "this rank is no longer a member: {error}"
            );
            self.view.group.fail(error.clone());
        }
        self.end(outcome);
    }

    fn end(&mut self, outcome: Result<()>) {
        let Some(next) = self.next.take() else { return };
        self.joiners().iter().for_each(|joiners| joiners.close());
        self.subscribers.tell(Event::Ended(outcome.clone().err()));
        let _ = next.send(outcome.map(|()| None));
    }

    fn joiners(&self) -> Option<Arc<Joiners>> {
        self.view.group.runtime().fabric().joiners.clone()
    }

    /// Returns once this rank has left.
    async fn follow(&mut self, mut change: Change) -> Result<()> {
        loop {
            self.wait_for_a_reason(&change).await?;
            let old = self.view.clone();
            let (rank, mut epoch) = (old.group.runtime(), old.epoch + 1);
            let mut electorate = (Arc::from(old.group.members()), old.group.size());
            let members = loop {
                let decided = self.vote(&change, &electorate).await?;
                if decided.left.contains(&old.group.job_rank()) {
                    self.announce(&electorate.0, &decided);
                    return Ok(());
                }
                change = Change::open(rank, epoch + 1).ok_or(Error::Closed)?;
                self.announce(&electorate.0, &decided);
                let Survivors { members, invited, .. } = decided;
                if invited.is_empty() {
                    break members;
                }
                (electorate, epoch) = ((members.clone(), members.len() - invited.len()), epoch + 1);
                let invitation = Invitation { epoch, ranks: members, voters: electorate.1 };
                self.joiners().iter().for_each(|joiners| joiners.welcome(&invited, &invitation));
            };
            let is_same = *members == *old.group.members();
            self.move_on(epoch, members)?;
            if self.was_late(&old.group) {
                self.wish = Some(Wish::Abandon);
            }
            drop(old);
            if is_same {
                // Whatever failed the last view may fail this one at once too.
                self.pause().await?;
            }
        }
    }

    fn was_late(&self, group: &Group) -> bool {
        let Some(Error::Timeout { call, last_calls, .. }) = group.failure() else { return false };
        self.roll_call.is_some_and(|name| call.contains(name))
            && last_calls.iter().any(|(rank, _)| *rank == group.job_rank())
    }

    async fn pause(&self) -> Result<()> {
        let group = &self.view.group;
        group.runtime().sleep(group.session_config().cluster.heartbeat_timeout / 10, ()).await
    }

    /// Waits until this rank or another wants a change, or the view has failed.
    async fn wait_for_a_reason(&mut self, change: &Change) -> Result<()> {
        if self.wish.is_some() {
            return Ok(());
        }
        let joiners = self.joiners();
        let joiner = pin!(async {
            match &joiners {
                Some(joiners) => joiners.arrival().await,
                None => pending().await,
            }
        });
        let others = select(change.begun(), joiner);
        let failure = pin!(self.view.group.failed());
        match select(self.wished.next(), select(failure, others)).await {
            Either::Left((wish @ Some(_), _)) => self.wish = wish,
            Either::Left((None, _)) | Either::Right((Either::Left((Error::Closed, _)), _)) => {
                return Err(Error::Closed);
            }
            Either::Right(_) => {}
        }
        Ok(())
    }

    async fn vote(
        &mut self,
        change: &Change,
        electorate: &(Arc<[usize]>, usize),
    ) -> Result<Survivors> {
        while let Some(wish @ Some(_)) = self.wished.next().now_or_never() {
            self.wish = self.wish.max(wish);
        }
        if self.wish == Some(Wish::Abandon) {
            self.view.abandon();
        }
        let group = &self.view.group;
        let (rank, heartbeat) = (group.runtime(), group.session_config().cluster.heartbeat_timeout);
        let wishes = ChangeRequest {
            is_leaving: self.wish.is_some(),
            joiners: self.joiners().map(|joiners| joiners.waiting()).unwrap_or_default(),
            next_rank: rank.fabric().known_ranks(),
        };
        let mut last_try = None;
        loop {
            match change.vote(electorate.clone(), wishes.clone(), group.regroup_wait()).await {
                Err(error @ Error::Regroup { .. }) if !change.is_decided().await? => {
                    let now = rank.machine().now();
                    if now >= *last_try.get_or_insert(now + PATIENCE * heartbeat) {
                        return Err(error);
                    }
                    self.pause().await?;
                }
                outcome => return outcome,
            }
        }
    }

    /// Tells the subscribers of a decision, and fails the old view if that has lost a member.
    fn announce(&self, asked: &[usize], Survivors { members, left, invited, .. }: &Survivors) {
        for &rank in asked.iter().filter(|rank| !members.contains(rank) && !left.contains(rank)) {
            if self.view.group.members().contains(&rank) {
                let cause = Departure::Unreachable("the others went on without it".to_owned());
                self.view.group.fail(error::rank_lost(rank, cause));
            }
            self.subscribers.tell(Event::Lost(rank));
        }
        left.iter().for_each(|&rank| self.subscribers.tell(Event::Left(rank)));
        for (joiner, &rank) in invited.iter().zip(&members[members.len() - invited.len()..]) {
            self.subscribers.tell(Event::JoinRequested { rank, address: joiner.address() });
        }
    }

    fn move_on(&mut self, epoch: u64, members: Arc<[usize]>) -> Result<()> {
        let (view, next) = ViewState::new(epoch, self.view.group.of_view(epoch, members.clone())?);
        tracing::info!(
            rank = view.group.job_rank(),
            epoch,
            "the members are {}",
            error::Ranks(&members)
        );
        self.subscribers.tell(Event::Changed { epoch, members: members.to_vec() });
        if let Some(earlier) = self.next.replace(next) {
            let _ = earlier.send(Ok(Some(view.clone())));
        }
        self.view = view;
        Ok(())
    }
}

impl Drop for Changes {
    fn drop(&mut self) {
        self.end(Err(Error::Closed));
    }
}
