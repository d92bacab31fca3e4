//! One step of the mix: a collective drawn from the seed, and the values that it must give.

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, try_join};
use rankwise::{CallKind, CollectiveCommunication, Group, Pending, ReduceOp, Result};
use rankwise_engine::sim::Random;

/// Above this many ranks, the calls in which every pair talks are left out. The simulator would
/// have to shake hands for each pair.
const ALL_PAIRS_UP_TO: usize = 64;
/// The elements of a buffer, enough to reach every algorithm.
const LONGEST: u64 = 40_000;
const LONGEST_FOR_MANY: u64 = 1000;
/// The first are those that need no pairs.
const KINDS: [CallKind; 11] = [
    CallKind::AllReduce,
    CallKind::AllReduce,
    CallKind::AllReduce,
    CallKind::Broadcast,
    CallKind::Barrier,
    CallKind::Gather,
    CallKind::Scatter,
    CallKind::Reduce,
    CallKind::AllGather,
    CallKind::ReduceScatter,
    CallKind::AllToAll,
];
const KINDS_FOR_MANY: usize = 7;

/// Whether a call gave the right values.
pub(super) type Verdict = LocalBoxFuture<'static, Result<bool>>;

#[derive(Clone, Copy)]
pub(super) struct Step {
    pub(super) kind: CallKind,
    /// Whether a send to the next rank and a receive from the last run beside it.
    pub(super) passes_on: bool,
    communication: Option<CollectiveCommunication>,
    op: ReduceOp,
    ranks: usize,
    root: usize,
    len: usize,
    salt: u64,
}

impl Step {
    pub(super) fn draw(random: &mut Random, ranks: usize) -> Self {
        let (kinds, longest) = match ranks {
            ..=ALL_PAIRS_UP_TO => (KINDS.len(), LONGEST),
            _ => (KINDS_FOR_MANY, LONGEST_FOR_MANY),
        };
        let is_ring = random.below(4) == 0 && ranks <= ALL_PAIRS_UP_TO;
        Self {
            kind: KINDS[random.index(kinds)],
            passes_on: random.below(4) == 0,
            communication: is_ring.then_some(CollectiveCommunication::RING),
            op: [ReduceOp::Sum, ReduceOp::Sum, ReduceOp::Max][random.index(3)],
            root: random.index(ranks),
            len: random.of_any_scale(1, longest) as usize,
            salt: random.word(),
            ranks,
        }
    }

    /// Whole numbers below 4096, whose sums are exact in any order.
    fn values(self, rank: usize, start: usize, len: usize) -> impl Iterator<Item = f32> {
        let first = Random::new(self.salt, rank as u64).word();
        (start..start + len)
            .map(move |index| (first.wrapping_mul(2 * index as u64 + 1) >> 52) as f32)
    }

    fn reduced(self, start: usize, len: usize) -> Vec<f32> {
        let mut all = vec![0.0; len];
        for rank in 0..self.ranks {
            for (total, value) in all.iter_mut().zip(self.values(rank, start, len)) {
                *total = if self.op == ReduceOp::Sum { *total + value } else { value.max(*total) };
            }
        }
        all
    }

    fn joined(self, start: usize, len: usize) -> Vec<f32> {
        (0..self.ranks).flat_map(|rank| self.values(rank, start, len)).collect()
    }

    /// Makes the collective.
    pub(super) fn call(self, group: &Group) -> Verdict {
        let Self { op, ranks, root, len, .. } = self;
        let group =
            self.communication.map_or_else(|| group.clone(), |c| group.with_communication(c));
        let (me, part) = (group.rank(), len.div_ceil(ranks));
        let of = |rank, start, len| Vec::from_iter(self.values(rank, start, len));
        let (own, blank) = (|len| of(me, 0, len), |len| vec![f32::NAN; len]);
        let at_root = if me == root { ranks * part } else { 0 };
        match self.kind {
            CallKind::AllReduce => in_place(group.all_reduce(own(len), op), self.reduced(0, len)),
            CallKind::Reduce => {
                let expected = if me == root { self.reduced(0, len) } else { own(len) };
                in_place(group.reduce(own(len), op, root), expected)
            }
            CallKind::Broadcast => in_place(group.broadcast(own(len), root), of(root, 0, len)),
            CallKind::AllGather => {
                paired(group.all_gather(own(part), blank(ranks * part)), self.joined(0, part))
            }
            CallKind::ReduceScatter => {
                let call = group.reduce_scatter(own(ranks * part), blank(part), op);
                paired(call, self.reduced(me * part, part))
            }
            CallKind::AllToAll => {
                let call = group.all_to_all(own(ranks * part), blank(ranks * part));
                paired(call, self.joined(me * part, part))
            }
            CallKind::Gather => {
                let expected = if me == root { self.joined(0, part) } else { Vec::new() };
                paired(group.gather(own(part), blank(at_root), root), expected)
            }
            CallKind::Scatter => {
                paired(group.scatter(own(at_root), blank(part), root), of(root, me * part, part))
            }
            _ => group.barrier().map(|outcome| outcome.map(|()| true)).boxed_local(),
        }
    }

    /// Makes the send and the receive.
    pub(super) fn pass_on(self, group: &Group) -> Verdict {
        let (me, Self { ranks, len, salt, .. }) = (group.rank(), self);
        let last = (me + ranks - 1) % ranks;
        let sent = group.send(Vec::from_iter(self.values(me, 0, len)), (me + 1) % ranks, salt);
        let expected = self.values(last, 0, len).collect();
        let received = in_place(group.receive(vec![f32::NAN; len], last, salt), expected);
        try_join(sent, received).map(|both| Ok(both?.1)).boxed_local()
    }
}

fn in_place(call: Pending<Vec<f32>>, expected: Vec<f32>) -> Verdict {
    call.map(move |output| Ok(has_bits(&output?, &expected))).boxed_local()
}

fn paired(call: Pending<(Vec<f32>, Vec<f32>)>, expected: Vec<f32>) -> Verdict {
    call.map(move |buffers| Ok(has_bits(&buffers?.1, &expected))).boxed_local()
}

fn has_bits(values: &[f32], expected: &[f32]) -> bool {
    bytemuck::cast_slice::<_, u32>(values) == bytemuck::cast_slice::<_, u32>(expected)
}
