//! The gated activation of Llama's MLP.

use super::{Context, Op, Result, Tensor, View, bail};

/// The SiLU of each row's first half, times its second half.
pub(crate) struct SwiGlu;

impl Op for SwiGlu {
    fn check(&self, [_, width]: [usize; 2]) -> Result<()> {
        if !width.is_multiple_of(2) {
            bail!("a row of {width} values has no two halves");
        }
        Ok(())
    }

    fn forward(&mut self, context: &Context, input: View<'_>) -> Result<Tensor> {
        Ok(context.kernels().swiglu(input)?)
    }

    fn backward(
        &mut self,
        context: &Context,
        input: View<'_>,
        upstream: View<'_>,
    ) -> Result<Tensor> {
        Ok(context.kernels().swiglu_backward(input, upstream)?)
    }
}
