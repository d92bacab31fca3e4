use std::ops::Range;
use std::sync::Arc;

use candle_core::{Result, Shape, Tensor};

use super::rope::Rope;
use super::{Op, Pool, Tape};
use crate::nn::math::{dot, softmax};
use crate::nn::matmul::{Matrix, Product};
use crate::nn::{self, Pass};

/// Queries scored at a time. Keys after the last of them are skipped, and scores stay in the cache.
const BLOCK: usize = 64;

/// Causal grouped-query attention with rotary positions, over sequences that lie end to end. All
/// layers of a pass can share one.
#[derive(Clone, Debug)]
pub struct Attention {
    heads: usize,
    key_value_heads: usize,
    head_width: usize,
    sequences: Arc<[Range<usize>]>,
    rope: Arc<Rope>,
}

impl Pass {
    /// Each input row holds all query heads, then all key heads, then all value heads. Each output
    /// row holds one result for each query head. Scores are computed again in the backward pass.
    pub fn attention(&self, input: &Tensor, attention: &Attention) -> nn::Result<Tensor> {
        self.apply(attention.clone(), Some(input))
    }
}

/// One key and value head of one sequence, with the query heads that share it.
struct Task<'a> {
    attention: &'a Attention,
    tokens: Range<usize>,
    key_head: usize,
    rows: Matrix<'a>,
}

/// The values of one head over a task's tokens, and its place among a row's heads.
type Head = (usize, Vec<f32>);

impl Attention {
    /// For sequences of these `lengths`, with `rope_theta` as the base of the rotary frequencies.
    pub fn new(
        heads: usize,
        key_value_heads: usize,
        head_width: usize,
        rope_theta: f64,
        lengths: &[usize],
    ) -> nn::Result<Self> {
        let divides = heads > 0 && heads.is_multiple_of(key_value_heads);
        if !divides || head_width == 0 || !head_width.is_multiple_of(2) {
            let problem =
                format!("{heads} heads of width {head_width} cannot share {key_value_heads} keys");
            return Err(candle_core::Error::Msg(problem).into());
        }
        let mut end = 0;
        let sequences = lengths.iter().filter(|&&len| len > 0).map(|len| {
            end += len;
            end - len..end
        });
        let rope = Rope::new(head_width, rope_theta, lengths.iter().copied().max().unwrap_or(0));
        let (sequences, rope) = (sequences.collect(), Arc::new(rope));
        Ok(Self { heads, key_value_heads, head_width, sequences, rope })
    }

    fn scale(&self) -> f32 {
        (self.head_width as f32).sqrt().recip()
    }

    /// Runs `work` on every task, and stores the heads that it gives in `output`.
    fn run(
        &self,
        pool: &Pool,
        input: Matrix<'_>,
        output: &mut [f32],
        work: impl Fn(&Task<'_>) -> Result<Vec<Head>> + Sync,
    ) -> Result<()> {
        let tasks = self.sequences.iter().flat_map(|tokens| {
            let rows = input.rows(tokens.clone());
            let task =
                move |key_head| Task { attention: self, tokens: tokens.clone(), key_head, rows };
            (0..self.key_value_heads).map(task)
        });
        let width = output.len() / self.sequences.last().map_or(1, |last| last.end);
        for (first_token, heads) in pool.map(tasks, |task| (task.tokens.start, work(&task))) {
            for (place, values) in heads? {
                let rows = output[first_token * width..].chunks_mut(width);
                for (row, values) in rows.zip(values.chunks(self.head_width)) {
                    row[place * self.head_width..][..self.head_width].copy_from_slice(values);
                }
            }
        }
        Ok(())
    }
}

impl<'a> Task<'a> {
    fn query_heads(&self) -> Range<usize> {
        let sharing = self.attention.heads / self.attention.key_value_heads;
        self.key_head * sharing..(self.key_head + 1) * sharing
    }

    /// The places of the key and the value head in a row.
    fn places(&self) -> (usize, usize) {
        let key = self.attention.heads + self.key_head;
        (key, key + self.attention.key_value_heads)
    }

