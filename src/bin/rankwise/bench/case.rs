//! Each collective's buffers, its call, and what it should give.

use std::mem::take;

use rankwise::{Element, Group, OwnedSlice, ReduceOp, Session, bf16, f16};
use serde::Serialize;

use super::{Buffers, Caller};

const ROOT: usize = 0;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Op {
    #[value(alias = "all_reduce", alias = "allreduce")]
    AllReduce,
    Reduce,
    Broadcast,
    #[value(alias = "all_gather", alias = "allgather")]
    AllGather,
    #[value(alias = "reduce_scatter")]
    ReduceScatter,
    #[value(alias = "all_to_all", alias = "alltoall")]
    AllToAll,
    Gather,
    Scatter,
    Barrier,
    /// Each rank sends to the next and receives from the one before
    #[value(alias = "send_receive", alias = "sendrecv")]
    SendReceive,
}

impl Op {
    fn is_in_place(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::Broadcast | Self::Barrier)
    }

    /// At most how many buffers of the given size a rank holds.
    pub(super) fn buffers(self) -> usize {
        if self.is_in_place() { 1 } else { 2 }
    }

    /// Bus bandwidth over algorithm bandwidth, as nccl-tests defines it.
    pub(super) fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::AllReduce => 2.0 * others,
            Self::Reduce | Self::Broadcast | Self::SendReceive | Self::Barrier => 1.0,
            _ => others,
        }
    }
}

/// An element type that small whole numbers convert to. Converting a sum gives what summing the
/// converted numbers does.
pub(super) trait Sample: Element + PartialEq {
    fn of(number: usize) -> Self;
}

macro_rules! samples {
    (|$number:ident| $($($type:ty),* => $value:expr;)*) => {$($(
        impl Sample for $type {
            fn of($number: usize) -> Self {
                $value
            }
        }
    )*)*};
}

samples! { |number|
    f32, f64, i8, u8, i16, u16, i32, u32, i64, u64 => number as Self;
    f16, bf16 => Self::from_f32(number as f32);
    bool => number != 0;
}

/// Element `index` of the input of `rank`.
fn number(rank: usize, index: usize) -> usize {
    (index + 7 * rank) % 61
}

pub(super) struct Case<'a, T> {
    world: &'a Group,
    op: Op,
    /// Empty for a call that works in place.
    input: OwnedSlice<T>,
    output: OwnedSlice<T>,
    /// The length of one rank's part.
    part: usize,
}

impl<'a, T: Sample> Case<'a, T> {
    pub(super) fn new(
        session: &'a Session,
        op: Op,
        bytes: usize,
        buffers: Buffers,
    ) -> rankwise::Result<Self> {
        let world = session.world();
        let parts = if op.is_in_place() || op == Op::SendReceive { 1 } else { world.size() };
        let part = (bytes / size_of::<T>() / parts).max(usize::from(bytes > 0));
        let (input, output) = match op {
            _ if op.is_in_place() => (0, part),
            Op::AllGather | Op::Gather => (part, part * parts),
            Op::ReduceScatter | Op::Scatter => (part * parts, part),
            _ => (part * parts, part * parts),
        };
        let zeros = |len| match buffers {
            Buffers::Heap => Ok(vec![T::of(0); len].into()),
            Buffers::Shared => session.shared_buffer(len),
        };
        Ok(Self { world, op, input: zeros(input)?, output: zeros(output)?, part })
    }

    pub(super) fn bytes(&self) -> usize {
        self.input.len().max(self.output.len()) * size_of::<T>()
    }

    pub(super) fn fill(&mut self) {
        let rank = self.world.rank();
        if !self.op.is_in_place() {
            self.output.fill(T::of(0));
        }
        let source = if self.op.is_in_place() { &mut self.output } else { &mut self.input };
        source
            .iter_mut()
            .enumerate()
            .for_each(|(index, value)| *value = T::of(number(rank, index)));
    }

    fn call_blocking(&mut self) -> rankwise::Result<()> {
        let (previous, Self { world, op, input, output, .. }) = (self.previous(), self);
        let calls = world.blocking();
        match op {
            Op::AllReduce => calls.all_reduce(output, ReduceOp::Sum),
            Op::Reduce => calls.reduce(output, ReduceOp::Sum, ROOT),
            Op::Broadcast => calls.broadcast(output, ROOT),
            Op::AllGather => calls.all_gather(input, output),
            Op::ReduceScatter => calls.reduce_scatter(input, output, ReduceOp::Sum),
            Op::AllToAll => calls.all_to_all(input, output),
            Op::Gather => calls.gather(input, output, ROOT),
            Op::Scatter => calls.scatter(input, output, ROOT),
            Op::Barrier => calls.barrier(),
            Op::SendReceive => {
                let receive = world.receive(take(output), previous, 0);
                calls.send(input, (world.rank() + 1) % world.size(), 0)?;
                receive.wait().map(|received| *output = received)
            }
        }
    }

    pub(super) async fn call(&mut self, caller: Caller) -> rankwise::Result<()> {
        if caller == Caller::Thread {
            return self.call_blocking();
        }
        let (world, input, output) = (self.world, take(&mut self.input), take(&mut self.output));
        (self.input, self.output) = match self.op {
            Op::AllReduce => (input, world.all_reduce(output, ReduceOp::Sum).await?),
            Op::Reduce => (input, world.reduce(output, ReduceOp::Sum, ROOT).await?),
            Op::Broadcast => (input, world.broadcast(output, ROOT).await?),
            Op::AllGather => world.all_gather(input, output).await?,
            Op::ReduceScatter => world.reduce_scatter(input, output, ReduceOp::Sum).await?,
            Op::AllToAll => world.all_to_all(input, output).await?,
            Op::Gather => world.gather(input, output, ROOT).await?,
            Op::Scatter => world.scatter(input, output, ROOT).await?,
            Op::Barrier => world.barrier().await.map(|()| (input, output))?,
            Op::SendReceive => {
                let receive = world.receive(output, self.previous(), 0);
                let send = world.send(input, (world.rank() + 1) % world.size(), 0);
                (send.await?, receive.await?)
            }
        };
        Ok(())
    }

    fn previous(&self) -> usize {
        (self.world.rank() + self.world.size() - 1) % self.world.size()
    }

    /// How many elements of the output are wrong, after one call on filled buffers.
    pub(super) fn wrong(&self) -> u64 {
        let (rank, part) = (self.world.rank(), self.part);
        let sum = |index| (0..self.world.size()).map(|rank| number(rank, index)).sum();
        let expected = |index: usize| match self.op {
            Op::Reduce if rank != ROOT => number(rank, index),
            Op::Gather if rank != ROOT => 0,
            Op::AllReduce | Op::Reduce | Op::Barrier => sum(index),
            Op::Broadcast => number(ROOT, index),
            Op::AllGather | Op::Gather => number(index / part, index % part),
            Op::ReduceScatter => sum(rank * part + index),
            Op::AllToAll => number(index / part, rank * part + index % part),
            Op::Scatter => number(ROOT, rank * part + index),
            Op::SendReceive => number(self.previous(), index),
        };
        let values = self.output.iter().enumerate();
        values.filter(|&(index, &value)| value != T::of(expected(index))).count() as u64
    }
}
