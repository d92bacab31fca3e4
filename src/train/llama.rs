//! The Llama model.

use candle_core::Tensor;

use super::architecture::{Architecture, EMBEDDING, FINAL_NORM, HEAD, layer_weight};
use crate::nn::{Attention, Parameter, Parameters, Pass, Result};

struct Block {
    attention_norm: Parameter,
    query_key_value: [Parameter; 3],
    attention_output: [Parameter; 1],
    mlp_norm: Parameter,
    gate_and_up: [Parameter; 2],
    down: [Parameter; 1],
}

pub(super) struct Llama {
    architecture: Architecture,
    embedding: Parameter,
    blocks: Vec<Block>,
    final_norm: Parameter,
    head: Parameter,
}

impl Llama {
    pub(super) fn new(architecture: &Architecture, parameters: &Parameters) -> Result<Self> {
        let block = |layer| {
            let get = |part| parameters.get(&layer_weight(layer, part));
            Ok(Block {
                attention_norm: get("input_layernorm")?,
                query_key_value: [
                    get("self_attn.q_proj")?,
                    get("self_attn.k_proj")?,
                    get("self_attn.v_proj")?,
                ],
                attention_output: [get("self_attn.o_proj")?],
                mlp_norm: get("post_attention_layernorm")?,
                gate_and_up: [get("mlp.gate_proj")?, get("mlp.up_proj")?],
                down: [get("mlp.down_proj")?],
            })
        };
        Ok(Self {
            architecture: architecture.clone(),
            embedding: parameters.get(EMBEDDING)?,
            blocks: (0..architecture.layers).map(block).collect::<Result<_>>()?,
            final_norm: parameters.get(FINAL_NORM)?,
            head: parameters.get(if architecture.is_tied { EMBEDDING } else { HEAD })?,
        })
    }

    /// The summed loss of predicting each row's tokens from those before them. Rows have at least
    /// two tokens. They lie end to end with no padding, and a row's last token is only a target.
    pub(super) fn loss(&self, pass: &Pass, rows: &[&[u32]]) -> Result<Tensor> {
        let Architecture { heads, key_value_heads, head_width, rope_theta, norm_eps, .. } =
            self.architecture;
        let lengths: Vec<_> = rows.iter().map(|row| row.len() - 1).collect();
        let inputs: Vec<_> = rows.iter().flat_map(|row| &row[..row.len() - 1]).copied().collect();
        let targets: Vec<_> = rows.iter().flat_map(|row| &row[1..]).copied().collect();
        let attention = Attention::new(heads, key_value_heads, head_width, rope_theta, &lengths)?;

        let mut stream = pass.embed(&self.embedding, &inputs, self.architecture.padding)?;
        for block in &self.blocks {
            let normed = pass.rms_norm(&stream, &block.attention_norm, norm_eps)?;
            let attended =
                pass.attention(&pass.linear(&normed, &block.query_key_value)?, &attention)?;
            stream = (stream + pass.linear(&attended, &block.attention_output)?)?;

            let normed = pass.rms_norm(&stream, &block.mlp_norm, norm_eps)?;
            let gated = pass.swiglu(&pass.linear(&normed, &block.gate_and_up)?)?;
            stream = (stream + pass.linear(&gated, &block.down)?)?;
        }
        let normed = pass.rms_norm(&stream, &self.final_norm, norm_eps)?;
        pass.cross_entropy(&normed, &self.head, &targets)
    }
}
