//! A linear layer's low-rank adapter (LoRA, Hu et al. 2021), computed as PEFT computes it.
//!
//! `A` is divided as the weight's inputs are, and `B` as its outputs are. The other one is whole on each
//! tensor-parallel rank, so the adapter's result needs no collective beyond the layer's own.

use rankwise_engine::compute::{Mask, Target, ViewMut};
use rankwise_engine::mix::mix;

use super::exchange::Values;
use super::{Context, Param, Tensor, View};
use crate::Result;

/// It adds `scale` · dropout(input) · Aᵀ · Bᵀ to the layer's result.
#[derive(Clone)]
pub(crate) struct Adapter {
    /// `[rank, inputs]`.
    pub(crate) a: Param,
    /// `[outputs, rank]`.
    pub(crate) b: Param,
    pub(crate) scale: f32,
    pub(crate) dropout: f64,
    /// The place of `a` among the whole model's parameters, which tells its masks from those of the others.
    pub(crate) number: usize,
}

impl Adapter {
    /// Its dropout in this pass, with the factor of the values that stay.
    fn mask(&self, context: &Context) -> Option<(f32, Mask)> {
        let (key, a) = (context.dropout_key.filter(|_| self.dropout > 0.0)?, self.a.variable());
        let mask = Mask {
            key: mix(key, self.number as u64),
            threshold: (self.dropout * u64::MAX as f64) as u64,
            first_column: a.slice().map_or(0, |slice| slice.start),
            width: a.whole_shape()[1],
        };
        Some(((1.0 - self.dropout).recip() as f32, mask))
    }

    fn dropped<'a>(&self, context: &Context, input: View<'a>) -> Result<Values<'a>> {
        match self.mask(context) {
            Some((factor, mask)) => scaled(context, input, factor, mask).map(Values::Owned),
            None => Ok(Values::Borrowed(input)),
        }
    }

    /// `[tokens, rank]`: all of the result but the product with `B`.
    pub(super) fn project_down(&self, context: &Context, input: View<'_>) -> Result<Tensor> {
        let mut low =
            context.kernels().empty(input.dtype(), [input.shape()[0], self.a.shape()[0]])?;
        let input = self.dropped(context, input)?;
        context.matmul(input.view(), self.a.unshard()?.view()?.t(), low.view_mut())?;
        scaled(context, low.view(), self.scale, Mask::default())
    }

    /// Adds the result to `output`, which has the layer's outputs from number `first` on.
    pub(super) fn project_up(
        &self,
        context: &Context,
        low: &Tensor,
        first: usize,
        output: ViewMut<'_>,
    ) -> Result<()> {
        let (b, outputs) = (self.b.unshard()?, first..first + output.view().shape()[1]);
        context.matmul(low.view(), b.view()?.rows(outputs).t(), Target { view: output, adds: true })
    }

    /// Adds its part to the input's `gradient`, and gives the gradient of the product with `A`.
    pub(super) fn input_backward(
        &self,
        context: &Context,
        upstream: View<'_>,
        gradient: ViewMut<'_>,
    ) -> Result<Tensor> {
        let (kernels, dtype) = (context.kernels(), upstream.dtype());
        let mut of_low = kernels.empty(dtype, [upstream.shape()[0], self.a.shape()[0]])?;
        context.matmul(upstream, self.b.unshard()?.view()?, of_low.view_mut())?;
        let of_product = scaled(context, of_low.view(), self.scale, Mask::default())?;
        let (a, sum) = (self.a.unshard()?, Target { view: gradient, adds: true });
        if let Some((factor, mask)) = self.mask(context) {
            let mut of_dropped = kernels.empty(dtype, sum.view.view().shape())?;
            context.matmul(of_product.view(), a.view()?, of_dropped.view_mut())?;
            kernels.scale(of_dropped.view(), factor, mask, sum)?;
        } else {
            context.matmul(of_product.view(), a.view()?, sum)?;
        }
        Ok(of_product)
    }

    /// Ends the uses of `A` and `B`. A rank's gradient of the whole one is only its own slice's part.
    pub(super) fn weights_backward(
        &self,
        context: &Context,
        [input, low]: [View<'_>; 2],
        [of_product, upstream]: [View<'_>; 2],
    ) -> Result<()> {
        context.gradient(&self.b, true, |sum| context.matmul(upstream.t(), low, sum))?;
        context.gradient(&self.a, true, |sum| {
            context.matmul(of_product.t(), self.dropped(context, input)?.view(), sum)
        })
    }
}

fn scaled(context: &Context, values: View<'_>, factor: f32, mask: Mask) -> Result<Tensor> {
    let mut result = context.kernels().empty(values.dtype(), values.shape())?;
    context.kernels().scale(values, factor, mask, result.view_mut().into()).map(|()| result)
}
