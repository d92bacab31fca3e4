//! Reductions in which each rank reduces one slice of all ranks' raw values.

use super::{Place, Schedule, Shape, Span};

/// One segment of an in-place buffer, cut into a slice for each rank.
#[derive(Clone, Copy)]
pub(super) struct Slices {
    start: usize,
    end: usize,
    slice_bytes: usize,
}

impl Slices {
    /// The slice that `rank` reduces. The last ones may be short or empty.
    pub(super) fn of(self, rank: usize) -> Span {
        self.run(rank, 1)
    }

    /// `count` slices from number `first` on.
    pub(super) fn run(self, first: usize, count: usize) -> Span {
        let start = (self.start + first * self.slice_bytes).min(self.end);
        Span::new(Place::Output, start, (count * self.slice_bytes).min(self.end - start))
    }
}

impl Shape<'_> {
    /// Whether one rank can take everybody's whole buffer.
    pub(super) fn is_small(&self) -> bool {
        // Where elements must be widened, the arithmetic is worth dividing.
        let is_plain_pair = self.ranks == 2 && self.accumulator_size == self.element_size;
        let limit = if is_plain_pair { self.tuning.pair_bytes } else { self.tuning.small_bytes };
        self.buffer().len.saturating_mul(self.ranks - 1) <= limit
    }

    /// The fewest segments of the buffer whose slices are short enough.
    pub(super) fn least_segments(&self) -> usize {
        self.buffer().len.div_ceil(self.tuning.slice_bytes * self.ranks).max(1)
    }

    /// Cuts the buffer into `segments` of about equal size, and returns the slices of one.
    pub(super) fn slices(&self, segments: usize, segment: usize) -> Slices {
        const CACHE_LINE: usize = 64;
        let bytes = self.buffer().len;
        let slice_bytes = bytes.div_ceil(segments * self.ranks).next_multiple_of(CACHE_LINE);
        let start = (segment * slice_bytes * self.ranks).min(bytes);
        Slices { start, end: (start + slice_bytes * self.ranks).min(bytes), slice_bytes }
    }
}

impl Schedule {
    /// Sends each peer its slice, and reduces this rank's into `target`.
    pub(super) fn reduce_slices(
        &mut self,
        shape: &Shape<'_>,
        slice_of: impl Fn(usize) -> Span,
        target: Span,
    ) {
        let round = self.round();
        for peer in shape.peers() {
            round.send(peer, slice_of(peer));
        }
        round.fold_all(shape, target, slice_of(shape.rank));
    }

    pub(super) fn reduce_scatter(&mut self, shape: &Shape<'_>, segment: usize) {
        let part = |rank| shape.part(Place::Input, rank);
        let target = Span::new(Place::Output, 0, part(shape.rank).len);
        let input = shape.parts(Place::Input, 0..shape.ranks);
        if shape.reduces_by_doubling(input) {
            return self.reduce_by_doubling(shape, input, part(shape.rank).start, target);
        }
        let mut step = usize::MAX;
        if shape.tuning.segments_parts {
            step = shape.tuning.slice_bytes;
            let longest = (0..shape.ranks).map(|rank| part(rank).len).max().unwrap_or(0);
            self.segments = longest.div_ceil(step).max(1);
        }
        let cut = |span: Span| {
            let skipped = (segment * step).min(span.len);
            Span::new(span.place, span.start + skipped, step.min(span.len - skipped))
        };
        self.reduce_slices(shape, |rank| cut(part(rank)), cut(target));
    }

    pub(super) fn reduce(&mut self, shape: &Shape<'_>, segment: usize) {
        let (buffer, is_root) = (shape.buffer(), shape.rank == shape.root);
        if shape.reduces_by_doubling(buffer) {
            let result = if is_root { buffer } else { Span::EMPTY };
            return self.reduce_by_doubling(shape, buffer, 0, result);
        }
        if shape.ranks <= 2 || shape.is_small() {
            return self.with_agreement(shape, |schedule| {
                let round = schedule.round();
                if is_root {
                    round.fold_all(shape, buffer, buffer);
                } else {
                    round.send(shape.root, buffer);
                }
            });
        }
        self.segments = shape.least_segments();
        let slices = shape.slices(self.segments, segment);
        let own = slices.of(shape.rank);
        if is_root {
            self.reduce_slices(shape, |rank| slices.of(rank), own);
            let round = self.round();
            for peer in shape.peers() {
                round.receive(peer, slices.of(peer));
            }
        } else {
            // Only the root's buffer may change.
            let result = Span::new(Place::Scratch, 0, own.len);
            self.scratch_bytes = result.len;
            self.reduce_slices(shape, |rank| slices.of(rank), result);
            self.round().send(shape.root, result);
        }
    }
}
