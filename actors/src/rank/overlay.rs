//! Which ranks talk to each other in a large job, so that a rank's control links grow with log n.
//!
//! A rank's neighbours are those 1, 2, 4, ... places after it. News goes from neighbour to neighbour until all
//! have it, and so reaches each rank by several paths.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

/// Up to this many ranks, each talks to every other directly.
pub(crate) const DIRECT_UP_TO: usize = 32;

/// Those whom the rank at `place` among `members` gives news. They include the next that is not lost.
pub(super) fn neighbours(
    members: impl ExactSizeIterator<Item = usize> + Clone,
    place: usize,
    lost: &BTreeSet<usize>,
) -> BTreeSet<usize> {
    let count = members.len();
    let mut others = members.cycle().skip(place + 1).take(count - 1);
    if count <= DIRECT_UP_TO {
        return others.collect();
    }
    let by_distance = (1_usize..).zip(others.clone());
    let at_powers =
        by_distance.filter_map(|(distance, rank)| distance.is_power_of_two().then_some(rank));
    at_powers.chain(others.find(|rank| !lost.contains(rank))).collect()
}

/// Two ways to cover a distance in powers of two, which have few ranks in common.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Path {
    LongestHopFirst,
    ShortestHopFirst,
}

/// The next neighbour on `path` that is not lost and not past `recipient`, or else the recipient itself.
pub(super) fn next_hop(
    (rank, recipient): (usize, usize),
    path: Path,
    world_size: usize,
    lost: &BTreeSet<usize>,
) -> usize {
    let distance = (recipient + world_size - rank) % world_size;
    let all = (0..distance.checked_ilog2().map_or(0, |highest| highest + 1)).map(|bit| 1 << bit);
    let shortest = all.clone().filter(|hop| path == Path::ShortestHopFirst && distance & hop != 0);
    let mut hops = shortest.chain(all.rev()).map(|hop| (rank + hop) % world_size);
    hops.find(|hop| *hop == recipient || !lost.contains(hop)).unwrap_or(recipient)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn news_and_relays_get_past_a_lost_host_in_few_hops() {
        const RANKS: usize = 1000;
        let lost = BTreeSet::from_iter(8..24);
        let (mut reached, mut rounds) = (BTreeSet::from([7]), 0);
        while reached.len() < RANKS - lost.len() {
            for rank in reached.clone() {
                let told = neighbours(0..RANKS, rank, &lost);
                assert!(told.len() <= 11);
                reached.extend(told.difference(&lost));
            }
            rounds += 1;
            assert!(rounds <= 10);
        }
        for sender in (0..RANKS).filter(|rank| !lost.contains(rank)) {
            for path in [Path::LongestHopFirst, Path::ShortestHopFirst] {
                let next =
                    |&rank: &usize| (rank != 24).then(|| next_hop((rank, 24), path, RANKS, &lost));
                let ranks = Vec::from_iter(std::iter::successors(Some(sender), next));
                assert!(
                    ranks.len() <= 12 && ranks.iter().all(|it| !lost.contains(it)),
                    "{ranks:?}"
                );
            }
        }
    }
}
