//! The all-reduce algorithms. All but the ring evaluate the same reduction tree.

use std::ops::Range;

use super::agreement::doublings;
use super::reduction::Slices;
use super::{DIRECT_RANKS, Place, Schedule, Shape, Source, Span};
use crate::kernel::Stage;

impl Schedule {
    pub(super) fn all_reduce(&mut self, shape: &Shape<'_>, segment: usize) {
        if shape.ranks == 1 {
            return;
        }
        if !shape.ring && shape.ranks <= DIRECT_RANKS && shape.is_small() {
            return self.exchange(shape);
        }
        let partial_bytes = shape.len.saturating_mul(shape.accumulator_size);
        if !shape.ring && shape.ranks > DIRECT_RANKS && partial_bytes <= shape.tuning.small_bytes {
            return self.recursive_doubling(shape);
        }
        let slices = self.slices(shape, segment);
        let slice_of = |rank| slices.of(rank);
        // Partial results that are wider than their elements would cost more bytes or a rounding.
        let partials_travel = shape.accumulator_size == shape.element_size;
        if partials_travel && !shape.ring && shape.block > 1 {
            return self.all_reduce_by_hosts(shape, slices);
        }
        if partials_travel && shape.ring {
            self.reduce_around_ring(shape, slices);
        } else {
            self.reduce_slices(shape, slice_of, slices.of(shape.rank));
        }
        self.share_parts(shape, slice_of, slices.of(shape.rank));
    }

    /// One round: every rank sends its whole buffer to all, and reduces all of them.
    fn exchange(&mut self, shape: &Shape<'_>) {
        let buffer = shape.buffer();
        self.reduce_slices(shape, |_| buffer, buffer);
    }

    /// Joins aligned blocks of 1, 2, 4, ... ranks. Where the right block is short, each of its
    /// ranks serves a few of the left block, and those pass the result on to the rest.
    fn recursive_doubling(&mut self, shape: &Shape<'_>) {
        let (rank, buffer) = (shape.rank, shape.buffer());
        let partial = Span::new(Place::Scratch, 0, shape.len * shape.accumulator_size);
        self.scratch_bytes = partial.len;
        self.round().fold(Stage::Widen, partial, [Source::Local(buffer)]);
        for width in doublings(shape.ranks) {
            let left = rank / (2 * width) * (2 * width);
            let right = left + width;
            let right_width = width.min(shape.ranks.saturating_sub(right));
            let served = width.min(right_width * DIRECT_RANKS);
            if rank >= right {
                let round = self.round();
                for peer in (rank - width..left + served).step_by(right_width) {
                    round.send(peer, partial);
                }
                let operands = [Source::Peer(rank - width), Source::Local(partial)];
                round.fold(Stage::Partial, partial, operands);
            } else if right_width > 0 {
                if rank - left < served {
                    let (round, peer) = (self.round(), right + (rank - left) % right_width);
                    if rank - left < right_width {
                        round.send(peer, partial);
                    }
                    let operands = [Source::Local(partial), Source::Peer(peer)];
                    round.fold(Stage::Partial, partial, operands);
                }
                self.spread(rank, left..right, served, partial);
            }
        }
        self.round().fold(Stage::Finish, buffer, [Source::Local(partial)]);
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

    /// Each slice starts at the rank after its owner, and gains one rank's values with each hop.
    fn reduce_around_ring(&mut self, &Shape { rank, ranks, .. }: &Shape<'_>, slices: Slices) {
        let behind = |hops: usize| (rank + ranks - hops) % ranks;
        for hop in 1..ranks {
            let target = slices.of(behind(hop + 1));
            let stage = if hop + 1 == ranks { Stage::Whole } else { Stage::Partial };
            let operands = [Source::Peer(behind(1)), Source::Local(target)];
            let round = self.round().send((rank + 1) % ranks, slices.of(behind(hop)));
            round.fold(stage, target, operands);
        }
    }
}
