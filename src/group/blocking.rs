//! The blocking calls, which borrow their buffers.

use std::fmt;

use rankwise_actors::group::{Admission, Call};
use rankwise_engine::buffer::{Check, lend, lend_copy};
use rankwise_engine::executor::Counts::{Even, List, Pairwise, Uneven};
use rankwise_engine::executor::Direction;

use super::{Group, collective};
use crate::CallKind::{
    AllGather, AllReduce, AllToAll, Barrier, Broadcast, Gather, Reduce, ReduceScatter, Scatter,
};
use crate::{Element, ReduceOp, Result};

/// The blocking forms of a [`Group`]'s calls, from [`Group::blocking`]. They work on borrowed slices, which are not
/// copied except on the MPI, Gloo and NCCL back ends.
///
/// Each call blocks until it has finished, and waits for room if the group's queue is full. It fails for the same
/// reasons as its async form. In code under `Session::spawn` or `Simulation::run`, which must not block, it fails with
/// [`BlockingOnArbiter`](crate::Error::BlockingOnArbiter).
///
/// ```
/// let all = rankwise::run(&rankwise::Config::with_ranks(2), |session| {
///     let mut values = [session.rank() as i32; 3];
///     session.world().blocking().broadcast(&mut values[1..], 1)?;
///     Ok::<_, rankwise::Error>(values)
/// })?;
/// assert_eq!(all, [[0, 1, 1], [1, 1, 1]]);
/// # Ok::<_, rankwise::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Blocking<'a> {
    pub(super) group: &'a Group,
    pub(super) check: Check<'a>,
}

impl fmt::Debug for Blocking<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Blocking").field("group", self.group).finish_non_exhaustive()
    }
}

impl<'a> Blocking<'a> {
    /// Makes the calling thread run `check` every 20 ms while it waits for a queued call, for example to handle an
    /// interpreter's signals. To end the call, `check` can [abort](Group::abort) the group. It is not run during a
    /// split, or while a call waits for room in the queue.
    ///
    /// ```
    /// let sessions = rankwise::Session::start_all(&rankwise::Config::with_ranks(2))?;
    /// let world = sessions[0].world();
    /// let lonely = world.blocking().checking(&|| world.abort("it was interrupted")).barrier();
    /// assert!(lonely.unwrap_err().to_string().contains("it was interrupted"));
    /// # Ok::<_, rankwise::Error>(())
    /// ```
    #[must_use]
    pub fn checking(self, check: &'a (dyn Fn() + Sync)) -> Self {
        Self { check: Some(check), ..self }
    }

    fn run<T: Element>(self, call: Call<'_>, input: &[T], output: &mut [T]) -> Result<()> {
        self.run_many(call, input, &mut [output])
    }

    fn run_many<T: Element>(
        self,
        call: Call<'_>,
        input: &[T],
        outputs: &mut [&mut [T]],
    ) -> Result<()> {
        let (group, waiting) = (self.group, (self.group.runtime().waiting(), self.check));
        if group.library().is_some() {
            return lend_copy(input, outputs, waiting, |job| {
                group.submit(call, job, Admission::Blocking)
            });
        }
        drop(group.take_reserved());
        lend(input, outputs, waiting, |loan| group.handle.run(&call, loan, &group.settings.options))
    }

    /// Replaces `buffer` with the element-wise reduction of all ranks' buffers. This is the blocking form of
    /// [`Group::all_reduce`].
    pub fn all_reduce<T: Element>(self, buffer: &mut [T], op: ReduceOp) -> Result<()> {
        self.run(collective(AllReduce, Some(op), None, Even), &[], buffer)
    }

    /// All-reduces each of `buffers` in place, in one call. This is the blocking form of [`Group::all_reduce_many`].
    pub fn all_reduce_many<T: Element>(self, buffers: &mut [&mut [T]], op: ReduceOp) -> Result<()> {
        let packs = List(self.group.config().bytes_per_pack);
        self.run_many(collective(AllReduce, Some(op), None, packs), &[], buffers)
    }

    /// Replaces the root's `buffer` with the element-wise reduction of all ranks' buffers. This is the blocking form of
    /// [`Group::reduce`].
    pub fn reduce<T: Element>(self, buffer: &mut [T], op: ReduceOp, root: usize) -> Result<()> {
        self.run(collective(Reduce, Some(op), Some(root), Even), &[], buffer)
    }

    /// Replaces `buffer` on every rank with the root's. This is the blocking form of [`Group::broadcast`].
    pub fn broadcast<T: Element>(self, buffer: &mut [T], root: usize) -> Result<()> {
        self.run(collective(Broadcast, None, Some(root), Even), &[], buffer)
    }

    /// Fills `output` with every rank's `input`, in rank order. This is the blocking form of [`Group::all_gather`].
    pub fn all_gather<T: Element>(self, input: &[T], output: &mut [T]) -> Result<()> {
        self.run(collective(AllGather, None, None, Even), input, output)
    }

