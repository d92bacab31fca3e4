//! The bridge from our ops to candle's autograd.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use candle_core::{CpuStorage, CustomOp2, Device, Layout, Result, Shape, Storage, Tensor, bail};

use super::ops::Op;
use super::tape::Tape;

/// One use of an op, as a node of candle's graph.
#[derive(Clone)]
pub(super) struct Fused(Arc<Node<dyn Op>>);

struct Node<O: ?Sized> {
    tape: Arc<Tape>,
    shape: Shape,
    /// Whether a residual runs it backward, so that candle must not.
    is_absorbed: AtomicBool,
    op: O,
}

impl Fused {
    pub(super) fn new(op: impl Op, tape: Arc<Tape>, shape: Shape) -> Self {
        Self(Arc::new(Node { tape, shape, is_absorbed: false.into(), op }))
    }

    pub(super) fn absorb(&self) {
        self.0.is_absorbed.store(true, Relaxed);
    }

    pub(super) fn backward(&self, input: &Tensor, upstream: &[f32]) -> Result<Vec<f32>> {
        let (Node { tape, op, .. }, width) = (&*self.0, input.dims2()?.1);
        with_values(input, |input| tape.settling(|| op.backward(tape, input, width, upstream)))
    }
}

pub(super) fn values<'a>(storage: &'a CpuStorage, layout: &Layout) -> Result<&'a [f32]> {
    let Some((start, end)) = layout.contiguous_offsets() else {
        bail!("a fused op needs contiguous tensors")
    };
    Ok(&storage.as_slice()?[start..end])
}

pub(super) fn with_values<R>(tensor: &Tensor, read: impl FnOnce(&[f32]) -> Result<R>) -> Result<R> {
    let tensor = tensor.contiguous()?;
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else { bail!("fused ops run on the CPU") };
    read(values(storage, layout)?)
}

impl CustomOp2 for Fused {
    fn name(&self) -> &'static str {
        "fused op"
    }

    fn cpu_fwd(
        &self,
        input: &CpuStorage,
        layout: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let (Node { tape, op, shape, .. }, width) = (&*self.0, layout.shape().dims2()?.1);
        Ok((CpuStorage::F32(op.forward(tape, values(input, layout)?, width)?), shape.clone()))
    }

    fn bwd(
        &self,
        input: &Tensor,
        _: &Tensor,
        _: &Tensor,
        upstream: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        if self.0.is_absorbed.load(Relaxed) {
            bail!(
                "a tensor from within a residual's branch is used outside it; add the branch with `+`"
            );
        }
        let gradient = with_values(upstream, |upstream| self.backward(input, upstream))?;
        Ok((Some(Tensor::from_vec(gradient, input.shape(), &Device::Cpu)?), None))
    }
}
