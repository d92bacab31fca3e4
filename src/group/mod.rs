//! Groups of ranks, and the calls that they make together.

pub(crate) mod agreement;
mod blocking;
mod calls;
mod members;
mod objects;
mod regroup;
mod streams;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Once};
use std::time::Duration;

pub use blocking::Blocking;
pub use objects::Object;
use parking_lot::Mutex;
use rankwise_actors::group::{Admission, Call, CallOptions, GroupHandle, Permit};
use rankwise_actors::rank::{Carrier, Rank};
use rankwise_engine::buffer::{Buffers, Job};
use rankwise_engine::error;
use rankwise_engine::executor::{Counts, Request};
use rankwise_engine::library::Turn;
pub use regroup::{Regroup, Regrouped};

use crate::config::CollectiveConfig;
use crate::{
    CallKind, CollectiveCommunication, Config, Departure, Error, Pending, ReduceOp, Result, Route,
};

/// One rank's handle to a group of ranks that make collective calls together, like PyTorch's `ProcessGroup`. It can be
/// cloned and used from any thread or async runtime.
///
/// All members must make the same collectives in the same order. A call is queued when it is made, not when it is
/// awaited, so calls run in program order. Concurrent tasks can agree on an order through a
/// [`Sequencer`](crate::Sequencer).
///
/// The methods here are asynchronous, as with `async_op=True`: they take owned buffers and return a [`Pending`].
/// [`blocking`](Self::blocking) has the same calls on borrowed slices. A `root` or `peer` argument is a rank within the
/// group, not a global rank.
///
/// A collective that has invalid arguments, differs between members, times out or loses a member fails the group on all
/// members, and every later call on it fails too. A mesh or a model that was built on the group fails with it, and
/// other groups go on. [`Session::group`](crate::Session::group) makes the group again, and [`regroup`](Self::regroup)
/// goes on without the lost members.
///
/// Awaiting a call's [`Pending`], or waiting for it, gives the buffers back:
///
/// ```
/// use rankwise::{Config, ReduceOp};
///
/// rankwise::run(&Config::with_ranks(3), |session| {
///     let (world, own) = (session.world(), session.rank() as u32);
///     let sum = world.all_reduce(vec![own], ReduceOp::Sum);
///     let gathered = world.all_gather(vec![own], vec![0; world.size()]);
///     // Both are under way. Async code would `.await` them.
///     assert_eq!(gathered.wait()?.1, [0, 1, 2]);
///     assert_eq!(sum.wait()?, [3]);
///     Ok::<_, rankwise::Error>(())
/// })?;
/// # Ok::<_, rankwise::Error>(())
/// ```
#[doc(alias = "ProcessGroup")]
#[derive(Clone)]
pub struct Group {
    handle: Arc<GroupHandle>,
    settings: Settings,
    /// Room for the next call.
    reserved: Option<Arc<Mutex<Option<Permit>>>>,
    /// The next call's place in the program order, if it was taken ahead of the call.
    turn: Option<Arc<Mutex<Option<Turn>>>>,
}

/// What a handle passes on to its clones and to the groups that are split from it.
#[derive(Clone)]
struct Settings {
    options: CallOptions,
    config: Arc<Config>,
    carrier: Carrier,
}

impl Group {
    /// Returns this rank's number within the group, from 0, like `dist.get_rank(group)`.
    pub fn rank(&self) -> usize {
        self.handle.membership().rank
    }

    /// Returns the number of ranks in the group, like `dist.get_world_size(group)`.
    pub fn size(&self) -> usize {
        self.members().len()
    }

    /// Returns the global rank of each member, indexed by its rank in the group.
    #[doc(alias = "get_process_group_ranks")]
    pub fn members(&self) -> &[usize] {
        &self.handle.membership().members
    }

    /// Returns the transport or library that carries data between this rank and the group's rank `peer`. It is `None`
    /// if `peer` is this rank or is out of range.
    pub fn route_to(&self, peer: usize) -> Option<Route> {
        let peer = self.members().get(peer).filter(|_| peer != self.rank())?;
        Some(self.runtime().route(self.settings.carrier, *peer))
    }

