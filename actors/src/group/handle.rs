//! The caller's side of a group: it checks and admits calls, and posts them to the mailbox.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::task::Poll;
use std::time::Duration;

use rankwise_engine::buffer::{Job, Loan, Regions};
use rankwise_engine::call::{CallKind, CollectiveCommunication, Mode};
use rankwise_engine::error::Ranks;
use rankwise_engine::executor::{Collective, Direction, Membership, Request};
use rankwise_engine::pending::{Pending, set_driver};
use rankwise_engine::{Error, Result, error, wait};

use super::budget::{Permit, Room};
use super::mailbox::{Command, Mailbox, Posted, Recipient, Slot};
use super::{GroupActor, GroupMessage, Shared, Ticket};
use crate::rank::{Carrier, Rank, RankMessage, RegroupRequest};
use crate::stats::{Account, NewCall, OpenCall, Place};

/// A group takes an account only when it needs one, since their number is limited.
const NO_ACCOUNT: usize = usize::MAX;
/// A longer async call gains nothing from being driven, and would keep an arbiter from its sockets and timers.
const DRIVEN_BYTES: usize = 64 << 10;

/// A call's arguments other than its buffers.
#[derive(Clone, Copy)]
pub enum Call<'a> {
    /// A collective.
    Collective(Request<'a>),
    /// A send or receive, with its peer in the group and its tag.
    Tagged(Direction, usize, u64),
}

impl Call<'_> {
    fn kind(&self) -> CallKind {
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
    /// How a collective is ordered on a device.
    pub mode: Mode,
}

/// How a call gets its room in the queue.
pub enum Admission {
    /// It has the room already, or it fails if there is none.
    Now(Option<Permit>),
    /// Its thread waits for room.
    Blocking,
    /// Its thread waits for room and then for the call's end, so it drives the group meanwhile.
    Driving,
}

/// One rank's handle to a group. Dropping it closes the group once its queued calls have ended.
pub struct GroupHandle {
    pub(super) shared: Arc<Shared>,
    account: AtomicUsize,
    pub(super) offers_made: AtomicU64,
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
        let mailbox = Mailbox::new(rank.limits.max_queued_bytes);
        let shared = Arc::new(Shared::new(membership, mailbox, services.ledger.clone()));
        let recipient = Recipient::new(shared.clone());
        // Once the rank is shut down, nothing would wait for the actor, and every call is refused.
        if !rank.is_closing() {
            rank.services.rank.do_send(RankMessage::Opened(shared.clone()));
            rank.services.ledger.count_groups(1);
            rank.arbiter.spawn(|| GroupActor::run(services, recipient));
        }
        Self { shared, account: NO_ACCOUNT.into(), offers_made: 0.into(), rank }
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

    /// Has whoever waits for a small `job` drive the group.
    #[inline]
    pub fn let_drive<T>(&self, job: &Job, pending: &mut Pending<T>) {
        if job.bytes() <= DRIVEN_BYTES {
            set_driver(pending, self.shared.clone());
        }
    }

    /// Why the group takes no more calls, if it does not.
    pub fn failure(&self) -> Option<Error> {
        if let Err(error) = self.rank.waiting().check_process() {
            return Some(error);
        }
        self.has_failed().then(|| self.shared.failure.get().cloned().unwrap_or(Error::Closed))
    }

    #[inline]
    fn has_failed(&self) -> bool {
        self.shared.failure.get().is_some() || self.rank.is_closing()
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
        if self.rank.waiting().check_process().is_ok() {
            self.shared.abort(error);
        }
    }

    /// Fails the group in place of a collective that cannot be made, once the earlier ones have ended.
    pub fn fail_in_turn(&self, error: Error) {
        if self.rank.waiting().check_process().is_ok() {
            self.shared.mailbox.post(Command::Refused(error.clone()));
            self.shared.set_failure(error);
        }
    }

    /// Fails the group if it has not failed, and agrees with its other survivors on who they are.
    pub fn regroup(&self, request: RegroupRequest) {
        self.shared.mailbox.post(Command::Regroup(request));
    }