    /// Fills `output` with every rank's `input`, where that of rank `r` has `counts[r]` elements. This is the blocking
    /// form of [`Group::all_gather_uneven`].
    pub fn all_gather_uneven<T: Element>(
        self,
        input: &[T],
        output: &mut [T],
        counts: &[usize],
    ) -> Result<()> {
        self.run(collective(AllGather, None, None, Uneven(counts)), input, output)
    }

    /// Reduces all ranks' `input`, and fills `output` with this rank's equal part of the result. This is the blocking
    /// form of [`Group::reduce_scatter`].
    pub fn reduce_scatter<T: Element>(
        self,
        input: &[T],
        output: &mut [T],
        op: ReduceOp,
    ) -> Result<()> {
        self.run(collective(ReduceScatter, Some(op), None, Even), input, output)
    }

    /// Reduces all ranks' `input`, and fills the `output` of rank `r` with its `counts[r]` elements of the result. This
    /// is the blocking form of [`Group::reduce_scatter_uneven`].
    pub fn reduce_scatter_uneven<T: Element>(
        self,
        input: &[T],
        output: &mut [T],
        counts: &[usize],
        op: ReduceOp,
    ) -> Result<()> {
        self.run(collective(ReduceScatter, Some(op), None, Uneven(counts)), input, output)
    }

    /// Sends part `r` of `input` to rank `r`, and fills part `r` of `output` from rank `r`. This is the blocking form
    /// of [`Group::all_to_all`].
    pub fn all_to_all<T: Element>(self, input: &[T], output: &mut [T]) -> Result<()> {
        self.run(collective(AllToAll, None, None, Even), input, output)
    }

    /// Sends `input_counts[r]` elements to each rank `r`, and receives `output_counts[r]` from it. This is the blocking
    /// form of [`Group::all_to_all_uneven`].
    pub fn all_to_all_uneven<T: Element>(
        self,
        input: &[T],
        input_counts: &[usize],
        output: &mut [T],
        output_counts: &[usize],
    ) -> Result<()> {
        let call = collective(AllToAll, None, None, Pairwise(input_counts, output_counts));
        self.run(call, input, output)
    }

    /// Fills the root's `output` with every rank's `input`, in rank order. This is the blocking form of
    /// [`Group::gather`].
    pub fn gather<T: Element>(self, input: &[T], output: &mut [T], root: usize) -> Result<()> {
        self.run(collective(Gather, None, Some(root), Even), input, output)
    }

    /// Fills the root's `output` with every rank's `input`, where that of rank `r` has `counts[r]` elements. This is
    /// the blocking form of [`Group::gather_uneven`].
    pub fn gather_uneven<T: Element>(
        self,
        input: &[T],
        output: &mut [T],
        counts: &[usize],
        root: usize,
    ) -> Result<()> {
        self.run(collective(Gather, None, Some(root), Uneven(counts)), input, output)
    }

    /// Fills `output` with this rank's equal part of the root's `input`. This is the blocking form of
    /// [`Group::scatter`].
    pub fn scatter<T: Element>(self, input: &[T], output: &mut [T], root: usize) -> Result<()> {
        self.run(collective(Scatter, None, Some(root), Even), input, output)
    }

    /// Fills the `output` of rank `r` with its `counts[r]` elements of the root's `input`. This is the blocking form of
    /// [`Group::scatter_uneven`].
    pub fn scatter_uneven<T: Element>(
        self,
        input: &[T],
        output: &mut [T],
        counts: &[usize],
        root: usize,
    ) -> Result<()> {
        self.run(collective(Scatter, None, Some(root), Uneven(counts)), input, output)
    }

    /// Blocks until every rank of the group has called it. This is the blocking form of [`Group::barrier`].
    pub fn barrier(self) -> Result<()> {
        self.run::<u8>(collective(Barrier, None, None, Even), &[], &mut [])
    }

    /// Sends `buffer` to `peer`, and blocks at least until `peer` has called the matching receive. This is the blocking
    /// form of [`Group::send`].
    pub fn send<T: Element>(self, buffer: &[T], peer: usize, tag: u64) -> Result<()> {
        self.run(Call::Tagged(Direction::Send, peer, tag), buffer, &mut [])
    }

    /// Blocks until `buffer` is filled with the next message from `peer` that has this `tag`. This is the blocking form
    /// of [`Group::receive`].
    #[doc(alias = "recv")]
    pub fn receive<T: Element>(self, buffer: &mut [T], peer: usize, tag: u64) -> Result<()> {
        self.run(Call::Tagged(Direction::Receive, peer, tag), &[], buffer)
    }

    /// Splits the group into a subgroup for each `color`, ordered by `key`, and returns this rank's, or `None` if it
    /// gave no color. This is the blocking form of [`Group::split`].
    pub fn split(self, color: impl Into<Option<u64>>, key: i64) -> Result<Option<Group>> {
        self.group.split_with(color.into(), key, Admission::Blocking).wait()
    }
}
