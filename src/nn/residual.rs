//! A residual connection as one node of candle's graph, which zeroes and adds a gradient for each edge.

use std::borrow::Cow;

use candle_core::{CpuStorage, CustomOp2, Device, Layout, Result, Shape, Tensor, TensorId, bail};
use parking_lot::Mutex;
use rankwise_engine::gradient::add;

use super::Pass;
use super::fused::{Fused, values, with_values};

/// A fused op that has run within a branch.
pub(super) struct Link {
    pub(super) op: Fused,
    pub(super) input: Tensor,
    pub(super) output: TensorId,
}

impl Pass {
    /// `input` plus what `branch` makes of it. That is faster and keeps less than `+` if the branch
    /// is a chain of fused ops, each on the result of the one before. No gradient may reach the
    /// branch's tensors by another way.
    pub fn residual(
        &self,
        input: &Tensor,
        branch: impl FnOnce(&Self, &Tensor) -> super::Result<Tensor>,
    ) -> super::Result<Tensor> {
        let mut inner = self.twin();
        inner.branch = Some(Mutex::default());
        let output = branch(&inner, input)?;
        let links = inner.branch.map(Mutex::into_inner).unwrap_or_default();
        let end = links
            .iter()
            .try_fold(input.id(), |last, it| (it.input.id() == last).then_some(it.output));
        if links.is_empty() || end != Some(output.id()) || output.shape() != input.shape() {
            return Ok((input.to_device(output.device())? + output)?);
        }
        links.iter().for_each(|link| link.op.absorb());
        let steps = links.into_iter().map(|link| (link.op, link.input.detach())).collect();
        Ok(input.apply_op2(&self.anchor, Residual { steps, output: Mutex::new(Some(output)) })?)
    }
}

struct Residual {
    /// The branch's ops, each with its input.
    steps: Vec<(Fused, Tensor)>,
    /// The branch's result, until it has been added.
    output: Mutex<Option<Tensor>>,
}

impl CustomOp2 for Residual {
    fn name(&self) -> &'static str {
        "residual"
    }

    fn cpu_fwd(
        &self,
        input: &CpuStorage,
        layout: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let Some(output) = self.output.lock().take() else { bail!("an op ran forward twice") };
        let input = values(input, layout)?;
        let sum = with_values(&output, |output| {
            Ok(input.iter().zip(output).map(|(a, b)| a + b).collect())
        })?;
        Ok((CpuStorage::F32(sum), layout.shape().clone()))
    }

    fn bwd(
        &self,
        input: &Tensor,
        _: &Tensor,
        _: &Tensor,
        upstream: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        let gradient = with_values(upstream, |upstream| {
            let mut gradient = Cow::Borrowed(upstream);
            for (op, input) in self.steps.iter().rev() {
                gradient = op.backward(input, &gradient)?.into();
            }
            add(gradient.to_mut(), upstream);
            Ok(gradient.into_owned())
        })?;
        Ok((Some(Tensor::from_vec(gradient, input.shape(), &Device::Cpu)?), None))
    }
}
