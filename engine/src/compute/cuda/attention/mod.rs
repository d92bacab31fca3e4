//! Attention as cuBLAS products over blocks of queries. The backward pass computes the scores again.

mod key_blocks;
mod scores;

use std::ops::Range;

pub(super) use key_blocks::{backward_block, forward_block};
use scores::Block;

use super::Cuda;
use super::cublas::Batch;
use super::module::Argument::{Count, Dense, Null, Strided};
use super::module::Grid;
use crate::Result;
use crate::compute::{Attention, Kernels, KeyBlock, Tensor, View, ViewMut, misfit};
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
    /// The keys and values, if they are not those of its input.
    key_block: Option<KeyBlock<'a>>,
}

/// One of the three kinds of head within a row.
#[derive(Clone, Copy)]
struct Heads<'a> {
    /// Its first head.
    first: usize,
    /// Its heads for each key head.
    group: usize,
    rope: Option<View<'a>>,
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
    if attention.window == 0 {
        return Err(misfit("a window has no keys"));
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
            key_block: None,
        });
        rest = &rest[count..];
    }
    Ok(runs)
}

pub(super) fn forward(cuda: &Cuda, attention: Attention<'_>, input: View<'_>) -> Result<Tensor> {
    let mut output =
        cuda.empty(input.dtype(), [input.shape()[0], attention.queries * attention.width])?;
    for run in runs(cuda, attention, input)? {
        run.merge(run.outputs(), &run.forward(input, None)?, output.view_mut())?;
    }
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
    let [keys, values] = of_cache.split_key_values(cache)?;
    let mut output = cuda.empty(queries.dtype(), queries.shape())?;
    let outputs = own.attend(&own.split(own.queries(), queries)?, &keys, &values, None)?;
    own.merge(own.outputs(), &outputs, output.view_mut())?;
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
        run.backward(input, upstream, None, gradient.view_mut())?;
    }
    Ok(gradient)
}

impl<'a> Run<'a> {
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

    fn queries(&self) -> Heads<'a> {
        Heads { first: 0, group: self.group(), rope: Some(self.attention.rope) }
    }

    fn keys(&self) -> Heads<'a> {
        let rope = self.key_block.map_or(self.attention.rope, |block| block.rope);
        Heads { first: self.attention.queries, group: 1, rope: Some(rope) }
    }

    fn values(&self) -> Heads<'a> {
        Heads { first: self.attention.queries + self.attention.key_values, group: 1, rope: None }
    }

    fn outputs(&self) -> Heads<'a> {
        Heads { rope: None, ..self.queries() }
    }

    /// The shape of `each` values for every query, with a row for each matrix.
    fn by_query(&self, each: usize) -> [usize; 2] {
        [self.count(), self.len * self.group() * each]
    }

    fn shape_of(&self, heads: Heads<'_>) -> [usize; 2] {
        [self.count() * self.len * heads.group, self.attention.width]
    }

    /// Runs `split_heads` or `merge_heads`.
    ///
    /// # Safety
    /// The side that it writes must be borrowed exclusively, and `split` must have the type that it takes.
    unsafe fn permute(
        &self,
        kernel: &str,
        heads: Heads<'_>,
        rows: View<'_>,
        split: View<'_>,
    ) -> Result<()> {
        let (Attention { key_values, width, .. }, dtype) = (self.attention, rows.dtype());
        let (tokens, columns) = (self.tokens.len(), key_values * heads.group * width);
        let rows = rows
            .rows(self.tokens.clone())
            .columns(heads.first * width..heads.first * width + columns);
        let arguments = [
            Strided(rows.having(dtype, [tokens, columns])?),
            Dense(split.having(split.dtype(), self.shape_of(heads))?),
            heads.rope.map_or(Null, Dense),
            Dense(self.starts.view()),
            Count(self.sequences()),
            Count(self.len),
            Count(key_values),
            Count(heads.group),
            Count(width),
        ];
        // SAFETY: the caller's promise. Both sides have their shapes, `runs` has made the starts, and the
        // rope has been checked there or with its block.
        unsafe {
            self.cuda.module.launch(kernel, dtype, Grid::Warps(self.count() * self.len), &arguments)
        }
    }

    fn split(&self, heads: Heads<'_>, rows: View<'_>) -> Result<Tensor> {
        let split = self.cuda.empty(rows.dtype(), self.shape_of(heads))?;
        // SAFETY: the new tensor is ours, and has the rows' type.
        unsafe { self.permute("split_heads", heads, rows, split.view()) }.map(|()| split)
    }

    /// For rows of key heads and then value heads.
    fn split_key_values(&self, rows: View<'_>) -> Result<[Tensor; 2]> {
        let keys = self.split(Heads { first: 0, ..self.keys() }, rows)?;
        Ok([keys, self.split(Heads { first: self.attention.key_values, ..self.values() }, rows)?])
    }

    /// The queries, the keys and the values.
    fn split_input(&self, input: View<'_>) -> Result<[Tensor; 3]> {
        let own = input.columns(self.attention.queries * self.attention.width..usize::MAX);
        let [keys, values] =
            self.split_key_values(self.key_block.map_or(own, |it| it.key_values))?;
        Ok([self.split(self.queries(), input)?, keys, values])
    }

    fn merge(&self, heads: Heads<'_>, split: &Tensor, rows: ViewMut<'_>) -> Result<()> {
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

    /// The outputs, as split heads in `f32`.
    fn forward(&self, input: View<'_>, log_sums: Option<&mut Tensor>) -> Result<Tensor> {
        let [queries, keys, values] = self.split_input(input)?;
        self.attend(&queries, &keys, &values, log_sums)
    }

    /// Takes heads that have been split, and gives such heads.
    fn attend(
        &self,
        queries: &Tensor,
        keys: &Tensor,
        values: &Tensor,
        mut log_sums: Option<&mut Tensor>,
    ) -> Result<Tensor> {
        let mut outputs = self.cuda.empty(DType::F32, queries.shape())?;
        for block in self.blocks() {
            let scores = block.scores(self.attention.scale(), queries, keys)?;
            let probabilities = block.softmax(&scores, log_sums.as_deref_mut())?;
            let factors = [block.by_query(&probabilities), block.seen(values)];
            self.multiply(1.0, factors, &mut outputs, |it| it.rows(block.rows()), false)?;
        }
        Ok(outputs)
    }

    fn backward(
        &self,
        input: View<'_>,
        upstream: View<'_>,
        totals: Option<&Tensor>,
        mut gradient: ViewMut<'_>,
    ) -> Result<()> {
        let (scale, [queries, keys, values]) = (self.attention.scale(), self.split_input(input)?);
        let upstream = self.split(self.outputs(), upstream)?;
        let mut of_queries = self.cuda.empty(DType::F32, queries.shape())?;
        let mut of_keys = self.cuda.zeros(DType::F32, keys.shape())?;
        let mut of_values = self.cuda.zeros(DType::F32, keys.shape())?;
        for block in self.blocks() {
            let scores = block.scores(scale, &queries, &keys)?;
            let of_probabilities = block.scores(1.0, &upstream, &values)?;
            let [probabilities, of_scores] =
                block.softmax_backward(&scores, &of_probabilities, totals)?;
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
