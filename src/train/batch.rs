//! This rank's rows of a global batch, and what it must know of the other ranks' rows.

use super::data::{Data, Drawn};
use super::{Result, Row, Setup};
use crate::Axis;

/// Of one rank's rows, or of all.
#[derive(Clone, Copy, Default)]
pub(super) struct Counts {
    pub(super) tokens: u64,
    pub(super) predicted: u64,
    pub(super) cut_rows: u64,
    /// The rows that predict a token, on the rank that has the most.
    pub(super) most_rows: u64,
}

impl Counts {
    fn of(rows: &[Row]) -> Self {
        let sum = |count: fn(&Row) -> usize| rows.iter().map(count).sum::<usize>() as u64;
        Self {
            tokens: sum(|row| row.tokens.len()),
            predicted: sum(Row::predicted),
            cut_rows: sum(|row| row.is_cut.into()),
            most_rows: sum(|row| (row.predicted() > 0).into()),
        }
    }

    fn with(self, other: Self) -> Self {
        Self {
            tokens: self.tokens + other.tokens,
            predicted: self.predicted + other.predicted,
            cut_rows: self.cut_rows + other.cut_rows,
            most_rows: self.most_rows.max(other.most_rows),
        }
    }
}

pub(super) struct Batch {
    /// This rank's micro-batches, with only the rows that predict a token.
    pub(super) own: Vec<Vec<Row>>,
    /// The most that any rank has.
    pub(super) most_passes: usize,
    pub(super) global: Counts,
}

impl Batch {
    /// Ranks in lockstep tokenize only their own rows, and gather the counts. Others cannot wait for that.
    pub(super) fn read(
        setup: &Setup,
        data: &Data,
        drawn: &[Drawn],
        is_lockstep: bool,
    ) -> Result<Self> {
        let (group, world) = (setup.mesh.data(), &setup.world);
        let (train, source) = (&setup.config.train, &setup.inputs.source);
        let at_once = setup.config.rows_at_once(group.size());
        let rows_of = |rank: usize| {
            if train.reproducible {
                // Micro-batches are dealt out in turn, so that each round of passes has consecutive ones.
                let own = drawn.chunks(at_once).skip(rank).step_by(group.size());
                return data.rows(&Vec::from_iter(own.flatten().cloned()), source);
            }
            // Rounded up, so that rank 0, which reports, has a loss of its own if it waits for no other's.
            let [start, end] =
                [rank, rank + 1].map(|edge| (edge * drawn.len()).div_ceil(group.size()));
            data.rows(&drawn[start..end], source)
        };
        let mut own = rows_of(group.rank())?;
        let mut global = Counts::of(&own);
        if is_lockstep && group.size() > 1 && data.has_rows_to_tokenize() {
            // Ranks along the other axes have the same rows.
            let others =
                [Axis::Tensor, Axis::Context, Axis::Pipeline].map(|it| setup.mesh.rank(it));
            let Counts { tokens, predicted, cut_rows, most_rows } =
                if others == [0; 3] { global } else { Counts::default() };
            let mut all = vec![[0; 4]; world.size()];
            let named = world.named("a batch is tokenized");
            named
                .blocking()
                .all_gather(&[tokens, predicted, cut_rows, most_rows], all.as_flattened_mut())?;
            let counts = |[tokens, predicted, cut_rows, most_rows]: [u64; 4]| Counts {
                tokens,
                predicted,
                cut_rows,
                most_rows,
            };
            global = all.into_iter().map(counts).fold(Counts::default(), Counts::with);
        } else {
            for rank in (0..group.size()).filter(|&rank| rank != group.rank()) {
                global = global.with(Counts::of(&rows_of(rank)?));
            }
        }
        let has_loss = |row: &Row| row.predicted() > 0;
        let most_passes = if train.reproducible {
            drawn.len().div_ceil(at_once).div_ceil(group.size())
        } else {
            own.retain(has_loss);
            (global.most_rows as usize).div_ceil(at_once)
        };
        let (count, mut rows) = (own.len().div_ceil(at_once), own.into_iter());
        let own = (0..count).map(|_| rows.by_ref().take(at_once).filter(has_loss).collect());
        Ok(Self { own: own.collect(), most_passes, global })
    }
}