    /// Waits until the queue has room for a call of `bytes`.
    pub async fn room(&self, bytes: usize) -> Permit {
        let room = poll_fn(|context| {
            self.shared.mailbox.reserve(bytes, context.waker()).map_or(Poll::Pending, Poll::Ready)
        });
        let room = room.await;
        Permit::new(self.shared.clone(), room)
    }

    /// Queues a call, or answers it at once with the reason why it cannot be.
    pub fn submit(&self, call: &Call<'_>, job: Job, options: &CallOptions, admission: Admission) {
        if let Err(error) = self.rank.waiting().check_process() {
            return job.finish(Err(error));
        }
        let info = self.begin(call, job.regions(), options);
        self.enqueue(call, job, &info, admission);
    }

    /// Makes a blocking call on a group that has no library. If the group is idle, a collective runs right here,
    /// and becomes a job only if it must wait long.
    pub fn run(&self, call: &Call<'_>, loan: Loan<'_>, options: &CallOptions) {
        let info = self.begin(call, loan.regions(), options);
        if let Call::Collective(request) = call
            && !self.has_failed()
            && !options.is_idle
            && self.rank.waiting().may_block().is_ok()
            && let Ok(call) = self.check(request, loan.regions(), options)
            && let Some((mut state, number)) = self.shared.mailbox.take_idle(info.kind)
        {
            let has_ended = state.run_own_call((call, number), loan, &info, self.span(&info));
            return self.shared.mailbox.give_back(state, !has_ended);
        }
        self.enqueue(call, loan.into_job(), &info, Admission::Driving);
    }

