//! Attention as products over blocks of queries, with a task for each sequence and key head.

use std::ops::Range;

use super::math::{dot, softmax};
use super::matmul::{Matrix, Product};
use super::widen::{Wide, store};
use super::{Cpu, Threads};
use crate::Result;
use crate::compute::{Attention, Kernels, Probabilities, Tensor, View};

/// Queries scored at a time. Keys that none of them sees are skipped, and scores stay in the cache.
const BLOCK: usize = 64;

/// One key and value head of one sequence, with the query heads that share it.
struct Task<'a> {
    attention: Attention<'a>,
    rope: &'a [f32],
    tokens: Range<usize>,
    key_head: usize,
    queries: Matrix<'a>,
    /// The key heads and then the value heads, of `past` earlier tokens too.
    key_values: Matrix<'a>,
    past: usize,
    /// The probabilities of each of its heads and blocks, if they are kept.
    kept: Vec<Vec<f32>>,
}

/// The place of a head among a row's heads, and its values over a task's tokens.
type Head = (usize, Vec<f32>);

struct Inputs<'a> {
    queries: View<'a>,
    key_values: View<'a>,
    /// The rows of `key_values` before that of the first query.
    past: usize,
}

impl<'a> Inputs<'a> {
    fn of_rows(attention: Attention<'_>, rows: View<'a>) -> Self {
        let edge = attention.queries * attention.width;
        Self { queries: rows.columns(0..edge), key_values: rows.columns(edge..usize::MAX), past: 0 }
    }
}

pub(super) fn forward(
    cpu: &Cpu,
    attention: Attention<'_>,
    input: View<'_>,
    keeps: bool,
) -> Result<(Tensor, Probabilities)> {
    let inputs = Inputs::of_rows(attention, input);
    run(cpu, attention, inputs, attention.queries, Probabilities::default(), |task| {
        task.forward(keeps)
    })
}

pub(super) fn cached(
    cpu: &Cpu,
    attention: Attention<'_>,
    queries: View<'_>,
    cache: View<'_>,
) -> Result<Tensor> {
    let inputs = Inputs { queries, key_values: cache, past: attention.past(queries, cache)? };
    let tokens = 0..queries.shape()[0];
    let attention = Attention { sequences: std::slice::from_ref(&tokens), ..attention };
    let work = |task: &mut Task<'_>| task.forward(false);
    Ok(run(cpu, attention, inputs, attention.queries, Probabilities::default(), work)?.0)
}

pub(super) fn backward(
    cpu: &Cpu,
    attention: Attention<'_>,
    input: View<'_>,
    kept: Probabilities,
    upstream: View<'_>,
) -> Result<Tensor> {
    let upstream = Wide::of(upstream)?;
    let heads = attention.queries + 2 * attention.key_values;
    let work = |task: &mut Task<'_>| task.backward(upstream.matrix().rows(task.tokens.clone()));
    Ok(run(cpu, attention, Inputs::of_rows(attention, input), heads, kept, work)?.0)
}