    /// Returns the blocking forms of this group's calls, which work on borrowed slices, like PyTorch's calls without
    /// `async_op=True`.
    pub fn blocking(&self) -> Blocking<'_> {
        Blocking { group: self, check: None }
    }

    /// Returns a handle to the same group whose calls use `timeout` instead of `cluster.timeout`, counted from when
    /// each call is made. With `None` they have no deadline, but still fail when a peer is lost.
    #[must_use]
    pub fn with_timeout(&self, timeout: impl Into<Option<Duration>>) -> Self {
        let mut group = self.clone();
        group.settings.options.timeout = timeout.into();
        group
    }

    /// Returns a handle to the same group whose collectives carry `name`. Ranks that give different names get
    /// [`Error::Mismatch`], which catches calls that pair up wrongly although their shapes are equal. Splits and
    /// collectives on objects keep names of their own.
    #[must_use]
    pub fn named(&self, name: impl Into<Arc<str>>) -> Self {
        let mut group = self.clone();
        group.settings.options.name = Some(name.into());
        group
    }

    /// Returns a handle to the same group whose collectives use the algorithms of `communication` instead of those of
    /// `collective.communication`. All members must choose the same for a call.
    #[must_use]
    pub fn with_communication(&self, communication: CollectiveCommunication) -> Self {
        let mut group = self.clone();
        group.settings.options.communication = available(self.library(), communication);
        group
    }

    /// Sets the label under which this rank's stats count the group's later calls, made through any handle. By default
    /// the label is the list of members, or `world`. Groups with the same label are counted together.
    pub fn set_label(&self, label: &str) {
        self.handle.set_account(self.runtime().ledger().account(label));
    }

    /// Waits until the group's queue has room for a call whose buffers total `bytes`, and returns a handle that
    /// reserves the room for its next call. Without a reservation, an async call fails with [`Error::QueueFull`] when
    /// the queue is at `collective.max_queued_bytes`.
    pub async fn room(&self, bytes: usize) -> Self {
        let permit = self.handle.room(bytes).await;
        Self { reserved: Some(Arc::new(Mutex::new(Some(permit)))), ..self.clone() }
    }

    /// Returns the error that failed this group, or `None` if this rank knows of none. It also reports a member that is
    /// known to be dead or silent before any call has failed, and gives [`Error::Closed`] after a shutdown.
    pub fn failure(&self) -> Option<Error> {
        self.handle.failure().or_else(|| self.handle.lost_member())
    }

    /// Waits until this rank learns that the group has failed or its session is shut down, and returns the error.
    ///
    /// While this waits, the group fails as soon as any member dies, falls silent, shuts down or drops the group, even
    /// if no call needs that member. In a group of over 32, a shutdown or a drop is noticed only if the member before
    /// that one waits here too.
    pub async fn failed(&self) -> Error {
        self.handle.watch().await
    }

    /// Fails this group on all its members. Their open and later calls get [`Error::RankLost`], which names this rank
    /// and gives `reason`.
    pub fn abort(&self, reason: impl fmt::Display) {
        self.fail(error::rank_lost(self.job_rank(), Departure::Aborted(reason.to_string())));
    }

    /// A handle for calls that wait until there is work, however long that takes.
    pub(crate) fn idling(&self) -> Self {
        let mut group = self.with_timeout(None);
        group.settings.options.is_idle = true;
        group
    }

    pub(crate) fn fail(&self, error: Error) {
        self.handle.fail(error);
    }

    /// Fails the group with an error that this rank has met elsewhere.
    pub(crate) fn pass_on(&self, error: &Error) {
        self.fail(self.for_others(error));
    }

    /// What the other ranks are told of an error that this one has met.
    pub(crate) fn for_others(&self, error: &Error) -> Error {
        match error {
            // They do not say on which rank they happened.
            Error::System { .. } | Error::Closed => {
                error::rank_lost(self.job_rank(), Departure::Aborted(error.to_string()))
            }
            _ => error.clone(),
        }
    }

    pub(crate) fn job_rank(&self) -> usize {
        self.members()[self.rank()]
    }

    pub(crate) fn runtime(&self) -> &Arc<Rank> {
        self.handle.rank()
    }

    pub(crate) fn handle(&self) -> &GroupHandle {
        &self.handle
    }

    pub(crate) fn timeout(&self) -> Option<Duration> {
        self.settings.options.timeout
    }

    /// The number of each member's host, counted in the order in which they first appear.
    pub(crate) fn hosts(&self) -> Vec<usize> {
        let (connector, mut numbers) = (&self.runtime().fabric().connector, BTreeMap::new());
        let number = |&rank| {
            let next = numbers.len();
            *numbers.entry(connector.host_of(rank)).or_insert(next)
        };
        self.members().iter().map(number).collect()
    }

    pub(crate) fn config(&self) -> &CollectiveConfig {
        &self.session_config().collective
    }

    pub(crate) fn session_config(&self) -> &Config {
        &self.settings.config
    }

    pub(crate) fn library(&self) -> Option<Route> {
        self.runtime().library(self.settings.carrier)
    }

    /// Queues a call whose future gives its buffers back.
    #[inline(always)]
    fn start<B: Send + 'static>(&self, call: Call<'_>, buffers: Buffers<B>) -> Pending<B> {
        self.start_with(call, buffers, Admission::Now(None))
    }

    #[inline(always)]
    fn start_with<B: Send + 'static>(
        &self,
        call: Call<'_>,
        buffers: Buffers<B>,
        admission: Admission,
    ) -> Pending<B> {
        let (promise, mut pending) = self.runtime().promise();
        let job = Job::owned(buffers, |buffers, outcome| promise.give_back(buffers, outcome));
        self.handle.let_drive(&job, &mut pending);
        self.submit(call, job, admission);
        pending
    }

    #[inline(always)]
    fn submit(&self, call: Call<'_>, mut job: Job, mut admission: Admission) {
        if self.settings.options.mode.is_in_program_order && matches!(call, Call::Collective(_)) {
            job.turn = self.take_turn();
        }
        // A blocking call finds the room that is given up here, or waits for more.
        if let (permit @ Some(_), Admission::Now(room)) = (self.take_reserved(), &mut admission) {
            *room = permit;
        }
        self.handle.submit(&call, job, &self.settings.options, admission);
    }

    #[inline]
    fn take_reserved(&self) -> Option<Permit> {
        self.reserved.as_ref()?.lock().take()
    }

    /// Like [`all_reduce`](Self::all_reduce), but blocks while the queue is full.
    #[cfg(feature = "candle")]
    pub(crate) fn all_reduce_when_room<B: crate::Buffer>(
        &self,
        buffer: B,
        op: ReduceOp,
    ) -> Pending<B> {
        let call = collective(CallKind::AllReduce, Some(op), None, Counts::Even);
        self.start_with(call, Buffers::in_place(buffer), Admission::Blocking)
    }

    /// Broadcasts bytes whose length only the root knows. The others pass none.
    pub(crate) async fn broadcast_bytes(&self, mut bytes: Vec<u8>, root: usize) -> Result<Vec<u8>> {
        let length = self.room(8).await.broadcast(vec![bytes.len() as u64], root).await?;
        bytes.resize(length[0] as usize, 0);
        self.room(bytes.len()).await.broadcast(bytes, root).await
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Group(rank {} of {:?})", self.rank(), self.members())
    }
}

#[inline]
fn collective(
    kind: CallKind,
    op: Option<ReduceOp>,
    root: Option<usize>,
    counts: Counts<'_>,
) -> Call<'_> {
    Call::Collective(Request { kind, op, root, counts })
}

/// NCCL is a hint, and it serves only its own back end.
fn available(
    library: Option<Route>,
    communication: CollectiveCommunication,
) -> CollectiveCommunication {
    static WARNING: Once = Once::new();
    if communication != CollectiveCommunication::NCCL || library == Some(Route::Nccl) {
        return communication;
    }
    WARNING
        .call_once(|| tracing::warn!("NCCL cannot serve this back end, so AUTO is used instead"));
    CollectiveCommunication::AUTO
}
