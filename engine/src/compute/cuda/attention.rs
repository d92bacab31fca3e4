//! Attention as cuBLAS products over blocks of queries. The backward pass computes the scores again.

use std::ops::Range;

use super::Cuda;
use super::cublas::Batch;
use super::module::Argument::{Count, Dense, Null, Strided};
use super::module::Grid;
use crate::Result;
use crate::compute::{Attention, Kernels, Tensor, View, ViewMut, misfit};
use crate::element::DType;

/// The most scores that exist at once, unless a block of the fewest queries has more.
const MAX_SCORES: usize = 1 << 26;
/// The queries of a block. Keys that none of them sees are skipped, and fewer slow the products down.
const BLOCK: Range<usize> = 16..256;
/// With its padding, a run has at most this many times its tokens. A run for each sequence would
/// leave the GPU waiting for launches.
const MAX_PADDED: usize = 3;
/// Rows of scores are padded to this, since tensor cores need aligned rows.
const ALIGNMENT: usize = 8;

/// The most bytes that attention needs beside its inputs and outputs, for `tokens` in `sequences` of at
/// most `longest`.
pub fn scratch_bytes(
    heads: usize,
    width: usize,
    tokens: usize,
    sequences: usize,
    longest: usize,
) -> usize {
    let tokens = tokens.saturating_mul(MAX_PADDED).min(sequences.saturating_mul(longest));
    let all = heads.saturating_mul(tokens).saturating_mul(longest.min(BLOCK.end));
    let scores = all.min(MAX_SCORES).max(heads.saturating_mul(longest).saturating_mul(BLOCK.start));
    // Four arrays of scores, and at most seven of heads.
    let values = scores.saturating_mul(4).saturating_add(tokens.saturating_mul(7 * heads * width));
    values.saturating_mul(size_of::<f32>())
}

/// Consecutive sequences whose products are batched. Each is padded to `len`.
struct Run<'a> {
    cuda: &'a Cuda,
    attention: Attention<'a>,
    dtype: DType,
    tokens: Range<usize>,
    /// Where each sequence starts within those, and where the last ends.
    starts: Tensor,
    len: usize,
    /// The queries of a block.
    block: usize,
    /// The cached keys before those of its tokens.
    past: usize,
}

/// One of the three kinds of head within a row.
#[derive(Clone, Copy)]
struct Heads {
    /// Its first head.
    first: usize,
    /// Its heads for each key head.
    group: usize,
    is_rotated: bool,
}

fn runs<'a>(cuda: &'a Cuda, attention: Attention<'a>, input: View<'_>) -> Result<Vec<Run<'a>>> {
    runs_of_heads(cuda, attention, input, attention.queries + 2 * attention.key_values)
}

/// For an input whose rows have so many `heads`.
fn runs_of_heads<'a>(
    cuda: &'a Cuda,
    attention: Attention<'a>,
    input: View<'_>,
    heads: usize,
) -> Result<Vec<Run<'a>>> {
    let Attention { queries, key_values, width, sequences, rope, .. } = attention;
    let end = sequences
        .iter()
        .try_fold(0, |end, it| (it.start == end && !it.is_empty()).then_some(it.end));
    let longest = sequences.iter().map(Range::len).max().unwrap_or(0);
    if key_values == 0 || !queries.is_multiple_of(key_values) || !width.is_multiple_of(2) {
        return Err(misfit(format!(
            "{queries} heads of width {width} cannot share {key_values} keys"
        )));
    }
    input.having(input.dtype(), [end.unwrap_or(usize::MAX), heads * width])?;
    rope.rows(0..longest).having(DType::F32, [longest, width])?;
    let (mut runs, mut rest) = (Vec::new(), sequences);
    while let [first, ..] = rest {
        // The queries of all sequences together whose scores may exist at once.
        let fitting = |len: usize| MAX_SCORES / (queries * len).max(1) / ALIGNMENT * ALIGNMENT;
        let block = |len: usize| fitting(len).clamp(BLOCK.start, BLOCK.end).min(len);
        let (mut count, mut len) = (1, first.len());
        while let Some(next) = rest.get(count)
            && let longest = len.max(next.len())
            && (count + 1) * block(longest) <= fitting(longest)
            && (count + 1) * longest <= MAX_PADDED * (next.end - first.start)
        {
            (count, len) = (count + 1, longest);
        }
        let tokens = first.start..rest[count - 1].end;
        let edges = rest[..count].iter().map(|it| it.start).chain([tokens.end]);
        let starts = edges.map(|edge| u32::try_from(edge - tokens.start).map_err(misfit));
        let starts = cuda.upload_view(starts.collect::<Result<Vec<_>>>()?[..].into())?;
        runs.push(Run {
            cuda,
            attention,
            dtype: input.dtype(),
            tokens,
            starts,
            len,
            block: block(len),
            past: 0,
        });
        rest = &rest[count..];
    }
    Ok(runs)
}

