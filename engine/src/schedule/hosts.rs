//! An all-reduce that reduces within each host first, so that a host sends one buffer and not one
//! for each of its ranks.

use super::{Round, Schedule, Shape, Source, Span};
use crate::kernel::Stage;

/// The size of the blocks that a group falls into, each on one host, or 1 if there is only one host.
/// It is a power of two, so each block is a whole branch of the reduction tree.
pub fn host_block<H: PartialEq>(hosts: impl IntoIterator<Item = H>) -> usize {
    let hosts = Vec::from_iter(hosts);
    let runs = || hosts.chunk_by(H::eq).map(<[H]>::len);
    match runs().count() {
        0 | 1 => 1,
        _ => 1 << runs().fold(0, |all, len| all | len).trailing_zeros(),
    }
}

/// Only the first and the last segment's work within a host is not hidden, so a long call has at least this many.
const OVERLAPPED_SEGMENTS: usize = 8;
/// A shorter segment would hide less than its two waits for the wire cost.
const LEAST_SEGMENT_BYTES: usize = 16 << 20;

impl Schedule {
    /// Each rank reduces one share within its block, and then one slice of that share among the
    /// ranks that have its place in the other blocks. The results go back the same way, beside the
    /// next segment's reductions, so that each round works both within and between hosts.
    pub(super) fn all_reduce_by_hosts(&mut self, shape: &Shape<'_>, segment: usize) {
        let Shape { rank, ranks, block, .. } = *shape;
        let overlapped = OVERLAPPED_SEGMENTS.min(shape.buffer().len / LEAST_SEGMENT_BYTES);
        self.segments = shape.least_segments().max(overlapped);
        let (segments, blocks) = (self.segments, ranks / block);
        let shares = |segment| {
            let slices = shape.slices(segments, segment);
            move |rank: usize| slices.run(rank % block * blocks, blocks)
        };
        let slices = |segment| {
            let slices = shape.slices(segments, segment);
            move |rank: usize| slices.of(rank % block * blocks + rank / block)
        };
        let near = Vec::from_iter((rank - rank % block..).take(block));
        let far = Vec::from_iter((rank % block..ranks).step_by(block));

        let round = self.round();
        if let Some(previous) = segment.checked_sub(1) {
            round.share_among(rank, &far, slices(previous));
        }
        round.reduce_among(rank, &near, Stage::Partial, shares(segment));
        let round = self.round();
        round.reduce_among(rank, &far, Stage::Whole, slices(segment));
        if let Some(previous) = segment.checked_sub(1) {
            round.share_among(rank, &near, shares(previous));
        }
        if segment + 1 == segments {
            self.round().share_among(rank, &far, slices(segment));
            self.round().share_among(rank, &near, shares(segment));
        }
    }
}

impl Round {
    fn reduce_among(
        &mut self,
        rank: usize,
        team: &[usize],
        stage: Stage,
        part_of: impl Fn(usize) -> Span,
    ) {
        let own = part_of(rank);
        for peer in others(rank, team) {
            self.send(peer, part_of(peer));
        }
        let source =
            |&member| if member == rank { Source::Local(own) } else { Source::Peer(member) };
        self.fold(stage, own, team.iter().map(source));
    }

    fn share_among(&mut self, rank: usize, team: &[usize], part_of: impl Fn(usize) -> Span) {
        for peer in others(rank, team) {
            self.send(peer, part_of(rank)).receive(peer, part_of(peer));
        }
    }
}

/// Starting with the next one, so that ranks do not all begin with the same.
fn others(rank: usize, team: &[usize]) -> impl Iterator<Item = usize> {
    let (before, from_own) = team.split_at(team.partition_point(|&member| member < rank));
    from_own.iter().skip(1).chain(before).copied()
}
