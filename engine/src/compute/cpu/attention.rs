//! Attention as products over blocks of queries, with a task for each sequence and key head.

use std::ops::Range;

use super::math::{dot, exp, partial_softmax, softmax};
use super::matmul::{Matrix, Product};
use super::widen::{Wide, store};
use super::{Cpu, Threads};
use crate::Result;
use crate::compute::{
    Attended, Attention, Kernels, KeyBlock, Probabilities, Tensor, View, ViewMut,
};
use crate::element::DType;

/// Queries scored at a time. Keys that none of them sees are skipped, and scores stay in the cache.
const BLOCK: usize = 64;

/// One key and value head of one sequence, with the query heads that share it.
struct Task<'a> {
    attention: Attention<'a>,
    query_rope: &'a [f32],
    key_rope: &'a [f32],
    tokens: Range<usize>,
    key_head: usize,
    queries: Matrix<'a>,
    /// The key heads and then the value heads, of `past` earlier tokens too.
    key_values: Matrix<'a>,
    past: usize,
    /// As [`KeyBlock::is_later`].
    are_keys_later: bool,
    /// The probabilities of each of its heads and blocks, if they are kept.
    kept: Vec<Vec<f32>>,
}

/// One head's values over a task's tokens.
struct Head {
    first_token: usize,
    /// Among a row's heads.
    place: usize,
    values: Vec<f32>,
    /// Of an output, each query's log-sum-exp.
    log_sums: Vec<f32>,
}

struct Inputs<'a> {
    queries: View<'a>,
    keys: KeyBlock<'a>,
    /// The rows of the keys before that of the first query.
    past: usize,
}

impl<'a> Inputs<'a> {
    fn of_rows(attention: Attention<'a>, rows: View<'a>) -> Self {
        let edge = attention.queries * attention.width;
        let key_values = rows.columns(edge..usize::MAX);
        let keys = KeyBlock { key_values, rope: attention.rope, is_later: false };
        Self { queries: rows.columns(0..edge), keys, past: 0 }
    }
}

/// An [`Attended`] in `f32`.
#[derive(Clone, Copy)]
struct Whole<'a> {
    output: &'a Wide<'a>,
    log_sums: &'a Wide<'a>,
}