    #[inline(always)]
    pub(super) fn begin<'a>(
        &self,
        call: &Call<'_>,
        regions: &Regions,
        options: &'a CallOptions,
    ) -> CallInfo<'a> {
        self.rank.machine().announce_call();
        let (kind, made) = (call.kind(), self.rank.machine().now());
        CallInfo { kind, bytes: regions.bytes(), made, account: self.account(), options }
    }

    #[inline(always)]
    fn check(
        &self,
        request: &Request<'_>,
        regions: &Regions,
        options: &CallOptions,
    ) -> Result<Collective, String> {
        let Membership { members, rank, .. } = self.membership();
        let (place, name) = ((*rank, members.len()), options.name.clone());
        let mut call = request.check(regions, place, options.communication, name)?;
        call.signature.mode = options.mode;
        Ok(call)
    }

    #[inline(always)]
    fn span(
        &self,
        &CallInfo { kind, bytes, options, .. }: &CallInfo<'_>,
    ) -> Option<Box<tracing::Span>> {
        let Membership { members, rank, .. } = self.membership();
        let (rank, ranks, name) = (members[*rank], members.len(), options.name.as_deref());
        let span = tracing::debug_span!("call", kind = kind.name(), name, rank, ranks, bytes);
        (!span.is_none()).then(|| Box::new(span))
    }

    fn enqueue(&self, call: &Call<'_>, job: Job, info: &CallInfo<'_>, admission: Admission) {
        if self.has_failed() {
            return self.refuse(info, job, self.failure().unwrap_or(Error::Closed));
        }
        let Membership { members, rank, .. } = self.membership();
        let refused = |reason| error::refused(members[*rank], info.kind, reason);
        let drives = matches!(admission, Admission::Driving);
        match *call {
            Call::Collective(ref request) => {
                let checked = match job.problem() {
                    Some(problem) => Err(problem.to_owned()),
                    None => self.check(request, job.regions(), info.options),
                };
                let call = match checked {
                    Ok(call) => call,
                    Err(reason) => return self.refuse_collective(info, job, refused(reason)),
                };
                match self.admit(info, admission, None) {
                    Ok((slot, ticket)) => {
                        self.post(slot, Command::Collective(Posted { call, job, ticket }), drives)
                    }
                    Err(error) => self.refuse_collective(info, job, error),
                }
            }
            Call::Tagged(direction, peer, tag) => {
                let admitted = match (members.get(peer), job.problem()) {
                    (None, _) => {
                        Err(refused(format!("rank {peer} is not in a group of {}", members.len())))
                    }
                    (_, Some(problem)) => Err(refused(problem.to_owned())),
                    (Some(&peer), None) => {
                        self.admit(info, admission, Some(Place::Tagged(peer, tag)))
                    }
                };
                match admitted {
                    Ok((slot, ticket)) => self.post(
                        slot,
                        Command::Tagged { direction, peer, tag, job, ticket },
                        drives,
                    ),
                    Err(error) => self.refuse(info, job, error),
                }
            }
        }
    }

    #[inline(always)]
    pub(super) fn post(&self, slot: Slot<'_>, command: Command, drives: bool) {
        if !drives {
            slot.post(command);
        } else if let Some(state) = slot.post_and_take(command) {
            self.shared.drive_queued(state, true);
        }
    }

    /// Finds room for a call and enters it in the stats. Without a `place` it is the next collective.
    #[inline(always)]
    pub(super) fn admit(
        &self,
        info: &CallInfo<'_>,
        admission: Admission,
        place: Option<Place>,
    ) -> Result<(Slot<'_>, Ticket)> {
        let (&CallInfo { kind, bytes, .. }, span) = (info, self.span(info));
        let reserved = match admission {
            Admission::Now(permit) => permit.and_then(|permit| permit.redeem(bytes)),
            Admission::Blocking | Admission::Driving => self.wait_for_room(info)?,
        };
        let Some(mut slot) = self.shared.mailbox.slot() else { return Err(Error::Closed) };
        let Some(room) = reserved.or_else(|| slot.take_room(bytes)) else {
            let rank = self.rank.fabric().rank;
            return Err(error::queue_full(rank, kind, self.rank.limits.max_queued_bytes));
        };
        let place = place.unwrap_or_else(|| Place::Number(slot.number(kind)));
        let entry = self.shared.ledger.open(info.entry(place));
        Ok((slot, info.ticket(room, span, entry)))
    }

    fn wait_for_room(
        &self,
        &CallInfo { kind, bytes, options, .. }: &CallInfo<'_>,
    ) -> Result<Option<Room>> {
        self.rank.waiting().may_block()?;
        let (rank, after) = (self.rank.fabric().rank, options.timeout.unwrap_or_default());
        let late = || error::timeout(rank, kind, after, Vec::new(), Vec::new());
        let permit = wait::block_on_for(self.room(bytes), Duration::ZERO, options.timeout);
        Ok(permit.ok_or_else(late)?.redeem(bytes))
    }

    #[cold]
    fn refuse(&self, info: &CallInfo<'_>, job: Job, error: Error) {
        self.count_refusal(info, &error);
        job.finish(Err(error));
    }

    /// The other ranks' next call would pair with the one after this, so the group fails.
    #[cold]
    pub(super) fn refuse_collective(&self, info: &CallInfo<'_>, job: Job, error: Error) {
        self.count_refusal(info, &error);
        self.fail_in_turn(error.clone());
        job.finish(Err(error));
    }

    fn count_refusal(&self, info: &CallInfo<'_>, error: &Error) {
        let ledger = &self.shared.ledger;
        ledger.refuse(ledger.open(info.entry(Place::Nowhere)), error);
    }
}

/// A call that is being made.
pub(super) struct CallInfo<'a> {
    kind: CallKind,
    pub(super) bytes: usize,
    pub(super) made: Duration,
    account: Account,
    pub(super) options: &'a CallOptions,
}

impl CallInfo<'_> {
    #[inline(always)]
    pub(super) fn ticket(
        &self,
        room: Room,
        span: Option<Box<tracing::Span>>,
        entry: OpenCall,
    ) -> Ticket {
        let &Self { kind, made, options: &CallOptions { timeout, is_idle, .. }, .. } = self;
        let (started, waited_before) = (None, Duration::ZERO);
        Ticket {
            kind,
            made,
            timeout,
            room,
            span,
            entry,
            is_idle,
            started,
            waited_before,
            deferred: None,
        }
    }

    #[inline(always)]
    pub(super) fn entry(&self, place: Place) -> NewCall {
        let &Self { kind, bytes, made, account, options } = self;
        NewCall {
            account,
            kind,
            place,
            name: options.name.clone(),
            bytes,
            made,
            is_idle: options.is_idle,
        }
    }
}

impl Drop for GroupHandle {
    fn drop(&mut self) {
        if self.rank.waiting().check_process().is_ok() {
            self.shared.tell(GroupMessage::Close(None));
        }
    }
}
