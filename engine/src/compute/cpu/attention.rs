//! Attention as products over blocks of queries, with a task for each sequence and key head.

use std::ops::Range;

use super::math::{dot, softmax};
use super::matmul::{Matrix, Product};
use super::widen::{Wide, store};
use super::{Cpu, Threads};
use crate::Result;
use crate::compute::{Attention, Kernels, Probabilities, Tensor, View};

/// Queries scored at a time. Keys after the last of them are skipped, and scores stay in the cache.
const BLOCK: usize = 64;

/// One key and value head of one sequence, with the query heads that share it.
struct Task<'a> {
    attention: Attention<'a>,
    rope: &'a [f32],
    tokens: Range<usize>,
    key_head: usize,
    rows: Matrix<'a>,
    /// The probabilities of each of its heads and blocks, if they are kept.
    kept: Vec<Vec<f32>>,
}

/// The place of a head among a row's heads, and its values over a task's tokens.
type Head = (usize, Vec<f32>);

pub(super) fn forward(
    cpu: &Cpu,
    attention: Attention<'_>,
    input: View<'_>,
    keeps: bool,
) -> Result<(Tensor, Probabilities)> {
    run(cpu, attention, input, attention.queries, Probabilities::default(), |task| {
        task.forward(keeps)
    })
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
    Ok(run(cpu, attention, input, heads, kept, work)?.0)
}

/// Runs `work` on every task, and puts the heads that it gives into rows of `heads` heads.
fn run(
    cpu: &Cpu,
    attention: Attention<'_>,
    input: View<'_>,
    heads: usize,
    Probabilities(kept): Probabilities,
    work: impl Fn(&mut Task<'_>) -> Result<Vec<Head>> + Sync,
) -> Result<(Tensor, Probabilities)> {
    let Attention { key_values, width, sequences, .. } = attention;
    let mut output = cpu.empty(input.dtype(), [input.shape()[0], heads * width])?;
    let (input, rope) = (Wide::of(input)?, attention.rope.host()?);
    let mut kept = kept.into_iter();
    let tasks = (0..sequences.len() * key_values).map(|number| {
        let tokens = sequences[number / key_values].clone();
        let rows = input.matrix().rows(tokens.clone());
        let kept = kept.next().unwrap_or_default();
        Task { attention, rope, tokens, key_head: number % key_values, rows, kept }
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

impl Task<'_> {
    fn query_heads(&self) -> Range<usize> {
        let sharing = self.attention.queries / self.attention.key_values;
        self.key_head * sharing..(self.key_head + 1) * sharing
    }

    fn key_place(&self) -> usize {
        self.attention.queries + self.key_head
    }

    fn value_place(&self) -> usize {
        self.key_place() + self.attention.key_values
    }

    fn head<'m>(&self, rows: Matrix<'m>, place: usize) -> Matrix<'m> {
        rows.columns(place * self.attention.width..(place + 1) * self.attention.width)
    }

    /// Rotates the heads of consecutive positions forward, or back if `direction` is -1.
    fn rotate(&self, heads: &mut [f32], direction: f32) {
        let width = self.attention.width;
        for (head, angles) in heads.chunks_mut(width).zip(self.rope.chunks(width)) {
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

    fn rotated(&self, place: usize) -> Vec<f32> {
        let head = self.head(self.rows, place);
        let mut values = Vec::with_capacity(self.tokens.len() * self.attention.width);
        (0..self.tokens.len()).for_each(|token| values.extend_from_slice(head.row(token)));
        self.rotate(&mut values, 1.0);
        values
    }

    fn zeros(&self) -> Vec<f32> {
        vec![0.0; self.tokens.len() * self.attention.width]
    }

    fn blocks(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let len = self.tokens.len();
        (0..len).step_by(BLOCK).map(move |start| start..len.min(start + BLOCK))
    }

    /// Stores the attention of a block of queries to the keys up to the block's end.
    fn weigh(
        &self,
        queries: &[f32],
        keys: &[f32],
        block: &Range<usize>,
        into: &mut Vec<f32>,
    ) -> Result<()> {
        let queries = Matrix::new(queries, self.attention.width).rows(block.clone());
        let keys = Matrix::new(keys, self.attention.width).rows(0..block.end);
        into.resize(block.len() * block.end, 0.0);
        multiply(set(into, block.end), self.attention.scale(), queries, keys.transposed())?;
        for (row, query) in into.chunks_mut(block.end).zip(block.clone()) {
            let (seen, future) = row.split_at_mut(query + 1);
            softmax(seen);
            future.fill(0.0);
        }
        Ok(())
    }

    fn forward(&mut self, keeps: bool) -> Result<Vec<Head>> {
        let width = self.attention.width;
        let keys = self.rotated(self.key_place());
        let values = self.head(self.rows, self.value_place());
        let (mut weights, mut outputs) = (Vec::new(), Vec::new());
        for place in self.query_heads() {
            let queries = self.rotated(place);
            let mut output = self.zeros();
            for block in self.blocks() {
                self.weigh(&queries, &keys, &block, &mut weights)?;
                let into = set(&mut output[block.start * width..], width);
                multiply(into, 1.0, Matrix::new(&weights, block.end), values.rows(0..block.end))?;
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
        let keys = self.rotated(self.key_place());
        let values = self.head(self.rows, self.value_place());
        let (mut of_keys, mut of_values) = (self.zeros(), self.zeros());
        let (mut weights, mut of_scores, mut gradients) = (Vec::new(), Vec::new(), Vec::new());
        let mut kept = std::mem::take(&mut self.kept).into_iter();
        for place in self.query_heads() {
            let queries = self.rotated(place);
            let mut of_queries = self.zeros();
            for block in self.blocks() {
                let seen = block.end;
                let upstream = self.head(upstream, place).rows(block.clone());
                match kept.next() {
                    Some(kept) => weights = kept,
                    None => self.weigh(&queries, &keys, &block, &mut weights)?,
                }
                let by_key = Matrix::new(&weights, seen).transposed();
                multiply(add_to(&mut of_values, width), 1.0, by_key, upstream)?;
                of_scores.resize(weights.len(), 0.0);
                multiply(
                    set(&mut of_scores, seen),
                    1.0,
                    upstream,
                    values.rows(0..seen).transposed(),
                )?;
                for (row, weights) in of_scores.chunks_mut(seen).zip(weights.chunks(seen)) {
                    let mean = dot(row, weights);
                    row.iter_mut().zip(weights).for_each(|(x, weight)| *x = (*x - mean) * weight);
                }
                let of_scores = Matrix::new(&of_scores, seen);
                let into = set(&mut of_queries[block.start * width..], width);
                multiply(into, scale, of_scores, Matrix::new(&keys, width).rows(0..seen))?;
                let queries = Matrix::new(&queries, width).rows(block);
                multiply(add_to(&mut of_keys, width), scale, of_scores.transposed(), queries)?;
            }
            self.rotate(&mut of_queries, -1.0);
            gradients.push((place, of_queries));
        }
        self.rotate(&mut of_keys, -1.0);
        gradients.extend([(self.key_place(), of_keys), (self.value_place(), of_values)]);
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
