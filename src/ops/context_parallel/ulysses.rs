//! DeepSpeed-Ulysses (Jacobs et al. 2023): an all-to-all trades a rank's tokens of all heads for all tokens of
//! its heads, and another trades the result back.

use std::ops::Range;

use rankwise_engine::compute::Probabilities;

use super::Layer;
use crate::ops::{HeadShare, Result, Sequences, Tensor, View};

pub(crate) struct Ulysses {
    /// All tokens of this rank's heads.
    input: Tensor,
    probabilities: Probabilities,
}

/// The columns of each rank's heads. Several ranks may have the same key and value head.
struct Columns(Vec<Vec<Range<usize>>>);

impl Columns {
    fn width_of(&self, rank: usize) -> usize {
        self.0[rank].iter().map(Range::len).sum()
    }

    /// What each rank gets of so many tokens.
    fn counts(&self, tokens: usize) -> Vec<usize> {
        (0..self.0.len()).map(|rank| tokens * self.width_of(rank)).collect()
    }

    /// Each range, with where it lies in a buffer that has a matrix for each rank: that matrix's values, and
    /// its columns there.
    fn places(&self, tokens: usize) -> Vec<[Range<usize>; 3]> {
        let (mut places, mut start) = (Vec::new(), 0);
        for (ranges, count) in self.0.iter().zip(self.counts(tokens)) {
            let mut column = 0;
            for range in ranges {
                places.push([range.clone(), start..start + count, column..column + range.len()]);
                column += range.len();
            }
            start += count;
        }
        places
    }
}

/// How the ranks divide the heads.
struct Division<'a> {
    layer: Layer<'a>,
    /// Whole ones, of this rank's heads.
    sequences: Sequences,
    inputs: Columns,
    outputs: Columns,
}

impl<'a> Division<'a> {
    fn new(layer: Layer<'a>) -> Result<Self> {
        let (Sequences { heads, rows, rope }, size) = (layer.sequences, layer.group.size());
        let shares =
            (0..size).map(|rank| heads.share_of(size, rank)).collect::<Result<Vec<_>>>()?;
        let of_input = |HeadShare { queries, key_values, .. }: &HeadShare| {
            let starts = [0, heads.key_values].map(|before| (heads.queries + before) * heads.width);
            let [keys, values] = starts.map(|it| it + key_values.start..it + key_values.end);
            vec![queries.clone(), keys, values]
        };
        Ok(Self {
            sequences: Sequences {
                heads: shares[layer.group.rank()].heads,
                rows: rows.iter().map(|it| it.start * size..it.end * size).collect(),
                rope: rope.clone(),
            },
            inputs: Columns(shares.iter().map(of_input).collect()),
            outputs: Columns(shares.into_iter().map(|it| vec![it.queries]).collect()),
            layer,
        })
    }

    /// All ranks' tokens of this rank's `columns`, in the order of their positions.
    fn gather_tokens(&self, rows: View<'_>, columns: &Columns) -> crate::Result<Tensor> {
        let (kernels, size) = (&self.layer.compute.kernels, self.layer.group.size());
        let (tokens, width) = (rows.shape()[0], columns.width_of(self.layer.group.rank()));
        let counts = columns.counts(tokens);
        let mut sent = kernels.empty(rows.dtype(), [1, counts.iter().sum()])?;
        for [range, matrix, place] in columns.places(tokens) {
            let shape = [tokens, matrix.len() / tokens];
            kernels.copy(
                rows.columns(range),
                sent.view_mut().columns(matrix).reshape(shape)?.columns(place),
            )?;
        }
        let counts = [counts, vec![tokens * width; size]];
        let by_rank = self.layer.all_to_all(sent, counts, [size * tokens, width])?.wait()?;
        let mut whole = kernels.empty(rows.dtype(), [tokens, size * width])?;
        for rank in 0..size {
            let stripe = whole.view_mut().columns(rank * width..(rank + 1) * width);
            kernels.copy(by_rank.view().rows(rank * tokens..(rank + 1) * tokens), stripe)?;
        }
        whole.reshape([size * tokens, width])
    }

    /// The reverse of [`gather_tokens`](Self::gather_tokens). It sums the columns that several ranks have.
    fn gather_heads(&self, whole: Tensor, columns: &Columns) -> crate::Result<Tensor> {
        let (kernels, size, dtype) =
            (&self.layer.compute.kernels, self.layer.group.size(), whole.dtype());
        let (tokens, width) = (whole.shape()[0] / size, whole.shape()[1]);
        let whole = whole.reshape([tokens, size * width])?;
        let mut sent = kernels.empty(dtype, [size * tokens, width])?;
        for rank in 0..size {
            let stripe = whole.view().columns(rank * width..(rank + 1) * width);
            kernels.copy(stripe, sent.view_mut().rows(rank * tokens..(rank + 1) * tokens))?;
        }
        drop(whole);
        let (counts, places) = (columns.counts(tokens), columns.places(tokens));
        let shape = [1, counts.iter().sum()];
        let received =
            self.layer.all_to_all(sent, [vec![tokens * width; size], counts], shape)?.wait()?;
        let all = places.iter().map(|[range, ..]| range.end).max().unwrap_or(0);
        let mut rows = kernels.zeros(dtype, [tokens, all])?;
        for [range, matrix, place] in places {
            let shape = [tokens, matrix.len() / tokens];
            let part = received.view().columns(matrix).reshape(shape)?.columns(place);
            kernels.add(part, rows.view_mut().columns(range))?;
        }
        Ok(rows)
    }
}

impl Ulysses {
    pub(super) fn forward(layer: Layer<'_>, input: View<'_>) -> Result<(Tensor, Self)> {
        let division = Division::new(layer)?;
        let input = division.gather_tokens(input, &division.inputs)?;
        let (attention, keeps) =
            (division.sequences.attention(layer.window), layer.mesh.level() == 0);
        let (output, probabilities) =
            layer.compute.kernels.attention(attention, input.view(), keeps)?;
        Ok((division.gather_heads(output, &division.outputs)?, Self { input, probabilities }))
    }

    pub(super) fn backward(self, layer: Layer<'_>, upstream: View<'_>) -> Result<Tensor> {
        let (division, kernels) = (Division::new(layer)?, &layer.compute.kernels);
        let upstream = division.gather_tokens(upstream, &division.outputs)?;
        let attention = division.sequences.attention(layer.window);
        let gradient = kernels.attention_backward(
            attention,
            self.input.view(),
            self.probabilities,
            upstream.view(),
        )?;
        drop((self.input, upstream));
        Ok(division.gather_heads(gradient, &division.inputs)?)
    }
}
