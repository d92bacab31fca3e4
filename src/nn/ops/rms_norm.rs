use candle_core::{Result, Shape, Tensor};

use super::{Op, Pool, Tape};
use crate::nn::math::dot;
use crate::nn::{self, Parameter, Pass};

impl Pass {
    /// Divides each row by the root of `eps` plus its mean square, and multiplies it by `weight`.
    pub fn rms_norm(&self, input: &Tensor, weight: &Parameter, eps: f64) -> nn::Result<Tensor> {
        self.apply(RmsNorm { weight: [weight.clone()], eps }, Some(input))
    }
}

struct RmsNorm {
    weight: [Parameter; 1],
    eps: f64,
}

impl RmsNorm {
    fn scale_of(&self, row: &[f32]) -> f32 {
        (dot(row, row) / row.len() as f32 + self.eps as f32).sqrt().recip()
    }
}

impl Op for RmsNorm {
    fn parameters(&self) -> &[Parameter] {
        &self.weight
    }

    fn output_shape(&self, tokens: usize, width: usize) -> Result<Shape> {
        if self.weight[0].shape() != [width] {
            candle_core::bail!("{:?} does not take inputs of width {width}", self.weight[0]);
        }
        Ok((tokens, width).into())
    }

    fn forward(&self, pool: &Pool, input: &[f32], width: usize, output: &mut [f32]) -> Result<()> {
        let weight = self.weight[0].values()?;
        let weight = &weight[..];
        pool.map(output.chunks_mut(width).zip(input.chunks(width)), |(output, row)| {
            let scale = self.scale_of(row);
            for ((output, value), weight) in output.iter_mut().zip(row).zip(weight) {
                *output = value * scale * weight;
            }
        });
        Ok(())
    }

    fn backward(
        &self,
        tape: &Tape,
        input: &[f32],
        width: usize,
        output_gradient: &[f32],
        input_gradient: &mut [f32],
    ) -> Result<()> {
        let weight = self.weight[0].values()?;
        let weight = &weight[..];
        let rows = || input.chunks(width).zip(output_gradient.chunks(width));
        let tasks = input_gradient.chunks_mut(width).zip(rows());
        let scales = tape.pool().map(tasks, |(gradient, (row, upstream))| {
            for ((gradient, upstream), weight) in gradient.iter_mut().zip(upstream).zip(weight) {
                *gradient = upstream * weight;
            }
            // The part along the row itself changes only the row's length, which the norm removes.
            let scale = self.scale_of(row);
            let along = dot(gradient, row) * scale * scale / width as f32;
            for (gradient, value) in gradient.iter_mut().zip(row) {
                *gradient = (*gradient - value * along) * scale;
            }
            scale
        });
        tape.gradient(&self.weight[0], |sums, adds| {
            if !adds {
                sums.fill(0.0);
            }
            for ((row, upstream), scale) in rows().zip(scales) {
                for ((sum, value), upstream) in sums.iter_mut().zip(row).zip(upstream) {
                    *sum += upstream * value * scale;
                }
            }
            Ok(())
        })
    }

    fn plain(&self, input: &Tensor, weights: &[Tensor]) -> Result<Tensor> {
        let root = (input.sqr()?.mean_keepdim(1)? + self.eps)?.sqrt()?;
        input.broadcast_div(&root)?.broadcast_mul(&weights[0])
    }
}