pub(super) fn forward(cuda: &Cuda, attention: Attention<'_>, input: View<'_>) -> Result<Tensor> {
    let mut output =
        cuda.empty(input.dtype(), [input.shape()[0], attention.queries * attention.width])?;
    runs(cuda, attention, input)?
        .iter()
        .try_for_each(|run| run.forward(input, output.view_mut()))?;
    Ok(output)
}

pub(super) fn cached(
    cuda: &Cuda,
    attention: Attention<'_>,
    queries: View<'_>,
    cache: View<'_>,
) -> Result<Tensor> {
    let past = attention.past(queries, cache)?;
    let tokens = [queries, cache].map(|it| 0..it.shape()[0]);
    let all = Attention { sequences: &tokens[1..], ..attention };
    let new = Attention { sequences: &tokens[..1], rope: all.rope.rows(past..usize::MAX), ..all };
    let of_cache = runs_of_heads(cuda, all, cache, 2 * all.key_values)?.remove(0);
    let own = runs_of_heads(cuda, new, queries, new.queries)?.remove(0);
    let own = Run { past, block: own.block.min(of_cache.block), ..own };
    let keys = of_cache.split(Heads { first: 0, ..own.keys() }, cache)?;
    let values = of_cache.split(Heads { first: all.key_values, ..own.values() }, cache)?;
    let mut output = cuda.empty(queries.dtype(), queries.shape())?;
    own.attend(&own.split(own.queries(), queries)?, &keys, &values, output.view_mut())?;
    Ok(output)
}

pub(super) fn backward(
    cuda: &Cuda,
    attention: Attention<'_>,
    input: View<'_>,
    upstream: View<'_>,
) -> Result<Tensor> {
    upstream.having(input.dtype(), [input.shape()[0], attention.queries * attention.width])?;
    let mut gradient = cuda.empty(input.dtype(), input.shape())?;
    for run in runs(cuda, attention, input)? {
        run.backward(input, upstream, gradient.view_mut())?;
    }
    Ok(gradient)
}

