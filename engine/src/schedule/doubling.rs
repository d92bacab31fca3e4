//! Recursive doubling, which joins aligned blocks of 1, 2, 4, ... ranks. A rank talks to about log n peers.

use std::ops::Range;

use super::agreement::doublings;
use super::{DIRECT_RANKS, Place, Round, Schedule, Shape, Source, Span};
use crate::kernel::Stage;

impl Shape<'_> {
    /// Whether a reduction of `values` is small, among so many ranks that it should go by doubling.
    pub(super) fn reduces_by_doubling(&self, values: Span) -> bool {
        let partial_bytes = (values.len / self.element_size).saturating_mul(self.accumulator_size);
        self.moves_by_doubling(partial_bytes)
    }

    /// Whether every rank can be given all `bytes` of a call, for the sake of fewer links.
    pub(super) fn moves_by_doubling(&self, bytes: usize) -> bool {
        self.ranks > DIRECT_RANKS && bytes <= self.tuning.small_bytes
    }
}

impl Schedule {
    /// Reduces all ranks' `values`, and stores as much as fits `result`, from byte `skipped` of them on.
    pub(super) fn reduce_by_doubling(
        &mut self,
        shape: &Shape<'_>,
        values: Span,
        skipped: usize,
        result: Span,
    ) {
        let widened = |bytes| bytes / shape.element_size * shape.accumulator_size;
        let partial = Span::new(Place::Scratch, 0, widened(values.len));
        self.scratch_bytes = partial.len;
        self.round().fold(Stage::Widen, partial, [Source::Local(values)]);
        let add = |round: &mut Round, peer, _| {
            let mut operands = [Source::Local(partial), Source::Peer(peer)];
            if peer < shape.rank {
                operands.reverse();
            }
            round.fold(Stage::Partial, partial, operands);
        };
        self.double(shape, |_| partial, add);
        let kept = Span::new(Place::Scratch, widened(skipped), widened(result.len));
        self.round().fold(Stage::Finish, result, [Source::Local(kept)]);
    }

    /// Collects every rank's input in `place`.
    pub(super) fn gather_by_doubling(&mut self, shape: &Shape<'_>, place: Place) {
        let own = shape.part(place, shape.rank);
        self.round().copy = Some((Span::new(Place::Input, 0, own.len), own));
        let store = |round: &mut Round, peer, span| {
            round.receive(peer, span);
        };
        self.double(shape, |ranks| shape.parts(place, ranks), store);
    }

    /// `held_by` says where a block keeps its values, and `take` plans how the other block's come in. Where the
    /// right block is short, each of its ranks serves a few of the left block, and those pass the values on.
    fn double(
        &mut self,
        &Shape { rank, ranks, .. }: &Shape<'_>,
        held_by: impl Fn(Range<usize>) -> Span,
        take: impl Fn(&mut Round, usize, Span),
    ) {
        for width in doublings(ranks) {
            let left = rank / (2 * width) * (2 * width);
            let right = left + width;
            let right_width = width.min(ranks.saturating_sub(right));
            if right_width == 0 {
                continue;
            }
            let served = width.min(right_width * DIRECT_RANKS);
            let (of_left, of_right) = (held_by(left..right), held_by(right..right + right_width));
            if rank >= right {
                let round = self.round();
                for peer in (rank - width..left + served).step_by(right_width) {
                    round.send(peer, of_right);
                }
                take(round, rank - width, of_left);
                continue;
            }
            if rank - left < served {
                let (round, peer) = (self.round(), right + (rank - left) % right_width);
                if rank - left < right_width {
                    round.send(peer, of_left);
                }
                take(round, peer, of_right);
            }
            self.spread(rank, left..right, served, of_right);
        }
    }

    /// Passes `span` from the first `holders` ranks of `block` to all of it, along a tree.
    fn spread(&mut self, rank: usize, block: Range<usize>, mut holders: usize, span: Span) {
        let place = rank - block.start;
        while holders < block.len() {
            let reached = block.len().min(holders * DIRECT_RANKS);
            if place < holders {
                let round = self.round();
                for peer in (rank + holders..block.start + reached).step_by(holders) {
                    round.send(peer, span);
                }
            } else if place < reached {
                self.round().receive(block.start + place % holders, span);
            }
            holders = reached;
        }
    }
}