pub(super) fn forward(
    cpu: &Cpu,
    attention: Attention<'_>,
    input: View<'_>,
    keeps: bool,
) -> Result<(Tensor, Probabilities)> {
    let (inputs, work) = (Inputs::of_rows(attention, input), |it: &mut Task<'_>| it.forward(keeps));
    let (heads, kept) = run(cpu, attention, inputs, Probabilities::default(), work)?;
    let shape = [input.shape()[0], attention.queries * attention.width];
    Ok((into_rows(cpu.empty(input.dtype(), shape)?, attention.width, heads)?, kept))
}

pub(super) fn cached(
    cpu: &Cpu,
    attention: Attention<'_>,
    queries: View<'_>,
    cache: View<'_>,
) -> Result<Tensor> {
    let keys = KeyBlock { key_values: cache, rope: attention.rope, is_later: false };
    let inputs = Inputs { queries, keys, past: attention.past(queries, cache)? };
    let tokens = 0..queries.shape()[0];
    let attention = Attention { sequences: std::slice::from_ref(&tokens), ..attention };
    let (heads, _) = run(cpu, attention, inputs, Probabilities::default(), |it| it.forward(false))?;
    into_rows(cpu.empty(queries.dtype(), queries.shape())?, attention.width, heads)
}

pub(super) fn backward(
    cpu: &Cpu,
    attention: Attention<'_>,
    input: View<'_>,
    kept: Probabilities,
    upstream: View<'_>,
) -> Result<Tensor> {
    let (inputs, upstream) = (Inputs::of_rows(attention, input), Wide::of(upstream)?);
    let (heads, _) = run(cpu, attention, inputs, kept, |it| it.backward(upstream.matrix(), None))?;
    into_rows(cpu.empty(input.dtype(), input.shape())?, attention.width, heads)
}

pub(super) fn forward_block(
    cpu: &Cpu,
    attention: Attention<'_>,
    input: View<'_>,
    keys: KeyBlock<'_>,
    output: ViewMut<'_>,
    log_sums: ViewMut<'_>,
) -> Result<()> {
    let so_far = Attended { output: output.view(), log_sums: log_sums.view() };
    attention.check_block(input, keys, DType::F32, so_far)?;
    let inputs = Inputs { keys, ..Inputs::of_rows(attention, input) };
    let (heads, _) = run(cpu, attention, inputs, Probabilities::default(), |it| it.forward(false))?;
    let (width, strides) = (attention.width, [so_far.output.stride(), so_far.log_sums.stride()]);
    let (output, log_sums) = (output.host::<f32>()?, log_sums.host::<f32>()?);
    for head in heads {
        let tokens = head.values.chunks(width).zip(head.log_sums).zip(head.first_token..);
        for ((values, own), token) in tokens {
            let log_sum = &mut log_sums[token * strides[1] + head.place];
            let peak = log_sum.max(own);
            let (old, new) = (exp(*log_sum - peak), exp(own - peak));
            let total = old + new;
            *log_sum = peak + total.ln();
            let merged = &mut output[token * strides[0] + head.place * width..][..width];
            merged.iter_mut().zip(values).for_each(|(x, y)| *x = (*x * old + y * new) / total);
        }
    }
    Ok(())
}

pub(super) fn backward_block(
    cpu: &Cpu,
    attention: Attention<'_>,
    input: View<'_>,
    keys: KeyBlock<'_>,
    result: Attended<'_>,
    upstream: View<'_>,
) -> Result<Tensor> {
    attention.check_block(input, keys, input.dtype(), result)?;
    let inputs = Inputs { keys, ..Inputs::of_rows(attention, input) };
    let whole = Whole { output: &Wide::of(result.output)?, log_sums: &Wide::of(result.log_sums)? };
    let upstream = Wide::of(upstream)?;
    let work = |task: &mut Task<'_>| task.backward(upstream.matrix(), Some(whole));
    let (heads, _) = run(cpu, attention, inputs, Probabilities::default(), work)?;
    into_rows(cpu.empty(DType::F32, input.shape())?, attention.width, heads)
}

/// Runs `work` on every task.
fn run(
    cpu: &Cpu,
    attention: Attention<'_>,
    Inputs { queries, keys, past }: Inputs<'_>,
    Probabilities(kept): Probabilities,
    work: impl Fn(&mut Task<'_>) -> Result<Vec<Head>> + Sync,
) -> Result<(Vec<Head>, Probabilities)> {
    let Attention { key_values, sequences, .. } = attention;
    let (queries, keys_and_values) = (Wide::of(queries)?, Wide::of(keys.key_values)?);
    let (query_rope, key_rope) = (attention.rope.host()?, keys.rope.host()?);
    let mut kept = kept.into_iter();
    let tasks = (0..sequences.len() * key_values).map(|number| {
        let tokens = sequences[number / key_values].clone();
        Task {
            attention,
            query_rope,
            key_rope,
            key_head: number % key_values,
            queries: queries.matrix().rows(tokens.clone()),
            key_values: keys_and_values.matrix().rows(tokens.start..tokens.end + past),
            past,
            are_keys_later: keys.is_later,
            kept: kept.next().unwrap_or_default(),
            tokens,
        }
    });
    let done = cpu.threads.map(tasks, |mut task| work(&mut task).map(|heads| (heads, task.kept)));
    let (heads, kept): (Vec<_>, _) = done.into_iter().collect::<Result<_>>()?;
    Ok((heads.into_iter().flatten().collect(), Probabilities(kept)))
}

/// Puts each head in its place in `rows`.
fn into_rows(mut rows: Tensor, width: usize, heads: Vec<Head>) -> Result<Tensor> {
    store(rows.view_mut(), false, |output| {
        for Head { first_token, place, values, .. } in heads {
            let rows = output.values[first_token * output.stride..].chunks_mut(output.stride);
            for (row, values) in rows.zip(values.chunks(width)) {
                row[place * width..][..width].copy_from_slice(values);
            }
        }
    })?;
    Ok(rows)
}

impl<'a> Task<'a> {
    fn query_heads(&self) -> Range<usize> {
        let sharing = self.attention.queries / self.attention.key_values;
        self.key_head * sharing..(self.key_head + 1) * sharing
    }

    fn values(&self) -> Matrix<'a> {
        self.head(self.key_values, self.attention.key_values + self.key_head)
    }

    fn head<'m>(&self, rows: Matrix<'m>, place: usize) -> Matrix<'m> {
        rows.columns(place * self.attention.width..(place + 1) * self.attention.width)
    }

    fn result(&self, place: usize, values: Vec<f32>) -> Head {
        Head { first_token: self.tokens.start, place, values, log_sums: Vec::new() }
    }

    /// Rotates each head forward by its row of `rope`, or back if `direction` is -1.
    fn rotate(&self, heads: &mut [f32], rope: &[f32], direction: f32) {
        let width = self.attention.width;
        for (head, angles) in heads.chunks_mut(width).zip(rope.chunks(width)) {
            let (firsts, seconds) = head.split_at_mut(width / 2);
            let (cosines, sines) = angles.split_at(width / 2);
            for ((x, y), (cos, sin)) in
                firsts.iter_mut().zip(seconds).zip(cosines.iter().zip(sines))
            {
                let sin = sin * direction;
                (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
            }
        }
    }

    fn rotated(&self, head: Matrix<'_>, rope: &[f32], positions: Range<usize>) -> Vec<f32> {
        let mut values = Vec::with_capacity(positions.len() * self.attention.width);
        (0..positions.len()).for_each(|row| values.extend_from_slice(head.row(row)));
        self.rotate(&mut values, &rope[positions.start * self.attention.width..], 1.0);
        values
    }

    fn rotated_queries(&self, place: usize) -> Vec<f32> {
        let positions = self.past..self.past + self.tokens.len();
        self.rotated(self.head(self.queries, place), self.query_rope, positions)
    }

    fn rotated_keys(&self) -> Vec<f32> {
        let positions = 0..self.past + self.tokens.len();
        self.rotated(self.head(self.key_values, self.key_head), self.key_rope, positions)
    }

    /// The keys that any of these queries sees.
    fn seen_by(&self, queries: &Range<usize>) -> Range<usize> {
        self.attention.seen_by(self.past + queries.start..self.past + queries.end)
    }

    fn zeros(&self) -> Vec<f32> {
        vec![0.0; self.tokens.len() * self.attention.width]
    }

    fn blocks(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let len = self.tokens.len();
        (0..len).step_by(BLOCK).map(move |start| start..len.min(start + BLOCK))
    }

    /// Stores the attention of a block of queries to the keys that it sees. `normalize` turns the scores of
    /// the query of this number into probabilities.
    fn weigh(
        &self,
        queries: &[f32],
        keys: &[f32],
        block: &Range<usize>,
        into: &mut Vec<f32>,
        mut normalize: impl FnMut(usize, &mut [f32]),
    ) -> Result<()> {
        let queries = Matrix::new(queries, self.attention.width).rows(block.clone());
        let seen = self.seen_by(block);
        let keys = Matrix::new(keys, self.attention.width).rows(seen.clone());
        into.resize(block.len() * seen.len(), 0.0);
        multiply(set(into, seen.len()), self.attention.scale(), queries, keys.transposed())?;
        for (row, query) in into.chunks_mut(seen.len()).zip(block.clone()) {
            let own = self.seen_by(&(query..query + 1));
            let start = own.start - seen.start;
            let end = own.end - seen.start - usize::from(self.are_keys_later);
            normalize(query, &mut row[start..end]);
            row[..start].fill(0.0);
            row[end..].fill(0.0);
        }
        Ok(())
    }

    fn forward(&mut self, keeps: bool) -> Result<Vec<Head>> {
        let width = self.attention.width;
        let (keys, values) = (self.rotated_keys(), self.values());
        let (mut weights, mut outputs) = (Vec::new(), Vec::new());
        for place in self.query_heads() {
            let queries = self.rotated_queries(place);
            let (mut output, mut log_sums) = (self.zeros(), Vec::new());
            for block in self.blocks() {
                let normalize = |_, scores: &mut [f32]| log_sums.push(softmax(scores));
                self.weigh(&queries, &keys, &block, &mut weights, normalize)?;
                let into = set(&mut output[block.start * width..], width);
                let seen = self.seen_by(&block);
                multiply(into, 1.0, Matrix::new(&weights, seen.len()), values.rows(seen))?;
                if keeps {
                    self.kept.push(std::mem::take(&mut weights));
                }
            }
            outputs.push(Head { log_sums, ..self.result(place, output) });
        }
        Ok(outputs)
    }

    /// If the keys are only some of those that the queries have seen, it needs the result of the `whole`.
    fn backward(&mut self, upstream: Matrix<'_>, whole: Option<Whole<'_>>) -> Result<Vec<Head>> {
        let (upstream, first_token) = (upstream.rows(self.tokens.clone()), self.tokens.start);
        let (width, scale) = (self.attention.width, self.attention.scale());
        let (keys, values) = (self.rotated_keys(), self.values());
        let (mut of_keys, mut of_values) = (self.zeros(), self.zeros());
        let (mut weights, mut of_scores, mut gradients) = (Vec::new(), Vec::new(), Vec::new());
        let mut kept = std::mem::take(&mut self.kept).into_iter();
        for place in self.query_heads() {
            let queries = self.rotated_queries(place);
            let mut of_queries = self.zeros();
            for block in self.blocks() {
                let seen_keys = self.seen_by(&block);
                let (first, seen) = (seen_keys.start * width, seen_keys.len());
                let upstream = self.head(upstream, place).rows(block.clone());
                let normalize = |query, scores: &mut [f32]| match whole {
                    Some(it) => {
                        partial_softmax(scores, it.log_sums.row(first_token + query)[place])
                    }
                    None => _ = softmax(scores),
                };
                match kept.next() {
                    Some(kept) => weights = kept,
                    None => self.weigh(&queries, &keys, &block, &mut weights, normalize)?,
                }
                let by_key = Matrix::new(&weights, seen).transposed();
                multiply(add_to(&mut of_values[first..], width), 1.0, by_key, upstream)?;
                of_scores.resize(weights.len(), 0.0);
                multiply(
                    set(&mut of_scores, seen),
                    1.0,
                    upstream,
                    values.rows(seen_keys.clone()).transposed(),
                )?;
                let rows = of_scores.chunks_mut(seen).zip(weights.chunks(seen));
                for (number, (row, weights)) in rows.enumerate() {
                    let mean = match whole {
                        Some(it) => {
                            let output = self.head(it.output.matrix(), place);
                            dot(
                                upstream.row(number),
                                output.row(first_token + block.start + number),
                            )
                        }
                        None => dot(row, weights),
                    };
                    row.iter_mut().zip(weights).for_each(|(x, weight)| *x = (*x - mean) * weight);
                }
                let of_scores = Matrix::new(&of_scores, seen);
                let into = set(&mut of_queries[block.start * width..], width);
                multiply(into, scale, of_scores, Matrix::new(&keys, width).rows(seen_keys))?;
                let queries = Matrix::new(&queries, width).rows(block);
                multiply(
                    add_to(&mut of_keys[first..], width),
                    scale,
                    of_scores.transposed(),
                    queries,
                )?;
            }
            self.rotate(&mut of_queries, self.query_rope, -1.0);
            gradients.push(self.result(place, of_queries));
        }
        self.rotate(&mut of_keys, self.key_rope, -1.0);
        let key_place = self.attention.queries + self.key_head;
        gradients.push(self.result(key_place, of_keys));
        gradients.push(self.result(key_place + self.attention.key_values, of_values));
        Ok(gradients)
    }
}

fn set(values: &mut [f32], stride: usize) -> Product<'_> {
    Product { values, stride, adds: false }
}

fn add_to(values: &mut [f32], stride: usize) -> Product<'_> {
    Product { values, stride, adds: true }
}

/// Tasks already run in parallel, so their products do not.
fn multiply(into: Product<'_>, scale: f32, left: Matrix<'_>, right: Matrix<'_>) -> Result<()> {
    into.store(&Threads::INLINE, scale, left, right)
}
