//! Activation checkpointing for blocks of candle's ops.

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Error, Result, Shape, Tensor, Var};
use parking_lot::Mutex;

use super::autograd;
use super::data_parallel::{fits_f32, to_host};
use crate::Mesh;
use crate::ops::recompute::{Activation, Exported, Recompute};

/// One run of a block.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub(super) index: usize,
    pub(super) is_again: bool,
}

/// Runs `count` blocks in turn, as `memory_optimization_level` says.
pub(super) fn by_level(
    mesh: &Mesh,
    input: &Tensor,
    count: usize,
    block: impl Fn(Run, &Tensor) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    if mesh.level() >= 2 && count > 0 {
        return recomputed(mesh, input, count, block);
    }
    (0..count).try_fold(input.clone(), |input, index| block(Run { index, is_again: false }, &input))
}

/// Gradients reach `input`, and the variables that the blocks use.
pub(super) fn recomputed(
    mesh: &Mesh,
    input: &Tensor,
    count: usize,
    block: impl Fn(Run, &Tensor) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    let mut variables = Vec::<Tensor>::new();
    let (output, recompute) =
        Recompute::forward(mesh, None, input.detach(), count, |index, input: Tensor| {
            let tracked = block(Run { index, is_again: false }, &input)?;
            for node in tracked.sorted_nodes().into_iter().filter(|node| node.is_variable()) {
                if variables.iter().all(|known| known.id() != node.id()) {
                    variables.push(node.clone());
                }
            }
            Ok(tracked.detach())
        })?;
    let (used, recompute) = (variables.clone(), Mutex::new(recompute));
    autograd::function(&Vec::from_iter(variables.iter().chain([input])), &output, move |upstream| {
        let mut sums = vec![None::<Tensor>; used.len()];
        let of_input = recompute.lock().backward(upstream.clone(), |index, input, upstream| {
            let (of_input, mut gradients) = backward_again(input, &upstream, |input| {
                block(Run { index, is_again: true }, input)
            })?;
            for (sum, variable) in sums.iter_mut().zip(&used) {
                if let Some(gradient) = gradients.remove(variable).map(|it| it.detach()) {
                    *sum = Some(sum.take().map_or(Ok(gradient.clone()), |sum| sum + gradient)?);
                }
            }
            Ok(of_input)
        })?;
        Ok(sums.into_iter().chain([Some(of_input)]).collect())
    })
}

/// Runs a block again, and then backward. It gives the gradient of its input, and those of its variables.
pub(super) fn backward_again(
    input: Tensor,
    upstream: &Tensor,
    block: impl FnOnce(&Tensor) -> Result<Tensor>,
) -> Result<(Tensor, GradStore)> {
    let input = if input.dtype().is_int() { input } else { Var::from_tensor(&input)?.into_inner() };
    let mut gradients = autograd::backward_from(&block(&input)?, upstream)?;
    Ok((gradients.remove(&input).map_or_else(|| input.zeros_like(), Ok)?.detach(), gradients))
}

impl Activation for Tensor {
    type Form = (Shape, DType, Device);
    type Error = Error;

    fn export(&self) -> Result<Option<Exported<Self::Form>>> {
        let form = (self.shape().clone(), self.dtype(), self.device().clone());
        let values = fits_f32(self).then(|| to_host(self)).transpose()?;
        Ok(values.map(|values| Exported {
            words: values.into(),
            form,
            is_from_gpu: !self.device().is_cpu(),
        }))
    }

    fn import(words: crate::ops::Tensor, (shape, dtype, device): Self::Form) -> Result<Self> {
        Self::from_vec(words.into_vec().map_err(Error::wrap)?, shape, &device)?.to_dtype(dtype)
    }
}
