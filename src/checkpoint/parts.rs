//! Which ranks have saved which ranges of a variable. Even shards take a few entries, however many ranks there are.

use serde::{Deserialize, Serialize};

use super::manifest::RangeRecord;
use crate::Slice;
use crate::mesh::Window;

/// Each distinct slice that a rank held of the variable.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Parts(Vec<Part>);

#[derive(Serialize, Deserialize)]
struct Part {
    /// `None` for the whole variable.
    slice: Option<Slice>,
    runs: Vec<Run>,
}

/// `count` ranks, `stride` apart, whose ranges are alike and follow each other.
#[derive(Serialize, Deserialize)]
struct Run {
    rank: usize,
    stride: usize,
    count: usize,
    first: RangeRecord,
}

impl Run {
    fn at(&self, index: usize) -> (usize, RangeRecord) {
        let start = self.first.start.saturating_add(self.first.len.saturating_mul(index));
        (
            self.rank.saturating_add(self.stride.saturating_mul(index)),
            RangeRecord { start, ..self.first },
        )
    }
}

impl Part {
    fn ranges(&self) -> impl Iterator<Item = (usize, RangeRecord)> {
        self.runs.iter().flat_map(|run| (0..run.count).map(|index| run.at(index)))
    }
}

impl Parts {
    /// Ranks are added in their order.
    pub(super) fn add(&mut self, rank: usize, slice: Option<Slice>, range: Option<RangeRecord>) {
        let place = self.0.iter().position(|part| part.slice == slice).unwrap_or_else(|| {
            self.0.push(Part { slice, runs: Vec::new() });
            self.0.len() - 1
        });
        let (runs, Some(range)) = (&mut self.0[place].runs, range) else { return };
        if let Some(run) = runs.last_mut() {
            if run.count == 1 {
                run.stride = rank - run.rank;
            }
            if run.at(run.count) == (rank, range) {
                run.count += 1;
                return;
            }
        }
        runs.push(Run { rank, stride: 1, count: 1, first: range });
    }

    /// Whether ranks of a job of this size have all of a variable of this shape.
    pub(super) fn make_up(&self, shape: &[usize], ranks: usize) -> bool {
        let is_complete = |part: &Part| {
            let follow = |end: usize, (rank, it): (usize, RangeRecord)| {
                end.checked_add(it.len).filter(|_| it.start == end && rank < ranks)
            };
            part.runs.iter().all(|run| run.count <= ranks)
                && part.ranges().try_fold(0, follow) == Some(Window::new(shape, part.slice).len())
        };
        Slice::make_up(&Vec::from_iter(self.0.iter().map(|part| part.slice)), shape)
            && self.0.iter().all(is_complete)
    }

    pub(super) fn has(&self, slice: Option<Slice>) -> bool {
        self.0.iter().any(|part| part.slice == slice)
    }

    /// Each rank that has saved a range, with its slice and that range.
    pub(super) fn saved(&self) -> impl Iterator<Item = (usize, Option<Slice>, RangeRecord)> {
        self.0.iter().flat_map(|part| part.ranges().map(|(rank, range)| (rank, part.slice, range)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shards_of_ten_thousand_ranks_take_three_runs_for_each_slice() {
        let shard = |rank: usize| {
            let [start, end] = [0, 1].map(|it| ((rank / 2 + it) * 3).min(14_000));
            let slice = Slice { axis: 0, start: rank % 2 * 14_000, len: 14_000 };
            (rank, Some(slice), RangeRecord { start, len: end - start, updates: 9 })
        };
        let mut parts = Parts::default();
        (0..10_000).map(shard).for_each(|(rank, slice, range)| parts.add(rank, slice, Some(range)));
        assert_eq!(Vec::from_iter(parts.0.iter().map(|part| part.runs.len())), [3, 3]);
        assert!(parts.saved().all(|saved| saved == shard(saved.0)));
        assert_eq!(parts.saved().count(), 10_000);
        assert!(parts.make_up(&[28_000], 10_000));
        assert!(!parts.make_up(&[28_001], 10_000) && !parts.make_up(&[28_000], 9_999));
    }
}
