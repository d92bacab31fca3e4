//! Which rank of a group holds which shards, and how each gets those that it lacks.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use rankwise_engine::error;

use crate::group::agreement::all_gather_in_time;
use crate::params::{Extent, Shard};
use crate::{Group, Result};

struct Entry {
    rank: usize,
    /// Its place among that rank's shards.
    place: usize,
    extent: Extent,
    updates: u64,
}

/// All ranks' shards, by the name of their variable.
pub(crate) struct Inventory(BTreeMap<String, Vec<Entry>>);

/// A range of the shard at this rank and place.
type Source = (usize, usize, Range<usize>);

fn missing(Extent { step, optimizer, variable, .. }: &Extent, range: Range<usize>) -> crate::Error {
    let slice = variable.slice().map(|it| format!(" (the slice {:?})", it.range()));
    error::regroup(format!(
        "no rank has the values {range:?} of {:?}{} after step {step}, with the shape {:?} and the optimizer {}",
        variable.name,
        slice.unwrap_or_default(),
        variable.whole_shape(),
        optimizer.0
    ))
}

impl Inventory {
    /// This is a collective, and it blocks.
    pub(crate) fn gather(group: &Group, own: &[Shard]) -> Result<Self> {
        let own = Vec::from_iter(own.iter().map(|it| (it.extent.clone(), it.updates)));
        let mut entries = BTreeMap::<_, Vec<_>>::new();
        let all =
            all_gather_in_time::<Vec<(Extent, u64)>>(group, "their shards are listed", Ok(own))?;
        for (rank, shards) in all.into_iter().enumerate() {
            for (place, (extent, updates)) in shards.into_iter().enumerate() {
                let of_variable = entries.entry(extent.variable.name.clone()).or_default();
                of_variable.push(Entry { rank, place, extent, updates });
            }
        }
        entries.values_mut().for_each(|all| all.sort_by_key(|it| it.extent.range.start));
        Ok(Self(entries))
    }

    pub(super) fn latest_step(&self) -> Option<u64> {
        self.0.values().flatten().map(|it| it.extent.step).max()
    }

    /// The entries of the same values, in the order of their starts.
    fn like<'a>(&'a self, wanted: &'a Extent) -> impl Iterator<Item = &'a Entry> {
        let named = self.0.get(&wanted.variable.name).into_iter().flatten();
        named.filter(|it| it.extent.is_like(wanted))
    }

    /// Names the first part of `wanted` that no rank has.
    pub(crate) fn check(&self, wanted: &Extent) -> Result<()> {
        let (mut reached, mut next) = (wanted.range.start, wanted.range.end);
        for Entry { extent: Extent { range, .. }, .. } in self.like(wanted) {
            if range.start > reached {
                next = next.min(range.start);
                break;
            }
            reached = reached.max(range.end);
        }
        if reached < wanted.range.end { Err(missing(wanted, reached..next)) } else { Ok(()) }
    }

    /// What `rank` must fetch so that two of the ranks that stay have each shard of those that are leaving. One of
    /// them may be lost before the next group has new backups.
    pub(super) fn taken_over(&self, rank: usize, is_leaving: &[bool]) -> Vec<Extent> {
        let (mut own, mut turn) = (Vec::new(), 0);
        for entries in self.0.values() {
            let mut seen = Vec::new();
            for Entry { extent, .. } in entries.iter().filter(|it| is_leaving[it.rank]) {
                if seen.contains(&extent) {
                    continue;
                }
                seen.push(extent);
                let equals = self.like(extent).filter(|it| it.extent.range == extent.range);
                let holders =
                    BTreeSet::from_iter(equals.map(|it| it.rank).filter(|&it| !is_leaving[it]));
                let others =
                    (0..is_leaving.len()).filter(|it| !is_leaving[*it] && !holders.contains(it));
                let others = Vec::from_iter(others);
                for _ in 0..2_usize.saturating_sub(holders.len()).min(others.len()) {
                    own.extend((others[turn % others.len()] == rank).then(|| extent.clone()));
                    turn += 1;
                }
            }
        }
        own
    }

