//! Moves values between candle's tensors and a store, on the GPU if both are on one.

use candle_core::{Device, Tensor};

use super::Result;
use super::data_parallel::{shaped_like, to_host};
use crate::Group;
use crate::ops::View;
use crate::params::{Compute, Reducer};

/// Our kernels on candle's GPU. For any other device, or a GPU that they do not run on, it is the host.
#[cfg_attr(not(feature = "candle-cuda"), expect(unused_variables, reason = "candle has no GPU"))]
pub(super) fn compute_on(group: &Group, device: &Device) -> Result<Compute> {
    let on_host = Compute::on_host(1)?;
    #[cfg(feature = "candle-cuda")]
    if let candle_core::DeviceLocation::Cuda { gpu_id } = device.location() {
        use rankwise_engine::{compute::cuda::Cuda, device::Reuse};
        let gpu = group.runtime().ledger().observe(crate::Device::cuda(gpu_id)?);
        match Cuda::new(&gpu, Reuse::Whole) {
            Ok(cuda) => return Ok(Compute { kernels: std::sync::Arc::new(cuda), ..on_host }),
            Err(cause) => {
                tracing::warn!("gradients and any optimizer state are kept on the host: {cause}")
            }
        }
    }
    Ok(on_host)
}

/// Adds `gradient` to that of the variable with this index.
pub(super) fn add_gradient(reducer: &mut Reducer, index: usize, gradient: &Tensor) -> Result<()> {
    #[cfg(feature = "candle-cuda")]
    if reducer.compute().kernels.gpu().is_some() && gradient.device().is_cuda() {
        let lent =
            lend(reducer.group(), &gradient.to_dtype(candle_core::DType::F32)?.contiguous()?)?;
        reducer.add(index, lent.view())?;
        return Ok(reducer.compute().kernels.synchronize()?);
    }
    Ok(reducer.add_slice(index, &to_host(gradient)?)?)
}

/// A copy of contiguous `f32` values of the reducer's device, with the shape, type and device of `like`.
pub(super) fn to_tensor(reducer: &Reducer, values: View<'_>, like: &Tensor) -> Result<Tensor> {
    #[cfg(feature = "candle-cuda")]
    if values.is_on_gpu() {
        let copy = Tensor::zeros(like.shape(), candle_core::DType::F32, like.device())?;
        let (mut lent, kernels) = (lend(reducer.group(), &copy)?, &reducer.compute().kernels);
        kernels.copy(values.flat()?, lent.view_mut()).and_then(|()| kernels.synchronize())?;
        return Ok(copy.to_dtype(like.dtype())?);
    }
    Ok(shaped_like(like, reducer.compute().to_vec(values)?)?)
}

/// A tensor's memory for our kernels, which must have ended before candle uses it again.
#[cfg(feature = "candle-cuda")]
fn lend(group: &Group, tensor: &Tensor) -> Result<crate::ops::Tensor> {
    Ok(crate::ops::Tensor::from_gpu(super::device_buffer(group, tensor)?)?)
}
