//! The gated MLP, whose inner width the ranks divide.

use candle_core::{D, Module, Result, Tensor};
use candle_nn::Activation;

use super::{ColumnLinear, RowLinear, Shards};

/// A Llama-style MLP, `down_proj(activation(gate_proj(x)) * up_proj(x))`, whose intermediate width is divided among the
/// tensor-parallel ranks.
#[derive(Clone, Debug)]
pub struct GatedMlp {
    gate: ColumnLinear,
    up: ColumnLinear,
    down: RowLinear,
    activation: Activation,
}

impl GatedMlp {
    /// Loads this rank's slices of `gate_proj`, `up_proj` and `down_proj` from `shards`. `inner` is the whole
    /// intermediate width, and `has_bias` applies to all three projections.
    pub fn new(
        hidden: usize,
        inner: usize,
        activation: Activation,
        has_bias: bool,
        shards: &Shards,
    ) -> Result<Self> {
        let [gate, up, down] = ["gate_proj", "up_proj", "down_proj"].map(|name| shards.pp(name));
        Ok(Self {
            gate: ColumnLinear::new(hidden, inner, has_bias, &gate)?,
            up: ColumnLinear::new(hidden, inner, has_bias, &up)?,
            down: RowLinear::new(inner, hidden, has_bias, &down)?,
            activation,
        })
    }
}

impl Module for GatedMlp {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let both = ColumnLinear::side_by_side(&[(&self.gate, false), (&self.up, false)], input)?;
        let halves = both.chunk(2, D::Minus1)?;
        self.down.forward(&(self.activation.forward(&halves[0])? * &halves[1])?)
    }
}