impl Run<'_> {
    fn group(&self) -> usize {
        self.attention.queries / self.attention.key_values
    }

    fn sequences(&self) -> usize {
        self.starts.len() - 1
    }

    /// The matrices of a batch: one for each sequence and key head.
    fn count(&self) -> usize {
        self.sequences() * self.attention.key_values
    }

    fn queries(&self) -> Heads {
        Heads { first: 0, group: self.group(), is_rotated: true }
    }

    fn keys(&self) -> Heads {
        Heads { first: self.attention.queries, group: 1, is_rotated: true }
    }

    fn values(&self) -> Heads {
        Heads {
            first: self.attention.queries + self.attention.key_values,
            group: 1,
            is_rotated: false,
        }
    }

    fn outputs(&self) -> Heads {
        Heads { is_rotated: false, ..self.queries() }
    }

    fn shape_of(&self, heads: Heads) -> [usize; 2] {
        [self.count() * self.len * heads.group, self.attention.width]
    }

    /// Runs `split_heads` or `merge_heads`.
    ///
    /// # Safety
    /// The side that it writes must be borrowed exclusively, and `split` must have the type that it takes.
    unsafe fn permute(
        &self,
        kernel: &str,
        heads: Heads,
        rows: View<'_>,
        split: View<'_>,
    ) -> Result<()> {
        let Attention { key_values, width, rope, .. } = self.attention;
        let (tokens, columns) = (self.tokens.len(), key_values * heads.group * width);
        let rows = rows
            .rows(self.tokens.clone())
            .columns(heads.first * width..heads.first * width + columns);
        let arguments = [
            Strided(rows.having(self.dtype, [tokens, columns])?),
            Dense(split.having(split.dtype(), self.shape_of(heads))?),
            if heads.is_rotated { Dense(rope) } else { Null },
            Dense(self.starts.view()),
            Count(self.sequences()),
            Count(self.len),
            Count(key_values),
            Count(heads.group),
            Count(width),
        ];
        // SAFETY: the caller's promise. Both sides have their shapes, and `runs` has made the starts and
        // checked the rope.
        unsafe {
            self.cuda.module.launch(
                kernel,
                self.dtype,
                Grid::Warps(self.count() * self.len),
                &arguments,
            )
        }
    }

    fn split(&self, heads: Heads, rows: View<'_>) -> Result<Tensor> {
        let split = self.cuda.empty(self.dtype, self.shape_of(heads))?;
        // SAFETY: the new tensor is ours, and has the rows' type.
        unsafe { self.permute("split_heads", heads, rows, split.view()) }.map(|()| split)
    }

    fn merge(&self, heads: Heads, split: &Tensor, rows: ViewMut<'_>) -> Result<()> {
        let split = split.view().having(DType::F32, split.shape())?;
        // SAFETY: the rows are borrowed exclusively, and the heads are `f32`.
        unsafe { self.permute("merge_heads", heads, rows.view(), split) }
    }

    /// Stores or adds a batch of products in the part of each matrix of `into` that `cut` gives.
    fn multiply(
        &self,
        scale: f32,
        [left, right]: [Batch<'_>; 2],
        into: &mut Tensor,
        cut: impl FnOnce(View<'_>) -> View<'_>,
        adds: bool,
    ) -> Result<()> {
        let product = Batch::of(into.view(), self.count(), cut);
        // SAFETY: `into` is borrowed exclusively.
        unsafe { self.cuda.cublas.lock().batched(scale, left, right, product, adds) }
    }

    fn blocks(&self) -> impl Iterator<Item = Block<'_>> {
        let tokens = |start| start..self.len.min(start + self.block);
        (0..self.len)
            .step_by(self.block)
            .map(move |start| Block { run: self, tokens: tokens(start) })
    }

    fn forward(&self, input: View<'_>, output: ViewMut<'_>) -> Result<()> {
        let queries = self.split(self.queries(), input)?;
        let keys = self.split(self.keys(), input)?;
        let values = self.split(self.values(), input)?;
        self.attend(&queries, &keys, &values, output)
    }

    /// Takes heads that have been split.
    fn attend(
        &self,
        queries: &Tensor,
        keys: &Tensor,
        values: &Tensor,
        output: ViewMut<'_>,
    ) -> Result<()> {
        let mut outputs = self.cuda.empty(DType::F32, queries.shape())?;
        for block in self.blocks() {
            let scores = block.scores(self.attention.scale(), queries, keys)?;
            let [probabilities] = block.softmax("softmax", [&scores])?;
            let factors = [block.by_query(&probabilities), block.seen(values)];
            self.multiply(1.0, factors, &mut outputs, |it| it.rows(block.rows()), false)?;
        }
        self.merge(self.outputs(), &outputs, output)
    }

    fn backward(
        &self,
        input: View<'_>,
        upstream: View<'_>,
        mut gradient: ViewMut<'_>,
    ) -> Result<()> {
        let scale = self.attention.scale();
        let queries = self.split(self.queries(), input)?;
        let keys = self.split(self.keys(), input)?;
        let values = self.split(self.values(), input)?;
        let upstream = self.split(self.outputs(), upstream)?;
        let mut of_queries = self.cuda.empty(DType::F32, queries.shape())?;
        let mut of_keys = self.cuda.zeros(DType::F32, keys.shape())?;
        let mut of_values = self.cuda.zeros(DType::F32, keys.shape())?;
        for block in self.blocks() {
            let scores = block.scores(scale, &queries, &keys)?;
            let of_probabilities = block.scores(1.0, &upstream, &values)?;
            let [probabilities, of_scores] =
                block.softmax("softmax_backward", [&scores, &of_probabilities])?;
            let seen = block.keys();
            let factors = [block.by_query(&probabilities).t(), block.own(&upstream)];
            self.multiply(1.0, factors, &mut of_values, |it| it.rows(seen.clone()), true)?;
            let factors = [block.by_query(&of_scores).t(), block.own(&queries)];
            self.multiply(scale, factors, &mut of_keys, |it| it.rows(seen), true)?;
            let factors = [block.by_query(&of_scores), block.seen(&keys)];
            self.multiply(scale, factors, &mut of_queries, |it| it.rows(block.rows()), false)?;
        }
        self.merge(self.queries(), &of_queries, gradient.reborrow())?;
        self.merge(self.keys(), &of_keys, gradient.reborrow())?;
        self.merge(self.values(), &of_values, gradient)
    }
}

