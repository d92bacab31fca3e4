//! The ops of a transformer, each in a fused and a plain form.

mod attention;
mod embedding;
mod linear;
mod loss;
mod rms_norm;
mod rope;
mod swiglu;

pub use attention::Attention;
use candle_core::{Result, Shape, Tensor};

use super::Parameter;
use super::pass::Tape;
use crate::pool::Pool;

/// An op on rows of `width` values. Its outputs and input gradients start as zeros.
pub(super) trait Op: Send + Sync + 'static {
    /// `backward` must pass each of these to [`Tape::gradient`] once.
    fn parameters(&self) -> &[Parameter] {
        &[]
    }

    /// Checks the input's shape, which the other methods then rely on.
    fn output_shape(&self, tokens: usize, width: usize) -> Result<Shape>;

    fn forward(&self, pool: &Pool, input: &[f32], width: usize, output: &mut [f32]) -> Result<()>;

    fn backward(
        &self,
        tape: &Tape,
        input: &[f32],
        width: usize,
        output_gradient: &[f32],
        input_gradient: &mut [f32],
    ) -> Result<()>;

    /// The same function in candle's ops, given each of the parameters as a tensor.
    fn plain(&self, input: &Tensor, weights: &[Tensor]) -> Result<Tensor>;
}

fn check_ids(ids: &[u32], vocabulary: usize) -> Result<()> {
    match ids.iter().find(|&&id| id as usize >= vocabulary) {
        Some(id) => candle_core::bail!("token {id} is not in a vocabulary of {vocabulary}"),
        None => Ok(()),
    }
}
