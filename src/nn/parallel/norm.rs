//! Norms, whose weights every rank holds. Unlike candle's fast ones, they have a backward pass.

use candle_core::{D, DType, Module, Result, Tensor};
use candle_nn::Init;

use super::Shards;
use super::shards::Weight;

/// A replacement for `candle_nn::RmsNorm`. Every rank holds the whole weight, and with `sequence_parallel` the
/// tensor-parallel ranks sum its gradient.
#[derive(Clone, Debug)]
pub struct RmsNorm {
    weight: Weight,
    eps: f64,
    is_summed: bool,
}

/// A replacement for `candle_nn::LayerNorm`. Every rank holds the whole weight and bias, and with `sequence_parallel`
/// the tensor-parallel ranks sum their gradients.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    weight: Weight,
    bias: Weight,
    eps: f64,
    is_summed: bool,
}

pub(in crate::nn) fn normalize(input: &Tensor, eps: f64, is_centred: bool) -> Result<Tensor> {
    let mut rows = input.to_dtype(DType::F32)?;
    if is_centred {
        rows = rows.broadcast_sub(&rows.mean_keepdim(D::Minus1)?)?;
    }
    rows.broadcast_div(&(rows.sqr()?.mean_keepdim(D::Minus1)? + eps)?.sqrt()?)?
        .to_dtype(input.dtype())
}

impl RmsNorm {
    /// Creates a norm over a last axis of length `width`, and loads its `weight` from `shards`.
    pub fn new(width: usize, eps: f64, shards: &Shards) -> Result<Self> {
        Ok(Self {
            weight: shards.weight("weight", &[width], None, Init::Const(1.0))?,
            eps,
            is_summed: shards.mesh().divides_tokens(),
        })
    }

    /// Makes the tensor-parallel ranks sum the weight's gradient even without `sequence_parallel`. Use it when each
    /// rank normalizes different values, such as its own attention heads.
    #[must_use]
    pub fn on_shares(self) -> Self {
        Self { is_summed: true, ..self }
    }
}

impl Module for RmsNorm {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        normalize(input, self.eps, false)?.broadcast_mul(&self.weight.shared(self.is_summed)?)
    }
}

impl LayerNorm {
    /// Creates a norm over a last axis of length `width`, and loads its `weight` and `bias` from `shards`.
    pub fn new(width: usize, eps: f64, shards: &Shards) -> Result<Self> {
        let whole = |name, first| shards.weight(name, &[width], None, Init::Const(first));
        Ok(Self {
            weight: whole("weight", 1.0)?,
            bias: whole("bias", 0.0)?,
            eps,
            is_summed: shards.mesh().divides_tokens(),
        })
    }

    /// Makes the tensor-parallel ranks sum the gradients of the weight and the bias even without `sequence_parallel`.
    /// Use it when each rank normalizes different values, such as its own attention heads.
    #[must_use]
    pub fn on_shares(self) -> Self {
        Self { is_summed: true, ..self }
    }
}

impl Module for LayerNorm {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let scaled = normalize(input, self.eps, true)?
            .broadcast_mul(&self.weight.shared(self.is_summed)?)?;
        scaled.broadcast_add(&self.bias.shared(self.is_summed)?)
    }
}