/// One range of positions, whose queries are taken from each sequence of a run.
struct Block<'a> {
    run: &'a Run<'a>,
    tokens: Range<usize>,
}

impl Block<'_> {
    /// Its rows within a matrix of query heads.
    fn rows(&self) -> Range<usize> {
        self.tokens.start * self.run.group()..self.tokens.end * self.run.group()
    }

    /// The positions of the keys that it is scored against.
    fn keys(&self) -> Range<usize> {
        let past = self.run.past;
        self.run.attention.seen_by(past + self.tokens.start..past + self.tokens.end)
    }

    /// The shape of all its scores, with padding.
    fn shape(&self) -> [usize; 2] {
        [self.run.count() * self.rows().len(), self.keys().len().next_multiple_of(ALIGNMENT)]
    }

    /// Its part of the query heads.
    fn own<'t>(&self, heads: &'t Tensor) -> Batch<'t> {
        Batch::of(heads.view(), self.run.count(), |it| it.rows(self.rows()))
    }

    /// The keys or values that it sees.
    fn seen<'t>(&self, heads: &'t Tensor) -> Batch<'t> {
        Batch::of(heads.view(), self.run.count(), |it| it.rows(self.keys()))
    }

    /// Its scores or probabilities, less their padding.
    fn by_query<'t>(&self, scores: &'t Tensor) -> Batch<'t> {
        Batch::of(scores.view(), self.run.count(), |it| it.columns(0..self.keys().len()))
    }

    /// The product of each of its queries with each key that it sees, in `f32`.
    fn scores(&self, scale: f32, queries: &Tensor, keys: &Tensor) -> Result<Tensor> {
        let mut scores = self.run.cuda.empty(DType::F32, self.shape())?;
        let factors = [self.own(queries), self.seen(keys).t()];
        self.run.multiply(
            scale,
            factors,
            &mut scores,
            |it| it.columns(0..self.keys().len()),
            false,
        )?;
        Ok(scores)
    }

    /// Runs `softmax` or `softmax_backward`, which give as many arrays as they take.
    fn softmax<const N: usize>(&self, kernel: &str, inputs: [&Tensor; N]) -> Result<[Tensor; N]> {
        let (Run { cuda, dtype, .. }, shape @ [rows, stride]) = (self.run, self.shape());
        let mut outputs = [(); N].map(|()| Tensor::default());
        for (output, input) in outputs.iter_mut().zip(inputs) {
            input.view().having(DType::F32, shape)?;
            *output = cuda.empty(*dtype, shape)?;
        }
        let arrays = inputs.into_iter().chain(&outputs).map(|it| Dense(it.view()));
        let first = self.run.past + self.tokens.start - self.keys().start;
        let window = self.run.attention.window;
        let sizes = [rows, self.rows().len(), stride, first, self.run.group(), window];
        let arguments = Vec::from_iter(arrays.chain(sizes.map(Count)));
        // SAFETY: all arrays have this block's shape, and the outputs are ours.
        unsafe { cuda.module.launch(kernel, *dtype, Grid::Warps(rows), &arguments) }?;
        Ok(outputs)
    }
}
