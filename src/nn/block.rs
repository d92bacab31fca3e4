//! Any of candle's ops as a block that keeps no weights and no activations, and runs again backward.

use candle_core::{Device, Tensor, bail};
use parking_lot::Mutex;

use super::parallel::mappings::copy;
use super::parameters::{handles, to_tensor};
use super::pass::add_gradient;
use super::recompute::backward_again;
use super::{Form, Parameter, Pass, Result, autograd};
use crate::Mesh;
use crate::ops::recompute::Recompute;

impl Pass {
    /// Runs ordinary candle code as one checkpointed block, like an FSDP unit with gradient checkpointing. `compute`
    /// gets the weights of `parameters`, in the same order, and `input`, which may have any shape. Under
    /// `sequence_parallel`, `input` must be this rank's share of the tokens.
    ///
    /// With [`Form::Fused`], the weights are fetched as CPU tensors for this call and dropped after it. The backward
    /// pass fetches them again and reruns `compute`, which must give the same result, so use
    /// [`parallel::Dropout`](super::parallel::Dropout) instead of candle's dropout. With [`Form::Plain`], `compute`
    /// runs only once.
    ///
    /// Gradients reach only `parameters` and `input`, so detach any tensor that `compute` captures.
    pub fn block<F>(&self, parameters: &[Parameter], input: &Tensor, compute: F) -> Result<Tensor>
    where
        F: Fn(&[Tensor], &Tensor) -> candle_core::Result<Tensor> + Send + Sync + 'static,
    {
        let mesh = self.mesh().clone();
        let is_summed = |it: &Parameter| mesh.divides_tokens() && it.variable().slice().is_none();
        let are_summed = Vec::from_iter(parameters.iter().map(is_summed));
        let compute = move |weights: &[Tensor], input: &Tensor| {
            with_summed_gradients(&mesh, weights, &are_summed, |weights| compute(weights, input))
        };
        let parameters = handles(parameters);
        if let Form::Plain(device) = &self.form {
            return Ok(compute(&self.copies(&parameters, device)?, &input.to_device(device)?)?);
        }
        self.open_uses(&parameters)?;
        let weights = |parameters: &[_], is_tracked| {
            parameters
                .iter()
                .map(|it| to_tensor(it, &Device::Cpu, is_tracked))
                .collect::<Result<Vec<_>>>()
        };
        let first = input.detach().contiguous()?;
        let (output, recompute) =
            Recompute::forward(self.mesh(), None, first, 1, |_, input: Tensor| {
                Ok(compute(&weights(&parameters, false)?, &input)?.detach())
            })?;
        let (context, recompute) = (self.context.clone(), Mutex::new(recompute));
        let backward = move |_, input: Tensor, upstream: Tensor| {
            let weights = weights(&parameters, true)?;
            let (of_input, gradients) = backward_again(input, &upstream, |input| {
                let output = compute(&weights, input)?;
                let is_foreign =
                    |node: &Tensor| weights.iter().chain([input]).all(|it| it.id() != node.id());
                if output
                    .sorted_nodes()
                    .into_iter()
                    .any(|node| node.is_variable() && is_foreign(node))
                {
                    bail!(
                        "a block has captured a tensor with a gradient; detach it, or make it part of the input"
                    );
                }
                Ok(output)
            })?;
            for (parameter, weight) in parameters.iter().zip(&weights).rev() {
                add_gradient(&context, parameter, gradients.get(weight))?;
            }
            Ok(of_input)
        };
        Ok(autograd::function(&[&self.anchor, input], &output, move |upstream| {
            Ok(vec![None, Some(recompute.lock().backward(upstream.clone(), &backward)?)])
        })?)
    }
}

/// Ranks have other tokens and so may use other weights, but all take part in one sum for all of them.
fn with_summed_gradients(
    mesh: &Mesh,
    weights: &[Tensor],
    are_summed: &[bool],
    compute: impl FnOnce(&[Tensor]) -> candle_core::Result<Tensor>,
) -> candle_core::Result<Tensor> {
    let places =
        Vec::from_iter((0..weights.len()).filter(|&it| are_summed[it] && weights[it].track_op()));
    if places.is_empty() {
        return compute(weights);
    }
    let flat = places.iter().map(|&place| weights[place].flatten_all());
    let joined = copy(mesh, &Tensor::cat(&flat.collect::<candle_core::Result<Vec<_>>>()?, 0)?)?;
    let (mut weights, mut start) = (weights.to_vec(), 0);
    for place in places {
        let len = weights[place].elem_count();
        weights[place] = joined.narrow(0, start, len)?.reshape(weights[place].shape())?;
        start += len;
    }
    let output = compute(&weights)?;
    autograd::function(&[&joined, &output], &output, |upstream| {
        Ok(vec![None, Some(upstream.clone())])
    })
}
