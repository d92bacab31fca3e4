use candle_core::{Result, Shape, Tensor};

use super::{Op, Pool, Tape};
use crate::nn::matmul::{Matrix, Product};
use crate::nn::{self, Parameter, Pass};

impl Pass {
    /// Multiplies each row by the transpose of each weight, of the shape `[outputs, width]`, and
    /// puts the results side by side.
    pub fn linear(&self, input: &Tensor, weights: &[Parameter]) -> nn::Result<Tensor> {
        self.apply(Linear(weights.to_vec()), Some(input))
    }
}

pub(super) struct Linear(pub(super) Vec<Parameter>);

impl Linear {
    pub(super) fn outputs(&self) -> usize {
        self.0.iter().map(|weight| weight.shape()[0]).sum()
    }

    /// The backward pass for an output gradient of `scale * output_gradient`.
    pub(super) fn scaled_backward(
        &self,
        tape: &Tape,
        input: Matrix<'_>,
        (scale, output_gradient): (f32, &[f32]),
        input_gradient: &mut [f32],
    ) -> Result<()> {
        let (whole, mut start) = (Matrix::new(output_gradient, self.outputs()), 0);
        for weight in &self.0 {
            let (outputs, stride) = (weight.shape()[0], weight.shape()[1]);
            let part = whole.columns(start..start + outputs);
            let sum = Product { values: input_gradient, stride, adds: start > 0 };
            sum.store(tape.pool(), scale, part, Matrix::new(&weight.values()?, stride))?;
            tape.gradient(weight, |values, adds| {
                Product { values, stride, adds }.store(tape.pool(), scale, part.transposed(), input)
            })?;
            start += outputs;
        }
        Ok(())
    }
}

impl Op for Linear {
    fn parameters(&self) -> &[Parameter] {
        &self.0
    }

    fn output_shape(&self, tokens: usize, width: usize) -> Result<Shape> {
        if self.0.is_empty() {
            candle_core::bail!("a linear layer needs a weight");
        }
        let outputs = self.0.iter().map(|weight| weight.rows_of_width(width));
        Ok((tokens, outputs.sum::<Result<usize>>()?).into())
    }

    fn forward(&self, pool: &Pool, input: &[f32], width: usize, output: &mut [f32]) -> Result<()> {
        let (input, stride, mut start) = (Matrix::new(input, width), self.outputs(), 0);
        for weight in &self.0 {
            let part = Product { values: &mut output[start..], stride, adds: false };
            part.store(pool, 1.0, input, Matrix::new(&weight.values()?, width).transposed())?;
            start += weight.shape()[0];
        }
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
        self.scaled_backward(
            tape,
            Matrix::new(input, width),
            (1.0, output_gradient),
            input_gradient,
        )
    }

    fn plain(&self, input: &Tensor, weights: &[Tensor]) -> Result<Tensor> {
        input.matmul(&Tensor::cat(weights, 0)?.t()?)
    }
}
