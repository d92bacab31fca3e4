//! Collectives that only move bytes.

use super::agreement::doublings;
use super::{DIRECT_RANKS, Place, Schedule, Shape, Span};

impl Schedule {
    /// Gives every rank each rank's part. This rank's is read at `own`, and copied to its place
    /// unless it is there already.
    pub(super) fn share_parts(
        &mut self,
        shape: &Shape<'_>,
        part_of: impl Fn(usize) -> Span,
        own: Span,
    ) {
        let Shape { rank, ranks, .. } = *shape;
        let behind = |hops: usize| (rank + ranks - hops) % ranks;
        let round = self.round();
        round.copy = (own != part_of(rank)).then_some((own, part_of(rank)));
        if !shape.ring || ranks == 1 {
            for peer in shape.peers() {
                round.send(peer, own).receive(peer, part_of(peer));
            }
            return;
        }
        let (next, previous) = ((rank + 1) % ranks, behind(1));
        round.send(next, own).receive(previous, part_of(previous));
        for hop in 2..ranks {
            let (passed_on, arriving) = (part_of(behind(hop - 1)), part_of(behind(hop)));
            self.round().send(next, passed_on).receive(previous, arriving);
        }
    }

    pub(super) fn all_gather(&mut self, shape: &Shape<'_>) {
        // Doubling moves no more bytes than direct sends, but unequal blocks can take twice as long.
        let mean_part = shape.parts(Place::Output, 0..shape.ranks).len / shape.ranks;
        let suits = shape.ranks.is_power_of_two() || mean_part <= shape.tuning.small_bytes;
        if suits && !shape.ring && shape.ranks > DIRECT_RANKS {
            return self.gather_by_doubling(shape, Place::Output);
        }
        let own = Span::new(Place::Input, 0, shape.part(Place::Output, shape.rank).len);
        self.share_parts(shape, |rank| shape.part(Place::Output, rank), own);
    }

    pub(super) fn all_to_all(&mut self, shape: &Shape<'_>) {
        let round = self.round();
        let parts = |rank| (shape.part(Place::Input, rank), shape.part(Place::Output, rank));
        round.copy = Some(parts(shape.rank));
        for peer in shape.peers() {
            let (outgoing, incoming) = parts(peer);
            round.send(peer, outgoing).receive(peer, incoming);
        }
    }

    pub(super) fn broadcast(&mut self, shape: &Shape<'_>) {
        let Shape { rank, ranks, root, .. } = *shape;
        let buffer = shape.buffer();
        self.with_agreement(shape, |schedule| {
            if ranks > DIRECT_RANKS {
                return schedule.binomial_broadcast(shape, buffer);
            }
            let round = schedule.round();
            if rank == root {
                for peer in shape.peers() {
                    round.send(peer, buffer);
                }
            } else {
                round.receive(root, buffer);
            }
        });
    }

    /// With each round, twice as many ranks have the buffer.
    fn binomial_broadcast(&mut self, shape: &Shape<'_>, buffer: Span) {
        let Shape { rank, ranks, root, .. } = *shape;
        let from_root = (rank + ranks - root) % ranks;
        for holders in doublings(ranks) {
            if from_root < holders && from_root + holders < ranks {
                self.round().send((rank + holders) % ranks, buffer);
            } else if (holders..2 * holders).contains(&from_root) {
                self.round().receive((rank + ranks - holders) % ranks, buffer);
            }
        }
    }

    pub(super) fn gather(&mut self, shape: &Shape<'_>) {
        let bytes = shape.parts(Place::Output, 0..shape.ranks).len;
        if shape.moves_by_doubling(bytes) {
            let place = if shape.rank == shape.root { Place::Output } else { Place::Scratch };
            self.scratch_bytes = bytes;
            return self.gather_by_doubling(shape, place);
        }
        let part_of = |rank| shape.part(Place::Output, rank);
        let own = Span::new(Place::Input, 0, part_of(shape.rank).len);
        self.with_agreement(shape, |schedule| {
            let round = schedule.round();
            if shape.rank != shape.root {
                round.send(shape.root, own);
                return;
            }
            round.copy = Some((own, part_of(shape.rank)));
            for peer in shape.peers() {
                round.receive(peer, part_of(peer));
            }
        });
    }

    pub(super) fn scatter(&mut self, shape: &Shape<'_>) {
        let part_of = |rank| shape.part(Place::Input, rank);
        let own = Span::new(Place::Output, 0, part_of(shape.rank).len);
        let input = shape.parts(Place::Input, 0..shape.ranks);
        if shape.moves_by_doubling(input.len) {
            let place = if shape.rank == shape.root { Place::Input } else { Place::Scratch };
            self.scratch_bytes = input.len;
            return self.with_agreement(shape, |schedule| {
                schedule.binomial_broadcast(shape, Span { place, ..input });
                schedule.round().copy = Some((Span { place, ..part_of(shape.rank) }, own));
            });
        }
        self.with_agreement(shape, |schedule| {
            let round = schedule.round();
            if shape.rank != shape.root {
                round.receive(shape.root, own);
                return;
            }
            round.copy = Some((part_of(shape.rank), own));
            for peer in shape.peers() {
                round.send(peer, part_of(peer));
            }
        });
    }
}