/// Runs `work` on every task, and puts the heads that it gives into rows of `heads` heads.
fn run(
    cpu: &Cpu,
    attention: Attention<'_>,
    inputs: Inputs<'_>,
    heads: usize,
    Probabilities(kept): Probabilities,
    work: impl Fn(&mut Task<'_>) -> Result<Vec<Head>> + Sync,
) -> Result<(Tensor, Probabilities)> {
    let Attention { key_values, width, sequences, .. } = attention;
    let mut output =
        cpu.empty(inputs.queries.dtype(), [inputs.queries.shape()[0], heads * width])?;
    let (queries, keys_and_values) = (Wide::of(inputs.queries)?, Wide::of(inputs.key_values)?);
    let (rope, mut kept) = (attention.rope.host()?, kept.into_iter());
    let tasks = (0..sequences.len() * key_values).map(|number| {
        let tokens = sequences[number / key_values].clone();
        Task {
            attention,
            rope,
            key_head: number % key_values,
            queries: queries.matrix().rows(tokens.clone()),
            key_values: keys_and_values.matrix().rows(tokens.start..tokens.end + inputs.past),
            past: inputs.past,
            kept: kept.next().unwrap_or_default(),
            tokens,
        }
    });
    let done = cpu.threads.map(tasks, |mut task| work(&mut task).map(|heads| (task, heads)));
    let done = done.into_iter().collect::<Result<Vec<_>>>()?;
    store(output.view_mut(), false, |output| {
        for (task, heads) in &done {
            for (place, values) in heads {
                let rows =
                    output.values[task.tokens.start * output.stride..].chunks_mut(output.stride);
                for (row, values) in rows.zip(values.chunks(width)) {
                    row[place * width..][..width].copy_from_slice(values);
                }
            }
        }
    })?;
    Ok((output, Probabilities(done.into_iter().map(|(task, _)| task.kept).collect())))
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

    /// Rotates the heads of the positions from `first` on forward, or back if `direction` is -1.
    fn rotate(&self, heads: &mut [f32], first: usize, direction: f32) {
        let width = self.attention.width;
        for (head, angles) in heads.chunks_mut(width).zip(self.rope.chunks(width).skip(first)) {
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

    fn rotated(&self, head: Matrix<'_>, positions: Range<usize>) -> Vec<f32> {
        let mut values = Vec::with_capacity(positions.len() * self.attention.width);
        (0..positions.len()).for_each(|row| values.extend_from_slice(head.row(row)));
        self.rotate(&mut values, positions.start, 1.0);
        values
    }

    fn rotated_queries(&self, place: usize) -> Vec<f32> {
        self.rotated(self.head(self.queries, place), self.past..self.past + self.tokens.len())
    }

    fn rotated_keys(&self) -> Vec<f32> {
        self.rotated(self.head(self.key_values, self.key_head), 0..self.past + self.tokens.len())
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

    /// Stores the attention of a block of queries to the keys that it sees.
    fn weigh(
        &self,
        queries: &[f32],
        keys: &[f32],
        block: &Range<usize>,
        into: &mut Vec<f32>,
    ) -> Result<()> {
        let queries = Matrix::new(queries, self.attention.width).rows(block.clone());
        let seen = self.seen_by(block);
        let keys = Matrix::new(keys, self.attention.width).rows(seen.clone());
        into.resize(block.len() * seen.len(), 0.0);
        multiply(set(into, seen.len()), self.attention.scale(), queries, keys.transposed())?;
        for (row, query) in into.chunks_mut(seen.len()).zip(block.clone()) {
            let own = self.seen_by(&(query..query + 1));
            let (start, end) = (own.start - seen.start, own.end - seen.start);
            softmax(&mut row[start..end]);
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
            let mut output = self.zeros();
            for block in self.blocks() {
                self.weigh(&queries, &keys, &block, &mut weights)?;
                let into = set(&mut output[block.start * width..], width);
                let seen = self.seen_by(&block);
                multiply(into, 1.0, Matrix::new(&weights, seen.len()), values.rows(seen))?;
                if keeps {
                    self.kept.push(std::mem::take(&mut weights));
                }
            }
            outputs.push((place, output));
        }
        Ok(outputs)
    }

    fn backward(&mut self, upstream: Matrix<'_>) -> Result<Vec<Head>> {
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
                match kept.next() {
                    Some(kept) => weights = kept,
                    None => self.weigh(&queries, &keys, &block, &mut weights)?,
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
                for (row, weights) in of_scores.chunks_mut(seen).zip(weights.chunks(seen)) {
                    let mean = dot(row, weights);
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
            self.rotate(&mut of_queries, 0, -1.0);
            gradients.push((place, of_queries));
        }
        self.rotate(&mut of_keys, 0, -1.0);
        let key_place = self.attention.queries + self.key_head;
        gradients
            .extend([(key_place, of_keys), (key_place + self.attention.key_values, of_values)]);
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
