//! The caller's side of a group: it checks and admits calls, and posts them to the mailbox.

use std::future::poll_fn;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use actix::Addr;
use rankwise_engine::buffer::Job;
use rankwise_engine::call::{CallKind, CollectiveCommunication};
use rankwise_engine::error::Ranks;
use rankwise_engine::executor::{Direction, Membership, Request};
use rankwise_engine::pending::{Pending, expect_answer_from};
use rankwise_engine::{Error, Result, error, wait};
use tokio::sync::Notify;

use super::budget::{Budget, Permit};
use super::{GroupActor, GroupMessage, Posted, Shared, Ticket};
use crate::rank::{Carrier, Rank, RankMessage, RegroupRequest};
use crate::stats::{Account, NewCall, Place};
use crate::worker::mailbox;

/// A group takes an account only when it needs one, since their number is limited.
const NO_ACCOUNT: usize = usize::MAX;
/// Longer calls gain nothing from help, and would keep the arbiter from its sockets and timers.
const HELPED_BYTES: usize = 64 << 10;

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
    /// Whether the call waits for work to come, so that the stats leave out its times.
    pub is_idle: bool,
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
    account: AtomicUsize,
    /// Last, since dropping it may wait for the group to close.
    rank: Arc<Rank>,
}

impl GroupHandle {
    /// Makes the next group of `family`, in which this rank is member number `position`. It needs
    /// no communication.
    pub fn open(
        rank: Arc<Rank>,
        carrier: Carrier,
        family: u64,
        members: Arc<[usize]>,
        position: usize,
    ) -> Self {
        let services = rank.services.carried_by(carrier);
        let group = services.fabric.inbox.open(family);
        let membership = Membership { id: group, members, rank: position };
        let shared = Arc::new(Shared {
            membership,
            made: 0.into(),
            failure: OnceLock::new(),
            has_failed: Notify::new(),
        });
        let ((actor, mailbox), own) = (mailbox(), shared.clone());
        // Once the rank is shut down, nothing would wait for the actor, and every call is refused.
        if !rank.is_closing() {
            rank.services.rank.do_send(RankMessage::Opened(shared.clone(), actor.clone()));
            rank.services.ledger.count_groups(1);
            rank.arbiter
                .start_helped_actor(shared.task(), mailbox, || GroupActor::new(services, own));
        }
        let budget = Budget::new(rank.limits.max_queued_bytes);
        Self { shared, actor, budget, account: NO_ACCOUNT.into(), rank }
    }

    /// Where the stats count this group's calls. Unless it is set, the members are the label.
    #[inline]
    pub fn account(&self) -> Account {
        if self.account.load(Ordering::Relaxed) == NO_ACCOUNT {
            self.set_account(
                self.rank.ledger().account(&Ranks(&self.membership().members).to_string()),
            );
        }
        Account(self.account.load(Ordering::Relaxed))
    }

    /// Has the stats count this group's later calls in `account`.
    pub fn set_account(&self, account: Account) {
        self.account.store(account.0, Ordering::Relaxed);
    }

    /// The rank that this handle belongs to.
    pub fn rank(&self) -> &Arc<Rank> {
        &self.rank
    }

    /// The group's members, and this rank's place among them.
    pub fn membership(&self) -> &Membership {
        &self.shared.membership
    }

    /// Has a task that awaits a small `job` on the arbiter drive the actor itself.
    #[inline]
    pub fn hasten<T>(&self, job: &Job, pending: &mut Pending<T>) {
        if job.bytes() <= HELPED_BYTES {
            expect_answer_from(pending, self.shared.task());
        }
    }

    /// Why the group takes no more calls, if it does not.
    #[inline]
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
        let (machine, ledger) = (self.rank.machine(), self.rank.ledger());
        machine.announce_call();

        let (kind, bytes, made) = (call.kind(), job.bytes(), machine.now());
        let CallOptions { timeout, ref name, is_idle, .. } = *options;
        let enter = |place| {
            let (account, name) = (self.account(), name.clone());
            ledger.open(NewCall { account, kind, place, name, bytes, made, is_idle })
        };
        if let Some(error) = self.failure() {
            enter(Place::Nowhere).refuse(&error);
            return job.finish(Err(error));
        }
        let Membership { members, rank, .. } = self.membership();
        let ticket = |permit, place| {
            let (rank, ranks, name) = (members[*rank], members.len(), name.as_deref());
            let span = tracing::debug_span!("call", kind = kind.name(), name, rank, ranks, bytes);
            let (entry, waited_before) = (enter(place), Duration::ZERO);
            Ticket {
                kind,
                made,
                timeout,
                permit,
                span,
                entry,
                is_idle,
                started: None,
                waited_before,
            }
        };
        let refuse = |reason| error::refused(members[*rank], kind, reason);
        let admit = || self.admit(kind, bytes, timeout, admission);
        let error = match call {
            Call::Collective(request) => {
                let checked = request.check(
                    &job,
                    (*rank, members.len()),
                    options.communication,
                    name.clone(),
                );
                match checked.map_err(refuse).and_then(|checked| Ok((checked, admit()?))) {
                    Ok((checked, permit)) => {
                        let ticket = ticket(permit, Place::Number(self.shared.count_call(kind)));
                        return self.actor.do_send(Box::new(Posted { call: checked, job, ticket }));
                    }
                    Err(error) => error,
                }
            }
            Call::Tagged(_, peer, _) if peer >= members.len() => {
                refuse(format!("rank {peer} is not in a group of {}", members.len()))
            }
            Call::Tagged(direction, peer, tag) => {
                match job.problem().map_or_else(admit, |problem| Err(refuse(problem.to_owned()))) {
                    Ok(permit) => {
                        let ticket = ticket(permit, Place::Tagged(members[peer], tag));
                        return self.actor.do_send(GroupMessage::Tagged {
                            direction,
                            peer,
                            tag,
                            job,
                            ticket,
                        });
                    }
                    Err(error) => error,
                }
            }
        };
        enter(Place::Nowhere).refuse(&error);
        if let Call::Collective(_) = call {
            // The other ranks' next call would pair with the one after this.
            self.actor.do_send(GroupMessage::Refused(error.clone()));
            self.shared.set_failure(error.clone());
        }
        job.finish(Err(error));
    }

    fn admit(
        &self,
        kind: CallKind,
        bytes: usize,
        timeout: Option<Duration>,
        admission: Admission,
    ) -> Result<Permit> {
        let rank = self.rank.fabric().rank;
        match admission {
            Admission::Now(Some(permit)) if permit.covers(bytes) => Ok(permit),
            Admission::Now(too_small) => {
                drop(too_small);
                let full = || error::queue_full(rank, kind, self.budget.limit);
                self.budget.take(bytes, None).ok_or_else(full)
            }
            Admission::Blocking => {
                self.rank.waiting().may_block()?;
                let late = || {
                    error::timeout(rank, kind, timeout.unwrap_or_default(), Vec::new(), Vec::new())
                };
                wait::block_on_for(self.room(bytes), Duration::ZERO, timeout).ok_or_else(late)
            }
        }
    }
}

impl Drop for GroupHandle {
    fn drop(&mut self) {
        self.actor.do_send(GroupMessage::Close(None));
    }
}
