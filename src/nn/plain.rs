//! Each op in candle's own tensor ops, for [`Form::Plain`](super::Form::Plain).

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::parallel::attention::attend;
use super::parallel::linear::product;
use super::parallel::mappings::shared;
use super::parallel::norm::normalize;
use super::parallel::vocabulary::{look_up, summed_loss};
use crate::Mesh;
use crate::ops::{Attend, CrossEntropy, Embedding, Linear, Op, RmsNorm, Sequences, SwiGlu};

pub(super) trait Plain: Op {
    /// The op's result, given each of its parameters as a tensor.
    fn plain(&self, mesh: &Mesh, input: &Tensor, weights: &[Tensor]) -> Result<Tensor>;
}

impl Plain for Embedding {
    fn plain(&self, mesh: &Mesh, _: &Tensor, weights: &[Tensor]) -> Result<Tensor> {
        look_up(
            mesh,
            (&weights[0], self.own.start),
            (&self.tokens, &[self.tokens.len()]),
            self.padding,
        )
    }
}

impl Plain for RmsNorm {
    fn plain(&self, mesh: &Mesh, input: &Tensor, weights: &[Tensor]) -> Result<Tensor> {
        let (rest, mut parts) = (self.rest(), Vec::new());
        for ((parameter, columns), weight) in self.parts().zip(weights) {
            let weight = shared(mesh, weight, parameter.variable(), self.is_partial)?;
            let pieces =
                input.narrow(1, columns.start, columns.len())?.reshape(((), self.width))?;
            parts.push(
                normalize(&pieces, self.eps, false)?
                    .broadcast_mul(&weight)?
                    .reshape((input.dim(0)?, ()))?,
            );
        }
        parts.extend(
            (!rest.is_empty()).then(|| input.narrow(1, rest.start, rest.len())).transpose()?,
        );
        Tensor::cat(&parts, 1)
    }
}

impl Plain for Linear {
    fn plain(&self, mesh: &Mesh, input: &Tensor, tensors: &[Tensor]) -> Result<Tensor> {
        let tensors = self.parameters().iter().zip(tensors).map(|(parameter, tensor)| {
            shared(mesh, tensor, parameter.variable(), self.is_partial && parameter.has_copies())
        });
        let tensors = tensors.collect::<Result<Vec<_>>>()?;
        let (weights, biases) = tensors.split_at(self.weights);
        let output = product(&self.exchange, self.before, self.after, input, weights)?;
        if biases.is_empty() { Ok(output) } else { output.broadcast_add(&Tensor::cat(biases, 0)?) }
    }
}

impl Plain for Attend {
    fn plain(&self, mesh: &Mesh, input: &Tensor, _: &[Tensor]) -> Result<Tensor> {
        let Sequences { heads, rows, rope } = &self.sequences;
        let attend = |tokens: &Range<usize>| {
            let rows = input.narrow(0, tokens.start, tokens.len())?.unsqueeze(0)?;
            attend(mesh, *heads, Some(rope.clone()), &rows)?.squeeze(0)
        };
        Tensor::cat(&rows.iter().map(attend).collect::<Result<Vec<_>>>()?, 0)
    }
}

impl Plain for SwiGlu {
    fn plain(&self, _: &Mesh, input: &Tensor, _: &[Tensor]) -> Result<Tensor> {
        let half = input.dim(1)? / 2;
        input.narrow(1, 0, half)?.silu()? * input.narrow(1, half, half)?
    }
}

impl Plain for CrossEntropy {
    fn plain(&self, _: &Mesh, input: &Tensor, weights: &[Tensor]) -> Result<Tensor> {
        summed_loss(
            &self.exchange,
            input,
            (&weights[0], None),
            self.own.start,
            self.vocabulary(),
            &self.targets,
        )
    }
}