    fn head(&self, rows: Matrix<'a>, place: usize) -> Matrix<'a> {
        let width = self.attention.head_width;
        rows.columns(place * width..(place + 1) * width)
    }

    fn turned(&self, place: usize) -> Vec<f32> {
        let (head, mut values) = (self.head(self.rows, place), self.zeros());
        let rows = values.chunks_mut(self.attention.head_width).enumerate();
        rows.for_each(|(token, row)| row.copy_from_slice(head.row(token)));
        self.attention.rope.turn(&mut values, 1.0);
        values
    }

    fn zeros(&self) -> Vec<f32> {
        vec![0.0; self.tokens.len() * self.attention.head_width]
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
        let [queries, keys] = [queries, keys].map(|v| Matrix::new(v, self.attention.head_width));
        into.resize(block.len() * block.end, 0.0);
        let (queries, keys) = (queries.rows(block.clone()), keys.rows(0..block.end).transposed());
        multiply((into, block.end, false), self.attention.scale(), queries, keys)?;
        for (row, query) in into.chunks_mut(block.end).zip(block.clone()) {
            let (seen, future) = row.split_at_mut(query + 1);
            softmax(seen);
            future.fill(0.0);
        }
        Ok(())
    }

    fn forward(&self) -> Result<Vec<Head>> {
        let ((key, value), width) = (self.places(), self.attention.head_width);
        let (keys, values, mut weights) =
            (self.turned(key), self.head(self.rows, value), Vec::new());
        let attend = |place| {
            let (queries, mut output) = (self.turned(place), self.zeros());
            for block in self.blocks() {
                self.weigh(&queries, &keys, &block, &mut weights)?;
                let into = (&mut output[block.start * width..], width, false);
                multiply(into, 1.0, Matrix::new(&weights, block.end), values.rows(0..block.end))?;
            }
            Ok((place, output))
        };
        self.query_heads().map(attend).collect()
    }

    fn backward(&self, upstream: Matrix<'a>) -> Result<Vec<Head>> {
        let ((key, value), width) = (self.places(), self.attention.head_width);
        let (keys, values) = (self.turned(key), self.head(self.rows, value));
        let (mut of_keys, mut of_values) = (self.zeros(), self.zeros());
        let (mut weights, mut of_scores, mut gradients) = (Vec::new(), Vec::new(), Vec::new());
        for place in self.query_heads() {
            let (queries, mut of_queries) = (self.turned(place), self.zeros());
            for block in self.blocks() {
                let (seen, upstream) = (block.end, self.head(upstream, place).rows(block.clone()));
                self.weigh(&queries, &keys, &block, &mut weights)?;
                let by_key = Matrix::new(&weights, seen).transposed();
                multiply((&mut of_values, width, true), 1.0, by_key, upstream)?;

                of_scores.resize(weights.len(), 0.0);
                let values = values.rows(0..seen).transposed();
                multiply((&mut of_scores, seen, false), 1.0, upstream, values)?;
                for (row, weights) in of_scores.chunks_mut(seen).zip(weights.chunks(seen)) {
                    let mean = dot(row, weights);
                    row.iter_mut().zip(weights).for_each(|(x, weight)| *x = (*x - mean) * weight);
                }

                let (of_scores, scale) = (Matrix::new(&of_scores, seen), self.attention.scale());
                let into = (&mut of_queries[block.start * width..], width, false);
                multiply(into, scale, of_scores, Matrix::new(&keys, width).rows(0..seen))?;
                let queries = Matrix::new(&queries, width).rows(block);
                multiply((&mut of_keys, width, true), scale, of_scores.transposed(), queries)?;
            }
            self.attention.rope.turn(&mut of_queries, -1.0);
            gradients.push((place, of_queries));
        }
        self.attention.rope.turn(&mut of_keys, -1.0);
        gradients.extend([(key, of_keys), (value, of_values)]);
        Ok(gradients)
    }
}

/// Tasks already run in parallel, so their products do not.
fn multiply(
    (values, stride, adds): (&mut [f32], usize, bool),
    scale: f32,
    left: Matrix<'_>,
    right: Matrix<'_>,
) -> Result<()> {
    Product { values, stride, adds }.store(&Pool::INLINE, scale, left, right)
}

impl Op for Attention {
    fn output_shape(&self, tokens: usize, width: usize) -> Result<Shape> {
        let all_heads = self.heads + 2 * self.key_value_heads;
        let expected =
            (self.sequences.last().map_or(0, |last| last.end), all_heads * self.head_width);
        if (tokens, width) != expected {
            candle_core::bail!("attention takes the shape {expected:?}, not {:?}", (tokens, width));
        }
        Ok((tokens, self.heads * self.head_width).into())
    }

    fn forward(&self, pool: &Pool, input: &[f32], width: usize, output: &mut [f32]) -> Result<()> {
        self.run(pool, Matrix::new(input, width), output, |task| task.forward())
    }

    fn backward(
        &self,
        tape: &Tape,
        input: &[f32],
        width: usize,
        output_gradient: &[f32],
        input_gradient: &mut [f32],
    ) -> Result<()> {
        let upstream = Matrix::new(output_gradient, self.heads * self.head_width);
        let backward = |task: &Task<'_>| task.backward(upstream.rows(task.tokens.clone()));
        self.run(tape.pool(), Matrix::new(input, width), input_gradient, backward)
    }

    fn plain(&self, input: &Tensor, _: &[Tensor]) -> Result<Tensor> {
        let (shared, device) = (self.key_value_heads, input.device());
        let sharers: Vec<_> = (0..self.heads).map(|h| (h / (self.heads / shared)) as u32).collect();
        let sharers = Tensor::new(sharers, device)?;
        let attend = |tokens: &Range<usize>| {
            let len = tokens.len();
            let rows = input.narrow(0, tokens.start, len)?.reshape((len, (), self.head_width))?;
            let heads = |first, count| rows.narrow(1, first, count)?.transpose(0, 1)?.contiguous();
            let queries = self.rope.plain(&heads(0, self.heads)?)?;
            let keys = self.rope.plain(&heads(self.heads, shared)?)?.index_select(&sharers, 0)?;
            let values = heads(self.heads + shared, shared)?.index_select(&sharers, 0)?;
            let hidden = |at| if at % len > at / len { f32::NEG_INFINITY } else { 0.0 };
            let mask =
                Tensor::from_iter((0..len * len).map(hidden), device)?.reshape((len, len))?;
            let scores = (queries.matmul(&keys.t()?)? * f64::from(self.scale()))?;
            let weights = candle_nn::ops::softmax(&scores.broadcast_add(&mask)?, 2)?;
            weights.matmul(&values)?.transpose(0, 1)?.reshape((len, ()))
        };
        Tensor::cat(&self.sequences.iter().map(attend).collect::<Result<Vec<_>>>()?, 0)
    }
}