    /// A rank takes what it has itself. `turn` spreads the rest over those who have it.
    fn sources(&self, wanted: &Extent, rank: usize, turn: usize) -> Result<Vec<Source>> {
        self.check(wanted)?;
        let Range { mut start, end } = wanted.range;
        let overlaps = |it: &&Entry| it.extent.range.start < end && start < it.extent.range.end;
        let (entries, mut sources) =
            (Vec::from_iter(self.like(wanted).filter(overlaps)), Vec::new());
        while start < end {
            let holders =
                Vec::from_iter(entries.iter().filter(|it| it.extent.range.contains(&start)));
            let own = holders.iter().find(|it| it.rank == rank);
            let holder = own.or(holders.get(turn % holders.len().max(1)));
            let holder = holder.ok_or_else(|| missing(wanted, start..end))?;
            let own_starts = entries.iter().filter(|it| it.rank == rank && own.is_none());
            let own_starts = own_starts.map(|it| it.extent.range.start).filter(|&it| it > start);
            let until = own_starts.fold(end.min(holder.extent.range.end), usize::min);
            sources.push((holder.rank, holder.place, start..until));
            start = until;
        }
        Ok(sources)
    }

    /// Adds to `shards`, of which this is the inventory, each of `wanted` that they lack. It gives the place
    /// of each among them, and none twice. This is a collective, and once it ends all ranks have theirs.
    pub(crate) fn fetch(
        &self,
        group: &Group,
        shards: &mut Vec<Shard>,
        wanted: &[Extent],
    ) -> Result<Vec<usize>> {
        let (rank, mut is_claimed) = (group.rank(), vec![false; shards.len()]);
        let mut claim = |extent: &Extent| {
            let is_it = |it: &&Entry| it.rank == rank && it.extent.range == extent.range;
            let mut places = self.like(extent).filter(is_it).map(|it| it.place);
            places.find(|&place| !std::mem::replace(&mut is_claimed[place], true))
        };
        let mut places = Vec::from_iter(wanted.iter().map(&mut claim));
        let requests = wanted.iter().zip(&places).enumerate().map(|(turn, (extent, place))| {
            if place.is_some() { Ok(Vec::new()) } else { self.sources(extent, rank, rank + turn) }
        });
        let requests = requests.collect::<Result<Vec<_>>>();
        let requests =
            all_gather_in_time::<Vec<Vec<Source>>>(group, "they lack some shards", requests)?;

        // All ranks go through the transfers in one order, so the first that is open can always end.
        let links = group.between_hosts();
        for turn in 0..requests.iter().map(Vec::len).max().unwrap_or(0) {
            for (receiver, sources) in requests.iter().enumerate() {
                let Some(sources) = sources.get(turn) else { continue };
                if receiver != rank {
                    send(&links, shards, sources, receiver)?;
                } else if places[turn].is_none() {
                    places[turn] = Some(shards.len());
                    shards.push(self.assemble(&links, shards, sources, &wanted[turn])?);
                }
            }
        }
        links.named("the shards have moved").blocking().barrier()?;
        Ok(places.into_iter().flatten().collect())
    }

    fn assemble(
        &self,
        group: &Group,
        shards: &[Shard],
        sources: &[Source],
        wanted: &Extent,
    ) -> Result<Shard> {
        let updates = self.like(wanted).map(|it| it.updates).max().unwrap_or(0);
        let mut shard = Shard::zeros(wanted.clone(), updates);
        for (holder, place, range) in sources {
            let mut arrays = shard.arrays_mut(range);
            if *holder == group.rank() {
                arrays
                    .zip(shards[*place].arrays(range))
                    .for_each(|(to, it)| to.copy_from_slice(it));
            } else {
                arrays.try_for_each(|to| group.blocking().receive(to, *holder, 0))?;
            }
        }
        Ok(shard)
    }
}

/// Sends those of the `sources` that this rank has.
fn send(group: &Group, shards: &[Shard], sources: &[Source], receiver: usize) -> Result<()> {
    let own = sources.iter().filter(|(holder, ..)| *holder == group.rank());
    let mut arrays = own.flat_map(|(_, place, range)| shards[*place].arrays(range));
    arrays.try_for_each(|values| group.blocking().send(values, receiver, 0))
}
