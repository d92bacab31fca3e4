//! The caller's side of a group: it checks and admits calls, and posts them to the mailbox.

use std::future::poll_fn;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use actix::{Actor, Addr, Context};
use rankwise_engine::buffer::Job;
use rankwise_engine::call::{CallKind, CollectiveCommunication};
use rankwise_engine::executor::{Direction, Membership, Request};
use rankwise_engine::{Error, Result, error, wait};

use tokio::sync::Notify;

use super::budget::{Budget, Permit};
use super::{GroupActor, GroupMessage, Shared, Ticket};
use crate::rank::{Rank, RankMessage, RegroupRequest};
use crate::stats::{Counters, StatsMessage};

/// A call's arguments other than its buffers.
#[derive(Clone, Copy)]
pub enum Call<'a> {
    /// A collective.
    Collective(Request<'a>),
    /// A send or receive, with its peer in the group and its tag.
    Tagged(Direction, usize, u64),
}

impl Call<'_> {
    fn kind(self) -> CallKind {
        match self {
            Self::Collective(request) => request.kind,
            Self::Tagged(Direction::Send, ..) => CallKind::Send,
            Self::Tagged(Direction::Receive, ..) => CallKind::Receive,
        }
    }
}

/// The settings that a caller may choose for each call.
#[derive(Clone, Debug)]
pub struct CallOptions {
    /// How long the call may take from when it is made.
    pub timeout: Option<Duration>,
    /// A name that all ranks must give alike.
    pub name: Option<Arc<str>>,
    /// The family of algorithms.
    pub communication: CollectiveCommunication,
}

/// How a call gets its room in the queue.
pub enum Admission {
    /// It has the room already, or it fails if there is none.
    Now(Option<Permit>),
    /// Its thread waits for room.
    Blocking,
}

/// One rank's handle to a group. Dropping it closes the group once its queued calls have ended.
pub struct GroupHandle {
    shared: Arc<Shared>,
    actor: Addr<GroupActor>,
    budget: Arc<Budget>,
    /// Last, since dropping it may wait for the group to close.
    rank: Arc<Rank>,
}

impl GroupHandle {
    /// Makes the next group of `family`, in which this rank is member number `position`. It needs
    /// no communication.
    pub fn open(rank: Arc<Rank>, family: u64, members: Arc<[usize]>, position: usize) -> Self {
        let services = rank.services.clone();
        let group = services.fabric.inbox.open(family);
        let membership = Membership { id: group, members, rank: position };
        let shared = Arc::new(Shared {
            membership,
            made: 0.into(),
            failure: OnceLock::new(),
            has_failed: Notify::new(),
        });
        let counters = Arc::<Counters>::default();
        let opened =
            StatsMessage::Opened { rank: services.fabric.rank, group, counters: counters.clone() };
        services.stats.do_send(opened);

        let actor = GroupActor::start_in_arbiter(rank.arbiter.arbiter(), {
            let shared = shared.clone();
            move |_: &mut Context<GroupActor>| GroupActor::new(services, shared, counters)
        });
        rank.services.rank.do_send(RankMessage::Opened(shared.clone(), actor.clone()));
        Self { shared, actor, budget: Budget::new(rank.limits.max_queued_bytes), rank }
    }

    /// The rank that this handle belongs to.
    pub fn rank(&self) -> &Arc<Rank> {
        &self.rank
    }

    /// The group's members, and this rank's place among them.
    pub fn membership(&self) -> &Membership {
        &self.shared.membership
    }

    /// How long a blocking caller should poll for its answer.
    pub fn caller_spin(&self) -> Duration {
        self.rank.caller_spin
    }

    /// Why the group takes no more calls, if it does not.
    pub fn failure(&self) -> Option<Error> {
        let failure = self.shared.failure.get().cloned();
        failure.or_else(|| self.rank.is_closing().then_some(Error::Closed))
    }

    /// Waits until the group has failed or is closed.
    pub async fn failed(&self) -> Error {
        loop {
            let notified = self.shared.has_failed.notified();
            match self.failure() {
                Some(error) => return error,
                None => notified.await,
            }
        }
    }

    /// Fails the group now, on all its members.
    pub fn fail(&self, error: Error) {
        self.actor.do_send(GroupMessage::Abort(error.clone()));
        self.shared.set_failure(error);
    }

    /// Fails the group if it has not failed, and agrees with its other survivors on who they are.
    pub fn regroup(&self, request: RegroupRequest) {
        self.actor.do_send(GroupMessage::Regroup(request));
    }

    /// Waits until the queue has room for a call of `bytes`.
    pub async fn room(&self, bytes: usize) -> Permit {
        poll_fn(|context| self.budget.poll_take(bytes, context)).await
    }

    /// Queues a call, or answers it at once with the reason why it cannot be.
    pub fn submit(&self, call: Call<'_>, job: Job, options: &CallOptions, admission: Admission) {
        if let Some(error) = self.failure() {
            return job.finish(Err(error));
        }
        let Membership { members, rank, .. } = self.membership();
        let refuse = |reason| error::refused(members[*rank], call.kind(), reason);
        let admit = |job: &Job| self.admit(call.kind(), job.bytes(), options, admission);
        match call {
            Call::Collective(request) => {
                let place = (*rank, members.len());
                let checked =
                    request.check(&job, place, options.communication, options.name.clone());
                match checked.map_err(refuse).and_then(|checked| Ok((checked, admit(&job)?))) {
                    Ok((checked, ticket)) => {
                        self.shared.count_call(request.kind);
                        self.actor.do_send(GroupMessage::Collective(checked, job, ticket));
                    }
                    Err(error) => {
                        // The other ranks' next call would pair with the one after this.
                        self.actor.do_send(GroupMessage::Refused(error.clone()));
                        self.shared.set_failure(error.clone());
                        job.finish(Err(error));
                    }
                }
            }
            Call::Tagged(_, peer, _) if peer >= members.len() => {
                job.finish(Err(refuse(format!(
                    "rank {peer} is not in a group of {}",
                    members.len()
                ))));
            }
            Call::Tagged(direction, peer, tag) => match admit(&job) {
                Ok(ticket) => {
                    self.actor.do_send(GroupMessage::Tagged { direction, peer, tag, job, ticket });
                }
                Err(error) => job.finish(Err(error)),
            },
        }
    }

    fn admit(
        &self,
        kind: CallKind,
        bytes: usize,
        options: &CallOptions,
        admission: Admission,
    ) -> Result<Ticket> {
        let (rank, timeout) = (self.rank.fabric().rank, options.timeout);
        let made = self.rank.services.clock.now();
        let permit = match admission {
            Admission::Now(Some(permit)) if permit.covers(bytes) => permit,
            Admission::Now(too_small) => {
                drop(too_small);
                let full = || error::queue_full(rank, kind, self.budget.limit);
                self.budget.take(bytes, None).ok_or_else(full)?
            }
            Admission::Blocking => {
                wait::may_block()?;
                let late = || {
                    error::timeout(rank, kind, timeout.unwrap_or_default(), Vec::new(), Vec::new())
                };
                wait::block_on_for(self.room(bytes), Duration::ZERO, timeout).ok_or_else(late)?
            }
        };
        let ranks = self.membership().members.len();
        let name = options.name.as_deref();
        let span = tracing::debug_span!("call", kind = kind.name(), name, rank, ranks, bytes);
        Ok(Ticket { kind, made, timeout, permit, span })
    }
}

impl Drop for GroupHandle {
    fn drop(&mut self) {
        self.actor.do_send(GroupMessage::Close(None));
    }
}
