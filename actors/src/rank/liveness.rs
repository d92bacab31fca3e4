//! The failure detector: which ranks to ping, and which have fallen silent. It does no I/O.
//!
//! Each rank watches the next one, and those that it is waiting for. So a job's heartbeats grow
//! with its ranks and not with their pairs.

use std::collections::{BTreeMap, BTreeSet};

/// A heartbeat time-out has this many ticks.
pub(super) const TICKS: u32 = 10;
/// A rank is silent after this many unanswered pings, which leaves a tick to spread the news.
/// Ticks are counted instead of time, so a rank that was itself stopped accuses nobody on waking.
const UNANSWERED: u32 = TICKS - 2;

#[derive(Default)]
pub(super) struct Liveness {
    rank: usize,
    /// How many ranks have been given out.
    pub(super) world_size: usize,
    /// Those that a change of membership has left behind. They are neither watched nor believed.
    pub(super) former: BTreeSet<usize>,
    unanswered: BTreeMap<usize, u32>,
    /// The ranks that are gone or silent, as far as this one knows.
    pub(super) lost: BTreeSet<usize>,
    /// Those that were ever silent. What they say of others may be from when they were cut off.
    pub(super) discredited: BTreeSet<usize>,
    /// Those that have pinged this rank, and are owed its goodbye.
    pub(super) watchers: BTreeSet<usize>,
    /// Those that have answered a ping and not said goodbye, so that their end would be a death.
    pub(super) owe_goodbye: BTreeSet<usize>,
    /// The accusers and numbers of the reports that this rank has made or heard.
    pub(super) accusations: BTreeSet<(usize, usize)>,
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct Tick {
    pub(super) pinged: Vec<usize>,
    pub(super) silent: Vec<usize>,
}

impl Liveness {
    pub(super) fn new(rank: usize, world_size: usize) -> Self {
        Self { rank, world_size, ..Self::default() }
    }

    /// The rank whose silence this one reports to all.
    pub(super) fn successor(&self) -> Option<usize> {
        let mut others = (self.rank + 1..self.world_size).chain(0..self.rank);
        others.find(|rank| !self.lost.contains(rank) && !self.former.contains(rank))
    }

    pub(super) fn members(&self) -> Vec<usize> {
        (0..self.world_size).filter(|rank| !self.former.contains(rank)).collect()
    }

    pub(super) fn set_members(&mut self, members: &[usize], world_size: usize) {
        self.world_size = world_size;
        self.former = &BTreeSet::from_iter(0..world_size) - &members.iter().copied().collect();
    }

    pub(super) fn heard_from(&mut self, peer: usize) {
        self.unanswered.remove(&peer);
    }

    pub(super) fn tick(&mut self, mut watched: BTreeSet<usize>) -> Tick {
        watched.extend(self.successor());
        watched.remove(&self.rank);
        let (before, mut tick) = (std::mem::take(&mut self.unanswered), Tick::default());
        for peer in watched {
            match before.get(&peer).copied().unwrap_or(0) {
                UNANSWERED => tick.silent.push(peer),
                count => {
                    self.unanswered.insert(peer, count + 1);
                    tick.pinged.push(peer);
                }
            }
        }
        tick
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_idle_rank_pings_one_peer_and_moves_on_when_that_is_lost() {
        let mut liveness = Liveness::new(999, 1000);
        for _ in 0..3 * TICKS {
            liveness.heard_from(0);
            assert_eq!(liveness.tick(BTreeSet::new()), Tick { pinged: vec![0], silent: vec![] });
        }
        liveness.heard_from(0);
        let silent_at = (1..=TICKS).find(|_| liveness.tick(BTreeSet::new()).silent == [0]);
        assert_eq!(silent_at, Some(TICKS - 1));
        liveness.lost.insert(0);
        assert_eq!(liveness.tick([7].into()).pinged, [1, 7]);
    }
}
