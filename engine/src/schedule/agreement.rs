//! Empty messages that make a rank hear from all ranks when its data does not.

use super::{DIRECT_RANKS, Schedule, Shape, Source, Span};

impl Schedule {
    /// Plans `body`, the whole of a schedule, so that it finishes only if all ranks run it.
    pub(super) fn with_agreement(&mut self, shape: &Shape<'_>, body: impl FnOnce(&mut Self)) {
        if shape.ranks > DIRECT_RANKS {
            self.disseminate(shape);
            return body(self);
        }
        body(self);
        if self.used == 0 {
            self.round();
        }
        // These travel beside the data, so they add no round trip.
        let first = &mut self.rounds[0];
        for peer in shape.peers() {
            if !first.sends.iter().any(|send| send.peer == peer) {
                first.send(peer, Span::EMPTY);
            }
            let stored = first.receives.iter().any(|receive| receive.peer == peer);
            if !stored && !first.operands.contains(&Source::Peer(peer)) {
                first.receive(peer, Span::EMPTY);
            }
        }
    }

    /// A dissemination barrier: after each round a rank has heard from twice as many.
    fn disseminate(&mut self, &Shape { rank, ranks, .. }: &Shape<'_>) {
        for distance in doublings(ranks) {
            self.round()
                .send((rank + distance) % ranks, Span::EMPTY)
                .receive((rank + ranks - distance) % ranks, Span::EMPTY);
        }
    }
}

/// The powers of two below `limit`.
pub(super) fn doublings(limit: usize) -> impl Iterator<Item = usize> {
    (0..usize::BITS).map(|bit| 1 << bit).take_while(move |&distance| distance < limit)
}
