//! What can pass between the stages of a user's pipeline.

use bytemuck::Pod;
use rankwise_engine::error;

use crate::{Element, Result};

const RECEIVING: &str = "receive a stage's values";

/// A value that a [`Pipeline`](super::Pipeline) can send between stages: an activation to the next stage, or a gradient
/// to the previous one. Its size may differ from one micro-batch to the next.
pub trait Activation: Sized {
    /// Serializes the value for sending to another stage.
    fn to_bytes(&self) -> Result<Vec<u8>>;

    /// Deserializes a value from the bytes that [`to_bytes`](Self::to_bytes) produced on another rank.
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

/// A tensor of any shape and type can be sent. It arrives on the CPU, detached from the autograd graph.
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
