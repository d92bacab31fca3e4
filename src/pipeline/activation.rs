//! What can pass between the stages of a user's pipeline.

use bytemuck::Pod;
use rankwise_engine::error;

use crate::{Element, Result};

const RECEIVING: &str = "receive a stage's values";

/// A value that a [`Pipeline`](super::Pipeline) can send to the next stage, or as a gradient to the one before.
/// Its size may differ from one micro-batch to the next.
pub trait Activation: Sized {
    /// Encodes it for the transfer.
    fn to_bytes(&self) -> Result<Vec<u8>>;

    /// Decodes what [`to_bytes`](Self::to_bytes) gave on another rank.
    fn from_bytes(bytes: &[u8]) -> Result<Self>;
}

impl<T: Element + Pod> Activation for Vec<T> {
    fn to_bytes(&self) -> Result<Vec<u8>> {
        Ok([bytemuck::cast_slice(self), &[T::DTYPE as u8]].concat())
    }

    fn from_bytes(bytes: &[u8]) -> Result<Self> {
        match bytes.split_last() {
            Some((&dtype, values)) if dtype == T::DTYPE as u8 => {
                Ok(bytemuck::pod_collect_to_vec(values))
            }
            _ => Err(error::system(RECEIVING, format!("they are not {}", T::DTYPE))),
        }
    }
}

/// A tensor of any shape and type. It arrives on the CPU, with no graph behind it.
#[cfg(feature = "candle")]
impl Activation for candle_core::Tensor {
    fn to_bytes(&self) -> Result<Vec<u8>> {
        safetensors::serialize([("", self)], None)
            .map_err(|it| error::system("send a stage's values", it))
    }

    fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let tensors = candle_core::safetensors::load_buffer(bytes, &candle_core::Device::Cpu);
        let tensor = tensors.map_err(|cause| error::system(RECEIVING, cause))?.remove("");
        tensor.ok_or_else(|| error::system(RECEIVING, "they are no tensor"))
    }
}
