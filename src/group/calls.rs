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
    /// Replaces `buffer` with the reduction of all ranks' buffers, element by element.
    pub fn all_reduce<B: Buffer>(&self, buffer: B, op: ReduceOp) -> Pending<B> {
        self.start(collective(AllReduce, Some(op), None, Even), Buffers::in_place(buffer))
    }

    /// All-reduces each buffer. Neighbours in the list are fused into packs of up to
    /// `collective.bytes_per_pack`, which changes the speed and not the bits.
    pub fn all_reduce_many<B: Buffer>(&self, buffers: Vec<B>, op: ReduceOp) -> Pending<Vec<B>> {
        let packs = List(self.config().bytes_per_pack);
        self.start(collective(AllReduce, Some(op), None, packs), Buffers::list(buffers))
    }

    /// Replaces the root's `buffer` with the reduction of all ranks' buffers, and leaves the
    /// others' as they are.
    pub fn reduce<B: Buffer>(&self, buffer: B, op: ReduceOp, root: usize) -> Pending<B> {
        self.start(collective(Reduce, Some(op), Some(root), Even), Buffers::in_place(buffer))
    }

    /// Replaces `buffer` with the root's.
    pub fn broadcast<B: Buffer>(&self, buffer: B, root: usize) -> Pending<B> {
        self.start(collective(Broadcast, None, Some(root), Even), Buffers::in_place(buffer))
    }

    /// Fills `output` with every rank's `input`, in rank order.
    pub fn all_gather<I: Input, O>(&self, input: I, output: O) -> Pending<(I, O)>
    where
        O: Buffer<Element = I::Value>,
    {
        self.start(collective(AllGather, None, None, Even), Buffers::pair(input, output))
    }

    /// An all-gather in which rank `r` has `counts[r]` elements.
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

    /// Reduces all ranks' `input`, which has a part for each rank, and fills `output` with this
    /// rank's part of the result.
    pub fn reduce_scatter<I: Input, O>(&self, input: I, output: O, op: ReduceOp) -> Pending<(I, O)>
    where
        O: Buffer<Element = I::Value>,
    {
        self.start(collective(ReduceScatter, Some(op), None, Even), Buffers::pair(input, output))
    }

    /// A reduce-scatter in which rank `r` gets `counts[r]` elements.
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

    /// Sends part `r` of `input` to rank `r`, and fills part `r` of `output` from rank `r`.
    pub fn all_to_all<I: Input, O>(&self, input: I, output: O) -> Pending<(I, O)>
    where
        O: Buffer<Element = I::Value>,
    {
        self.start(collective(AllToAll, None, None, Even), Buffers::pair(input, output))
    }

    /// An all-to-all that sends `input_counts[r]` elements to rank `r`, and receives
    /// `output_counts[r]` from it.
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

    /// Fills the root's `output` with every rank's `input`, in rank order. The other ranks'
    /// `output` is not used, and may be empty.
    pub fn gather<I: Input, O>(&self, input: I, output: O, root: usize) -> Pending<(I, O)>
    where
        O: Buffer<Element = I::Value>,
    {
        self.start(collective(Gather, None, Some(root), Even), Buffers::pair(input, output))
    }

    /// A gather in which rank `r` has `counts[r]` elements. All ranks give the counts.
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

    /// Fills `output` with this rank's part of the root's `input`. The other ranks' `input` is not
    /// used, and may be empty.
    pub fn scatter<I: Input, O>(&self, input: I, output: O, root: usize) -> Pending<(I, O)>
    where
        O: Buffer<Element = I::Value>,
    {
        self.start(collective(Scatter, None, Some(root), Even), Buffers::pair(input, output))
    }

    /// A scatter in which rank `r` gets `counts[r]` elements. All ranks give the counts.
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

    /// Ends once every rank has called it.
    pub fn barrier(&self) -> Pending<()> {
        self.start(collective(Barrier, None, None, Even), Buffers::none())
    }

    /// Sends `buffer` to `peer`. It ends only once the peer has called the matching
    /// [`receive`](Self::receive), so two ranks that send to each other must not both wait first.
    ///
    /// Messages with one peer and tag keep their order. They are apart from other tags and from the
    /// order of collectives.
    pub fn send<B: Input>(&self, buffer: B, peer: usize, tag: u64) -> Pending<B> {
        self.start(Call::Tagged(Direction::Send, peer, tag), Buffers::input(buffer))
    }

    /// Fills `buffer` with the next message from `peer` that has this tag. The message must have
    /// the buffer's type and length.
    pub fn receive<B: Buffer>(&self, buffer: B, peer: usize, tag: u64) -> Pending<B> {
        self.start(Call::Tagged(Direction::Receive, peer, tag), Buffers::in_place(buffer))
    }
}
