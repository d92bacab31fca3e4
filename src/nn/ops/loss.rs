use candle_core::{Result, Shape, Tensor};
use parking_lot::Mutex;

use super::linear::Linear;
use super::{Op, Pool, Tape, check_ids};
use crate::nn::math::softmax;
use crate::nn::matmul::Matrix;
use crate::nn::{self, Parameter, Pass};

impl Pass {
    /// The output layer and its loss in one: the sum over rows of the cross-entropy between the
    /// logits that `weight` gives and the row's target.
    pub fn cross_entropy(
        &self,
        input: &Tensor,
        weight: &Parameter,
        targets: &[u32],
    ) -> nn::Result<Tensor> {
        let (head, targets) = (Linear(vec![weight.clone()]), targets.to_vec());
        self.apply(CrossEntropy { head, targets, logit_gradients: Mutex::default() }, Some(input))
    }
}

struct CrossEntropy {
    head: Linear,
    targets: Vec<u32>,
    /// Computed over the logits in place, and freed at the very start of the backward pass.
    logit_gradients: Mutex<Vec<f32>>,
}

impl Op for CrossEntropy {
    fn parameters(&self) -> &[Parameter] {
        self.head.parameters()
    }

    fn output_shape(&self, tokens: usize, width: usize) -> Result<Shape> {
        check_ids(&self.targets, self.head.output_shape(tokens, width)?.dims2()?.1)?;
        if self.targets.len() != tokens {
            candle_core::bail!("there are {} targets for {tokens} rows", self.targets.len());
        }
        Ok(().into())
    }

    fn forward(&self, pool: &Pool, input: &[f32], width: usize, output: &mut [f32]) -> Result<()> {
        let vocabulary = self.head.outputs();
        let mut logits = vec![0.0; self.targets.len() * vocabulary];
        self.head.forward(pool, input, width, &mut logits)?;
        let losses =
            pool.map(logits.chunks_mut(vocabulary).zip(&self.targets), |(row, &target)| {
                let logit = f64::from(row[target as usize]);
                let loss = softmax(row) - logit;
                row[target as usize] -= 1.0;
                loss
            });
        output[0] = losses.iter().sum::<f64>() as f32;
        *self.logit_gradients.lock() = logits;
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
        let logit_gradients = std::mem::take(&mut *self.logit_gradients.lock());
        let scaled = (output_gradient[0], logit_gradients.as_slice());
        self.head.scaled_backward(tape, Matrix::new(input, width), scaled, input_gradient)
    }

    fn plain(&self, input: &Tensor, weights: &[Tensor]) -> Result<Tensor> {
        let log_probabilities = candle_nn::ops::log_softmax(&self.head.plain(input, weights)?, 1)?;
        let targets = Tensor::new(self.targets.as_slice(), input.device())?.unsqueeze(1)?;
        log_probabilities.gather(&targets, 1)?.sum_all()?.neg()
    }
}
