//! The async calls, which take their buffers and give them back.

use rankwise_actors::group::Call;
use rankwise_engine::buffer::Buffers;
use rankwise_engine::executor::Counts::{Even, List, Pairwise, Uneven};
use rankwise_engine::executor::Direction;

use super::{Group, collective};
use crate::CallKind::{
    AllGather, AllReduce, AllToAll, Barrier, Broadcast, Gather, Reduce, ReduceScatter, Scatter,
};
use crate::{Buffer, Input, Pending, ReduceOp};

impl Group {
    /// Replaces `buffer` on every rank with the element-wise reduction of all ranks' buffers, like `dist.all_reduce`.
    /// The group fails if the ranks differ in length, element type or `op`.
    pub fn all_reduce<B: Buffer>(&self, buffer: B, op: ReduceOp) -> Pending<B> {
        self.start(collective(AllReduce, Some(op), None, Even), Buffers::in_place(buffer))
    }

    /// All-reduces each of `buffers` in place, like `dist.all_reduce_coalesced`. Adjacent buffers are fused into packs
    /// of up to `collective.bytes_per_pack`, which is faster for small ones. Fusing does not change the results, except
    /// where a ring or a back end's library decides the order of reduction.
    #[doc(alias = "all_reduce_coalesced")]
    pub fn all_reduce_many<B: Buffer>(&self, buffers: Vec<B>, op: ReduceOp) -> Pending<Vec<B>> {
        let packs = List(self.config().bytes_per_pack);
        self.start(collective(AllReduce, Some(op), None, packs), Buffers::list(buffers))
    }

    /// Replaces the root's `buffer` with the element-wise reduction of all ranks' buffers, like `dist.reduce`. The
    /// other ranks' buffers are unchanged.
    pub fn reduce<B: Buffer>(&self, buffer: B, op: ReduceOp, root: usize) -> Pending<B> {
        self.start(collective(Reduce, Some(op), Some(root), Even), Buffers::in_place(buffer))
    }

    /// Replaces `buffer` on every rank with the root's, like `dist.broadcast`. All ranks' buffers must have the same
    /// length and element type.
    pub fn broadcast<B: Buffer>(&self, buffer: B, root: usize) -> Pending<B> {
        self.start(collective(Broadcast, None, Some(root), Even), Buffers::in_place(buffer))
    }

    /// Fills `output` with every rank's `input`, in rank order, like `dist.all_gather_into_tensor`. All inputs must
    /// have the same length, and `output` must be [`size`](Self::size) times as long.
    #[doc(alias = "all_gather_into_tensor")]
    pub fn all_gather<I: Input, O>(&self, input: I, output: O) -> Pending<(I, O)>
    where
        O: Buffer<Element = I::Value>,
    {
        self.start(collective(AllGather, None, None, Even), Buffers::pair(input, output))
    }

    /// Fills `output` with every rank's `input`, in rank order, where that of rank `r` has `counts[r]` elements. All
    /// ranks must give the same `counts`, and their sum must be the length of `output`.
    pub fn all_gather_uneven<I: Input, O>(
        &self,
        input: I,
        output: O,
        counts: &[usize],
    ) -> Pending<(I, O)>
    where
        O: Buffer<Element = I::Value>,
    {
        self.start(collective(AllGather, None, None, Uneven(counts)), Buffers::pair(input, output))
    }

    /// Reduces all ranks' `input` element-wise, and fills `output` with this rank's part of the result, like
    /// `dist.reduce_scatter_tensor`. `input` must be [`size`](Self::size) times as long as `output`.
    #[doc(alias = "reduce_scatter_tensor")]
    pub fn reduce_scatter<I: Input, O>(&self, input: I, output: O, op: ReduceOp) -> Pending<(I, O)>
    where
        O: Buffer<Element = I::Value>,
    {
        self.start(collective(ReduceScatter, Some(op), None, Even), Buffers::pair(input, output))
    }

    /// Reduces all ranks' `input` element-wise, and fills the `output` of rank `r` with its `counts[r]` elements of the
    /// result. All ranks must give the same `counts`, and their sum must be the length of `input`.
    pub fn reduce_scatter_uneven<I: Input, O>(
        &self,
        input: I,
        output: O,
        counts: &[usize],
        op: ReduceOp,
    ) -> Pending<(I, O)>
    where
        O: Buffer<Element = I::Value>,
    {
        let call = collective(ReduceScatter, Some(op), None, Uneven(counts));
        self.start(call, Buffers::pair(input, output))
    }

