//! Where a rank's slice lies within a whole variable.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// The part of a variable that one rank of a [`Mesh`](super::Mesh) holds: a range along one of the tensor's axes, as
/// `Tensor.narrow(axis, start, len)` selects it in PyTorch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Slice {
    /// The axis of the tensor that is sliced.
    pub axis: usize,
    /// The slice's first index along that axis of the whole tensor.
    pub start: usize,
    /// The slice's length along the sliced axis.
    pub len: usize,
}

impl Slice {
    pub(crate) fn range(self) -> Range<usize> {
        self.start..self.start.saturating_add(self.len)
    }

    /// Whether these make up a variable of this shape, in order. One may be given several times.
    pub(crate) fn make_up(slices: &[Option<Self>], shape: &[usize]) -> bool {
        let mut distinct = slices.to_vec();
        distinct.sort_unstable();
        distinct.dedup();
        let Some(&Some(Self { axis, .. })) = distinct.first() else { return distinct == [None] };
        let end = distinct.into_iter().try_fold(0, |end, slice| {
            slice.filter(|it| it.axis == axis && it.start == end).map(|it| it.range().end)
        });
        end.is_some() && end == shape.get(axis).copied()
    }
}

/// A slice as the same columns of each row of a flat variable.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Window {
    rows: usize,
    width: usize,
    columns: Range<usize>,
}

impl Window {
    /// The slice must lie within the shape.
    pub(crate) fn new(whole_shape: &[usize], slice: Option<Slice>) -> Self {
        let (outer, rest) = whole_shape.split_at(slice.map_or(0, |slice| slice.axis));
        let (rows, width) = (outer.iter().product(), rest.iter().product());
        let inner: usize = rest.iter().skip(1).product();
        let columns = slice.map_or(0..width, |it| it.start * inner..it.range().end * inner);
        Self { rows, width, columns }
    }

    pub(crate) fn len(&self) -> usize {
        self.rows * self.columns.len()
    }

    /// The whole's shape as a matrix.
    #[cfg(feature = "candle")]
    pub(crate) fn whole(&self) -> [usize; 2] {
        [self.rows, self.width]
    }

    /// The slice's columns of that matrix.
    #[cfg(feature = "candle")]
    pub(crate) fn columns(&self) -> Range<usize> {
        self.columns.clone()
    }

    /// The ranges of the whole that a range of the slice consists of, in order.
    pub(crate) fn runs(&self, range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let run = self.columns.len().max(1);
        let rows = if range.is_empty() { 0..0 } else { range.start / run..range.end.div_ceil(run) };
        rows.map(move |row| {
            let [start, end] = [range.start.max(row * run), range.end.min((row + 1) * run)]
                .map(|index| row * self.width + self.columns.start + (index - row * run));
            start..end
        })
    }

    /// What a range of this slice has in common with a range of another: for each run, its offset in
    /// either range, and its length.
    pub(crate) fn overlaps(
        &self,
        own: Range<usize>,
        (other, theirs): (&Self, Range<usize>),
    ) -> Vec<(usize, usize, usize)> {
        let (mut own, mut theirs) = (self.runs(own).peekable(), other.runs(theirs).peekable());
        let (mut passed, mut common) = ([0, 0], Vec::new());
        while let (Some(one), Some(other)) = (own.peek().cloned(), theirs.peek().cloned()) {
            let (start, end) = (one.start.max(other.start), one.end.min(other.end));
            if start < end {
                common.push((
                    passed[0] + start - one.start,
                    passed[1] + start - other.start,
                    end - start,
                ));
            }
            match one.end <= other.end {
                true => passed[0] += own.next().map_or(0, |run| run.len()),
                false => passed[1] += theirs.next().map_or(0, |run| run.len()),
            }
        }
        common
    }

    /// Copies the slice's values to their places in the whole.
    #[cfg(feature = "candle")]
    pub(crate) fn place(&self, values: &[f32], whole: &mut [f32]) {
        let runs = self.runs(0..values.len()).zip(values.chunks(self.columns.len().max(1)));
        runs.for_each(|(run, values)| whole[run].copy_from_slice(values));
    }

    #[cfg(feature = "candle")]
    pub(crate) fn take(&self, whole: &[f32]) -> Vec<f32> {
        Vec::from_iter(self.runs(0..self.len()).map(|run| &whole[run])).concat()
    }
}
