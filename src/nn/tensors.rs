//! Collectives on candle's tensors. Those on a GPU are not copied to the host.

#[cfg(feature = "candle-cuda")]
use candle_core::cuda::cudarc::driver::{self, DevicePtr};
use candle_core::{DType, Tensor, WithDType};
use rankwise_engine::pack::first_pack;

use super::Result;
use super::data_parallel::to_host;
#[cfg(feature = "candle-cuda")]
use crate::DeviceBuffer;
use crate::{Element, Group, Pending, ReduceOp};

/// An element type that both candle's tensors and rankwise's collectives support.
#[cfg(feature = "candle-cuda")]
pub trait TensorElement: Element + WithDType + candle_core::cuda::CudaDType {}
#[cfg(feature = "candle-cuda")]
impl<T: Element + WithDType + candle_core::cuda::CudaDType> TensorElement for T {}

/// An element type that both candle's tensors and rankwise's collectives support.
#[cfg(not(feature = "candle-cuda"))]
pub trait TensorElement: Element + WithDType {}
#[cfg(not(feature = "candle-cuda"))]
impl<T: Element + WithDType> TensorElement for T {}

/// Wraps the memory of a CUDA tensor, without a copy, as a buffer for any call of `group`. It fails unless the tensor
/// is contiguous, on a GPU and of the type `T`.
///
/// The call runs after the work that this thread has already queued on the tensor's device. It reads and writes the
/// tensor's own memory, so do not use the tensor, or any that shares its memory, until the call has ended.
#[cfg(feature = "candle-cuda")]
pub fn device_buffer<T: TensorElement>(group: &Group, tensor: &Tensor) -> Result<DeviceBuffer<T>> {
    let (storage, layout) = tensor.storage_and_layout();
    let (candle_core::Storage::Cuda(storage), Some((start, end))) =
        (&*storage, layout.contiguous_offsets())
    else {
        return Err(candle_core::Error::Msg(
            "the tensor must be contiguous and on a GPU".to_owned(),
        )
        .into());
    };
    let stream = storage.device.cuda_stream();
    let device = group.runtime().ledger().observe(crate::Device::cuda(stream.context().ordinal())?);
    let (address, _used) = storage.as_cuda_slice::<T>()?.device_ptr(&stream);
    let start_address = (address as *mut T).wrapping_add(start);
    let queued = stream.record_event(None).map_err(candle_core::Error::wrap)?;
    let (raw_stream, owner) = (
        stream.cu_stream().cast(),
        TensorOwner { stream: stream.clone(), queued, _tensor: tensor.clone() },
    );
    // SAFETY: the owner holds the memory and the stream, and candle uses the primary context. Work that the
    // caller queues too early can only spoil values, and candle has no type with invalid ones.
    let buffer =
        unsafe { DeviceBuffer::from_raw(&device, start_address, end - start, raw_stream, owner) };
    Ok(buffer.handed_over()?)
}

/// Holds a tensor that may be dropped on any thread. candle frees it on that thread's own stream, which
/// needs a context, and must come after the work that was queued on the tensor.
#[cfg(feature = "candle-cuda")]
struct TensorOwner {
    stream: std::sync::Arc<driver::CudaStream>,
    queued: driver::CudaEvent,
    _tensor: Tensor,
}

#[cfg(feature = "candle-cuda")]
impl Drop for TensorOwner {
    fn drop(&mut self) {
        let context = self.stream.context();
        context.record_err(context.bind_to_thread().and_then(|()| self.stream.wait(&self.queued)));
    }
}

/// A call on a flat tensor of its own.
enum Call<T> {
    OnHost(Pending<Vec<T>>, candle_core::Device),
    #[cfg(feature = "candle-cuda")]
    InPlace(Pending<DeviceBuffer<T>>, Tensor),
}

impl<T: TensorElement> Call<T> {
    fn all_reduce(group: &Group, flat: Tensor, op: ReduceOp) -> Result<Self> {
        #[cfg(feature = "candle-cuda")]
        if flat.device().is_cuda() {
            return Ok(Self::InPlace(
                group.all_reduce_when_room(device_buffer(group, &flat)?, op),
                flat,
            ));
        }
        Ok(Self::OnHost(group.all_reduce_when_room(to_host(&flat)?, op), flat.device().clone()))
    }

    fn wait(self) -> Result<Tensor> {
        Ok(match self {
            Self::OnHost(call, device) => Tensor::new(call.wait()?, &device)?,
            #[cfg(feature = "candle-cuda")]
            Self::InPlace(call, flat) => call.wait().map(|_| flat)?,
        })
    }
}

/// All-reduces each of `tensors` over `group`, and returns the results as new tensors of the type `T`. This is a
/// blocking collective, and it is not differentiable.
///
/// The tensors must all be on one device. Consecutive ones are sent together in buckets of up to
/// `collective.bytes_per_pack`.
pub fn all_reduce<T: TensorElement>(
    group: &Group,
    tensors: &[Tensor],
    op: ReduceOp,
) -> Result<Vec<Tensor>> {
    let (limit, mut rest, mut calls) =
        (group.config().bytes_per_pack / size_of::<T>(), tensors, Vec::new());
    while !rest.is_empty() {
        let pack;
        (pack, rest) = rest.split_at(first_pack(rest.iter().map(Tensor::elem_count), limit));
        calls.push((pack, Call::<T>::all_reduce(group, join(pack, <T as WithDType>::DTYPE)?, op)?));
    }
    let mut results = Vec::new();
    for (pack, call) in calls {
        let (flat, mut start) = (call.wait()?, 0);
        for tensor in pack {
            results.push(flat.narrow(0, start, tensor.elem_count())?.reshape(tensor.shape())?);
            start += tensor.elem_count();
        }
    }
    Ok(results)
}

/// A flat tensor that shares no memory with any other, since it may be reduced in place.
fn join(pack: &[Tensor], dtype: DType) -> candle_core::Result<Tensor> {
    let flat = pack.iter().map(|tensor| tensor.detach().to_dtype(dtype)?.flatten_all());
    match &flat.collect::<candle_core::Result<Vec<_>>>()?[..] {
        [single] => single.force_contiguous(),
        several => Tensor::cat(several, 0),
    }
}
