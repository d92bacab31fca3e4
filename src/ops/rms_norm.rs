//! RMSNorm of whole rows, or of each query and key head.

use std::ops::Range;

use super::{Context, Heads, Op, Param, Result, Tensor, View, bail};

/// A row consists of pieces of `width`: `counts` for each weight, and then `rest` that stay as they are.
pub(crate) struct RmsNorm {
    weights: Vec<Param>,
    counts: Vec<usize>,
    pub(crate) width: usize,
    rest: usize,
    pub(crate) eps: f64,
    /// Whether tensor-parallel ranks use the weights for different values.
    pub(crate) is_partial: bool,
}

impl RmsNorm {
    pub(crate) fn new(context: &Context, weight: &Param, eps: f64) -> Self {
        let (width, is_partial) = (weight.variable().size(), context.mesh().divides_tokens());
        Self { weights: vec![weight.clone()], counts: vec![1], width, rest: 0, eps, is_partial }
    }

    /// For an attention's input, with one weight for all queries and one for all keys.
    pub(crate) fn of_heads(heads: Heads, weights: [Param; 2], eps: f64) -> Self {
        let Heads { queries, key_values, width } = heads;
        let counts = vec![queries, key_values];
        Self { weights: weights.into(), counts, width, rest: key_values, eps, is_partial: true }
    }

    /// Each weight with its columns.
    pub(crate) fn parts(&self) -> impl Iterator<Item = (&Param, Range<usize>)> {
        let mut end = 0;
        self.weights.iter().zip(&self.counts).map(move |(weight, count)| {
            end += count * self.width;
            (weight, end - count * self.width..end)
        })
    }

    /// The columns that have no weight.
    pub(crate) fn rest(&self) -> Range<usize> {
        let start = self.counts.iter().sum::<usize>() * self.width;
        start..start + self.rest * self.width
    }

    /// A tensor like `values`, of which only those columns are set.
    fn with_rest_of(&self, context: &Context, values: View<'_>) -> Result<Tensor> {
        let mut result = context.kernels().empty(values.dtype(), values.shape())?;
        if self.rest > 0 {
            context
                .kernels()
                .copy(values.columns(self.rest()), result.view_mut().columns(self.rest()))?;
        }
        Ok(result)
    }
}

impl Op for RmsNorm {
    fn parameters(&self) -> &[Param] {
        &self.weights
    }

    fn check(&self, [_, width]: [usize; 2]) -> Result<()> {
        match self.weights.iter().find(|it| it.shape() != [self.width] || self.rest().end != width)
        {
            Some(weight) => bail!("{weight:?} does not take inputs of width {width}"),
            None => Ok(()),
        }
    }

    fn forward(&mut self, context: &Context, input: View<'_>) -> Result<Tensor> {
        let mut output = self.with_rest_of(context, input)?;
        for (weight, columns) in self.parts() {
            let (input, output) =
                (input.columns(columns.clone()), output.view_mut().columns(columns));
            context.kernels().rms_norm(
                input,
                weight.unshard()?.view()?.flat()?,
                self.eps as f32,
                output,
            )?;
        }
        Ok(output)
    }

    fn backward(
        &mut self,
        context: &Context,
        input: View<'_>,
        upstream: View<'_>,
    ) -> Result<Tensor> {
        let (kernels, mut gradient) = (context.kernels(), self.with_rest_of(context, upstream)?);
        for (weight, columns) in self.parts() {
            let [input, upstream] = [input, upstream].map(|it| it.columns(columns.clone()));
            let scales = kernels.rms_norm_backward(
                input,
                weight.unshard()?.view()?.flat()?,
                self.eps as f32,
                upstream,
                gradient.view_mut().columns(columns),
            )?;
            context.gradient(weight, self.is_partial, |sum| {
                kernels.rms_norm_weight_backward(input, upstream, scales.view(), sum)
            })?;
        }
        Ok(gradient)
    }
}
