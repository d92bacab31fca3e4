//! The bridge to candle's autograd: a finished result with a backward pass of our own, as PyTorch's
//! `autograd.Function` gives it.

use std::sync::Arc;

use candle_core::backend::BackendStorage;
use candle_core::backprop::GradStore;
use candle_core::{
    CpuStorage, CudaStorage, CustomOp2, DType, Device, Layout, Result, Shape, Storage, Tensor, bail,
};
use parking_lot::Mutex;

type Gradients = Vec<Option<Tensor>>;

/// A function's result.
pub(super) enum Output {
    Tensor(Tensor),
    /// Values on the host, which candle takes over with no copy.
    Values(Vec<f32>, Shape),
}

impl From<&Tensor> for Output {
    fn from(tensor: &Tensor) -> Self {
        Self::Tensor(tensor.detach())
    }
}

/// `output` as a function of `inputs`, which are on its device. `backward` takes its gradient, and
/// gives one for each input.
pub(super) fn function(
    inputs: &[&Tensor],
    output: impl Into<Output>,
    backward: impl Fn(&Tensor) -> Result<Gradients> + Send + Sync + 'static,
) -> Result<Tensor> {
    let Some(tracked) = inputs.iter().find(|input| input.track_op()) else {
        return match output.into() {
            Output::Tensor(tensor) => Ok(tensor),
            Output::Values(values, shape) => Tensor::from_vec(values, shape, &Device::Cpu),
        };
    };
    // candle's ops have at most three inputs, so these form a chain. Autograd comes to its last
    // node first, which leaves the gradients for the others.
    let (gradients, nothing) = (Arc::default(), Tensor::zeros((), DType::F32, tracked.device())?);
    let (mut chain, mut last) = (nothing.clone(), Some((output.into(), Box::new(backward) as _)));
    for (place, input) in inputs.iter().enumerate() {
        let (output, backward) = last.take_if(|_| place + 1 == inputs.len()).unzip();
        let output = Mutex::new(Some(match output.unwrap_or_else(|| (&nothing).into()) {
            Output::Tensor(tensor) => Output::Tensor(tensor.force_contiguous()?),
            values => values,
        }));
        chain = input.apply_op2(
            &chain,
            InputNode { place, output, backward, gradients: Arc::clone(&gradients) },
        )?;
    }
    Ok(chain)
}

/// Runs autograd from `output`, whose own gradient is `upstream`.
pub(super) fn backward_from(output: &Tensor, upstream: &Tensor) -> Result<GradStore> {
    let (root, upstream) = (Tensor::zeros((), DType::F32, upstream.device())?, upstream.detach());
    function(&[output], &root, move |_| Ok(vec![Some(upstream.clone())]))?.backward()
}

type Backward = Box<dyn Fn(&Tensor) -> Result<Gradients> + Send + Sync>;

struct InputNode {
    place: usize,
    /// Until the forward pass has taken it.
    output: Mutex<Option<Output>>,
    backward: Option<Backward>,
    gradients: Arc<Mutex<Gradients>>,
}

impl InputNode {
    fn copy_output<S: BackendStorage>(&self, of: fn(&Storage) -> Option<&S>) -> Result<(S, Shape)> {
        let Some(Output::Tensor(output)) = self.output.lock().take() else {
            bail!("an op has no result on this device")
        };
        let (storage, layout) = output.storage_and_layout();
        let Some(storage) = of(&storage) else { bail!("a result is not on its inputs' device") };
        Ok((storage.try_clone(layout)?, output.shape().clone()))
    }
}

impl CustomOp2 for InputNode {
    fn name(&self) -> &'static str {
        "rankwise op"
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        if let Some(Output::Values(values, shape)) =
            self.output.lock().take_if(|it| matches!(it, Output::Values(..)))
        {
            return Ok((CpuStorage::F32(values), shape));
        }
        self.copy_output(|it| if let Storage::Cpu(storage) = it { Some(storage) } else { None })
    }

    fn cuda_fwd(
        &self,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        self.copy_output(|it| if let Storage::Cuda(storage) = it { Some(storage) } else { None })
    }

    fn bwd(
        &self,
        input: &Tensor,
        chain: &Tensor,
        _: &Tensor,
        upstream: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        if let Some(backward) = &self.backward {
            *self.gradients.lock() = backward(upstream)?;
        }
        let gradient = match self.gradients.lock().get_mut(self.place).and_then(Option::take) {
            _ if !input.track_op() => None,
            // Autograd wants a gradient for everything that it tracks, but for variables.
            None if !input.is_variable() => Some(input.zeros_like()?),
            gradient => gradient.map(|it| it.detach()),
        };
        Ok((gradient, Some(chain.zeros_like()?)))
    }
}
