//! The heads of an attention layer, and how tensor-parallel ranks divide them.

use std::ops::Range;

use super::{Result, bail};
use crate::config::refuse;
use crate::mesh::share;

/// The number and size of an attention layer's heads. Under grouped-query attention, several query heads share one
/// key/value head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Heads {
    /// The number of query heads.
    pub queries: usize,
    /// The number of key heads, and of value heads.
    pub key_values: usize,
    /// The dimension of each head, often called `head_dim`.
    pub width: usize,
}

/// The attention heads that one tensor-parallel rank holds, as [`Heads::share`] returns them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HeadShare {
    /// The number and size of this rank's heads.
    pub heads: Heads,
    /// This rank's output features of the query projection, which are also its input features of the output projection.
    pub queries: Range<usize>,
    /// This rank's output features of the key projection and of the value projection.
    pub key_values: Range<usize>,
}

impl Heads {
    pub(crate) fn check(self) -> Result<()> {
        let Self { queries, key_values, width } = self;
        if queries.checked_mul(width).is_none_or(|it| it == 0)
            || !queries.is_multiple_of(key_values)
        {
            bail!("{queries} heads of width {width} cannot share {key_values} keys");
        }
        Ok(())
    }

    pub(crate) fn check_rotary(self) -> Result<()> {
        if !self.width.is_multiple_of(2) {
            bail!("rotary positions need an even width, not {}", self.width);
        }
        self.check()
    }

    /// See [`share`](Self::share).
    pub(crate) fn share_of(self, tp_size: usize, rank: usize) -> Result<HeadShare> {
        self.check()?;
        let Self { queries: all, key_values: shared, width } = self;
        if tp_size > all || rank >= tp_size {
            let problem = match rank < tp_size {
                true => format!("it is {tp_size}, and there are only {all} attention heads"),
                false => format!("it is {tp_size}, so there is no rank {rank}"),
            };
            return Err(refuse("tensor_parallel.tp_size", problem).into());
        }
        let sharing = all / shared;
        let (queries, key_values) = if tp_size <= shared {
            let own = share(shared, tp_size, rank);
            (own.start * sharing..own.end * sharing, own)
        } else {
            let holders = |head| share(tp_size, shared, head);
            let head = (0..shared).take_while(|&head| holders(head).end <= rank).count();
            let own = share(sharing, holders(head).len(), rank - holders(head).start);
            (head * sharing + own.start..head * sharing + own.end, head..head + 1)
        };
        let heads = Self { queries: queries.len(), key_values: key_values.len(), width };
        let [queries, key_values] =
            [queries, key_values].map(|it| it.start * width..it.end * width);
        Ok(HeadShare { heads, queries, key_values })
    }

    /// The first of so many ranks that has the most query heads, and its heads.
    pub(crate) fn largest_share(self, ranks: usize) -> Result<(usize, Self)> {
        (1..ranks).try_fold((0, self.share_of(ranks, 0)?.heads), |largest, rank| {
            let own = self.share_of(ranks, rank)?.heads;
            Ok(if own.queries > largest.1.queries { (rank, own) } else { largest })
        })
    }

    pub(crate) fn output_width(self) -> usize {
        self.queries * self.width
    }

    pub(crate) fn scale(self) -> f32 {
        (self.width as f32).sqrt().recip()
    }
}