    /// Sends part `r` of `input` to rank `r`, and fills part `r` of `output` from rank `r`, like
    /// `dist.all_to_all_single`. Both buffers must have the same length, which the group's size must divide.
    #[doc(alias = "all_to_all_single")]
    pub fn all_to_all<I: Input, O>(&self, input: I, output: O) -> Pending<(I, O)>
    where
        O: Buffer<Element = I::Value>,
    {
        self.start(collective(AllToAll, None, None, Even), Buffers::pair(input, output))
    }

    /// Sends `input_counts[r]` elements of `input` to each rank `r`, and receives `output_counts[r]` elements from it
    /// into `output`, in rank order. It is like `dist.all_to_all_single` with split sizes, but the counts are elements
    /// and not rows.
    pub fn all_to_all_uneven<I: Input, O>(
        &self,
        input: I,
        input_counts: &[usize],
        output: O,
        output_counts: &[usize],
    ) -> Pending<(I, O)>
    where
        O: Buffer<Element = I::Value>,
    {
        let call = collective(AllToAll, None, None, Pairwise(input_counts, output_counts));
        self.start(call, Buffers::pair(input, output))
    }

    /// Fills the root's `output` with every rank's `input`, in rank order, like `dist.gather`. All inputs must have the
    /// same length. The other ranks' `output` is not used, and may be empty.
    pub fn gather<I: Input, O>(&self, input: I, output: O, root: usize) -> Pending<(I, O)>
    where
        O: Buffer<Element = I::Value>,
    {
        self.start(collective(Gather, None, Some(root), Even), Buffers::pair(input, output))
    }

    /// Fills the root's `output` with every rank's `input`, in rank order, where that of rank `r` has `counts[r]`
    /// elements. All ranks must give the same `counts`. The other ranks' `output` may be empty.
    pub fn gather_uneven<I: Input, O>(
        &self,
        input: I,
        output: O,
        counts: &[usize],
        root: usize,
    ) -> Pending<(I, O)>
    where
        O: Buffer<Element = I::Value>,
    {
        let call = collective(Gather, None, Some(root), Uneven(counts));
        self.start(call, Buffers::pair(input, output))
    }

    /// Divides the root's `input` into an equal part for each rank, and fills `output` with this rank's part, like
    /// `dist.scatter`. The other ranks' `input` is not used, and may be empty.
    pub fn scatter<I: Input, O>(&self, input: I, output: O, root: usize) -> Pending<(I, O)>
    where
        O: Buffer<Element = I::Value>,
    {
        self.start(collective(Scatter, None, Some(root), Even), Buffers::pair(input, output))
    }

    /// Divides the root's `input` by `counts`, and fills the `output` of rank `r` with its `counts[r]` elements. All
    /// ranks must give the same `counts`. The other ranks' `input` may be empty.
    pub fn scatter_uneven<I: Input, O>(
        &self,
        input: I,
        output: O,
        counts: &[usize],
        root: usize,
    ) -> Pending<(I, O)>
    where
        O: Buffer<Element = I::Value>,
    {
        let call = collective(Scatter, None, Some(root), Uneven(counts));
        self.start(call, Buffers::pair(input, output))
    }

    /// Finishes once every rank of the group has called it, like `dist.barrier`. If it times out, the error names the
    /// ranks that did not call it.
    #[doc(alias = "monitored_barrier")]
    pub fn barrier(&self) -> Pending<()> {
        self.start(collective(Barrier, None, None, Even), Buffers::none())
    }

    /// Sends `buffer` to `peer`, like `dist.isend`. It finishes only once the peer has called the matching
    /// [`receive`](Self::receive), so two ranks that send to each other must not both wait for the send first.
    ///
    /// Messages with the same peer and tag arrive in order. They are not ordered with other tags or with collectives.
    #[doc(alias = "isend")]
    pub fn send<B: Input>(&self, buffer: B, peer: usize, tag: u64) -> Pending<B> {
        self.start(Call::Tagged(Direction::Send, peer, tag), Buffers::input(buffer))
    }

    /// Fills `buffer` with the next message from `peer` that has this `tag`, like `dist.irecv`. The call fails unless
    /// the message has the buffer's element type and length.
    #[doc(alias = "irecv")]
    #[doc(alias = "recv")]
    pub fn receive<B: Buffer>(&self, buffer: B, peer: usize, tag: u64) -> Pending<B> {
        self.start(Call::Tagged(Direction::Receive, peer, tag), Buffers::in_place(buffer))
    }
}
