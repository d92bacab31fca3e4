//! The all-reduce algorithms. All but the ring evaluate the same reduction tree.

use super::reduction::Slices;
use super::{DIRECT_RANKS, Schedule, Shape, Source};
use crate::kernel::Stage;

impl Schedule {
    pub(super) fn all_reduce(&mut self, shape: &Shape<'_>, segment: usize) {
        if shape.ranks == 1 {
            return;
        }
        if !shape.ring && shape.ranks <= DIRECT_RANKS && shape.is_small() {
            return self.exchange(shape);
        }
        if !shape.ring && shape.reduces_by_doubling(shape.buffer()) {
            return self.reduce_by_doubling(shape, shape.buffer(), 0, shape.buffer());
        }
        // Partial results that are wider than their elements would cost more bytes or a rounding.
        let partials_travel = shape.accumulator_size == shape.element_size;
        if partials_travel && !shape.ring && shape.block > 1 {
            return self.all_reduce_by_hosts(shape, segment);
        }
        self.segments = shape.least_segments();
        let slices = shape.slices(self.segments, segment);
        let slice_of = |rank| slices.of(rank);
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
