//! An all-reduce that reduces within each host first, so that a host sends one buffer and not one
//! for each of its ranks.

use super::reduction::Slices;
use super::{Schedule, Shape, Source, Span};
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

impl Schedule {
    /// Each rank reduces one share within its block, and then one slice of that share among the
    /// ranks that have its place in the other blocks. The results go back the same way.
    pub(super) fn all_reduce_by_hosts(&mut self, shape: &Shape<'_>, slices: Slices) {
        let Shape { rank, ranks, block, .. } = *shape;
        let blocks = ranks / block;
        let share_of = |rank: usize| slices.run(rank % block * blocks, blocks);
        let slice_of = |rank: usize| slices.of(rank % block * blocks + rank / block);
        let near = Vec::from_iter((rank - rank % block..).take(block));
        let far = Vec::from_iter((rank % block..ranks).step_by(block));
        self.reduce_among(rank, &near, Stage::Partial, share_of);
        self.reduce_among(rank, &far, Stage::Whole, slice_of);
        self.share_among(rank, &far, slice_of);
        self.share_among(rank, &near, share_of);
    }

    fn reduce_among(
        &mut self,
        rank: usize,
        team: &[usize],
        stage: Stage,
        part_of: impl Fn(usize) -> Span,
    ) {
        let (round, own) = (self.round(), part_of(rank));
        for peer in others(rank, team) {
            round.send(peer, part_of(peer));
        }
        let source =
            |&member| if member == rank { Source::Local(own) } else { Source::Peer(member) };
        round.fold(stage, own, team.iter().map(source));
    }

    fn share_among(&mut self, rank: usize, team: &[usize], part_of: impl Fn(usize) -> Span) {
        let round = self.round();
        for peer in others(rank, team) {
            round.send(peer, part_of(rank)).receive(peer, part_of(peer));
        }
    }
}

/// Starting with the next one, so that ranks do not all begin with the same.
fn others(rank: usize, team: &[usize]) -> impl Iterator<Item = usize> {
    let (before, from_own) = team.split_at(team.partition_point(|&member| member < rank));
    from_own.iter().skip(1).chain(before).copied()
}
